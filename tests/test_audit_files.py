"""`rst audit`, and files as people save them."""

import csv
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file

from rst_nb.audit import audit
from rst_nb.audit.files import read_arrays
from rst_nb.cli.audit import audit_command
from rst_nb.errors import BadInput

RANDOM = np.random.default_rng(0)
NUMBERS = np.repeat([0, 1, 2], 40)
NAMES = np.array(["B cell", "T cell", "Zoë, 2"])[NUMBERS]
NOISE = RANDOM.normal(size=(120, 3)).round(5)
MU = (NOISE / 2 + 2 * np.eye(3)[NUMBERS]).round(5)
CELLS = [f"cell-{i}" for i in range(120)]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line):
    return CliRunner().invoke(audit_command, line.split(), catch_exceptions=False)


def read(folder, **contents):
    paths = {key: folder / f"{key}.csv" for key in contents}
    for key, content in contents.items():
        paths[key].write_bytes(content.encode())
    return read_arrays(None, paths)[0]


def named(frame):
    return frame.rename(columns="V{}".format)


def from_one(frame):
    return named(frame).set_axis([str(i + 1) for i in range(len(frame))])


QUOTED = {"quoting": csv.QUOTE_NONNUMERIC}
STYLES = {
    "pandas": lambda f: f.to_csv(),
    "no index": lambda f: f.to_csv(index=False),
    "no header": lambda f: f.to_csv(header=False),
    "bare": lambda f: f.to_csv(header=False, index=False),
    "named": lambda f: named(f).to_csv(index=False),
    "named index": lambda f: f.to_csv(index_label="sample"),
    "saved twice": lambda f: named(f).reset_index(names="Unnamed: 0").to_csv(),
    "filtered": lambda f: f.set_axis(range(5, 365, 3)).to_csv(header=False),
    "concatenated": lambda f: f.set_axis([*range(40)] * 3).to_csv(),
    "text ids": lambda f: f.set_axis(CELLS).to_csv(index_label="barcode"),
    "id last": lambda f: named(f).assign(n=range(120)).to_csv(index=False),
    "tabs": lambda f: f.to_csv(sep="\t"),
    "write.csv": lambda f: from_one(f).to_csv(**QUOTED),
    "write.csv2": lambda f: from_one(f).to_csv(sep=";", decimal=","),
    "write.table": lambda f: from_one(f).to_csv(sep=" ", index_label=False, **QUOTED),
    "spreadsheet": lambda f: (
        "\ufeffRun 7, final;;;\r\n;;;\r\n"
        + from_one(f).to_csv(sep=";", decimal=",", index_label="Nr", lineterminator="\r\n")
        + ";;;\r\n"
    ),
    "empty lines": lambda f: "\n" + named(f).to_csv(index=False).replace("\n", "\n\n"),
}


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
def test_every_style_gives_the_same_arrays(tmp_path, style):
    for mu, labels in [(MU, NUMBERS), (MU[:, :1], NAMES)]:
        x = (abs(MU) * 4).astype(int)
        arrays = {"mu": mu, "labels": labels, "x": x}
        found = read(tmp_path, **{key: style(pd.DataFrame(a)) for key, a in arrays.items()})
        assert {k: a.tolist() for k, a in found.items()} == {
            k: a.tolist() for k, a in arrays.items()
        }


def test_rows_are_matched_by_name(tmp_path):
    labels = pd.Series(NAMES, CELLS).sample(frac=1, random_state=0)
    found = read(tmp_path, mu=pd.DataFrame(MU, CELLS).to_csv(), labels=labels.to_csv())
    assert found["labels"].tolist() == NAMES.tolist()


