"""The API reference, and the docstrings that it is written from."""

import inspect
import json
import pkgutil
import re
from pathlib import Path

import griffe
import pytest

from tools.reference import FOLDER, NOT_CALLED, PAGES, pages

ROOT = Path(__file__).parent.parent
PUBLIC = [pair for page in PAGES.values() for pair in page.names]
# These draw the pages and read the published runs.
FOR_PAGES = {"cli", "paper", "plots", "records", "report", "reproduce"}
KEYS_OF_A_READING = {"step", "kl", "live_dimensions", "active_units"}


def test_the_reference_is_what_the_docstrings_say():
    written = {path.name: path.read_text(encoding="utf-8") for path in FOLDER.glob("*.md")}
    assert written == pages(), "run: make export"


def test_the_reference_has_what_the_manual_imports():
    notebooks = [ROOT / "nbs/walkthrough.ipynb", *ROOT.glob("nbs/guides/*.ipynb")]
    cells = [cell for path in notebooks for cell in json.loads(path.read_text())["cells"]]
    text = "\n".join([(ROOT / "README.md").read_text(), *("".join(c["source"]) for c in cells)])
    imported = {
        (module, name)
        for module, names in re.findall(r"(?m)^from (rst_nb\S+) import ([\w, ]+)", text)
        for name in names.strip().split(", ")
        if module.split(".")[1] not in FOR_PAGES and not name.isupper()
    }
    assert len(imported) > 20
    assert imported - set(PUBLIC) <= {
        ("rst_nb.config", "RunConfig"),  # The speed page counts the paper's runs,
        ("rst_nb.training.data.corpora", "topic_strings"),  # and a guide needs some text.
    }


def mismatches(function, other_names=()):
    """The arguments that only the docstring has, and those that only the signature has.

    A docstring names an argument under `Args:`, or in backticks, where `other_names` may stand too.
    A lone argument needs no naming.
    """
    text = inspect.getdoc(function).partition(">>>")[0]
    sections = griffe.Docstring(text).parse("google", warnings=False)
    rows = [row for part in sections if part.kind.value == "parameters" for row in part.value]
    listed = {name.lstrip("*") for row in rows for name in row.name.split(", ")}
    prose = " ".join(part.value for part in sections if part.kind.value == "text")
    quoted = set(re.findall(r"`([a-z_]+)[`=(]", prose))
    taken = set(inspect.signature(function).parameters) - {"self"}
    unknown = (listed | (quoted - set(other_names))) - taken
    return unknown, taken - (listed or quoted) if len(taken) > 1 else set()


def attributes(kind):
    """Those that a class declares, and those that its methods assign."""
    if not (inspect.isclass(kind) and kind.__module__.startswith("rst_nb")):
        return set()
    ours = [base for base in kind.__mro__ if base.__module__.startswith("rst_nb")]
    assigned = re.findall(r"self\.(\w+)", "".join(map(inspect.getsource, ours)))
    return {*dir(kind), *getattr(kind, "__dataclass_fields__", ()), *assigned}


def is_called(module, name):
    value = pkgutil.resolve_name(f"{module}:{name}")
    is_exception = inspect.isclass(value) and issubclass(value, Exception)
    return callable(value) and not is_exception and name not in NOT_CALLED


@pytest.mark.parametrize(("module", "name"), [pair for pair in PUBLIC if is_called(*pair)])
def test_a_docstring_names_its_arguments_and_no_others(module, name):
    function = pkgutil.resolve_name(f"{module}:{name}")
    owner = pkgutil.resolve_name(f"{module}:{name.partition('.')[0]}")
    result = inspect.signature(function).return_annotation
    others = {name for _, name in PUBLIC} | attributes(owner) | attributes(result)
    if hasattr(function, "forward"):
        others |= set(inspect.signature(function.forward).parameters)
    assert mismatches(function, others | KEYS_OF_A_READING) == (set(), set())


@pytest.mark.parametrize(
    ("docstring", "unknown", "missing"),
    [
        ("Guards.\n\nArgs:\n    q, logvar: The posterior.", set(), set()),
        ("Guards.\n\nArgs:\n    mu: The means.\n    logvar: With `q`.", {"mu"}, {"q"}),
        ("Guards `q` and `logvar`, and sets `weight`.", set(), set()),
        ("Guards `mu` and `logvar`.", {"mu"}, {"q"}),
    ],
)
def test_a_wrong_docstring_is_found(docstring, unknown, missing):
    def guard(q, logvar): ...

    guard.__doc__ = docstring
    assert mismatches(guard, ["weight"]) == (unknown, missing)
