"""Latents whose right answer is known, for the study of error rates in `audit_study`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.signal import lfilter

Arguments = dict[str, Any]
Random = np.random.Generator


def gaussian(random: Random) -> Arguments:
    return {"mu": random.normal(size=(200, 4)), "std": 0.5, "x": random.normal(size=(200, 6))}


def heavy_tailed(random: Random) -> Arguments:
    mu = random.standard_cauchy((200, 2))
    return {"mu": mu, "std": 0.5, "labels": random.integers(4, size=200)}


def unbalanced(random: Random) -> Arguments:
    labels = np.repeat([0, 1, 2], [188, 10, 2])
    return {"mu": random.normal(size=(200, 2)), "std": 0.5, "labels": labels}


def twenty_rows(random: Random) -> Arguments:
    return {"mu": random.normal(size=(20, 2)), "std": 0.5, "labels": np.arange(20) % 2}


def categorical(random: Random) -> Arguments:
    return {"logits": 2 * random.normal(size=(200, 3)), "labels": random.integers(3, size=200)}


def grouped(random: Random) -> Arguments:
    """Twenty groups of unequal size. Each has one label, and codes around a centre of its own."""
    groups = random.permutation(np.repeat(np.arange(20), random.integers(2, 30, size=20)))
    mu = random.normal(size=(20, 2))[groups] + 0.1 * random.normal(size=(len(groups), 2))
    labels = random.permutation(np.arange(20) % 2)[groups]
    return {"mu": mu, "std": 0.1, "labels": labels, "groups": groups}


def groups_withheld(random: Random) -> Arguments:
    """The same rows, with nothing to show that they are dependent. No guarantee covers this."""
    return grouped(random) | {"groups": None}


def repeats(random: Random, jitter: float = 0) -> Arguments:
    """Sixty rows, five times each, in a random order."""
    rows = random.permutation(300) % 60
    mu, x = random.normal(size=(2, 60, 8))[:, rows] + jitter * random.normal(size=(2, 300, 8))
    return {"mu": mu, "std": 0.1, "x": x}


def time_order(memory: float, random: Random) -> Arguments:
    """Two unrelated autoregressive series."""
    mu, x = lfilter([1], [1, -memory], random.normal(size=(2, 900, 2)), axis=1)[:, 500:]
    return {"mu": mu / mu.std(), "std": 0.1, "x": x}


def copied_class(random: Random) -> Arguments:
    """z and x both follow a class. The encoder's own noise keeps z from being called collapsed."""
    classes, centres = random.integers(4, size=300), 2 * random.normal(size=(2, 4, 2))
    mu, x = centres[:, classes] + random.normal(size=(2, 300, 2)) * (1 + classes[:, None]) / 3
    return {"mu": mu, "std": 0.3, "x": x, "given": classes}


def copied_state(random: Random) -> Arguments:
    """The same, for a continuous condition that acts linearly."""
    state = random.normal(size=(300, 4))
    mu, x = state @ random.normal(size=(2, 4, 2)) + random.normal(size=(2, 300, 2)) / 2
    return {"mu": mu, "std": 0.3, "x": x, "given": state}


def network(state: Any, width: int, random: Random) -> Any:
    weight = random.normal(size=(state.shape[1], 32)) / math.sqrt(state.shape[1])
    return (
        np.tanh(state @ weight + random.normal(size=32) / 2) @ random.normal(size=(32, width)) / 4
    )


def copied_by_network(random: Random, with_x: bool = True) -> Arguments:
    """z is a random network of the condition, and x is another one plus noise."""
    state = random.normal(size=(400, 4))
    x = network(state, 6, random) + random.normal(size=(400, 6)) / 2
    return {"mu": network(state, 2, random), "std": 0.3, "given": state, "x": x if with_x else None}


def copied_prior(random: Random) -> Arguments:
    """The posterior is a learned prior, which x follows too, plus the encoder's own noise."""
    arguments, prior = gaussian(random), 2 * random.normal(size=(200, 2))
    mu, x = prior + arguments["mu"][:, :2] / 2, arguments["x"] + np.tile(prior, 3)
    return {"mu": mu, "std": 0.5, "prior": (prior, math.log(0.25)), "x": x}


def copied_class_and_number(classes: int, random: Random, with_x: bool = True) -> Arguments:
    """z and x follow a numbered class and an age. Without x, z has no variation of its own."""
    donor, age = random.integers(classes, size=600), random.normal(size=(600, 1))
    mu, x = 2 * random.normal(size=(2, classes, 2))[:, donor] + age * random.normal(size=(2, 1, 2))
    given = np.column_stack([donor, 50 + 10 * age])
    if not with_x:
        return {"mu": mu, "std": 0.5, "given": given}
    mu, x = mu + random.normal(size=(600, 2)) / 3, x + random.normal(size=(600, 2))
    return {"mu": mu, "std": 0.5, "given": given, "x": x}


