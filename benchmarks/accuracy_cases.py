"""Posteriors whose information is known, for `accuracy`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import stats
from scipy.fft import idctn
from scipy.ndimage import gaussian_filter
from scipy.signal import fftconvolve
from scipy.special import entr, i0e, logsumexp, softmax

Arguments = dict[str, Any]
Random = np.random.Generator
ROWS, NOISE_ENTROPY = 10_000, math.log(2 * math.pi * math.e) / 2


@dataclass(frozen=True)
class Known:
    """The audit's `arguments`, the `truth` in nats, and the `source` that the encoder reads.

    Other estimators take no condition, so they get the latent with its effect taken out exactly.
    """

    arguments: Arguments
    truth: float
    source: Any
    unconditional: Arguments | None = None


def linear(nats: float, live: int, width: int, random: Random, offset: float = 0) -> Known:
    """`live` Gaussian dimensions of `width`, with z standard normal but for the `offset`."""
    source, noise = random.normal(size=(ROWS, live)), math.exp(-2 * nats / live)
    mu, var = np.zeros((ROWS, width)), np.ones((ROWS, width))
    mu[:, :live], var[:, :live] = math.sqrt(1 - noise) * source, noise
    return Known({"mu": mu + offset, "var": var}, nats, source)


def rotated(random: Random) -> Known:
    """Two sources, spread over eight dimensions."""
    source, weight = random.normal(size=(ROWS, 2)), np.sin(np.arange(16.0) ** 2).reshape(2, 8)
    truth = float(np.linalg.slogdet(np.eye(2) + weight @ weight.T / 0.25)[1] / 2)
    return Known({"mu": source @ weight, "std": 0.5}, truth, source)


def clusters(count: int, random: Random) -> Known:
    """Clusters on a line, twenty standard deviations apart."""
    source = random.integers(count, size=(ROWS, 1))
    return Known(
        {"mu": (source - (count - 1) / 2) * 3 / count, "std": 0.15 / count}, math.log(count), source
    )


def ring(random: Random, std: float = 0.04) -> Known:
    """Means on the unit circle. The entropy of z is an integral over its radius."""
    angle, radius = random.uniform(0, 2 * math.pi, (ROWS, 1)), np.linspace(0, 2, 20_001)
    density = (
        np.exp(-((radius - 1) ** 2) / (2 * std**2)) * i0e(radius / std**2) / (2 * math.pi * std**2)
    )
    entropy = np.trapezoid(2 * math.pi * radius * entr(density), radius)
    mu = np.column_stack([np.cos(angle), np.sin(angle)])
    return Known(
        {"mu": mu, "std": std}, float(entropy) - 2 * (NOISE_ENTROPY + math.log(std)), angle
    )


def independent(law: Any, width: int, random: Random, std: float = 0.3) -> Known:
    """Means drawn from `law` in each dimension. The entropy of z is found on a fine grid."""
    step = std / 20
    mass = np.diff(law.cdf(np.arange(-2000, 2000, step)))
    blurred = fftconvolve(mass, stats.norm.pdf(np.arange(-200, 201) * step, scale=std)).clip(0)
    each = float(entr(blurred).sum() * step) - NOISE_ENTROPY - math.log(std)
    mu = law.rvs(size=(ROWS, width), random_state=random)
    return Known({"mu": mu, "std": std}, width * each, mu)


def variances(random: Random) -> Known:
    """A mean of zero, and one of two variances."""
    source, grid = random.integers(2, size=(ROWS, 1)), np.linspace(-15, 15, 300_001)
    mixture = (stats.norm.pdf(grid, scale=0.05) + stats.norm.pdf(grid, scale=1.4)) / 2
    truth = np.trapezoid(entr(mixture), grid) - NOISE_ENTROPY - math.log(0.05 * 1.4) / 2
    return Known({"mu": 0.0 * source, "std": np.where(source, 1.4, 0.05)}, float(truth), source)


def categoricals(random: Random, count: int = 4) -> Known:
    """Variables of eight classes, each of which names its source four times in five."""
    source, table = random.integers(8, size=(ROWS, count)), 0.2 / 7 + np.eye(8) * (0.8 - 0.2 / 7)
    return Known({"probs": table[source]}, count * (math.log(8) - entr(table[0]).sum()), source)


def codebook(random: Random) -> Known:
    """One index among 512, with Zipf's frequencies."""
    shares = softmax(-np.log(np.arange(1, 513)))
    source = random.choice(512, (ROWS, 1), p=shares)
    return Known({"indices": source}, float(entr(shares).sum()), source)


