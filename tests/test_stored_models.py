"""Models that commit ef8b351 saved give the codes that they gave then.

The larger networks' weights were rounded before saving, so that the files compress.
"""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

from rst_nb.training import load

STORED = Path(__file__).parent / "format_2" / "models"
WAVE = np.sin(np.arange(40 * 6 * 5 * 3) ** 1.5).reshape(40, 6, 5, 3)
BYTES = (127.5 + 127.5 * WAVE).astype(np.uint8)
TABLE = WAVE[:, 0, :, 0] * [1, 10, 100, 1, 0] + 3


def folder_of(images, folder):
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{number:02}.png")
    return folder


def frame(_):
    """Today the first column is left out, the last holds classes, and the outlier is compressed."""
    numbers = pd.DataFrame(TABLE, columns=list("abcde"))
    numbers.loc[7, "a"] = -9999
    return numbers.reset_index(names="id").assign(flag=TABLE[:, 1] > 3)


EXAMPLES = {
    "images": lambda _: torch.from_numpy(WAVE).float().permute(0, 3, 1, 2),
    "frame": frame,
    "text": lambda _: ["".join("abcd"[v // 64] for v in row[0, :, 0]) for row in BYTES],
    "own_table": lambda _: TABLE / 100,
    "own_folder": lambda folder: folder_of(BYTES, folder),
    "own_16_bit": lambda folder: folder_of(BYTES[..., 0].astype("u2") * 16, folder),
}


def modules(name):
    if not name.startswith("own"):
        return {}
    width = {"own_table": 5, "own_folder": 90, "own_16_bit": 30}[name]
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(width, 4))
    return {"encoder": encoder, "decoder": nn.Linear(2, width)}


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_model_of_format_2_encodes_decodes_and_certifies_as_it_did(name, tmp_path):
    x, expected = EXAMPLES[name](tmp_path), np.load(STORED / "expected.npz")
    (old := tmp_path / ".old").write_bytes(gzip.decompress((STORED / f"{name}.gz").read_bytes()))
    load(old, **modules(name)).save(again := tmp_path / ".again")
    for path in (old, again):
        model = load(path, **modules(name))
        mu, logvar = model.encode(x)
        np.testing.assert_allclose(mu, expected[f"{name}.mu"], atol=1e-5)
        np.testing.assert_allclose(logvar, expected[f"{name}.logvar"], atol=1e-5)
        assert model.certify(x).margin == pytest.approx(expected[f"{name}.margin"], abs=1e-4)
        decoded, then = np.asarray(model.decode(mu[:3])), expected[f"{name}.decoded"]
        assert decoded.dtype == then.dtype
        if name == "text":
            assert decoded.tolist() == then.tolist()
        else:
            np.testing.assert_allclose(decoded, then, 1e-4, 1 if then.dtype == "u1" else 1e-3)