@pytest.mark.parametrize("key", ["indices", "given"])
def test_a_first_column_of_distinct_codes_is_never_dropped(tmp_path, key):
    codes = pd.DataFrame(np.c_[RANDOM.permutation(1024)[:120], np.full((120, 3), 7)])
    posterior = {"indices": pd.Series(NUMBERS).to_csv()}
    with pytest.raises(BadInput, match="column 1 may be row names or data"):
        read(tmp_path, **posterior | {key: codes.to_csv(header=False, index=False)})
    for text in (codes.to_csv(), codes.to_csv(index=False), named(codes).to_csv(index=False)):
        assert read(tmp_path, **posterior | {key: text})[key].tolist() == codes.to_numpy().tolist()


FRAME, LABELS = named(pd.DataFrame(MU)), pd.Series(NAMES, name="kind")
SHUFFLED, TWICE = LABELS.sample(frac=1, random_state=0), [CELLS[1], *CELLS[1:]]
BY_CELL = LABELS.set_axis(TWICE)[::-1]
INCOME = pd.Series(RANDOM.uniform(1e4, 1e6, 120).round(2), name="income")


def test_groups_headed_id_are_the_groups(tmp_path):
    groups = pd.DataFrame({"ID": NAMES, "barcode": CELLS}).to_csv(index=False)
    assert read(tmp_path, mu=FRAME.to_csv(), groups=groups)["groups"].tolist() == NAMES.tolist()


def test_names_count_for_more_than_a_column_of_row_numbers(tmp_path):
    mu = FRAME.set_axis(CELLS).assign(n=range(120)).to_csv()
    found = read(tmp_path, mu=mu, labels=LABELS.set_axis(CELLS)[::-1].to_csv())
    assert found["labels"].tolist() == NAMES.tolist()


@pytest.mark.parametrize("top", ["Run 7, 2024\na,b,c\n", "Epoch,50,\n0,1,2\n", "# a b c\n"])
def test_a_title_with_a_number_and_numpys_header(tmp_path, top):
    body = FRAME.to_csv(sep=" " if "#" in top else ",", header=False, index=False)
    assert read(tmp_path, mu=top + body)["mu"].tolist() == MU.tolist()


def test_a_file_replaces_a_pickled_key_unopened(tmp_path):
    np.savez("codes.npz", mu=MU, labels=NAMES.astype(object))
    LABELS.to_csv("labels.csv")
    assert run("codes.npz --labels labels.csv").stdout.startswith("mean_only")


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"labels": SHUFFLED.to_csv()}, "another order"),
        ({"labels": LABELS[1:].to_csv(index=False)}, "119 rows.*labels.csv.: .* on line 2"),
        ({"labels": pd.Series(NAMES[1:]).to_csv(index=False)}, "119 rows.*labels.csv.: its"),
        ({"labels": LABELS.mask(LABELS.index == 50).to_csv()}, "line 52 has no value"),
        ({"mu": FRAME.mask(MU[110, 1] == FRAME).to_csv()}, "line 112, column 'V1' is empty"),
        ({"mu": FRAME.assign(V2=np.nan).to_csv()}, "line 2, column 'V2' is empty"),
        ({"mu": FRAME.to_csv(header=False).replace(str(MU[0, 1]), "?")}, "line 1 .* column 3"),
        ({"mu": FRAME.to_csv().replace(str(MU[3, 1]), "\x1b[2J")}, r"'\\x1b\[2J'"),
        ({"mu": FRAME.to_csv().replace(str(MU[3, 1]), "1.5,2.5")}, "line 5 has a value"),
        ({"mu": FRAME.to_csv().replace(str(MU[110, 1]), "1.5,2.5")}, "line 112"),
        ({"mu": FRAME.assign(kind=NUMBERS).to_csv()}, "column 'kind' holds whole numbers"),
        ({"mu": FRAME.set_axis([*range(40)] * 3).to_csv(header=False)}, "whole numbers"),
        ({"mu": FRAME.assign(kind=NAMES).to_csv()}, "'B cell', not a number"),
        ({"mu": FRAME.to_csv() + "Total,1.5,2.5,3.5\n"}, "line 122 looks like a total"),
        ({"mu": pd.concat([FRAME, FRAME.sum().to_frame().T]).to_csv(index=False)}, "a total"),
        ({"mu": FRAME.to_csv(index=False), "labels": SHUFFLED.to_csv()}, "another order"),
        ({"mu": FRAME.set_axis(TWICE).to_csv(), "labels": BY_CELL.to_csv()}, "some repeat"),
        ({"labels": LABELS.mask(LABELS.index == 50, "t cell").to_csv()}, "line 52 .* letter case"),
        ({"labels": INCOME.astype(object).mask(INCOME.index == 9, "?").to_csv()}, "line 11 has"),
        ({"labels": INCOME.to_csv(sep=";", decimal=",", index=False)}, "one number or two"),
        ({"labels": INCOME.map("{:,.2f}".format).to_csv()}, "thousands mark"),
        ({"x": "a;b\n" + "987;1\n1.001;2\n" * 60}, "'1.001' may be for thousands"),
        ({"x": "a\tb\n" + "1,001\t2\n" * 120}, "'1,001' may be for thousands"),
        ({"groups": pd.DataFrame({"id": NAMES, "f": [1, 2] * 60}).to_csv()}, "'id' and column 'f'"),
        ({"mu": "a,b\n"}, "fewer than two rows"),
        ({"mu": "\n"}, "empty"),
    ],
)
def test_tables_with_a_fault_or_two_readings(tmp_path, files, reason):
    with pytest.raises(BadInput, match=reason):
        read(tmp_path, **{"mu": FRAME.to_csv(), "labels": LABELS.to_csv()} | files)


