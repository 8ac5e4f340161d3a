"""Run the paper's tables 8 to 11 with the calibrated recipe, and count the values that agree.

python -m tools.predict [--data-dir DIR] [--jobs N] [--out FOLDER] [--count-only]

It does the runs that have no record in `results/prediction`, seed by seed, and copies each new
record there. Both readings of Fashion-MNIST's K, and of the rule for α*, are among them.
"""

import shutil
from pathlib import Path

import click
import pandas as pd

from rst_nb.config import PROFILES, RunConfig
from rst_nb.paper.calibration import FEWER_COMPONENTS, calibrated
from rst_nb.paper.claims import FITTED, compare
from rst_nb.paper.sections import controls, main_tables, stress_test
from rst_nb.paper.tables import observe_metrics, summarise
from rst_nb.runs.batch import run_batch
from rst_nb.runs.jobs import Environment
from rst_nb.runs.store import Records, Store

KEPT = Records(Path(__file__).parent.parent / "results/prediction")
TABLES = ("table_8", "table_9", "table_10", "table_11")
RUNS_BETWEEN_COPIES = 4
Tables = dict[str, list[RunConfig]]


def as_stated() -> Tables:
    """The runs of each table, with K = 50 and an α* for a margin of 0.1 nat."""
    paper = PROFILES["paper"]
    groups = {**main_tables.runs(paper), **stress_test.runs(paper), **controls.runs(paper)}
    return {
        table: [calibrated(run) for run in groups[table] if isinstance(run, RunConfig)]
        for table in TABLES
    }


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


def agreement(tables: Tables) -> pd.DataFrame:
    """By data set, the paper's values that have a run, that agree, and that have all seeds."""
    observations = []
    for table, runs in tables.items():
        observations += observe_metrics(table, filter(None, map(KEPT.find, runs)))
    values = compare(summarise(observations, "paper")).dropna(subset="mean")
    return values.groupby("dataset").agg(
        run=("mean", "size"), agree=("agrees", "sum"), complete=("complete", "sum")
    )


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
@click.option("--count-only", is_flag=True)
def main(data_dir: str | None, jobs: int | None, out: Path, count_only: bool) -> None:
    readings = {"As stated": as_stated(), "The other readings": other_readings()}
    planned = [run for tables in readings.values() for runs in tables.values() for run in runs]
    missing = [run for run in sorted(planned, key=lambda run: run.seed) if not KEPT.find(run)]
    click.echo(f"{len(missing)} of {len(planned)} runs have no record.")
    while missing and not count_only:
        run_and_keep(missing[:RUNS_BETWEEN_COPIES], Store(out), Environment(data_dir), jobs)
        del missing[:RUNS_BETWEEN_COPIES]
    for title, tables in readings.items():
        click.echo(f"{title}\n{agreement(tables).to_string()}")


if __name__ == "__main__":
    main()
