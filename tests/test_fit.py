"""`fit`, `load` and `rst train` on a user's own data."""

import json
import pickle
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import ExifTags, Image
from sklearn.datasets import load_breast_cancer, load_digits, load_iris
from sklearn.metrics import r2_score
from torch import nn

from rst_nb.certificate import information
from rst_nb.cli import run
from rst_nb.config import own_config
from rst_nb.errors import BadInput
from rst_nb.runs.batch import run_batch
from rst_nb.runs.store import Store
from rst_nb.teacher import Teacher, TeacherSpec
from rst_nb.training import Callback, Method, ViewSpec, fit, load
from rst_nb.training.data import DATASETS, DataSet, load_data
from rst_nb.training.data.folders import image_files
from rst_nb.training.data.own import own_data
from rst_nb.training.loop import Diverged
from rst_nb.training.methods import METHODS

DIGITS = load_digits()
# Colour images that are 8 high and 7 wide, as bytes with the channels last.
BYTES = (DIGITS.images[:400, :, :7, None] * [255 / 16, 10, 5]).astype(np.uint8)
FLOATS = BYTES / 255


def quick(x, method="rst", **options):
    return fit(x, method, **{"steps": 10, "curve_points": 1, "progress": False, **options})


def write_images(folder, images):
    for number, image in enumerate(images):
        path = folder / f"class {number * 2 // len(images)}" / f"{number:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return folder


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.delattr(Teacher, "fit")
    monkeypatch.delattr(torch.optim, "Adam")


