"""The hierarchical VAE, the world model, and a guard on each latent."""

from itertools import product

import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, Normal, OneHotCategorical, kl_divergence
from torch.testing import assert_close

from rst_nb.errors import BadInput
from rst_nb.training import fit, load
from rst_nb.training.core import Settings, Step, ViewSpec
from rst_nb.training.data import load_data
from rst_nb.training.evaluation import Evaluation
from rst_nb.training.measurements import (
    audit_by_part,
    bounds,
    log_weights,
    prediction,
    rollout_margins,
)
from rst_nb.training.models.base import seeded
from rst_nb.training.models.layered import HierarchicalVAE, WorldModel
from rst_nb.training.trainer import build, fixed_batch, train

CLIPS, DIGITS = load_data("motion_clips", rows=400), load_data("digits")
LAYERS = Settings(model="hierarchical", latent_dim=14, batch_size=64, curve_points=1)
LAYERS = LAYERS.changed(method="vae", views=())
WORLD = LAYERS.changed(model="world", latent_dim=48)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def sharpened(make, factor):
    """An untrained network whose distributions are far from its defaults."""
    with seeded(0):
        network = make().requires_grad_(False)
        for parameter in network.parameters():
            parameter.mul_(factor).add_(torch.randn_like(parameter) * (not parameter.any()))
    return network


def normal(output):
    mean, log_variance = output.chunk(2, 1)
    return Normal(mean, (log_variance / 2).exp())


def test_the_hierarchys_terms_are_those_of_torch_distributions():
    network = sharpened(lambda: HierarchicalVAE((1, 4, 4), 7), 2)
    x, noise = 255 * torch.randint(2, (9, 1, 4, 4)), torch.randn(9, 7)
    encoded = network.encode(x)
    q = Normal(encoded.mean, (encoded.log_variance / 2).exp())
    z = q.loc + q.scale * noise
    middle, bottom = normal(network.down[0](z[:, :1])), normal(network.down[1](z[:, 1:3]))
    loc = torch.cat([torch.zeros(9, 1), middle.loc, bottom.loc], 1)
    p = Normal(loc, torch.cat([torch.ones(9, 1), middle.scale, bottom.scale], 1))
    latents = network.infer(x, encoded, noise).latents
    assert_close(torch.cat([each.kl() for each in latents.values()], 1), kl_divergence(q, p))
    pixels = Bernoulli(logits=network.decoder(z[:, 3:])).log_prob(x.flatten(1) / 255)
    by_hand = pixels.sum(1) + (p.log_prob(z) - q.log_prob(z)).sum(1)
    assert_close(log_weights(network, x, encoded, noise), by_hand)
    drawn = network.from_prior(noise)
    middle, bottom = normal(network.down[0](drawn[:, :1])), normal(network.down[1](drawn[:, 1:3]))
    assert_close(drawn[:, 1:3], middle.loc + middle.scale * noise[:, 1:3])
    assert_close(drawn[:, 3:], bottom.loc + bottom.scale * noise[:, 3:])


@pytest.fixture(scope="module")
def tiny():
    """A world model of three frames of two pixels, its 512 paths, and their prior log-mass."""
    network = sharpened(lambda: WorldModel((3, 1, 2), 24, width=4), 2)
    paths = torch.eye(8)[torch.tensor(list(product(range(8), repeat=3)))]
    mass, memory = OneHotCategorical(logits=network.start).log_prob(paths[:, 0]), None
    for step in (1, 2):
        memory = network.cell(paths[:, step - 1], memory)
        mass = mass + OneHotCategorical(logits=network.expect(memory)).log_prob(paths[:, step])
    return network, paths.flatten(1), mass


def test_the_world_models_likelihood_is_the_sum_over_all_paths(tiny):
    network, paths, mass = tiny
    x = 255 * torch.tensor([1, 0, 1, 1, 0, 0]).view(1, 3, 1, 2)
    pixels = Bernoulli(network.render(paths) / 255).log_prob(x / 255).sum((1, 2, 3))
    exact, copies = (mass + pixels).logsumexp(0), x.expand(500, -1, -1, -1)
    elbo, weighted = bounds(network, copies, network.encode(copies), torch.randn(400, 500, 24))
    assert abs(weighted.logsumexp(0) - torch.tensor(500.0).log() - exact) < 0.05
    assert elbo.mean() < exact - 0.5


def test_the_world_model_samples_each_path_as_often_as_its_prior_says(tiny):
    network, _, mass = tiny
    drawn = network.from_prior(torch.randn(100_000, 24)).view(-1, 3, 8).argmax(2)
    shares = (drawn @ torch.tensor([64, 8, 1])).bincount(minlength=512) / len(drawn)
    assert (shares - mass.exp()).abs().sum() < 0.07 < 0.5 < (mass.exp() - 1 / 512).abs().sum()


def test_a_prediction_reads_no_frame_that_it_predicts():
    model, _ = build(WORLD, CLIPS, None)
    run = Evaluation(model, CLIPS)
    x = run.test.split.inputs
    errors = prediction(run)
    moved = (x[:, 3:] != x[:, 2:3]).sum((2, 3)).float().mean(0)
    assert errors["last_frame"] == pytest.approx(moved.tolist())
    # The errors against all-black and all-white frames add up to those against any complementary
    # pair, but only if the prediction stays the same.
    totals, own = [], x[:, 3:].clone()
    for pair in ((own, 255 - own), (0 * own, 0 * own + 255)):
        found = []
        for frames in pair:
            x[:, 3:] = frames
            found.append(torch.tensor(prediction(run)["model"]))
        totals.append(sum(found))
    x[:, 3:] = own
    assert_close(*totals)
    with pytest.raises(BadInput, match="Only the model 'world'"):
        prediction(Evaluation(build(LAYERS, DIGITS, None)[0], DIGITS))


