"""What the code decides about a GPU, checked on stand-ins. `make test-gpu` tries a real one."""

import json
import math
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from click.testing import CliRunner
from conftest import QUICK
from sklearn.datasets import load_digits
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from rst_nb.audit import audit
from rst_nb.errors import BadInput
from rst_nb.guard import Guard, InformationGuard
from rst_nb.monitor import Monitor
from rst_nb.runs import workers
from rst_nb.runs.batch import run_batch
from rst_nb.runs.jobs import Environment
from rst_nb.runs.store import Store
from rst_nb.teacher import Teacher
from rst_nb.teacher.search import candidates
from rst_nb.training import devices, fit, load
from rst_nb.training.loop import Batch, descent, make_step
from rst_nb.witness import Witness
from tools import gpu_check

IMAGES = torch.from_numpy(load_digits().images[:400]).float()


@pytest.fixture
def card(monkeypatch):
    """A GPU that PyTorch lists. Its kernels fail while `card.error` is set."""

    def ones(*shape, device):
        if card.error and device.type == "cuda":
            raise card.error
        return torch.zeros(*shape)

    card = SimpleNamespace(error=None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", ones)
    devices.best_device.cache_clear()
    yield card
    devices.best_device.cache_clear()


def test_a_card_that_cannot_compute_gives_way_to_the_processor_unless_it_was_named(card, caplog):
    card.error = RuntimeError("CUDA error: no kernel image is available\nCompile with ...")
    assert [devices.choose_device().type for _ in range(2)] == ["cpu", "cpu"]
    assert caplog.text.count("no kernel image") == 1 and "Compile" not in caplog.text
    with pytest.raises(BadInput, match=r"no kernel image.*--device cpu"):
        devices.choose_device("cuda")


@pytest.mark.parametrize(("free", "jobs"), [(0.5e9, 1), (7e9, 3), (80e9, 8)])
def test_a_gpu_gets_as_many_workers_as_its_free_memory_holds(card, monkeypatch, free, jobs):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (int(free), 80 * 10**9))
    monkeypatch.setattr("rst_nb.runs.workers.CPU_COUNT", 64)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**12))
    assert workers.default_jobs(None) == jobs


def test_the_optimiser_is_capturable_in_a_capture_and_only_there(monkeypatch):
    """PyTorch raises in the one case and warns in the other."""
    line, seen, capturing = nn.Linear(1, 1), [], []

    @contextmanager
    def graph(*_, **__):
        capturing.append(True)
        yield

    def loss(_):
        seen.append((bool(capturing), optimiser.param_groups[0]["capturable"]))
        return line.weight.sum()

    monkeypatch.setattr(torch.cuda, "graph", graph)
    for name in ("Stream", "CUDAGraph", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, nullcontext)
    step, optimiser = make_step(line, descent(loss), Batch(*torch.zeros(3)))
    replayed = devices.Replayed(step, optimiser, torch.device("cuda"))
    for _ in range(6):
        replayed()
    assert seen == [(False, False)] * 3 + [(True, True)] and replayed.graph.replay.call_count == 3


