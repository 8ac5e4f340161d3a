"""The repository itself: generated code, notebooks, the wheel and the README."""

import ast
import json
import re
import shutil
import subprocess
import zipfile
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import grimp
import pytest
import torch
from conftest import BIN
from sklearn.datasets import load_digits

from rst_nb.reproduce import SECTIONS

ROOT = Path(__file__).parent.parent
LIBRARY = sorted(set(ROOT.glob("nbs/library/**/*.ipynb")) - set(ROOT.glob("nbs/**/.ipynb*/*")))


def sources(root):
    return {p.relative_to(root): p.read_text() for p in (root / "rst_nb").rglob("*.py")}


def test_the_package_is_what_the_notebooks_export(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs", ignore=shutil.ignore_patterns(".*"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "rst_nb").mkdir()
    shutil.copy(ROOT / "rst_nb/__init__.py", tmp_path / "rst_nb")  # It holds the version.
    subprocess.run([BIN / "nbdev-export"], cwd=tmp_path, check=True)
    assert sources(tmp_path) == sources(ROOT), "run: make export"


def test_no_package_imports_a_module_that_imports_it_back():
    """`lint-imports` checks the layers, and cycles among siblings, but not these."""
    graph = grimp.build_graph("rst_nb", cache_dir=None)
    assert "rst_nb.training.core" in graph.find_modules_directly_imported_by("rst_nb.training")
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    TopologicalSorter(imports).prepare()


def code_cells(path):
    cells = json.loads(path.read_text())["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def is_example(cell):
    statements = [] if re.search(r"#\| (export|eval: false)", cell) else ast.parse(cell).body
    return any(not isinstance(each, ast.Import | ast.ImportFrom) for each in statements)


def test_every_library_notebook_runs_an_example():
    assert len(LIBRARY) > 50
    assert [path for path in LIBRARY if not any(map(is_example, code_cells(path)))] == []


def is_long(cell):
    """Over 40 lines, or 80 for a lone class, which cannot be split.

    Directives, imports and the lines that continue a docstring do not count.
    """
    tree, lines = ast.parse(cell), [x for x in cell.splitlines() if not x.startswith("#|")]
    imports = [each for each in tree.body if isinstance(each, ast.Import | ast.ImportFrom)]
    documented = [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef | ast.ClassDef)]
    uncounted = sum(each.end_lineno - each.lineno + 1 for each in imports)
    uncounted += sum((ast.get_docstring(node, False) or "").count("\n") for node in documented)
    lone_class = [type(each) for each in tree.body] == [ast.ClassDef]
    return len(lines) - uncounted > (80 if lone_class else 40)


def test_no_library_cell_is_long():
    long = [(path, cell[:60]) for path in LIBRARY for cell in code_cells(path) if is_long(cell)]
    assert long == []


def test_the_notebooks_mirror_the_package():
    for path in LIBRARY:
        parts = [*path.parent.relative_to(ROOT / "nbs/library").parts, path.stem[3:]]
        module = ".".join(parts).replace(".index", ".__init__")
        assert f'default_exp {module}"' in path.read_text(), path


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


OWN_LOOP, *OTHER_SNIPPETS = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())


@pytest.mark.parametrize(("rate", "certified"), [(1e-2, True), (0, False)])
def test_the_readmes_own_loop_earns_a_held_out_margin_by_training(rate, certified, capsys):
    torch.manual_seed(0)
    pixels, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    encoder, decoder = torch.nn.Linear(64, 32), torch.nn.Linear(16, 64)
    optimiser = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=rate)

    def vae(x):
        mu, logvar = encoder(x).chunk(2, 1)
        error = decoder(mu + (logvar / 2).exp() * torch.randn_like(mu)) - x
        kl = (mu.square() + logvar.exp() - logvar - 1).sum(1) / 2
        return mu, (10 * error.square().sum(1) + kl).mean()

    def descend(loss):
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    names = {"vae": vae, "descend": descend, "latent_dim": 16}
    names["batches"] = torch.randint(1400, (200, 128))
    names["x_train"], names["x_test"] = (pixels.float() / 16).split(1400)
    names["y_train"], names["y_test"] = labels.split(1400)
    exec(OWN_LOOP, names)
    margin = float(capsys.readouterr().out)
    assert margin > 0.5 if certified else margin < 0


def test_the_readmes_python_runs(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = torch.from_numpy(load_digits().data).float()
    mu = (x - x.mean(0)) @ torch.linalg.svd(x - x.mean(0), full_matrices=False).Vh[:8].T
    kl_loss = torch.ones((), requires_grad=True)
    names = {"x": x, "mu": mu, "logvar": 0 * mu, "x_train": x, "x_test": x[::2]}
    names |= {"reconstruction": 0, "kl_loss": kl_loss}
    for snippet in OTHER_SNIPPETS:
        exec(snippet, names)
    names["loss"].backward()
    margin, verdict, *_ = capsys.readouterr().out.split()
    assert float(margin) > 0 and verdict == "certified:" and kl_loss.grad == 1


def test_the_readmes_links_lead_to_files():
    text = (ROOT / "README.md").read_text()
    anchors = {"#" + h.lower().replace(" ", "-") for h in re.findall(r"(?m)^## ([\w ]+)$", text)}
    links = set(re.findall(r"\]\((?!https:)(.+?)\)", text)) - anchors
    files = {link.partition("#")[0] or link for link in links}
    assert len(files) > 20 and [file for file in files if not (ROOT / file).exists()] == []


def test_each_function_that_the_map_of_modes_names_exists():
    text = (ROOT / "nbs/results/modes.md").read_text()
    names = re.findall(r"`(rst_nb[.\w]+)\.(\w+)`", text)
    assert len(names) > 10 and all(hasattr(import_module(module), name) for module, name in names)