def conditional(kind: str, random: Random, nats: float = 2, live: int = 2) -> Known:
    """Style, moved by a class, by a state, or by what a learned prior predicts."""
    style, state = linear(nats, live, 2 * live, random), random.normal(size=(ROWS, 6))
    classes, shift = random.integers(6, size=ROWS), state @ random.normal(size=(6, 2 * live))
    options: dict[str, tuple[Any, Arguments]] = {
        "class": (3 * state[classes, :4], {"given": classes}),
        "state": (shift, {"given": state}),
        "prior": (shift, {"prior": (shift, 0.0)}),
    }
    moved, told = options[kind]
    arguments = style.arguments | {"mu": style.arguments["mu"] + moved} | told
    return Known(arguments, style.truth, style.source, style.arguments)


def side_by_side(parts: list[Known]) -> Known:
    """Independent Gaussian latents as one."""
    mu = np.hstack([part.arguments["mu"] for part in parts])
    std = np.hstack(
        [np.full(part.arguments["mu"].shape[1], part.arguments["std"]) for part in parts]
    )
    source = np.hstack([part.source for part in parts])
    return Known({"mu": mu, "std": std}, sum(part.truth for part in parts), source)


def turned(case: Known, random: Random) -> Known:
    """A latent with equal noise in every direction, in a random basis."""
    mu = case.arguments["mu"]
    turn = stats.ortho_group.rvs(mu.shape[1], random_state=random)
    return Known(case.arguments | {"mu": mu @ turn}, case.truth, case.source)


def spectrum(nats: float, width: int, random: Random) -> Known:
    """Correlated Gaussian dimensions. The share of the k-th direction falls as 1/√k."""
    shares = np.arange(1, width + 1) ** -0.5
    source, each = random.normal(size=(ROWS, width)), nats * shares / shares.sum()
    mu = 0.1 * source * np.sqrt(np.expm1(2 * each))
    return turned(Known({"mu": mu, "std": 0.1}, nats, source), random)


def classes(count: int, width: int, random: Random) -> Known:
    """Gaussian classes, each with its own centre, six directions and noise."""
    centres, weights = random.normal(size=(count, width)), random.normal(size=(count, 6, width)) / 4
    stds = random.uniform(0.05, 0.15, count)
    covariances = weights.mT @ weights + stds[:, None, None] ** 2 * np.eye(width)
    chosen, style = random.integers(count, size=ROWS), random.normal(size=(ROWS, 6))
    mu, std = centres[chosen] + np.einsum("nk,nkd->nd", style, weights[chosen]), stds[chosen, None]
    z = mu + std * random.normal(size=mu.shape)
    parts = [
        stats.multivariate_normal(*pair).logpdf(z)
        for pair in zip(centres, covariances, strict=True)
    ]
    overlap = float((logsumexp(parts, 0) - np.array(parts)[chosen, np.arange(ROWS)]).mean())
    within = np.linalg.slogdet(covariances)[1] / 2 - width * np.log(stds)
    truth = float(within.mean()) + math.log(count) - overlap
    return Known({"mu": mu, "std": std}, truth, np.hstack([centres[chosen], style]))


