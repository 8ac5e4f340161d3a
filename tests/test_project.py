"""The repository itself: generated code, layers, the wheel and the README."""

import ast
import re
import shutil
import subprocess
import zipfile
from importlib import import_module
from pathlib import Path

import torch
from conftest import BIN
from sklearn.datasets import load_digits

from rst_nb.reproduce import SECTIONS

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


def test_the_readmes_python_runs(capsys):
    x = torch.from_numpy(load_digits().data).float()
    mu = (x - x.mean(0)) @ torch.linalg.svd(x - x.mean(0), full_matrices=False).Vh[:8].T
    z = mu[:64].clone().requires_grad_()
    names = {"x": x, "mu": mu, "logvar": 0 * mu, "x_train": x, "x_batch": x[:64], "z": z}
    names["elbo_loss"] = 0
    for snippet in re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text()):
        exec(snippet, names)
    names["loss"].backward()
    assert capsys.readouterr().out == "certified\n" and z.grad.any()


def test_the_readmes_links_lead_to_files():
    links = re.findall(r"\]\((?!https:)(.+?)\)", (ROOT / "README.md").read_text())
    assert len(links) > 20 and [link for link in links if not (ROOT / link).exists()] == []


def test_each_function_that_the_map_of_modes_names_exists():
    text = (ROOT / "nbs/results/modes.md").read_text()
    names = re.findall(r"`(rst_nb\.\w+)\.(\w+)`", text)
    assert len(names) > 10 and all(hasattr(import_module(module), name) for module, name in names)
