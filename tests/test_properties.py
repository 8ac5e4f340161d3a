"""The theory over K, dimension and gain."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import rel_entr
from torch.testing import assert_close

from rst_nb.certificate import certify, information
from rst_nb.paper.theory_checks import example_teacher
from rst_nb.path import alpha_star, code_cost, path_margin
from rst_nb.views import degrade, merge
from rst_nb.witness import Witness

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@st.composite
def cases(draw):
    """A teacher, a witness for it, and a random code."""
    components, spare = draw(st.integers(2, 60)), draw(st.integers(0, 5))
    gain, seed = draw(st.floats(0.1, 20)), draw(st.integers(0, 10_000))
    teacher = example_teacher(37, components, seed)
    witness = Witness(teacher.mean(0), components - 1 + spare, gain)
    code = torch.randn(37, witness.latent_dim, generator=torch.Generator().manual_seed(seed))
    return teacher, witness, code.double() / gain


def loss(teacher, witness, code):
    return float(rel_entr(teacher.numpy(), witness.log_prob(code).exp().numpy()).sum(1).mean())


@seeded
@given(cases())
def test_the_analytic_code_inverts_the_witness_at_the_stated_cost(case):
    teacher, witness, code = case
    analytic = witness.analytic_code(teacher)
    code[:, : witness.rank] = 0
    assert_close(witness.log_prob(analytic + code).exp(), teacher)
    assert_close(float(analytic.square().sum(1).mean() / 2), code_cost(teacher, witness.gain))


@seeded
@given(cases())
def test_the_margin_is_scipys(case):
    teacher, witness, code = case
    expected = loss(teacher, witness, 0 * code) - loss(teacher, witness, code)
    assert_close(certify(teacher, witness.log_prob(code)).margin, expected)


@seeded
@given(cases())
def test_autograd_finds_the_force_of_proposition_1(case):
    teacher, witness, code = case
    for at, given_code in ((0 * code, None), (code.clone(), code)):
        (teacher * witness.log_prob(at.requires_grad_())).sum().backward()
        assert_close(witness.force(teacher, given_code), at.grad)


@seeded
@given(cases(), st.floats(0.01, 0.99))
def test_alpha_star_earns_its_margin_within_the_convex_bound(case, share):
    teacher, witness, _ = case
    scale, baseline = alpha_star(teacher, share, relative=True), information(teacher)
    code = scale * witness.analytic_code(teacher)
    assert scale <= share
    assert_close(
        [baseline - loss(teacher, witness, code), path_margin(teacher, scale)],
        [share * baseline] * 2,
    )


@seeded
@given(cases())
def test_the_halved_bound_of_appendix_k(case):
    teacher, witness, step = case
    constant = witness.gain**2 * (witness.rank + 1) / (4 * witness.rank)
    bound = constant * step[:, : witness.rank].square().sum(1).mean()
    assert loss(teacher, witness, witness.analytic_code(teacher) + step) <= bound


@seeded
@given(cases(), st.floats(0.05, 0.95))
def test_merging_and_degrading_lose_information(case, share):
    teacher, components = case[0], case[0].shape[1]
    halves = [range(components // 2), range(components // 2, components)]
    assert information(merge(teacher, halves)) <= information(teacher) + 1e-12
    assert information(degrade(teacher, teacher.mean(0), share)) < (1 - share) * information(
        teacher
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@seeded
@given(cases(), st.sampled_from([0, 1e-9, 1e-7, 1e-5, 1e-3, 1, 100]))
def test_a_constant_code_is_never_certified(dtype, case, size):
    teacher, witness, code = case
    teacher, code = teacher.to(dtype), (size * code[0]).to(dtype).repeat(len(code), 1)
    log_prob = Witness(teacher.mean(0), witness.latent_dim, witness.gain).log_prob(code)
    assert not certify(teacher, log_prob).certified
    assert not certify(teacher, log_prob.to(dtype)).certified
