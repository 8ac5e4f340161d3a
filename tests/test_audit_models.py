"""The audit on the kinds of model that people have, each with an answer that is known."""

import json
import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from scipy import sparse
from scipy.ndimage import gaussian_filter
from scipy.signal import lfilter
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from torch.distributions import Bernoulli, Categorical, Independent, Normal, OneHotCategorical

from rst_nb.audit import audit
from rst_nb.errors import BadInput

IMAGES, DIGITS = load_digits(return_X_y=True)
MU = PCA(8, random_state=0).fit_transform(IMAGES) / 12


@pytest.fixture
def random():
    return np.random.default_rng(0)


def brackets(report, truth, within=0.15):
    json.loads(report.to_json())
    assert report.lower_bound <= truth <= report.upper_bound + 1e-6
    assert report.information == pytest.approx(truth, abs=within)
    return report.verdict


@pytest.mark.parametrize("nats", [0.2, 1, 3])
def test_information_needs_only_the_posterior(random, nats):
    mu = random.normal(size=(3000, 8)) * math.sqrt(math.expm1(nats / 2)) * (np.arange(8) < 4)
    report = audit(mu, logvar=0.0)
    assert brackets(report, nats) == "certified" and report.upper_bound - report.lower_bound < 0.35
    assert report.information_by_dimension == pytest.approx([nats / 4] * 4 + [0] * 4, abs=0.05)
    assert str(report).startswith(f"certified: z holds {report.information:.2f} nats (")


def test_too_few_rows_for_a_density_say_at_least(random):
    report = audit(random.normal(size=(150, 4)), std=0.001)
    assert report.saturated and report.information == pytest.approx(math.log(150), abs=1e-3)
    assert report.upper_bound == pytest.approx(4 * math.log(1000), abs=1)
    assert "at least 5.01 nats" in str(report).splitlines()[0] and "more rows" in report.next_step
    assert report.reaches(5) and not report.reaches(6) and report.prior_mismatch < 0.3
    assert max(report.information_by_dimension) <= report.information


@pytest.mark.parametrize("seed", range(4))
def test_a_few_rows_that_hold_the_information_are_no_collapse(random, seed):
    x, rare = random.normal(size=(400, 8)), np.arange(400)[:, None] < 2
    report = audit(x * rare, logvar=np.where(rare, -11.0, 0 * x), seed=seed)
    assert report.verdict != "collapsed" and report.upper_bound > 0.22


def test_collapse_allows_for_the_bounds_error():
    codes = np.random.default_rng(0).normal(size=(20, 30, 1)) * math.sqrt(math.expm1(0.21))
    assert [audit(mu, logvar=0.0).verdict for mu in codes].count("collapsed") <= 1


def test_a_continuous_condition(random):
    state, style = random.normal(size=(2000, 14)), random.normal(size=(2000, 2))
    x = state @ random.normal(size=(14, 140)) + 0.5 * style @ random.normal(size=(2, 140))
    assert brackets(audit(style, std=0.3, x=x, given=state), math.log(1 + 1 / 0.09)) == "certified"
    assert audit(state[:, :2], std=0.3, x=x, given=state).verdict == "collapsed"
    assert audit(style, std=0.3, x=x).verdict == "certified"


def test_a_decoder_that_gets_most_of_x_by_a_bypass(random):
    pose, look = random.normal(size=(1000, 6)), random.normal(size=(1000, 2))
    x = pose @ random.normal(size=(6, 64)) + 0.5 * look @ random.normal(size=(2, 64))
    assert audit(look, std=1, x=x, given=pose).margin_z > 0.2
    assert audit(look, std=1, x=x).verdict == "certified"
    assert audit(np.tanh(pose[:, :2]), std=1, given=pose).verdict == "collapsed"


@pytest.mark.parametrize(("rows", "width"), [(400, 4), (2000, 8)])
def test_a_network_that_copies_its_condition_is_never_certified(random, rows, width):
    state = random.normal(size=(rows, width))
    hidden = np.tanh(state @ random.normal(size=(width, 32)) / width**0.5 + random.normal(size=32))
    report = audit(hidden @ random.normal(size=(32, 4)) / 4, std=0.1, given=state)
    assert report.verdict == "not_certified" and report.lower_bound == 0 < report.information


