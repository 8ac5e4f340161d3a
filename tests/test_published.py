"""The published tables, pages and README against the published records."""

import json
import re
import shutil
import string
import subprocess
from collections import Counter
from importlib import import_module
from pathlib import Path
from statistics import mean

import nbformat
import pandas as pd
import pytest

from rst_nb.config import PROFILES, identity
from rst_nb.paper.calibration import FEWER_COMPONENTS, TEACHERS, calibrated
from rst_nb.paper.claims import EXPERIMENTS, compare, evidence, headline
from rst_nb.paper.names import readable
from rst_nb.paper.sections import controls, main_tables, remedies, stress_test, teacher_search
from rst_nb.paper.statements import judge_mathematics
from rst_nb.paper.tables import as_latex, paper_results
from rst_nb.records import read_record
from rst_nb.report import open_section
from rst_nb.reproduce import SECTIONS, configs_of
from rst_nb.runs.store import Store
from rst_nb.teacher.search import best_match
from tools import tune_remedies

ROOT = Path(__file__).parent.parent
TABLES = pd.read_csv(ROOT / "results/tables.csv")
LARGE_TABLES = ["table_8", "table_9", "table_10", "table_11"]
RESULTS = (ROOT / "README.md").read_text().partition("## Results")[2].partition("\n## ")[0]


@pytest.fixture(scope="module")
def compared():
    return compare(TABLES)


@pytest.fixture(scope="module")
def mathematics():
    return judge_mathematics()


def test_the_records_are_the_whole_paper_profile():
    published = [read_record(path).config for path in ROOT.glob("results/records/*.json")]
    planned = configs_of(SECTIONS, PROFILES["paper"])
    assert set(map(identity, published)) == set(map(identity, planned))
    assert all(map(Store(ROOT / "results").find, planned))


def test_the_calibrated_teachers_are_those_that_the_search_chose():
    section = open_section("teacher_search", teacher_search.runs)
    for dataset, spec in [*TEACHERS.items(), ("fashion_mnist", FEWER_COMPONENTS)]:
        measured = teacher_search.searched(section, dataset, spec.components)
        assert best_match(measured, *teacher_search.table_1(dataset)).spec == spec
    assert list(TEACHERS) == teacher_search.DATASETS


def test_tables_8_to_11_have_the_papers_seeds_and_the_calibrated_settings():
    groups = {}
    for section in (main_tables, stress_test, controls):
        groups |= section.runs(PROFILES["paper"])
    runs = [(table, run) for table in LARGE_TABLES for run in groups[table]]
    seeds = Counter((table, run.dataset, run.method_id) for table, run in runs)
    paper = paper_results().query("table in @LARGE_TABLES")
    assert seeds == paper.groupby(["table", "dataset", "method"]).seeds.max().to_dict()
    assert all(run == calibrated(run) for _, run in runs)


def test_the_remedies_settings_are_those_that_their_tuning_chose(monkeypatch):
    monkeypatch.delattr(tune_remedies, "run_batch")
    for dataset, methods in remedies.TUNED.items():
        for method in set(methods) - {"vae", "information_guard"}:
            assert tune_remedies.tuned(dataset, method, None, None) == methods[method]


def test_the_remedies_runs_are_alike_but_for_the_method_the_seed_and_rsts_gain():
    planned = remedies.runs(PROFILES["paper"])["remedies"]
    alike = {identity(config).changed(method="vae", seed=0, gain=5) for config in planned}
    shared = [remedies.base_config(dataset, 0) for dataset in remedies.TUNED]
    assert alike == {identity(config).changed(method="vae") for config in shared}


def test_each_published_price_follows_from_the_records_read_without_the_package():
    sources, tables = (pd.read_csv(ROOT / f"results/{name}.csv") for name in ("sources", "tables"))

    def by_seed(row, method):
        line = sources.query(
            "table == @row.table and dataset == @row.dataset and method == @method"
        )
        records = [
            json.loads((ROOT / f"results/records/{n}.json").read_text()) for n in line.record
        ]
        return {r["config"]["seed"]: r["measurements"] for r in records}

    prices = tables.query("table in ['remedies', 'transformer'] and metric == 'price'")
    assert len(prices) > 10
    for row in prices.itertuples():
        own, plain = by_seed(row, row.method), by_seed(row, "vae")
        expected = mean(
            (own[seed]["likelihood"]["negative_elbo"] - plain[seed]["likelihood"]["negative_elbo"])
            / own[seed]["mutual_information"]
            for seed in range(3)
        )
        assert (row.seeds, row.mean) == (3, pytest.approx(expected, rel=1e-4))


