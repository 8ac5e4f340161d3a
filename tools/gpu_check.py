"""Check this package on a GPU against the processor, and write one JSON report.

python -m tools.gpu_check [--device cuda] [--out out/gpu.json]

With `--device cpu` both sides are the processor, which tests the check itself.
"""

import json
import math
import multiprocessing
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing.synchronize import Barrier
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from xml.etree import ElementTree

import click
import torch
from torch import Tensor, nn
from torch.distributions import Laplace, Normal

from rst_nb.audit import audit
from rst_nb.certificate import certify, information
from rst_nb.config import PROFILES
from rst_nb.errors import BadInput
from rst_nb.files import FORMAT, write_atomically
from rst_nb.guard import Guard, InformationGuard
from rst_nb.monitor import Monitor
from rst_nb.records import read_record, software
from rst_nb.reproduce import configs_of, notebook
from rst_nb.runs.jobs import Environment, execute
from rst_nb.runs.workers import default_jobs
from rst_nb.teacher import Teacher, TeacherSpec
from rst_nb.training import Callback, FittedModel, fit
from rst_nb.training.data import load_data
from rst_nb.training.data.own import own_data
from rst_nb.training.devices import choose_device, describe
from rst_nb.training.evaluation import Evaluation
from rst_nb.training.loop import Loop
from rst_nb.training.methods import METHODS
from rst_nb.training.models import MODELS
from rst_nb.training.models.base import seeded
from rst_nb.training.trainer import build, train
from rst_nb.witness import Witness

ROOT, QUICK = Path(__file__).parent.parent, PROFILES["quick"]
NETWORKS, ROWS = [*MODELS, "own modules"], 200
Found = dict[str, Any]
Check = Callable[[str], Found]


def compare(measure: Check, tolerance: float, device: str) -> Found:
    """`measure` on both devices. Numbers must agree within `tolerance`, absolute plus relative."""

    def agree(ours: Any, theirs: Any) -> bool:
        if isinstance(ours, float) and isinstance(theirs, float):
            return abs(ours - theirs) <= tolerance * (1 + abs(ours))
        return bool(ours == theirs)

    expected, found = measure("cpu"), measure(device)
    differing = [key for key in expected | found if not agree(expected.get(key), found.get(key))]
    sides = {"processor": expected, "device": found, "tolerance": tolerance}
    return {"passed": not differing, "differing": differing, **sides}


@cache
def digits() -> tuple[Tensor, Teacher, Tensor]:
    """The training images, their teacher, and a latent that holds some of each image."""
    images = load_data("digits").train["inputs"]
    teacher = Teacher.fit(images, QUICK.teacher)
    return images, teacher, teacher.points(images)


def gpu_tests(device: str) -> Found:
    """The tests that are marked `gpu`. On the processor they are only collected and skipped."""
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", f"--junitxml={folder}/r.xml"]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        suite = ElementTree.parse(f"{folder}/r.xml").getroot()[0].attrib
    counts = {key: int(suite[key]) for key in ("tests", "failures", "errors", "skipped")}
    passed = done.returncode == 0 and (device == "cpu" or counts["skipped"] == 0)
    return {"passed": passed, **counts, "output": "" if passed else done.stdout[-4000:]}


def check_method(method: str, device: str) -> Found:
    """A whole run on each device, and then the device's model measured again on the processor.

    The devices draw different batches, so their runs agree only as two seeds do.
    """
    (config,) = QUICK.runs(["digits"], [method], 1, steps=40, curve_points=1)
    kept, models = ("reconstruction", "kl", "margin"), {}

    def run(where: str) -> Found:
        try:
            result = execute(config, digits()[1], Environment(device=where))
        except BadInput as refusal:
            return {"refused": str(refusal)}
        if result.model is None:
            raise RuntimeError(result.record.error)
        models[where], test = result.model, result.record.test
        return {"negative_elbo": test["reconstruction"] + test["kl"]}

    def measure(where: str) -> Found:
        metrics = Evaluation(models[device].to(where), load_data("digits")).metrics()[1]
        return {key: metrics[key] for key in kept if key in metrics}

    found = {"trained": compare(run, 0.25, device)}
    if device in models:
        found["same_weights"] = compare(measure, 0.01, device)
    return {"passed": all(part["passed"] for part in found.values()), **found}


