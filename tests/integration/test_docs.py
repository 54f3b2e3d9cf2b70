"""The docs agree with the code."""

import re

import pytest

from accelerator_server.profiles import profile
from delegate.device.protocol import LOWERINGS
from delegate.rules import lowerings
from docs import generate_operators, generate_reference
from tests.support.data import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = sorted(generate_reference.FOLDER.glob("*.md"))


def test_the_operator_table_is_up_to_date():
    assert generate_operators.PAGE.read_text() == generate_operators.page(), "run `make generated`"


def test_the_reference_is_up_to_date():
    committed = {page.name: page.read_text(encoding="utf-8") for page in REFERENCE}
    fresh = generate_reference.pages()
    stale = [name for name in committed | fresh if committed.get(name) != fresh.get(name)]
    assert stale == [], "run `python -m docs.generate_reference`"


@pytest.mark.parametrize("page", PAGES + REFERENCE, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((path, anchor))
    assert broken == []


def anchors(page):
    """As GitHub makes them in a clone. `make docs` checks those of the built site."""
    prose = re.sub(r"(?ms)^```.*?^```$", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.+)", prose)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []


def test_the_manual_stays_short():
    written = [page for page in PAGES if page != generate_operators.PAGE]
    assert sum(len(page.read_text().split()) for page in written) < 15_000


def test_the_reference_has_every_lowering_and_profile_key():
    assert [name for name in LOWERINGS if f"`{name}`" not in lowerings.__doc__] == []
    keys = profile.KEYS
    assert [key for key in keys if not re.search(rf"`\[?{key}\b", profile.__doc__)] == []
