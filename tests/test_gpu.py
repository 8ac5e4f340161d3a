"""What must work on a GPU. With none here, a subprocess runs it under `pretend_cuda`."""

import io
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import QUICK
from torch import Tensor, nn
from torch.distributions import Laplace, MultivariateNormal, Normal

from rst_nb.audit import audit
from rst_nb.config import RunConfig, teacher_of
from rst_nb.guard import Guard, InformationGuard
from rst_nb.monitor import Monitor
from rst_nb.reproduce import SECTIONS, configs_of
from rst_nb.runs.jobs import Environment, execute, fit_teacher
from rst_nb.teacher import Teacher, TeacherSpec
from rst_nb.training import fit, fit_encoder, load
from rst_nb.training.methods import METHODS
from rst_nb.training.models.text import Lstm
from rst_nb.witness import Witness
from tools.gpu_check import NETWORKS, audits, example, fit_network

KNOWN_TORCH = "2.16."
STEPS = 6  # Three plain steps, a capture, and replays
CALLS = 55  # A guard reviews its state after 50.
X = torch.randn(200, 12, generator=torch.Generator().manual_seed(0))


def on_a_gpu(test):
    return pytest.mark.gpu(pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")(test))


@pytest.mark.slow
@pytest.mark.skipif(not torch.__version__.startswith(KNOWN_TORCH), reason="uses its private parts")
def test_the_gpu_tests_pass_under_pretend_cuda():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.pretend_cuda", "-m", "gpu"]
    command += ["-k", "not (replayed and lagging)"]  # Its many inner steps take a minute.
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-6000:]


def devices_in(value):
    """The devices of the tensors that go with `value` when it is sent to another process."""
    devices = set()

    class Watcher(pickle.Pickler):
        def persistent_id(self, part):
            if isinstance(part, Tensor | torch.Generator):
                devices.add(part.device.type)
                return "left out"

    Watcher(io.BytesIO()).dump(value)
    return devices


@on_a_gpu
@pytest.mark.parametrize(
    "call",
    [
        lambda: X.cuda() + X,
        lambda: X.cuda().exp().numpy(),
        lambda: X[torch.arange(3, device="cuda")],
        lambda: torch.rand(3, device="cuda", generator=torch.Generator()),
        lambda: nn.LSTM(12, 2).cuda().eval()(X.cuda())[0].sum().backward(),
    ],
)
def test_the_rules_are_in_force(call):
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)GPU|device|cudnn"):
        call()


@on_a_gpu
@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"rst_uniform"}))  # Always refused
def test_every_method_trains_and_leaves_nothing_behind(method):
    options = {"target": 0.5} if method == "guard" else {}  # The teacher has under 1 nat.
    model = fit_network("conv_bernoulli", "cuda", method=method, steps=STEPS, **options)
    assert model.device.type == "cuda" and devices_in(model.cpu()) == {"cpu"}


@on_a_gpu
@pytest.mark.parametrize("network", NETWORKS)
def test_every_network_trains_and_can_be_used(network, tmp_path):
    x = example(network)["x"]
    model = fit_network(network, "cuda", steps=STEPS)
    assert len(model.sample(2, seed=0)) == 2 and len(model.reconstruct(x[:3])) == 3
    if network != "own modules":
        model.save(tmp_path / "model")
        found, expected = (each.encode(x)[0] for each in (model, load(tmp_path / "model").cpu()))
        torch.testing.assert_close(found, expected, atol=0.01, rtol=0.01, check_device=False)
    assert devices_in(model.cpu()) == {"cpu"}


@on_a_gpu
def test_every_measurement_of_the_papers_runs():
    runs = [run for run in configs_of(list(SECTIONS), QUICK) if isinstance(run, RunConfig)]
    where, taken = Environment(device="cuda"), set()
    for run in runs:
        if new := {*run.measurements, *run.monitors} - taken:
            taken |= new
            run = replace(run, steps=STEPS, curve_points=1, rows=300)
            teacher = fit_teacher(teacher_of(run), where) if teacher_of(run) else None
            result = execute(run, teacher, where)
            assert result.record.status != "failed" and "cuda" not in devices_in(result)
    assert len(taken) > 10


