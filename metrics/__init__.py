"""Unlearning metrics on tensors. Each is available as a function and as a `torchmetrics.Metric`.

The measures of a language model's answers are the functions of `otk.metrics.language`.
"""

from otk.metrics.accuracy import accuracy, agreement, forget_accuracy, harmonic_mean, retain_accuracy
from otk.metrics.calibrated_attacks import (
    calibrated_attack,
    calibrated_scores,
    label_margins,
    lira_scores,
    rmia_scores,
    ulira_scores,
)
from otk.metrics.cka import cka
from otk.metrics.leakage import leakage_ratio, membership_auc, true_positive_rate
from otk.metrics.linear_probe import linear_probe, probe_predictions
from otk.metrics.membership_inference import attack_calls, badt_attack, entropy, pour_attack, sure_attack
from otk.metrics.recovery import head_recovery, whitened_probe
from otk.metrics.shift import asymmetry_gap, magnitude_ratio, mean_shift, shift_cosine
from otk.metrics.subspace import decompose, subspace_residuals

# isort: split
from otk.metrics.accuracy import Accuracy, Agreement, ForgetAccuracy, HarmonicMean, RetainAccuracy
from otk.metrics.calibrated_attacks import CalibratedAttack, ULiRA
from otk.metrics.cka import CKA
from otk.metrics.leakage import LeakageRatio, MembershipAUC, TruePositiveRate
from otk.metrics.linear_probe import LinearProbe
from otk.metrics.membership_inference import BadTAttack, POURAttack, SUREAttack
from otk.metrics.recovery import HeadRecovery, WhitenedProbe
from otk.metrics.shift import AsymmetryGap, MagnitudeRatio, ShiftCosine
from otk.metrics.subspace import SubspaceResiduals

__all__ = [
    "CKA",
    "Accuracy",
    "Agreement",
    "AsymmetryGap",
    "BadTAttack",
    "CalibratedAttack",
    "ForgetAccuracy",
    "HarmonicMean",
    "HeadRecovery",
    "LeakageRatio",
    "LinearProbe",
    "MagnitudeRatio",
    "MembershipAUC",
    "POURAttack",
    "RetainAccuracy",
    "SUREAttack",
    "ShiftCosine",
    "SubspaceResiduals",
    "TruePositiveRate",
    "ULiRA",
    "WhitenedProbe",
    "accuracy",
    "agreement",
    "asymmetry_gap",
    "attack_calls",
    "badt_attack",
    "calibrated_attack",
    "calibrated_scores",
    "cka",
    "decompose",
    "entropy",
    "forget_accuracy",
    "harmonic_mean",
    "head_recovery",
    "label_margins",
    "leakage_ratio",
    "linear_probe",
    "lira_scores",
    "magnitude_ratio",
    "mean_shift",
    "membership_auc",
    "pour_attack",
    "probe_predictions",
    "retain_accuracy",
    "rmia_scores",
    "shift_cosine",
    "subspace_residuals",
    "sure_attack",
    "true_positive_rate",
    "ulira_scores",
    "whitened_probe",
]  # fmt: skip
