"""The audit on healthy and half-dead models: amounts, labels, conditions, findings and advice."""

import json
import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from torch import distributions as torch_distributions
from torch import nn

from rst_nb.audit import audit, compare, plot_comparison, subject
from rst_nb.audit.compare import comparison_text, save_comparison
from rst_nb.errors import BadInput
from rst_nb.information.posterior import Posterior

RELEASED_KEYS = """format verdict information lower_bound upper_bound upper_bound_error saturated
conditional p_value margin_mean margin_z kl active_units effective_rank codes_used usage perplexity
decoder next_step tests cells rows dimensions fit_rows test_rows test_groups delta seed
information_by_dimension kl_by_dimension variance_by_dimension notes parts"""


@pytest.fixture
def random():
    return np.random.default_rng(0)


def linear(sources, nats):
    """A posterior whose z is standard normal, with so many `nats` in each dimension."""
    noise = np.exp(-2 * np.asarray(nats, float))
    return {"mu": sources * np.sqrt(1 - noise), "var": noise}


def test_the_kl_splits_into_information_and_mismatch_past_log_n(random):
    healthy = linear(random.normal(size=(1500, 10)), [2] * 10)
    report = audit(**healthy)
    assert report.information == pytest.approx(20, rel=0.02) and report.prior_mismatch < 0.3
    assert report.lower_bound == pytest.approx(math.log(1500)) and report.upper_bound > 20
    assert report.reaches(15) and not report.reaches(25) and not report.findings
    assert "errs upward" in str(report) and "rows" not in report.next_step.replace("z, rows", "")
    moved = audit(healthy["mu"] + 1, var=healthy["var"])
    assert moved.prior_mismatch == pytest.approx(5, abs=0.5)
    assert list(moved.findings) == ["prior_mismatch"] and "Samples" in moved.next_step
    assert set(RELEASED_KEYS.split()) <= json.loads(report.to_json()).keys()


def test_tight_clumps_with_the_priors_moments_are_far_from_it(random):
    corners = np.r_[np.eye(6), -np.eye(6)] * math.sqrt(6)
    report = audit(corners[np.arange(600) % 12], std=0.01)
    assert report.prior_mismatch == pytest.approx(6 * math.log(100) - math.log(12), abs=0.05)
    assert "fill little of the prior" in report.findings["prior_mismatch"]


def test_unused_dimensions_are_named(random):
    x, nats = random.normal(size=(1000, 32)), np.isin(np.arange(32), [3, 7]) * 0.6

    def loss(z, rows):
        return ((z - x[rows]) ** 2).sum(1)

    report = audit(**linear(x, nats), decoder_loss=loss)
    assert report.verdict == "certified" and report.live_dimensions == [3, 7]
    assert report.findings["unused_dimensions"].startswith("30 of 32 hold under 0.1 nat")
    assert "shrink" in report.next_step and "Active units" not in str(report)
    assert not audit(**linear(x, [0.05] * 32)).findings


@pytest.mark.parametrize("axis", [1, 2])
def test_an_untrained_stage_is_found_on_either_axis(random, axis):
    stages = np.moveaxis(random.integers([64, 64, 64, 20], size=(100, 10, 4)), 2, axis)
    report = audit(indices=stages, codebook_size=64)
    assert report.unused_codes == {f"z[{':, ' * axis}3]": list(range(20, 64))}
    assert "restart unused codes" in report.next_step and "KL" not in report.next_step


def test_the_findings_of_every_layer_reach_the_whole(random):
    layers = {"first": random.integers(8, size=500), "last": random.integers(20, size=500)}
    report = audit(indices=layers, codebook_size={"first": 8, "last": 64})
    assert report.findings["unused_codes"].startswith("In 'last'")
    assert report.reaches(1.9) and not report.reaches(2.5)


def test_a_small_sample_of_a_large_codebook_shows_no_unused_codes(random):
    report = audit(indices=random.integers(20_000, size=(300, 100)), codebook_size=20_000)
    assert "unused_codes" not in report.findings and f"{report.codes_used:,} (" in str(report)


