"""The guard inside a training loop."""

import math
from contextlib import nullcontext

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.testing import assert_close

from rst_nb.errors import BadInput
from rst_nb.guard import Guard
from rst_nb.views import from_labels

IMAGES = torch.tensor(load_digits().data / 16, dtype=torch.float32)
ROWS = from_labels(torch.arange(64) % 4).float()


@pytest.fixture
def guard():
    return Guard.fit(IMAGES, latent_dim=8)


def test_gradient_is_the_weighted_force():
    guard, z = Guard(ROWS, 5), torch.randn(64, 5, requires_grad=True)
    guard.log_weight.fill_(math.log(3))
    guard(z, ROWS).backward()
    assert_close(z.grad, -3 * guard.witness.force(ROWS, z.detach()) / 64)


def test_state_dict_resumes_with_the_same_teacher_and_weight(guard):
    z = torch.randn(32, 8)
    for _ in range(5):
        guard(z, IMAGES[:32])
    resumed = Guard.fit(IMAGES[:500], latent_dim=8, seed=1)
    resumed.load_state_dict(guard.state_dict())
    assert resumed.weight > 1
    assert_close(resumed(z, IMAGES[:32]), guard(z, IMAGES[:32]))


def test_eval_mode_changes_nothing(guard):
    before = {name: value.clone() for name, value in guard.state_dict().items()}
    guard.eval()(torch.randn(32, 8), IMAGES[:32])
    assert_close(dict(guard.state_dict()), before, rtol=0, atol=0)


def test_autocast_and_a_cast_to_16_bits_leave_the_term_alone(guard):
    z = torch.randn(32, 2, 2, 2).bfloat16()
    expected = guard.eval()(z.float(), IMAGES[:32])
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(guard(z, IMAGES[:32]), expected)
    assert_close(guard.bfloat16()(z, IMAGES[:32]), expected)


def test_weight_stays_finite_out_of_reach_and_through_nan():
    guard = Guard(ROWS, 3)
    for _ in range(1000):
        guard(torch.zeros(64, 3), ROWS)
    guard(torch.full((64, 3), math.nan), ROWS)
    assert guard.weight == pytest.approx(1e8, rel=1e-3)
    assert guard.margin == pytest.approx(0, abs=1e-6)


def test_rows_are_never_read_on_the_host_and_state_changes_in_place():
    # A tensor on the meta device has no values, so any read of one raises.
    guard = Guard(ROWS, 3).to("meta")
    state = guard.log_weight, guard.margin
    z = torch.zeros(64, 3, device="meta", requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:  # The meta device has no autocast to switch off.
        patch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
        guard(z, ROWS.to("meta")).backward()
    assert z.grad.shape == z.shape
    assert guard.log_weight is state[0] and guard.margin is state[1]


def test_own_teacher_stays_frozen():
    teacher = nn.Sequential(nn.Dropout(), nn.Linear(64, 4), nn.Softmax(1))
    nn.init.normal_(teacher[1].weight, generator=torch.Generator().manual_seed(0))
    guard = Guard.fit(IMAGES, latent_dim=3, target=0.1, teacher=teacher).train()
    guard(torch.randn(32, 3, requires_grad=True), IMAGES[:32]).backward()
    assert not teacher.training and teacher[1].weight.grad is None


@pytest.mark.parametrize("target", [0, -1, math.nan, math.log(4)])
def test_impossible_targets_are_refused(target):
    with pytest.raises(BadInput, match="target"):
        Guard(ROWS, 3, target)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_agrees_with_cpu(guard):
    z = torch.randn(32, 8)
    expected = guard.eval()(z, IMAGES[:32])
    assert_close(guard.cuda()(z.cuda(), IMAGES[:32].cuda()).cpu(), expected, atol=1e-3, rtol=0)
