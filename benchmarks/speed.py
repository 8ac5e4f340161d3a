"""Time training, the witness and the mixture fit beside their peers, on CIFAR-10 and the processor.

python -m benchmarks.speed [mixture] [training] [conventional] [--data-dir DIR] [--out DIR]
"""

import json
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import product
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
from rst_nb.config import PROFILES
from rst_nb.files import FORMAT, write_atomically
from rst_nb.records import software
from rst_nb.runs.jobs import Environment, execute
from rst_nb.teacher import Teacher
from rst_nb.teacher.mixture import em_step, initial_mixture
from rst_nb.training.core import Settings
from rst_nb.training.data import load_data
from rst_nb.training.data.own import Data
from rst_nb.training.devices import describe
from rst_nb.training.loop import Sampler, make_step
from rst_nb.training.methods import METHODS
from rst_nb.training.trainer import build, method_update, plan

CPU, SEED = torch.device("cpu"), 1000


def seconds(call: Callable[[], Any]) -> float:
    started = perf_counter()
    call()
    return perf_counter() - started


def our_loop(method: str, teacher: Teacher, data_dir: str | None) -> dict[str, float]:
    """The shortest default run, in hundreds of steps, that ends at the target."""
    for steps in range(700, 6001, 100):
        config = PROFILES["paper"].runs(["cifar10"], [method], 1, steps=steps)[0]
        record = execute(replace(config, seed=SEED), teacher, Environment(data_dir, "cpu")).record
        if (loss := record.test["reconstruction"] + record.test["kl"]) <= peers.TARGET:
            return {"seconds": record.seconds["training"], "steps": steps, "test_loss": loss}
    raise RuntimeError(f"{method} never reached {peers.TARGET}.")


def step_times(data: Data, teacher: Teacher) -> dict[str, float]:
    """The median step with and without the witness. They take turns, to meet the same noise."""
    loops, times = {}, {"vae": list[float](), "rst": list[float]()}
    for method in times:
        model, splits = build(Settings(method=METHODS[method], seed=SEED), data, teacher)
        sampler = Sampler(len(data.train["inputs"]), plan(model.settings), CPU)
        update = method_update(model, splits["train"])
        loops[method] = sampler, make_step(model, update, sampler.batch)[0]
    for step in range(600):
        for method, (sampler, take_step) in loops.items():
            sampler.advance(step)
            times[method].append(seconds(take_step))
    return {method: median(values) for method, values in times.items()}


def mixture_steps(points: Tensor, rounds: int = 5) -> dict[str, dict[str, float]]:
    """The seconds of an EM step, and the log-likelihood after equally many from the same start."""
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
    # The two sides take turns, and neither one's first step is counted.
    ours, theirs = [], []
    with warnings.catch_warnings(action="ignore"):
        peer.fit(points.numpy())
        mixture, _ = em_step(mixture, points)
        for _ in range(rounds):
            one, four = (
                seconds(partial(peer.set_params(max_iter=n).fit, points.numpy())) for n in (1, 4)
            )
            sleep(1)  # NumPy's BLAS threads spin on the cores for a while after their last call.
            started = perf_counter()
            for _ in range(5):
                mixture, _ = em_step(mixture, points)
            ours.append((perf_counter() - started) / 5)
            theirs.append((four - one) / 3)
    return {
        "rst_nb": {"seconds": median(ours), "log_likelihood": mixture.log_likelihood(points)},
        "scikit_learn": {
            "seconds": median(theirs),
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


def peer_races(
    data: Data, network: peers.Network, rates: tuple[float, ...]
) -> list[dict[str, Any]]:
    """Each peer's race on `network`, at each learning rate."""
    train, test, found = data.train["inputs"] / 255, data.test["inputs"] / 255, []
    for loop, rate in product((peers.plain_loop, peers.pythae_loop), rates):
        torch.manual_seed(SEED)
        about = {"loop": loop.__name__, "network": network.__name__, "rate": rate}
        found.append(about | loop(network, rate, train, test))
    return found


def mixture_part(data: Data, teacher: Teacher, data_dir: str | None) -> dict[str, Any]:
    points = teacher.points(data.train["inputs"])
    scaling = [mixture_scaling(points, copies) for copies in (1, 10)]
    return {"mixture": mixture_steps(points), "mixture_scaling": scaling}


def training_part(data: Data, teacher: Teacher, data_dir: str | None) -> dict[str, Any]:
    steps = step_times(data, teacher)
    races = {f"rst_nb_{method}": our_loop(method, teacher, data_dir) for method in ("vae", "rst")}
    races_of_peers = peer_races(data, peers.our_network, rates=(1e-3, 3e-3))
    return {"step_seconds": steps, "training": races, "peers": races_of_peers}


def conventional_part(data: Data, teacher: Teacher, data_dir: str | None) -> dict[str, Any]:
    return {"peers": peer_races(data, peers.conventional_network, rates=(1e-3,))}


PARTS = {"mixture": mixture_part, "training": training_part, "conventional": conventional_part}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--data-dir")
@click.option("--out", type=Path, default="out/benchmarks")
def main(parts: tuple[str, ...], data_dir: str | None, out: Path) -> None:
    data = load_data("cifar10", data_dir)
    teacher = Teacher.fit(data.train["inputs"])
    about = {"format": FORMAT, "hardware": describe(CPU), **software()}
    if parts != ("mixture",):
        about["versions"] |= {"pythae": version("pythae")}
    for part in parts or PARTS:
        text = json.dumps(about | PARTS[part](data, teacher, data_dir), indent=1) + "\n"
        write_atomically(path := out / f"speed_{part}.json", text.encode())
        click.echo(f"{path}\n{text}")


if __name__ == "__main__":
    main()
