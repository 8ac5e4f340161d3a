"""The form of users' data: tables with classes, outliers, image files, text files and batches."""

import struct
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from sklearn.preprocessing import StandardScaler

from rst_nb.config import name, own_config
from rst_nb.errors import BadInput
from rst_nb.training import fit
from rst_nb.training.data import load_data
from rst_nb.training.data.folders import image_files, read_images
from rst_nb.training.data.own import Reading, learn_form, own_data

RANDOM = np.random.default_rng(0)
BYTES = RANDOM.integers(256, size=(40, 6, 9, 3), dtype="u1")
NUMBERS = RANDOM.normal(size=(300, 4)) * [1, 10, 0.1, 3] + 50
FRAME = pd.DataFrame(
    {
        "city": RANDOM.choice(["Oslo", "Lima", "Pune"], 300),
        "age": RANDOM.integers(20, 70, 300),
        "insured": RANDOM.random(300) < 0.3,
        "grade": pd.Categorical(RANDOM.choice([1, 2, 5], 300)),
        "dose": NUMBERS[:, 0],
    }
)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def whole(x, **reading):
    data = own_data(x, Reading(**reading), hold_out=False)
    return data.form.restore(data.train["inputs"])


def test_fingerprints_and_names_are_those_of_format_2():
    stored = {"digits": "fca4914213f0", "strings": "10de50593e79", "sequences": "a73072aca524"}
    assert {each: load_data(each).fingerprint for each in stored} == stored
    assert own_data(["a b", "b c d"] * 30).fingerprint == "0707d4e6c32e"
    assert name(own_config("strings")) == "strings-rst-seed0-0617560123"


def test_a_column_without_outliers_is_standardised_as_scikit_learn_does(caplog):
    rare = np.arange(300) < 2
    x = np.column_stack([NUMBERS, rare, RANDOM.poisson(0.1, 300), np.full(300, 0.1)])
    np.testing.assert_allclose(learn_form(x).inputs(x), StandardScaler().fit_transform(x), 0, 1e-5)
    assert not caplog.text


@pytest.mark.parametrize(("count", "value"), [(1, -9999), (20, -9999), (3, 1e20)])
def test_outliers_leave_the_scale_of_the_other_rows_alone_and_come_back(count, value, caplog):
    x = np.vstack([np.full((count, 4), value), NUMBERS])
    inputs = (form := learn_form(x)).inputs(x)
    np.testing.assert_allclose(inputs[count:], StandardScaler().fit_transform(NUMBERS), 0, 1e-5)
    np.testing.assert_allclose(form.restore(inputs), x, rtol=1e-5)
    assert inputs.abs().max() < 60 and f"{value:g}" in caplog.text


@pytest.mark.parametrize("source", ["frame", "a.csv", "b.CSV", "c.tsv", "d.parquet"])
def test_a_table_comes_back_as_it_was_without_its_identifiers(source, caplog):
    table = FRAME.assign(patient=[f"P{n}" for n in range(300)], caseId=np.arange(300) ** 2)
    table.to_csv("a.csv"), table.to_csv("b.CSV", sep=";", decimal=",", encoding="utf-8-sig")
    table.astype({"caseId": float}).to_csv("c.tsv", sep="\t"), table.to_parquet("d.parquet")
    back = whole(table if source == "frame" else source)
    assert list(back.columns) == list(FRAME.columns) and back["insured"].dtype == bool
    assert back[["city", "insured"]].equals(FRAME[["city", "insured"]])
    np.testing.assert_allclose(
        back[["age", "grade", "dose"]], FRAME[["age", "grade", "dose"]], 1e-6
    )
    assert "'patient', 'caseId'" in caplog.text


def test_a_table_of_classes_alone_keeps_missing_cells_and_categories():
    table = FRAME[["grade"]].assign(note=["a", None, "b"] * 100)
    assert whole(table).equals(table)


def test_a_class_that_training_lacked_is_named_and_counts_as_none(caplog):
    form = learn_form(FRAME)
    assert form.inputs(FRAME[:1].assign(city="Kyiv"))[0, 2:5].tolist() == [0, 0, 0]
    assert "'Kyiv'" in caplog.text


@pytest.mark.parametrize(
    "later",
    [["02", "007"], ["1.10", "1.1"], ["true", "false"], ["02"] * 19 + ["A1"], ["1.008", "987"]],
)
def test_a_column_that_held_text_is_text_in_any_later_file(later, caplog):
    codes = np.resize([*later, "2", "B2", "C3"], 300)
    table = pd.DataFrame({"code": codes, "ward": codes[::-1], "dose": NUMBERS[:, 0]})
    model = fit(table, labels="ward", steps=2, curve_points=1, progress=False)
    rows = table[: 2 * len(later)].assign(code=later * 2, ward=later * 2)
    rows.to_csv("later.csv", index=False)
    assert np.array_equal(model.encode("later.csv"), model.encode(rows))
    assert model.certify("later.csv") == model.certify(rows) and not caplog.text


