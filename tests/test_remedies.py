"""Each remedy's defining property, on a VAE that collapses without one."""

import math

import pytest
import torch
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from rst_nb.training import Callback
from rst_nb.training.core import Settings, Step
from rst_nb.training.data import load_data
from rst_nb.training.evaluation import encode
from rst_nb.training.methods.remedies import squared_mmd
from rst_nb.training.trainer import build, fixed_batch, prefit, train

DATA = load_data("synthetic_risk", rows=1000)
BASE = Settings(model="mlp", latent_dim=4, kl_weight=10, steps=300, batch_size=64, curve_points=1)


def new(method, **options):
    return build(BASE.changed(method=method, views=(), **options), DATA, None)


def trained(method, **options):
    return train(*new(method, **options)).curve[-1]


def first_step(model, splits):
    return Step(model, splits["train"], fixed_batch(model, splits["train"], 64))


def test_the_plain_model_collapses():
    assert trained("vae")["test_information"] < 0.05


def test_lagging_steps_the_encoder_more_until_the_information_stops_rising():
    class Counts(Callback, list):
        every = 1

        def after_step(self, loop):
            network, state = loop.module.network, loop.optimiser.state
            halves = network.encoder_parameters(), network.decoder_parameters()
            self.append([{int(state[p]["step"]) for p in half} for half in halves])

    model, splits = new("lagging", steps=12, period=2)
    train(model, splits, [counts := Counts()])
    assert [decoder for _, decoder in counts] == [{n} for n in range(1, 13)]
    taken = torch.tensor([0] + [encoder.pop() for encoder, _ in counts]).diff().tolist()
    aggressive = [count for count in taken if count > 1]
    assert set(aggressive) <= {30, 45, 60, 75, 90, 99} and len(aggressive) in (4, 6, 8, 10)
    assert taken == aggressive + [1] * (12 - len(aggressive))


def test_pretraining_keeps_an_autoencoders_encoder_and_none_of_its_decoder():
    model, splits = new("pretraining")
    prefit(model, splits["train"])
    after = encode(model, splits["train"])
    assert after.kl > 10 and after.reconstruction > 0.99 * DATA.train["inputs"].var(0).sum()
    step = first_step(model, splits)
    q = Normal(step.posterior.mean, (step.posterior.log_variance / 2).exp())
    by_hand = kl_divergence(q, Normal(0, 1)).clamp(min=4).sum(1).mean()
    method = BASE.changed(method="pretraining", floor=4).method
    assert_close(method.kl_term(step), 10 * by_hand)


@pytest.mark.parametrize("target", [1, 3])
def test_control_vae_holds_the_kl_at_its_target(target):
    found = trained("control_vae", target=target, integral_gain=0.003, steps=600)
    assert found["train_kl"] == pytest.approx(target, rel=0.25)


def test_control_vaes_weight_by_hand():
    model, splits = new("control_vae", target=0)
    step, method = first_step(model, splits), model.settings.method
    kl = step.kl_by_dimension.sum().item()
    for calls in (1, 2):
        weight = 0.01 / (1 + math.exp(-kl)) + 0.001 * calls * kl
        assert method.kl_term(step).item() == pytest.approx(weight * 10 * kl, rel=1e-4)


def test_a_delta_vae_pays_its_floor_and_under_a_large_kl_weight_no_more():
    found = trained("delta_vae", floor=0.5)
    assert 4 * 0.5 <= found["test_kl"] + 1e-4 < 2.1


def test_info_vae_holds_information_with_an_aggregate_posterior_near_the_prior():
    def discrepancy(mmd_weight):
        train(*(built := new("info_vae", alpha=1, mmd_weight=mmd_weight)))
        encoded = encode(built[0], built[1]["train"])
        assert encoded.kl > 5
        return (encoded.z.var(0).log().abs().mean(), squared_mmd(encoded.z))

    assert all(a < b / 3 for a, b in zip(discrepancy(100), discrepancy(1), strict=True))


@pytest.mark.parametrize("method", ["vae_free_bits", "bn_vae"])
def test_a_floor_keeps_each_dimensions_kl(method):
    model, splits = new(method, floor=0.5)
    train(model, splits)
    assert encode(model, splits["train"]).posterior.kl().mean(0).min() > 0.35


def test_pooled_free_bits_floor_the_sum_and_not_each_dimension():
    step = first_step(*new("vae"))
    step.kl_by_dimension = torch.tensor([1.5, 0.25, 0.25, 0.0])
    for pooled, floor, counted in [(False, 0.4, 2.7), (True, 0.4, 2.0), (True, 0.6, 2.4)]:
        method = BASE.changed(method="vae_free_bits", floor=floor, pooled=pooled).method
        assert float(method.kl_term(step)) == pytest.approx(10 * counted)


@pytest.mark.parametrize(("method", "halfway"), [("lagging", 0.55), ("bn_vae", 0.5)])
def test_a_ramp_warms_up_the_kl_weight(method, halfway):
    step = first_step(*new("vae"))
    step.kl_by_dimension = torch.ones(1)
    for ramp, progress, share in [(0.5, 0.25, halfway), (0.5, 0.75, 1), (0, 0, 1)]:
        step.batch.progress.fill_(progress)
        term = BASE.changed(method=method, ramp=ramp).method.kl_term(step)
        assert float(term) == pytest.approx(10 * share)