FORMS = {
    "bytes": BYTES,
    "float64 from 0 to 1": FLOATS,
    "float32 from -1 to 1, channels first": (2 * FLOATS - 1).astype("f4").transpose(0, 3, 1, 2),
    "16 bits, big-endian": (BYTES.astype("u2") * 257).astype(">u2"),
    "int64 tensor": torch.from_numpy(BYTES).long(),
    "tensor with a gradient": torch.from_numpy(FLOATS).permute(0, 3, 1, 2).requires_grad_(),
    "list of images": list(BYTES),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_same_images_becomes_the_same_input(form):
    inputs = own_data(FORMS[form], hold_out=False).train["inputs"]
    expected = torch.from_numpy(BYTES).permute(0, 3, 1, 2)
    torch.testing.assert_close(inputs.float(), expected.float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "x",
    [
        BYTES,
        FORMS["float32 from -1 to 1, channels first"],
        FLOATS[..., 0] + 1e6,
        FLOATS[..., :1] > 0.5,
        torch.from_numpy(FLOATS).bfloat16(),
        DIGITS.data[:400].astype(int),
        FLOATS.reshape(400, 2, 2, 2, 21),
    ],
    ids=lambda x: f"{x.dtype}{tuple(x.shape)}",
)
def test_results_come_back_in_the_form_and_scale_that_went_in(x):
    model = quick(x, "vae", steps=120, latent_dim=8, kl_weight=0.1, batch_size=64)
    mu, logvar = model.encode(x)
    decoded, drawn = model.decode(mu), model.sample(3)
    assert type(mu) is type(decoded) is type(drawn) is type(x) and logvar.shape == (400, 8)
    assert (decoded.dtype, decoded.shape, drawn.shape) == (x.dtype, x.shape, (3, *x.shape[1:]))
    given, decoded = (torch.as_tensor(each).double() for each in (x, decoded))
    assert (decoded - given).square().mean() < 0.7 * given.var(0).mean()


def test_a_data_frame_is_matched_by_column_name():
    frame = load_breast_cancer(as_frame=True).data.assign(
        constant=3, large=lambda f: f.iloc[:, 0] > 14
    )
    model = quick(frame[::2], steps=200)
    assert model.certify(frame[1::2]).margin > 0.2
    mu, _ = model.encode(frame)
    assert np.array_equal(model.encode(frame.iloc[:, ::-1].assign(name="a"))[0], mu)
    decoded = model.decode(mu)
    assert list(decoded.columns) == list(frame.columns) and set(decoded["constant"]) == {3}
    assert decoded["mean area"].corr(frame["mean area"]) > 0.9
    with pytest.raises(BadInput, match="no column 'constant'"):
        model.encode(frame.drop(columns="constant"))


def test_a_folder_trains_as_its_array_does_and_the_model_survives_the_process(tmp_path):
    folder = write_images(tmp_path / "images", BYTES[:300])
    model, twin = (quick(x, steps=100) for x in (folder, BYTES[:300]))
    assert model.certify(FLOATS[300:]).margin > 0.3
    assert np.array_equal(model.encode(folder)[0], twin.encode(BYTES[:300])[0])
    model.save("model.safetensors")
    script = "from rst_nb.training import load; import numpy; m = load('model.safetensors');"
    script += "numpy.savez('again', mu=m.encode('images')[0], x=m.sample(2, seed=1))"
    subprocess.run([sys.executable, "-c", script], check=True)
    np.testing.assert_allclose(np.load("again.npz")["mu"], model.encode(folder)[0], atol=1e-5)
    np.testing.assert_allclose(np.load("again.npz")["x"], model.sample(2, seed=1), atol=1)


@pytest.mark.parametrize("scale", [1, 12])
def test_the_papers_weights_give_a_margin_at_any_resolution(scale):
    x = FLOATS.repeat(scale, 1).repeat(scale, 2)
    model = quick(x[:300], steps=60, batch_size=32, latent_dim=8, gain=5, alignment_weight=5)
    assert model.certify(x[300:]).margin > 0.2


def test_a_folder_as_people_keep_it(tmp_path):
    picture = Image.fromarray(BYTES[0]).resize((21, 24), Image.Resampling.NEAREST)
    (inner := tmp_path / "set" / "Zoë's" / "deep").mkdir(parents=True)
    for name in ("a.PNG", "b.bmp", "c.Tiff"):
        picture.save(inner / name)
    picture.convert("RGBA").save(inner / "d.png")
    picture.quantize().save(inner / "e.gif")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    picture.rotate(90, expand=True).save(inner / "f.png", exif=exif)
    picture.resize((63, 72), Image.Resampling.NEAREST).convert("CMYK").save(
        inner / "g.JPG", quality=99
    )
    for stray in ("._a.png", ".DS_Store", "Thumbs.db", "labels.csv"):
        (inner / stray).write_text("not an image")
    (inner / "loop").symlink_to(tmp_path / "set")
    data = own_data(tmp_path / "set", hold_out=False)
    images = data.form.from_network(data.train["inputs"]).numpy()
    errors = abs(images - np.asarray(picture)).mean((1, 2, 3))
    assert [path.stem for path in image_files(tmp_path / "set")] == list("abcdefg")
    assert errors[:6].max() < 1 and errors[6] < 12


def test_a_hot_pixel_does_not_squeeze_the_other_images():
    (hot := FLOATS.copy())[0, 0, 0, 0] = 4095
    clean, found = (own_data(x, hold_out=False).train["inputs"] for x in (FLOATS, hot))
    assert torch.equal(found[1:], clean[1:]) and found.max() == 255


@pytest.mark.parametrize(("fitted", "new"), [(2 * FLOATS - 1, FLOATS), (16 * FLOATS, FLOATS)])
def test_new_images_on_another_scale_are_refused(fitted, new):
    with pytest.raises(BadInput, match="scale them alike"):
        quick(fitted, "vae").encode(new)


def test_a_folder_of_16_bit_images_is_its_array(tmp_path):
    deep = BYTES[:40, :, :, 0].astype("u2") * 16
    model = quick(deep, "vae")
    assert np.array_equal(model.encode(write_images(tmp_path, deep)), model.encode(deep))


def test_certify_takes_the_test_split_of_a_path():
    np.savez("set.npz", x=BYTES[:300], x_test=BYTES[300:])
    model = quick("set.npz")
    assert model.certify("set.npz") == model.certify(BYTES[300:])


def test_own_modules_see_bytes_of_0_and_1_as_they_are():
    x, modules, seen = (BYTES > 99).astype("u1").transpose(0, 3, 1, 2), halves(), []
    modules["encoder"].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    quick(x, "vae", **modules)
    assert seen[-1].unique().tolist() == [0, 1]


def test_the_command_never_reads_its_own_pictures_and_a_repeat_can_add_a_teacher(capsys):
    write_images(Path(), BYTES[:100])
    line = ["train", "--dataset", ".", "--method", "vae", "--steps", "2", "--json"]
    assert run(line) == run(line) == 0
    (record,) = Path().glob("out/paper/records/*.json")
    capsys.readouterr()
    assert run(["train", "--config", str(record), "--method", "rst", "--json"]) == 0
    assert "margin" in json.loads(capsys.readouterr().out)["test"]


def test_a_folder_or_an_archive_keeps_its_own_test_split(tmp_path):
    (
        write_images(tmp_path / "set/Train", BYTES[:30]),
        write_images(tmp_path / "set/val", BYTES[30:40]),
    )
    np.savez("set.npz", X_train=BYTES[:30], y_train=np.eye(30), X_test=BYTES[30:40])
    for x in ("set", "set.npz"):
        data = load_data(x)
        assert torch.equal(data.test["inputs"], torch.from_numpy(BYTES[30:40]).permute(0, 3, 1, 2))
        assert len(data.train["inputs"]) == len(own_data(x, hold_out=False).train["inputs"]) == 30
    assert load_data("set").test["label"].tolist() == [0] * 5 + [1] * 5
    Image.fromarray(BYTES[99]).save("set/val/class 0/new.png")
    assert len(load_data("set").test["inputs"]) == 11


def halves():
    encoder = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Dropout(0.1), nn.Conv2d(8, 2, 1))
    return {"encoder": encoder, "decoder": nn.Sequential(nn.Conv2d(1, 3, 1), nn.Sigmoid())}