def test_strings_of_digits_are_text_to_a_model_of_text():
    model = fit(["01", "02", "a1"] * 9, "vae", steps=2, curve_points=1, progress=False)
    Path("later.csv").write_text("code\n01\n02\n")
    assert np.array_equal(model.encode("later.csv"), model.encode(["01", "02"]))


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (FRAME.assign(age=FRAME["age"].astype(str).replace("33", "?")), r"'age'.*'\?'"),
        (FRAME.assign(dose=FRAME["dose"].mask(FRAME.index == 4)), "'dose' holds NaN in row 4"),
        (FRAME.set_axis(["a", "a", "b", "c", "d"], axis=1), "Two columns"),
        (pd.DataFrame({"id": range(30), "s": [f"s{n}" for n in range(30)]}), "No column"),
        (pd.DataFrame({"a": ["x"] * 9, "b": [True] * 9}), "Every row"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_table_is_named(table, cause):
    with pytest.raises(BadInput, match=cause):
        learn_form(table)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("mode", ["grey", "colour", "16 bits"])
def test_every_orientation_is_turned_upright(suffix, mode):
    upright = {"grey": BYTES[0, ..., 0], "colour": BYTES[0]}.get(
        mode, BYTES[0, ..., 0] * np.uint16(9)
    )
    swapped = upright.swapaxes(0, 1)
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [swapped, swapped[::-1], swapped[::-1, ::-1], swapped[:, ::-1]]
    for orientation, pixels in enumerate(stored, 1):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        Image.fromarray(pixels.copy()).save(path := Path(f"a.{suffix}"), exif=exif)
        assert np.array_equal(read_images([path])[0], upright)


def png_of(pixels):
    def chunk(kind, content):
        size, check = (struct.pack(">I", n) for n in (len(content), zlib.crc32(kind + content)))
        return size + kind + content + check

    height, width, depth = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {3: 2, 4: 6}[depth], 0, 0, 0)
    lines = zlib.compress(b"".join(b"\0" + line.tobytes() for line in pixels.astype(">u2")))
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", lines), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def tiff_of(pixels, order, deflate=False):
    content = pixels.astype(f"{order}u2").tobytes()
    content = zlib.compress(content) if deflate else content
    tags = {256: 9, 257: 6, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 122, 277: 3, 278: 6}
    tags[279] = len(content)
    entries = b"".join(struct.pack(f"{order}HHIHH", t, 3, 1, v, 0) for t, v in tags.items())
    start = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HIH", 42, 8, len(tags))
    return start + entries + bytes(4) + content


def test_colour_in_16_bits_keeps_both_bytes():
    pixels = RANDOM.integers(2**16, size=(6, 9, 3), dtype="u2")
    opaque = np.dstack([pixels, np.full((6, 9), 65535)])
    files = {"a.png": png_of(pixels), "b.png": png_of(opaque), "c.tif": tiff_of(pixels, "<")}
    files |= {"d.tif": tiff_of(pixels, ">"), "e.tif": tiff_of(pixels, ">", deflate=True)}
    for file, content in files.items():
        Path(file).write_bytes(content)
    assert np.array_equal(read_images(image_files(".")), np.stack([pixels] * 5))


def test_no_folder_is_skipped_for_its_name_and_a_list_of_paths_is_images():
    for number, folder in enumerate(["claims", "forms", "records"]):
        Path("2023", folder).mkdir(parents=True)
        Image.fromarray(BYTES[number]).save(f"2023/{folder}/scan.png")
    paths = image_files(".")
    Path(".list.txt").write_text("\n".join(map(str, paths)))
    for x in (".", paths, pd.Series(map(str, paths)), ".list.txt"):
        assert np.array_equal(whole(x), BYTES[:3])
    assert whole(".list.txt", tokens="characters") == list(map(str, paths))


def test_a_table_in_a_text_file_is_not_trained_on_as_text():
    np.savetxt("numbers.txt", NUMBERS), FRAME.to_csv("cells.txt", sep="\t")
    np.testing.assert_allclose(whole("numbers.txt"), NUMBERS, 1e-6)
    with pytest.raises(BadInput, match=r"rename it to \.csv"):
        whole("cells.txt")
    assert whole("numbers.txt", tokens="words") == Path("numbers.txt").read_text().splitlines()


