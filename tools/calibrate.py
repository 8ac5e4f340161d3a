"""Try values of the paper's unstated settings on CIFAR-10, with a seed that no table reports.

python -m tools.calibrate [--data-dir DIR] [--out FOLDER]

It does the trials that have no record yet, and prints each beside the paper's row.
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
    """One run in the cosine basis. The first two fields are its teacher's."""

    dimensions: int
    temperature: float
    alignment_weight: float
    learning_rate: float
    batch_size: int
    steps: int
    method: str = "rst"
    kl_weight: float = 1

    def config(self) -> RunConfig:
        settings = self._asdict()
        teacher = TeacherSpec(
            dimensions=settings.pop("dimensions"), temperature=settings.pop("temperature")
        )
        if (method := settings.pop("method")) == "vae":
            del settings["alignment_weight"]
        (usual,) = PROFILES["paper"].runs(["cifar10"], [method], 1, teacher=teacher, **settings)
        return usual.changed(seed=SEED, basis="cosine", measurements=(), curve_points=6)


TRIALS = [
    Trial(8, 0.25, 1, 0.005, 32, 18_000),
    Trial(12, 0.35, 1.5, 0.01, 128, 6_000),
    Trial(12, 0.35, 2, 0.005, 256, 6_000),
    Trial(12, 0.35, 1.5, 0.005, 128, 18_000),
    Trial(12, 0.35, 0, 0.005, 128, 18_000, "vae"),
    Trial(12, 0.35, 1.5, 0.005, 128, 18_000, "rst_alpha_logit_prefit", kl_weight=4),
    Trial(12, 0.35, 1.75, 0.005, 128, 18_000),
    Trial(12, 0.35, 1.75, 0.005, 128, 18_000, "rst_alpha_logit_prefit", kl_weight=4),
]


def beside_the_paper(records: dict[Trial, Record]) -> pd.DataFrame:
    """Each trial's settings and training metrics, and the paper's below them."""
    lines = {}
    for number, (trial, record) in enumerate(records.items(), 1):
        lines[number, "ours"] = trial._asdict() | record.train
        lines[number, "paper"] = {**paper_row(record.config)}
    return pd.DataFrame(list(lines.values()), list(lines), [*Trial._fields, *ALL_COLUMNS])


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
