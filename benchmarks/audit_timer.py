"""Print the median processor time and memory of some audits, with the rst_nb on the path."""

import json
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from time import process_time
from typing import Any

import numpy as np
import psutil

from rst_nb.audit import audit

WIDTH, LIVE, REPEATS = 32, 8, 3
SIZES = {
    "Gaussian": (2_000, 20_000, 200_000),
    "With x": (2_000, 20_000),
    "With labels": (10_000,),
    "Categorical": (10_000,),
    "Codebook": (10_000,),
    "Learned prior": (10_000,),
    "Given a class": (10_000,),
    "Given 2,000 classes": (10_000,),
    "Given a state": (2_000, 70_000),
    "Past log n": (1_000, 10_000, 100_000),
    "Past log n, curved": (1_000, 10_000),
}


def arguments(kind: str, rows: int) -> dict[str, Any]:
    """A latent of 32 dimensions. It holds 3 nats in 8 of them, but for the two past log n."""
    random = np.random.default_rng(0)
    source, classes = random.normal(size=(rows, WIDTH)), random.integers(10, size=rows)
    noise = np.where(np.arange(WIDTH) < LIVE, np.exp(-2 * 3 / LIVE), 1)
    mu = source * np.sqrt(1 - noise)
    plain = {"mu": mu, "var": noise}
    if kind == "With x":
        return plain | {"x": np.tanh(source @ random.normal(size=(WIDTH, 784)) / 6)}
    state, donors = source[:, -4:], np.arange(rows) % max(1, rows // 5)
    curved = np.tanh(source[:, :LIVE] @ random.normal(size=(LIVE, WIDTH)) / 2)
    kinds: dict[str, dict[str, Any]] = {
        "Gaussian": plain,
        "With labels": plain | {"labels": {"class": classes, "size": source[:, 0]}},
        "Categorical": {"logits": source.reshape(rows, 4, 8)},
        "Codebook": {"indices": source.reshape(rows, 2, 16).argmax(2)},
        "Learned prior": plain | {"mu": mu + curved, "prior": (curved, 0.0)},
        "Given a class": plain | {"mu": mu + np.eye(WIDTH)[classes], "given": classes},
        "Given 2,000 classes": plain | {"mu": mu + curved[donors], "given": donors},
        "Given a state": plain | {"mu": mu + np.tile(np.tanh(state), 8), "given": state},
        "Past log n": {"mu": source, "std": 0.3},
        "Past log n, curved": {"mu": curved, "std": 0.1},
    }
    return kinds[kind]


def measure(kind: str, rows: int) -> dict[str, Any]:
    given, process = arguments(kind, rows), psutil.Process()
    audit(**arguments(kind, 300))  # Touches the pages that this process shares with its parent.
    before = peak = process.memory_info().rss
    started = process_time()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(audit, **given)
        while wait([running], timeout=0.01).not_done:
            peak = max(peak, process.memory_info().rss)
    return {
        "seconds": round(process_time() - started, 2),
        "extra_megabytes": round((peak - before) / 1e6),
        "information": round(running.result().information or 0, 2),
        "saturated": running.result().saturated,
    }


def median(repeats: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: sorted(each[key] for each in repeats)[len(repeats) // 2] for key in repeats[0]}


if __name__ == "__main__":
    for kind in ("With x", "Given a state", "Past log n"):
        audit(**arguments(kind, 1000))  # Finishes the lazy imports.
    cases = [(kind, rows) for kind in sys.argv[1:] or SIZES for rows in SIZES[kind]]
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        measured = {
            f"{kind}, {rows:,} rows": median(pool.starmap(measure, [(kind, rows)] * REPEATS, 1))
            for kind, rows in cases
        }
    print(json.dumps(measured))
