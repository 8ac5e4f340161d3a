"""Loading a folder, `fit` and `encode`, beside an earlier checkout and at ten times the rows.

python -m benchmarks.inputs [--baseline CHECKOUT] [--out DIR]

Each input is generated, and timed in a process of its own with one thread. A time is the least
processor time of three calls. Memory is how far the process's peak rises during the calls.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
import pandas as pd
import torch
from PIL import Image

from rst_nb.files import FORMAT, write_atomically
from rst_nb.records import software
from rst_nb.training.devices import describe

ROOT = Path(__file__).parent.parent
ROWS, STEPS = 20_000, 100

# It uses only names that commit ef8b351 has too.
TIMER = """
import json, sys, threading, time
import numpy as np, psutil
from rst_nb.training import fit
from rst_nb.training.data.own import own_data

def seconds(call):
    started = time.process_time()
    result = call()
    return time.process_time() - started, result

def least(call):
    times, results = zip(*(seconds(call) for _ in range(3)))
    return min(times), results[0]

path, steps, found = sys.argv[1], int(sys.argv[2]), {}
x = np.load(path) if path.endswith(".npy") else path
fit(np.eye(60), steps=1, progress=False, device="cpu")  # PyTorch loads much on its first step.
process = psutil.Process()
sizes = [process.memory_info().rss]

def watch():
    while True:
        sizes.append(process.memory_info().rss)
        time.sleep(0.01)

threading.Thread(target=watch, daemon=True).start()
if path.endswith((".npy", ".csv")):
    found["fit"], model = least(lambda: fit(x, steps=steps, progress=False, device="cpu"))
    found["encode"], _ = least(lambda: len(model.encode(x)))
else:
    found["load"], _ = least(lambda: len(own_data(path).splits))
print(json.dumps(found | {"megabytes": (max(sizes) - sizes[0]) / 1e6}))
"""


def write_images(folder: Path, count: int, size: tuple[int, int], suffix: str) -> Path:
    "Smooth random pictures."
    folder.mkdir()
    for number, seed in enumerate(np.random.default_rng(0).integers(256, size=(count, 6, 6, 3))):
        Image.fromarray(seed.astype(np.uint8)).resize(size).save(folder / f"{number}{suffix}")
    return folder


def write_inputs(folder: Path) -> dict[str, Path]:
    "The path of each input, by its description."
    random = np.random.default_rng(0)
    paths = {
        "3,000 PNG files, 32 × 32": write_images(folder / "png", 3000, (32, 32), ".png"),
        "300 JPEG files, 640 × 480": write_images(folder / "jpg", 300, (640, 480), ".jpg"),
        "5,000 images, 32 × 32": folder / "images.npy",
    }
    np.save(folder / "images.npy", random.integers(256, size=(5000, 32, 32, 3), dtype=np.uint8))
    for rows in (ROWS, 10 * ROWS):
        kind = random.integers(8, size=rows)
        numbers = 3 * random.normal(size=(8, 40))[kind] + random.normal(size=(rows, 40))
        np.save(paths.setdefault(f"{rows:,} rows of 40 numbers", folder / f"{rows}.npy"), numbers)
        mixed = pd.DataFrame(numbers[:, :6].round(3), columns=list("abcdef"))
        mixed["kind"], mixed["flag"] = np.array(list("stuvwxyz"))[kind], numbers[:, 6] > 0
        mixed.to_csv(paths.setdefault(f"{rows:,} rows in a mixed CSV", folder / f"{rows}.csv"))
    return paths


def measure(checkout: Path, path: Path) -> dict[str, float]:
    "What the code in `checkout` needs for one input."
    settings = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", TIMER, str(path), str(STEPS)]
    done = subprocess.run(command, cwd=checkout, env=settings, capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(done.stderr[-2000:])
    measured: dict[str, float] = json.loads(done.stdout)
    return measured


@click.command(help=__doc__)
@click.option("--baseline", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--out", type=click.Path(path_type=Path), default="out/benchmarks")
def main(baseline: Path | None, out: Path) -> None:
    rows = []
    with TemporaryDirectory() as folder:
        for name, path in write_inputs(Path(folder)).items():
            checkouts = {"now": ROOT}
            if baseline is not None and path.suffix != ".csv":
                checkouts["baseline"] = baseline
            for code, checkout in checkouts.items():
                rows.append({"input": name, "code": code} | measure(checkout, path))
                click.echo(rows[-1])
    record = {"format": FORMAT, **software(), "hardware": describe(torch.device("cpu"))}
    record |= {"steps": STEPS, "measured": rows}
    write_atomically(out / "inputs.json", json.dumps(record, indent=1).encode())


if __name__ == "__main__":
    main()
