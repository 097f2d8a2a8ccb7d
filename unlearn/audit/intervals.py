"""Metric values with 95 % confidence intervals, which cover sampling error. The ceiling shows training variance."""

__lazy_modules__ = ["scipy.stats"]

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import hypot, sqrt
from typing import Self

import torch
from scipy.stats import binomtest
from torch import Tensor

from otk.metrics import true_positive_rate

NOT_RESOLVABLE = "not resolvable"
_BLOCK_COUNT, _MIN_BLOCK_SIZE = 8, 4
_T_QUANTILE = 2.365  # Student's t with _BLOCK_COUNT - 1 degrees of freedom


@dataclass(frozen=True)
class Estimate:
    """A metric's value and interval, or a `note` on why it is undefined. Arithmetic assumes independent errors."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    note: str = ""

    @property
    def margin(self) -> float:
        """Half the width of the interval, or 0 if there is none."""
        return 0.0 if self.low is None or self.high is None else (self.high - self.low) / 2

    @classmethod
    def from_proportion(cls, outcomes: Tensor) -> Self:
        """Estimate the fraction of true values, with Wilson's interval."""
        count, total = int(outcomes.sum()), len(outcomes)
        return cls(count / total, *_compute_wilson_interval(count, total)) if total else cls(note="no such samples")

    @classmethod
    def from_statistic(cls, statistic: Callable[..., Tensor], *columns: Tensor) -> Self:
        """Estimate any statistic of rows, with an interval from its variance over disjoint blocks of rows."""
        blocks = torch.randperm(len(columns[0]), generator=torch.Generator().manual_seed(0)).tensor_split(_BLOCK_COUNT)
        value = None
        try:
            value = float(statistic(*columns))
            if len(blocks[-1]) < _MIN_BLOCK_SIZE:
                return cls(value)
            block_values = torch.stack([statistic(*(column[block] for column in columns)) for block in blocks])
        except ValueError as error:
            return cls(note=str(error)) if value is None else cls(value)
        margin = _T_QUANTILE * float(block_values.std()) / sqrt(_BLOCK_COUNT)
        return cls(value, value - margin, value + margin)

    def __sub__(self, other: Self) -> Self:
        if self.value is None or other.value is None:
            return self if self.value is None else other
        value, margin = self.value - other.value, hypot(self.margin, other.margin)
        return type(self)(value, value - margin, value + margin)

    def __abs__(self) -> Self:
        if self.value is None:
            return self
        return type(self)(abs(self.value), max(0.0, abs(self.value) - self.margin), abs(self.value) + self.margin)

    def __truediv__(self, divisor: Self) -> Self:
        """Divide two non-negative estimates, unless the divisor's interval includes 0."""
        if self.value is None or divisor.value is None:
            return self if self.value is None else divisor
        if (min_divisor := divisor.value if divisor.low is None else divisor.low) <= 0:
            return type(self)(note=NOT_RESOLVABLE)
        ratio, max_divisor = self.value / divisor.value, divisor.high or divisor.value
        return type(self)(ratio, self.low and self.low / max_divisor, self.high and self.high / min_divisor)


Estimates = dict[str, Estimate]


def estimate_true_positive_rates(scores: Tensor, is_member: Tensor) -> Estimates:
    """Estimate the true positive rates at 1 % and 0.1 % false positives, if there are enough non-members."""
    results = {}
    for key, rate in (("tpr_1", 0.01), ("tpr_01", 0.001)):
        results[key] = Estimate(note="too few unseen samples")
        if (~is_member).sum() * rate >= 1:
            statistic = partial(true_positive_rate, false_positive_rate=rate)
            results[key] = Estimate.from_statistic(statistic, scores, is_member)
    return results


def _compute_wilson_interval(count: int, total: int) -> tuple[float, float]:
    """Combine two one-sided bounds, because a two-sided test spends several times as long on its unused p-value."""
    lower, upper = (binomtest(count, total, alternative=side) for side in ("greater", "less"))
    return float(lower.proportion_ci(0.975, "wilson").low), float(upper.proportion_ci(0.975, "wilson").high)