def test_text_of_unknown_tokens_gets_a_notice(caplog):
    form = learn_form(["the cat sat", "the dog ran"])
    form.inputs(["the fox ran"])
    assert not caplog.text
    form.inputs(["the cat", "THE CAT SAT"])
    assert "1 of 2 strings, such as 'THE CAT SAT'" in caplog.text


SCALES = {"0 to 1": BYTES / 255, "-1 to 1": BYTES / 127.5 - 1, "0 to 255": BYTES / 1}


@pytest.mark.parametrize("count", [1, 15, 40])
@pytest.mark.parametrize("fitted", SCALES)
def test_images_on_another_scale_are_refused_in_a_batch_of_any_size(fitted, count):
    form = learn_form(SCALES[fitted])
    assert len(form.inputs(SCALES[fitted][:count])) == count
    for other in SCALES.keys() - {fitted}:
        with pytest.raises(BadInput, match="scale them alike"):
            form.inputs(SCALES[other][:count])


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    """For each kind of data, a model, a pool of awkward rows, and each row's code when alone."""
    folder, deep = tmp_path_factory.mktemp("files"), BYTES[..., 0] * np.uint16(257)
    for number in range(8):
        Image.fromarray(deep[number] if number % 3 else BYTES[number]).save(
            folder / f"{number}.png"
        )
    kinds = {
        "floats for bytes": (BYTES, np.vstack([BYTES[:4] / 255, BYTES[:3] / 1, 0.0 * BYTES[:1]])),
        "bytes for floats": (BYTES / 255, np.vstack([BYTES[:6], BYTES[:2] // 128])),
        "files": (deep, np.array(image_files(folder))),
        "array": (np.vstack([NUMBERS, -999 * NUMBERS[:1]]), NUMBERS[:8] * np.c_[[1, 1e4] * 4]),
        "frame": (FRAME, FRAME[:8].assign(city=["Oslo", "Kyiv", None, "Lima"] * 2)),
        "text": (["a b", "b c a", "c"] * 9, np.array(["a", "", "x y", "b " * 40] * 2)),
    }

    @cache
    def pool(kind):
        x, rows = kinds[kind]
        model = fit(x, "vae", steps=2, latent_dim=3, curve_points=1, progress=False)
        return model, rows, np.vstack([np.hstack(model.encode(rows[n : n + 1])) for n in range(8)])

    return pool


@pytest.mark.parametrize(
    "kind", ["floats for bytes", "bytes for floats", "files", "array", "frame", "text"]
)
@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(chosen=st.lists(st.integers(0, 7), min_size=1, max_size=20), times=st.sampled_from([1, 20]))
def test_a_rows_code_does_not_depend_on_its_batch(pools, kind, chosen, times):
    model, rows, alone = pools(kind)
    batch = getattr(rows, "iloc", rows)[chosen * times]
    torch.testing.assert_close(np.hstack(model.encode(batch)), alone[chosen * times])


def test_text_files_hold_tables_as_people_save_them():
    rows = [" ".join(map(str, row)) for row in NUMBERS]
    np.savetxt("title.txt.gz", NUMBERS, header="a run\na b c d")
    pd.DataFrame(NUMBERS, columns=list("abcd")).to_csv("bars.txt", sep="|", index=False)
    named = [f'"{number}" {row}' for number, row in enumerate(rows, 1)]
    Path("from_r.txt").write_text("\n".join(['"a" "b" "c" "d"', *named]))
    for file in ("title.txt.gz", "bars.txt", "from_r.txt"):
        np.testing.assert_allclose(whole(file), NUMBERS, 1e-6)
    Path("gap.txt").write_text("\n".join([*rows, "1 nan 2 3"]))
    FRAME.to_csv("spaced.txt", sep=" ", index=False)
    for file, cause in [("gap.txt", "NaN in row 300"), ("spaced.txt", "rename it")]:
        with pytest.raises(BadInput, match=cause):
            whole(file)
    Path("sums.txt").write_text("\n".join(sums := [f"{n}+{n}" for n in range(30)]))
    assert whole("sums.txt") == sums


def test_an_index_that_repeats_is_no_column_of_the_data():
    joined = pd.concat([FRAME[["age", "dose"]]] * 2)
    joined.to_csv("a.csv"), joined.to_parquet("a.parquet")
    assert list(whole("a.csv")) == list(whole("a.parquet")) == ["age", "dose"]


@pytest.mark.parametrize("line", ["C[C@@H](N)C(=O)O→[Na+].[Cl-]", "∀x∃y:(x≤y)∧¬z"])
def test_utf_8_with_many_symbols_is_not_read_as_cp1252(line):
    Path("a.txt").write_bytes("\n".join(lines := [line, line[1:]] * 20).encode())
    assert whole("a.txt") == lines