def copied_class_repeated(random: Random) -> Arguments:
    """A hundred classes of two distinct rows, each three times."""
    donor, rows = np.arange(200) // 2, random.permutation(600) % 200
    mu, x = 2 * random.normal(size=(2, 100, 2))[:, donor] + random.normal(size=(2, 200, 2)) / 3
    return {"mu": mu[rows], "std": 0.5, "given": donor[rows], "x": x[rows]}


def copied_embedding(random: Random, with_x: bool = True) -> Arguments:
    """The condition is an embedding of 200 classes, which z and x follow."""
    donor = random.integers(200, size=600)
    given, mu, x = 2 * random.normal(size=(3, 200, 2))[:, donor]
    x = x + random.normal(size=(600, 2))
    return {"mu": mu, "std": 0.5, "given": given, "x": x if with_x else None}


def common_code(random: Random) -> Arguments:
    """Nine codes in ten are one and the same. The inputs all differ."""
    mu = random.normal(size=(200, 2))[random.permutation(np.maximum(np.arange(200), 179))]
    return {"mu": mu, "std": 0.5, "x": random.normal(size=(200, 6))}


def laplace(random: Random) -> Arguments:
    q = torch.distributions.Laplace(torch.tensor(random.normal(size=(200, 2))), 0.5)
    return {"mu": q, "x": random.normal(size=(200, 6))}


def corrected_batch(told: str, random: Random) -> Arguments:
    """A healthy z with nothing of the batch, which is the label and is also `told`."""
    batch = random.integers(4, size=200)
    return {"mu": random.normal(size=(200, 2)), "std": 0.5, "labels": batch, told: batch}


def sorted_drift(memory: float, random: Random) -> Arguments:
    """Rows sorted by a label of four classes, and a code that drifts with no regard to it."""
    return time_order(memory, random) | {"x": None, "labels": np.arange(400) // 100}


NULLS: dict[str, Callable[[Random], Arguments]] = {
    "gaussian": gaussian,
    "heavy_tailed": heavy_tailed,
    "unbalanced": unbalanced,
    "twenty_rows": twenty_rows,
    "categorical": categorical,
    "grouped": grouped,
    "repeats": repeats,
    "augmented": partial(repeats, jitter=0.05),
    "time_order": partial(time_order, 0.9),
    "slow_drift": partial(time_order, 0.995),
    "copied_class": copied_class,
    "copied_state": copied_state,
    "copied_by_network": copied_by_network,
    "copied_by_network_no_x": partial(copied_by_network, with_x=False),
    "copied_prior": copied_prior,
    "class_and_number_30": partial(copied_class_and_number, 30),
    "class_and_number_200": partial(copied_class_and_number, 200),
    "class_and_number_no_x": partial(copied_class_and_number, 200, with_x=False),
    "copied_class_repeated": copied_class_repeated,
    "embedding": copied_embedding,
    "embedding_no_x": partial(copied_embedding, with_x=False),
    "common_code": common_code,
    "laplace": laplace,
    "batch_given": partial(corrected_batch, "given"),
    "batch_grouped": partial(corrected_batch, "groups"),
    "sorted_time_order": partial(sorted_drift, 0.9),
    "sorted_slow_drift": partial(sorted_drift, 0.995),
    "groups_withheld": groups_withheld,
}


def just_over(rows: int, random: Random) -> Arguments:
    """One Gaussian dimension with 0.105 nat."""
    return {"mu": random.normal(size=(rows, 1)) * math.sqrt(math.expm1(0.21)), "std": 1}


def just_over_categorical(random: Random) -> Arguments:
    """A bit that agrees with its source 73 times in 100, which is 0.110 nat."""
    return {"probs": np.array([[0.73, 0.27], [0.27, 0.73]])[random.integers(2, size=100)]}


def rare_rows(share: float, random: Random) -> Arguments:
    """Each of 400 rows is informative with chance `share`. z is standard normal, with 0.22 nat."""
    rare, noise = random.random((400, 1)) < share, math.exp(-0.055 / share)
    mu = rare * random.normal(size=(400, 8)) * math.sqrt(1 - noise)
    return {"mu": mu, "var": np.where(rare, noise, 1)}


SLIGHT: dict[str, Callable[[Random], Arguments]] = {
    "just_over_30": partial(just_over, 30),
    "just_over_100": partial(just_over, 100),
    "just_over_1000": partial(just_over, 1000),
    "just_over_categorical": just_over_categorical,
    "rare_8": partial(rare_rows, 0.02),
    "rare_4": partial(rare_rows, 0.01),
    "rare_2": partial(rare_rows, 0.005),
}