def test_a_filter_that_adds_little_is_not_told_to_change_its_kl_weight(random):
    ahead, news = random.normal(size=(2, 1000, 3))
    step = linear(news, [0.17] * 3)
    report = audit(ahead + step["mu"], var=step["var"], prior=(ahead, 0.0))
    assert report.information == pytest.approx(0.51, abs=0.06) and "KL" not in report.next_step


@pytest.mark.parametrize("told", ["given", "groups"])
def test_a_batch_leak_shows_when_the_batch_is_also_named(random, told):
    batch = random.choice(list("abcd"), 800)
    mu = random.normal(size=(800, 4)) + 6 * (batch[:, None] == list("abcd"))
    label = audit(mu, std=1, labels={"batch": batch}, **{told: batch}).labels["batch"]
    assert label.result == "present" and label.margin > 1.1
    assert label.beyond_condition == (0 if told == "given" else None)


@pytest.mark.parametrize("with_x", [False, True])
def test_labels_change_nothing_in_the_verdict(random, with_x):
    mu = random.normal(size=(400, 3))
    shared = {"mu": mu, "std": 0.7, "x": mu if with_x else None}
    labels = {"batch": random.integers(4, size=400), "sign": mu[:, 0] > 0}
    plain, labelled = audit(**shared), audit(**shared, labels=labels)
    for key in ("verdict", "information", "lower_bound", "upper_bound", "findings", "next_step"):
        assert getattr(plain, key) == getattr(labelled, key)
    assert plain.verdict == "certified" and plain.tests == labelled.tests[: 2 * with_x]
    assert [label.result for label in labelled.labels.values()] == ["not_found", "present"]
    assert "assumes independent rows" in " ".join(str(labelled).split())


def test_a_label_of_too_few_groups_is_untestable(random):
    donor = random.integers(6, size=600)
    report = audit(random.normal(size=(6, 2))[donor], std=0.1, labels=donor % 2, groups=donor)
    assert report.labels["labels"].result == "untestable"


@pytest.mark.parametrize("kind", [int, str])
@pytest.mark.parametrize(("classes", "each", "copies"), [(30, 40, 1), (300, 4, 1), (300, 2, 3)])
def test_a_class_beside_a_number_is_taken_out(random, kind, classes, each, copies):
    donor = np.repeat(np.arange(classes), each)
    given = pd.DataFrame({"donor": donor.astype(kind), "age": random.uniform(20, 80, len(donor))})
    mu = random.normal(size=(classes, 8))[donor] + 0.05 * random.normal(size=(len(donor), 8))
    rows = random.permutation(np.tile(np.arange(len(donor)), copies))
    report = audit(mu[rows], std=0.5, given=given.iloc[rows].reset_index(drop=True))
    assert report.verdict == "collapsed" and report.information == pytest.approx(0.04, abs=0.04)


@pytest.mark.parametrize("classes", [10, 300])
def test_what_z_adds_to_a_class_and_a_number_is_kept(random, classes):
    donor, (age, style) = random.integers(classes, size=2000), random.normal(size=(2, 2000))
    mu = 3 * random.normal(size=(classes, 2))[donor] + np.column_stack([2 * age, style])
    x = np.column_stack([mu[:, 1] + age, mu[:, 0]]) + random.normal(size=(2000, 2)) / 3
    report = audit(mu, std=1, given=np.column_stack([donor, age]), x=x)
    assert report.verdict == "certified"
    assert 0 < report.lower_bound < math.log(2) / 2 < report.upper_bound
    assert report.information == pytest.approx(math.log(2) / 2, abs=0.08)


def test_the_digits_sorted_by_class():
    images, digits = load_digits(return_X_y=True)
    order = np.argsort(digits, kind="stable")  # Within a class, one writer's digits stay together.
    mu = PCA(8, whiten=True, random_state=0).fit_transform(images[order])
    report = audit(mu, logvar=-3.0, x=images[order], labels=digits[order])
    assert report.verdict == "certified" and report.labels["labels"].margin > 1.2
    assert report.by_label()["labels"].any()


