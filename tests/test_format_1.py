"""Files that commit 04490e9 wrote, in `format_1/`. `expected.json` is what it made of them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from conftest import QUICK

from rst_nb.cli import run
from rst_nb.config import teacher_of
from rst_nb.records import read_record
from rst_nb.runs.batch import run_batch
from rst_nb.runs.store import Store
from rst_nb.training.data import load_data
from rst_nb.training.loop import Sampler

OLD = Path(__file__).parent / "format_1"
EXPECTED = json.loads((OLD / "expected.json").read_text())
FINISHED = QUICK.runs(["digits"], ["vae", "rst", "vae_free_bits"], 1, steps=20, curve_points=2)


@pytest.fixture
def store(tmp_path):
    return Store(shutil.copytree(OLD / "store", tmp_path / "store"))


@pytest.fixture
def steps(monkeypatch):
    """The training steps that are taken from now on."""
    seen, advance = [], Sampler.advance
    monkeypatch.setattr(Sampler, "advance", lambda self, i: seen.append(i) or advance(self, i))
    return seen


def batch(configs, store):
    return run_batch(configs, store, jobs=1, progress=False)


@pytest.mark.parametrize("path", sorted(OLD.glob("store/records/*.json")), ids=lambda p: p.stem)
def test_a_record_opens_whole(path):
    old, new = json.loads(path.read_text()), json.loads(read_record(path).to_json())
    before, after = old.pop("config"), new.pop("config")
    assert new == old | {"format": 3, "model": None}
    unused = {"alignment_weight", "free_bits", "target_margin"}
    assert {key: after[key] for key in before.keys() - unused} == {
        key: before[key] for key in before.keys() - unused
    }
    for was, now in [
        ("alignment_weight",) * 2,
        ("free_bits", "floor"),
        ("target_margin", "target"),
    ]:
        assert now not in after or after[now] == before[was]


def test_a_store_is_used_as_it_is(store, steps):
    configs = FINISHED + QUICK.teachers(["digits"])
    files = {path: path.read_bytes() for path in store.folder.rglob("*.*")}
    assert list(batch(configs, store).records) == configs and steps == []
    assert {path: path.read_bytes() for path in store.folder.rglob("*.*")} == files


def test_a_teacher_is_found_and_gives_the_same_rows(store):
    data = load_data("digits")
    rows = store.teacher(teacher_of(FINISHED[0]), data.fingerprint)(data.test["inputs"][:2])
    expected = torch.tensor(EXPECTED["teacher_rows"], dtype=torch.float64)
    torch.testing.assert_close(rows, expected, rtol=0, atol=1e-4)


def test_an_unfinished_run_goes_on_from_its_checkpoint(store, steps, float32):
    sizes = {"steps": 40, "curve_points": 4, "latent_dim": 8, "rows": 400}
    (config,) = QUICK.runs(
        ["synthetic_risk"], ["rst_lagrange"], 1, measurements=("variances",), **sizes
    )
    (checkpoint,) = store.folder.glob("checkpoints/*")
    # Generated floats can differ in their last bit between processors, and so their fingerprint.
    fingerprint = load_data("synthetic_risk", rows=400).fingerprint
    for path in (checkpoint, *store.folder.glob("teachers/synthetic*")):
        path.rename(path.with_stem(f"{path.stem[:-12]}{fingerprint}"))
    record = batch([config], store).records[config]
    assert steps == list(range(20, 40)) and not list(store.folder.glob("checkpoints/*"))
    assert record.test == pytest.approx(EXPECTED["resumed"], rel=1e-3, abs=1e-3)


def test_a_new_measurement_retrains_a_run_that_has_no_weights(store, steps, caplog):
    old, more = store.find(FINISHED[1]), FINISHED[1].changed(measurements=("variances",))
    assert "variances" in batch([more], store).records[more].measurements and len(steps) == 20
    assert "no stored weights" in caplog.text and read_record(store.path(old)) == old


def test_config_repeats_an_old_record(store, tmp_path, capsys, float32):
    old = store.find(FINISHED[2])
    assert run(["train", "--config", str(store.path(old)), "--out", str(tmp_path), "--json"]) == 0
    new = json.loads(capsys.readouterr().out)
    assert new["test"]["reconstruction"] == pytest.approx(old.test["reconstruction"], rel=1e-3)
    assert new["config"]["floor"] == 0.1 and (tmp_path / new["model"]).exists()
