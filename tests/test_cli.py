import io
import json
import shutil
from functools import partial
from importlib import import_module
from inspect import signature
from pathlib import Path

import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from threadpoolctl import threadpool_info

from rst_nb import reproduce, teacher
from rst_nb.cli import main, run
from rst_nb.cli.train import metrics_table, new_config, train_command
from rst_nb.paper.sections import stress_test
from rst_nb.report import open_section
from rst_nb.runs.store import Store

DIGITS = ["train", "--dataset", "digits", "--steps", "20", "--device", "cpu"]
METRICS = {"margin", "alignment_loss", "information", "reconstruction", "kl", "active_units"}
METRICS |= {"effective_rank", "path_residual", "margin_sampled"}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_train_prints_just_the_record_and_config_repeats_it(capsys, tmp_path):
    assert run([*DIGITS, "--method", "rst", "--seed", "3", "--kl-weight", "2", "--json"]) == 0
    printed = capsys.readouterr().out
    first, (path,) = json.loads(printed), tmp_path.glob("out/paper/records/*.json")
    assert set(first["train"]) > METRICS and set(first["test"]) > METRICS | {"probe_margin_mean"}
    assert (first["config"]["seed"], first["config"]["kl_weight"]) == (3, 2)
    assert 0 < first["seconds"]["training"] < first["seconds"]["total"]

    assert run(["train", "--config", str(path), "--device", "cpu", "--json"]) == 0
    second = json.loads(capsys.readouterr().out)
    assert second["test"] == first["test"] and second["seconds"] != first["seconds"]
    assert path.read_text() == printed