def test_own_modules_see_the_users_layout_and_load_into_new_ones():
    x, modules, seen = torch.from_numpy(BYTES).permute(0, 3, 1, 2), halves(), []
    model = quick(x, **modules)
    modules["encoder"].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    mu, _ = model.encode(x[:5])
    torch.testing.assert_close(seen[0], x[:5] / 255)
    expected = modules["decoder"](mu.view(5, 1, 8, 7)) * 255
    assert (model.decode(mu) - expected).abs().max() < 0.51
    model.save("model")
    assert torch.equal(load("model", **halves()).encode(x[:5])[0], mu)
    with pytest.raises(BadInput, match="as encoder="):
        load("model")
    other = halves() | {"decoder": nn.Conv2d(1, 3, 3, padding=1)}
    with pytest.raises(BadInput, match="do not fit"):
        load("model", **other)


@pytest.mark.parametrize("half", ["encoder", "decoder"])
def test_one_own_module_trains_beside_ours(half):
    def make():
        return {half: nn.Linear(64, 16) if half == "encoder" else nn.Linear(8, 64).double()}

    torch.manual_seed(0)
    x = DIGITS.data / 16
    model = quick(x[:1400], steps=300, latent_dim=8, learning_rate=0.01, **make())
    assert model.certify(x[1400:]).margin > 0.3
    model.save("model")
    assert np.array_equal(load("model", **make()).sample(2, seed=0), model.sample(2, seed=0))


@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"rst_uniform", "escape_free_codes"}))
def test_a_model_of_each_method_encodes_alike_after_loading(method):
    model = quick(x := DIGITS.data[:400], method, steps=3, latent_dim=8)
    model.save("model")
    again = load("model")
    assert np.array_equal(again.encode(x), model.encode(x)) and again.settings == model.settings
    assert again.certify(x) == model.certify(x) and again.curve == model.curve


def test_a_method_with_no_use_for_a_teacher_fits_none(monkeypatch, caplog):
    monkeypatch.delattr(Teacher, "fit")
    assert quick(BYTES, "vae_free_bits", floor=0.5, alignment_weight=5).teacher is None
    assert "has no alignment_weight" in caplog.text


def test_a_witness_can_read_the_variances():
    model = quick(DIGITS.data[:1400], steps=150, views=[ViewSpec(statistic="log_variance")])
    assert model.certify(DIGITS.data[1400:]).margin > 0.5