def test_a_discrete_condition(random):
    kind, style = random.choice(list("abcde"), 2000), random.normal(size=(2000, 1))
    centre = 3 * random.normal(size=(5, 4))[np.unique(kind, return_inverse=True)[1]]
    x, own = np.column_stack([centre + random.normal(size=(2000, 4)), style]), style * [1, 0, 0, 0]
    assert brackets(audit(centre + own, std=0.5, x=x, given=kind), math.log(5) / 2) == "certified"
    assert audit(centre, std=0.5, x=x, given=pd.get_dummies(kind)).verdict == "collapsed"
    assert audit(centre + own[::-1], std=0.5, x=x, given=kind).verdict == "not_certified"


def test_a_prior_that_is_predicted_from_the_past(random):
    step = random.normal(size=(200, 15, 10))
    past = (3 * random.normal(size=(200, 1, 10)) + step.cumsum(1) - step).reshape(-1, 10)
    step, video = step.reshape(-1, 10), np.arange(3000) // 15
    shared = {"x": (past + step) @ random.normal(size=(10, 64)), "groups": video, "std": 0.3}
    prior = Normal(torch.tensor(past / 2), 0.3)
    dead, healthy = (audit(past / 2 + s * step, prior=prior, **shared) for s in (0, 0.3))
    assert dead.verdict == "collapsed" and dead.kl < 1e-9 and dead.active_units == 0
    assert brackets(healthy, 5 * math.log(2)) == "certified"
    assert healthy.kl == pytest.approx((step**2).sum(1).mean() / 2)


def test_each_layer_gets_a_verdict(random):
    top = Normal(torch.tensor(MU[:, :2]), 0.5)
    low = Normal(top.loc @ torch.tensor(random.normal(size=(2, 5))), 0.2)
    report = audit({"top": top, "low": Independent(low, 1)}, prior={"low": low}, x=IMAGES)
    assert [part.verdict for part in report.parts.values()] == ["certified", "collapsed"]
    assert report.verdict == "collapsed" and "'top' is certified" in report.to_html().replace(
        "&#x27;", "'"
    )
    assert json.loads(report.to_json())["parts"]["top"]["information"] > 1


@pytest.mark.parametrize("form", ["probs", "logits", Categorical, OneHotCategorical])
def test_categoricals(random, form):
    source = random.normal(size=(1000, 4))
    logits = (source @ random.normal(size=(4, 64)) / 2).reshape(-1, 8, 8)

    def report(logits):
        arrays = {"probs": softmax(logits, 2), "logits": logits}
        if form in arrays:
            return audit(**{form: arrays[form]}, x=source)
        return audit(form(logits=torch.tensor(logits)), x=source)

    dead, healthy = report(logits / 100), report(5 * logits)
    assert dead.verdict == "collapsed" and dead.upper_bound < 0.001 and dead.perplexity > 7.99
    assert healthy.verdict == "certified" and healthy.lower_bound > 4


def test_a_categorical_under_a_learned_prior(random):
    prior = torch.tensor(random.normal(size=(2000, 3, 4)))
    assert audit(Categorical(logits=prior), prior=Categorical(logits=prior)).verdict == "collapsed"
    torch.manual_seed(0)
    seen = (prior := Categorical(logits=prior)).sample()
    report = audit(indices=seen[:, :1], prior=prior.probs[:, :1], labels=seen[:, 0])
    assert brackets(report, float(prior.entropy()[:, 0].mean())) == "certified"
    fair = audit(Bernoulli(torch.tensor([0.1, 0.9]).repeat(500)))
    assert brackets(fair, math.log(2) + 0.1 * math.log(0.1) + 0.9 * math.log(0.9)) == "certified"


