"""Batches in this process: what is reused, what is redone, and what a failure costs."""

import errno
import fcntl
import json
import shutil
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from conftest import QUICK

from rst_nb.cli import run
from rst_nb.errors import BadInput
from rst_nb.paper.tables import observe_metrics
from rst_nb.report import open_section, stored
from rst_nb.runs import jobs as runs
from rst_nb.runs.batch import in_order, run_batch, still_to_do
from rst_nb.runs.jobs import Environment
from rst_nb.runs.store import Store
from rst_nb.runs.workers import local_cluster
from rst_nb.teacher import Teacher
from rst_nb.training import Callback, data, load
from rst_nb.training.loop import Checkpoint
from rst_nb.training.trainer import train

VAE, RST = CONFIGS = QUICK.runs(["digits"], ["vae", "rst"], 1, steps=4, curve_points=1)


def batch(configs, folder):
    return run_batch(configs, Store(folder), jobs=1, progress=False)


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def contents(folder):
    return {path.name: path.read_bytes() for path in (folder / "records").iterdir()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    batch(CONFIGS, folder := tmp_path_factory.mktemp("store"))
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "store")


@pytest.fixture
def executed(monkeypatch):
    """The configs that get executed from now on."""
    seen, execute = [], runs.execute
    monkeypatch.setattr(
        runs, "execute", lambda config, *rest: seen.append(config) or execute(config, *rest)
    )
    return seen


def test_a_finished_run_is_never_repeated(folder, executed):
    assert len(batch(CONFIGS, folder).records) == 2 and executed == []


def test_runs_go_seed_by_seed():
    configs = QUICK.runs(["digits"], ["vae"], 2) + QUICK.runs(["digits"], ["vae", "rst"], 2)
    assert [(c.seed, c.method_id) for c in in_order(configs)] == [
        (0, "vae"),
        (0, "rst"),
        (1, "vae"),
        (1, "rst"),
    ]


@pytest.mark.parametrize("file", ["json", "curves.csv", "samples.png"])
def test_a_truncated_file_is_named_and_its_run_redone(folder, executed, caplog, file):
    before = Store(folder).find(RST)
    path = Store(folder).path(before, file)
    path.write_bytes(path.read_bytes()[:50])
    assert batch(CONFIGS, folder).records[RST].test == before.test == Store(folder).find(RST).test
    assert executed == [RST] and caplog.text.count(path.name) == 1


def test_a_truncated_teacher_is_named_and_fitted_again(folder, caplog):
    (path,) = folder.glob("teachers/*")
    path.write_bytes(path.read_bytes()[:500])
    (record,) = batch([replace(RST, seed=5)], folder).records.values()
    assert record.teacher_fingerprint == Store(folder).find(RST).teacher_fingerprint
    assert path.name in caplog.text


def test_a_failed_write_loses_no_earlier_record(folder, monkeypatch):
    before, store, new = contents(folder), Store(folder), replace(RST, seed=1)
    monkeypatch.setattr("os.fsync", full_disk)
    assert "No space left" in batch([*CONFIGS, new], folder).report()[0]
    with pytest.raises(OSError, match="No space left"):
        store.write(runs.Result(replace(store.find(RST), test={}), {}))
    assert contents(folder) == before


@pytest.mark.parametrize("failing", ["os.fsync", "rst_nb.runs.jobs.train"])
def test_a_full_disk_stops_the_batch_at_its_first_run(folder, executed, monkeypatch, failing):
    """The write that fails is the result's, or a checkpoint's during training."""
    new = [replace(RST, seed=seed) for seed in range(1, 6)]
    monkeypatch.setattr(failing, full_disk)
    outcome = batch([RST, *new], folder)
    assert executed == new[:1] and outcome.left == new and list(outcome.records) == [RST]
    (line,) = outcome.report()
    assert "No space left" in line and "5 still to do" in line
    monkeypatch.undo()
    assert len(batch([RST, *new], folder).records) == 6


