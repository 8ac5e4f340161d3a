"""Write the API reference, `nbs/reference/`, from the signatures and docstrings of `rst_nb`.

quartodoc reads and renders them. Its own pages hold attributes that only Quarto understands, so
these are laid out here as plain Markdown, which JupyterLab and a code host show too.
"""

import inspect
import pkgutil
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import griffe
from quartodoc import MdRenderer, get_object

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "nbs/reference"
NOTICE = "<!-- `make export` writes this page from the docstrings. -->"
NOTEBOOK = re.compile(r"File to edit: [./]+nbs/(\S+\.ipynb)")
Definition = griffe.Object | griffe.Alias


@dataclass(frozen=True)
class Page:
    """A page, and for each module of `rst_nb` the public names that it has on that page."""

    title: str
    summary: str
    guides: str
    modules: dict[str, str]

    @property
    def names(self) -> list[tuple[str, str]]:
        """Each as (module, name), where a member's name is `Class.member`."""
        return [
            (f"rst_nb.{module}", name)
            for module, names in self.modules.items()
            for name in names.split()
        ]


PAGES = {
    "certificate": Page(
        "Certificate API",
        "The paper's witness, loss and certificate, for any training loop.",
        "Examples are in [RST in your own loop](../guides/own_loop.ipynb).",
        {
            "witness": "Witness Witness.log_prob Witness.analytic_code Witness.force",
            "certificate": "alignment_loss certify Certificate information",
            "path": "code_cost path_margin",
            "diagnostics": "kl_by_dimension aggregate_gap diagnose",
        },
    ),
    "teacher": Page(
        "Teacher API",
        "Each input's cluster probabilities, from labels or from a clustering.",
        "Examples are in [RST in your own loop](../guides/own_loop.ipynb).",
        {
            "views": "from_labels quantile_labels smooth",
            "teacher": "Teacher Teacher.fit Teacher.save Teacher.load TeacherSpec",
            "teacher.mixture": "fit_mixture",
        },
    ),
    "training": Page(
        "Training API",
        "Train a VAE on your data, and use it.",
        "Examples are in [Train on your own data](../guides/train.ipynb).",
        {
            "training": """fit FittedModel FittedModel.encode FittedModel.decode FittedModel.sample
                FittedModel.reconstruct FittedModel.interpolate FittedModel.certify FittedModel.plot
                FittedModel.save load Curve Callback Callback.before_training Callback.after_step
                Method Method.kl_term Method.loss ViewSpec fit_encoder""",
            "training.data": "load_data",
            "training.data.folders": "image_files",
            "config": "own_config",
            "runs.batch": "run_batch",
            "runs.store": "Store",
        },
    ),
    "audit": Page(
        "Audit API",
        "Test a trained VAE for posterior collapse.",
        "[Audit your VAE](../guides/audit.ipynb) has examples, and each field of a report.",
        {
            "audit": """audit Report Report.by_label Report.to_dict Report.save
                compare plot_comparison""",
        },
    ),
    "guard": Page(
        "Guard API",
        "Keep a VAE from collapsing while it trains.",
        "Examples are in [Guard your VAE](../guides/guard.ipynb). A call runs `forward`.",
        {
            "guard": """InformationGuard InformationGuard.forward InformationGuard.information
                InformationGuard.weight Guard Guard.fit Guard.forward Guard.margin Guard.weight
                GuardWarning""",
        },
    ),
    "monitor": Page(
        "Monitor API",
        "Follow the posterior during training.",
        "Examples are in [Monitor your VAE](../guides/monitor.ipynb).",
        {
            "monitor": """Monitor Monitor.update Monitor.compute Monitor.reset Monitor.plot
                CollapseWarning""",
        },
    ),
    "errors": Page(
        "Errors",
        "What the library raises.",
        "The warnings are with [the guards](guard.md) and [the monitor](monitor.md).",
        {"errors": "BadInput", "training.loop": "Diverged"},
    ),
}
# Classes whose constructors are not for users: the library makes them, or users subclass them.
NOT_CALLED = {"Certificate", "Teacher", "FittedModel", "Callback", "Method", "Report"}


