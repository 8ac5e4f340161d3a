"""Try values of the paper's unstated settings on CIFAR-10, with a seed that no table reports.

python -m tools.calibrate [--data-dir DIR] [--out FOLDER]

It does the trials that have no record yet, and prints each beside the paper's row of table 8.
"""

from pathlib import Path
from typing import NamedTuple

import click
import pandas as pd

from rst_nb.config import PROFILES, RunConfig
from rst_nb.paper.tables import ALL_COLUMNS, paper_row
from rst_nb.records import Record
from rst_nb.runs.batch import run_batch
from rst_nb.runs.jobs import Environment
from rst_nb.runs.store import Store
from rst_nb.teacher import TeacherSpec

FOLDER = Path(__file__).parent.parent / "results/calibration"
SEED = 1000


class Trial(NamedTuple):
    """One run of RST in the cosine basis. The first two fields are its teacher's."""

    dimensions: int
    temperature: float
    alignment_weight: float
    learning_rate: float
    batch_size: int
    steps: int

    def config(self) -> RunConfig:
        settings = self._asdict()
        teacher = TeacherSpec(
            dimensions=settings.pop("dimensions"), temperature=settings.pop("temperature")
        )
        (usual,) = PROFILES["paper"].runs(["cifar10"], ["rst"], 1, teacher=teacher, **settings)
        return usual.changed(seed=SEED, basis="cosine", measurements=(), curve_points=6)


TRIALS = [
    Trial(8, 0.25, 1, 0.005, 32, 18_000),
    Trial(12, 0.35, 1.5, 0.01, 128, 6_000),
    Trial(12, 0.35, 2, 0.005, 256, 6_000),
    Trial(12, 0.35, 1.5, 0.005, 128, 18_000),
]


def beside_the_paper(records: dict[Trial, Record]) -> pd.DataFrame:
    """Each trial's settings and training metrics, under the paper's."""
    lines = [paper_row(TRIALS[0].config())]
    lines += [trial._asdict() | record.train for trial, record in records.items()]
    return pd.DataFrame(lines, ["paper", *range(len(records))], [*Trial._fields, *ALL_COLUMNS])


@click.command(help=__doc__)
@click.option("--data-dir")
@click.option("--out", type=Path, default=FOLDER)
def main(data_dir: str | None, out: Path) -> None:
    store = Store(out)
    if missing := [trial.config() for trial in TRIALS if not store.find(trial.config())]:
        click.echo("\n".join(run_batch(missing, store, Environment(data_dir)).report()))
    records = {trial: record for trial in TRIALS if (record := store.find(trial.config()))}
    click.echo(beside_the_paper(records).to_string(na_rep="", float_format="{:.5g}".format))


if __name__ == "__main__":
    main()
