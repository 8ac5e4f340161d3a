"""Time each feature as a user calls it, on a small and a large input.

python -m benchmarks.features [library] [notebook] [command] [make] [--data-dir DIR] [--out DIR]
python -m benchmarks.features library notebook --only fit --only sample

The small input is 2,000 Fashion-MNIST images, and the large one is SVHN's training split.
Each time is the median of three rounds. `--only` times some calls again, in the record at --out.
"""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import click
import nbformat
import numpy as np
import pandas as pd
import torch
from nbclient import NotebookClient
from PIL import Image

from benchmarks.speed import seconds
from rst_nb.files import FORMAT, write_atomically
from rst_nb.records import software
from rst_nb.reproduce import OwnKernel
from rst_nb.teacher import Teacher, TeacherSpec
from rst_nb.training.data import load_data
from rst_nb.training.devices import describe

ROOT, RST = Path(__file__).parent.parent, Path(sys.executable).with_name("rst")
INPUTS = {"small": ("fashion_mnist", 2000), "large": ("svhn", None)}
MOST_FILES = 20_000
ROUNDS = 3
SHARP = -3.0  # A log-variance at which 32 dimensions hold far more than log n nats
Timing = Iterator[tuple[str, float]]

SETUP = """
import numpy as np, pandas as pd, torch
from torch.distributions import Laplace, Normal
from rst_nb.audit import audit, compare
from rst_nb.guard import Guard, InformationGuard
from rst_nb.monitor import Monitor
from rst_nb.teacher import Teacher
from rst_nb.training import fit
from rst_nb.training.data.own import own_data

folder = {folder!r}
x, mu, logvar = (torch.tensor(np.load(folder + "/images.npz")[k]) for k in ("x", "mu", "logvar"))
sharp = torch.tensor(np.load(folder + "/sharp.npz")["logvar"])
table = pd.read_csv(folder + "/table.csv")
mask = torch.arange(8) <= torch.arange(len(x))[:, None] % 8
q, logits, steps = Normal(mu, (logvar / 2).exp()), mu.view(-1, 4, 8), mu.view(-1, 8, 4)

def calls(call):
    for step in range(1000):
        rows = slice(start := step * 128 % (len(x) - 128), start + 128)
        if (term := call(mu[rows].clone().requires_grad_(), rows)) is not None:
            term.backward()

def guarded(logvar, **targets):
    held = InformationGuard(**targets)
    calls(lambda z, rows: held(z.square().sum(), z, logvar[rows]))

def monitored(logvar):
    monitor = Monitor()
    calls(lambda z, rows: monitor.update(z, logvar[rows]))
    return monitor.compute()
"""
CALLS = {
    "load a folder": "own_data(f'{folder}/images');",
    "teacher": "Teacher.fit(x)",
    "fit": "model = fit(x, device='cpu')",
    "encode": "model.encode(x)",
    "sample": "model.sample(len(x)).shape",
    "reconstruct": "model.reconstruct(x).shape",
    "fit, a table with labels": "fit(table.drop(columns='y'), labels=table.y, device='cpu')",
    "audit": "audit(q)",
    "audit, past log n": "audit(mu, logvar=sharp)",
    "audit, Laplace": "audit(Laplace(mu, 1.0))",
    "compare two": "compare({'wide': audit(q), 'sharp': audit(mu, logvar=sharp)})",
    "audit with x": "audit(q, x=x)",
    "audit, categorical": "audit(logits=logits)",
    "audit, codebook": "audit(indices=logits.argmax(2))",
    "audit, learned prior": "audit(q, prior=Normal(mu / 2, 1.0))",
    "audit, condition": "audit(q, given=mu[:, :4])",
    "audit, sequences": "audit(Normal(steps, 1.0), mask=mask)",
    "audit, two layers": "audit({'top': Normal(mu[:, :8], 1.0), 'low': Normal(mu[:, 8:], 1.0)})",
    "audit, decoder": "audit(q, decoder_loss=lambda z, rows: (z - mu[rows]).square().sum(1))",
    "Guard.fit": "guard = Guard.fit(x, 32)",
    "Guard, 1,000 calls": "calls(lambda z, rows: guard(z, x[rows]))",
    "InformationGuard, 1,000 calls": "guarded(logvar, target=2.0)",
    "InformationGuard at 40 nats, 1,000 calls": "guarded(sharp, target=40.0)",
    "InformationGuard for dimensions, 1,000 calls": "guarded(logvar, per_dimension=0.5)",
    "Monitor, 1,000 calls": "monitored(logvar)",
}
COMMANDS = {
    "fit": "train --dataset images.npz --device cpu --out out",
    "fit, a table with labels": "train --dataset table.csv --labels y --device cpu --out out",
    "audit": "audit posterior.npz",
    "audit, past log n": "audit sharp.npz",
    "compare two": "audit posterior.npz sharp.npz",
    "audit with x": "audit images.npz",
    "audit, categorical": "audit logits.npz",
    "audit, codebook": "audit indices.npz",
    "audit, learned prior": "audit prior.npz",
    "audit, condition": "audit given.npz",
}


