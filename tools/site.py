"""Build `_site` from the notebooks' stored outputs. Nothing is executed.

`nbdev-docs` would hide the exported cells, which are what a reader here comes for. So Quarto gets a
copy of `nbs/` without the directives, in which each section of the paper has its result first.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_markdown_cell, new_raw_cell

from rst_nb.reproduce import SECTIONS

ROOT = Path(__file__).parent.parent
WORK, SITE = ROOT / "_proc", ROOT / "_site"
KATEX = "katex@0.19.16"
PROGRAMS = {
    "quarto": "Install it from https://quarto.org/docs/get-started/, or with\n"
    "`conda install -c conda-forge quarto` and then activate that environment.",
    "npm": "It fetches KaTeX, and comes with Node.js: https://nodejs.org/en/download",
}
DIRECTIVE = re.compile(r"^#\| (default_exp .*|export|optional)$\n?", re.MULTILINE)
# Each repeat takes a whole line, or a cell that fails to match would take exponential time.
IMPORTS = re.compile(r"((from |import |    \w+,|\)).*(\n+|\Z))+")
PLUMBING = re.compile(r"def observations|return \{\}$|open_section\(|section\.(publish|finish)\(")
RECORD_LINK = re.compile(r"\]\(\.\./\.\./results/(?=[^)]+\.(csv|json)\))")
HEADING = re.compile(r"# (?P<title>.+)\n*(> (?P<description>.+))?")
HEADING_LINK = re.compile(r"(\]\((?:[\w./]+\.(?:ipynb|md))?#)([^)\s]+)")
TABLE_CELL = re.compile(r"<t[hd]>[^<]+")
# In a search, the lists of records and the source would bury the guides and the reference.
UNSEARCHED = ("results/runs", "library/")


def quarto_anchors(text: str) -> str:
    """Links name a heading by JupyterLab's id. Quarto's has no capitals or punctuation."""
    return HEADING_LINK.sub(lambda link: link[1] + re.sub(r"[^\w.-]", "", link[2].lower()), text)


def with_breaks(html: str) -> str:
    """A wide table may break a name after an underscore, and a value before its ± and spread."""
    html = TABLE_CELL.sub(lambda cell: cell[0].replace("_", "_<wbr>"), html)
    return html.replace("± ", "±&nbsp;")


def front_matter(text: str, search: bool = True) -> tuple[str, str]:
    """A page's heading and the quoted line under it as YAML, and the rest of its text."""
    if not (found := HEADING.match(text)):
        raise ValueError(f"A page must start with a heading, not with: {text[:60]}")
    fields = [f"{key}: {json.dumps(value)}" for key, value in found.groupdict().items() if value]
    fields.append(f"search: {json.dumps(search)}")
    return "\n".join(["---", *fields, "---", ""]), text[found.end() :]


def fold(cell: NotebookNode, summary: str) -> NotebookNode:
    """Put a code cell behind a line that opens it."""
    cell.source = f"#| code-fold: true\n#| code-summary: {summary}\n{cell.source}"
    return cell


def result_first(opening: NotebookNode, cells: list[NotebookNode]) -> list[NotebookNode]:
    """A section in reading order. A notebook must define its runs before it can draw them.

    The first figure and the caption under it move up to the opening. The code down to
    `runs` defines the experiment, and stays open. The rest is folded, and plumbing goes last.
    """
    first = next(n for n, cell in enumerate(cells) if "section.show(" in cell.source)
    top, body, last, defined = cells[first : first + 2], [], [], False
    for cell in cells:
        source = DIRECTIVE.sub("", cell.source)
        is_code, defined = cell.cell_type == "code", defined or "def runs(" in source
        if is_code and (IMPORTS.fullmatch(source) or PLUMBING.search(source)):
            last.append(cell if IMPORTS.fullmatch(source) else fold(cell, "Records"))
            continue
        if is_code and "section." in source and "def " not in source:
            cell.source = f"#| echo: false\n{cell.source}"
        elif is_code and defined and "def runs(" not in source:
            fold(cell, "Code")
        body += [] if cell in top else [cell]
    return [opening, *top, *body, new_markdown_cell("## Imports and records"), *last]


