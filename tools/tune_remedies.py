"""Set each remedy's dial so that the latent holds about 3 nats, on validation data.

python -m tools.tune_remedies {moses,ptb} [--method ID ...] [--data-dir DIR] [--out DIR]

Every method gets the same network, steps and seed, and at most four runs on each data set. No table
reports this seed. Where a source has two variants, the one with the lower price on moses is kept.
The search on ptb starts from the result on moses. Runs whose records are in `results/tuning` are
not repeated, and new records are copied there.
"""

import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from rst_nb.config import RunConfig
from rst_nb.paper.sections.remedies import Options, base_config
from rst_nb.records import Record
from rst_nb.runs.batch import run_batch
from rst_nb.runs.jobs import Environment
from rst_nb.runs.store import Store

KEPT = Path(__file__).parent.parent / "results/tuning"
NATS, COLLAPSED, SEED, RUNS = 3.0, 0.5, 1000, 4


@dataclass(frozen=True)
class Dial:
    """An option, its first and greatest value, and the power of it that information grows with."""

    option: str
    first: float
    most: float = math.inf
    power: float = 1.0
    variants: tuple[Options, ...] = ({},)

    def after(self, tried: dict[float, float]) -> float:
        """The next value, given each tried value's information. A tried one ends the search."""
        short = {value: math.log(NATS / max(nats, 1e-3)) for value, nats in tried.items()}
        best, *others = sorted(tried, key=lambda value: abs(short[value]))
        if max(tried.values()) < COLLAPSED:  # These runs differ only by noise.
            best, others = max(tried, key=lambda value: value**self.power), []
        if abs(tried[best] - NATS) < NATS / 10:
            return best
        if across := [value for value in others if short[value] * short[best] < 0]:
            step = (across[0] / best) ** (short[best] / (short[best] - short[across[0]]))
        else:
            step = min(3, max(1 / 3, math.exp(short[best] / self.power)))
            # Information can peak inside a dial's range, so go where no run has done worse.
            worse = {value > best for value in others}
            step = next((way for way in (step, 1 / step) if (way > 1) not in worse), 1)
        return float(f"{min(best * step, self.most):.2g}")

    def search(self, first: float, information: Callable[[float], float], runs: int) -> float:
        """The value to report, given the first value's information and a budget of more runs."""
        tried = {self.first: first}
        while (value := self.after(tried)) not in tried and len(tried) <= runs:
            tried[value] = information(value)
        if min(tried) <= value <= max(tried):
            return value
        return min(tried, key=lambda each: abs(tried[each] - NATS))


# The information guard is asked for the nats, and is not tuned.
DIALS = {
    "vae": Dial("kl_weight", 1, most=1),
    "control_vae": Dial("target", NATS),
    "vae_free_bits": Dial("floor", 0.25, variants=({}, {"pooled": True})),
    "bn_vae": Dial("floor", 0.2, variants=({}, {"ramp": 1 / 3})),
    "info_vae": Dial("alpha", 0.25, most=1, power=2),
    "pretraining": Dial("floor", 0.25),
    "delta_vae": Dial("floor", 0.3),
    "vae_kl_warmup": Dial("ramp", 1, most=1),
    "vae_cyclical_annealing": Dial("ramp", 1, most=1),
    "guard": Dial("target", 1.3, most=2),
    "rst": Dial("gain", 1, power=-1),
    "lagging": Dial("period", 100, most=200, variants=({"ramp": 1 / 3},)),
}


def record_of(config: RunConfig, store: Store, where: Environment) -> Record:
    """The config's kept record, which is made if there is none."""
    if kept := Store(KEPT).find(config):
        return kept
    outcome = run_batch([config], store, where, jobs=1, progress=False)
    if config not in outcome.records:
        raise click.ClickException("\n".join(outcome.report()))
    (KEPT / "records").mkdir(parents=True, exist_ok=True)
    for file in (*(record := outcome.records[config]).files, "json"):
        shutil.copy(store.path(record, file), KEPT / "records")
    return record


@dataclass
class Search:
    """The runs of one method on one data set."""

    base: RunConfig
    store: Store
    where: Environment

    def outcome(self, **options: Any) -> tuple[float, float]:
        """A run's information and −ELBO. A run that diverges has no information."""
        record = record_of(self.base.changed(**options), self.store, self.where)
        if record.status == "failed":
            return 0.0, math.inf
        return record.measurements["mutual_information"], (
            record.test["reconstruction"] + record.test["kl"]
        )

    def attempt(self, **options: Any) -> tuple[float, float]:
        """A run's information and its price of a nat, which are printed."""
        (nats, loss), (_, plain) = self.outcome(**options), self.outcome(method="vae")
        price = (loss - plain) / max(nats, 1e-3)
        click.echo(
            f"{self.base.dataset} {options}: {nats:.2f} nats, −ELBO {loss:.2f}, {price=:.2f}"
        )
        return nats, price

    def choose(self, method: str, dial: Dial) -> Options:
        """The options to report: the cheaper variant, with its dial set."""
        first = [
            self.attempt(method=method, **v, **{dial.option: dial.first}) for v in dial.variants
        ]
        best = min(range(len(first)), key=lambda index: first[index][1])
        variant = dial.variants[best]

        def information(value: float) -> float:
            return self.attempt(method=method, **variant, **{dial.option: value})[0]

        return variant | {dial.option: dial.search(first[best][0], information, RUNS - len(first))}


def tuned(dataset: str, method: str, store: Store, where: Environment) -> Options:
    """A method's options on a data set."""
    dial = DIALS[method]
    if dataset != "moses":
        start = tuned("moses", method, store, where)
        dial = replace(dial, first=start.pop(dial.option), variants=(start,))
    return Search(base_config(f"{dataset}_validation", SEED), store, where).choose(method, dial)


@click.command(help=__doc__)
@click.argument("dataset", type=click.Choice(["moses", "ptb"]))
@click.option("--method", "methods", type=click.Choice(list(DIALS)), multiple=True)
@click.option("--data-dir")
@click.option("--out", type=Path, default="out/tuning")
def main(dataset: str, methods: tuple[str, ...], data_dir: str | None, out: Path) -> None:
    for method in methods or DIALS:
        options = tuned(dataset, method, Store(out), Environment(data_dir))
        click.echo(f"Chosen for {method} on {dataset}: {options}")


if __name__ == "__main__":
    main()