def test_one_very_common_row(random):
    mu = random.normal(size=(1000, 64))[np.maximum(np.arange(1000), 899)]
    report = audit(mu, logvar=-3.0)
    assert report.verdict == "certified" and report.estimator == "lower_bound"
    assert report.information == pytest.approx(0.9 * math.log(1 / 0.9) + 0.1 * math.log(1000))


def pairwise_by_hand(q):
    torch.manual_seed(0)
    table = q.log_prob(q.sample()[:, None]).reshape(q.batch_shape[0], q.batch_shape[0], -1).sum(2)
    return float((table.diag() - table.logsumexp(1)).mean()) + math.log(len(table))


@pytest.mark.parametrize(
    "family",
    [
        lambda mu: torch_distributions.Laplace(mu, 0.7),
        lambda mu: torch_distributions.VonMises(mu, 3.0),
        lambda mu: torch_distributions.MultivariateNormal(mu, (torch.eye(2) + 0.9).double() / 4),
        lambda mu: torch_distributions.RelaxedOneHotCategorical(torch.tensor(1.0), logits=2 * mu),
    ],
)
def test_any_torch_distribution(random, family):
    mu = torch.tensor(random.normal(size=(600, 2)))
    q = family(mu)

    def loss(z, rows):
        assert z.shape == (len(rows), 2) and z.dtype == mu.dtype
        return (z - mu[rows]).square().sum(1)

    report = audit(q, x=mu, labels=mu[:, 0] > mu[:, 1], decoder_loss=loss)
    assert report.verdict == "certified" and report.labels["labels"].result == "present"
    assert report.information == pytest.approx(pairwise_by_hand(q), abs=0.15)
    assert report.decoder.low > 0 and json.loads(report.to_json()) and report.to_html()
    assert audit(family(mu / 100)).verdict == "collapsed"


def test_another_family_far_from_its_prior(random):
    mu, prior = torch.tensor(random.normal(size=(400, 2))), torch_distributions.Laplace(0.0, 1.0)
    near, far = (audit(torch_distributions.Laplace(mu + c, 0.5), prior=prior) for c in (0, 5))
    assert not near.findings and list(far.findings) == ["prior_mismatch"]
    assert far.prior_mismatch > 7 and near.prior_mismatch < 0.3


def test_a_posterior_of_another_family_is_not_read_as_a_gaussian(random):
    @dataclass(frozen=True)
    class Box(Posterior):
        """Uniform from `low` to `high`."""

        low: torch.Tensor
        high: torch.Tensor

        def sample(self, noise):
            return self.low.lerp(self.high, torch.special.ndtr(noise))

        def log_probs(self, z):
            return torch.stack([self.own_log_probs(each) for each in z])

        def own_log_probs(self, z):
            return (((self.low <= z) & (z <= self.high)) / (self.high - self.low)).log().sum(1)

        def kl(self, prior=None):
            return (4 / (self.high - self.low)).log()

        def expectation(self):
            return (self.low + self.high) / 2

    low = torch.arange(400.0)[:, None] % 4
    assert audit(Box(low, low + 1)).information == pytest.approx(math.log(4), abs=0.01)


def test_a_sample_of_many_rows_keeps_their_numbers(random, monkeypatch):
    monkeypatch.setattr(subject, "MOST_ROWS", 500)
    x = random.normal(size=(3000, 2))

    def loss(z, rows):
        return ((z["top"] - x[rows]) ** 2).sum(1) + (z["code"] != (x[rows, 0] > 0))

    layers = {"mu": {"top": x}, "std": {"top": 0.3}, "indices": {"code": x[:, 0] > 0}}
    top = audit(**layers, x=x, labels=x[:, 0] > 0, decoder_loss=loss).parts["top"]
    assert top.verdict == "certified" and top.labels["labels"].result == "present"
    assert top.decoder.loss == pytest.approx(0.18, abs=0.03) and top.rows == 3000
    assert "500 of the 3,000" in top.notes[0]


