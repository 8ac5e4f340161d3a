"""Posterior families, and the estimators that read them."""

import math
from dataclasses import dataclass

import pytest
import torch
from scipy import stats
from torch import Generator, Tensor
from torch import distributions as D
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from rst_nb.errors import BadInput
from rst_nb.information import pairwise as pairwise_module
from rst_nb.information.density import density_terms, gaussian_information
from rst_nb.information.latent import as_latent, join_latents
from rst_nb.information.pairwise import by_dimension, midpoint, pairwise
from rst_nb.information.posterior import Categorical, Gaussian, Posterior


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def estimate(q, **options):
    return float(density_terms(q, Generator().manual_seed(1), **options).terms.mean())


def linear(rows, width, nats):
    noise = math.exp(-2 * nats / width)
    mean = torch.randn(rows, width) * math.sqrt(1 - noise)
    return Gaussian(mean, torch.full_like(mean, math.log(noise)))


def tanh_normal(loc):
    return D.TransformedDistribution(D.Normal(30 + loc, 0.1), D.TanhTransform())


def mixture(loc):
    parts = D.Normal(torch.stack([loc, loc + 0.5], -1), 0.1)
    return D.MixtureSameFamily(D.Categorical(torch.ones(*loc.shape, 2)), parts)


def flow(loc):
    maps = [D.AffineTransform(loc, 0.1), D.SoftplusTransform(), D.AffineTransform(0.0, 2.0)]
    return D.TransformedDistribution(D.Normal(0 * loc, 1.0), maps)