def test_a_codebook(random):
    source, book = random.normal(size=(3000, 2)), random.normal(size=(512, 16))
    nearest = ((source[:, None] - random.normal(size=(45, 2))) ** 2).sum(2).argmin(1)
    index = random.choice(512, 45, replace=False)[nearest]
    shares = np.unique(index, return_counts=True)[1] / 3000
    entropy = -(shares * np.log(shares)).sum()
    report = audit(indices=index, x=source, codebook_size=512)
    assert brackets(report, entropy, 0.02) == "certified" and report.margin_z > 1
    assert (report.codes_used, report.usage) == (len(shares), len(shares) / 512)
    assert report.perplexity == pytest.approx(math.exp(entropy))
    assert audit(book[index], std=0).information == pytest.approx(entropy, abs=0.02)
    assert audit(indices=0 * index + 7, x=source).verdict == "collapsed"
    assert audit(book[0 * index], std=0, x=source).verdict == "collapsed"
    assert "indices" in audit(index, x=source).notes[0]


def test_a_grid_of_indices_from_a_large_codebook(random):
    kind = random.integers(2, size=300)
    grid = np.where(
        random.random((300, 8, 8)) < 0.5,
        kind[:, None, None],
        random.integers(900, size=(300, 8, 8)),
    )
    report = audit(indices=grid, labels=kind)
    truth = 65 * math.log(2) + 32 * math.log(900)  # Less 0.25 for draws of the kind's own code
    assert report.margin_z > 0.5 and truth < report.information < 1.1 * truth
    assert report.verdict == "certified" and report.saturated and report.upper_bound > truth
    assert audit(indices=0 * grid + np.arange(8)).verdict == "collapsed"


def test_padding_and_length_are_no_information(random):
    mask = np.arange(6) < random.integers(1, 7, size=(3000, 1))
    mu = np.where(mask[..., None], random.normal(size=(3000, 6, 1)), np.nan)
    assert brackets(audit(mu, std=1, mask=mask), 3.5 * math.log(2) / 2) == "certified"
    assert audit(mu, std=1, mask=mask, x=mu).kl == pytest.approx(np.nansum(mu**2) / 6000)
    assert audit(0 * mu + 3, std=0.1, mask=torch.tensor(mask)).verdict == "collapsed"
    assert not audit(mu[:99], std=1, mask=mask[:99], prior=(1.0, 0.0)).conditional
    assert audit(indices=np.where(mask, 5, -1), mask=mask).verdict == "collapsed"


def test_a_spatial_latent(random):
    image = gaussian_filter(random.normal(size=(400, 4, 12, 12)), (0, 0, 2, 2), mode="wrap")
    image /= image.std()
    assert audit(0.3 * image, logvar=0.0, x=image).verdict == "certified"
    noise = random.normal(size=(2, *image.shape)) / 100
    assert audit(*noise).verdict == "collapsed"


def test_which_dimension_holds_which_label(random):
    mu = random.normal(size=(6000, 6))
    percent = 5 * np.exp(0.5 * mu[:, 3])
    labels = {"percent": percent.round(2), "age": (50 + 9 * mu[:, 1]).round(), "one": 1}
    report = audit(
        mu, var=0.25, labels=pd.DataFrame(labels).assign(batch=random.choice(list("ab"), 6000))
    )
    table = report.by_label()
    assert {label: list(table.index[table[label] > 0]) for label in table} == {
        "percent": [3],
        "age": [1],
        "batch": [],
    }
    assert 0.65 < table.loc[3, "percent"] < math.log(5) / 2 and "'one'" in report.notes[0]
    assert [test.components for test in report.tests[::2]] == [16, 16, 2]
    cell = report.cells[3]
    assert math.log(max(cell.p_value, 1e-300)) == pytest.approx(
        max(math.log(18) - 3000 * cell.margin, math.log(1e-300))
    )


@pytest.mark.parametrize(("weight", "verdict"), [(1, "certified"), (0, "ignored")])
def test_whether_the_decoder_uses_z(weight, verdict):
    torch.manual_seed(0)
    x, condition = torch.randn(2, 1000, 2)

    def loss(z, rows):
        assert z.dtype == torch.float32 and z.shape == (len(rows), 2)
        return (weight * (z - 3 * condition[rows]) - x[rows]).square().sum(1)

    q, prior = Normal(3 * condition + x, 0.1), Normal(3 * condition, 1)
    for options in ({"prior": prior}, {"given": condition}):
        report = audit(q, decoder_loss=loss, **options)
        assert report.verdict == verdict and report.decoder.low <= 4 * weight <= report.decoder.high