def test_fit_is_seeded_and_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    first, again, other = (quick(BYTES, seed=seed).encode(BYTES)[0] for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("x", "options", "cause"),
    [
        ("empty", {}, "holds no images"),
        ("broken", {}, r"Cannot read the image .*b\.jpg"),
        ("nowhere", {}, "no folder or file"),
        ("pickled.npz", {}, "pickled"),
        ("broken/b.jpg", {}, "neither a folder nor"),
        ("broken", {"size": 5000}, "over the limit"),
        ("broken", {"size": (0, 3)}, "size must be"),
        (np.where(FLOATS > 0.99, np.nan, FLOATS), {}, "NaN at row"),
        (BYTES[:10], {"components": 20}, "10 rows are too few for 20"),
        (BYTES, {"components": 20, "latent_dim": 8}, "at least K - 1 = 19"),
        (np.broadcast_to(np.uint8(0), (10**6, 64, 64, 3)), {}, "over the limit"),
        (BYTES[:, :3], {}, "channels='first' or"),
        (BYTES[0], {}, "one colour image"),
        (BYTES[:0], {}, "one row for each input"),
        (BYTES, {"channels": "none"}, "needs 3 axes"),
        (BYTES[[3] * 50], {}, "Every row"),
        (FLOATS * 1j, {}, "real numbers"),
        ([[1, 2], [3]], {}, "equal length"),
        (pd.DataFrame({"a": [1, None], "b": [2, 3]}).convert_dtypes(), {}, "NaN in row 1"),
        (BYTES, {"method": "gan"}, "Unknown method"),
        (BYTES, {"epochs": 3}, "Unknown option 'epochs'"),
        (BYTES, {"gain": 0}, "gain"),
        (BYTES, {"callbacks": [print]}, "must be a Callback"),
        (np.ma.masked_equal(BYTES, 0), {}, "masked values"),
        (BYTES, halves(), "encoder failed on a float batch of shape"),
        (DIGITS.data, {"encoder": nn.Linear(64, 16), "latent_dim": 32}, "not latent_dim=32"),
        (DIGITS.data, {"decoder": nn.Linear(32, 63)}, "rows of shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_before_any_training(x, options, cause, no_training):
    Path("empty").mkdir(), Path("broken").mkdir(), Path("broken/b.jpg").write_text("?")
    Image.fromarray(BYTES[0]).save("broken/a.png")
    np.savez("pickled.npz", x=np.array([{}, {}]))
    with pytest.raises(BadInput, match=cause):
        quick(x, **options)


def test_load_refuses_what_is_not_a_whole_model():
    quick(BYTES, "vae").save("model")
    Path("cut").write_bytes(Path("model").read_bytes()[:-10])
    Path("pickle").write_bytes(pickle.dumps({}))
    Teacher.fit(DIGITS.data[:100]).save("teacher")
    for name in ("cut", "pickle", "teacher", "missing"):
        with pytest.raises(BadInput, match=name):
            load(name)


@pytest.mark.parametrize("dataset", ["my photos (é)", "table.npz"])
def test_the_command_trains_on_a_path_with_its_dials(dataset, capsys):
    write_images(Path("my photos (é)"), BYTES[:100]), np.savez("table.npz", DIGITS.data[:100])
    dials = "--gain 3 --components 4 --alignment-weight 7 --latent-dim 6 --steps 5 --out runs"
    assert run(["train", "--dataset", dataset, *dials.split(), "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    model = load(Path("runs", record["model"]))
    settings, data = model.settings, load_data(dataset)
    assert (settings.gain, settings.method.alignment_weight, settings.latent_dim) == (3, 7, 6)
    assert model.teacher.spec.components == 4 and model.encode(dataset)[0].shape == (100, 6)
    held_out = data.form.from_network(data.test["inputs"])
    assert model.certify(held_out).margin == pytest.approx(record["test"]["margin"], abs=1e-4)

    assert run(["train", "--dataset", dataset, *dials.split()]) == 0
    lines = [line.split(": ") for line in capsys.readouterr().out.splitlines() if ": " in line]
    assert [kind for kind, _ in lines] == ["Record", "Picture", "Picture", "Model"]
    assert all(Path(path).exists() for _, path in lines)


@pytest.mark.slow
def test_a_users_data_reaches_other_workers(tmp_path, monkeypatch):
    images = FLOATS[:100]
    monkeypatch.setitem(DATASETS, "mine", lambda _: own_data(images))
    sources = ["mine", write_images(tmp_path / "images", BYTES[:100])]
    configs = [own_config(source, steps=3) for source in sources]
    outcome = run_batch(configs, store := Store(tmp_path / "store"), jobs=2, progress=False)
    assert outcome.report() == [] and len(outcome.records) == 2
    assert {store.model(record).sample(1).dtype.name for record in outcome.records.values()} == {
        "float64",
        "uint8",
    }


IRIS = load_iris(as_frame=True).frame.assign(
    target=lambda frame: frame["target"].map({0: "setosa", 1: "versicolor", 2: "virginica"})
)
PETALS, SPECIES = IRIS.iloc[:, :4].to_numpy(copy=True), IRIS["target"].to_numpy()


def test_labels_are_the_teacher_and_its_classes_survive_saving():
    model = quick(PETALS[::2], labels=SPECIES[::2], steps=100, latent_dim=2)
    model.save("model")
    held_out = load("model").certify(PETALS[1::2], labels=SPECIES[1::2])
    smoothed = np.array([0.98, 0.01, 0.01])
    assert held_out.information == pytest.approx(np.log(3) + smoothed @ np.log(smoothed))
    assert held_out.margin > 0.6 and model.teacher is None
    assert model.certify(PETALS[51::2], labels=SPECIES[51::2]).margin > 0.2  # Two of the classes.
    assert model.certify(PETALS[1::2], labels=SPECIES[::-2]).margin < 0
    with pytest.raises(BadInput, match="as labels="):
        model.certify(PETALS)
    with pytest.raises(BadInput, match="not trained for that"):
        quick(PETALS).certify(PETALS, labels=SPECIES)


def test_labels_by_name_are_those_of_a_column_an_array_or_the_subfolders():
    np.savez("set.npz", x=BYTES[:40], y=np.arange(40) // 20), write_images(Path("set"), BYTES[:40])
    models = [quick("set", labels="subfolder"), quick("set.npz", labels="y")]
    expected = quick(BYTES[:40], labels=np.arange(40) // 20).certify(
        BYTES[:40], np.arange(40) // 20
    )
    assert models[0].certify("set") == models[1].certify("set.npz") == expected
    assert quick(IRIS, labels="target").sample(1).shape == (1, 4)
    assert quick(DIGITS.data[:200], labels=np.arange(200) % 50).settings.latent_dim == 49


def test_a_teacher_is_its_rows_a_teacher_or_a_function():
    teacher = Teacher.fit(PETALS, TeacherSpec(components=3, dimensions=2))
    givens = [teacher(PETALS).numpy(), teacher, lambda batch: teacher(batch)]
    rows, stored, function = (quick(PETALS, teacher=each, steps=60) for each in givens)
    expected = rows.certify(PETALS, teacher=givens[0])
    stored.save("stored"), function.save("function")
    assert expected.margin > 0.3 and expected.information == pytest.approx(information(givens[0]))
    for model in (function, load("stored")):
        assert model.certify(PETALS).margin == pytest.approx(expected.margin, abs=1e-4)
    with pytest.raises(BadInput, match="as teacher="):
        load("function").certify(PETALS)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": SPECIES}, "as labels="),
        ({"labels": SPECIES[1:]}, "149 labels for 150"),
        ({"labels": np.ones(150)}, "one class"),
        ({"labels": np.arange(150)}, "150 classes"),
        ({"labels": "kind"}, "Unknown column 'kind'"),
        ({"labels": IRIS["target"][::-1]}, "another order"),
        ({"labels": SPECIES, "latent_dim": 1}, "K - 1 = 2"),
        ({"labels": SPECIES, "teacher": np.eye(3)}, "not both"),
        ({"teacher": np.full((3, 2), 0.5)}, "3 rows"),
        ({"encoder": nn.Linear(5, 4)}, "'target' must hold numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_labels_and_teachers_are_named_before_any_training(options, cause, no_training):
    with pytest.raises(BadInput, match=cause):
        quick(IRIS, **options)


def test_samples_of_a_table_keep_its_shares_and_the_link_between_its_columns():
    kind = np.array([0, 0, 1, 2] * 100)
    table = pd.DataFrame({"price": 10.0 + 5 * kind, "size": np.array(["S", "M", "L"])[kind]})
    model = quick(table, steps=400)
    drawn = model.sample(2000, seed=np.int64(0))
    chosen = drawn["size"].map({"S": 0, "M": 1, "L": 2}).to_numpy(int)
    assert np.mean(abs(drawn["price"] - 10 - 5 * chosen) < 2.5) > 0.9
    assert abs(np.bincount(chosen) / 2000 - [0.5, 0.25, 0.25]).max() < 0.1
    assert model.reconstruct(table[5:50])["size"].equals(table["size"][5:50])


def test_one_row_of_missing_value_codes_does_not_ruin_the_model():
    model = quick(np.vstack([*[PETALS] * 10, np.full((1, 4), -9999)]), steps=200)
    assert r2_score(PETALS, model.reconstruct(PETALS)) > 0.7


@pytest.mark.parametrize("x", [BYTES, IRIS, ["a $b$", "b c", r"$\c$"] * 20], ids=type)
def test_a_path_ends_at_the_two_reconstructions_and_the_plot_draws(x):
    model, rows = quick(x, latent_dim=2), getattr(x, "iloc", x)
    path, ends = model.interpolate(rows[0], rows[1:2], steps=5), model.reconstruct(rows[:2])
    assert len(path) == 5 and type(path) is type(ends)
    if isinstance(path, pd.DataFrame):
        pd.testing.assert_frame_equal(path[::4].reset_index(drop=True), ends, atol=1e-4)
    else:
        assert np.array_equal(path[::4], ends)
    figure = model.plot(x, labels=[r"$\one$", "two"] * (len(x) // 2))
    figure.savefig("plot.png", dpi=20)
    assert sum(len(dots.get_offsets()) for dots in figure.axes[1].collections) == len(x)


def test_ctrl_c_returns_the_model_so_far():
    class Interrupt(Callback):
        every = 6

        def after_step(self, loop):
            self.codes = loop.module.encode(PETALS)[0]
            raise KeyboardInterrupt

    with pytest.warns(UserWarning, match="interrupted"):
        model = quick(PETALS, callbacks=(stop := Interrupt()), curve_points=5)
    assert np.array_equal(model.encode(PETALS)[0], stop.codes)
    assert [row["step"] for row in model.curve] == [0, 2, 4, 6]


def test_a_model_of_a_users_method_never_loads_as_another():
    @dataclass(frozen=True, kw_only=True)
    class Bounded(Method):
        def posterior(self, step):
            posterior = super().posterior(step)
            return replace(posterior, mean=posterior.mean.tanh())

    (model := quick(PETALS, Bounded())).save("model")
    with pytest.raises(BadInput, match="own method Bounded"):
        load("model")
    assert np.array_equal(load("model", method=Bounded()).encode(PETALS), model.encode(PETALS))


@pytest.mark.parametrize("x", [PETALS + 100, PETALS / 100], ids=["large", "small"])
def test_own_modules_on_values_far_from_1_never_fail_in_silence(x, monkeypatch):
    torch.manual_seed(0)
    modules = {"encoder": nn.Linear(4, 4), "decoder": nn.Linear(2, 4)}
    modules["encoder"].weight.data /= 100
    with pytest.warns(UserWarning, match="predicting the mean"):
        quick(x, **modules)
    monkeypatch.setattr("rst_nb.training.SHORT_RUN", 10)
    with pytest.raises(Diverged, match="scale them to about 1"):
        quick(x, **modules)


@pytest.mark.parametrize("file", ["iris.csv", "iris.parquet"])
def test_the_command_trains_on_a_table_with_its_labels(file, capsys):
    table = IRIS.assign(soil=["clay", "sand"] * 75)
    table.to_csv("iris.csv"), table.to_parquet("iris.parquet")
    assert run(["train", "--dataset", file, "--labels", "target", "--steps", "60", "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    model = load(Path("out/paper", record["model"]))
    assert record["test"]["margin"] > 0.4 and model.certify(file).margin > 0.4
    assert list(model.sample(1)) == [*IRIS.columns[:4], "soil"]


def test_a_data_set_is_added_by_one_entry(monkeypatch, capsys):
    entry = DataSet("Mine", "conv_conventional", lambda _: own_data(BYTES[:100]))
    for each, model in [(entry, "conv_conventional"), (entry.load, "conv_gaussian")]:
        monkeypatch.setitem(DATASETS, "mine", each)
        assert run(["train", "--dataset", "mine", "--steps", "1", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["config"]["model"] == model


def test_the_commands_help_is_ascii(capsys):
    assert run(["train", "--help"]) == 0 and capsys.readouterr().out.isascii()