FAMILIES = {
    "laplace": lambda loc: D.Independent(D.Laplace(loc, 0.1), 1),
    "von_mises": lambda loc: D.VonMises(loc / 2, 200.0),
    "uniform": lambda loc: D.Uniform(loc - 0.5, loc + 0.5),
    "full_covariance": lambda loc: D.MultivariateNormal(loc, 0.01 * (torch.eye(3) + 0.5)),
    "relaxed": lambda loc: D.RelaxedOneHotCategorical(torch.tensor(0.05), logits=20 * loc),
    "dirichlet": lambda loc: D.Dirichlet(1 + 200 * loc.softmax(1).clamp(min=0.01) ** 2),
    "poisson": lambda loc: D.Poisson(torch.where(loc > 0, 80.0, 5.0)),
    "tanh": tanh_normal,
    "mixture": mixture,
    "flow": flow,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_any_distribution_tells_four_distant_sources_apart(family):
    sources = torch.tensor([[2.0, -2, -2], [-2, 2, -2], [-2, -2, 2], [2, 2, 2]]).repeat(60, 1)
    halves = [as_latent(FAMILIES[family](half)) for half in sources.chunk(2)]
    q, before = join_latents(halves).filled(), torch.get_rng_state()
    assert pairwise(q, generator=Generator()).lower.mean() == pytest.approx(math.log(4), abs=0.1)
    assert pairwise(q[::4], generator=Generator()).lower.abs().max() < 1e-3
    assert by_dimension(q, Generator()).min() > 0.5
    assert torch.equal(before, torch.get_rng_state())


def test_densities_agree_with_the_pairwise_estimate_on_a_simplex_and_decline_counts():
    logits = 3 * torch.randn(600, 3)
    relaxed = D.RelaxedOneHotCategorical(torch.tensor(0.05), logits=logits)
    for q in (as_latent(d).posterior for d in (relaxed, D.Dirichlet(2 * (logits / 3).exp()))):
        expected = float(midpoint(pairwise(q).lower, 600).mean())
        assert estimate(q, quick=True) == pytest.approx(expected, abs=0.25)
    assert density_terms(as_latent(D.Poisson(logits.exp())).posterior, Generator()) is None


def test_a_kl_with_no_formula_is_sampled():
    loc = torch.randn(2000, 3)
    shifted = D.TransformedDistribution(D.Normal(0 * loc, 1.0), D.AffineTransform(loc, 0.5))
    exact = D.kl_divergence(D.Normal(loc, 0.5), D.Normal(0.0, 1.0)).mean(0)
    for prior in (D.Normal(0 * loc, 1.0), D.MultivariateNormal(torch.zeros(3), torch.eye(3))):
        assert_close(as_latent(shifted, prior=prior).kl().mean(0), exact, atol=0.04, rtol=0)
    full = D.MultivariateNormal(loc, torch.eye(3) / 4)
    assert_close(as_latent(full).kl().mean(), exact.sum())
    with pytest.raises(BadInput, match="mask"):
        as_latent(full, mask=torch.ones(2000))


@dataclass(frozen=True)
class Laplace(Posterior):
    """A whole new family. Its two fields could be mistaken for a mean and a log-variance."""

    loc: Tensor
    scale: Tensor

    def sample(self, noise):
        return D.Laplace(self.loc, self.scale).icdf(torch.special.ndtr(noise.clamp(-5, 5)))

    def log_probs(self, z):
        return D.Laplace(self.loc, self.scale).log_prob(z[:, None]).sum(2)

    def own_log_probs(self, z):
        return D.Laplace(self.loc, self.scale).log_prob(z).sum(1)

    def kl(self, prior=None):
        return D.kl_divergence(D.Laplace(self.loc, self.scale), D.Laplace(0.0, 1.0))

    def expectation(self):
        return self.loc


def test_a_new_family_is_one_class():
    q = as_latent(Laplace(torch.randn(2000, 6), torch.full((2000, 6), 0.02))).filled()
    each = stats.norm().entropy() - stats.laplace(scale=0.02).entropy()
    assert estimate(q, quick=True) == pytest.approx(6 * each, rel=0.03)
    assert_close(by_dimension(q, Generator()), torch.full((6,), each), atol=0.2, rtol=0)


class TF32(TorchFunctionMode):
    """Matrix products that keep ten bits of their float32 factors."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("addmm", "matmul") and args[-1].dtype == torch.float32:
            bits = (factor.contiguous().view(torch.int32) + 0x1000 for factor in args[-2:])
            args = (*args[:-2], *((each & ~0x1FFF).view(torch.float32) for each in bits))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("without_float64", [set(), {"cpu"}])
@pytest.mark.parametrize("log_variance", [-5.0, -8.0, -18.0])
def test_sharp_clusters_read_right_under_tf32(log_variance, without_float64, monkeypatch):
    monkeypatch.setattr(pairwise_module, "WITHOUT_FLOAT64", without_float64)
    mean = torch.randn(10, 16).repeat(20, 1) + torch.randn(200, 16) * math.exp(log_variance)
    with TF32():
        lower = pairwise(Gaussian(mean, torch.full_like(mean, log_variance))).lower
    assert lower.mean() == pytest.approx(math.log(10), abs=0.1)


def test_the_estimators_for_a_training_loop_read_no_value():
    q = linear(64, 8, 3).map(lambda tensor: tensor.to("meta"))
    assert by_dimension(q, Generator()).shape == (8,) and gaussian_information(q).is_meta


def test_unused_dimensions_and_an_offset_add_nothing():
    live = linear(2000, 8, 20)
    q = Gaussian(*(torch.cat([t, torch.zeros(2000, 2000)], 1) for t in live.tensors.values()))
    shifted = Gaussian(q.mean.double() + 1e4, q.log_variance)
    assert estimate(shifted, quick=True) == pytest.approx(20, rel=0.02)


def test_patches_follow_the_latents_shape():
    """Each position repeats one value in all four channels, which lie far apart when flattened."""
    mean = torch.randn(800, 1, 18, 18).expand(-1, 4, -1, -1).flatten(1)
    q, truth = Gaussian(mean, torch.full_like(mean, -2.0)), 162 * math.log1p(4 * math.exp(2))
    assert estimate(q, shape=(4, 18, 18), quick=True) == pytest.approx(truth, rel=0.03)


def test_copies_of_a_row_stay_on_one_side_of_the_split():
    groups = torch.arange(200).repeat(5)
    rows = density_terms(linear(200, 8, 20)[groups], Generator(), groups=groups, quick=True).rows
    assert set(groups[rows].bincount().tolist()) == {0, 5}
    assert density_terms(linear(1000, 8, 20), Generator(), groups=groups % 10) is None


def test_indices_have_their_entropy_and_none_given_their_class():
    indices = torch.randint(8, (2000, 6))
    q = Categorical(torch.eye(8)[indices].log())
    assert estimate(q, quick=True) == pytest.approx(6 * math.log(8), abs=0.1)
    assert estimate(q, classes=indices[:, 0], quick=True) == pytest.approx(5 * math.log(8), abs=0.2)


def test_a_density_is_fitted_in_any_mode_and_leaves_the_random_state_alone():
    q, before = linear(400, 4, 12), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        inside = density_terms(q.map(torch.clone), Generator().manual_seed(1)).terms
    assert float(inside.mean()) == estimate(q) == pytest.approx(12, abs=0.5)
    assert torch.equal(before, torch.get_rng_state())


def test_codes_that_copy_each_other_count_once():
    indices = torch.randint(8, (2000, 5)).repeat(1, 3)
    assert estimate(Categorical(torch.eye(8)[indices].log())) == pytest.approx(10.4, abs=0.2)


def test_skewed_coordinates_need_no_network():
    mean = torch.randn(2000, 6).exp()
    truth = 6 * (stats.lognorm(1).entropy() - stats.norm(scale=0.01).entropy())
    q = Gaussian(mean, torch.full_like(mean, 2 * math.log(0.01)))
    assert gaussian_information(q) > 1.1 * truth
    assert estimate(q, quick=True) == pytest.approx(truth, rel=0.02)


def test_only_the_clumps_that_no_fitted_row_is_in_cost_a_broad_density():
    clumps, rows, deviation = 512, 1000, 0.01
    mean = torch.randn(clumps, 8)[torch.randint(clumps, (rows,))]
    q = Gaussian(mean, torch.full_like(mean, 2 * math.log(deviation)))
    truth, broad, unseen = (
        math.log(clumps),
        -8 * math.log(deviation),
        math.exp(-0.65 * rows / clumps),
    )
    expected = (1 - unseen) * truth + unseen * broad + math.log(2)
    assert estimate(q) == pytest.approx(expected, abs=3)
