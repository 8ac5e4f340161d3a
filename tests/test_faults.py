"""Batches as real processes, killed, interrupted and run side by side."""

import json
import os
import random
import signal
import socket
import subprocess
import time
from contextlib import suppress

import psutil
import pytest
from conftest import BIN

from rst_nb.records import read_record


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


@pytest.fixture
def start(tmp_path):
    """Starts a program in a process group of its own, and ends that group after the test."""
    started = []

    def launch(program, *arguments):
        log = tmp_path / f"{len(started)}.log"
        # One thread a run, as in the reference batch, since the thread count can move last digits.
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        with log.open("w") as file:
            process = psutil.Popen(
                [BIN / program, *map(str, arguments)],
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


@pytest.fixture
def ends_well(quick, tmp_path):
    """Checks that a batch ends with the table of one that ran straight through."""

    def check(process):
        assert process.wait(300) == 0, process.log.read_text()
        assert (tmp_path / "tables.csv").read_text() == (
            quick / "tables/stress_test.csv"
        ).read_text()
        assert len([read_record(path) for path in records(tmp_path)]) == 8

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


def test_a_cluster_finishes_when_a_worker_is_killed(ends_well, start, reproduce, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    start("dask", "scheduler", "--port", port, *local)
    address = f"tcp://127.0.0.1:{port}"
    workers = [
        start("dask", "worker", address, "--nthreads", 1, "--no-nanny", *local) for _ in range(2)
    ]
    process = reproduce("--scheduler", address)
    wait_for(lambda: len(records(tmp_path)) >= 2)
    wait_for(lambda: workers[0].cpu_percent(0.2) > 20)
    workers[0].kill()
    assert len(records(tmp_path)) < 8
    ends_well(process)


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
    listening = [c for each in family for c in each.net_connections() if c.status == "LISTEN"]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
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
