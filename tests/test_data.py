"""Loading from a folder, and from a mock of the Hub on loopback."""

import hashlib
import importlib
import io
import json
import os
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote

import huggingface_hub.constants
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from rst_nb.errors import BadInput
from rst_nb.training.data import hub, load_data

REVISIONS = {each.repository: each.revision for each in hub.HUB.values()}
SHADES = [10, 120, 250]
CONVERTED = "c" * 40  # The commit of a corpus's Parquet copy.


def write_copy(folder, name, shades=SHADES):
    """Three flat images a split, laid out as on the Hub. Returns the training file."""
    source, tiny = hub.HUB[name], name == "tiny_imagenet200"
    modes = ["RGB", "L", "RGB"] if source.shape[0] == 3 else ["L"] * 3
    size, cells = (64, 64) if tiny else source.shape[1:], []
    for mode, shade in zip(modes, shades, strict=True):
        Image.new("L", size, shade).convert(mode).save(
            file := io.BytesIO(), "JPEG" if tiny else "PNG"
        )
        cells.append({"bytes": file.getvalue(), "path": None})
    table = pyarrow.table({source.image: cells, source.label: [2, 0, 1], "coarse_label": [9] * 3})
    for stem in (source.test, source.train):
        path = folder / source.repository / source.folder / f"{stem}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(table, path)
    return path


def assert_loaded(data, name):
    expected = torch.tensor(SHADES).view(3, 1, 1, 1).expand(3, *hub.HUB[name].shape)
    for split in (data.train, data.test):
        assert split["inputs"].dtype == torch.uint8 and split["label"].tolist() == [2, 0, 1]
        torch.testing.assert_close(split["inputs"].long(), expected, atol=1, rtol=0)


@pytest.mark.parametrize("name", hub.HUB)
def test_each_set_loads_from_a_folder_and_is_decoded_once(tmp_path, monkeypatch, name):
    write_copy(tmp_path, name)
    monkeypatch.delattr(hub, "download")
    assert_loaded(load_data(name, tmp_path), name)
    monkeypatch.delattr(hub, "read_parquet")
    assert_loaded(load_data(name, tmp_path), name)


def test_a_changed_file_never_meets_the_old_cache(tmp_path):
    write_copy(tmp_path, "mnist", [1, 2, 3])
    old = load_data("mnist", tmp_path).fingerprint
    write_copy(tmp_path, "mnist")
    assert_loaded(data := load_data("mnist", tmp_path), "mnist")
    assert data.fingerprint != old


def test_a_damaged_cache_is_made_again(tmp_path):
    write_copy(tmp_path, "mnist")
    load_data("mnist", tmp_path)
    (cached,) = tmp_path.glob("cache/*")
    os.truncate(cached, 300)
    assert_loaded(load_data("mnist", tmp_path), "mnist")


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, 200),
        lambda path: os.truncate(path, 0),
        partial(pyarrow.parquet.write_table, pyarrow.table({"text": ["a"]})),
        partial(
            pyarrow.parquet.write_table, pyarrow.table({"image": [{"bytes": b"?"}], "label": [0]})
        ),
    ],
)
def test_a_bad_file_is_named_and_leaves_no_cache(tmp_path, damage):
    damage(path := write_copy(tmp_path, "mnist"))
    with pytest.raises(BadInput, match=f"{path.name} is cut off.*get it again"):
        load_data("mnist", tmp_path)
    assert not list(tmp_path.glob("cache/*"))


class MockHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        """It serves each repository at its pinned commit only."""
        repository, _, rest = self.path.removeprefix("/datasets/").partition("/resolve/")
        revision, _, name = rest.partition("/")
        path = self.server.folder / repository / name
        if not (path.is_file() and revision == REVISIONS.get(repository, CONVERTED)):
            return self.send_error(404)
        content = path.read_bytes()
        self.send_response(200)
        self.send_header("X-Repo-Commit", revision)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def listing(self):
        """What the API says of a corpus's Parquet copy."""
        owner, name, question, revision = unquote(self.path).split("/", 6)[3:]
        root = self.server.folder / owner / name
        sizes = {str(p.relative_to(root)): p.stat().st_size for p in root.rglob("*.*")}
        if revision.partition("?")[0] not in ("refs/convert/parquet", CONVERTED):
            return self.send_error(404)
        files = [{"type": "file", "path": p, "size": n, "oid": "0" * 40} for p, n in sizes.items()]
        about = {"id": name, "sha": CONVERTED, "siblings": [{"rfilename": p} for p in sizes]}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(files if question == "tree" else about).encode())

    def do_GET(self):
        if self.path.startswith("/api/"):
            return self.listing()
        self.wfile.write((self.do_HEAD() or b"")[: self.server.cut])

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_hub(tmp_path):
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        server.folder, server.cut = tmp_path / "hub", None
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for variable in [name for name in os.environ if name.startswith("HF_")]:
            patch.delenv(variable)  # The machine's own settings are for another server.
        patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        patch.setenv("HF_HOME", str(tmp_path / "home"))
        patch.setattr("time.sleep", lambda _: None)  # The client waits between its retries.
        importlib.reload(huggingface_hub.constants)
        yield server
        server.shutdown()
    importlib.reload(huggingface_hub.constants)


@pytest.mark.parametrize("name", hub.HUB)
def test_a_set_downloads_once_at_its_pinned_commit(mock_hub, name):
    path = write_copy(mock_hub.folder, name)
    assert_loaded(load_data(name), name)
    path.unlink()
    assert_loaded(load_data(name), name)


def test_a_corpus_downloads_from_its_parquet_copy_and_is_then_read_offline(mock_hub):
    for split, rows in {"train": ["a b", "b c", "c"], "test": ["a", "b"]}.items():
        folder = mock_hub.folder / "ptb-text-only/ptb_text_only/penn_treebank" / split
        folder.mkdir(parents=True)
        pyarrow.parquet.write_table(pyarrow.table({"sentence": rows}), folder / "0000.parquet")
    data = load_data("ptb")
    assert [len(split["inputs"]) for split in (data.train, data.test)] == [3, 2]
    mock_hub.shutdown()
    mock_hub.server_close()
    assert load_data("ptb").fingerprint == data.fingerprint
    with pytest.raises(BadInput, match=r"Could not download.*--data-dir"):
        load_data("moses")


def test_a_download_that_breaks_off_leaves_no_cache_and_can_be_repeated(mock_hub, tmp_path):
    write_copy(mock_hub.folder, "mnist")
    mock_hub.cut = 0
    with pytest.raises(BadInput, match=r"Could not download.*--data-dir"):
        load_data("mnist")
    assert not list(tmp_path.glob("cache/*"))
    mock_hub.cut = None
    assert_loaded(load_data("mnist"), "mnist")


def test_a_missing_file_or_an_unreachable_hub_says_what_to_do(mock_hub):
    with pytest.raises(BadInput, match=r"Could not download.*--data-dir"):
        load_data("svhn")
    mock_hub.shutdown()
    mock_hub.server_close()
    with pytest.raises(BadInput, match=r"Could not download.*--data-dir"):
        load_data("svhn")
