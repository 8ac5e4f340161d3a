"""The search for a remedy's dial, on curves whose answer is known."""

import math

import pytest

from tools.tune_remedies import Dial


def searched(dial, curve):
    runs = []
    value = dial.search(curve(dial.first), lambda value: runs.append(value) or curve(value), 3)
    assert len(runs) <= 3
    return value, [dial.first, *runs]


@pytest.mark.parametrize("first", [0.05, 0.2, 0.3, 1])
def test_it_lands_near_three_nats_where_the_dial_can(first):
    value, _ = searched(Dial("floor", first), lambda floor: 16 * floor)
    assert 16 * value == pytest.approx(3, abs=0.3)


@pytest.mark.parametrize("noise", [0, 0.01])
def test_collapsed_runs_do_not_turn_it_back(noise):
    def curve(floor):
        return max(noise * (1 - floor), 10 * (floor - 0.2))

    value, _ = searched(Dial("floor", 0.05), curve)
    assert curve(value) == pytest.approx(3, abs=0.4)


def test_after_an_overshoot_it_interpolates_even_with_no_runs_left():
    def curve(alpha):
        return 3 * alpha**2

    # 0.7 gives 1.47 nats, so the next run is 1.4. The line through both, in logarithms, is exact.
    assert searched(Dial("alpha", 0.7), curve) == (1, [0.7, 1.4, 1])
    assert Dial("alpha", 0.7).search(curve(0.7), curve, 1) == 1


def test_it_stops_at_the_end_of_the_dial():
    assert searched(Dial("ramp", 0.5, most=1), lambda ramp: 2 * ramp) == (1, [0.5, 1])


@pytest.mark.parametrize("power", [1, -1])
@pytest.mark.parametrize("first", [0.4, 0.6, 1, 1.5, 2.5])
def test_under_a_peak_that_is_too_low_it_climbs_and_keeps_its_best_run(first, power):
    def curve(gain):
        return 2.4 * math.exp(-(math.log(gain) ** 2) / 2)

    value, runs = searched(Dial("gain", first, power=power), curve)
    assert value == max(runs, key=curve)
    assert curve(value) > 2.3
