from dataclasses import dataclass, replace

import pytest
import torch
from conftest import QUICK
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from rst_nb.errors import BadInput
from rst_nb.information.latent import Latent
from rst_nb.information.posterior import Categorical, Gaussian
from rst_nb.paper.sections.block_toy import VIEWS
from rst_nb.training import Callback, Curve, Method
from rst_nb.training.core import Settings, Split, Step
from rst_nb.training.data import load_data
from rst_nb.training.devices import mixed_precision
from rst_nb.training.evaluation import Evaluation, encode
from rst_nb.training.loop import Batch, Checkpoint, descend
from rst_nb.training.methods import METHODS
from rst_nb.training.models.base import Inference
from rst_nb.training.models.vectors import VectorVAE
from rst_nb.training.trainer import build, fixed_batch, prefit, train

TRAINABLE = [name for name in METHODS if name != "rst_uniform"]


def first_step(model, splits, count=None):
    return Step(model, splits["train"], fixed_batch(model, splits["train"], count))


@pytest.mark.parametrize("method", ["rst_prefit", "rst_alpha_prefit", "rst_alpha_logit_prefit"])
def test_each_prefit_moves_the_code_toward_its_own_target(model_for, method):
    model, splits = model_for(method, batch_size=16)
    witness, split = model.views[0].witness, splits["train"]
    full = witness.analytic_code(split.targets[0])
    own, other = (full, model.alpha_star * full)[:: 1 if method == "rst_prefit" else -1]
    seen = witness.logits if "logit" in method else torch.clone

    def distance(target):
        return seen(encode(model, split).mean - target).square().sum(1).mean()

    before, decoder = distance(own), model.network.paint.weight.clone()
    prefit(model, split)
    assert distance(own) < before / 3 and distance(own) < distance(other)
    assert torch.equal(model.network.paint.weight, decoder)


def test_the_rst_objective_is_section_6_2_by_hand(model_for):
    model, splits = model_for("rst", kl_weight=4)
    step, split = first_step(model, splits, 32), splits["train"]
    x, rows = split.inputs[step.batch.rows], split.targets[0][step.batch.rows]
    mean, log_variance = vars(model.network.encode(x)).values()
    posterior = Normal(mean, (log_variance / 2).exp())
    kl = kl_divergence(posterior, Normal(0, 1)).sum(1).mean()
    reconstruction = model.network.reconstruction(mean + posterior.scale * step.batch.noise, x)
    cross_entropy = nn.functional.cross_entropy(model.views[0].witness.log_prob(mean), rows.float())
    assert_close(METHODS["rst"].loss(step), reconstruction.mean() + 4 * kl + 5 * cross_entropy)


@pytest.mark.parametrize("active", [0, 1])
def test_a_blocks_witness_sends_no_gradient_to_another_block(active):
    views = tuple(replace(view, weight=float(i == active)) for i, view in enumerate(VIEWS))
    settings = Settings(latent_dim=16, views=views)
    step = first_step(*build(settings, load_data("moving_shapes", rows=64), None))
    (gradient,) = torch.autograd.grad(settings.method.alignment_term(step), step.posterior.mean)
    assert gradient.abs().sum(0).nonzero().flatten().tolist() == [4 * active, 4 * active + 1]


class Layered(VectorVAE):
    """Two categoricals of two classes on top, and a Gaussian below with a prior from them."""

    def __init__(self):
        super().__init__((16,), 8)
        self.top, self.prior = nn.Linear(16, 4), nn.Linear(4, 8)
        self.head = nn.Linear(16, 8)

    def encode(self, x):
        return Categorical(self.top(x).float().view(-1, 2, 2).log_softmax(2))

    def infer(self, x, posterior, noise):
        top = posterior.sample(noise[:, :4])
        low, prior = (Gaussian(*v.float().chunk(2, 1)) for v in (self.head(x), self.prior(top)))
        latents = {"top": Latent(posterior), "low": Latent(low, prior)}
        return Inference(latents, torch.cat([top, low.sample(noise[:, 4:])], 1))


def test_a_network_with_layers_a_categorical_and_a_learned_prior_trains():
    torch.manual_seed(0)
    settings = Settings(method=Method(), views=(), latent_dim=8, steps=100, curve_points=1)
    model, splits = build(settings, data := load_data("synthetic_risk"), None, network=Layered())
    first, last = (
        row["test_reconstruction"] + row["test_kl"] for row in train(model, splits).curve
    )
    step = first_step(model, splits)
    top, low = step.inference.latents.values()
    q, p = (Normal(g.mean, (g.log_variance / 2).exp()) for g in (low.posterior, low.prior))
    entropy = torch.distributions.Categorical(logits=top.posterior.log_prob).entropy()
    by_hand = kl_divergence(q, p).sum(1) + (torch.tensor(2.0).log() - entropy).sum(1)
    assert_close(step.kl_by_dimension.sum(), by_hand.mean())
    assert last < first - 0.5 and Evaluation(model, data).metrics()[1]["kl"] > 0.5


