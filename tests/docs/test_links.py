"""Every link in the README, the manual and the notebooks leads to a file, and to a heading in it."""

import json
import re
from collections import Counter

import pytest

from testing.helpers import ROOT, write

PAGES = sorted(ROOT.glob("docs/**/*.md"))


def prose(file):
    text = file.read_text()
    if file.suffix == ".ipynb":
        return "\n".join("".join(one["source"]) for one in json.loads(text)["cells"] if one["cell_type"] == "markdown")
    return re.sub(r"(?ms)^ *```.*?^ *```", "", text)


def anchors(file):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(file))
    names = Counter(re.sub(r"[^\w\- ]", "", one.lower()).replace(" ", "-") for one in headings)
    return {f"{name}-{number}" if number else name for name, count in names.items() for number in range(count)}


def links(file):
    found = re.findall(r'(?:\]\(|src=")([^)"\s]+)', re.sub(r"`[^`]*`", "", prose(file)))
    return [link for link in found if "://" not in link]


def broken_links(file):
    def leads(link):
        path, _, anchor = link.partition("#")
        target = file.parent / path if path else file
        return target.exists() and (not anchor or anchor in anchors(target))

    return [link for link in links(file) if not leads(link)]


def test_a_missing_page_heading_or_picture_is_found(tmp_path):
    write(tmp_path / "b.md", "# The `tune` command: 1.5\n```sh\n# comment\n```\n")
    good = "# A\n[x](#a) [`y`](b.md#the-tune-command-15) `[z](code)`"
    page = write(tmp_path / "a.md", f'{good} [x](c.md) [x](b.md#comment) <img src="d.png">')
    assert broken_links(page) == ["c.md", "b.md#comment", "d.png"]


@pytest.mark.parametrize(
    "file", [ROOT / "README.md", *PAGES, *sorted(ROOT.glob("notebooks/*.ipynb"))], ids=lambda file: file.name
)
def test_the_links_resolve(file):
    assert broken_links(file) == []


def test_the_readme_lists_every_page():
    assert {str(page.relative_to(ROOT)) for page in PAGES} - set(links(ROOT / "README.md")) == set()
