"""The docs follow the code. The rules on imports are contracts in pyproject.toml."""

import re
import runpy

from tests.processes import ROOT


def test_the_reference_follows_the_docstrings():
    page = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["page"]()
    assert page == (ROOT / "docs" / "reference.md").read_text(), "Run `make reference`."


def test_the_docs_link_to_files_and_headings_that_exist():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)}

    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")):
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / link if link else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                link,
                anchor,
            )
