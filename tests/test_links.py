"""Every page's links and citations, by JupyterLab's rules. `test_lab.py` tries the real one."""

import json
import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parent.parent
PAGES = sorted(
    path
    for path in ROOT.glob("nbs/**/*")
    if path.suffix in (".ipynb", ".md")
    and not {".ipynb_checkpoints", "out"} & set(path.relative_to(ROOT).parts)
)
REFERENCES = ROOT / "nbs/references.md"
MARKDOWN = MarkdownIt("commonmark").enable("table")
CITATION = re.compile(r"(.+?)(?:, (\d{4})| \((\d{4})\))")  # Li et al., 2019 or Li et al. (2019)
CITATION_KEY = re.compile(r"(?<!\w)@\w+")


def markdown(page):
    """The texts that JupyterLab renders as Markdown, outputs included."""
    if page.suffix == ".md":
        yield page.read_text()
        return
    for cell in json.loads(page.read_text())["cells"]:
        if cell["cell_type"] == "markdown":
            yield "".join(cell["source"])
        for output in cell.get("outputs", ()):
            yield "".join(output.get("data", {}).get("text/markdown", ""))


@cache
def tokens(page):
    return [token for text in markdown(page) for token in MARKDOWN.parse(text)]


def spans(page):
    return [span for token in tokens(page) for span in token.children or ()]


def plain(spans):
    return "".join(span.content for span in spans)


def links(page):
    """Each link and image, as (text, address)."""
    text = []
    for span in spans(page):
        text.append(span)
        if span.type == "link_open":
            text, address = [], span.attrs["href"]
        elif span.type == "link_close":
            yield plain(text), address
        elif span.type == "image":
            yield span.content, span.attrs["src"]


def heading_ids(page):
    """As JupyterLab's `createHeaderId`: the heading's text, with a hyphen for each space."""
    blocks = tokens(page)
    headings = [blocks[n + 1] for n, block in enumerate(blocks) if block.type == "heading_open"]
    return {plain(heading.children).replace(" ", "-") for heading in headings}


def opens(page, address, root):
    """Whether a server at `root` can follow this link. It does not decode a heading's id."""
    parts = urlsplit(address)
    target = (page.parent / unquote(parts.path)).resolve() if parts.path else page
    if not (target.exists() and target.is_relative_to(root)):
        return False
    return not parts.fragment or parts.fragment in heading_ids(target)


def dead_links(page, root=ROOT):
    local = [address for _, address in links(page) if not urlsplit(address).scheme]
    return [address for address in local if not opens(page, address, root)]


def citations(page):
    """Each link that names a work, as (name, year, address)."""
    matches = [(CITATION.fullmatch(text), address) for text, address in links(page)]
    return {(match[1], match[2] or match[3], address) for match, address in matches if match}


def citation_keys(page):
    return CITATION_KEY.findall(" ".join(s.content for s in spans(page) if s.type == "text"))


def test_every_link_opens():
    assert sum(1 for page in PAGES for _ in links(page)) > 500
    assert [(page, address) for page in PAGES for address in dead_links(page)] == []


@pytest.mark.parametrize(
    ("address", "is_dead"),
    [
        ("#The-VAE's-fit", False),
        ("page.md#The-VAE's-fit", False),
        ("#the-vaes-fit", True),
        ("#At-β", True),
        ("gone.ipynb", True),
        ("../outside.json", True),
    ],
)
def test_a_dead_link_is_found(tmp_path, address, is_dead):
    (root := tmp_path.resolve() / "root").mkdir()
    (tmp_path / "outside.json").touch()
    (page := root / "page.md").write_text(f"# The VAE's `fit`\n\n## At β\n\n[a link]({address})")
    assert bool(dead_links(page, root)) == is_dead


def test_every_citation_is_a_copy_of_one_in_the_references():
    listed = citations(REFERENCES)
    assert len(listed) == len(list(links(REFERENCES))) > 20
    assert [(page, work) for page in PAGES for work in citations(page) - listed] == []
    assert [(page, key) for page in PAGES for key in citation_keys(page)] == []


def test_both_forms_of_citation_and_a_raw_key_are_found(tmp_path):
    (page := tmp_path / "page.md").write_text("[Li (2019)](a) ([Fu, 2020](b)) [@rst] `@cache`")
    assert citations(page) == {("Li", "2019", "a"), ("Fu", "2020", "b")}
    assert citation_keys(page) == ["@rst"]


def test_every_figure_has_alt_text():
    """As a `fig-alt` line in the cell that draws it, so that running the cell again keeps it."""
    notebooks = [json.loads(page.read_text()) for page in PAGES if page.suffix == ".ipynb"]
    figures = [
        "".join(cell["source"])
        for notebook in notebooks
        for cell in notebook["cells"]
        for output in cell.get("outputs", ())
        if "image/png" in output.get("data", {})
    ]
    assert len(figures) > 60
    assert [source for source in figures if not re.search(r"(?m)^#\| fig-alt: \w", source)] == []