class TwoPeaks:
    """The law of ±1 plus Gaussian noise, with the two methods that `independent` calls."""

    spread = 0.3

    def cdf(self, values: Any) -> Any:
        return sum(stats.norm.cdf(values, peak, self.spread) for peak in (-1, 1)) / 2

    def rvs(self, size: tuple[int, int], random_state: Random) -> Any:
        return random_state.normal(random_state.choice([-1, 1], size), self.spread)


def skewed(random: Random) -> Known:
    """Eight log-normal dimensions, and eight with two peaks."""
    return side_by_side(
        [independent(law, 8, random, 0.15) for law in (stats.lognorm(0.8), TwoPeaks())]
    )


def banana(random: Random, std: float = 0.1) -> Known:
    """A Gaussian in two dimensions, bent into a parabola. The entropy of z is found on a grid."""
    source, step, thickness = random.normal(size=(ROWS, 2)), std / 4, 0.3
    across, along = np.ogrid[-6:6:step, -3:20:step]
    density = stats.norm.pdf(across) * stats.norm.pdf(along, across**2 / 2, thickness)
    entropy = float(entr(gaussian_filter(density, std / step)).sum()) * step**2
    mu = np.column_stack([source[:, 0], source[:, 0] ** 2 / 2 + thickness * source[:, 1]])
    return Known({"mu": mu, "std": std}, entropy - 2 * (NOISE_ENTROPY + math.log(std)), source)


def sheet(sources: int, width: int, random: Random, std: float = 0.1) -> Known:
    """A random network's image of a Gaussian. The density of z comes from importance sampling."""
    inner = random.normal(size=(sources, 64)) / math.sqrt(sources)
    outer, bias = random.normal(size=(64, width)) / 5, random.normal(size=64) / 2

    def embed(source: Any) -> Any:
        return np.tanh(source @ inner + bias) @ outer

    def log_ratio(source: Any) -> float:
        z = embed(source) + std * random.normal(size=width)
        slope = (inner / np.cosh(source @ inner + bias) ** 2) @ outer / std
        covariance = np.linalg.inv(np.eye(sources) + slope @ slope.T)
        centre = source + covariance @ (slope @ (z - embed(source)) / std - source)
        proposal = stats.multivariate_t(centre, covariance, df=8, seed=random)
        tried = proposal.rvs(256)
        weights = stats.norm.logpdf(tried).sum(1) - proposal.logpdf(tried)
        weights -= ((z - embed(tried)) ** 2).sum(1) / (2 * std**2)
        return float(
            math.log(len(tried))
            - logsumexp(weights)
            - ((z - embed(source)) ** 2).sum() / (2 * std**2)
        )

    truth = float(np.mean([log_ratio(source) for source in random.normal(size=(2000, sources))]))
    source = random.normal(size=(ROWS, sources))
    return Known({"mu": embed(source), "std": std}, truth, source)


def field(nats: float, shape: tuple[int, int, int], random: Random) -> Known:
    """A smooth Gaussian field of (channels, height, width), which is independent by frequency."""
    channel, row, column = np.indices(shape)
    shares = 1 / (1 + channel) / (1 + (row**2 + column**2) / 9)
    source, each = random.normal(size=(ROWS, *shape)), nats * shares / shares.sum()
    mu = idctn(0.3 * source * np.sqrt(np.expm1(2 * each)), axes=(1, 2, 3), norm="ortho")
    return Known({"mu": mu, "std": 0.3}, nats, source.reshape(ROWS, -1))


def sparse_map(random: Random) -> Known:
    """A map of 2 × 8 × 8 activations, most of them near zero."""
    case = independent(stats.gamma(0.3, scale=1.5), 128, random)
    return Known(
        case.arguments | {"mu": case.source.reshape(ROWS, 2, 8, 8)}, case.truth, case.source
    )


def chain(steps: int, codes: int, random: Random) -> Known:
    """Codebook indices that follow a Markov chain, in which every code is equally common."""
    jumps = random.dirichlet(np.full(codes, 0.3))
    moves = random.choice(codes, (ROWS, steps), p=jumps)
    moves[:, 0] = random.integers(codes, size=ROWS)
    source = moves.cumsum(1) % codes
    return Known({"indices": source}, math.log(codes) + (steps - 1) * entr(jumps).sum(), source)


