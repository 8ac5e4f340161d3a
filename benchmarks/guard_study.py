"""Measure both guards in many training loops, and what they and the monitor add to a step.

python -m benchmarks.guard_study collapsing|healthy|cost [--data-dir DIR] [--out FOLDER]
"""

import json
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from random import Random
from time import perf_counter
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


def study_loops(loops: dict[str, Loop]) -> Found:
    runs: list[Found] = []
    for name, loop in loops.items():
        job = partial(every_run, name)
        first, *others = on_ranks(loop.ranks, job) if loop.ranks > 1 else [job()]
        if any(other != first for other in others):
            raise RuntimeError("The ranks ended with different models or weights.")
        runs += first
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
        self.count += function is torch.ops.aten._local_scalar_dense.default
        return function(*args, **kwargs or {})


def cost(data_dir: str | None, steps: int = 2000, counted: int = 200) -> Found:
    """The mean CIFAR-10 step of each. They take turns in a random order, to meet the same noise."""
    methods = {"plain": Method(), "plain again": Method(), "Monitor": Monitored()}
    methods |= {"InformationGuard": METHODS["information_guard"], "Guard": METHODS["guard"]}
    data, loops = load_data("cifar10", data_dir, rows=10_000), {}
    teacher = Teacher.fit(data.train["inputs"], guard_spec(128))
    for name, method in methods.items():
        beta = 150 if "Guard" in name else 10  # So that every model holds about as much.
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
                started = perf_counter()
                loops[name][1]()
                seconds[name] += (perf_counter() - started) * (step < steps)
    added = {name: (r.count - reads["plain"].count) / counted for name, r in reads.items()}
    return {
        "steps": steps,
        "step_seconds": {n: s / steps for n, s in seconds.items()},
        "reads_per_step": added,
    }


STUDIES: dict[str, Callable[[str | None], Found]] = {
    "cost": cost,
    "collapsing": lambda _: study_loops(COLLAPSING),
    "healthy": lambda _: study_loops(HEALTHY),
}


@click.command(help=__doc__)
@click.argument("study", type=click.Choice(list(STUDIES)))
@click.option("--data-dir")
@click.option("--out", type=Path, default="out/benchmarks")
def main(study: str, data_dir: str | None, out: Path) -> None:
    found = {"format": FORMAT, "hardware": describe(torch.device("cpu")), **software()}
    found |= STUDIES[study](data_dir)
    path = out / f"guard_{study}.json"
    write_atomically(path, (json.dumps(found, indent=1) + "\n").encode())
    click.echo(f"The results are in {path}.")


if __name__ == "__main__":
    main()
