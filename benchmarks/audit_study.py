"""Measure the audit's error rates, and its cost beside another checkout.

python -m benchmarks.audit_study errors [CASE]... [--out FOLDER]
python -m benchmarks.audit_study cost [--baseline CHECKOUT] [--out FOLDER]

The study of errors goes on from the cases that its record holds for this commit.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import process_time
from typing import Any

import click
import numpy as np
import torch
from tqdm import tqdm

from benchmarks.audit_cases import NULLS, SLIGHT, Arguments
from rst_nb.audit import Report, audit
from rst_nb.audit.slips import COLLAPSE
from rst_nb.files import FORMAT, write_atomically
from rst_nb.records import software
from rst_nb.training.devices import describe

TRIALS, POWER_TRIALS, FIRST_SEED = 1000, 100, 100_000
STRENGTHS = {100: [0, 0.4, 0.6, 0.8, 1, 1.25, 1.5], 1000: [0, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4]}
ROOT = Path(__file__).parent.parent


def outcome(report: Report) -> str:
    """The label's result if there is one, and otherwise the verdict."""
    return report.labels["labels"].result if report.labels else report.verdict


def count_outcomes(reports: list[Report]) -> dict[str, int]:
    """How many of the latents each rule passes, and how many the audit calls collapsed."""
    return {
        "trials": len(reports),
        "passed": sum(outcome(r) in ("certified", "present") for r in reports),
        "any_test": sum(outcome(r) in ("certified", "present", "mean_only") for r in reports),
        "collapsed": sum(r.verdict == "collapsed" for r in reports),
        "any_cell": sum(any(cell.p_value < r.delta for cell in r.cells) for r in reports),
        "kl": sum(r.kl is not None and r.kl >= COLLAPSE for r in reports),
        "active_units": sum(r.active_units > 0 for r in reports),
    }


def trials(case: Callable[[np.random.Generator], Arguments], count: int = TRIALS) -> Arguments:
    started, seeds = process_time(), tqdm(range(FIRST_SEED, FIRST_SEED + count), disable=None)
    reports = [audit(**case(np.random.default_rng(seed)), seed=seed) for seed in seeds]
    return count_outcomes(reports) | {"seconds": round(process_time() - started, 1)}


def two_classes(rows: int, strength: float, random: np.random.Generator) -> Arguments:
    """Two classes, `strength` standard deviations of z to either side on one of four axes."""
    labels, mu = random.integers(2, size=rows), 0.8 * random.normal(size=(rows, 4))
    mu[:, 0] += strength * (2 * labels - 1)
    return {"mu": mu, "std": 0.6, "labels": labels}


def power() -> list[Arguments]:
    return [
        {"rows": rows, "strength": s} | trials(partial(two_classes, rows, s), POWER_TRIALS)
        for rows, strengths in STRENGTHS.items()
        for s in strengths
    ]


def save(path: Path, cases: dict[str, Any]) -> None:
    record = {"format": FORMAT, "hardware": describe(torch.device("cpu")), **software()}
    write_atomically(path, (json.dumps(record | {"cases": cases}, indent=1) + "\n").encode())


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("names", metavar="[CASE]...", nargs=-1)
@click.option("--out", type=Path, default="out/benchmarks")
def errors(names: tuple[str, ...], out: Path) -> None:
    """Count false passes, false collapses, and true passes."""
    cases: dict[str, Callable[[], Any]] = {"power": power}
    cases = {name: partial(trials, case) for name, case in (NULLS | SLIGHT).items()} | cases
    path = out / "audit_errors.json"
    record = json.loads(path.read_text()) if path.exists() else {}
    done = record["cases"] if record and record["commit"] == software()["commit"] else {}
    for name in names or cases:
        if name not in done:
            done[name] = cases[name]()
            save(path, done)
        click.echo(f"{name}: {done[name]}")


@main.command()
@click.option("--baseline", type=Path, help="A checkout of another commit, to time beside this.")
@click.option("--out", type=Path, default="out/benchmarks")
def cost(baseline: Path | None, out: Path) -> None:
    """Time the audits of `audit_timer`, in a new process for each checkout."""
    checkouts = {"now": ROOT} | ({"baseline": baseline.resolve()} if baseline else {})
    cases: dict[str, Any] = {}
    for release, checkout in checkouts.items():
        command = [sys.executable, str(ROOT / "benchmarks/audit_timer.py")]
        environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
        output = subprocess.check_output(command, cwd=checkout, env=environment)
        for name, measured in json.loads(output).items():
            cases.setdefault(name, {})[release] = measured
    save(out / "audit_cost.json", cases)
    for name, measured in cases.items():
        click.echo(f"{name}: {measured}")


if __name__ == "__main__":
    main()
