"""Measure both guards in many training loops, and what they and the monitor add to a step.

python -m benchmarks.guard_study collapsing|healthy|cost|wide [--data-dir DIR] [--out FOLDER]

The first two keep each loop's runs in FOLDER, and go on from them. `wide` also times the checkout
at --baseline.
"""

import json
import os
import subprocess
import sys
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from random import Random
from time import process_time
from typing import Any

import click
import torch
from torch import Tensor, distributed
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.digits_vae import VAE, Loop, digits, held_out, on_ranks, sequence, spatial, train
from rst_nb.files import FORMAT, write_atomically
from rst_nb.guard import Guard, InformationGuard, guard_spec
from rst_nb.monitor import Monitor
from rst_nb.records import software
from rst_nb.teacher import Teacher
from rst_nb.training.core import Method, Settings, Step
from rst_nb.training.data import load_data
from rst_nb.training.devices import describe
from rst_nb.training.loop import Sampler, make_step
from rst_nb.training.methods import METHODS
from rst_nb.training.methods.guards import InformationGuarded
from rst_nb.training.trainer import build, method_update, plan

Found = dict[str, Any]
SEEDS, GUARDS = range(3), ("none", "InformationGuard", "Guard")
COLLAPSING = {
    "β = 20, Adam, batches of 128": Loop(),
    "Loss × 0.0001": Loop(loss_scale=1e-4),
    "Loss × 10,000": Loop(loss_scale=1e4),
    "Batches of 4": Loop(steps=4000, batch_size=4, learning_rate=1e-3),
    "16 accumulated batches of 8": Loop(steps=400, batch_size=8, accumulation=16),
    "16 accumulated batches of 128": Loop(steps=400, accumulation=16),
    "SGD with momentum": Loop(sgd=True, learning_rate=1e-2),
    "Two ranks": Loop(batch_size=64, ranks=2),
    "β jumps from 0 to 20": Loop(beta=lambda step: 0 if step < 750 else 20),
    "β jumps from 1 to 100": Loop(beta=lambda step: 1 if step < 750 else 100),
    "β cycles from 0 to 20": Loop(steps=2000, beta=lambda step: 20 * min(1, step % 500 / 250)),
}
SMALL_BETA = Loop(batch_size=32, learning_rate=1e-3, beta=lambda step: 0.05)
HEALTHY = {
    "Learning rate 0.0001": Loop(steps=5000, learning_rate=1e-4, beta=lambda step: 0.1),
    "Spatial latent": replace(SMALL_BETA, networks=spatial),
    "Sequence latent": replace(SMALL_BETA, networks=sequence),
}


