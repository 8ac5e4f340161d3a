"""The repository itself: generated code, layers, the wheel and the README."""

import ast
import re
import shutil
import subprocess
import zipfile
from importlib import import_module
from importlib.util import resolve_name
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


LAYERS = [
    "errors certificate witness path views diagnostics probe constraints",
    "files plots placement",
    "inputs",
    "teacher",
    "information",
    "audit guard monitor",
    "training",
    "config records runs",
    "report reproduce paper",
    "cli",
]


def imported_by(path):
    """The modules and subpackages of `rst_nb` that a file imports from."""
    package = ".".join(path.parent.parts)
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names if module.startswith("rst_nb") else ():
                yield f"{module}.{alias.name}".split(".")[1]


def test_no_module_imports_from_a_later_layer():
    layer = {name: number for number, names in enumerate(LAYERS) for name in names.split()}
    pairs = {
        (path.parts[1].removesuffix(".py"), other)
        for path in sources(ROOT)
        for other in imported_by(path)
        if other != "__version__"
    }
    assert len(pairs) > 50
    assert [(module, other) for module, other in pairs if layer[other] > layer[module]] == []


def test_the_notebooks_mirror_the_package():
    for path in ROOT.glob("nbs/library/**/[0-9]*.ipynb"):
        parts = [*path.parent.relative_to(ROOT / "nbs/library").parts, path.stem[3:]]
        module = ".".join(parts).replace(".index", ".__init__")
        assert "checkpoint" in path.name or f'default_exp {module}"' in path.read_text(), path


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


def test_the_readmes_python_runs(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = torch.from_numpy(load_digits().data).float()
    mu = (x - x.mean(0)) @ torch.linalg.svd(x - x.mean(0), full_matrices=False).Vh[:8].T
    kl_loss = torch.ones((), requires_grad=True)
    names = {"x": x, "mu": mu, "logvar": 0 * mu, "x_train": x, "x_test": x[::2]}
    names |= {"reconstruction": 0, "kl_loss": kl_loss}
    for snippet in re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text()):
        exec(snippet, names)
    names["loss"].backward()
    margin, verdict, *_ = capsys.readouterr().out.split()
    assert float(margin) > 0 and verdict == "certified:" and kl_loss.grad == 1


def test_the_readmes_links_lead_to_files():
    text = (ROOT / "README.md").read_text()
    anchors = {f"#{heading.lower()}" for heading in re.findall(r"(?m)^## (\w+)$", text)}
    links = set(re.findall(r"\]\((?!https:)(.+?)\)", text)) - anchors
    assert len(links) > 20 and [link for link in links if not (ROOT / link).exists()] == []


def test_each_function_that_the_map_of_modes_names_exists():
    text = (ROOT / "nbs/results/modes.md").read_text()
    names = re.findall(r"`(rst_nb[.\w]+)\.(\w+)`", text)
    assert len(names) > 10 and all(hasattr(import_module(module), name) for module, name in names)
