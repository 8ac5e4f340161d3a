"""Training on strings, and the two corpora."""

import json
import math
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
import torch

from rst_nb.audit import audit
from rst_nb.cli import run
from rst_nb.errors import BadInput
from rst_nb.inputs.text import END
from rst_nb.training import fit, load
from rst_nb.training.data import load_data
from rst_nb.training.data.corpora import CORPORA, Corpus, from_corpus, topic_strings
from rst_nb.training.data.own import Reading, own_data
from rst_nb.training.models.text import LstmVAE, TransformerVAE

STRINGS = topic_strings(1500, np.random.default_rng(0))


def quick(x, method="vae", **options):
    return fit(x, method, **{"latent_dim": 4, "curve_points": 1, "progress": False, **options})


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("kind", [LstmVAE, TransformerVAE])
@torch.no_grad()
def test_samples_follow_the_likelihood(kind):
    """Every string of up to two letters is drawn as often as its loss says."""
    torch.manual_seed(0)
    network, z = kind(3, 4, 2).eval(), torch.randn(1, 2)
    for parameter in network.next_token.parameters():
        parameter.mul_(5)
    network.next_token.layer.bias[0] = -100  # No mass on padding, which sampling leaves out.
    rows = [[*s, END] + [0] * (2 - n) for n in range(3) for s in product((2, 3), repeat=n)]
    chances = (-network.reconstruction(z.expand(len(rows), -1), torch.tensor(rows))).exp()
    drawn = network.generate(z.expand(4000, -1), torch.Generator().manual_seed(0))
    shares = (drawn[:, None] == torch.tensor(rows)).all(2).float().mean(0)
    assert chances.sum() > 0.05 and (shares - chances).abs().max() < 0.025


def test_rst_keeps_the_topic_of_strings_and_the_model_survives_saving():
    model = quick(STRINGS[:1000], "rst", steps=100, components=4, gain=1, alignment_weight=20)
    assert model.certify(STRINGS[1000:]).margin > 0.5
    mu, logvar = model.encode(STRINGS[1000:])
    assert audit(mu, logvar=logvar).information > 0.5
    model.save("model")
    assert load("model").sample(20, seed=0) == (samples := model.sample(20, seed=0))
    assert len(set(samples)) == 20 and set("".join(samples)) <= set("abcdefghijklmnop")
    assert np.allclose(model.encode([STRINGS[1000], "é" * 99])[0][0], mu[0], atol=1e-5)
    with pytest.raises(BadInput, match="fitted on text"):
        model.encode(mu)


def test_every_form_of_the_same_strings_becomes_the_same_tokens():
    sentences = ["Zoë sat down", "it rained", "it sat"]
    Path("a.TXT").write_bytes("\r\n\r\n".join(f" {s} " for s in sentences).encode("utf-8-sig"))
    Path("b.txt").write_bytes("\n".join(sentences).encode("cp1252"))
    forms = [
        "a.TXT",
        "b.txt",
        np.array(sentences),
        pd.Series(sentences),
        pd.DataFrame({"s": sentences}),
    ]
    for x in forms:
        data = own_data(x, hold_out=False)
        assert data.form.restore(data.train["inputs"]) == sentences and data.form.shape == (4,)
    assert own_data(sentences, Reading(tokens="characters"), hold_out=False).form.shape == (13,)


@pytest.mark.parametrize(
    ("x", "options", "cause"),
    [
        ("empty.txt", {}, "one row for each input"),
        (["a", math.nan], {}, "Row 1"),
        (["same"] * 50, {}, "Every row"),
        (["a" * 5000, "b"], {}, "over the limit"),
        (STRINGS, {"model": "mlp"}, "takes a table, and this data is text"),
        (STRINGS, {"tokens": "bytes"}, "value of tokens"),
        (STRINGS, {"decoder": torch.nn.Linear(4, 17)}, "not for text"),
        (np.eye(50), {"tokens": "words"}, "is for text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_text_is_named(x, options, cause):
    Path("empty.txt").write_text("\n")
    with pytest.raises(BadInput, match=cause):
        quick(x, steps=1, **options)


def test_the_command_trains_on_a_text_file(capsys):
    Path("lines.txt").write_text("\n".join(STRINGS[:200]))
    line = "train --dataset lines.txt --method info_vae --model transformer --steps 3 --json"
    assert run(line.split()) == 0
    record = json.loads(capsys.readouterr().out)
    assert set(record["measurements"]["examples"]["inputs"]) < set(STRINGS)
    assert isinstance(load(Path("out/paper", record["model"])).network, TransformerVAE)


def test_a_file_of_strings_and_their_labels_is_text():
    pd.DataFrame({"s": STRINGS[:50], "long": [len(s) > 12 for s in STRINGS[:50]]}).to_csv(
        "a.csv", index=False
    )
    model = quick("a.csv", "rst", labels="long", steps=2)
    assert np.array_equal(model.encode("a.csv"), model.encode(STRINGS[:50]))
    assert model.certify("a.csv") == model.certify(STRINGS[:50], pd.read_csv("a.csv")["long"])


def write_corpus(name, **splits):
    for split, strings in splits.items():
        (folder := Path(CORPORA[name].repository, "any", split)).mkdir(parents=True)
        for number, part in enumerate(np.array_split(strings, 2)):
            table = pyarrow.table({CORPORA[name].column: part})
            pyarrow.parquet.write_table(table, folder / f"000{number}.parquet")


def held_out(data):
    return data.form.restore(data.test["inputs"])


def test_tuning_never_sees_the_test_split():
    write_corpus("ptb", train=["a b", "b c"], validation=["a a", "b b"], test=["c c", "a c"])
    assert held_out(load_data("ptb", ".")) == ["c c", "a c"]
    assert held_out(load_data("ptb_validation", ".")) == ["a a", "b b"]

    write_corpus("moses", train=STRINGS[:90], test=STRINGS[90:100])
    small = Corpus("MOSES", "katielink/moses", "SMILES", sample=60)
    test, validation = (from_corpus(small, split, Path()) for split in ("test", "validation"))
    assert torch.equal(test.train["inputs"], validation.train["inputs"])
    assert set(held_out(test)) == set(STRINGS[90:100])
    trained = test.form.restore(test.train["inputs"])
    assert sorted(trained + held_out(validation)) == sorted(STRINGS[:90])


def test_a_missing_or_damaged_corpus_is_named():
    with pytest.raises(BadInput, match="Found no files"):
        load_data("ptb", ".")
    write_corpus("ptb", train=["a b", "b c"])
    next(Path().rglob("*.parquet")).write_text("cut")
    with pytest.raises(BadInput, match="cut off"):
        load_data("ptb", ".")