def test_a_guard_on_one_latent_scales_that_latents_kl_alone():
    settings = LAYERS.changed(method="information_guard", latents=("middle",), kl_weight=3)
    model, splits = build(settings, DIGITS, None)
    model.method_state["guard_middle"].controller.level.fill_(torch.tensor(4.0).log())
    step = Step(model.eval(), splits["train"], fixed_batch(model, splits["train"], 64))
    top, middle, bottom = (each.kl().sum(1).mean() for each in step.inference.latents.values())
    assert_close(settings.method.kl_term(step), 3 * (top + middle / 4 + bottom))


def test_by_default_a_dead_layers_guard_leaves_the_other_layers_kl_alone():
    model, splits = build(settings := LAYERS.changed(method="information_guard"), DIGITS, None)
    assert list(model.method_state) == ["guard_top", "guard_middle", "guard_bottom"]
    model.method_state["guard_top"].controller.level.fill_(torch.tensor(4.0).log())
    step = Step(model.eval(), splits["train"], fixed_batch(model, splits["train"], 64))
    top, middle, bottom = (each.kl().sum(1).mean() for each in step.inference.latents.values())
    assert_close(settings.method.kl_term(step), settings.kl_weight * (top / 4 + middle + bottom))


def test_the_audit_finds_the_dead_layer_and_its_guard_revives_it():
    found = []
    for options in ({}, {"method": "information_guard", "latents": ("top",), "target": 1.0}):
        model, splits = build(LAYERS.changed(steps=600, **options), DIGITS, None)
        train(model, splits)
        found.append(audit_by_part(Evaluation(model, DIGITS, splits)))
    plain, guarded = found
    assert (plain["top"]["verdict"], plain["bottom"]["verdict"]) == ("collapsed", "certified")
    assert guarded["top"]["verdict"] == "certified" and guarded["top"]["information"] > 0.7


@pytest.mark.parametrize(
    ("data", "settings", "latent"), [(DIGITS, LAYERS, "top"), (CLIPS, WORLD, "later")]
)
def test_fit_encode_decode_sample_save_and_load(data, settings, latent, tmp_path):
    x, width = data.train["inputs"][:100], settings.latent_dim
    options = {"model": settings.model, "latent_dim": width, "latents": [latent], "steps": 20}
    model = fit(x, "information_guard", channels="first", progress=False, **options)
    z, spread = model.encode(x)
    assert z.shape == spread.shape == (100, width) and model.decode(z).shape == x.shape
    if settings is WORLD:
        states, log_prob = z.view(100, 6, 8), spread.view(100, 6, 8)
        assert_close(states, torch.eye(8)[log_prob.argmax(2)])
        assert_close(log_prob.exp().sum(2), torch.ones(100, 6))
    noise = torch.randn(5, width, generator=torch.Generator().manual_seed(1))
    assert torch.equal(model.sample(5, seed=1), model.decode(model.network.from_prior(noise)))
    assert not torch.equal(model.sample(5, seed=1), model.decode(noise))
    model.save(tmp_path / "model.safetensors")
    again = load(tmp_path / "model.safetensors")
    assert torch.equal(again.encode(x)[1], spread) and again.certify(x) == model.certify(x)
    assert any(".recent." in name for name in again.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "rst"}, "takes no teacher"),
        ({"method": "bn_vae"}, "several latents"),
        ({"method": "info_vae"}, "several latents"),
        ({"method": "vae", "decoder": nn.Linear(32, 256)}, "no module of yours"),
        ({"method": "information_guard", "latents": ("z",)}, "choose from top, middle, bottom"),
    ],
)
def test_what_needs_one_latent_is_refused(options, message):
    with pytest.raises(BadInput, match=message):
        fit(DIGITS.train["inputs"][:100], model="hierarchical", progress=False, **options)


def test_a_witness_on_a_later_state_sees_its_frame_except_in_a_rollout():
    views = tuple(
        ViewSpec(name, name, "logits", start, start + 8)
        for name, start in {"motion_3": 16, "motion_6": 40}.items()
    )
    settings = WORLD.changed(method="rst", views=views, alignment_weight=50, steps=150, monitors=())
    model, splits = build(settings, CLIPS, None)
    train(model, splits)
    run = Evaluation(model, CLIPS, splits)
    assert run.metrics()[0]["margin_motion_6"] > 0
    inputs, before = run.test.split.inputs, rollout_margins(run)
    inputs[:, 3:] = 0
    assert rollout_margins(run) == before
    inputs[:, 2] = 0
    assert rollout_margins(run)["motion_3"] != before["motion_3"]


def test_the_pairs_of_frames_are_those_of_the_published_records():
    assert load_data("moving_shapes").fingerprint == "f1fde888cbf9"


def test_the_clips_are_those_of_the_published_records():
    assert load_data("shape_clips").fingerprint == "8a001edece36"
