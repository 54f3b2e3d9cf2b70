"""Opens pages in headless Chromium, with no network."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from delegate.reports import write_html
from tests.support.data import lacking

QUIET = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
    " --disable-component-update --disable-sync"
)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        lacking("chromium is not on PATH")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=program, args=QUIET.split(), chromium_sandbox=not is_root
        )


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a result's page. It must ask for nothing else, and log no error."""
    path, requests, errors = tmp_path / "page.html", [], []
    page = browser.new_page(offline=True, viewport={"width": 1280, "height": 900})
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))

    def open_page(result, **options):
        write_html(result, path, **options)
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert ({url.partition("#")[0] for url in requests}, errors) == ({path.as_uri()}, [])


def box(page, node_id):
    return page.locator(f'.box[data-id="{node_id}"]')
