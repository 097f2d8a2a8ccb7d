"""Per-sample membership attacks that subtract each sample's difficulty, as models trained without it show it.

Reference tensors have one row per sample and one column per reference model. A higher score means "member".
"""

from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from otk.metrics.base import SampleMetric, check_same_length
from otk.metrics.leakage import membership_auc, true_positive_rate

CalibratedAttackName = Literal["calibrated", "rmia", "lira"]
MAX_MARGIN = 1e3
"""Bounds the margins, so that a masked logit gives a finite score."""
MIN_PER_SAMPLE_VARIANCE_COUNT = 64
"""With fewer shadow models, LiRA pools the variance over the samples (Carlini et al. 2022)."""


def label_margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute log(p / (1 - p)) in float64, where p is the probability of each sample's label.

    >>> round(float(label_margins(torch.tensor([[2.0, 0.5]]), torch.tensor([0]))), 6)
    1.5
    """
    check_same_length(logits, labels)
    logits, is_label = logits.double(), F.one_hot(labels.long(), logits.shape[1]).bool()
    margins = logits.masked_fill(~is_label, 0).sum(1) - logits.masked_fill(is_label, -torch.inf).logsumexp(1)
    return margins.nan_to_num().clamp(-MAX_MARGIN, MAX_MARGIN)


def calibrated_scores(margins: Tensor, reference_margins: Tensor, population: Tensor) -> Tensor:
    """Subtract from `margins` their quadratic regression on the references' mean, fitted on the mask `population`.

    The regression absorbs a different scale or offset of the logits, such as another optimizer gives.
    """
    difficulty = reference_margins.double().mean(1)
    difficulty = (difficulty - difficulty.mean()) / difficulty.std().clamp(min=1e-12)
    design = torch.stack([torch.ones_like(difficulty), difficulty, difficulty.square()], 1)
    return margins - design @ (torch.linalg.pinv(design[population]) @ margins[population].double())


def rmia_scores(probabilities: Tensor, reference_probabilities: Tensor, population: Tensor, a: float = 0.3) -> Tensor:
    """Compute offline RMIA (Zarifzadeh et al. 2024): the fraction of `population` with a lower likelihood ratio.

    Args:
        probabilities: The probability that the audited model gives each sample's label.
        reference_probabilities: The same from models that never saw the samples.
        population: A mask of the samples that no model was trained on.
        a: The slope with which a member's probability is approximated from a non-member's.
    """
    ratios = probabilities.double() / ((1 + a) / 2 * reference_probabilities.double().mean(1) + (1 - a) / 2)
    return torch.searchsorted(ratios[population].sort().values, ratios).double() / population.sum()


def lira_scores(margins: Tensor, out_margins: Tensor) -> Tensor:
    """Compute offline LiRA (Carlini et al. 2022), as the z-score of `margins` among at least two `out_margins`."""
    mean, std = _fit_gaussians(out_margins)
    return (margins - mean) / std


def ulira_scores(margins: Tensor, unlearned_margins: Tensor, out_margins: Tensor) -> Tensor:
    """Compute U-LiRA (Hayes et al. 2025): the log likelihood ratio of "trained, then unlearned" against "never seen".

    Args:
        margins: The audited model's `label_margins`.
        unlearned_margins: Those of shadow models that were trained on the sample, and then unlearned it.
        out_margins: Those of shadow models that never saw it.
    """
    unlearned, out = (
        torch.distributions.Normal(*_fit_gaussians(shadow)) for shadow in (unlearned_margins, out_margins)
    )
    return unlearned.log_prob(margins) - out.log_prob(margins)


def score_membership(
    margins: Tensor,
    reference_margins: Tensor,
    member: Tensor,
    attack: CalibratedAttackName,
    hardest_fraction: float = 1,
) -> tuple[Tensor, Tensor]:
    """Return an attack's scores, and the indices of the `hardest_fraction` of the samples for the references."""
    check_same_length(margins, reference_margins, member)
    if attack == "rmia":
        scores = rmia_scores(margins.double().sigmoid(), reference_margins.double().sigmoid(), ~member.bool())
    elif attack == "lira":
        scores = lira_scores(margins, reference_margins)
    else:
        scores = calibrated_scores(margins, reference_margins, ~member.bool())
    return scores, reference_margins.double().mean(1).argsort(stable=True)[: round(hardest_fraction * len(scores))]


def calibrated_attack(
    margins: Tensor,
    reference_margins: Tensor,
    member: Tensor,
    attack: CalibratedAttackName = "calibrated",
    hardest_fraction: float = 1,
    false_positive_rate: float | None = None,
) -> Tensor:
    """Compute an attack's AUC or, given `false_positive_rate`, its true positive rate.

    Args:
        margins: The audited model's `label_margins` on forget samples and on test samples.
        reference_margins: Those of models that saw none of these samples.
        member: A mask of the forget samples.
        attack: Selects `calibrated_scores`, `rmia_scores` or `lira_scores`.
        hardest_fraction: Evaluate on this fraction of the samples, those with the lowest reference margins.
        false_positive_rate: The largest fraction of the test samples that may be called members.
    """
    scores, indices = score_membership(margins, reference_margins, member, attack, hardest_fraction)
    if false_positive_rate is None:
        return membership_auc(scores[indices], member[indices])
    return true_positive_rate(scores[indices], member[indices], false_positive_rate)


class CalibratedAttack(SampleMetric):
    """See `calibrated_attack`."""

    state_ndims: ClassVar = {"index": 1, "margins": 1, "reference_margins": 2, "member": 1}

    def __init__(
        self,
        attack: CalibratedAttackName = "calibrated",
        hardest_fraction: float = 1,
        false_positive_rate: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.options = attack, hardest_fraction, false_positive_rate

    def update(self, margins: Tensor, reference_margins: Tensor, member: Tensor, index: Tensor) -> None:
        self._append_samples(index, margins, reference_margins, member)

    def compute(self) -> Tensor:
        margins, reference_margins, member = self._get_columns()
        return calibrated_attack(margins, reference_margins, member, *self.options)


class ULiRA(SampleMetric):
    """The AUC of `ulira_scores` between the samples in the mask `member` and the others."""

    state_ndims: ClassVar = {"index": 1, "margins": 1, "unlearned_margins": 2, "out_margins": 2, "member": 1}

    def update(
        self, margins: Tensor, unlearned_margins: Tensor, out_margins: Tensor, member: Tensor, index: Tensor
    ) -> None:
        self._append_samples(index, margins, unlearned_margins, out_margins, member)

    def compute(self) -> Tensor:
        margins, unlearned_margins, out_margins, member = self._get_columns()
        return membership_auc(ulira_scores(margins, unlearned_margins, out_margins), member)


def _fit_gaussians(shadow_margins: Tensor) -> tuple[Tensor, Tensor]:
    if (model_count := shadow_margins.shape[1]) < 2:
        raise ValueError(f"LiRA needs at least 2 shadow models, got {model_count}.")
    variances, means = torch.var_mean(shadow_margins.double(), 1)
    variances = variances if model_count >= MIN_PER_SAMPLE_VARIANCE_COUNT else variances.mean()
    return means, variances.sqrt().clamp(min=1e-12)