def test_exit_status_json_and_page(tmp_path):
    np.savez_compressed("codes.npz", MU=MU, var=np.full_like(MU, 0.1), labels=NAMES, **{"<i>": 1})
    result = run("codes.npz --json --seed 3 --report page.html")
    expected = audit(MU, var=np.full_like(MU, 0.1), labels=NAMES, seed=3).to_dict()
    assert result.exit_code == 0 and expected["format"] == 3
    assert json.loads(result.stdout) == expected | {"notes": ["These keys are not used: '<i>'."]}
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;i&gt;" in page and "<i>" not in page and "://" not in page

    np.save("noise.npy", NOISE)
    np.save("x.npy", np.eye(3)[NUMBERS] + np.random.default_rng(1).normal(size=(120, 3)) / 10)
    result = run("codes.npz --mu noise.npy --x x.npy")
    assert result.exit_code == 1 and result.stdout.startswith("not_certified")


def test_a_pickle_is_refused_unopened(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, ("opened", "w")

    np.savez("codes.npz", mu=MU, labels=np.array([Marker()] * 120))
    np.save("mu.npy", np.array([Marker()] * 120))
    for line in ("codes.npz", "--mu mu.npy"):
        with pytest.raises(BadInput, match="pickled"):
            run(line)
    assert not (tmp_path / "opened").exists()


def test_the_header_is_checked_before_loading():
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**5)}
    with zipfile.ZipFile("codes.npz", "w") as archive, archive.open("mu.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(BadInput, match="cut off"):
        run("codes.npz")
    np.savez_compressed("codes.npz", mu=np.zeros(10**7 + 1, bool))
    with pytest.raises(BadInput, match="over the limit"):
        run("codes.npz")


def test_a_cut_or_scrambled_archive_is_bad_input(tmp_path):
    np.savez_compressed("whole.npz", mu=MU, labels=NUMBERS)
    whole = (tmp_path / "whole.npz").read_bytes()
    for place in range(70, 2000, 150):
        for content in (whole[:place], whole[:place] + b"garbage" + whole[place + 7 :]):
            (tmp_path / "codes.npz").write_bytes(content)
            with pytest.raises(BadInput, match=r"codes\.npz"):
                run("codes.npz")


def test_the_report_never_replaces_an_input(tmp_path):
    np.savez("codes.npz", mu=MU, labels=NUMBERS)
    before = (tmp_path / "codes.npz").read_bytes()
    (tmp_path / "codes.npz").rename("real.html")
    (tmp_path / "codes.npz").symlink_to("real.html")
    for name in ("codes.npz", "real.html"):
        with pytest.raises(BadInput, match="report"):
            run(f"codes.npz --report {name}")
    assert (tmp_path / "codes.npz").read_bytes() == before


LOGVAR = (NOISE / 100 - 1).round(5)


def found(archive=None, **paths):
    return read_arrays(archive and Path(archive), {key: Path(p) for key, p in paths.items()})[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_encodings(encoding):
    FRAME.to_csv("mu.txt", sep="\t", encoding=encoding)
    LABELS.to_csv("labels.csv", index=False, encoding=encoding)
    arrays = found(mu="mu.txt", labels="labels.csv")
    assert arrays["mu"].tolist() == MU.tolist() and arrays["labels"].tolist() == NAMES.tolist()


def test_excels_line_that_names_the_separator(tmp_path):
    mu = "sep=;\n" + FRAME.to_csv(index=False, sep=";", decimal=",")
    for top in ("sep=,\n", "sep=;\n"):
        arrays = read(
            tmp_path, mu=mu, labels=top + LABELS.to_csv(index=False, quoting=csv.QUOTE_ALL)
        )
        assert arrays["mu"].tolist() == MU.tolist() and arrays["labels"].tolist() == NAMES.tolist()


def test_gzip_parquet_and_safetensors():
    FRAME.to_csv("mu.csv.gz")
    FRAME.set_axis(CELLS).to_parquet("mu.parquet")
    pd.DataFrame({"mu": list(MU), "label": NAMES}).to_parquet("vectors.parquet")
    save_file({"mu": torch.tensor(MU), "log_var": torch.ones(120, 3).bfloat16()}, "a.safetensors")
    for name in ("mu.csv.gz", "mu.parquet", "vectors.parquet", "a.safetensors"):
        assert found(mu=name)["mu"].tolist() == MU.tolist()
    assert found("vectors.parquet")["labels"].tolist() == NAMES.tolist()
    assert found("a.safetensors")["logvar"].sum() == 360
    LABELS.set_axis(CELLS)[::-1].to_frame().to_parquet("labels.parquet")
    assert found(mu="mu.parquet", labels="labels.parquet")["labels"].tolist() == NAMES.tolist()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("a.pt", "torch.load"),
        ("a.h5ad", "read_h5ad"),
        ("a.xlsx", "read_excel"),
        ("a.safetensors", "a.safetensors.* header"),
        ("a.parquet", "a.parquet"),
        ("a.csv.gz", "a.csv.gz"),
    ],
)
def test_files_that_are_not_read_say_why(tmp_path, name, reason):
    (tmp_path / name).write_bytes(b"\x80\x04 not what its name says")
    with pytest.raises(BadInput, match=reason):
        run(name)