def test_the_decoder_of_several_layers(random):
    x, index = random.normal(size=500), random.integers(7, 11, size=500)

    def loss(z, rows):
        assert (z["used"].shape, z["spare"].shape) == (rows.shape, rows.shape)
        return z["used"] != index[rows]

    report = audit({"spare": x}, std={"spare": 0.1}, indices={"used": index}, decoder_loss=loss)
    assert [part.verdict for part in report.parts.values()] == ["ignored", "certified"]
    assert report.parts["used"].decoder.rise == pytest.approx(0.75, abs=0.06)


@pytest.mark.parametrize(("copies", "jitter"), [(5, 0), (2, 0), (10, 0.05)])
def test_repeated_rows_certify_only_what_is_there(random, copies, jitter):
    rows = random.permutation(1000) // copies
    x, mu = (
        random.normal(size=(1000, d))[rows] + jitter * random.normal(size=(1000, d))
        for d in (10, 32)
    )
    report = audit(mu, logvar=-4.0, x=x)
    assert report.verdict == "not_certified" and report.test_groups == 500 // copies
    assert audit(x[:, :2], logvar=-4.0, x=x).verdict == "certified"


@pytest.mark.parametrize("memory", [0.9, 0.99])
def test_rows_in_time_order_certify_only_what_is_there(random, memory):
    series = lfilter(
        [math.sqrt(1 - memory**2)], [1, -memory], random.normal(size=(6000, 26)), axis=0
    )
    x, mu = series[:2000, :10], series[:2000, 10:]
    report = audit(
        mu, logvar=-2.0, x=x, labels={"sign": x[:, 0] > 0, "late": np.arange(2000) > 999}
    )
    assert report.verdict == "not_certified" and "blocks" in report.notes[0]
    for label in report.labels.values():
        assert label.result in ("not_found", "untestable") and label.independent == "blocks of rows"
    assert audit(series[:, :2], logvar=-4.0, x=series[:, :10]).verdict == "certified"


def test_rows_that_are_sorted_by_class_stay_independent():
    order = np.random.default_rng(0).permutation(len(MU))
    order = order[np.argsort(DIGITS[order], kind="stable")]
    for view in ({"x": IMAGES[order]}, {"labels": DIGITS[order]}):
        report = audit(MU[order], logvar=-1.0, **view)
        assert report.margin_z > 1 and report.test_groups is None


def test_data_frames_are_matched_by_their_index():
    names = [f"cell{i}" for i in range(len(MU))]
    mu, labels = pd.DataFrame(MU, names), pd.Series(DIGITS, names)
    plain, moved = (audit(mu, logvar=-1.0, labels=each) for each in (labels, labels.sort_index()))
    assert moved.tests == plain.tests and plain.margin_z > 1
    with pytest.raises(BadInput, match="another order"):
        audit(pd.DataFrame(MU), labels=pd.Series(DIGITS).sample(frac=1, random_state=0))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: np.column_stack([x, np.random.default_rng(0).normal(5e4, 2e4, len(x))]),
        lambda x: np.where(np.random.default_rng(0).random(x.shape) < 2e-4, -99999.5, x),
        lambda x: pd.DataFrame(x).convert_dtypes().join(pd.get_dummies(DIGITS, prefix="c")),
        lambda x: pd.DataFrame(x).assign(kind=np.array(list("abcdefghij"))[DIGITS]),
        lambda x: list(torch.tensor(x).split(128)),
        sparse.csc_matrix,
    ],
)
def test_inputs_as_they_come(change):
    assert audit(pd.DataFrame(MU).convert_dtypes(), logvar=-1.0, x=change(IMAGES)).margin_z > 1


def test_information_outside_the_largest_directions_of_x(random):
    x = random.normal(size=(2000, 200)) * np.r_[np.full(100, 3), np.ones(100)]
    assert audit(x[:, -8:], logvar=-6.0, x=x).margin_z > 0.8


