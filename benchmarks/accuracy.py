"""Measure the audit's estimate, and its rivals', on posteriors whose information is known.

python -m benchmarks.accuracy [--draws N] [--out FOLDER]
python -m benchmarks.accuracy --peers PYTHON [--out FOLDER]

PYTHON is that of an environment with gmm-mi, latentmi, NumPy 1 and scikit-learn 1.5. Both commands
go on from the record that is in FOLDER, if the same commit wrote it.
"""

import json
import math
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any

import click
import numpy as np
import torch

from benchmarks.accuracy_cases import LARGE, SMALL, THIN, Arguments, Known
from rst_nb.audit import audit
from rst_nb.files import FORMAT, write_atomically
from rst_nb.information.density import gaussian_information
from rst_nb.information.latent import as_latent
from rst_nb.information.pairwise import pairwise
from rst_nb.information.posterior import Categorical, Gaussian, Posterior, pool
from rst_nb.records import software
from rst_nb.training.devices import describe

FIRST_SEED, MINIBATCH, PEER_SECONDS = 100_000, 512, 120
KINDS = {"small": SMALL, "large": LARGE, "thin": THIN}
CASES = SMALL | LARGE | THIN
PEERS = ("latentmi", "gmm-mi")
# The peers are slow, so they get four cases of different kinds.
PEER_CASES = ["Skewed and two-peaked", "10 classes", "Linear, 32 dimensions", "Bent"]


def posterior_of(case: Known) -> Posterior:
    """What the rivals get: the posterior, with any condition's effect taken out exactly."""
    given = case.unconditional or case.arguments
    if "indices" in given:
        indices = torch.from_numpy(given["indices"])
        return Categorical(torch.eye(int(indices.max()) + 1)[indices].log())
    if "probs" in given:
        return Categorical(torch.from_numpy(given["probs"]).log())
    if isinstance(given["mu"], torch.distributions.Distribution):
        return as_latent(given["mu"], prior=given["prior"]).posterior
    variance = given["var"] if "var" in given else np.square(given["std"])
    return as_latent(torch.from_numpy(given["mu"]), torch.as_tensor(np.log(variance))).posterior


def one_gaussian(q: Posterior) -> float:
    """The bound from one full-covariance Gaussian or, for a discrete latent, from frequencies."""
    if isinstance(q, Gaussian):
        return float(gaussian_information(q))
    if isinstance(q, Categorical):
        return float(q.kl(pool(q)).sum(1).mean())
    z = q.draw()
    return float(q.own_log_probs(z).mean() + (2 * math.pi * math.e * z.T.cov()).logdet() / 2)


def minibatch(q: Posterior) -> float:
    """The mean of log q(z | x) - log q(z), with q(z) the mixture over one batch."""
    batches = torch.arange(min(len(q), q.most_scored)).split(MINIBATCH)
    return float(torch.cat([pairwise(q[rows]).lower for rows in batches]).mean())


def timed(estimate: Callable[[], Any]) -> tuple[Any, float]:
    started = process_time()
    return estimate(), process_time() - started


def estimates(kind: str, name: str, seed: int) -> Arguments:
    """Each estimator's answer and processor time on one draw of a known posterior."""
    torch.manual_seed(seed)
    case = CASES[name](np.random.default_rng(seed))
    report, seconds = timed(lambda: audit(**case.arguments, seed=seed))
    q = posterior_of(case)
    answers = {
        "audit": (report.information, seconds),
        "kl": timed(lambda: float(q.kl().sum(1).mean())),
        "one_gaussian": timed(partial(one_gaussian, q)),
        "minibatch": timed(partial(minibatch, q)),
    }
    reported = {key: getattr(report, key) for key in ("estimator", "lower_bound", "upper_bound")}
    values = {key: {"value": value, "seconds": time} for key, (value, time) in answers.items()}
    return {"kind": kind, "truth": case.truth, **reported, **values}


def peer_estimate(python: Path, peer: str, name: str) -> Arguments:
    """A peer's answer on the first draw, or none if it runs out of time."""
    torch.manual_seed(FIRST_SEED)
    case = CASES[name](np.random.default_rng(FIRST_SEED))
    q, script = posterior_of(case), Path(__file__).with_name("accuracy_peer.py")
    with TemporaryDirectory() as folder:
        path = Path(folder, "case.npz")
        np.savez(path, source=case.source, mean=q.expectation().numpy(), z=q.draw().numpy())
        command = [python, script, peer, path, str(PEER_SECONDS)]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode > 0:
        raise RuntimeError(done.stderr)
    stopped = done.returncode < 0
    answer = {"value": None} if stopped else json.loads(done.stdout.splitlines()[-1])
    return {"truth": case.truth, "limit": PEER_SECONDS, **answer}


def jobs(draws: int, python: Path | None) -> Iterator[tuple[str, str, Callable[[], Arguments]]]:
    """Each measurement, after its case and its seed or peer."""
    if python:
        for name in PEER_CASES:
            yield from ((name, p, partial(peer_estimate, python, p, name)) for p in PEERS)
        return
    for seed in range(FIRST_SEED, FIRST_SEED + draws):
        for kind, cases in KINDS.items():
            yield from ((n, str(seed), partial(estimates, kind, n, seed)) for n in cases)


def peer_versions(python: Path) -> dict[str, str]:
    code = f"from importlib.metadata import version; print(*map(version, {PEERS}))"
    return dict(
        zip(PEERS, subprocess.check_output([python, "-c", code], text=True).split(), strict=True)
    )


@click.command(help=__doc__)
@click.option("--draws", default=3)
@click.option("--peers", "python", type=Path)
@click.option("--out", type=Path, default="out/benchmarks")
def main(draws: int, python: Path | None, out: Path) -> None:
    path = out / ("audit_accuracy_peers.json" if python else "audit_accuracy.json")
    head = {"format": FORMAT, "hardware": describe(torch.device("cpu")), **software()}
    if python:
        head["peers"] = peer_versions(python)
    before = json.loads(path.read_text()) if path.exists() else {}
    done = before["cases"] if before.get("commit", "") == head["commit"] else {}
    for name, key, measure in jobs(draws, python):
        if key not in done.setdefault(name, {}):
            done[name][key] = measure()
            write_atomically(path, (json.dumps(head | {"cases": done}, indent=1) + "\n").encode())
            click.echo(f"{name}, {key}", err=True)
    click.echo(f"The results are in {path}.")


if __name__ == "__main__":
    main()