def test_a_teacher_module_gets_its_batch_like_its_weights(random):
    x = random.normal(size=(200, 4)).astype(np.float32)
    teacher = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1)).double()
    assert audit(x, std=1.0, x=x, teacher=teacher).tests[0].view == "teacher"


def test_long_and_japanese_label_names_reach_the_page(random):
    mu = random.normal(size=(300, 3))
    names = ["percentage_of_counts_mitochondrial", "percentage_of_counts_ribosomal", "細胞の種類"]
    page = audit(mu, std=0.3, labels=dict(zip(names, mu.T, strict=True))).to_html()
    assert all(f">{name}</td>" in page for name in names)


def test_compare(random, tmp_path):
    x = random.normal(size=(500, 2))

    def loss(z, rows):
        return ((z - x[rows]) ** 2).sum(1)

    amounts = {"<b>β = 1": [1, 1], "β = 4": [0.5, 0]}
    reports = {name: audit(**linear(x, nats), decoder_loss=loss) for name, nats in amounts.items()}
    table = compare(reports)
    assert list(table.index) == list(amounts) and table.live_dimensions.tolist() == [2, 1]
    assert table.information.tolist() == pytest.approx([2, 0.5], abs=0.15)
    points = plot_comparison(reports).axes[0].lines[0].get_xydata()
    assert points.tolist() == table[["information", "decoder_loss"]].to_numpy().tolist()
    assert "unused_dimensions" in comparison_text(reports)
    bars = plot_comparison({"plain": audit(x, std=1)}).axes[0].patches
    assert sum(bar.get_width() for bar in bars) == pytest.approx((x**2).mean())
    for suffix in ("html", "json"):
        save_comparison(reports, tmp_path / f"both.{suffix}")
    assert "<b>" not in (tmp_path / "both.html").read_text(encoding="utf-8")
    assert list(json.loads((tmp_path / "both.json").read_text())) == list(amounts)
    with pytest.raises(BadInput, match="dict of names"):
        compare(list(reports.values()))


def test_a_filter_that_adds_almost_nothing_may_be_right(random):
    ahead, news = random.normal(size=(2, 1000, 2))
    step = linear(news, [0.025] * 2)
    report = audit(ahead + step["mu"], var=step["var"], prior=(ahead, 0.0))
    assert report.verdict == "collapsed" and "That is right if" in report.next_step


def test_a_position_with_few_codes_is_not_called_waste(random):
    grid = random.integers(16, size=(300, 3, 3))
    grid[:, 0] %= 2
    report = audit(indices=grid, codebook_size=16)
    assert "If it is a position" in report.next_step and "wasted" not in report.next_step
    assert "wasted" in audit(indices=grid[:, 1], codebook_size=64).next_step


def test_more_rows_are_advised_only_if_they_would_be_compared(random, monkeypatch):
    monkeypatch.setattr("rst_nb.audit.bounds.PAIRWISE_OPERATIONS", 4 * 300**2)
    few, many = (audit(random.normal(size=(rows, 4)), std=0) for rows in (200, 400))
    assert "more rows" in few.next_step and "more rows" not in many.next_step
    assert many.information == pytest.approx(math.log(300), abs=0.01)


def test_the_advice_covers_every_layer_and_large_losses_print_whole(random):
    x = random.normal(size=(300, 2))

    def loss(z, rows):
        return 10_000 * ((z["near"] + z["far"] / 30 - 1.6 * x[rows]) ** 2).sum(1)

    report = audit({"near": 0.6 * x, "far": 30 * x}, std=0.8, decoder_loss=loss)
    assert "In 'far': Samples drawn from this prior will be poor" in report.next_step
    assert f"by {report.parts['far'].decoder.rise:,.0f} (" in str(report)