@on_a_gpu
def test_the_gradient_monitor_reads_an_lstm():
    model = fit_network("lstm", "cuda", steps=2, monitors=("gradients",))
    assert model.curve[-1]["train_gradient_ratio"] > 0


def test_an_lstm_runs_outside_cudas_autocast(monkeypatch):
    monkeypatch.setattr(nn.LSTM, "forward", lambda *_: torch.is_autocast_enabled("cuda"))
    torch.set_autocast_enabled("cuda", True)
    try:
        assert Lstm(2, 2)(X) is False
    finally:
        torch.set_autocast_enabled("cuda", False)


@on_a_gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_fit_leaves_the_gpus_generator_alone(device):
    torch.cuda.manual_seed(123)
    before = torch.cuda.get_rng_state()
    fit(X, "vae", steps=2, device=device, progress=False)
    assert torch.equal(torch.cuda.get_rng_state(), before)


@on_a_gpu
def test_a_seed_fixes_an_audit_that_samples_on_the_gpu():
    first, second = (audit(Laplace(X.cuda(), 1.0), seed=3) for _ in range(2))
    assert first.information == second.information


@on_a_gpu
def test_fit_encoder_takes_any_encoder_and_a_teacher_on_the_host():
    class Encoder(nn.Linear):
        def forward(self, x):
            return Normal(super().forward(x), 1.0).mean  # Its checks read values on the host.

    rows, encoder = Teacher.fit(X, TeacherSpec(4, dimensions=4))(X), Encoder(12, 8)
    expected = fit_encoder(encoder, X, rows, Witness(rows.mean(0), 8), STEPS)
    found = fit_encoder(encoder.cuda(), X.cuda(), rows, Witness(rows.mean(0), 8), STEPS)
    assert found.margin == pytest.approx(expected.margin, rel=0.25)


@on_a_gpu
@pytest.mark.parametrize("kind", audits(X, X[:, :8]))
def test_every_kind_of_audit_agrees_with_the_processor(kind):
    # A general family is sampled on its own device, so its estimate needs rows to be steady.
    count = 3200 if kind == "laplace" else len(X)
    rows = torch.randn(count, 12, generator=torch.Generator().manual_seed(0))
    expected, found = (audit(**audits(x, x[:, :8])[kind]) for x in (rows, rows.cuda()))
    assert found.verdict == expected.verdict
    assert found.information == pytest.approx(expected.information, rel=0.1, abs=0.01)


POSTERIORS = {
    "gaussian": lambda mu: Normal(mu, 0.5),
    "categorical": lambda mu: torch.distributions.OneHotCategorical(logits=3 * mu),
    "bernoulli": lambda mu: torch.distributions.Bernoulli(logits=3 * mu),
    "laplace": lambda mu: Laplace(mu, 0.5),
    "full": lambda mu: MultivariateNormal(mu, torch.eye(4, device=mu.device)),
}


@on_a_gpu
@pytest.mark.parametrize("family", POSTERIORS)
@pytest.mark.parametrize("options", [{"target": 1.0}, {"target": 20.0}, {"per_dimension": 0.1}])
def test_the_information_guard_and_the_monitor(family, options):
    guard, monitor = InformationGuard(**options), Monitor()
    prior = Laplace(torch.zeros(4).cuda(), 1.0) if family == "laplace" else None
    for mu in torch.randn(CALLS, 32, 4, generator=torch.Generator().manual_seed(0)).cuda():
        guard(mu.requires_grad_().square().mean(), POSTERIORS[family](mu), prior=prior).backward()
        monitor.update(POSTERIORS[family](mu), prior=prior)
    assert float(guard.information) == pytest.approx(monitor.compute()["information"], rel=0.5)
    assert devices_in(guard.cpu()) == {"cpu"}


@on_a_gpu
@pytest.mark.parametrize("by_labels", [False, True])
def test_the_guard(by_labels):
    x, z = X.cuda(), X.cuda()[:, :8].requires_grad_()
    view = x[:, :3].argmax(1) if by_labels else x
    guard = Guard.fit(labels=view, latent_dim=8) if by_labels else Guard.fit(x, 8)
    for _ in range(CALLS):
        guard(z, view).backward()
    assert z.grad.any() and devices_in(guard.cpu()) == {"cpu"}