@cache
def loader() -> griffe.GriffeLoader:
    """One reading of the package's source, for all names."""
    return griffe.GriffeLoader(search_paths=[ROOT])


def definition(module: str, name: str) -> Definition:
    """What the source says of a name, in the module that defines it."""
    home = pkgutil.resolve_name(f"{module}:{name.partition('.')[0]}").__module__
    found: Definition = get_object(f"{home}:{name}", loader=loader(), load_aliases=False)
    return found


def signature(module: str, name: str) -> str:
    """How a name is called, with the values of its defaults. Nothing, if users do not call it."""
    source, running = definition(module, name), pkgutil.resolve_name(f"{module}:{name}")
    source = source.final_target if isinstance(source, griffe.Alias) else source
    is_called = name not in NOT_CALLED
    if not (is_called and isinstance(source, griffe.Function | griffe.Class) and source.parameters):
        return ""
    for parameter in inspect.signature(running).parameters.values():
        if isinstance(parameter.default, int | float | str):
            value = repr(parameter.default).replace("'", '"')  # As ruff formats it.
            source.parameters[parameter.name].default = value
    return str(MdRenderer(display_name="name").signature(source))


def section_text(section: griffe.DocstringSection) -> str:
    """One part of a docstring, as Markdown."""
    if isinstance(section, griffe.DocstringSectionParameters):
        rows = [f"| `{each.name}` | {one_line(each.description)} |" for each in section.value]
        return "\n".join(["| Argument | Meaning |", "|--|------|", *rows])
    if isinstance(section, griffe.DocstringSectionRaises):
        errors = [f"Raises `{e.annotation}`: {one_line(e.description)}" for e in section.value]
        return "\n\n".join(errors)
    return str(MdRenderer().render(section))


def one_line(text: str) -> str:
    """`text` without its line breaks."""
    return " ".join(text.split())


def entry(module: str, name: str) -> list[str]:
    """The paragraphs about one name. A docstring ends with its example, if it has one."""
    source = definition(module, name)
    if not source.docstring:
        raise ValueError(f"{module}.{name} is public, and needs a docstring.")
    prose, prompt, example = source.docstring.value.partition(">>>")
    sections = griffe.Docstring(prose).parse("google", warnings=False)
    body = [signature(module, name), *map(section_text, sections)]
    if example:
        body.append(f"```python\n{prompt}{example}\n```")
    if "." in name:
        return [f"### {name}", *body]
    notebook = NOTEBOOK.findall(source.module.source)[0]
    return [f"## {name}", f"`from {module} import {name}` · [Source](../{notebook})", *body]


def pages() -> dict[str, str]:
    """The text of each file of the reference."""
    paragraphs, rows = {}, []
    for stem, page in PAGES.items():
        entries = [part for module, name in page.names for part in entry(module, name)]
        paragraphs[stem] = [f"# {page.title}", f"> {page.summary}", page.guides, *entries]
        links = [f"[`{name}`]({stem}.md#{name})" for _, name in page.names if "." not in name]
        rows.append(f"| [{page.title}]({stem}.md) | {', '.join(links)} |")
    paragraphs["index"] = [
        "# API reference",
        "> The public names, with their arguments. Other names may change in any release.",
        "\n".join(["| Page | Names |", "|--|------|", *rows]),
        "[Commands](../guides/commands.ipynb) lists the options of `rst`, and the ids of the "
        "methods, networks and data sets.",
    ]
    return {
        f"{stem}.md": "\n\n".join(filter(None, [*parts, NOTICE])) + "\n"
        for stem, parts in paragraphs.items()
    }


def main() -> None:
    """Replace the reference's files."""
    FOLDER.mkdir(exist_ok=True)
    for name, text in pages().items():
        (FOLDER / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