@pytest.mark.parametrize(
    "names", ["MU LogVar Labels", "mean log_var y", "z_mean z_log_var label", "qz_m logvar labels"]
)
def test_the_usual_key_names(names):
    np.savez("codes.npz", **dict(zip(names.split(), [MU / 100, LOGVAR, NUMBERS], strict=True)))
    assert list(found("codes.npz")) == ["mu", "logvar", "labels"]
    assert run("codes.npz").stdout.startswith("collapsed")


def test_a_key_that_may_be_the_spread_is_not_passed_over():
    np.savez("codes.npz", mu=MU, log_sigma=LOGVAR, labels=NUMBERS)
    with pytest.raises(BadInput, match="log_sigma"):
        run("codes.npz")


def test_one_table_with_everything():
    both = pd.concat(
        [pd.DataFrame(MU).add_prefix("mu_"), pd.DataFrame(LOGVAR).add_prefix("logvar_")], axis=1
    )
    both.assign(label=NAMES).to_csv("a.csv")
    for arrays in (found("a.csv"), found(mu="a.csv"), found(mu="a.csv", logvar="a.csv")):
        assert [a.tolist() for a in arrays.values()] == [
            MU.tolist(),
            LOGVAR.tolist(),
            NAMES.tolist(),
        ]


def test_numbered_columns_pair_up_in_any_order():
    mu, logvar = pd.DataFrame(MU).add_prefix("mu_"), pd.DataFrame(LOGVAR).add_prefix("logvar_")
    mu.join(logvar.iloc[:, ::-1]).to_csv("a.csv")
    assert found("a.csv")["logvar"].tolist() == LOGVAR.tolist()


