"""Both guards inside a training loop."""

import copy
import json
import math
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import QUICK
from safetensors.torch import load, load_file, save
from sklearn.metrics import mutual_info_score
from torch import distributed, nn
from torch.distributions import Laplace, Normal, OneHotCategorical
from torch.profiler import profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from benchmarks.digits_vae import Loop, digits, held_out, on_ranks, train
from benchmarks.guard_study import COLLAPSING, HostReads, run
from rst_nb import training
from rst_nb.certificate import information
from rst_nb.errors import BadInput
from rst_nb.guard import Guard, GuardWarning, InformationGuard, guard_spec
from rst_nb.information.latent import as_latent
from rst_nb.runs.jobs import Environment, execute
from rst_nb.teacher import Teacher
from rst_nb.training.data import load_data
from rst_nb.views import from_labels

pytestmark = pytest.mark.filterwarnings("error::rst_nb.guard.GuardWarning")
IMAGES, FORMAT_1 = digits()[0], Path(__file__).parent / "format_1"
ROWS = from_labels(torch.arange(64) % 4).float()


BUILDERS = {
    "InformationGuard": lambda: InformationGuard(2.0),
    "Guard": lambda: Guard(ROWS, 3),
    "per_dimension": lambda: InformationGuard(per_dimension=2.0, dimensions=2),
}
WITH_ONE_WEIGHT = pytest.mark.parametrize("new", ["InformationGuard", "Guard"], indirect=True)


@pytest.fixture(params=BUILDERS)
def new(request):
    """Builds a guard, for a latent of 3 dimensions."""
    return BUILDERS[request.param]


def means(step):
    generator = torch.Generator().manual_seed(step)
    return (0.3 * torch.randn(64, 3, generator=generator)).requires_grad_()


def term(guard, mu):
    if isinstance(guard, Guard):
        return guard(mu, ROWS.to(mu.device))
    return guard(10 * mu.float().square().sum(1).mean(), mu, 0.0)


def gradients(function, steps=range(20)):
    found = []
    for step in steps:
        function(mu := means(step)).backward()
        found.append(mu.grad)
    return torch.stack(found)


def state(guard):
    return {name: value.clone() for name, value in guard.state_dict().items()}