def test_token_ids_and_strings(random):
    topic = random.integers(8, size=1000)
    tokens = random.permutation(1000).reshape(8, -1)[
        topic[:, None], random.integers(125, size=(1000, 32))
    ]
    strings = ["".join(chr(200 + token) for token in row[:12]) for row in tokens]
    for x in (tokens, strings):
        assert audit(3 * np.eye(8)[topic], logvar=-2.0, x=x).margin_z > 0.8
    assert audit(np.eye(8)[topic] / 100, logvar=0.0, x=strings).verdict == "collapsed"


def test_information_in_one_variance_of_many():
    logvar = np.zeros((len(MU), 64))
    logvar[:, -1] = np.where(DIGITS < 5, -6, 2)
    report = audit(0 * logvar, logvar, labels=DIGITS < 5)
    assert report.verdict == "certified" and report.margin_z > 0.4
    assert report.by_label()["labels"].idxmax() == 63


def test_a_standard_deviation_passed_as_logvar(random):
    with pytest.raises(BadInput, match="standard deviation"):
        audit(0.9 * random.normal(size=(200, 4)), np.full((200, 4), 0.4))
    assert "logvar is positive" in str(audit(MU / 20, 0 * MU + 0.01)).splitlines()[2]
    assert "swapped" in audit(MU / 100 - 1, MU).notes[0]


def test_one_variance_that_underflowed_changes_nothing():
    var = np.full(MU.shape, 0.37, np.float16)
    var[3, 2] = 0
    assert audit(MU / 100, var=var).verdict == "collapsed"


def test_stacked_batches():
    mu, x = MU[:1760] / 18, IMAGES[:1760]
    assert audit(mu, logvar=0.0, x=x).verdict == "collapsed"
    mu, x = mu.reshape(55, 32, -1), x.reshape(55, 32, -1)
    with pytest.raises(BadInput, match="55 stacked batches of 32"):
        audit(mu, logvar=0.0, x=x)
    assert audit(mu, logvar=0.0, x=x, mask=np.ones((55, 32))).information > 0.1


def test_advice_fits_the_cause():
    for report in (audit(MU, logvar=math.log(2e7)), audit(MU * 5000, logvar=0.0)):
        assert "diverged" in report.next_step and "KL weight" not in report.next_step
    with pytest.raises(BadInput, match="diverged"):
        audit(MU * np.nan, logvar=0.0)
    constant = audit(0 * MU + 0.003, labels=np.eye(10)[DIGITS])
    assert constant.verdict == "collapsed" and "order" not in constant.next_step
    codes = audit(indices=DIGITS > 4)
    assert "under 1 nat" in codes.next_step and "KL" not in codes.next_step


def test_the_callers_random_stream_and_arrays_are_left_alone(random):
    mu = torch.tensor(random.normal(size=(600, 300)))
    before, state = mu.clone(), torch.get_rng_state()
    audit(mu, std=1.0, x=mu, given=mu[:, :2], decoder_loss=lambda z, rows: z.zero_().sum(1))
    assert torch.equal(mu, before) and torch.equal(state, torch.get_rng_state())


def holds_nothing(report):
    assert report.information < 0.01 and max(report.information_by_dimension) < 0.02
    return report.verdict == "collapsed"


def test_a_prior_that_misses_a_constant_posterior_adds_nothing(random):
    logits = torch.tensor(random.normal(size=(2000, 4)))
    for report in [
        audit(Normal(0 * logits, 1.0), prior=Normal(logits / 2, 1.0)),
        audit(logits=0 * logits + torch.arange(4), prior=Categorical(logits=logits)),
        audit(indices=np.ones(2000, int), prior=Categorical(logits=logits)),
    ]:
        assert holds_nothing(report) and report.active_units == 0
    live = audit(random.normal(size=(2000, 4)) / 2, std=1, prior=Normal(2 * logits, 1.0))
    assert brackets(live, 2 * math.log(1.25)) == "certified"


def test_a_prior_that_misses_a_copied_condition_adds_nothing(random):
    state, style = torch.tensor(random.normal(size=(2, 2000, 4)))
    shared = {"std": 0.3, "prior": Normal(0.8 * state, 0.3), "given": state}
    assert holds_nothing(audit(state, **shared))
    assert brackets(audit(state + 0.3 * style, **shared), 2 * math.log(2)) == "certified"