def test_a_rare_first_label_is_no_second_header(tmp_path):
    labels = LABELS.mask(LABELS.index == 0, "rare")
    arrays = read(tmp_path, mu=FRAME.to_csv(), labels=labels.to_csv(index=False))
    assert arrays["labels"].tolist() == labels.tolist()


@pytest.mark.parametrize("names", ["None a b", "NA EU AS", "1.1 1.10 2", "01 1 2", "True False x"])
def test_labels_are_neither_merged_nor_missing(tmp_path, names):
    labels = pd.Series(np.array(names.split())[NUMBERS], name="label")
    arrays = read(tmp_path, mu=FRAME.to_csv(), labels=labels.to_csv(index=False))
    assert arrays["labels"].tolist() == labels.tolist()


def test_several_labels_and_texts(tmp_path):
    labels = LABELS.to_frame().assign(income=INCOME).set_axis(CELLS)[::-1].to_csv()
    texts = pd.Series([f"C{'cN' * i}O" for i in range(120)], CELLS, name="smiles")
    arrays = read(tmp_path, mu=FRAME.set_axis(CELLS).to_csv(), labels=labels, x=texts.to_csv())
    assert arrays["labels"]["kind"].tolist() == NAMES.tolist()
    assert arrays["labels"]["income"].tolist() == INCOME.tolist()
    assert arrays["x"].tolist() == texts.tolist()


def test_a_transposed_table_is_named_as_such(tmp_path):
    with pytest.raises(BadInput, match="Transpose mu"):
        read(tmp_path, mu=FRAME.T.to_csv(), labels=LABELS.to_csv())


def test_min_nats_gates_on_the_lower_bound():
    np.savez("codes.npz", mu=MU, logvar=-1.0)
    bound = json.loads(run("codes.npz --json").stdout)["lower_bound"]
    assert bound > 1
    assert [run(f"codes.npz --min-nats {bound + d}").exit_code for d in (-0.01, 0.01)] == [0, 1]
    with pytest.raises(BadInput, match="min-nats"):
        run("codes.npz --min-nats nan")


def test_min_nats_past_log_n_goes_by_the_estimate():
    """Eight dimensions with a signal of 100 times the noise hold 4 log 101 = 18.5 nats."""
    np.savez("codes.npz", mu=np.random.default_rng(0).normal(size=(1000, 8)), std=0.1)
    passed, failed = (run(f"codes.npz --min-nats {nats}") for nats in (10, 25))
    assert passed.exit_code == 0 and "errs upward" in passed.stderr
    assert failed.exit_code == 1 and "not shown to hold 25" in failed.stderr


def test_several_files_are_compared(tmp_path):
    np.savez("early.npz", mu=MU, logvar=LOGVAR)
    np.savez("late.npz", mu=MU / 100, logvar=LOGVAR)
    np.save("labels.npy", NUMBERS)
    result = run("early.npz late.npz --report both.html")
    rows = [line.split()[:2] for line in result.stdout.splitlines()[1:]]
    assert rows == [["early.npz", "certified"], ["late.npz", "collapsed"]] and result.exit_code == 1
    assert "late.npz" in (tmp_path / "both.html").read_text(encoding="utf-8")
    both = json.loads(run("early.npz late.npz --labels labels.npy --json").stdout)
    assert both["late.npz"] == json.loads(run("late.npz --labels labels.npy --json").stdout)
    np.savez("broken.npz", mu=np.nan * MU)
    with pytest.raises(BadInput, match=r"broken\.npz.*NaN"):
        run("early.npz broken.npz")