def laplace(width: int, random: Random, scale: float = 0.1) -> Known:
    """Gaussian locations under Laplace noise, as a torch distribution."""
    source, grid = random.normal(size=(ROWS, width)), np.arange(-15_000, 15_001) / 1000
    density = fftconvolve(stats.norm.pdf(grid), stats.laplace.pdf(grid, scale=scale) / 1000).clip(0)
    each = float(entr(density).sum()) / 1000 - math.log(2 * math.e * scale)
    q = torch.distributions.Laplace(torch.from_numpy(source), scale)
    return Known({"mu": q, "prior": torch.distributions.Normal(0.0, 1.0)}, width * each, source)


def styles(random: Random) -> Known:
    """Twenty nats of style, which each of six classes moves and turns in a way of its own."""
    style, given = spectrum(20, 16, random), random.integers(6, size=ROWS)
    turns, centres = stats.ortho_group.rvs(16, 6, random), 3 * random.normal(size=(6, 16))
    mu = centres[given] + np.einsum("nk,nkd->nd", style.arguments["mu"], turns[given])
    return Known({"mu": mu, "std": 0.1, "given": given}, style.truth, style.source, style.arguments)


SMALL: dict[str, Callable[[Random], Known]] = {
    "Collapsed, off the prior": partial(linear, 0, 2, 8, offset=0.5),
    "Gaussian, 0.2 nat": partial(linear, 0.2, 2, 8),
    "Gaussian, 3 nats": partial(linear, 3, 4, 8),
    "Gaussian, 6 nats": partial(linear, 6, 4, 8),
    "Gaussian, 6 nats in 16 dimensions": partial(linear, 6, 16, 16),
    "Gaussian, rotated": rotated,
    "5 clusters": partial(clusters, 5),
    "200 clusters": partial(clusters, 200),
    "Ring": ring,
    "Student's t, 3 degrees": partial(independent, stats.t(3), 2),
    "Log-normal": partial(independent, stats.lognorm(1), 3),
    "Variances alone": variances,
    "Categoricals": categoricals,
    "Codebook": codebook,
    "Given a class": partial(conditional, "class"),
    "Given a state": partial(conditional, "state"),
    "Learned prior": partial(conditional, "prior"),
}
LARGE: dict[str, Callable[[Random], Known]] = {
    "Linear, half unused": partial(linear, 10, 16, 32),
    "Linear, 32 dimensions": partial(spectrum, 40, 32),
    "Linear, 128 dimensions": partial(spectrum, 100, 128),
    "10 classes": partial(classes, 10, 20),
    "40 classes": partial(classes, 40, 16),
    "Skewed and two-peaked": skewed,
    "Skewed, rotated": lambda random: turned(
        independent(stats.lognorm(0.8), 12, random, 0.15), random
    ),
    "Heavy tails": partial(independent, stats.t(3), 12),
    "Laplace posterior": partial(laplace, 16),
    "16 noisy categoricals": partial(categoricals, count=16),
    "A chain of 24 codes": partial(chain, 24, 16),
    "Bent": lambda random: side_by_side([banana(random) for _ in range(6)]),
    "Smooth field, 4 × 16 × 16": partial(field, 80, (4, 16, 16)),
    "Sparse map, 2 × 8 × 8": sparse_map,
    "Styles, given a class": styles,
    "Styles, given a state": partial(conditional, "state", nats=24, live=12),
    "Styles, learned prior": partial(conditional, "prior", nats=24, live=12),
}
THIN: dict[str, Callable[[Random], Known]] = {
    "Five rings": lambda random: side_by_side([ring(random) for _ in range(5)]),
    "Sheet, 4 dimensions in 12": partial(sheet, 4, 12),
    "Sheet, 8 dimensions in 24": partial(sheet, 8, 24),
}
