"""The audit's statistics, on arrays."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import entropy, ortho_group
from torch.distributions import Laplace

from rst_nb.audit import audit
from rst_nb.certificate import information
from rst_nb.errors import BadInput
from rst_nb.views import from_labels

RANDOM = np.random.default_rng(0)
LABELS = np.repeat([0, 1, 2], 100)
NOISE = RANDOM.normal(size=(300, 4))
MU = NOISE / 2 + 2 * np.eye(4)[LABELS]
STD = np.full_like(MU, 0.5)


def passes(report):
    return any(test.p_value < report.delta for test in report.tests)


def unrelated(case, random):
    shape = (60, 3)
    if case == "gaussian":
        return {"mu": random.normal(size=shape), "x": random.normal(size=shape)}
    if case == "heavy":
        return {"mu": random.standard_cauchy(shape), "labels": random.integers(3, size=60)}
    if case == "unbalanced":
        return {"mu": random.normal(size=shape), "labels": np.repeat([0, 1, 2], [55, 4, 1])}
    groups = np.repeat(np.arange(12), 20)
    mu = random.normal(size=(12, 6))[groups] + random.normal(size=(240, 6)) / 10
    return {"mu": mu, "labels": random.permutation(np.arange(12) % 2)[groups], "groups": groups}


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gaussian", "heavy", "unbalanced", "grouped"])
def test_false_certificates_stay_under_delta(case):
    trials = [unrelated(case, np.random.default_rng(seed)) for seed in range(20)]
    assert sum(passes(audit(**trial, seed=seed)) for seed, trial in enumerate(trials)) <= 1


def test_the_grouped_case_passes_falsely_without_its_groups():
    given, rows = unrelated("grouped", np.random.default_rng(0)), RANDOM.permutation(240)
    assert passes(audit(given["mu"][rows], labels=given["labels"][rows]))


def test_groups_count_once_however_large():
    groups = np.arange(300) % 30
    extra = np.r_[np.arange(300), np.tile(np.flatnonzero(groups < 10), 9)]
    differences = []
    for seed in range(3):
        plain = audit(MU, std=0.5, labels=LABELS, groups=groups, seed=seed)
        padded = audit(MU[extra], std=0.5, labels=LABELS[extra], groups=groups[extra], seed=seed)
        differences.append(padded.margin_mean - plain.margin_mean)
    assert padded.test_groups == 15 and abs(np.mean(differences)) < 0.1
    assert padded.p_value == pytest.approx(2 * math.exp(-15 * padded.margin_z))


def test_the_inputs_have_one_delta_and_the_labels_share_another():
    report = audit(MU, std=STD, x=MU, labels={"a": LABELS, "b": LABELS > 0})
    for test, sharing in zip(report.tests, [2, 2, 4, 4, 4, 4], strict=True):
        assert math.log(test.p_value) == pytest.approx(math.log(sharing) - 150 * test.margin)


def test_bounds_bracket_a_linear_gaussian_model():
    x = np.random.default_rng(1).normal(size=(6000, 2))
    weight = np.array([[1.0, 0.5, 0], [0, 1, 1]])
    truth = np.linalg.slogdet(np.eye(2) + weight @ weight.T)[1] / 2
    report = audit(x @ weight + 3, std=np.ones((6000, 3)), x=x)
    assert truth - 0.1 < report.lower_bound < truth < report.upper_bound < truth + 0.1
    assert truth / 3 < report.tests[1].lower_bound < truth


@pytest.mark.parametrize(("size", "verdict"), [(1, "certified"), (0.02, "collapsed")])
def test_shift_rotation_and_rescaling_change_nothing(size, verdict):
    plain = audit(size * MU, std=STD, labels=LABELS)
    rotated = size * MU @ ortho_group.rvs(4, random_state=0)
    for units in (1e-9, 1e9, np.logspace(-6, 6, 4)):
        moved = audit((rotated + 1e4) * units, std=STD * units, labels=LABELS)
        assert moved.verdict == verdict
        assert moved.margin_mean == pytest.approx(plain.margin_mean, abs=0.005)
        assert moved.upper_bound == pytest.approx(plain.upper_bound, rel=0.1)


def test_a_signal_in_a_tiny_dimension_is_found_without_a_variance():
    mu = np.column_stack([1e4 * NOISE, 1e-5 * MU[:, 0]])
    report = audit(mu, labels=LABELS)
    assert (report.verdict, report.labels["labels"].result) == ("mean_only", "present")


def test_a_code_full_of_unrelated_variation_can_drown_the_view():
    report = audit(
        np.column_stack([MU / 100, 3 * NOISE[::-1]]), std=np.ones((300, 8)), labels=LABELS
    )
    assert report.labels["labels"].result == "mean_only" and report.margin_z < 0.02


def test_a_few_wild_codes_do_not_hide_the_rest():
    mu = np.where(np.arange(300)[:, None] % 40, MU, 1e6 * NOISE)
    assert audit(mu, labels=LABELS).margin_mean > 0.6


def test_information_in_the_variance_alone_is_certified():
    report = audit(0 * MU, logvar=0 * MU + 3 * LABELS[:, None], labels=LABELS)
    assert (report.verdict, report.active_units) == ("certified", 0)
    assert report.labels["labels"].result == "present"


def test_constant_codes():
    constant = np.full((300, 4), 7.3)
    offset = audit(constant, std=STD, labels=LABELS)
    assert offset.verdict == "collapsed" and offset.kl > 100 and offset.effective_rank == 0
    assert offset.information == 0 and offset.upper_bound < 1e-9


def test_a_variance_of_zero_has_no_upper_bound():
    report = json.loads(audit(MU, var=0 * STD, labels=LABELS).to_json())
    assert (report["verdict"], report["upper_bound"], report["kl"]) == ("certified", None, None)


def test_diagnostics_agree_with_numpy():
    report = audit(MU * [1, 1, 1, 0.01], std=STD, labels=LABELS)
    kl = ((MU * [1, 1, 1, 0.01]) ** 2 + 0.25 - math.log(0.25) - 1).mean(0) / 2
    assert report.kl_by_dimension == pytest.approx(kl) and report.active_units == 3


def test_spatial_codes_with_more_dimensions_than_rows():
    mu = np.random.default_rng(2).normal(size=(90, 4, 16, 20)).astype(np.float16)
    labels = np.repeat(["a", "b"], 45)
    assert not passes(audit(mu, logvar=0 * mu, labels=labels))
    mu[45:, 0] += 1
    report = audit(mu, logvar=0 * mu, labels=labels)
    assert report.labels["labels"].result == "present"
    spectrum = np.linalg.svd((mu - mu.mean(0, float)).reshape(90, -1), compute_uv=False) ** 2
    assert report.effective_rank == pytest.approx(math.exp(entropy(spectrum)))


@pytest.mark.parametrize(
    "convert",
    [
        lambda a: torch.tensor(a, requires_grad=True).bfloat16(),
        lambda a: (20 * a + 100).astype(np.uint8),
        lambda a: a.astype(">f4")[:, ::-1],
        lambda a: a.tolist(),
        pd.DataFrame,
    ],
)
def test_containers_and_dtypes(convert):
    assert audit(convert(MU), x=convert(MU)).margin_mean > 0.8


def test_the_callers_torch_modes_do_not_matter():
    plain = audit(MU, std=STD, x=MU)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert audit(MU, std=STD, x=MU) == plain


def test_given_teacher_rows_are_the_view():
    rows = from_labels(LABELS, smoothing=0.3)
    (test,) = audit(MU, teacher=rows.float()).tests
    assert test.information == pytest.approx(information(rows), abs=0.01)
    assert 0.6 * test.information < test.margin < test.information


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"mu": np.where(MU[7, 2] == MU, np.inf, MU)}, "infinity at row 7, column 2"),
        ({"x": np.where(MU[9, 0] == MU, np.nan, MU)}, "x holds NaN at row 9"),
        ({"labels": LABELS[1:]}, "299 rows and mu has 300"),
        ({"labels": MU}, "one column"),
        ({"labels": LABELS * 0}, "one class"),
        ({"labels": None}, "nothing to test"),
        ({"mu": MU[:19], "labels": LABELS[:19]}, "too few rows"),
        ({"groups": LABELS}, "too few groups"),
        ({"var": -STD}, "negative"),
        ({"var": STD, "std": STD}, "only one of"),
        ({"std": STD[:, :2]}, "must match"),
        ({"mu": np.column_stack([MU, np.arange(300)[::-1] * 2])}, "Column 4 .* row numbers"),
        ({"mu": np.broadcast_to(0.0, (10**6, 10**4))}, "limit"),
        ({"delta": 1}, "delta"),
        ({"mu": None}, "Give the posterior"),
        ({"probs": STD / 2}, "only one of"),
        ({"mu": None, "probs": STD}, "sum to 1"),
        ({"mu": None, "indices": MU**2}, "whole numbers"),
        ({"mu": None, "indices": LABELS, "codebook_size": 2}, "too large"),
        ({"mu": None, "indices": LABELS - 1}, "-1. If that marks padding, pass mask"),
        ({"mu": torch.nn.Linear(4, 4)}, "encoder's outputs, not a Linear"),
        ({"mu": Laplace(torch.tensor(MU), 1), "given": NOISE}, "given can only be classes"),
        ({"prior": (MU, STD)}, "needs the posterior's logvar"),
        ({"std": STD, "prior": (MU[1:], STD[1:])}, "must match"),
        ({"std": STD, "prior": MU}, "must be a Normal"),
        ({"std": STD, "mask": np.ones((300, 3))}, "mask has shape"),
        ({"std": STD, "mask": np.zeros((300, 4))}, "mask must be"),
        ({"std": STD, "given": LABELS[1:]}, "given has 299 rows"),
        ({"std": STD, "decoder_loss": lambda z, rows: z.mean()}, "one loss for each"),
        ({"mu": {"a": MU}, "std": {"b": STD}}, "not among the layers"),
        ({"mu": {"a": MU, "b": MU * np.nan}}, "layer 'b'.*NaN"),
    ],
)
def test_refusals(change, reason):
    with pytest.raises(BadInput, match=reason):
        audit(**{"mu": MU, "labels": LABELS} | change)