def test_discrete_and_conditional_latents_in_files():
    np.savez("vq.npz", indices=NUMBERS)
    np.savez("prior.npz", mu=MU, logvar=LOGVAR, prior_mu=MU, prior_logvar=LOGVAR)
    np.savez("copy.npz", logits=5 * np.eye(3)[NUMBERS], given=NAMES)
    verdicts = [run(f"{name}.npz").stdout.split(":")[0] for name in ("vq", "prior", "copy")]
    assert verdicts == ["certified", "collapsed", "collapsed"]


def test_codes_alone_load_no_heavy_library():
    np.savez("codes.npz", mu=MU, logvar=LOGVAR)
    script = "import sys, rst_nb.cli; rst_nb.cli.run(['audit', 'codes.npz']); print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert words[0] == "certified:"
    assert not {"sklearn", "scipy", "pandas", "matplotlib", "torch._dynamo"} & set(words)


def saved(line="", **arrays):
    np.savez("codes.npz", **arrays)
    return json.loads(run(f"codes.npz --json {line}").stdout)


@pytest.mark.parametrize(
    "extra",
    [
        {"condition": NUMBERS},
        {"priority": NUMBERS},
        {"y": NOISE[:, :2]},
        {"mask": np.ones((120, 28, 28), bool)},
        {"images": np.ones((7, 28, 28))},
        {"group": np.array(3)},
    ],
)
def test_an_array_that_was_not_meant_for_the_audit_changes_nothing(extra):
    report = saved(mu=MU, logvar=LOGVAR, **extra)
    assert report | {"notes": []} == saved(mu=MU, logvar=LOGVAR) | {"notes": []}
    assert repr(*extra) in report["notes"][-1]


def test_each_other_name_gets_a_note():
    notes = saved(z_mean=MU, logvar=LOGVAR, y=NUMBERS)["notes"]
    assert {"'z_mean' is read as mu.", "'y' is read as labels."} <= set(notes)


@pytest.mark.parametrize(
    "arrays",
    [
        {"logits": MU, "prior_logits": MU},
        {"logits": MU, "logits_prior": MU + 1},
        {"mu": MU, "std": 0.5, "mu_prior": MU, "logvar_prior": np.log(0.25)},
        {"mu": MU, "std": 0.5, "prior_mu": MU, "prior_std": 0.5 + 0 * MU},
        {"mu": MU, "std": 0.5, "prior_mean": MU, "prior_var": 0.25},
    ],
)
def test_a_prior_under_any_name(arrays):
    report = saved(**arrays)
    assert report["verdict"] == "collapsed" and abs(report["kl"]) < 1e-9


def test_a_prior_is_never_dropped():
    with pytest.raises(BadInput, match="'prior' may be a learned prior"):
        saved(logits=MU, prior=MU)
    with pytest.raises(BadInput, match="Give prior_mu with one of"):
        saved(mu=MU, std=0.5, prior_mu=MU)


def test_usage_needs_the_size_of_the_codebook():
    stuck = np.zeros((120, 4), int)
    assert saved(indices=stuck)["usage"] is None and "%" not in run("codes.npz").stdout
    assert saved(indices=stuck, codebook_size=8)["usage"] == 1 / 8
    assert saved("--codebook-size 4", indices=stuck, codebook_size=8)["usage"] == 1 / 4


@pytest.mark.parametrize("order", [["batch", "age"], ["age", "batch"]])
def test_a_condition_of_text_and_numbers(order):
    given = pd.DataFrame({"batch": NAMES, "age": NOISE[:, 0]})[order]
    given.to_csv("given.csv", index=False)
    report = saved("--given given.csv", mu=MU, std=0.5)
    assert report["information"] == pytest.approx(audit(MU, std=0.5, given=given).information)
