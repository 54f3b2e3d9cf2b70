"""Looks at a page in a real browser."""

PHONE = {"width": 360, "height": 740}
_LEAST_PIXELS = 10


def on_a_phone(browser, path):
    """The page must fit the screen, and the text of its plots be large enough to read."""
    page = browser.new_page(offline=True, viewport=PHONE)
    problems = []
    page.on("console", lambda message: problems.append(message.text))
    page.goto(path.as_uri())
    assert problems == []
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    sizes = page.locator("svg text").evaluate_all(
        "all => all.map(t => parseFloat(getComputedStyle(t).fontSize) * t.getScreenCTM().d)"
    )
    assert min(size for size in sizes if abs(size) > 1e-6) >= _LEAST_PIXELS
    return page


def looks_without_colour(plot):
    """For each series, its marker's shape and whether that is hollow. The legend must agree."""
    look = """all => all.map(each => {
        const marker = each.querySelector("path");
        const isHollow = getComputedStyle(marker).stroke !== "none";
        return marker.getAttribute("d").replace(/^M[^m]*/, "") + isHollow;
    })"""
    looks = plot.locator(".series").evaluate_all(look)
    assert looks == plot.locator(".key").evaluate_all(look)
    return looks