def example(network: str) -> Found:
    """Arguments of `fit` for one of our networks, or for "own modules"."""
    if network == "own modules":
        with seeded(0):
            halves = {"encoder": nn.Linear(8, 2 * 8), "decoder": nn.Linear(8, 8)}
        return {"x": digits()[2][:ROWS], "latent_dim": 8, **halves}
    if network == "world":
        return {"x": load_data("moving_shapes", rows=ROWS).train["inputs"], "model": network}
    images, _, table = digits()
    strings = [
        " ".join(f"{value:.0f}" for value in row if value > 0) or "0" for row in table[:ROWS]
    ]
    x = {"images": images[:ROWS], "a table": table[:ROWS], "text": strings}[MODELS[network][0]]
    return {"x": x, "model": network}


def fit_network(network: str, device: str, **options: Any) -> FittedModel:
    """A short run. A network with several latents has no default view, so it gets no teacher."""
    method = "vae" if network in ("hierarchical", "world") else "rst"
    defaults: Found = {"method": method, "batch_size": 32, "curve_points": 1, "curve_rows": 32}
    return fit(**example(network) | defaults | options, device=device, progress=False)


def measure_network(network: str, device: str) -> Found:
    end = fit_network(network, device, steps=40).curve[-1]
    return {"negative_elbo": end["train_reconstruction"] + end["train_kl"]}


def measure_teacher(device: str) -> Found:
    images = digits()[0].to(device)
    rows = Teacher.fit(images, QUICK.teacher).to(device)(images)
    return {"information": information(rows), "first_row": float(rows[0].max())}


def measure_witness(device: str) -> Found:
    """The analytic latent earns the teacher's information, even where TF32 is allowed."""
    images, teacher, _ = digits()
    rows, before = teacher(images).float().to(device), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        witness = Witness(rows.mean(0), 64)
        log_prob = witness.log_prob(witness.analytic_code(rows))
    finally:
        torch.set_float32_matmul_precision(before)
    return {"margin": certify(rows, log_prob).margin, "error": float((log_prob - rows.log()).std())}