def assert_same(first, second):
    assert_close(first, second, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Loss × 10,000", "SGD with momentum", "β jumps from 1 to 100"])
def test_information_is_held_in_a_collapsing_model(name):
    found = run(name, "InformationGuard", seed=7)
    assert found["information"] == pytest.approx(2, abs=0.3) and not found["warnings"]
    assert found["kl"] < 1.2 * found["information"]


@pytest.mark.slow
@pytest.mark.parametrize("guarded", [InformationGuard, Guard])
def test_accumulation_does_not_wind_a_guard_up(guarded):
    guard = InformationGuard(2.0) if guarded is InformationGuard else Guard.fit(IMAGES, 8)
    loop = replace(COLLAPSING["16 accumulated batches of 128"], steps=250)
    found = held_out(train(loop, guard, seed=7), guard)
    assert found.get("margin", found["information"]) == pytest.approx(guard.target, rel=0.3)
    assert found["kl"] < 1.4 * found["information"]


@pytest.mark.slow
def test_a_healthy_sequence_model_is_left_alone():
    plain, held, viewed = (
        run("Sequence latent", kind, seed=7)["reconstruction"]
        for kind in ("none", "InformationGuard", "Guard")
    )
    assert held < 1.05 * plain and viewed < 1.1 * plain


@pytest.mark.slow
def test_the_weight_is_back_soon_after_a_warm_up():
    guard, margins = Guard.fit(IMAGES, 8), []
    loop = Loop(steps=1500, beta=lambda step: 0 if step < 1000 else 20)
    train(loop, guard, watch=lambda *_: margins.append(float(guard.margin)))
    assert sum(margin < 0.1 for margin in margins[1000:]) < 200 and margins[-1] > 0.4


def test_a_categorical_posterior_is_held_against_a_learned_prior_under_a_mask():
    """Each row's prior already knows one of its two labels, so only the other one counts."""
    torch.manual_seed(0)
    table, guard = nn.Parameter(0.1 * torch.randn(4, 4)), InformationGuard(0.7)
    optimiser = torch.optim.Adam([table], 0.03)
    for _ in range(1000):
        known, hidden = torch.randint(4, (2, 128))
        copied = 3 * torch.eye(4)[known]
        prior = OneHotCategorical(logits=torch.stack([copied, 0 * copied, 0 * copied], 1))
        q = OneHotCategorical(logits=torch.stack([copied, table[hidden], 9 * copied], 1))
        kl = torch.distributions.kl_divergence(q, prior)[:, 1].mean()
        mask = torch.tensor([1, 1, 0]).expand(128, 3)
        loss = guard(30 * kl, q, prior=prior, mask=mask) - q.probs[range(128), 1, hidden].mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    channel = table.detach().softmax(1)
    exact = (channel * (channel / channel.mean(0)).log()).sum(1).mean()
    assert exact == pytest.approx(0.7, abs=0.15)


def test_a_posterior_with_enough_information_gets_its_term_back_and_no_random_number_is_drawn():
    torch.manual_seed(0)
    guard, batches = InformationGuard(2.0), 3 * torch.randn(60, 128, 4, 2, 2)
    random = torch.get_rng_state()
    for mu in batches:
        kl = mu.square().flatten(1).sum(1) / 2
        assert torch.equal(guard(kl, Normal(mu, 1.0)), kl)
    assert torch.equal(torch.get_rng_state(), random)


def test_rounding_in_the_users_term_is_no_rise_of_their_weight():
    guard, mu = InformationGuard(2.0), means(0)
    for factor in (1, 1, 1 + 1e-6, 1 + 1e-6, 1 + 1e-6):
        guard(factor * mu.square().sum(), mu, 0.0)
    assert guard.weight == 1


def test_a_jump_before_the_target_is_met_is_no_reason_to_give_up():
    outcome = run("β jumps from 1 to 100", "Guard", seed=1)
    assert outcome["warnings"] == 0 and outcome["margin"] == pytest.approx(0.5, abs=0.12)


def test_a_jump_of_the_users_weight_never_reaches_the_model():
    guard, terms = InformationGuard(2.0), []
    for step in range(60):
        mu = torch.randn(128, 3)
        terms.append(float(guard((1 if step < 42 else 1000) * mu.square().sum() / 256, mu, 0.0)))
    assert max(terms[42:]) < 5 * terms[41] and 0.5 < terms[-1] / terms[41] < 1.5


def test_validation_changes_nothing(new):
    guard = new()
    gradients(lambda mu: term(guard, mu))
    before = state(guard)
    for step in range(8):
        with torch.no_grad():
            term(guard.train(), means(step))
        with torch.inference_mode():
            term(guard.train(), means(step))
        term(guard.eval(), means(step))
    assert (guard.weight != 1).any()
    assert_same(state(guard), before)


@WITH_ONE_WEIGHT
def test_a_state_keeps_its_keys_and_shapes_and_can_be_cast(new):
    guard, other = new(), new()
    gradients(lambda mu: term(guard, mu), range(13))
    assert {k: v.shape for k, v in state(guard).items()} == {
        k: v.shape for k, v in state(other).items()
    }
    other.load_state_dict({name: value.half() for name, value in state(guard).items()})
    assert gradients(lambda mu: term(other, mu), range(13, 80)).isfinite().all()


def test_an_occasional_nan_row_changes_no_measurement():
    guards = InformationGuard(2.0), InformationGuard(2.0)
    for step in range(200):
        mu = 3 * means(step)
        term(guards[0], mu)
        term(guards[1], mu.index_fill(0, torch.tensor(5), math.nan) if step % 5 == 0 else mu)
    assert abs(guards[1].information - guards[0].information) < 0.1
    with pytest.warns(GuardWarning, match="cannot be measured"):
        for step in range(150):
            term(guards[0], means(step) * math.nan)


def test_a_stored_state_resumes_exactly(new):
    guard, resumed = new(), new()
    guard.store_rows = True
    gradients(lambda mu: term(guard, mu), range(13))
    nn.Sequential(resumed).load_state_dict(load(save(nn.Sequential(guard).state_dict())))
    expected, copied = None, copy.deepcopy(guard)
    for each in (guard, resumed, copied):
        found = gradients(lambda mu, each=each: term(each, mu), range(13, 80))
        assert_same(found, expected := found if expected is None else expected)


@pytest.mark.parametrize("wrapper", ["compile", "checkpoint", "reentrant"])
def test_compiling_and_checkpointing_give_the_eager_gradients(new, wrapper):
    eager, guard = new(), new()

    def loss(mu):
        return term(guard, 2 * mu) + mu.sin().sum()

    wrapped = {
        "compile": lambda mu: torch.compile(loss, backend="aot_eager")(mu),
        "checkpoint": lambda mu: checkpoint(loss, mu, use_reentrant=False),
        "reentrant": lambda mu: checkpoint(loss, mu, use_reentrant=True),
    }[wrapper]
    assert_close(gradients(wrapped), gradients(lambda mu: term(eager, 2 * mu) + mu.sin().sum()))
    assert_close(state(guard), state(eager), equal_nan=True)


def test_autocast_and_a_cast_to_16_bits_change_nothing(new):
    plain, cast = new(), new().bfloat16()
    for step in range(20):
        mu = means(step).bfloat16()
        with torch.autocast("cpu", torch.bfloat16):
            found = term(cast, mu)
        assert_same(found, term(plain, mu.float()))


def test_a_batch_of_nan_is_survived(new):
    guard = new()
    for step in range(80):
        last = term(guard, means(step) * (math.nan if step in (0, 4, 5, 6, 7) else 1))
    assert last.isfinite() and guard.controller.level.max() > 0.5


@WITH_ONE_WEIGHT
def test_the_device_is_followed_and_read_once_in_50_calls(new):
    guard, counts = new(), []
    with HostReads() as reads:
        for step in range(110):
            term(guard, means(step).detach().to("meta").requires_grad_()).backward()
            counts.append(reads.count)
    assert np.count_nonzero(np.diff([0, *counts])) == 2


def ranks_job():
    rank = distributed.get_rank()
    guards = [InformationGuard(2.0), Guard.fit(IMAGES[rank::2], 8, seed=rank)]
    for guard in guards:
        train(Loop(steps=120, batch_size=40 + 60 * rank), guard)
    if rank == 0:
        term(InformationGuard(2.0, synchronise=False), means(0))
    weights = [float(guard.weight) for guard in guards]
    return [*weights, guards[1].teacher(IMAGES[:9]).tolist(), guards[1].readout.matrix.tolist()]


@pytest.mark.slow
def test_ranks_agree_though_their_teachers_and_batch_sizes_differ():
    first, second = on_ranks(2, ranks_job)
    assert first == second and first[0] < 0.5 and first[1] > 1.5


def test_a_latent_that_cannot_hold_the_target_warns_once_and_gets_its_kl_term_back():
    guard, q = InformationGuard(3.0), OneHotCategorical(logits=20 * torch.eye(2).repeat(64, 1))
    with pytest.warns(GuardWarning, match="out of reach: it has stayed at 0.69") as caught:
        for _ in range(2000):
            guard(torch.tensor(0.69), q)
    assert len(caught) == 1 and guard.weight > 0.01


def test_a_constant_latent_warns_once(new):
    guard = new()
    with pytest.warns(GuardWarning, match="out of reach") as caught:
        for _ in range(1200):
            term(guard, torch.ones(64, 3, requires_grad=True))
    assert len(caught) == 1 and caught[0].filename == __file__
    assert 0 < guard.weight.min() <= guard.weight.max() < 1.01e8


def test_a_slow_rise_is_not_out_of_reach():
    guard, noise = InformationGuard(2.0), means(0).detach()
    for step in range(1000):
        term(guard, noise * math.exp((step - 760) / 200))
    assert guard.weight < 1e-5 and not guard.progress.gave_up


def test_a_rise_of_the_users_weight_passes_while_there_is_information_to_spare():
    guard = InformationGuard(0.5)
    for step in range(200):
        mu = torch.randn(128, 8)
        guard(min(1, step / 100) * as_latent(mu, -3.0).kl().sum(1).mean(), mu, -3.0)
    assert guard.weight == 1


def clustered(guard, spread):
    """Four far clusters, each with a signal of variance 1 / spread − 1 in 16 dimensions."""
    variance = (spread * guard.weight).clamp(max=1).expand(16)
    mu = torch.randn(128, 16) * (1 - variance).sqrt()
    mu[:, :2] += 9 * torch.randint(2, (128, 2))
    return as_latent(mu.requires_grad_(), variance.log()), -variance.log() / 2


def test_a_target_past_log_n_is_held_where_one_gaussian_overstates_it():
    torch.manual_seed(0)
    guard = InformationGuard(14.0)
    for _ in range(500):
        batch, nats = clustered(guard, spread=2)
        guard(batch.kl().sum(1).mean(), batch.posterior)
    assert nats.sum() + math.log(4) == pytest.approx(14, rel=0.1) and guard.correction < 0.95


def test_a_wide_latent_that_copies_its_signal_counts_it_once():
    torch.manual_seed(0)
    guard, copies = InformationGuard(7.0), torch.eye(10).repeat(1, 1000) * (3 / 1000) ** 0.5
    for _ in range(64):
        guard(torch.tensor(1.0), torch.randn(32, 10) @ copies, 0.0)
    assert guard.information == pytest.approx(10 * math.log(2), rel=0.1)


def test_each_dimensions_kl_gets_its_own_weight_whatever_the_reduction():
    guard = InformationGuard(per_dimension=1.0, dimensions=2)
    scales = torch.tensor([0.1, 9.0, 1.0])
    gradients(lambda mu: term(guard, scales * mu), range(40))
    mu = means(0)
    guard.eval()(5 * mu.square().sum(1), mu, 0.0).sum().backward()
    assert guard.weight[2] < guard.weight[0] == 1
    assert_close(mu.grad, 10 * guard.weight * mu.detach(), rtol=1e-3, atol=0)


def test_our_own_loop_keeps_dimensions_alive_and_its_model_opens(tmp_path):
    options = {"latent_dim": 8, "steps": 500, "kl_weight": 100, "progress": False}
    model = training.fit(IMAGES, "information_guard", per_dimension=0.4, dimensions=5, **options)
    assert model.curve[-1]["train_live_dimensions"] == 5
    model.save(tmp_path / "model")
    assert_same(state(training.load(tmp_path / "model")), state(model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either target"),
        ({"target": 2, "dimensions": 3}, "needs per_dimension"),
        ({"per_dimension": 1, "dimensions": 4}, "only 3"),
        ({"per_dimension": 1}, "not detached"),
    ],
)
def test_a_wrong_use_of_per_dimension_is_refused(options, message):
    with pytest.raises(BadInput, match=message):
        InformationGuard(**options)((mu := means(0)).sum(), mu.detach(), 0.0)


@pytest.mark.parametrize("clean_scale", [1.0, 0.3])
def test_evaluation_batches_that_hold_less_than_training_ones_warn_once(clean_scale):
    torch.manual_seed(0)
    guard, in_order = InformationGuard(1.5), 2 * torch.randn(2000, 2)
    in_order = in_order[in_order[:, 0].argsort()]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(400):
            if step % 100 == 0:
                for mu in (clean_scale * (step > 0) * in_order).split(50):
                    term(guard.eval(), mu)
            term(guard.train(), 2 * torch.randn(64, 2))
    assert ["Dropout" in str(each.message) for each in caught] == [True] * (clean_scale < 1)


def test_another_family_is_measured_with_its_prior_and_refused_without():
    torch.manual_seed(0)
    guard, prior = InformationGuard(20.0), Laplace(0.0, 1.0)
    for _ in range(16):
        guard(torch.tensor(1.0), q := Laplace(torch.randn(128, 2), 0.5), prior=prior)
    assert 1 < guard.information < 1.6  # Gaussian noise of that variance leaves 1.1 nats.
    with pytest.raises(BadInput, match="prior="):
        InformationGuard(20.0)(torch.tensor(1.0), q)


def test_a_guard_of_another_family_can_be_copied_during_training():
    guard, prior = InformationGuard(1.0), Laplace(0.0, 1.0)
    for step in range(16):
        guard(torch.tensor(1.0), Laplace(3 * means(step), 0.5), prior=prior)
        guard = copy.deepcopy(guard) if step == 8 else guard
    assert guard.progress.calls == 16 and guard.information > 1


def test_buffers_that_are_cast_in_place_as_by_fsdp_come_back(new):
    plain, cast = new(), new()
    for buffer in cast.buffers():
        buffer.data = buffer.bfloat16()
    found, expected = (gradients(lambda mu, g=g: term(g, mu)) for g in (cast, plain))
    assert_close(found, expected, rtol=0.02, atol=1e-4)


@pytest.mark.parametrize("order", ["balanced", "in runs of one class"])
def test_a_z_that_holds_nothing_has_no_margin_under_other_class_shares(order):
    torch.manual_seed(0)
    guard, margins = Guard.fit(labels=[0] * 90 + [1] * 10, latent_dim=4), []
    for step in range(300):
        mixed, pure = torch.randint(2, (64,)), torch.full((64,), step // 30 % 2)
        guard(torch.randn(64, 4), mixed if order == "balanced" else pure)
        margins.append(guard.margin)
    assert max(margins) < 0.02


def test_batches_of_another_scale_warn_and_the_guard_stands_aside():
    guard = Guard.fit(255 * IMAGES, 8)
    with pytest.warns(GuardWarning, match="another scale"):
        for _ in range(200):
            guard(torch.randn(128, 8), IMAGES[torch.randint(1000, (128,))])
    assert guard.margin < 0.02 and guard.weight < 0.01


def test_the_guard_starts_soon_and_alike_at_any_scale_of_the_loss():
    guards = {scale: Guard.fit(IMAGES, 8) for scale in (1e-3, 1e4)}
    for scale, guard in guards.items():
        train(Loop(steps=250, loss_scale=scale), guard)
    small, large = guards.values()
    assert large.margin > 0.2 and abs(small.margin - large.margin) < 0.02
    assert large.weight / small.weight == pytest.approx(1e7, rel=0.1)


def test_labels_take_no_matrix_of_rows_by_classes():
    labels = torch.arange(20_000) ** 2 % 199
    with profile(profile_memory=True) as memory:
        guard = Guard.fit(labels=labels, latent_dim=8)
    assert max(event.cpu_memory_usage for event in memory.events()) < 1e6
    rows = from_labels(labels.unique(return_inverse=True)[1])
    assert guard.information == pytest.approx(information(rows))


def test_a_frame_is_read_by_column_name_and_its_whole_numbers_are_numbers():
    generator = np.random.default_rng(0)
    kinds = generator.integers(2, size=400)
    answers = np.array([[4, 4, 2, 2], [2, 2, 4, 4]])[kinds] + generator.integers(-1, 2, (400, 4))
    frame = pd.DataFrame(answers, columns=list("abcd")).assign(ward=np.array(["x", "y"])[kinds])
    guard = Guard.fit(frame, latent_dim=1)
    rows = guard.teacher_rows(frame, 400)
    assert mutual_info_score(kinds, rows.argmax(1)) > 0.6
    assert_same(guard.teacher_rows(frame.iloc[:, ::-1], 400), rows)
    with pytest.raises(BadInput, match="tokens=True"):
        Guard.fit(answers, latent_dim=1)


def test_a_guard_fitted_on_a_frame_with_flags_takes_its_batches_as_tensors():
    frame = pd.DataFrame(IMAGES[:200, 18:24].numpy() > 0.5).assign(ink=IMAGES[:200].mean(1).numpy())
    guard, values = Guard.fit(frame, latent_dim=2), torch.tensor(frame.to_numpy(np.float32))
    assert_close(guard.teacher_rows(values, 200), guard.teacher_rows(frame, 200), rtol=0, atol=1e-4)


def test_the_gradient_is_the_weighted_force_of_the_readout():
    guard, z = Guard(ROWS, 3), means(0)
    guard.controller.level.fill_(math.log(3))
    matrix = guard.readout.matrix.clone()
    guard(z, ROWS).backward()
    assert_close(z.grad, -3 * (ROWS - (z.detach() @ matrix.T).softmax(1)) @ matrix / 64)


@pytest.mark.parametrize(
    ("inputs", "latent_dim"),
    [
        ({"labels": torch.arange(100) % 2}, 8),
        ({"labels": ["a"] * 90 + ["b"] * 5 + ["c"] * 5}, 8),
        ({"labels": torch.arange(100) % 10}, 2),
        ({"x": IMAGES}, 1),
        ({"x": pd.DataFrame(IMAGES.double().numpy())}, 3),
        ({"x": IMAGES, "teacher": Teacher.fit(IMAGES, guard_spec(3))}, 3),
    ],
)
def test_the_default_target_suits_any_view_and_no_buffer_is_float64(inputs, latent_dim):
    guard = Guard.fit(latent_dim=latent_dim, **inputs)
    assert guard(torch.randn(32, latent_dim), next(iter(inputs.values()))[:32]).isfinite()
    assert 0 < guard.target <= guard.information / 2
    assert torch.float64 not in {tensor.dtype for tensor in guard.state_dict().values()}


def test_a_state_of_format_1_loads_whole():
    expected = json.loads((FORMAT_1 / "expected.json").read_text())["guard"]
    x = load_data("digits").train["inputs"].flatten(1) / 255
    guard, stored = (
        Guard.fit(x[:300], latent_dim=8, seed=1),
        load_file(FORMAT_1 / "guard.safetensors"),
    )
    nn.ModuleDict({"guard": guard}).load_state_dict({f"guard.{k}": v for k, v in stored.items()})
    z = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    found = {"weight": guard.weight, "margin": guard.margin, "term": guard.eval()(z, x[:64])}
    found["teacher_rows"] = guard.teacher(x[:2])
    assert_close(found, {key: torch.tensor(value) for key, value in expected.items()})
    guard.train()(z, x[:64])
    assert 1 < guard.weight / expected["weight"] < 1.2


@pytest.mark.parametrize("name", ["InformationGuard", "Guard"])
def test_a_state_of_format_2_loads_and_goes_on(name):
    folder, guard = FORMAT_1.with_name("format_2") / "guards", BUILDERS[name]()
    expected = json.loads((folder / "expected.json").read_text())[name]
    guard.load_state_dict(load_file(folder / f"{name}.safetensors"))
    found = {"weight": guard.weight.item(), "term": term(guard.eval(), means(40)).item()}
    gradients(lambda mu: term(guard.train(), mu), range(40, 80))
    found["weight_after_40_calls"] = guard.weight.item()
    assert found == pytest.approx(expected, rel=1e-4)


def test_a_stored_teacher_that_took_ids_as_numbers_still_does():
    ids = (16 * IMAGES).long()
    as_numbers, guard = Guard.fit(ids.float(), 8), Guard.fit(ids, 8, tokens=True)
    guard.load_state_dict(as_numbers.state_dict())
    assert_same(guard.teacher(ids), as_numbers.teacher(ids))


def test_our_own_loop_holds_the_target_and_records_the_curve(tmp_path):
    options = {"latent_dim": 8, "steps": 800, "kl_weight": 100, "progress": False}
    model = training.fit(IMAGES, "information_guard", target=1.5, **options)
    assert model.curve[-1]["train_information"] == pytest.approx(1.5, abs=0.3)
    model.save(tmp_path / "model")
    assert_same(state(training.load(tmp_path / "model")), state(model))


def test_a_guarded_run_reports_the_margin_of_the_guards_own_readout():
    (config,) = QUICK.runs(["digits"], ["guard"], 1, steps=600, target=0.8, measurements=())
    teacher = Teacher.fit(load_data("digits").train["inputs"], config.teacher)
    result = execute(config, teacher, Environment(device="cpu"))
    held = float(result.model.method_state["guard"].margin)
    assert result.record.train["margin_sampled"] == pytest.approx(held, abs=0.1) and held > 0.7


def test_own_teacher_stays_frozen():
    teacher = nn.Sequential(nn.Dropout(), nn.Linear(64, 4), nn.Softmax(1))
    nn.init.normal_(teacher[1].weight, generator=torch.Generator().manual_seed(0))
    guard = Guard.fit(IMAGES, latent_dim=3, target=0.1, teacher=teacher).train()
    guard(torch.randn(32, 3, requires_grad=True), IMAGES[:32]).backward()
    assert not teacher.training and teacher[1].weight.grad is None


@pytest.mark.parametrize("target", [0, -1, math.nan, math.inf])
def test_impossible_targets_are_refused(target):
    for build in (lambda: Guard(ROWS, 3, target), lambda: InformationGuard(target)):
        with pytest.raises(BadInput, match="target"):
            build()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_agrees_with_cpu():
    guard, z = Guard.fit(IMAGES, 8).eval(), torch.randn(32, 8)
    expected = guard(z, IMAGES[:32])
    assert_close(guard(z.cuda(), IMAGES[:32].cuda()).cpu(), expected, atol=1e-3, rtol=0)