def write_input(folder: Path, name: str, rows: int | None, data_dir: str | None) -> None:
    """The images as files and as an array, and posteriors and a table of their components."""
    x = load_data(name, data_dir).train["inputs"][:rows]
    mu = Teacher.fit(x[:2000], TeacherSpec(2)).points(x).numpy()
    posterior, logits = {"mu": mu, "logvar": 0 * mu}, mu.reshape(-1, 4, 8)
    archives: dict[str, dict[str, Any]] = {
        "images": posterior | {"x": x.numpy()},
        "posterior": posterior,
        "sharp": posterior | {"logvar": np.full_like(mu, SHARP)},
        "logits": {"logits": logits},
        "indices": {"indices": logits.argmax(2)},
        "prior": posterior | {"prior_mu": mu / 2, "prior_logvar": 0 * mu},
        "given": posterior | {"given": mu[:, :4]},
    }
    (folder / "images").mkdir(parents=True)
    for archive, arrays in archives.items():
        np.savez(folder / archive, **arrays)
    table = pd.DataFrame(mu[:, :16]).add_prefix("component ")
    classes = np.array(list("abcdefgh"))[logits.argmax(2)]
    table.assign(kind=classes[:, 3], y=classes[:, 0]).to_csv(folder / "table.csv", index=False)
    for number, image in enumerate(x[:MOST_FILES].movedim(1, 3).squeeze(3).numpy()):
        Image.fromarray(image).save(folder / f"images/{number}.png", compress_level=1)


def library(folder: Path) -> Timing:
    """The calls alone, after the imports."""
    names: dict[str, Any] = {}
    exec(SETUP.format(folder=str(folder)), names)
    for feature, code in CALLS.items():
        yield feature, seconds(partial(exec, code, names))


def notebook(folder: Path) -> Timing:
    """The same calls as cells of a new kernel, with their progress bars and displayed results."""
    sources = [SETUP.format(folder=str(folder)), *CALLS.values()]
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    book = nbformat.v4.new_notebook(cells=cells)
    NotebookClient(book, kernel_name="python3", kernel_manager_class=OwnKernel).execute()
    for feature, cell in zip(CALLS, book.cells[1:], strict=True):
        times = [cell.metadata.execution[f"iopub.status.{state}"] for state in ("busy", "idle")]
        started, ended = map(datetime.fromisoformat, times)
        yield feature, (ended - started).total_seconds()


def call(folder: Path, *words: str | Path, statuses: tuple[int, ...] = (0,)) -> None:
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    if done.returncode not in statuses:
        raise RuntimeError(done.stderr)


def command(folder: Path) -> Timing:
    """The whole process. An audit's status of 1 is a verdict."""
    for feature, line in COMMANDS.items():
        statuses = (0, 1) if line.startswith("audit") else (0,)
        yield feature, seconds(partial(call, folder, RST, *line.split(), statuses=statuses))
    shutil.rmtree(folder / "out")


def make(folder: Path) -> Timing:
    """The commands of two targets. `make figures` rewrites its checkout, so it gets a clone."""
    yield "make run", seconds(partial(call, folder, RST, "reproduce", "--device", "cpu"))
    call(folder, "git", "clone", "--quiet", ROOT, "clone")
    publish = sys.executable, "-m", "tools.publish"
    yield "make figures", seconds(partial(call, folder / "clone", *publish))
    for made in ("out", "clone"):
        shutil.rmtree(folder / made)


WAYS: dict[str, Callable[[Path], Timing]] = {
    way.__name__: way for way in (library, notebook, command, make)
}


@click.command(help=__doc__)
@click.argument("ways", nargs=-1, type=click.Choice(list(WAYS)))
@click.option("--only", multiple=True, type=click.Choice(list(CALLS)))
@click.option("--data-dir")
@click.option("--out", type=Path, default="out/benchmarks")
def main(ways: tuple[str, ...], only: tuple[str, ...], data_dir: str | None, out: Path) -> None:
    about = {"format": FORMAT, "hardware": describe(torch.device("cpu")), **software()}
    for name in set(CALLS) - set(only or CALLS):
        del CALLS[name]
    for way in ways or WAYS:
        path = out / f"features_{way}.json"
        record = json.loads(path.read_text()) if only else about | {"seconds": {}}
        if only:
            record.setdefault("other_commits", {}).update(dict.fromkeys(only, about["commit"]))
        for size in ["small"] if way == "make" else INPUTS:
            with TemporaryDirectory() as folder:
                if way != "make":
                    write_input(Path(folder), *INPUTS[size], data_dir)
                rounds = [dict(WAYS[way](Path(folder))) for _ in range(ROUNDS)]
            medians = {name: median(each[name] for each in rounds) for name in rounds[0]}
            record["seconds"].setdefault(size, {}).update(medians)
        text = json.dumps(record, indent=1) + "\n"
        write_atomically(path, text.encode())
        click.echo(f"{path}\n{text}")


if __name__ == "__main__":
    main()