def prepare_notebook(path: Path, search: bool) -> None:
    """Rewrite a notebook's copy for Quarto."""
    notebook = nbformat.read(path, 4)
    opening, *cells = notebook.cells
    header, opening.source = front_matter(opening.source, search)
    if path.stem != "walkthrough":  # Its parameters are part of its text.
        cells = [cell for cell in cells if "parameters" not in cell.metadata.get("tags", ())]
    is_section = path.parent.name == "paper" and path.stem in SECTIONS
    cells = result_first(opening, cells) if is_section else [opening, *cells]
    for cell in cells:
        cell.source = DIRECTIVE.sub("", cell.source)
        if cell.cell_type == "code" and IMPORTS.fullmatch(cell.source):
            fold(cell, "Imports")
        for output in cell.get("outputs", ()):
            # Any HTML output makes Quarto load jQuery from another host. Raw Markdown does not.
            if html := output.get("data", {}).get("text/html"):
                output.data = {"text/markdown": f"```{{=html}}\n{with_breaks(html)}\n```"}
    notebook.cells = [new_raw_cell(header), *(cell for cell in cells if cell.source)]
    # The records lie beside `nbs/` in the repository, and inside the site.
    text = RECORD_LINK.sub("](../data/", nbformat.writes(notebook))
    path.write_text(quarto_anchors(text), encoding="utf-8")


def settings() -> str:
    """`_quarto.yml` with its patterns spelled out, which Quarto would nest under a folder."""

    def pages(pattern: re.Match[str]) -> str:
        found = (ROOT / "nbs").glob(f"{pattern[0]}.ipynb")
        return ", ".join(sorted(path.relative_to(ROOT / "nbs").as_posix() for path in found))

    return re.sub(r"library/[\w/]+\*", pages, (ROOT / "_quarto.yml").read_text(encoding="utf-8"))


def prepare(folder: Path) -> None:
    """Fill `folder` with a Quarto project."""
    shutil.copytree(ROOT / "nbs", folder, ignore=shutil.ignore_patterns(".*", "out"))
    (folder / "_quarto.yml").write_text(settings(), encoding="utf-8")
    shutil.copytree(ROOT / "results", folder / "data", ignore=shutil.ignore_patterns("*.png"))
    katex = WORK / "node_modules/katex"
    shutil.copytree(katex / "dist/fonts", folder / "katex/fonts")
    for file in ("dist/katex.min.js", "dist/katex.min.css", "LICENSE"):
        shutil.copy(katex / file, folder / "katex")
    for path in folder.rglob("*.ipynb"):
        prepare_notebook(path, not path.relative_to(folder).as_posix().startswith(UNSEARCHED))
    for path in folder.rglob("*.md"):
        text = quarto_anchors(path.read_text(encoding="utf-8"))
        path.write_text("".join(front_matter(text)), encoding="utf-8")


def main() -> None:
    """Build the site, or say what is missing."""
    for program, advice in PROGRAMS.items():
        if not shutil.which(program):
            sys.exit(f"The site needs `{program}`, which is not on the PATH. {advice}")
    subprocess.run(["npm", "install", "--silent", "--prefix", WORK, KATEX], check=True)
    shutil.rmtree(folder := WORK / "pages", ignore_errors=True)
    prepare(folder)
    subprocess.run(["quarto", "render", folder], check=True)
    shutil.rmtree(SITE, ignore_errors=True)
    shutil.move(folder / "_site", SITE)
    print("Built _site. To read it: python3 -m http.server --bind 127.0.0.1 --directory _site")


if __name__ == "__main__":
    main()
