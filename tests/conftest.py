import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from playwright.sync_api import sync_playwright

from rst_nb.config import PROFILES
from rst_nb.teacher import Teacher
from rst_nb.training.data import load_data
from rst_nb.training.trainer import build

QUICK = PROFILES["quick"]
BIN = Path(sys.executable).parent
OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a trained model share a process. The dearest model is started first."""
    items.sort(key=lambda item: "quick" not in item.fixturenames)
    for item in items:
        group = "quick" if "quick" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RST_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def same_draws():
    """No test depends on what ran before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def quick(tmp_path_factory):
    """The folder that one whole `rst reproduce` on the quick profile fills."""
    out = tmp_path_factory.mktemp("quick")
    command = [BIN / "rst", "reproduce", "--jobs", "2", "--device", "cpu", "--out", out]
    done = subprocess.run(command, capture_output=True, text=True, cwd=out)
    assert done.returncode == 0, done.stderr[-3000:]
    return out


@pytest.fixture(scope="session")
def tables(quick):
    return pd.read_csv(quick / "tables.csv")


@pytest.fixture(scope="session")
def digits():
    data = load_data("digits")
    return data, Teacher.fit(data.train["inputs"], QUICK.teacher)


@pytest.fixture
def model_for(digits):
    """Builds an untrained quick-profile model on digits, and its splits."""
    return lambda method, **changes: build(
        QUICK.runs(["digits"], [method], 1, **changes)[0], *digits
    )


@pytest.fixture
def float32(monkeypatch):
    """Trains without bfloat16, as on a processor that lacks it."""
    monkeypatch.setattr("rst_nb.training.devices.has_bfloat16", lambda _: False)


@pytest.fixture(scope="module")
def browser():
    paths = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if not (path := next(paths, None)):
        pytest.fail("These tests need Chromium or Chrome on the PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=[OFFLINE], ignore_default_args=["--hide-scrollbars"]
        )
