"""The repository itself: generated code, layers, the wheel and the published results."""

import ast
import shutil
import subprocess
import zipfile
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
from conftest import BIN

from rst_nb.config import PROFILES
from rst_nb.records import read_record
from rst_nb.report import open_section
from rst_nb.reproduce import SECTIONS, configs_of
from rst_nb.tables import with_paper

ROOT = Path(__file__).parent.parent


def sources(root):
    return {p.relative_to(root): p.read_text() for p in (root / "rst_nb").rglob("*.py")}


def test_the_package_is_what_the_notebooks_export(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs", ignore=shutil.ignore_patterns(".*"))
    shutil.copy(ROOT / "settings.ini", tmp_path)
    subprocess.run([BIN / "nbdev_export"], cwd=tmp_path, check=True)
    assert sources(tmp_path) == sources(ROOT), "run: make export"


def imported_by(module):
    for node in ast.walk(ast.parse((ROOT / "rst_nb" / f"{module}.py").read_text())):
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("rst_nb")):
            name = (node.module or "").removeprefix("rst_nb").lstrip(".")
            yield from [name] if name else [alias.name for alias in node.names]


def test_no_module_imports_from_a_later_layer():
    """The first digit of a library notebook's number is its layer."""
    layers = {path.stem[3:]: path.stem[0] for path in ROOT.glob("nbs/library/*.ipynb")}
    pairs = [
        (module, other) for module in layers for other in imported_by(module) if other in layers
    ]
    assert len(pairs) > 100
    assert [(module, other) for module, other in pairs if layers[other] > layers[module]] == []


def test_the_wheel_holds_all_that_reproduce_needs(tmp_path):
    subprocess.run(
        [BIN / "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist() if name.startswith("rst_nb/")}
    assert {"rst_nb/paper_results.csv", *(f"rst_nb/nbs/paper/{s}.ipynb" for s in SECTIONS)} <= set(
        files
    )
    for statement in (b"import nbdev", b"from nbdev", b"import fastcore", b"from fastcore"):
        assert [name for name in files if statement in files[name]] == []


def test_every_published_record_belongs_to_the_paper_profile():
    published = [read_record(path).config for path in ROOT.glob("results/records/*.json")]
    assert published and set(published) <= set(configs_of(SECTIONS, PROFILES["paper"]))


@pytest.mark.parametrize("name", SECTIONS[1:])
def test_the_published_table_follows_from_the_published_records(name, tmp_path):
    module = import_module(f"rst_nb.paper.{name}")
    section = open_section(name, module.runs, out=tmp_path)
    section.publish(module.observations(section))
    rows = (tmp_path / "tables.csv").read_text().splitlines()
    assert section.profile.name == "paper" and len(rows) > 1
    assert set(rows) <= set((ROOT / "results/tables.csv").read_text().splitlines()), (
        "run: make figures"
    )


@pytest.mark.parametrize("method", ["vae", "rst"])
def test_the_readme_quotes_the_published_margins(method):
    rows = with_paper(pd.read_csv(ROOT / "results/tables.csv"))
    rows = rows.query("table == 'table_8' and dataset == 'cifar10' and metric == 'margin'")
    cells = [f"{mean:.3f}" for mean in rows.loc[rows["method"] == method, "mean"]]
    assert f"| `{method}` | {' | '.join(cells)} |" in (ROOT / "README.md").read_text()
