"""Compare what an attack recovers from a model with what it recovers from the references and from the original."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import hypot
from statistics import NormalDist, fmean, stdev

import torch

from otk.unlearn.audit.evidence import Evidence
from otk.unlearn.audit.intervals import NOT_RESOLVABLE, Estimate

FALSE_ALARM_RATE = 0.05
"""For all attacks on one model together."""
_EPSILON = 1e-6


@dataclass(frozen=True)
class Comparison:
    """One attack's `excess` on a model and its `gap` on the original, both over the mean of the references."""

    key: str
    evidence: Evidence
    excess: float
    excess_margin: float
    gap: float
    gap_margin: float
    reference_value: float | None
    original_value: float | None

    @property
    def is_informative(self) -> bool:
        """Whether the attack tells the original from the references."""
        return self.gap > self.gap_margin

    @property
    def power(self) -> float:
        return self.gap / self.gap_margin

    def exceeds(self, gap_fraction: float) -> bool:
        """Return whether the excess is above `gap_fraction` of the gap, whatever the noise."""
        return self.excess > gap_fraction * max(self.gap, 0) + _EPSILON


def compare_evidence(
    model: Mapping[str, Evidence], original: Mapping[str, Evidence], references: Sequence[Mapping[str, Evidence]]
) -> list[Comparison]:
    """Compare each attack that ran on all models. The margins have Bonferroni's correction for their number."""

    # The encoder inside a proxied model corresponds to the features of a plain network.
    def find_counterpart(evidence: Mapping[str, Evidence], key: str) -> Evidence | None:
        return evidence.get(key) or evidence.get(key.replace("encoder", "features"))

    comparisons = []
    for key, evidence in model.items():
        baseline = find_counterpart(original, key)
        retrained = [result for reference in references if (result := find_counterpart(reference, key))]
        if evidence.is_membership and not retrained:  # a single reference has no other to calibrate it
            retrained = [Evidence(0.5, torch.zeros(()), Estimate(0.5), True)]
        if baseline is None or not retrained:
            continue
        z_score = NormalDist().inv_cdf(1 - FALSE_ALARM_RATE / len(model))
        excess, gap = (_subtract_mean(item, retrained, z_score) for item in (evidence, baseline))
        reference_value = fmean(result.estimate.value or 0 for result in retrained)
        comparisons.append(Comparison(key, evidence, *excess, *gap, reference_value, baseline.estimate.value))
    return comparisons


def estimate_recovered_fraction(comparisons: Sequence[Comparison]) -> Estimate:
    """Return excess / gap, limited to [0, 1], of the informative attack with the highest lower bound."""
    if not (informative := [item for item in comparisons if item.is_informative]):
        return Estimate(note=NOT_RESOLVABLE)
    best = max(informative, key=lambda item: (item.excess - item.excess_margin) / item.gap)
    fractions = ((best.excess + sign * best.excess_margin) / best.gap for sign in (0, -1, 1))
    value, low, high = (min(1.0, max(0.0, fraction)) for fraction in fractions)
    return Estimate(value, low, high)


def _subtract_mean(evidence: Evidence, references: Sequence[Evidence], z_score: float) -> tuple[float, float]:
    """Return the strength of `evidence` minus the references' mean, and `z_score` times its standard error."""
    strengths = [reference.strength for reference in references]
    influences = torch.stack([reference.influences for reference in references]).mean(0)
    error = float((evidence.influences - influences).norm())
    if not evidence.is_membership:
        # How well a class can be read varies between training runs, which no resampling of the test samples shows.
        # A few references can agree by chance, so that variation is taken to be at least the sampling error.
        spread = stdev(strengths) * (1 + 1 / len(strengths)) ** 0.5 if len(strengths) > 1 else 0
        error = hypot(error, max(error, spread))
    return evidence.strength - fmean(strengths), z_score * error + _EPSILON