def test_the_command_names_a_full_disk_once_and_executes_no_notebook(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("os.fsync", full_disk)
    monkeypatch.delattr("rst_nb.reproduce.execute_notebook")
    assert run(["reproduce", "stress_test", "--jobs", "1", "--out", str(tmp_path)]) == 1
    assert capsys.readouterr().err.count("No space left") == 1


@pytest.fixture
def out_of_memory(monkeypatch):
    """Makes the runs that a condition picks fail as on a full GPU. Returns those that did."""

    def when(condition):
        def train_or_fail(model, *rest):
            if condition(model.settings):
                failed.append(model.settings)
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return train(model, *rest)

        failed, train = [], runs.train
        monkeypatch.setattr(runs, "train", train_or_fail)
        return failed

    return when


def test_a_broken_worker_does_not_empty_the_queue(folder, out_of_memory):
    failed, new = out_of_memory(lambda _: True), [replace(RST, seed=s) for s in range(1, 9)]
    outcome = batch(new, folder)
    assert failed == new[:2] and set(outcome.left) == set(new) and len(outcome.report()) == 1


def test_a_passing_lack_of_memory_costs_no_run(folder, out_of_memory):
    failed = out_of_memory(lambda _: not failed)
    outcome = batch([replace(RST, seed=seed) for seed in (1, 2)], folder)
    assert len(failed) == 1 and len(outcome.records) == 2 and not outcome.failures


def test_one_run_that_is_too_large_fails_alone(folder, out_of_memory):
    out_of_memory(lambda config: config.seed == 1)
    outcome = batch([replace(RST, seed=seed) for seed in (1, 2, 3)], folder)
    assert [c.seed for c in outcome.failures] == [1] and len(outcome.records) == 2
    assert not outcome.left


def test_a_worker_that_loses_its_data_does_not_empty_the_queue(folder, executed, monkeypatch):
    copies = [data.from_digits(None)]

    def once(_):
        if not copies:
            raise PermissionError(errno.EACCES, "Permission denied")
        return copies.pop()

    monkeypatch.setitem(data.DATASETS, "digits", once)
    outcome = batch([replace(RST, seed=seed) for seed in range(1, 9)], folder)
    assert len(executed) == 2 and len(outcome.left) == 8


def test_a_data_set_that_is_too_large_holds_up_no_other(tmp_path, out_of_memory):
    configs = QUICK.runs(
        ["digits", "synthetic_risk"], ["vae", "vae_free_bits"], 2, steps=2, rows=200
    )
    out_of_memory(lambda config: config.dataset == "digits")
    outcome = batch(configs, tmp_path)
    assert {config.dataset for config in outcome.left} == {"digits"} and len(outcome.records) == 4


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_with_no_locks(tmp_path, monkeypatch, caplog, executed, code):
    def flock(*_):
        raise OSError(code, "No locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.delattr("rst_nb.runs.batch.sleep")  # It has nothing to wait for.
    section = open_section("example", lambda _: {"all": CONFIGS}, store=tmp_path, out=tmp_path)
    section.publish(observe_metrics("example", section["all"]))
    assert executed == CONFIGS and caplog.text.count("no file locks") == 1
    assert (tmp_path / "tables.csv").exists() and not list(tmp_path.glob("claims/*"))


@pytest.mark.skipif(not hasattr(psutil.Process, "memory_maps"), reason="cannot list mapped files")
def test_no_stored_file_stays_mapped(folder, model_for):
    """Windows cannot replace or delete a file that is mapped."""

    class Look(Callback):
        def after_step(self, loop):
            mapped.extend(each.path for each in psutil.Process().memory_maps())

    class Stop(Callback):
        every = 2

        def after_step(self, loop):
            raise InterruptedError

    checkpoint, mapped = Checkpoint(folder / "checkpoint", seconds=0, every=1), []
    with pytest.raises(InterruptedError):
        train(*model_for("rst", steps=4), [checkpoint, Stop()])
    held = Teacher.load(next(folder.glob("teachers/*"))), load(next(folder.glob("models/*")))
    train(*model_for("rst", steps=4), [checkpoint, Look()])
    assert held and mapped and [path for path in mapped if str(folder) in path] == []


@pytest.mark.parametrize(
    "change",
    [
        {"kl_weight": 2},
        {"steps": 5},
        {"recipe": 0},
        {"rows": 800},
        {"teacher": replace(QUICK.teacher, smoothing=0.2)},
    ],
)
def test_a_changed_setting_reuses_nothing(folder, change):
    changed = replace(RST, **change)
    assert still_to_do([RST, changed], Store(folder), Environment()) == [changed]


def test_one_changed_pixel_reuses_nothing_and_replaces_nothing(folder, executed, monkeypatch):
    def retouched(_):
        digits = data.from_digits(None)
        digits.train["inputs"][0, 0, 0, 0] += 1
        return digits

    before = contents(folder)
    monkeypatch.setitem(data.DATASETS, "digits", retouched)
    assert still_to_do([RST], Store(folder), Environment()) == [RST]
    batch([RST], folder)
    assert executed == [RST] and len(list(folder.glob("teachers/*"))) == 2
    assert before.items() < contents(folder).items()
    with pytest.raises(BadInput, match="two copies of digits"):
        stored(CONFIGS, Store(folder), None)


def test_a_record_from_a_later_release_is_refused_and_kept(folder):
    path = Store(folder).path(Store(folder).find(RST))
    path.write_text(text := json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(BadInput, match="upgrade"):
        batch(CONFIGS, folder)
    assert path.read_text() == text


def test_a_measurement_added_to_a_finished_store_trains_nothing(folder, tmp_path, monkeypatch):
    more = RST.changed(measurements=("variances", "decoder_route", "block_swaps"))
    together, before = batch([more], tmp_path / "other").records[more], Store(folder).find(RST)
    monkeypatch.delattr(torch.optim, "Adam")
    monkeypatch.delattr(Teacher, "fit")
    assert still_to_do([RST, more], Store(folder), Environment()) == [more]
    after = batch([more], folder).records[more]
    assert after.measurements == together.measurements and "variances" in after.measurements
    assert (after.name, after.test, after.seconds) == (before.name, before.test, before.seconds)
    assert set(after.files) == {*before.files, "block_swaps.png"}
    assert still_to_do([RST, more], Store(folder), Environment()) == []


def test_a_measurement_that_fails_costs_no_training(tmp_path, folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(runs.MEASUREMENTS, "samples", lambda _: 1 / 0)
        assert "division by zero" in batch([RST], tmp_path).report()[0]
    monkeypatch.delattr("rst_nb.training.loop.Sampler.advance")
    assert batch([RST], tmp_path).records[RST].test == Store(folder).find(RST).test


def test_two_requests_for_one_run_train_it_once(tmp_path, executed):
    more = RST.changed(measurements=("variances",))
    assert set(batch([RST, more], tmp_path).records) == {RST, more} and executed == [RST]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"cut")])
def test_without_its_weights_a_record_stays_and_a_new_measurement_retrains(
    folder, executed, damage
):
    before, more = Store(folder).find(RST), RST.changed(measurements=("variances",))
    damage(folder / before.model)
    assert batch([RST], folder).records[RST] == before and executed == []
    after = batch([more], folder).records[more]
    assert len(executed) == 1 and after.test == before.test and after.files == before.files


def test_a_diverged_run_is_named_and_never_averaged(folder, executed):
    wild = replace(RST, seed=1, learning_rate=10)
    for _ in range(2):
        section = open_section("example", lambda _: {"all": [RST, wild]}, store=folder)
    section.publish(observe_metrics("example", section["all"]))
    assert executed == [wild] and set(section.summary["seeds"]) == {1}
    with pytest.raises(RuntimeError, match=r"digits-rst-seed1-\w+ failed: Diverged"):
        section.finish()


def test_saving_again_keeps_a_files_permissions_and_a_link_to_it(tmp_path, digits):
    path, link = tmp_path / "teacher", tmp_path / "link"
    path.touch(0o600)
    link.symlink_to(path)
    for target in (path, link):
        digits[1].save(target)
        assert path.stat().st_mode & 0o777 == 0o600
    assert link.is_symlink() and Teacher.load(path).spec == digits[1].spec


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch, digits):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    digits[1].save("~/teacher")
    assert Teacher.load("~/teacher").spec == digits[1].spec
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert Store("~/out").folder == tmp_path / "home/out"


@pytest.mark.slow
def test_a_remote_worker_keeps_its_checkpoint_until_the_result_is_stored(tmp_path, monkeypatch):
    def checkpoints_after_a_batch():
        store, where = Store(tmp_path / "out"), runs.Environment(device="cpu")
        run_batch([RST], store, where, scheduler=cluster.scheduler_address, progress=False)
        return len(list(tmp_path.glob("cache/checkpoints/*.safetensors")))

    with local_cluster(1) as cluster:
        with monkeypatch.context() as patch:
            patch.setattr(Store, "write", full_disk)
            assert checkpoints_after_a_batch() == 1
        assert checkpoints_after_a_batch() == 0
