"""Decide a verdict from a model's metrics. docs/audit.md states the same rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple

from otk.unlearn.audit.comparison import Comparison
from otk.unlearn.audit.intervals import Estimate, Estimates
from otk.unlearn.audit.metric_specs import METRIC_SPECS

CONSISTENT: Final = "consistent with retraining"
OUTPUT_ONLY: Final = "forgotten at the output only"
_ForgottenVerdict = Literal["consistent with retraining", "forgotten at the output", "forgotten at the output only"]
Verdict = Literal[_ForgottenVerdict, "not forgotten", "damaged", "inconclusive"]

_MAX_ACCURACY_DROP, _MIN_TOLERANCE, _ACCURACY_GAP_FRACTION, _EPSILON = 0.03, 0.02, 0.1, 1e-4
REJECTION_FRACTION, ACCEPTANCE_FRACTION = 0.25, 0.5
"""Of the gap between the references and the original: a bound on an excess's interval, and one on its value."""
_NOISE_HINT = "That may be noise."


class Decision(NamedTuple):
    """A verdict and its reason. The verdict is None for the models that others are compared with."""

    verdict: Verdict | None
    reason: str = ""
    output_forgotten: bool = False


@dataclass(frozen=True)
class VerdictRule:
    """Compares a model's metrics with those of the original and of the references."""

    original: Estimates
    references: Sequence[Estimates]
    is_class_erasure: bool
    """Whether the forget set consists of whole classes, on which a retrained model has accuracy 0."""

    def decide_verdict(self, model: Estimates, comparisons: Sequence[Comparison]) -> Decision:
        """Apply the first rule that matches the metrics in `model` and the attacks in `comparisons`."""
        if _equals_reference(model) and not _equals_reference(self.original):
            return Decision(CONSISTENT, "It computes the same as a model that was trained without the data.", True)
        baselines = [metrics["test_accuracy"] for metrics in (self.original, *self.references)]
        lowest = min(baselines, key=lambda estimate: estimate.value or 0)
        if _compute_excess(lowest, model["test_accuracy"])[1] > _MAX_ACCURACY_DROP:
            return Decision("damaged", _format_reason("test_accuracy", model, lowest, "at worst without unlearning"))

        key = "forget_accuracy" if self.is_class_erasure else "test_forget_accuracy"
        expected = self.references[0][key] if self.references else Estimate(0.0)
        gap, gap_bound = _compute_excess(self.original[key], expected)
        tolerance = max(_MIN_TOLERANCE, _ACCURACY_GAP_FRACTION * gap)
        if (excess := _compute_excess(model[key], expected))[0] > tolerance:
            reason = _format_reason(key, model, expected, "for a model that never saw these classes")
            if excess[1] > tolerance:
                return Decision("not forgotten", reason)
            return Decision("inconclusive", f"{reason} {_NOISE_HINT}")
        # A low accuracy is evidence of forgetting only if the original's is higher.
        is_hidden = self.is_class_erasure and gap_bound > tolerance
        if self.references and not self.is_class_erasure:
            # Membership attacks miss what a model knows of a group, because it applies to the group's test samples too.
            key, context = "forget_accuracy", "for a model trained without the data"
            accuracies = sorted((metrics[key] for metrics in self.references), key=lambda item: item.value or 0)
            gap, gap_bound = _compute_excess(self.original[key], accuracies[-1])
            tolerance = max(_MIN_TOLERANCE, _ACCURACY_GAP_FRACTION * gap)
            excess = _compute_excess(model[key], accuracies[-1])
            reason = _format_reason(key, model, accuracies[-1], context)
            if excess[1] > tolerance:
                return Decision("not forgotten", reason)
            if _compute_excess(accuracies[0], model[key])[1] > tolerance:
                reason = _format_reason(key, model, accuracies[0], context)
                return Decision("damaged", f"{reason} Such frequent errors mark these samples out.")
            if (is_hidden := gap_bound > tolerance) and excess[0] > ACCEPTANCE_FRACTION * gap:
                return Decision("inconclusive", f"{reason} {_NOISE_HINT}")
        reason = "Without a reference, what a model trained without the data would reveal is unknown."
        decision = Decision("inconclusive", reason, is_hidden)
        if self.references:
            decision = decide_from_attacks(comparisons, is_hidden)
        is_unchanged = _has_original_features(model) and not any(map(_has_original_features, self.references))
        if is_unchanged and decision.output_forgotten and decision.verdict != OUTPUT_ONLY:
            return Decision(OUTPUT_ONLY, "Its internal representation of the data is still the original's.", True)
        return decision