def test_the_witness_takes_no_float32_product_on_a_gpu():
    class Products(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if "matmul" in func.__name__:
                dtypes.append(args[0].dtype)
            return func(*args, **kwargs or {})

    witness, dtypes = Witness(torch.tensor([0.2, 0.8]), 4), []
    with FakeTensorMode(allow_non_fake_inputs=True):
        for name, buffer in witness.named_buffers():
            witness.register_buffer(name, torch.empty_like(buffer, device="cuda"))
        with Products():
            force = witness.force(*(torch.empty(5, n, device="cuda") for n in (2, 4)))
    assert dtypes == [torch.float64] * 2 and force.dtype == torch.float32


def fitting(folder):
    model = fit(IMAGES, steps=3, latent_dim=8, device="cpu", progress=False)
    model.save(folder / "model")
    model = load(folder / "model")
    return [*model.encode(IMAGES), model.sample(2, seed=0), model.certify(IMAGES).margin]


def teaching(folder):
    Teacher.fit(IMAGES, QUICK.teacher).save(folder / "teacher")
    teacher = Teacher.load(folder / "teacher")
    return [teacher.means, teacher(IMAGES), candidates(teacher, IMAGES)[0].score()]


def auditing(_):
    mu = IMAGES[:, 4] / 4
    report = audit(mu, 0 * mu, x=IMAGES, given=IMAGES[:, 2], decoder_loss=lambda z, _: z.sum(1))
    return [report.information, report.p_value]


def guarding(_):
    mu, monitor, guard = IMAGES[:, 4] / 4, Monitor(), InformationGuard(1.0)
    monitor.update(mu, 0 * mu)
    terms = [guard(mu.mean(), mu, 0 * mu), Guard.fit(IMAGES, 8)(mu, IMAGES)]
    return [*terms, monitor.compute()["information"]]


def batching(folder):
    configs = QUICK.runs(["moving_shapes"], ["rst_shuffled"], 1, steps=2, rows=200)
    outcome = run_batch(configs, Store(folder), Environment(device="cpu"), 1, progress=False)
    return outcome.records[configs[0]].test


@pytest.mark.parametrize("use", [fitting, teaching, auditing, guarding, batching])
def test_the_callers_default_device_changes_no_result(use, tmp_path):
    """The meta device stands in for CUDA, and is stricter: nothing comes back from it."""
    for name in "ab":
        (tmp_path / name).mkdir()
    expected = use(tmp_path / "a")
    torch.set_default_device("meta")
    try:
        found = use(tmp_path / "b")
        assert torch.empty(0).is_meta
    finally:
        torch.set_default_device(None)
    assert_close(found, expected, rtol=0, atol=0)


def test_the_callers_own_code_keeps_their_default_device():
    class Encoder(nn.Linear):
        def forward(self, x):
            return super().forward(note(x).flatten(1))

    def note(value):
        seen.add(torch.empty(0).device.type)
        return value

    seen, encoder, mu = set(), Encoder(64, 16), IMAGES[:, 4]
    with torch.device("meta"):
        fit(IMAGES, "vae", encoder=encoder, steps=2, device="cpu", progress=False)
        audit(mu, 0 * mu, decoder_loss=lambda z, _: note(z).sum(1))
        Teacher.fit(IMAGES, QUICK.teacher, note)
    assert seen == {"meta"}


@pytest.mark.parametrize(
    ("on_device", "differing"),
    [
        ({"kl": 10.1, "verdict": "certified"}, []),
        ({"kl": 10.2, "verdict": "certified"}, ["kl"]),
        ({"kl": math.nan, "verdict": "collapsed"}, ["kl", "verdict"]),
        ({"refused": "No."}, ["kl", "verdict", "refused"]),
    ],
)
def test_the_gpu_check_notices_a_difference(on_device, differing):
    sides = {"cpu": {"kl": 10.0, "verdict": "certified"}, "cuda": on_device}
    found = gpu_check.outcome(partial(gpu_check.compare, sides.get, 0.01), "cuda")
    assert found["differing"] == differing and found["passed"] == (not differing)


def test_the_gpu_check_reports_a_crash_and_goes_on(monkeypatch, tmp_path):
    listed = [("crash", lambda _: 1 / 0), ("fine", lambda _: {"passed": True})]
    monkeypatch.setattr(gpu_check, "checks", lambda _: listed)
    result = CliRunner().invoke(gpu_check.main, ["--device", "cpu", "--out", tmp_path / "r.json"])
    checks = json.loads((tmp_path / "r.json").read_text())["checks"]
    assert result.exit_code == 1 and checks["fine"]["passed"]
    assert "ZeroDivisionError" in checks["crash"]["error"]