def test_a_method_can_own_its_update(digits):
    @dataclass(frozen=True, kw_only=True)
    class Twice(Method):
        name: str = "twice"
        capturable = False

        def update(self, step, optimiser):
            descend(lambda: self.loss(step), optimiser)
            return super().update(Step(step.model, step.split, step.batch), optimiser)

    class Count(Callback):
        def after_step(self, loop):
            self.updates = {int(state["step"]) for state in loop.optimiser.state.values()}

    train(*build(QUICK.base.changed(method=Twice(), steps=3), *digits), [count := Count()])
    assert count.updates == {6}


def test_a_callers_curve_is_kept_beside_the_models_own(model_for):
    own = Curve(lambda model: {"norm": model.network.paint.weight.norm().item()}, every=2)
    curve = train(*model_for("rst", steps=4, curve_points=1), [own]).curve
    assert [(row["step"], "norm" in row, "test_kl" in row) for row in curve] == [
        (0, True, True),
        (2, True, False),
        (4, True, True),
    ]


@pytest.mark.parametrize(
    "method",
    [
        "rst_prefit",
        "rst_lagrange",
        "guard",
        "information_guard",
        "bn_vae",
        "control_vae",
        "pretraining",
    ],
)
def test_a_resumed_run_ends_on_the_same_bits(model_for, method, tmp_path):
    whole, stopped, resumed = (model_for(method, steps=30) for _ in range(3))
    expected, steps = train(*whole), []

    class Interrupt(Callback):
        every = 1

        def after_step(self, loop):
            steps.append(loop.history.step)
            if len(steps) == 17:
                raise KeyboardInterrupt

    callbacks = [Checkpoint(tmp_path / "checkpoint", seconds=0, every=5), Interrupt()]
    with pytest.raises(KeyboardInterrupt):
        train(*stopped, callbacks)
    assert train(*resumed, callbacks).curve == expected.curve
    assert steps[17:] == list(range(16, 31))
    assert_close(resumed[0].state_dict(), whole[0].state_dict(), rtol=0, atol=0)


def test_a_cut_off_checkpoint_is_named_and_the_run_starts_again(model_for, tmp_path, caplog):
    checkpoint = Checkpoint(path := tmp_path / "checkpoint", seconds=0)
    expected = train(*model_for("rst", steps=5), [checkpoint])
    path.write_bytes(path.read_bytes()[:5000])
    assert train(*model_for("rst", steps=5), [checkpoint]).curve == expected.curve
    assert str(path) in caplog.text


@pytest.mark.parametrize("name", [name for name in TRAINABLE if METHODS[name].capturable])
def test_a_loss_stays_on_its_device_and_never_waits_for_it(model_for, name):
    """Fake tensors refuse to mix devices, and have no values for the host to read."""
    real, method = first_step(*model_for(name), 8), METHODS[name]
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():

        def move(tensor):
            return torch.empty_like(tensor, device="cuda")

        for module in real.model.modules():
            for tensors in (module._parameters, module._buffers):
                tensors |= {name: move(t) for name, t in tensors.items() if t is not None}
        targets = list(map(move, real.split.targets))
        split = Split(move(real.split.inputs), targets, move(real.split.anchors), 0)
        step = Step(real.model, split, Batch(*map(move, vars(real.batch).values())))
        with mixed_precision(torch.device("cuda")):
            values = [loss(step) for loss in (method.loss, method.prefit()) if loss]
        assert all(value.is_cuda and value.shape == () for value in values)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("method", TRAINABLE)
def test_a_replayed_graph_trains_as_the_plain_step_does(digits, method, monkeypatch):
    (settings,) = QUICK.runs(["digits"], [method], 1, steps=40, curve_points=1)
    replayed = train(*build(settings, *digits, "cuda")).curve[-1]
    monkeypatch.setattr("rst_nb.training.loop.Replayed", lambda step, *_: step)
    plain = train(*build(settings, *digits, "cuda")).curve[-1]
    assert replayed == pytest.approx(plain, rel=0.1, abs=0.1)


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf")])
def test_every_number_of_every_method_has_bounds(value):
    numbers = [
        (name, key)
        for name, method in METHODS.items()
        for key, default in method.parameters().items()
        if isinstance(default, float)
    ]
    assert {("rst_degraded", "rho"), ("rst_hinge", "target")} < set(numbers)
    for name, key in numbers:
        with pytest.raises(BadInput, match=f"^{key} must be"):
            Settings().changed(method=name, **{key: value})


def test_every_method_has_a_title_of_its_own_and_a_dial_that_is_an_option():
    assert len({method.title for method in METHODS.values()}) == len(METHODS)
    assert all(each.dial in Settings(method=each).to_options() for each in METHODS.values())
