"""Rebuild the tables, figures, notebook outputs and README results from `results/records`."""

import re
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nbformat
import pandas as pd

from rst_nb.paper.claims import tally
from rst_nb.paper.names import readable
from rst_nb.paper.rule import Verdict, compare
from rst_nb.paper.sections.teacher_search import DATASETS
from rst_nb.paper.tables import markdown_table
from rst_nb.reproduce import SECTIONS, execute_notebook, notebook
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


def readme_results(tables: pd.DataFrame) -> str:
    """The main margins, and the count of each verdict."""
    compared, lines = compare(tables), []
    margins = compared.query("table in ['table_8', 'table_9'] and metric == 'margin'")
    for dataset in DATASETS:
        rows = margins[margins["dataset"] == dataset].drop_duplicates("method").set_index("method")
        rows = rows.loc[["vae", "rst_alpha_logit_prefit"]]
        means = rows[["paper_mean", "train_mean", "test_mean"]].to_numpy().ravel()
        seeds = rows["seeds"].astype(int).min()
        lines.append([readable(dataset), seeds, *(f"{mean:.2f}" for mean in means)])
    columns = [f"{m}: {source}" for m in ("VAE", "RST") for source in ("paper", "train", "test")]
    theory, *others = tally(compared).values()
    counts = {"Mathematics": theory, "Experiments": sum(others, Counter[Verdict]())}
    kinds: list[Verdict] = ["reproduced", "partly", "not reproduced"]
    verdicts = [[name, *(count[kind] for kind in kinds)] for name, count in counts.items()]
    return "\n\n".join(
        [
            markdown_table(dict.fromkeys(["Data set", "Seeds", *columns], 3), lines),
            markdown_table(
                dict.fromkeys(["Claims about", *map(str.capitalize, kinds)], 3), verdicts
            ),
        ]
    )


def rebuild(out: Path) -> None:
    """Execute the sections, and then the pages that read across them."""
    shutil.copytree(ROOT / "results/records", out / "records")
    command = ["reproduce", "--profile", "paper", "--no-train", "--out", str(out)]
    subprocess.run(
        [Path(sys.executable).with_name("rst"), *command], check=True, stdout=subprocess.PIPE
    )
    with ThreadPoolExecutor(default_jobs("cpu")) as threads:
        done = threads.map(partial(execute_notebook, parameters={"out": str(out)}), PAGES)
        if failures := list(filter(None, done)):
            sys.exit("\n".join(failures))


def main() -> None:
    """Replace the published files, once everything has run."""
    shutil.rmtree(out := ROOT / "out/published", ignore_errors=True)
    rebuild(out)
    for name, folder in {"figures": ROOT / "figures", "latex": ROOT / "results/latex"}.items():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(out / name, folder)
    for name in ("tables.csv", "sources.csv"):
        shutil.copy(out / name, ROOT / "results")
    for path in [*map(notebook, SECTIONS), *PAGES]:
        keep_outputs(out / "notebooks" / path.name, path)
    results, readme = readme_results(pd.read_csv(out / "tables.csv")), ROOT / "README.md"
    text = re.sub(
        r"(?s)(from here -->).*(<!-- to here)", rf"\1\n\n{results}\n\n\2", readme.read_text("utf-8")
    )
    readme.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
