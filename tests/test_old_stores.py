"""Stores that earlier releases wrote: commit 04490e9 in `format_1/`, and ef8b351 in `format_2/`.

The JSON file beside each store is what that release made of it.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from conftest import QUICK

from rst_nb.cli import run
from rst_nb.config import name, read_config, teacher_of
from rst_nb.errors import BadInput
from rst_nb.files import load_tensors, save_tensors
from rst_nb.records import read_record
from rst_nb.runs.batch import run_batch
from rst_nb.runs.store import Store
from rst_nb.training import load
from rst_nb.training.data import load_data
from rst_nb.training.loop import Sampler

OLD = Path(__file__).parent / "format_1"
EXPECTED = json.loads((OLD / "expected.json").read_text())
FORMAT_2 = OLD.with_name("format_2")
EXPECTED_2 = json.loads((FORMAT_2 / "store.json").read_text())
FINISHED = QUICK.runs(["digits"], ["vae", "rst", "vae_free_bits"], 1, steps=20, curve_points=2)


@pytest.fixture
def store(tmp_path):
    return Store(shutil.copytree(OLD / "store", tmp_path / "store"))


@pytest.fixture
def store_2(tmp_path):
    return Store(shutil.copytree(FORMAT_2 / "store", tmp_path / "store_2"))


@pytest.fixture
def steps(monkeypatch):
    """The training steps that are taken from now on."""
    seen, advance = [], Sampler.advance
    monkeypatch.setattr(Sampler, "advance", lambda self, i: seen.append(i) or advance(self, i))
    return seen


def batch(configs, store):
    return run_batch(configs, store, jobs=1, progress=False)


def resumed(config, store):
    # Generated floats can differ in their last bit between processors, and so their fingerprint.
    fingerprint = load_data("synthetic_risk", rows=400).fingerprint
    for path in list(store.folder.glob("*/synthetic_risk*.safetensors")):
        path.rename(path.with_stem(f"{path.stem[:-12]}{fingerprint}"))
    return batch([config], store).records[config]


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
    record = resumed(config, store)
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


@pytest.mark.parametrize(
    "path", sorted(FORMAT_2.glob("store/records/*.json")), ids=lambda p: p.stem
)
def test_a_record_of_format_2_opens_whole_and_keeps_its_name(path):
    old, record = json.loads(path.read_text()), read_record(path)
    new = json.loads(record.to_json())
    before, after = old.pop("config"), new.pop("config")
    assert new == old | {"format": 3} and before.keys() <= after.keys()
    assert read_config(before) == record.config
    assert f"{name(record.config)}-{record.data_fingerprint}" == path.stem


def test_a_run_of_format_2_gives_the_same_codes_and_is_measured_with_no_training(store_2, steps):
    sizes = {"steps": 20, "curve_points": 2, "latent_dim": 8, "measurements": ("variances",)}
    (config,) = QUICK.runs(["digits"], ["rst_alpha_prefit"], 1, **sizes)
    record, data = batch([config], store_2).records[config], load_data("digits")
    x = data.test["inputs"][:2]
    ours = {
        "teacher_rows": store_2.teacher(teacher_of(config), data.fingerprint)(x).tolist(),
        "means": store_2.model(record).encode(x)[0].tolist(),
        "variances": record.measurements["variances"]["coordinates"],
    }
    torch.testing.assert_close(ours, {key: EXPECTED_2[key] for key in ours}, rtol=1e-3, atol=1e-5)
    assert steps == []


def test_a_checkpoint_of_format_2_is_found_and_goes_on(store_2, steps, float32):
    sizes = {"steps": 40, "curve_points": 4, "latent_dim": 8, "rows": 400, "measurements": ()}
    (config,) = QUICK.runs(["synthetic_risk"], ["control_vae"], 1, **sizes)
    assert resumed(config, store_2).test == pytest.approx(EXPECTED_2["resumed"], rel=1e-3, abs=1e-3)
    assert steps == list(range(20, 40)) and not list(store_2.folder.glob("checkpoints/*"))


@pytest.mark.parametrize(
    "odd",
    [
        {"method": "rst_lagrange", "target": -1.0},
        {"method": "rst_degraded", "rho": -0.5},
        {"path_margin": -0.1},
        {"views": [{"smoothing": 1.5}]},
    ],
    ids=str,
)
def test_a_stored_setting_that_is_now_out_of_bounds_opens_and_a_new_one_is_refused(odd, store_2):
    (path,) = store_2.folder.glob("records/digits-rst*.json")
    fields = json.loads(path.read_text())
    config = read_config(fields["config"])
    path.write_text(json.dumps(fields | {"config": fields["config"] | odd}))
    record = read_record(path)
    assert record.config != config and store_2.find(config) is None
    path.write_text(record.to_json())
    assert read_record(path) == record
    with pytest.raises(BadInput, match="must be"):
        config.changed(**odd)


def test_a_model_with_a_setting_that_is_now_out_of_bounds_opens(store_2):
    (path,) = store_2.folder.glob("models/*")
    tensors, details = load_tensors(path, "model")
    details["settings"] |= {"method": "rst_degraded", "rho": -0.5}
    save_tensors(path, "model", tensors, **details)
    assert load(path).settings.method.rho == -0.5
