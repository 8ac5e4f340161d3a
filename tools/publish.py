"""Rebuild the tables, figures, notebook outputs and README results from `results/records`.

`python -m tools.publish real_collapse verdicts` executes only those pages. The CSV files
and the README are always rebuilt whole.
"""

import re
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path

import nbformat
import pandas as pd

from rst_nb.config import PROFILES
from rst_nb.errors import choose
from rst_nb.paper.claims import headline
from rst_nb.paper.statements import judge_mathematics
from rst_nb.report import open_section, stored
from rst_nb.reproduce import SECTIONS, configs_of, execute_notebook, execute_sections, notebook
from rst_nb.runs.store import Store
from rst_nb.runs.workers import default_jobs

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "nbs/index.ipynb", ROOT / "nbs/paper/architecture.ipynb"]
PAGES += sorted(ROOT.glob("nbs/results/*.ipynb"))


def keep_outputs(executed: Path, path: Path) -> None:
    """Copy an executed notebook's outputs into its source in `nbs/`."""
    source, done = nbformat.read(path, 4), {c.id: c for c in nbformat.read(executed, 4).cells}
    for cell in source.cells:
        if cell.cell_type == "code":
            cell.outputs = done[cell.id].outputs
    nbformat.write(source, path)


def write_tables(out: Path) -> None:
    """Write every section's rows of `tables.csv` and `sources.csv`, with no notebook."""
    for name in SECTIONS:
        module = import_module(f"rst_nb.paper.sections.{name}")
        if hasattr(module, "observations"):
            section = open_section(name, module.runs, out=out)
            section.publish(module.observations(section))


def execute(paths: Sequence[Path], out: Path) -> None:
    """Execute the sections among these pages, and then those that read across the sections."""
    sections, profile = [path.stem for path in paths if path.stem in SECTIONS], PROFILES["paper"]
    outcome = stored(configs_of(sections, profile), Store(out), None)
    if failures := execute_sections(sections, profile, out, outcome, None):
        sys.exit("\n".join(failures))
    others = [path for path in paths if path in PAGES]
    with ThreadPoolExecutor(default_jobs("cpu")) as threads:
        done = threads.map(partial(execute_notebook, parameters={"out": str(out)}), others)
        if failures := list(filter(None, done)):
            sys.exit("\n".join(failures))


def main(names: Sequence[str]) -> None:
    """Replace the published files of the named pages, or of all, once everything has run."""
    pages = {path.stem: path for path in [*map(notebook, SECTIONS), *PAGES]}
    paths = [choose(pages, name, "page") for name in names or pages]
    shutil.rmtree(out := ROOT / "out/published", ignore_errors=True)
    shutil.copytree(ROOT / "results/records", out / "records")
    write_tables(out)
    execute(paths, out)
    for name, folder in {"figures": ROOT / "figures", "latex": ROOT / "results/latex"}.items():
        for pattern in [f"{page}_*" for page in names] or ["*"]:
            for stale in folder.glob(pattern):
                stale.unlink()
        for fresh in (out / name).glob("*"):
            shutil.copy(fresh, folder)
    for name in ("tables.csv", "sources.csv"):
        shutil.copy(out / name, ROOT / "results")
    for path in paths:
        keep_outputs(out / "notebooks" / path.name, path)
    results = headline(pd.read_csv(out / "tables.csv"), judge_mathematics())
    readme = ROOT / "README.md"
    text = re.sub(
        r"(?s)(from here -->).*(<!-- to here)", rf"\1\n\n{results}\n\n\2", readme.read_text("utf-8")
    )
    readme.write_text(text, "utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