def test_a_repeat_takes_its_records_threads_and_gives_them_back(tmp_path, monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    assert run([*DIGITS, "--method", "rst"]) == 0
    (path,), seen, fit = tmp_path.glob("out/paper/records/*.json"), set(), teacher.Teacher.fit

    def watched(*arguments):
        seen.update([torch.get_num_threads()], (pool["num_threads"] for pool in threadpool_info()))
        return fit(*arguments)

    monkeypatch.setattr(teacher.Teacher, "fit", watched)
    torch.set_num_threads(2)
    assert run(["train", "--config", str(path), "--device", "cpu"]) == 0
    assert seen == {1} and torch.get_num_threads() == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train --dataset imagenet --method vae", "Unknown data set 'imagenet'"),
        ("train --dataset digits --method gan", "Unknown method 'gan'"),
        ("train --method rst", "--dataset"),
        ("train --dataset cifar10 --latent-dim 8", "lower components"),
        ("train --dataset digits --gain 0", "gain"),
        ("train --dataset digits --size 8", "for your data"),
        ("train --dataset digits --model mlp", "takes a table"),
        ("train --dataset moving_shapes --components 4", "fits no teacher"),
        ("reproduce --dataset imagenet", "No chosen section runs on 'imagenet'"),
        ("train --dataset digits --method vae --steps 0", "--steps"),
        ("train --dataset digits --method vae --kl-weight nan", "kl_weight"),
        ("train --dataset digits --method vae --device cuda:63", "no device"),
        ("train --dataset digits --method rst_uniform", "teacher is constant"),
        ("train --dataset cifar10 --method vae --data-dir nowhere", "nowhere/uoft-cs/cifar10"),
        ("train --config missing.json", "missing.json"),
        (f"train --config {__file__}", "not JSON"),
        ("reproduce table_99", "Unknown section 'table_99'"),
        ("reproduce --profile huge", "--profile"),
        ("reproduce stress_test --profile paper --data-dir nowhere", "--data-dir"),
        ("reproduce --jobs 0", "--jobs"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(capsys, arguments, cause):
    assert run(arguments.split()) == 2
    output = capsys.readouterr()
    assert output.out == "" and output.err.count("\n") == 1 and cause in output.err


def test_a_crash_is_not_a_verdict(capsys, monkeypatch):
    monkeypatch.setattr("rst_nb.cli.audit.audit_files", lambda *_, **__: 1 / 0)
    assert run(["audit", "codes.npz"]) == 3
    output = capsys.readouterr()
    assert output.out == "" and "ZeroDivisionError" in output.err


def test_a_generated_data_set_gets_the_views_of_its_section():
    config = new_config({"dataset": "moving_shapes", "method": "block_rst"}, None)
    assert [view.name for view in config.views] == ["object", "speed"]


def test_every_section_draws_from_an_empty_store(tmp_path):
    for name in reproduce.SECTIONS[1:]:
        module = import_module(f"rst_nb.paper.sections.{name}")
        section = open_section(name, module.runs, "paper", fingerprints=[])
        section.publish(module.observations(section))
        for function in (f for f in module.__all__ if f.endswith("_figure")):
            if list(signature(draw := getattr(module, function)).parameters) == ["section"]:
                assert isinstance(draw(section), Figure)
    assert len((tmp_path / "out/paper/tables.csv").read_text().splitlines()) == 1


def test_a_diverged_run_has_status_1_and_no_metrics(capsys):
    assert run([*DIGITS, "--method", "vae", "--kl-weight", "1e39", "--json"]) == 1
    output = capsys.readouterr()
    record = json.loads(output.out)
    assert record["status"] == "failed" and record["test"] == {} and "Diverged" in output.err


def test_a_dry_run_lists_what_is_left_and_writes_nothing(capsys, quick, tmp_path):
    assert run(["reproduce", "stress_test", "--profile", "paper", "--dry-run"]) == 0
    seeds = [line.split("-")[2] for line in capsys.readouterr().out.splitlines()]
    assert seeds == ["seed0"] * 9 + ["seed1"] * 8 + ["seed2"] * 8 and not list(tmp_path.iterdir())
    assert run(["reproduce", "--out", str(quick), "--dry-run"]) == 0
    assert capsys.readouterr().out == ""


def test_one_failing_run_stops_no_other_and_is_named(capsys, monkeypatch, tmp_path):
    def runs(profile):
        return {"table_10": profile.runs(["digits"], ["rst_uniform", "vae"], 1, steps=5)}

    monkeypatch.setattr(stress_test, "runs", runs)
    monkeypatch.setattr(reproduce, "execute_notebook", lambda *_, **__: None)
    assert run(["reproduce", "stress_test", "--jobs", "1"]) == 1
    assert "digits-rst_uniform-seed0" in capsys.readouterr().err
    assert len(list(tmp_path.glob("out/quick/records/digits-vae-*.json"))) == 1


def test_reproduce_runs_only_the_named_data_sets_and_keeps_the_others_rows(quick, tmp_path):
    shutil.copytree(
        quick / "records", tmp_path / "records", ignore=shutil.ignore_patterns("synth*")
    )
    next(tmp_path.glob("records/digits-rst_hinge-*.json")).unlink()
    line = ["reproduce", "--dataset", "synthetic_risk", "--out", str(tmp_path), "--jobs", "1"]
    assert run(line) == 0
    assert {path.name.partition("-")[0] for path in tmp_path.glob("models/*")} == {"synthetic_risk"}
    assert [path.stem for path in tmp_path.glob("notebooks/*")] == ["appendices"]
    tables = pd.read_csv(tmp_path / "tables.csv")
    assert set(tables["dataset"]) == {"digits", "synthetic_risk"}
    assert "rst_hinge" not in set(tables["method"])


def test_help_prints_in_an_encoding_that_lacks_its_characters(monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    monkeypatch.setattr("sys.argv", ["rst", "train", "--help"])
    monkeypatch.setattr(train_command, "help", "The β of a β-VAE.")
    with pytest.raises(SystemExit, match="0"):
        main()
    assert rb"The \u03b2 of" in terminal.buffer.getvalue()


def test_a_run_of_the_paper_is_printed_beside_the_papers_values():
    trials = Store(Path(__file__).parent.parent / "results/calibration")
    config = new_config({"dataset": "cifar10", "method": "rst", "seed": 1000}, None)
    record = trials.find(config.changed(measurements=(), curve_points=6))
    heading, *lines = (line.split() for line in metrics_table(record).splitlines())
    ours = [f"{split['margin']:.4f}" for split in (record.train, record.test)]
    assert heading == ["paper", "train", "test"] and ["margin", "1.8850", *ours] in lines
