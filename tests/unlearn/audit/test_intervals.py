"""The confidence intervals."""

import pytest
import torch

from otk.unlearn.audit.intervals import Estimate


@pytest.mark.parametrize("count", [0, 3, 40])
def test_proportion_bounds_solve_the_score_equation(count):
    estimate = Estimate.from_proportion(torch.arange(40) < count)
    assert estimate.low <= estimate.value == count / 40 <= estimate.high and estimate.low < estimate.high
    for bound in (estimate.low, estimate.high):
        assert (count / 40 - bound) ** 2 == pytest.approx(1.96**2 * bound * (1 - bound) / 40, abs=1e-5)


def test_block_intervals_cover_the_true_mean():
    means = [Estimate.from_statistic(torch.mean, torch.randn(200)) for _ in range(300)]
    assert sum(mean.low < 0 < mean.high for mean in means) / 300 == pytest.approx(0.95, abs=0.04)


def test_arithmetic_propagates_intervals_and_notes():
    first, second, undefined = Estimate(2, -1, 5), Estimate(10, 6, 14), Estimate(note="no shift")
    assert abs(first - second) == Estimate(8, 3, 13)
    assert abs(first) / second == Estimate(0.2, 0, 5 / 6)
    assert (second / abs(first)).note == "not resolvable"
    assert first - undefined == undefined / first == undefined
