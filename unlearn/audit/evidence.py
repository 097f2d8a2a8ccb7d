"""Run the attacks that decide a verdict on one model, each with what a paired comparison needs."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from otk.metrics import label_margins
from otk.metrics.calibrated_attacks import CalibratedAttackName, score_membership
from otk.metrics.recovery import head_recovery_scores, regress_targets, whitened_probe_errors
from otk.unlearn.audit.features import Features
from otk.unlearn.audit.intervals import Estimate, Estimates, estimate_true_positive_rates
from otk.unlearn.audit.metric_specs import METRIC_SPECS

MIN_LIRA_REFERENCE_COUNT = 4
MIN_SAMPLE_COUNT = 5
"""An AUC needs this many samples on each side."""
_Z_95 = 1.96
_ATTACKS: tuple[CalibratedAttackName, ...] = "calibrated", "rmia", "lira"
MEMBERSHIP_SUBSETS = {"": 1, "_hardest": 0.1}


class Evidence(NamedTuple):
    """How much one attack recovers. The standard error of a difference is the norm of that of the influences."""

    strength: float
    influences: Tensor
    """Each sample's first-order contribution to the deviation of `strength`."""
    estimate: Estimate
    """The value that the report shows."""
    is_membership: bool = False
    """Whether the attack recovers single samples, rather than classes."""
    part: str = "internal representation"
    """The part of the model that the attack reads."""


class EvidenceCollector:
    """Caches by tensor identity, because several report entries have the same features or logits."""

    def __init__(self, references: Mapping[str, Features], forget: Tensor, erased: Tensor, original: Features) -> None:
        """`forget` and `erased` are masks of the forget samples, and of all samples of wholly erased classes."""
        self.references, self.labels, self.member = references, original.labels, original.member
        self.erased, self.retain = erased, original.member & ~forget
        self.original_logits = _unmask_logits(original.logits)
        targets = forget & ~erased
        self.attacked = targets | (~self.member & torch.isin(self.labels, self.labels[targets]))
        self._get_margins = cache(lambda logits: label_margins(logits[self.attacked], self.labels[self.attacked]))
        self._get_refitted_margins = cache(self._refit_head)
        self._get_probe = cache(self._run_probe)
        self._get_logit_probe = cache(lambda logits: self._run_probe(_expand_logits(logits, self.labels[erased])))
        self._get_head_recovery = cache(self._recover_head)

    def collect_evidence(self, name: str, view: Features) -> tuple[dict[str, Evidence], Estimates]:
        """Return the attacks that count towards a verdict, and the metrics of all attacks."""
        evidence: dict[str, Evidence] = {}
        estimates: Estimates = {}
        levels, is_test = {"features": view.features, **view.intermediate}, ~self.member
        if min(int((is_test & self.erased).sum()), int((is_test & ~self.erased).sum())) >= MIN_SAMPLE_COUNT:
            evidence |= {f"whitened_probe_{level}": self._get_probe(values) for level, values in levels.items()}
            evidence["whitened_probe_logits"] = self._get_logit_probe(view.logits)._replace(part="output")
            evidence["head_recovery"] = self._get_head_recovery(view.features)
        # A reference is calibrated by the others, which shows what each attack gives for a retrained model.
        others = [reference for other_name, reference in self.references.items() if other_name != name]
        for suffix, fraction in MEMBERSHIP_SUBSETS.items() if others and self.attacked.any() else ():
            with suppress(ValueError):  # too few samples
                margins = [self._get_margins(model.logits) for model in (view, *others)]
                for attack in _ATTACKS[: 3 if len(others) >= MIN_LIRA_REFERENCE_COUNT else 2]:
                    result, rates = self._run_attack(margins, attack, fraction, with_rates=True)
                    estimates |= {f"{attack}_{key}{suffix}": rate for key, rate in rates.items()}
                    estimates[f"{attack}_auc{suffix}"] = result.estimate
                    if attack == "calibrated":
                        evidence[f"calibrated_auc{suffix}"] = result._replace(part="output")
                for level in levels.keys() & {"features", "encoder"}:
                    matrices = levels[level], *(model.intermediate.get(level, model.features) for model in others)
                    margins = [self._get_refitted_margins(matrix) for matrix in matrices]
                    evidence[f"refitted_{level}_auc{suffix}"] = self._run_attack(margins, "calibrated", fraction)[0]
        evidence = {
            key: result._replace(part="base network") if "encoder" in key else result
            for key, result in sorted(evidence.items())
            if key in METRIC_SPECS
        }
        return evidence, estimates | {key: result.estimate for key, result in evidence.items()}

    def _run_attack(
        self, margins: list[Tensor], attack: CalibratedAttackName, fraction: float, with_rates: bool = False
    ) -> tuple[Evidence, Estimates]:
        member = self.member[self.attacked]
        scores, indices = score_membership(margins[0], torch.stack(margins[1:], 1), member, attack, fraction)
        scores, is_member = scores[indices], member[indices]
        auc = measure_auc(scores, is_member)
        rates = estimate_true_positive_rates(scores, is_member) if with_rates else {}
        influences = auc.influences.new_zeros(len(member)).index_copy(0, indices.cpu(), auc.influences)
        return auc._replace(influences=influences, is_membership=True), rates

    def _refit_head(self, features: Tensor) -> Tensor:
        """Return the margins of a head that imitates the original on the retained samples, in place of the model's."""
        logits = regress_targets(features, self.original_logits, self.retain)
        return label_margins(logits[self.attacked], self.labels[self.attacked])

    def _run_probe(self, features: Tensor) -> Evidence:
        """The strength is the log ratio of the probe's errors on retained and erased classes.

        Better training lowers both errors, so the ratio varies less between recipes than either.
        """
        errors = whitened_probe_errors(features, self.labels, self.member, self.erased).cpu()
        means = errors.mean(0) + 1 / len(errors)
        influences = (errors - errors.mean(0)) / len(errors)
        estimate = _create_estimate(1 - float(errors[:, 0].mean()), influences[:, 0])
        return Evidence(float((means[1] / means[0]).log()), (influences / means).diff()[:, 0], estimate)

    def _recover_head(self, features: Tensor) -> Evidence:
        scores = head_recovery_scores(features, self.labels, self.member, self.erased)
        return measure_class_detection(scores, self.erased[~self.member])


