"""The monitor against exact values, and inside a training loop."""

import json
import math
import warnings

import pytest
import torch
from matplotlib.figure import Figure
from torch.distributions import Categorical, Normal

from benchmarks.digits_vae import Loop, digits, train
from rst_nb.monitor import CollapseWarning, Monitor


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def warnings_in(loop):
    monitor = Monitor()

    def watch(step, model):
        monitor.update(*model.encoder(digits()[0][torch.randint(1000, (64,))]).chunk(2, 1))
        if step < 30 or step % 70 == 0:
            monitor.compute()
            monitor.reset()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(loop, watch=watch)
    return [warning.category for warning in caught]


def test_a_collapsing_model_warns_once():
    assert warnings_in(Loop(steps=500)) == [CollapseWarning]


@pytest.mark.parametrize("rate", [3e-3, 1e-4])
def test_a_healthy_model_never_warns(rate):
    assert warnings_in(Loop(steps=900, learning_rate=rate, beta=lambda step: 0.1)) == []


def test_a_late_collapse_warns_with_no_call_of_compute():
    monitor = Monitor()
    with pytest.warns(CollapseWarning, match="after 200 updates") as caught:
        for step in range(400):
            monitor.update(torch.randn(16, 4) * (step < 120) + 3, 0.0)
    assert len(caught) == 1 and caught[0].filename == __file__


@pytest.mark.parametrize("batch_size", [1, 5000])
def test_a_linear_gaussian_channel_gives_its_exact_values_as_plain_floats(batch_size):
    monitor, scales = Monitor(), torch.tensor([2.0, 1.0, 0.0, 0.0]).view(2, 2)
    for mu in (scales * torch.randn(1100, 2, 2)).bfloat16().requires_grad_().split(batch_size):
        monitor.update(mu, torch.zeros_like(mu))
    exact = {"information": math.log(5 * 2) / 2, "kl": (4 + 1) / 2}
    exact |= {"live_dimensions": 2, "active_units": 2}
    assert json.loads(json.dumps(monitor.compute())) == pytest.approx(exact, rel=0.1)
    assert {type(value) for value in monitor.compute().values()} == {float}


@pytest.mark.parametrize("nats", [5, 7, 40])
def test_a_reading_is_right_near_and_past_log_n(nats):
    monitor, live = Monitor(), torch.arange(16) < 10
    monitor.update(live * torch.randn(1024, 16) * math.expm1(nats / 5) ** 0.5, 0.0)
    reading = monitor.compute()
    assert reading["information"] == pytest.approx(nats, rel=0.04)
    assert reading["live_dimensions"] == 10


def test_what_the_prior_predicts_and_what_is_padding_do_not_count():
    monitor = Monitor()
    for steps in (3, 5, 4):
        mu, mask = (
            5 * torch.randn(200, steps, 2),
            torch.arange(steps) < torch.randint(1, 4, (200, 1)),
        )
        q = Normal(mu + 9 * ~mask[..., None], 1.0)
        monitor.update(q, prior=Normal(mu, 1.0), mask=mask)
    assert monitor.compute() == pytest.approx(
        {"information": 0, "kl": 0, "live_dimensions": 0, "active_units": 0}, abs=1e-4
    )


def test_a_categorical_variable_is_one_unit():
    monitor, logits = Monitor(), torch.zeros(400, 3, 4)
    logits[:, 0] = 30 * torch.eye(4).repeat(100, 1)
    monitor.update(Categorical(logits=logits))
    midpoint = (math.log(400 / 100) + math.log(399 / 99)) / 2  # With a row's own density, and not.
    exact = {"information": midpoint, "kl": math.log(4), "live_dimensions": 1, "active_units": 1}
    assert monitor.compute() == pytest.approx(exact, abs=1e-3)


def test_an_update_copies_its_batch_and_reads_nothing():
    monitor, mu = Monitor(), torch.randn(256, 2)
    monitor.update(mu, 0.0)
    before = monitor.compute()
    mu.zero_()
    assert monitor.compute() == before
    for _ in range(98):  # A tensor on the meta device has no values, so a read would raise.
        monitor.update(mu.to("meta"), 0.0)
    assert monitor.recent.rows == 1024


def test_the_plot_shows_the_history_or_the_given_readings():
    monitor, readings = Monitor(), []
    for scale in (1, 2, 3):
        monitor.update(scale * torch.randn(128, 2), 0.0)
        readings.append(monitor.compute())
    for given, steps in [(None, [1, 2, 3]), (readings, [0, 1, 2])]:
        figure, axes = monitor.plot(given, ax=Figure().add_subplot())
        assert axes.figure is figure and list(axes.lines[0].get_xdata()) == steps
        assert list(axes.lines[0].get_ydata()) == [reading["information"] for reading in readings]


@pytest.mark.filterwarnings("error::rst_nb.monitor.CollapseWarning")
def test_a_batch_of_one_row_or_a_nan_row_is_no_collapse():
    monitor = Monitor()
    for step in range(300):
        monitor.reset()
        monitor.update(torch.randn(1 if step % 8 == 7 else 32, 8), -4.0)
        monitor.compute()
    monitor.update(torch.full((1, 8), math.nan), -4.0)
    reading = monitor.compute()
    assert reading["information"] > 3 and reading["active_units"] == 8 and reading["kl"] > 10
