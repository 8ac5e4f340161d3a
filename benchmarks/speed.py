"""Time training, the witness and the mixture fit beside their peers, on CIFAR-10 and the processor.

python -m benchmarks.speed [--data-dir DIR] [--out FILE]
"""

import json
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from time import perf_counter, sleep
from typing import Any

import click
import psutil
import torch
from sklearn.mixture import GaussianMixture
from torch import Tensor

from benchmarks import peers
from rst_nb import training
from rst_nb.config import PROFILES
from rst_nb.data import Data, load_data
from rst_nb.devices import describe
from rst_nb.files import FORMAT
from rst_nb.learner import Settings
from rst_nb.loop import Sampler, make_step
from rst_nb.methods import METHODS
from rst_nb.mixture import em_step, initial_mixture
from rst_nb.records import software
from rst_nb.runs import Place, execute
from rst_nb.teacher import Teacher

CPU, SEED = torch.device("cpu"), 1000


def seconds(call: Callable[[], Any]) -> float:
    started = perf_counter()
    call()
    return perf_counter() - started


def our_loop(method: str, teacher: Teacher, data_dir: str | None) -> dict[str, float]:
    """The shortest default run, in hundreds of steps, that ends at the target."""
    for steps in range(700, 6001, 100):
        config = PROFILES["paper"].runs(["cifar10"], [method], 1, steps=steps)[0]
        record = execute(replace(config, seed=SEED), teacher, Place(data_dir, "cpu")).record
        if (loss := record.test["reconstruction"] + record.test["kl"]) <= peers.TARGET:
            return {"seconds": record.seconds["training"], "steps": steps, "test_loss": loss}
    raise RuntimeError(f"{method} never reached {peers.TARGET}.")


def step_times(data: Data, teacher: Teacher) -> dict[str, float]:
    """The median step with and without the witness. They take turns, to meet the same noise."""
    loops, times = {}, {"vae": list[float](), "rst": list[float]()}
    for method in times:
        learner = training.build(Settings(method, SEED), data, teacher)
        sampler = Sampler(len(data.train["inputs"]), training.plan(learner.settings), CPU)
        loss = training.objective(learner, METHODS[method].objective)
        loops[method] = sampler, make_step(learner, loss, sampler.batch)[0]
    for step in range(600):
        for method, (sampler, take_step) in loops.items():
            sampler.advance(step)
            times[method].append(seconds(take_step))
    return {method: median(values) for method, values in times.items()}


def mixture_steps(points: Tensor, steps: int = 10) -> dict[str, dict[str, float]]:
    """The seconds of an EM step, and the log-likelihood after `steps` from the same start."""
    mixture = initial_mixture(points, 50)
    peer = GaussianMixture(
        50,
        tol=0,
        max_iter=1,
        warm_start=True,
        init_params="random_from_data",
        weights_init=mixture.weights.float().numpy(),
        means_init=mixture.means.float().numpy(),
        precisions_init=mixture.covariances.inverse().float().numpy(),
    )
    # Each call of fit ends with one more E-step, which the difference of two calls cancels.
    with warnings.catch_warnings(action="ignore"):
        peer.fit(points.numpy())
        short = seconds(partial(peer.fit, points.numpy()))
        long = seconds(partial(peer.set_params(max_iter=steps - 2).fit, points.numpy()))
    started = perf_counter()
    for _ in range(steps):
        mixture, _ = em_step(mixture, points)
    ours = (perf_counter() - started) / steps
    return {
        "rst_nb": {"seconds": ours, "log_likelihood": mixture.log_likelihood(points)},
        "scikit_learn": {
            "seconds": (long - short) / (steps - 3),
            "log_likelihood": float(peer.score(points.numpy())),
        },
    }


def mixture_scaling(points: Tensor, copies: int) -> dict[str, float]:
    """An EM step on jittered copies of the points: its seconds, and how far memory rises."""
    mixture, many = initial_mixture(points, 50), points.repeat(copies, 1)
    many += 0.1 * torch.randn_like(many)
    process = psutil.Process()
    before = peak = process.memory_info().rss
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(em_step, mixture, many)
        while not running.done():
            peak = max(peak, process.memory_info().rss)
            sleep(0.002)
    step = median(seconds(partial(em_step, mixture, many)) for _ in range(5))
    return {"rows": len(many), "seconds": step, "extra_megabytes": (peak - before) / 1e6}


@click.command(help=__doc__)
@click.option("--data-dir")
@click.option("--out", type=Path, default="out/benchmarks/speed.json")
def main(data_dir: str | None, out: Path) -> None:
    data = load_data("cifar10", data_dir)
    teacher = Teacher.fit(data.train["inputs"])
    points, images = teacher.points(data.train["inputs"]), data.train["inputs"] / 255
    found: dict[str, Any] = {"format": FORMAT, "hardware": describe(CPU), **software()}
    found["versions"] |= {"pythae": version("pythae")}
    found["mixture"] = mixture_steps(points)
    found["mixture_scaling"] = [mixture_scaling(points, copies) for copies in (1, 10)]
    found["step_seconds"] = step_times(data, teacher)
    found["training"] = {f"rst_nb_{m}": our_loop(m, teacher, data_dir) for m in ("vae", "rst")}
    click.echo(json.dumps(found, indent=1), err=True)
    for loop in (peers.plain_loop, peers.pythae_loop):
        torch.manual_seed(SEED)
        found["training"][loop.__name__] = loop(images, data.test["inputs"] / 255)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(found, indent=1) + "\n")
    click.echo(f"The figures are in {out}.")


if __name__ == "__main__":
    main()