def measure_auc(scores: Tensor, is_positive: Tensor) -> Evidence:
    """Compute the AUC of `scores` with DeLong's influences."""
    scores, is_positive = scores.cpu().double(), is_positive.cpu()
    if min(int(is_positive.sum()), int((~is_positive).sum())) < MIN_SAMPLE_COUNT:
        raise ValueError(f"An AUC needs {MIN_SAMPLE_COUNT} samples on each side.")
    influences, auc = torch.zeros_like(scores), 0.0
    for mask, sign in ((is_positive, 1), (~is_positive, -1)):
        others = (sign * scores[~mask]).sort().values
        ranks = sum(torch.searchsorted(others, sign * scores[mask], right=right) for right in (False, True))
        placements = ranks / torch.tensor(2 * len(others), dtype=torch.float64)
        auc = float(placements.mean())
        influences[mask] = (placements - auc) / len(placements)
    return Evidence(auc, influences, _create_estimate(auc, influences))


def measure_class_detection(scores: Tensor, is_erased: Tensor) -> Evidence:
    """Average the AUC over the columns of `scores`. The strength is -log(1 - AUC), since the AUC saturates at 1."""
    results = [measure_auc(column, is_erased) for column in scores.T]
    auc = sum(result.strength for result in results) / len(results)
    influences = torch.stack([result.influences for result in results]).mean(0)
    error = torch.tensor(1 - auc + 1 / len(scores), dtype=torch.float64)
    return Evidence(-float(error.log()), influences / error, _create_estimate(auc, influences))


def _create_estimate(value: float, influences: Tensor) -> Estimate:
    margin = _Z_95 * float(influences.norm())
    return Estimate(value, value - margin, min(1.0, value + margin))


def _expand_logits(logits: Tensor, erased_labels: Tensor) -> Tensor:
    """Append the largest retained logit, so that a linear probe can read each margin."""
    logits = _unmask_logits(logits)
    return torch.cat([logits, logits.index_fill(1, erased_labels.unique(), -torch.inf).amax(1, keepdim=True)], 1)


def _unmask_logits(logits: Tensor) -> Tensor:
    """Replace masked logits with the smallest other one, because a regression needs values of one magnitude."""
    return logits.clamp(min=logits[logits > -1e30].min())