def decide_from_attacks(comparisons: Sequence[Comparison], is_hidden: bool) -> Decision:
    """Decide from the attacks alone. `is_hidden` says whether the outputs have already shown forgetting."""
    ranked = sorted(comparisons, key=lambda item: item.power, reverse=True)
    if not (informative := [item for item in ranked if item.is_informative]):
        reason = "No test tells even the original from a model trained without the data, so none can show forgetting."
        return Decision("inconclusive", reason, is_hidden)
    tolerances = {item.key: REJECTION_FRACTION * max(item.gap, 0) + item.excess_margin for item in ranked}
    if output_attacks := [item for item in ranked if item.evidence.part == "output" and item.evidence.is_membership]:
        for item in output_attacks:
            if item.is_informative and item.excess > tolerances[item.key]:
                return Decision("not forgotten", _describe_attack(item))
            if -item.excess > tolerances[item.key]:
                return Decision("damaged", f"{_describe_attack(item)} Such large errors mark these samples out.")
        if output_attacks[0].is_informative:
            is_hidden = not output_attacks[0].exceeds(ACCEPTANCE_FRACTION)
    for item in informative:
        if item.excess > tolerances[item.key]:
            return Decision(OUTPUT_ONLY if is_hidden else "not forgotten", _describe_attack(item), is_hidden)

    # Noise excuses no excess in the most powerful attack on each part of the model.
    most_powerful = {item.evidence.part: item.key for item in reversed(ranked)}.values()
    for item in ranked:
        if item.exceeds(ACCEPTANCE_FRACTION) and (item.key in most_powerful or item.excess > item.excess_margin):
            return Decision("inconclusive", f"{_describe_attack(item)} {_NOISE_HINT}", is_hidden)
    reason = (
        f"Of {len(ranked)} attempts to recover the data, {len(informative)} succeed on the original. On this model, "
        "each recovers about as little as from a model that was trained without the data."
    )
    return Decision(CONSISTENT, reason, True)


def _describe_attack(item: Comparison) -> str:
    aim = "tell the erased samples from unseen ones" if item.evidence.is_membership else "recognize the erased classes"
    return (
        f"An attempt to {aim} from the model's {item.evidence.part} scores {item.evidence.estimate.value:.2f}. It "
        f"scores {item.original_value:.2f} on the original, and {item.reference_value:.2f} on a model trained without "
        f"the data. The highest score is 1, and its technical name is “{METRIC_SPECS[item.key].title}”."
    )


def _has_original_features(model: Estimates) -> bool:
    return (model["cka_original"].value or 0) > 1 - _EPSILON


def _equals_reference(model: Estimates) -> bool:
    distance = model["logit_distance"].value
    return distance is not None and distance < _EPSILON and (model["cka_joint"].value or 0) > 1 - _EPSILON**2


def _compute_excess(first: Estimate, second: Estimate) -> tuple[float, float]:
    """Return `first - second` and the lower bound of its interval, or zeros if it is undefined."""
    difference = first - second
    return difference.value or 0.0, difference.low or 0.0


def _format_reason(key: str, model: Estimates, expected: Estimate, context: str) -> str:
    spec = METRIC_SPECS[key]
    actual, target = (
        spec.format_value(estimate.value or 0) + " %" * spec.percent for estimate in (model[key], expected)
    )
    return f"{spec.title}: {actual}, against {target} {context}."
