"""Batches as real processes, killed, interrupted and run side by side."""

import json
import os
import random
import re
import shlex
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import nbformat
import psutil
import pytest
from conftest import BIN

from rst_nb.records import read_record
from rst_nb.reproduce import execute_notebook
from rst_nb.training import load

pytestmark = pytest.mark.slow
RUNS = 9  # In the stress test's quick profile.


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def records(out):
    return list(out.glob("records/*.json"))


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def listening(processes):
    return {
        c.laddr.ip for each in processes for c in each.net_connections() if c.status == "LISTEN"
    }


def weights(path):
    return {name: tensor.tolist() for name, tensor in load(path).state_dict().items()}


@pytest.fixture
def start(tmp_path):
    """Starts a program in a process group of its own, and ends that group after the test."""
    started = []

    def launch(program, *arguments):
        log = tmp_path / f"{len(started)}.log"
        # One thread a run, as in the reference batch, since the thread count can move last digits.
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PATH": f"{BIN}:{os.environ['PATH']}"}
        with log.open("w") as file:
            process = psutil.Popen(
                [program, *map(str, arguments)],
                stdout=file,
                stderr=subprocess.STDOUT,
                cwd=tmp_path,
                env=environment,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        process.log = log
        started.append(process)
        return process

    yield launch
    for process in alive(started):
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def reproduce(start, tmp_path):
    """Starts the stress test's eight quick runs, into `tmp_path`."""
    return lambda *options: start(
        "rst", "reproduce", "stress_test", "--device", "cpu", "--out", tmp_path, *options
    )


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    out = tmp_path_factory.mktemp("reference")
    command = [BIN / "rst", "reproduce", "stress_test", "--device", "cpu", "--out", out]
    subprocess.run([*command, "--jobs", "1"], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return out


@pytest.fixture
def ends_well(reference, tmp_path):
    """Checks that a batch ends with the table and the weights of one that ran straight through."""

    def check(process):
        assert process.wait(300) == 0, process.log.read_text()
        assert (tmp_path / "tables.csv").read_text() == (reference / "tables.csv").read_text()
        assert len(models := [read_record(path).model for path in records(tmp_path)]) == RUNS
        assert all(weights(tmp_path / model) == weights(reference / model) for model in models)

    return check


def test_three_kills_change_nothing(ends_well, reproduce, tmp_path):
    moments = random.Random(0)
    for progress in ("teachers/*.safetensors", "records/*seed0*.json", "records/*seed1*.json"):
        process = reproduce("--jobs", 2)
        wait_for(lambda progress=progress: list(tmp_path.glob(progress)))
        time.sleep(moments.uniform(0, 0.5))
        children = process.children(recursive=True)
        process.kill()
        assert process.wait() == -signal.SIGKILL and not (tmp_path / "tables.csv").exists()
        wait_for(lambda children=children: not alive(children), 30)
    ends_well(reproduce("--jobs", 2))


@pytest.fixture
def documented():
    """The guide's lines that start a cluster, word for word but for a port that is free."""
    guide = (Path(__file__).parent.parent / "nbs/guides/batches.md").read_text()
    block = re.search(r"(?s)## A cluster.*?```sh\n(.*?)```", guide)[1].replace("\\\n", "")
    with socket.create_server(("127.0.0.1", 0)) as free:
        block = block.replace("8786", str(free.getsockname()[1]))
    lines = [shlex.split(line, comments=True) for line in block.splitlines()]
    return [["env", *(word for word in line if word != "&")] for line in lines]


def test_the_guides_cluster_is_on_loopback_and_survives_a_killed_worker(
    ends_well, start, reproduce, documented, tmp_path
):
    scheduler, worker, batch = documented
    cluster = [start(*scheduler), start(*worker), start(*worker)]
    process = reproduce(*batch[batch.index("--scheduler") :])
    wait_for(lambda: len(records(tmp_path)) >= 2)
    assert listening(cluster) == {"127.0.0.1"}
    wait_for(lambda: cluster[1].cpu_percent(0.2) > 20)
    cluster[1].kill()
    assert len(records(tmp_path)) < RUNS
    ends_well(process)


BROKEN = """
import rst_nb.runs.jobs

def train(*_):
    print("tried a run", flush=True)
    raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

rst_nb.runs.jobs.train = train
"""


def test_a_broken_worker_is_left_out_and_costs_no_run(ends_well, start, reproduce, documented):
    scheduler, worker, batch = documented
    start(*scheduler)
    sound, broken = start(*worker), start(*worker, "--preload", BROKEN)
    wait_for(lambda: all("Registered to" in each.log.read_text() for each in (sound, broken)))
    ends_well(process := reproduce(*batch[batch.index("--scheduler") :]))
    assert broken.log.read_text().splitlines().count("tried a run") in (2, 3, 4)
    assert "Going on without the worker" in process.log.read_text()


def test_a_long_tmpdir_breaks_no_kernel_and_a_good_batch_is_quiet(
    ends_well, reproduce, tmp_path, monkeypatch
):
    (long := tmp_path / ("long" * 40)).mkdir()
    monkeypatch.setenv("TMPDIR", str(long))
    ends_well(process := reproduce("--jobs", 2))
    assert not re.search("(?i)interrupt|warning|error", process.log.read_text())


def test_a_kernel_is_never_interrupted_on_its_way_out(tmp_path, monkeypatch):
    cells = [nbformat.v4.new_code_cell("", metadata={"tags": ["parameters"]})]
    kernel = {"kernelspec": {"name": "python3", "display_name": "", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "n.ipynb")
    sent, before = [], set(psutil.Process().children())
    killpg = os.killpg
    monkeypatch.setattr(os, "killpg", lambda group, sig: sent.append(sig) or killpg(group, sig))
    assert execute_notebook(tmp_path / "n.ipynb", {"out": str(tmp_path)}) is None
    assert signal.SIGINT not in sent and set(psutil.Process().children()) <= before


def test_two_batches_share_one_store(ends_well, reproduce, tmp_path):
    first, second = reproduce("--jobs", 1), reproduce("--jobs", 1)
    seen = {}
    while first.poll() is None or second.poll() is None:
        for path in records(tmp_path):  # Always whole, and never written a second time.
            assert seen.setdefault(path, found := json.loads(path.read_text())) == found
        time.sleep(0.05)
    ends_well(first)
    ends_well(second)
    assert not list(tmp_path.rglob("*.partial"))


def test_a_local_cluster_is_on_loopback_and_ctrl_c_leaves_no_process(reproduce, tmp_path):
    process = reproduce("--jobs", 2)
    wait_for(lambda: records(tmp_path))
    family = [process, *process.children(recursive=True)]
    assert listening(family) == {"127.0.0.1"}
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(60) == 130
    wait_for(lambda: not alive(family), 10)
    assert "Traceback" not in process.log.read_text()


def test_ctrl_c_during_a_notebook_leaves_no_kernel(start):
    process = start("rst", "reproduce", "theory_checks", "--out", "interrupted")
    kernels = wait_for(
        lambda: [p for p in process.children() if "ipykernel_launcher" in p.cmdline()]
    )
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(120) == 130
    wait_for(lambda: not alive(kernels), 10)
