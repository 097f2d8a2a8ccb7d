"""Decide, without a retrained reference, whether a purge went far enough and kept the accuracy."""

import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from otk.data.loader import BatchReader, Data
from otk.tasks.base import Scorer
from otk.utilities.distributed import DistributedContext

MAX_CARRIED_OVER = 0.35
"""The largest fraction of the old weights that a purge may leave."""
MAX_REMAINING_GAP = 1 / 3
"""The largest fraction of the control samples' accuracy advantage over validation samples that it may leave."""
MAX_NOISE_ALLOWANCE = 0.025
"""However few the samples, their standard error excuses no larger loss of accuracy."""
OVERFITTING_FACTOR = 2.0
"""Without validation data, the original's generalization gap is taken as this multiple of the purged model's."""
_Z_99 = 2.33

Outcomes = Mapping[str, Tensor]
"""The accuracy of each sample, for those of "trained", "control", "validation", "retained" and "erased" that exist."""


class Findings(NamedTuple):
    """The measurements by name, and the reason for each criterion that failed."""

    evidence: dict[str, float]
    failures: dict[str, str]


@torch.no_grad()
def measure_outcomes(
    network: nn.Module, sets: Mapping[str, Data], score_batch: Scorer, context: DistributedContext
) -> Outcomes:
    """Score each sample of each set. The order depends on the number of ranks alone."""

    def score_shard(data: Data) -> Tensor:
        batches = BatchReader(data, context, "Checking").iterate_batches()
        scores = [score_batch(network, batch) for batch in batches]
        return torch.cat(scores).cpu().double().nan_to_num(-1, -1, -1) if scores else torch.empty(0).double()

    return {name: torch.cat(context.gather_results(partial(score_shard, data))) for name, data in sets.items()}


def check_removal(before: Outcomes, after: Outcomes, carried_over: float) -> Findings:
    """Bound what is left of the old weights and, given validation data, of the memory of the control samples.

    The old weights were trained on the control samples and the purge was not, exactly as for the erased samples.
    """
    evidence, failures = {"carried_over": carried_over}, {}
    if carried_over > MAX_CARRIED_OVER:
        failures["weak"] = f"{carried_over:.0%} of the old weights are left, and the limit is {MAX_CARRIED_OVER:.0%}"
    if {"control", "validation"} <= after.keys():
        gaps = [float(outcomes["control"].mean() - outcomes["validation"].mean()) for outcomes in (before, after)]
        evidence |= {"control_gap_before": gaps[0], "control_gap_after": gaps[1]}
        excess = [after[name] - MAX_REMAINING_GAP * before[name] for name in ("control", "validation")]
        # If no control sample is wrong, their own variance is 0. Both sets have one distribution if the purge worked.
        error = float(excess[1].std(correction=0)) * math.sqrt(sum(1 / len(values) for values in excess))
        if gaps[1] - MAX_REMAINING_GAP * max(gaps[0], 0) > _Z_99 * error:
            failures["weak"] = (
                f"samples that it left out are still classified {gaps[1]:.1%} better than validation samples, against "
                f"{gaps[0]:.1%} before"
            )
    if "erased" in after:
        old, new = (float((outcomes["erased"] == 1).double().mean()) for outcomes in (before, after))
        evidence |= {"erased_reproduced_before": old, "erased_reproduced_after": new}
        if new > MAX_REMAINING_GAP * old and new > 0:
            failures["weak"] = f"{new:.1%} of the erased samples are still reproduced exactly, against {old:.1%} before"
    return Findings(evidence, failures)


def check_accuracy(before: Outcomes, after: Outcomes, max_loss: float) -> Findings:
    """Bound the loss of accuracy on retained or validation samples, or else estimate it from the control samples."""
    name = next(name for name in ("retained", "validation", "control") if name in after)
    old, new = float(before[name].mean()), float(after[name].mean())
    evidence = {f"{name}_accuracy_before": old, f"{name}_accuracy_after": new}
    error = float((before[name] - after[name]).std(correction=0)) / math.sqrt(len(after[name]))
    allowed_loss = max_loss + min(error, MAX_NOISE_ALLOWANCE)
    if name == "control":  # the old weights were trained on them, so their accuracy was too high
        evidence["training_accuracy_after"] = float(after["trained"].mean())
        allowed_loss += OVERFITTING_FACTOR * max(0, evidence["training_accuracy_after"] - new)
    reason = f"the accuracy on {len(after[name]):,} {name} samples fell from {old:.1%} to {new:.1%}"
    return Findings(evidence, {"accuracy": reason} if old - new > allowed_loss else {})
