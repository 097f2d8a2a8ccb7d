"""Summaries of an attack: the remaining leakage, and how well a score separates members from non-members."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from otk.metrics.base import FixedDtypeMetric, SampleMetric, Scalar, check_same_length


def leakage_ratio[T: Scalar](unlearned: T, original: T, reference: T) -> T:
    """Compute ρ from three attack success rates: 0 at the reference's rate, and 1 as far from it as the original's.

    >>> float(leakage_ratio(torch.tensor(0.5), torch.tensor(0.75), torch.tensor(0.25)))
    0.5
    """
    if original == reference:
        raise ValueError(f"`original` and `reference` are both {original}, so ρ is undefined.")
    return abs(unlearned - reference) / abs(original - reference)


def membership_auc(scores: Tensor, member: Tensor) -> Tensor:
    """Compute the probability that a member scores higher than a non-member. Ties count half, and 0.5 is chance."""
    fpr, tpr = _compute_roc_curve(scores, member)
    return torch.trapezoid(tpr, fpr)


def true_positive_rate(scores: Tensor, member: Tensor, false_positive_rate: float = 0.01) -> Tensor:
    """Compute the highest true positive rate of any threshold that does not exceed `false_positive_rate`."""
    fpr, tpr = _compute_roc_curve(scores, member)
    return tpr[fpr <= false_positive_rate].max()


class LeakageRatio(FixedDtypeMetric):
    """See `leakage_ratio`. Update it with the results of `attack_calls` for the three models."""

    higher_is_better = False
    positive_counts: Tensor
    sample_counts: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name in ("positive_counts", "sample_counts"):
            self.add_state(name, torch.zeros(3, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, unlearned: Tensor, original: Tensor, reference: Tensor) -> None:
        for index, predictions in enumerate((unlearned, original, reference)):
            self.positive_counts[index] += predictions.sum()
            self.sample_counts[index] += predictions.numel()

    def compute(self) -> Tensor:
        if not self.sample_counts.all():
            raise ValueError(f"LeakageRatio has no samples of a model: the counts are {self.sample_counts.tolist()}.")
        return leakage_ratio(*self.positive_counts / self.sample_counts)


class MembershipAUC(SampleMetric):
    """See `membership_auc`."""

    state_ndims: ClassVar = {"index": 1, "scores": 1, "member": 1}

    def update(self, scores: Tensor, member: Tensor, index: Tensor) -> None:
        self._append_samples(index, scores, member)

    def compute(self) -> Tensor:
        return membership_auc(*self._get_columns())


class TruePositiveRate(MembershipAUC):
    """See `true_positive_rate`."""

    def __init__(self, false_positive_rate: float = 0.01, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.false_positive_rate = false_positive_rate

    def compute(self) -> Tensor:
        scores, member = self._get_columns()
        return true_positive_rate(scores, member, self.false_positive_rate)


def _compute_roc_curve(scores: Tensor, member: Tensor) -> tuple[Tensor, Tensor]:
    """Return the false and true positive rates. torchmetrics applies a sigmoid, which turns large scores into ties."""
    check_same_length(scores, member)
    member = member.bool()
    if member.all() or not member.any() or scores.isnan().any():
        raise ValueError("`member` must contain both true and false values, and `scores` must not contain NaN.")
    thresholds, ranks = (-scores).unique(return_inverse=True)
    histograms = ((ranks[mask] + 1).bincount(minlength=len(thresholds) + 1) for mask in (~member, member))
    false_positives, true_positives = (histogram.cumsum(0).double() for histogram in histograms)
    return false_positives / false_positives[-1], true_positives / true_positives[-1]
