"""Run the paper's tables 8 to 11 with the calibrated recipe, and compare the values.

python -m tools.predict [--data-dir DIR] [--jobs N] [--out FOLDER]

It does the runs that have no record in `results/prediction`, seed by seed, and copies each new
record there. Both readings of Fashion-MNIST's K, and of the rule for α*, are among them.
`values.csv` beside them holds each value that has a run, and the paper's.
"""

import shutil
from itertools import chain
from pathlib import Path

import click
import pandas as pd

from rst_nb.config import PROFILES, RunConfig
from rst_nb.paper.calibration import FEWER_COMPONENTS, calibrated
from rst_nb.paper.claims import FITTED, IDS, compare
from rst_nb.paper.sections import controls, main_tables, stress_test
from rst_nb.paper.tables import observe_metrics, summarise
from rst_nb.report import PUBLISHED
from rst_nb.runs.batch import run_batch
from rst_nb.runs.jobs import Environment
from rst_nb.runs.store import Records, Store

KEPT = Records(PUBLISHED / "prediction")
VALUES = KEPT.folder / "values.csv"
TABLES = ("table_8", "table_9", "table_10", "table_11")
RUNS_BETWEEN_COPIES = 4
Tables = dict[str, list[RunConfig]]


def uncalibrated() -> Tables:
    """The runs of each table in the paper profile."""
    paper = PROFILES["paper"]
    groups = {**main_tables.runs(paper), **stress_test.runs(paper), **controls.runs(paper)}
    return {table: [r for r in groups[table] if isinstance(r, RunConfig)] for table in TABLES}


def as_stated() -> Tables:
    """The calibrated runs, with K = 50 and an α* for a margin of 0.1 nat."""
    return {table: list(map(calibrated, runs)) for table, runs in uncalibrated().items()}


def other_readings() -> Tables:
    """The runs that change if Fashion-MNIST has K = 10, or α* keeps a tenth of the information."""
    tables: Tables = {}
    for table, runs in as_stated().items():
        for run in runs:
            if run.dataset == "fashion_mnist":
                tables.setdefault(table, []).append(run.changed(teacher=FEWER_COMPONENTS))
            elif (run.dataset, run.method_id) == (FITTED, "rst_nullspace_route"):
                tables.setdefault(table, []).append(run.changed(path_margin_is_relative=True))
    return tables


def beside_the_paper(tables: Tables, kept: Records) -> pd.DataFrame:
    """The paper's values for which any of these runs has a record, and ours."""
    observations = []
    for table, runs in tables.items():
        observations += observe_metrics(table, filter(None, map(kept.find, runs)))
    compared = compare(summarise(observations, "paper")).dropna(subset="mean")
    return compared[[*IDS, "paper_mean", "paper_seeds", "mean", "seeds", "agrees", "close"]]


def values() -> pd.DataFrame:
    """Those of both readings, and of the paper profile on the calibrated runs' seeds."""
    same_seeds = {
        table: [run for run in runs if KEPT.find(calibrated(run))]
        for table, runs in uncalibrated().items()
    }
    recipes = {
        "calibrated": beside_the_paper(as_stated(), KEPT),
        "other_reading": beside_the_paper(other_readings(), KEPT),
        "paper_profile": beside_the_paper(same_seeds, Records(PUBLISHED)),
    }
    return pd.concat(recipes, names=["recipe"]).droplevel(1).reset_index()


def values_as_csv() -> str:
    return values().to_csv(index=False, float_format="%.5g", lineterminator="\n")


def run_and_keep(runs: list[RunConfig], store: Store, where: Environment, jobs: int | None) -> None:
    """Do the runs, and copy their records to the kept ones. A run that diverges has one too."""
    outcome = run_batch(runs, store, where, jobs)
    (KEPT.folder / "records").mkdir(parents=True, exist_ok=True)
    for record in outcome.records.values():
        for file in (*record.files, "json"):
            shutil.copy(store.path(record, file), KEPT.path(record, file))
    for line in outcome.report():
        click.echo(line, err=True)


@click.command(help=__doc__)
@click.option("--data-dir")
@click.option("--jobs", type=click.IntRange(1))
@click.option("--out", type=Path, default="out/prediction")
def main(data_dir: str | None, jobs: int | None, out: Path) -> None:
    planned = list(chain(*as_stated().values(), *other_readings().values()))
    missing = [run for run in sorted(planned, key=lambda run: run.seed) if not KEPT.find(run)]
    click.echo(f"{len(missing)} of {len(planned)} runs have no record.")
    while missing:
        run_and_keep(missing[:RUNS_BETWEEN_COPIES], Store(out), Environment(data_dir), jobs)
        VALUES.write_text(values_as_csv(), "utf-8")
        del missing[:RUNS_BETWEEN_COPIES]
    click.echo("To rebuild their page: python -m tools.publish prediction")


if __name__ == "__main__":
    main()