def audits(x: Tensor, mu: Tensor) -> dict[str, Found]:
    """The arguments of each kind of audit, for a latent `mu` of 8 dimensions."""
    q, steps, x = Normal(mu, 1.0), mu.reshape(-1, 4, 2), x.flatten(1).float()
    with seeded(0):
        teacher = nn.Sequential(nn.LayerNorm(x.shape[1]), nn.Linear(x.shape[1], 5), nn.Softmax(1))

    def loss(z: Tensor, rows: Tensor) -> Tensor:
        return (z - mu.index_select(0, rows)).square().sum(1)

    layers = {"top": q, "low": Normal(0 * mu, 1.0)}
    return {
        "gaussian": {"mu": q, "x": x},
        "sharp": {"mu": mu, "std": 0.01},
        "laplace": {"mu": Laplace(mu, 1.0)},
        "categorical": {"logits": 4 * mu},
        "codebook": {"indices": mu.argmax(1)},
        "labels": {"mu": q, "labels": mu.argmax(1), "groups": torch.arange(len(mu)).to(mu) // 2},
        "teacher": {"mu": q, "x": x, "teacher": teacher.to(mu.device)},
        "prior": {"mu": q, "prior": Normal(mu / 2, 1.0)},
        "given": {"mu": q, "given": mu[:, :2]},
        "mask": {"mu": Normal(steps, 1.0), "mask": steps[..., 0] < 9},
        "layers": {"mu": layers, "decoder_loss": lambda z, rows: loss(z["top"], rows)},
        "decoder": {"mu": q, "decoder_loss": loss},
    }


def measure_audits(device: str) -> Found:
    x, _, mu = digits()
    reports = {kind: audit(**each) for kind, each in audits(x.to(device), mu.to(device)).items()}
    verdicts = {f"{name}_verdict": report.verdict for name, report in reports.items()}
    return verdicts | {name: report.information for name, report in reports.items()}


def measure_guards(device: str) -> Found:
    """100 training calls on the same batches. The estimator's noise comes from the device."""
    x, _, mu = digits()
    x, mu = x.to(device), (mu / 2).to(device).requires_grad_()
    view, held, monitor = Guard.fit(x, mu.shape[1]), InformationGuard(0.5), Monitor()
    for start in range(0, 1000, 10):
        z, inputs = mu[start : start + 256], x[start : start + 256]
        with torch.autocast(mu.device.type, torch.bfloat16):
            (view(z, inputs) + held(z.square().sum(1).mean() / 2, z, 0 * z)).backward()
        monitor.update(z, 0 * z)
    readings = {"margin": view.margin, "guard_information": held.information, "weight": held.weight}
    return {key: float(value) for key, value in readings.items()} | dict(monitor.compute())


def measure_default_device(device: str) -> Found:
    """`fit` and the audit, for a user who has made the device PyTorch's default."""
    images = digits()[0]
    with torch.device(device):
        model = fit(images.to(device), steps=100, device=device, progress=False)
        mu, logvar = model.encode(images.to(device))
        verdict, shape = audit(mu, logvar, x=images).verdict, list(model.sample(2, seed=0).shape)
        return {"verdict": verdict, "shape": shape, "certified": model.certify(images).certified}


def papermill_batch(device: str) -> Found:
    """The stress test's quick profile on two workers, started as the guide starts it."""
    with TemporaryDirectory() as out:
        command = [sys.executable, "-m", "papermill", notebook("stress_test"), f"{out}/out.ipynb"]
        for name, value in {"profile": "quick", "device": device, "out": out, "jobs": "2"}.items():
            command += ["-p", name, value]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        records = [read_record(path) for path in Path(out).glob("records/*.json")]
    used = [record.provenance["hardware"]["device"] for record in records]
    expected = [describe(torch.device(device))["device"]] * len(configs_of(["stress_test"], QUICK))
    passed = done.returncode == 0 and used == expected
    return {"passed": passed, "runs": len(records), "output": "" if passed else done.stderr[-4000:]}


class StartTogether(Callback):
    """Holds each worker after its first 50 steps until all are there, and notes their time."""

    barrier: Barrier
    every = 50

    def after_step(self, loop: Loop) -> None:
        if loop.history.step == self.every:
            self.barrier.wait(120)
            self.warm_up = loop.history.seconds


def join(barrier: Barrier, threads: int) -> None:
    StartTogether.barrier = barrier
    torch.set_num_threads(threads)


def step_seconds(device: str) -> float:
    """One step of the paper profile's RST run, on random images of CIFAR-10's shape."""
    images = torch.randint(256, (2048, 3, 32, 32), generator=torch.Generator().manual_seed(0))
    data, steps = own_data(images.byte(), hold_out=False), 100 if device == "cpu" else 1000
    (config,) = PROFILES["paper"].runs(["cifar10"], ["rst"], 1, steps=50 + steps, curve_points=1)
    teacher = Teacher.fit(data.train["inputs"], TeacherSpec(covariance="spherical"))
    history = train(*build(config, data, teacher, device), [together := StartTogether()])
    return (history.seconds - together.warm_up) / steps


def time_step(count: int, device: str) -> Found:
    """The step with `count` workers at once."""
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(count), max(1, torch.get_num_threads() // count)
    with ProcessPoolExecutor(count, context, join, shared) as pool:
        seconds = list(pool.map(step_seconds, [device] * count))
    rate = sum(1 / each for each in seconds)
    return {"passed": 0 < rate < math.inf, "step_seconds": max(seconds), "steps_a_second": rate}


def checks(device: str) -> Iterator[tuple[str, Check]]:
    yield "tests", gpu_tests
    for method in METHODS:
        yield f"method {method}", partial(check_method, method)
    for network in NETWORKS:
        yield f"network {network}", partial(compare, partial(measure_network, network), 0.25)
    yield "teacher", partial(compare, measure_teacher, 1e-4)
    yield "witness", partial(compare, measure_witness, 1e-5)
    yield "audit", partial(compare, measure_audits, 1e-3)
    yield "guards", partial(compare, measure_guards, 0.1)
    yield "default device", partial(compare, measure_default_device, 0)
    yield "papermill", papermill_batch
    for count in range(1, min(8, default_jobs(device)) + 1):
        yield f"workers {count}", partial(time_step, count)


def outcome(check: Check, device: str) -> Found:
    """What a check found, or how it failed, and its seconds."""
    started = perf_counter()
    try:
        found = check(device)
    except Exception:
        found = {"passed": False, "error": traceback.format_exc()}
    return found | {"seconds": perf_counter() - started}


@click.command(help=__doc__)
@click.option("--device", default="cuda")
@click.option("--out", type=Path, default="out/gpu.json")
def main(device: str, out: Path) -> None:
    try:
        hardware = describe(choose_device(device))
    except BadInput as error:
        raise click.ClickException(str(error)) from error
    found: dict[str, Found] = {}
    report = {"format": FORMAT, **software(), "hardware": hardware, "cuda": torch.version.cuda}
    for name, check in checks(device):
        found[name] = each = outcome(check, device)
        click.echo(f"{'ok' if each['passed'] else 'FAILED':<7}{name} ({each['seconds']:.1f} s)")
        write_atomically(out, json.dumps(report | {"checks": found}, indent=1).encode())
    failed = [name for name, each in found.items() if not each["passed"]]
    click.echo(f"{len(failed)} of {len(found)} checks failed. The report is {out}.")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
