"""Time a training step on a GPU beside plain PyTorch's, and each feature beside the processor.

python -m benchmarks.gpu [--device cuda] [--rows N] [--out DIR]

It needs no data set: the images are smooth noise of CIFAR-10's shape.
"""

import json
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import click
import torch
from torch import Tensor

from benchmarks import peers
from rst_nb.audit import audit
from rst_nb.files import FORMAT, write_atomically
from rst_nb.guard import InformationGuard
from rst_nb.records import software
from rst_nb.teacher import Teacher
from rst_nb.training import fit
from rst_nb.training.core import Settings
from rst_nb.training.data.own import own_data
from rst_nb.training.devices import choose_device, describe, mixed_precision
from rst_nb.training.loop import Sampler, make_step
from rst_nb.training.methods import METHODS
from rst_nb.training.trainer import build, method_update, plan

BATCH, TURNS = 128, 5
ROWS_A_STEP = 100  # Each turn takes one step for so many rows of the data.
Call = Callable[[], object]


def smooth_noise(rows: int) -> Tensor:
    coarse = torch.rand(rows, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    return (255 * torch.nn.functional.interpolate(coarse, 32, mode="bilinear")).byte()


def seconds(call: Call, repeats: int, device: torch.device) -> float:
    """The mean time of a call, until the device has done all that it was given."""
    wait = torch.get_device_module(device).synchronize
    wait(device)
    started = perf_counter()
    for _ in range(repeats):
        call()
    wait(device)
    return (perf_counter() - started) / repeats


def our_step(method: str, images: Tensor, teacher: Teacher, device: torch.device) -> Call:
    settings = Settings(method=METHODS[method])
    model, splits = build(settings, own_data(images, hold_out=False), teacher, device)
    sampler, steps = Sampler(len(images), plan(settings), device), count()
    update = method_update(model, splits["train"])
    take_step, optimiser = make_step(model, update, sampler.batch, settings.method.capturable)

    def step() -> None:
        sampler.advance(number := next(steps))
        optimiser.param_groups[0]["lr"].fill_(sampler.plan.rate(number))
        take_step()

    return step


def peer_step(images: Tensor, device: torch.device, compiled: bool) -> Call:
    """Our network with its data on the device. Compiled, it has bfloat16 and CUDA graphs too."""
    encoder, decoder = (half.to(device) for half in peers.our_network())
    optimiser = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 1e-3, fused=True)
    data = images.to(device) / 255
    loss = torch.compile(peers.loss, mode="reduce-overhead", disable=not compiled)

    def step() -> None:
        batch = data[torch.randint(len(data), (BATCH,), device=device)]
        optimiser.zero_grad()
        with mixed_precision(device, allowed=compiled):
            value = loss(encoder, decoder, batch)
        value.backward()
        optimiser.step()

    return step


def step_seconds(images: Tensor, device: torch.device) -> dict[str, list[float]]:
    """Each loop's step in each turn. They take turns, after one that is not counted."""
    teacher = Teacher.fit(images)
    loops = {
        "plain": peer_step(images, device, compiled=False),
        "compiled": peer_step(images, device, compiled=device.type == "cuda"),
    }
    for method in ("vae", "rst", "information_guard"):
        loops[method] = our_step(method, images, teacher, device)
    times: dict[str, list[float]] = {name: [] for name in loops}
    for _ in range(1 + TURNS):
        for name, step in loops.items():
            times[name].append(seconds(step, len(images) // ROWS_A_STEP, device))
    return {name: turns[1:] for name, turns in times.items()}


def guard_batches(mean: Tensor, target: float) -> None:
    guard, log_variance = InformationGuard(target), torch.full_like(mean[:BATCH], -2.0)
    for batch in mean.split(BATCH)[:-1]:
        guard(batch.square().sum(1).mean() / 2, batch, log_variance)


def feature_seconds(images: Tensor, device: torch.device) -> dict[str, float]:
    """The median of three calls, with the inputs on `device`."""
    wide = torch.randn(len(images), 128, generator=torch.Generator().manual_seed(0)).to(device)
    narrow, x = wide[:, :32].contiguous(), images.to(device)
    steps = 4 * len(images) // ROWS_A_STEP
    calls: dict[str, Call] = {
        "Teacher.fit": partial(Teacher.fit, x),
        f"fit, {steps:,} steps": partial(fit, x, steps=steps, device=str(device), progress=False),
        "audit, 32 dimensions": partial(audit, narrow, std=0.4),
        "audit, 128 dimensions": partial(audit, wide, std=0.4),
        "InformationGuard(2), an epoch": partial(guard_batches, narrow, 2.0),
        "InformationGuard(20), an epoch": partial(guard_batches, narrow, 20.0),
    }
    return {
        name: median(seconds(call, 1, device) for _ in range(3)) for name, call in calls.items()
    }


@click.command(help=__doc__)
@click.option("--device", "name", default="cuda")
@click.option("--rows", type=click.IntRange(2 * BATCH), default=50_000)
@click.option("--out", type=Path, default="out/benchmarks")
def main(name: str, rows: int, out: Path) -> None:
    device, processor, images = choose_device(name), torch.device("cpu"), smooth_noise(rows)
    record: dict[str, Any] = {"format": FORMAT, **software(), "rows": rows}
    record |= {"hardware": describe(device), "processor": describe(processor)}
    record["step_seconds"] = step_seconds(images, device)
    record["seconds"] = {
        "device": feature_seconds(images, device),
        "processor": feature_seconds(images, processor),
    }
    text = json.dumps(record, indent=1) + "\n"
    write_atomically(path := out / "gpu.json", text.encode())
    click.echo(f"{path}\n{text}")


if __name__ == "__main__":
    main()