def run(name: str, kind: str, seed: int) -> Found:
    """Train in one loop with one kind of guard. Each rank fits a `Guard` on rows of its own."""
    loop, images = (COLLAPSING | HEALTHY)[name], digits()[0]
    guard: Guard | InformationGuard | None = InformationGuard(2.0) if kind != "none" else None
    if kind == "Guard":
        rank = distributed.get_rank() if loop.ranks > 1 else 0
        latent_dim = VAE(loop)(images[:1])[-1].numel()
        guard = Guard.fit(images[rank :: loop.ranks], latent_dim, seed=seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = train(loop, guard, seed)
    found = {"loop": name, "guard": kind, "seed": seed, "warnings": len(caught)}
    return found | held_out(model, guard) | {"weight": guard and float(guard.weight)}


def every_run(name: str) -> list[Found]:
    return [run(name, kind, seed) for kind in GUARDS for seed in SEEDS]


def study_loops(loops: dict[str, Loop], folder: Path) -> Found:
    """The runs of every loop. Those that this commit has left in `folder` are not done again."""
    runs: list[Found] = []
    for number, (name, loop) in enumerate(loops.items()):
        if not (path := folder / f"{software()['commit']}-{number}.json").exists():
            job = partial(every_run, name)
            first, *others = on_ranks(loop.ranks, job) if loop.ranks > 1 else [job()]
            if any(other != first for other in others):
                raise RuntimeError("The ranks ended with different models or weights.")
            write_atomically(path, json.dumps(first).encode())
        runs += json.loads(path.read_text())
    return {"runs": runs}


@dataclass(frozen=True, kw_only=True)
class Monitored(Method):
    """A plain VAE whose every batch goes to a `Monitor`."""

    monitor: Monitor = field(default_factory=Monitor)

    def loss(self, step: Step) -> Tensor:
        self.monitor.update(step.posterior)
        return super().loss(step)


class HostReads(TorchDispatchMode):
    """Counts the reads of a tensor's value, each of which would wait for a GPU."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.count = 0

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.ops.aten._local_scalar_dense.default:
            self.count += 1
            if args[0].is_meta:  # It has no value, so any will do.
                return False if args[0].dtype == torch.bool else 1.0
        return function(*args, **kwargs or {})


def cost(data_dir: str | None, steps: int, counted: int = 100) -> Found:
    """The mean CIFAR-10 step of each. They take turns in a random order, to meet the same noise."""
    methods = {"plain": Method(), "plain again": Method(), "Monitor": Monitored()}
    methods |= {"InformationGuard": METHODS["information_guard"], "Guard": METHODS["guard"]}
    methods["InformationGuard, 20 nats"] = InformationGuarded(target=20)
    methods["InformationGuard, 20 dimensions"] = InformationGuarded(
        per_dimension=0.5, dimensions=20
    )
    data, loops = load_data("cifar10", data_dir, rows=10_000), {}
    teacher = Teacher.fit(data.train["inputs"], guard_spec(128))
    for name, method in methods.items():
        beta = 150 if name.endswith("Guard") else 10  # So that the guards have work to do.
        model, splits = build(Settings(method=method, kl_weight=beta), data, teacher)
        sampler = Sampler(len(data.train["inputs"]), plan(model.settings), torch.device("cpu"))
        update = method_update(model, splits["train"])
        take_step, optimiser = make_step(model, update, sampler.batch)
        optimiser.param_groups[0]["lr"].fill_(1e-3)
        loops[name] = sampler, take_step
    seconds, reads, random = dict.fromkeys(loops, 0.0), {n: HostReads() for n in loops}, Random(0)
    for step in range(counted + steps):
        for name in random.sample(list(loops), len(loops)):
            loops[name][0].advance(step)
            with reads[name] if step >= steps else nullcontext():
                started = process_time()
                loops[name][1]()
                seconds[name] += (process_time() - started) * (step < steps)
    added = {name: (r.count - reads["plain"].count) / counted for name, r in reads.items()}
    return {
        "steps": steps,
        "step_seconds": {n: s / steps for n, s in seconds.items()},
        "reads_per_step": added,
    }


def wide(baseline: Path | None) -> Found:
    """The seconds of a call on a wide latent, here and in the checkout at `baseline`."""
    timer = Path(__file__).with_name("guard_timer.py")
    checkouts = {"now": timer.parent.parent} | ({"baseline": baseline} if baseline else {})
    seconds = {}
    for name, checkout in checkouts.items():
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        output = subprocess.check_output([sys.executable, timer], env=environment)
        seconds[name] = json.loads(output)
    return {"call_seconds": seconds}


@click.command(help=__doc__)
@click.argument("study", type=click.Choice(["collapsing", "healthy", "cost", "wide"]))
@click.option("--data-dir")
@click.option("--out", type=Path, default="out/benchmarks")
@click.option("--steps", default=1200, help="The timed steps of `cost`.")
@click.option("--baseline", type=Path)
def main(study: str, data_dir: str | None, out: Path, steps: int, baseline: Path | None) -> None:
    torch.set_num_threads(1)  # So that processor time is the time of a step.
    found = {"format": FORMAT, "hardware": describe(torch.device("cpu")), **software()}
    if study == "cost":
        found |= cost(data_dir, steps)
    elif study == "wide":
        found |= wide(baseline)
    else:
        found |= study_loops(COLLAPSING if study == "collapsing" else HEALTHY, out / study)
    path = out / f"guard_{study}.json"
    write_atomically(path, (json.dumps(found, indent=1) + "\n").encode())
    click.echo(f"The results are in {path}.")


if __name__ == "__main__":
    main()