@pytest.mark.parametrize("count", [26, 100, 250, 600])
def test_a_code_that_copies_one_of_many_classes(random, count):
    classes, codes = random.integers(count, size=5000), random.normal(size=(count, 4))
    assert holds_nothing(audit(codes[classes], -2.0, given=classes))
    assert holds_nothing(audit(indices=classes % 30, given=classes))


def test_copies_of_rows_are_no_copied_class(random):
    state, style = random.normal(size=(2, 500, 2))[:, np.arange(1500) % 500]
    assert brackets(audit(style, std=1, given=state, x=style), math.log(2)) == "certified"
    # With no x, these are also the codes of a dead latent on 500 classes whose embedding is given.
    report = audit(style, std=1, given=state)
    assert report.verdict == "not_certified" and "Pass x" in report.next_step
    assert report.lower_bound == 0 and report.upper_bound > math.log(2)
    assert "More rows" not in report.next_step and "explains most" not in str(report)


def test_stacked_batches_with_no_inputs(random):
    mu = 0.04 * random.normal(size=(30, 100, 8))
    with pytest.raises(BadInput, match="30 stacked batches of 100"):
        audit(list(torch.tensor(mu)), [torch.zeros(100, 8)] * 30)
    assert audit(mu.reshape(-1, 8), 0.0).verdict == "collapsed"
    steps = random.normal(size=(500, 16, 2))
    for honest in (steps, steps.cumsum(1) / 20, steps * np.eye(16, 1), steps[..., None] / 6):
        assert audit(honest, 0.0).verdict == "certified"
    assert audit(steps / 6, 0.0, groups=range(500)).verdict == "certified"


def test_a_small_std_passed_as_logvar(random):
    mu = random.normal(size=(2000, 4))
    with pytest.raises(BadInput, match="pass it as std"):
        audit(0.2 * mu, np.full_like(mu, 0.02))
    assert audit(0.2 * mu, var=math.exp(0.02)).verdict == "collapsed"
    assert audit(0.02 * mu, np.full_like(mu, 0.002)).verdict == "collapsed"


def test_labels_that_name_their_rows():
    named = pd.Series(DIGITS, [f"row {i}" for i in range(len(DIGITS))])
    expected = audit(MU, -2.0, labels={"a": DIGITS, "b": DIGITS}).tests
    assert audit(MU, -2.0, labels={"a": named, "b": named.iloc[::-1]}).tests == expected
    assert audit(MU, -2.0, labels={"a": named, "b": list(DIGITS)}).tests == expected
    layers, turned = {"top": pd.DataFrame(MU, named.index)}, named.iloc[::-1]
    assert audit(layers, -2.0, labels={"a": turned, "b": named}).tests == expected
    for short in (DIGITS[1:], named.iloc[1:]):
        with pytest.raises(BadInput, match="label 'b' has 1,796 rows"):
            audit(MU, -2.0, labels={"a": named, "b": short})


def test_a_label_with_a_missing_value_is_left_out():
    frame = pd.DataFrame({"digit": DIGITS, "age": pd.array([pd.NA, *DIGITS[1:]], "Int64")})
    report = audit(MU, -2.0, labels=frame)
    assert report.tests == audit(MU, -2.0, labels=frame[["digit"]]).tests
    assert "left out: label 'age'" in report.notes[0]
    with pytest.raises(BadInput, match="row 0"):
        audit(MU, -2.0, labels=frame[["age"]])


def test_arrow_tables():
    mu, labels = pa.table({str(d): MU[:, d] for d in range(8)}), {"digit": DIGITS}
    report, expected = audit(mu, -2.0, labels=pa.table(labels)), audit(MU, -2.0, labels=labels)
    assert report.margin_z == pytest.approx(expected.margin_z) and report.dimensions == 8


@pytest.mark.parametrize("classes", [26, 250])
def test_one_bit_beside_a_copied_class_gets_bounds_that_hold(classes):
    random = np.random.default_rng(0)
    given, bit = random.integers(classes, size=3000), random.integers(2, size=(3000, 1))
    report = audit(random.normal(size=(classes, 4))[given] + 3 * bit, -2.0, given=given)
    assert report.lower_bound <= np.log(2) + 0.01 and report.upper_bound >= np.log(2) - 0.01