def test_a_mixture_prior_is_taken_as_its_refusal_says():
    mean = torch.tensor([[-5.0, 0], [5, 0]])
    parts = torch_distributions.MultivariateNormal(mean, torch.eye(2))
    prior = torch_distributions.MixtureSameFamily(
        torch_distributions.Categorical(torch.ones(2)), parts
    )
    with pytest.raises(BadInput, match="MultivariateNormal"):
        audit(mean.repeat(100, 1), std=1.0, prior=prior)
    q = torch_distributions.MultivariateNormal(mean.repeat(100, 1), torch.eye(2))
    report = audit(q, prior=prior)
    assert report.kl == pytest.approx(math.log(2), abs=0.01) and "ties 2 values" in report.notes[-1]


def hidden_classes(way, random, rows=1200):
    """A condition with a number in it, and a mean that is a function of that condition."""
    first, second = random.integers(25, size=rows), random.integers(6, size=rows)
    age, cell = random.normal(size=(rows, 1)), 6 * first + second
    effect, slope = random.normal(size=(2, 150, 4))[:, cell]
    columns = {
        "two columns": [first, second],
        "scaled": [cell / 149],
        "embedded": [random.normal(size=(150, 8))[cell]],
        "slopes": [cell],
    }
    return np.column_stack([*columns[way], age]), effect + (way == "slopes") * slope * age


@pytest.mark.parametrize("way", ["two columns", "scaled", "embedded"])
def test_classes_are_found_however_they_are_given(random, way):
    given, mu = hidden_classes(way, random)
    assert audit(mu, std=0.1, given=given).verdict == "collapsed"
    mu[:, 0] += 0.1 * math.sqrt(3) * random.normal(size=len(mu))
    report = audit(mu, std=0.1, given=given)
    assert report.verdict == "certified"
    assert report.information == pytest.approx(math.log(2), abs=0.15)


def test_a_slope_for_each_class_is_not_certified(random):
    given, mu = hidden_classes("slopes", random)
    report = audit(mu, std=0.1, given=given)
    assert (report.verdict, report.lower_bound) == ("not_certified", 0)
    report = audit(mu, std=0.1, given=given, x=mu + random.normal(size=mu.shape))
    assert report.verdict == "not_certified" and "one class at a time" in report.next_step


def test_two_columns_of_classes_act_together(random):
    given, mu = hidden_classes("two columns", random)
    assert audit(mu, std=0.1, given=given[:, :2]).verdict == "collapsed"


@pytest.mark.parametrize("whole", [False, True])
def test_copies_of_a_row_are_no_class(random, whole):
    given = random.integers(20, size=(300, 4)) if whole else random.normal(size=(300, 4))
    rows = random.permutation(np.tile(np.arange(300), 5))
    mu = random.normal(size=(300, 2))[rows]
    rounded = mu + 1e-6 * random.normal(size=mu.shape)
    report = audit(rounded, std=1, given=given[rows], x=mu)
    assert report.lower_bound > 0
    assert report.information == pytest.approx(math.log(2), abs=0.15)


@pytest.mark.parametrize("classes", [400, 100])
def test_an_embedding_alone_names_small_classes(random, classes):
    speaker, x = random.integers(classes, size=1200), random.normal(size=(1200, 4))
    given, dead = random.normal(size=(2, classes, 4))[:, speaker]
    assert audit(dead, std=0.1, given=given, x=x).verdict == "collapsed"
    assert audit(dead + 0.2 * x, std=0.1, given=given, x=x).verdict == "certified"
    report = audit(dead + 0.2 * x, std=0.2, given=given)
    assert report.lower_bound < 2 * math.log(2) < report.upper_bound < 3 * math.log(2) + 0.5

    # Equal conditions with nearly equal codes may as well be copies of one row. Only x can tell.
    for rounding in (0, 1e-3):
        report = audit(dead + rounding * x, std=0.1, given=given)
        assert report.verdict == "not_certified" and "Pass x" in report.next_step