def test_the_tables_and_the_sections_pages_follow_from_the_records(tmp_path):
    for name in SECTIONS[1:]:
        module = import_module(f"rst_nb.paper.sections.{name}")
        section = open_section(name, module.runs, out=tmp_path)
        section.publish(module.observations(section))
        cells = nbformat.read(ROOT / f"nbs/paper/{name}.ipynb", 4).cells
        shown = [
            o.get("data", {}).get("text/markdown") for c in cells for o in c.get("outputs", ())
        ]
        assert repr(section) in shown, "run: make figures"
    for file in ("tables.csv", "sources.csv"):
        fresh, published = (pd.read_csv(folder / file) for folder in (tmp_path, ROOT / "results"))
        pd.testing.assert_frame_equal(fresh, published, obj="run: make figures")


def test_every_figure_of_the_paper_has_a_row_with_its_seeds(compared):
    assert len(compared) == len(paper_results()) and compared["mean"].notna().all()
    records = map(read_record, ROOT.glob("results/records/*.json"))
    diverged = Counter((r.config.dataset, r.config.method_id) for r in records if r.status != "ok")
    short = compared[~compared["complete"]]
    lacking = {(r.dataset, r.method): r.paper_seeds - r.seeds for r in short.itertuples()}
    assert lacking == diverged == {("cifar100", "vae_cyclical_annealing"): 1}, "as the pages say"


def test_the_main_margins_follow_from_the_records_read_without_the_package(compared):
    sources = pd.read_csv(ROOT / "results/sources.csv").set_index(["table", "dataset", "method"])
    margins = compared.query("table in ['table_8', 'table_9'] and metric == 'margin'")
    assert len(margins) == 24
    for row in margins.itertuples():
        names = sources["record"][sources.index == (row.table, row.dataset, row.method)]
        records = [json.loads((ROOT / f"results/records/{n}.json").read_text()) for n in names]
        assert sorted(r["config"]["seed"] for r in records) == list(range(int(row.seeds)))
        expected = [mean(r[split]["margin"] for r in records) for split in ("train", "test")]
        assert [row.train_mean, row.test_mean] == pytest.approx(expected, rel=1e-4)


def test_every_number_in_the_readmes_results_is_the_records(mathematics):
    before, counts, after = RESULTS.partition(headline(TABLES, mathematics))
    assert counts, "run: make figures"
    assert not re.findall(r"(?<![\w-])-?\d+(?:\.\d+)?", before + after)


def test_the_main_result_holds_as_the_pages_say():
    assert all(claim.holds(evidence(TABLES)) for claim in EXPERIMENTS["The main result"])


def test_the_verdict_page_shows_todays_verdicts(mathematics):
    cells = nbformat.read(ROOT / "nbs/results/verdicts.ipynb", 4).cells
    shown = "".join(o.data.get("text/markdown", "") for c in cells for o in c.get("outputs", ()))
    claims, compared = [c for group in EXPERIMENTS.values() for c in group], evidence(TABLES)
    holds = {row.text.lower(): row.holds for row in mathematics.itertuples()}
    holds |= {claim.text.lower(): claim.holds(compared) for claim in claims}
    agrees = {c.text.lower(): c.numbers_agree(compared) for c in claims if c.comparable}
    lines = re.findall(r"(?m)^\| \*\*(\w+)\*\*.*?\| (.+?) \| (.+?) \*\(", shown.lower())
    assert {text: word == "yes" for word, _, text in lines} == holds, "run: make figures"
    assert {text: "yes" in word for _, word, text in lines if "**" in word} == agrees
    assert headline(TABLES, mathematics) in shown
    assert "?" not in shown, "a value that the page quotes is missing from tables.csv"


def test_no_stored_output_is_an_error_or_names_a_local_path():
    notebooks = [path for path in ROOT.glob("nbs/**/*.ipynb") if "checkpoint" not in path.name]
    assert len(notebooks) > 60
    for path in notebooks:
        for output in (o for c in nbformat.read(path, 4).cells for o in c.get("outputs", ())):
            texts = [v for k, v in output.get("data", {}).items() if k.startswith("text/")]
            text = "".join([output.get("text", ""), *texts])
            assert output.output_type != "error" and f"{ROOT}/" not in text, path
            assert not re.search(r"/(tmp|home|root|Users)/|site-packages", text), path


def test_every_published_data_set_and_method_has_a_readable_name():
    tables = pd.read_csv(ROOT / "results/tables.csv")
    assert [key for key in {*tables["dataset"], *tables["method"]} if readable(key) == key] == []
    texts = {path.name: path.read_text() for path in ROOT.glob("results/latex/*.tex")}
    assert len(texts) > 30 and [name for name, text in texts.items() if r"\_" in text] == []


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_latex_tables_compile_and_any_text_stays_text(tmp_path):
    awkward = [string.punctuation, r"\input{missing}", "[2pt] *", "50% of $5 & ^~#_"]
    tables = [as_latex(pd.DataFrame(0.5, awkward, awkward))]
    tables += [path.read_text() for path in ROOT.glob("results/latex/*.tex")]
    start = r"\documentclass{article} \usepackage{booktabs} \begin{document}"
    (tmp_path / "all.tex").write_text("\n\n".join([start, *tables, r"\end{document}"]))
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "all.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:]
