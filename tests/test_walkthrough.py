"""The walkthrough with other settings. `nbdev-test` runs it with its own."""

import re
import subprocess
from pathlib import Path

import nbformat
from conftest import BIN

WALKTHROUGH = Path(__file__).parent.parent / "nbs/walkthrough.ipynb"


def printed(path):
    outputs = [o for cell in nbformat.read(path, 4).cells for o in cell.get("outputs", ())]
    return "".join(output.get("text", "") for output in outputs)


def rst_margin(path):
    return float(re.search(r"RST at β = 60: margin (\S+) nats", printed(path))[1])


def test_papermill_runs_it_from_another_folder_and_a_lower_gain_lowers_the_margin(tmp_path):
    command = [BIN / "papermill", WALKTHROUGH, "out.ipynb", "-p", "gain", "1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert 0 < rst_margin(tmp_path / "out.ipynb") < rst_margin(WALKTHROUGH) / 5
    healthy = re.compile(r"VAE at β = 1: margin ([+-]).*so it (\w+) the test")
    assert healthy.search(printed(WALKTHROUGH)).groups() == ("-", "fails")
    assert healthy.search(printed(tmp_path / "out.ipynb")).groups() in {
        ("+", "passes"),
        ("-", "fails"),
    }
