"""The docs agree with the code."""

import re

import pytest

from accelerator_server.profiles import profile
from delegate.device.protocol import LOWERINGS
from delegate.rules import lowerings
from docs import generate_operators
from tests.support.data import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_operator_table_is_up_to_date():
    assert generate_operators.PAGE.read_text() == generate_operators.page(), "run `make generated`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((path, anchor))
    assert broken == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text())
    slugs = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
    return slugs | set(re.findall(r"(?m)^::: (.+)", page.read_text()))


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []


def test_the_manual_stays_short():
    written = [*PAGES, *ROOT.glob("docs/reference/*.md")]
    written.remove(generate_operators.PAGE)
    assert sum(len(page.read_text().split()) for page in written) < 15_000


def test_the_reference_has_every_lowering_and_profile_key():
    assert [name for name in LOWERINGS if f"`{name}`" not in lowerings.__doc__] == []
    keys = profile.Profile.__struct_fields__
    assert [key for key in keys if not re.search(rf"`\[?{key}\b", profile.__doc__)] == []
