"""The links in the documentation, and the references to it from the code, all resolve."""

import re

import pytest

from tests.support.harness import ROOT

FOLDERS = ("docs", "benchmarks", "tests", "memtrace", "bpf", "tools")
FILES = sorted(path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))
PAGES = sorted(ROOT.glob("*.md")) + [path for path in FILES if path.suffix == ".md"]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """The anchors of a page's headings, as GitHub derives them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


def resolves(link, source):
    name, _, anchor = link.partition("#")
    path = source.parent / name if name else source
    return path.exists() and (not anchor or anchor in anchors(path))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_and_anchor_resolves(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


def test_the_readme_lists_every_page():
    listed = {link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} - listed == set()


def test_the_pages_that_the_code_names_exist():
    sources = [path for path in FILES if path.suffix in (".py", ".c", ".cc", ".h", ".java")]
    named = {
        link
        for path in sources
        for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", path.read_text(errors="replace"))
    }
    assert named
    assert [link for link in named if not resolves(link, ROOT / "README.md")] == []
