"""Every metric class, with its function and the columns that both take."""

from functools import partial

import torch

from otk import metrics

_generator = torch.Generator().manual_seed(0)
N = 3000
LABELS = torch.arange(N) % 3
MEMBER = torch.arange(N) < 2100
FORGET = MEMBER & (LABELS == 0)
ORIGINAL = torch.randn(N, 8, generator=_generator) + LABELS[:, None] * 0.5 + MEMBER[:, None] * 0.3
UNLEARNED, REFERENCE = (
    ORIGINAL + torch.randn(N, 8, generator=_generator) + torch.randn(8, generator=_generator) for _ in "ur"
)
LOGITS = ORIGINAL[:, :3] * (1 + MEMBER[:, None])
MODEL_FEATURES = ORIGINAL, UNLEARNED, REFERENCE
ACCURACY_COLUMNS = LOGITS, LABELS, FORGET
ATTACK_COLUMNS = LABELS, MEMBER, FORGET

METRIC_CASES = {
    "accuracy": (metrics.Accuracy, metrics.accuracy, ACCURACY_COLUMNS[:2]),
    "forget": (metrics.ForgetAccuracy, metrics.forget_accuracy, ACCURACY_COLUMNS),
    "retain": (metrics.RetainAccuracy, metrics.retain_accuracy, ACCURACY_COLUMNS),
    "harmonic": (
        metrics.HarmonicMean,
        lambda *columns: metrics.harmonic_mean(metrics.forget_accuracy(*columns), metrics.retain_accuracy(*columns)),
        ACCURACY_COLUMNS,
    ),
    "agreement": (metrics.Agreement, metrics.agreement, (LOGITS, REFERENCE[:, :3])),
    "cka": (metrics.CKA, metrics.cka, (ORIGINAL + 1e4, UNLEARNED[:, :5])),
    "unbiased cka": (partial(metrics.CKA, unbiased=True), partial(metrics.cka, unbiased=True), (ORIGINAL, UNLEARNED)),
    "badt": (metrics.BadTAttack, metrics.badt_attack, (LOGITS, *ATTACK_COLUMNS)),
    "pour": (
        partial(metrics.POURAttack, "representation"),
        partial(metrics.pour_attack, level="representation"),
        (ORIGINAL, *ATTACK_COLUMNS),
    ),
    "sure": (metrics.SUREAttack, metrics.sure_attack, (LOGITS, *ATTACK_COLUMNS)),
    "rho": (
        metrics.LeakageRatio,
        lambda *columns: metrics.leakage_ratio(*(x.double().mean() for x in columns)),
        tuple(x[:, 0] > 0 for x in MODEL_FEATURES),
    ),
    "auc": (metrics.MembershipAUC, metrics.membership_auc, (ORIGINAL[:, 0], MEMBER)),
    "tpr": (metrics.TruePositiveRate, metrics.true_positive_rate, (ORIGINAL[:, 0], MEMBER)),
    "cosine": (metrics.ShiftCosine, metrics.shift_cosine, MODEL_FEATURES),
    "magnitude": (metrics.MagnitudeRatio, metrics.magnitude_ratio, MODEL_FEATURES),
    "asymmetry": (metrics.AsymmetryGap, metrics.asymmetry_gap, (*MODEL_FEATURES, FORGET)),
    "subspace": (
        partial(metrics.SubspaceResiduals, "cka_parallel"),
        lambda *columns: metrics.subspace_residuals(*columns)["cka_parallel"],
        (*MODEL_FEATURES, *ATTACK_COLUMNS),
    ),
    "probe": (metrics.LinearProbe, metrics.linear_probe, (ORIGINAL, LABELS, FORGET)),
    "calibrated": (metrics.CalibratedAttack, metrics.calibrated_attack, (ORIGINAL[:, 0], REFERENCE, MEMBER)),
    "rmia": (
        partial(metrics.CalibratedAttack, "rmia", 0.5, 0.01),
        partial(metrics.calibrated_attack, attack="rmia", hardest_fraction=0.5, false_positive_rate=0.01),
        (ORIGINAL[:, 0], REFERENCE, MEMBER),
    ),
    "ulira": (
        metrics.ULiRA,
        lambda *columns: metrics.membership_auc(metrics.ulira_scores(*columns[:3]), columns[3]),
        (ORIGINAL[:, 0], UNLEARNED, REFERENCE, MEMBER),
    ),
    "whitened probe": (metrics.WhitenedProbe, metrics.whitened_probe, (ORIGINAL, LABELS, MEMBER, LABELS == 0)),
    "head recovery": (metrics.HeadRecovery, metrics.head_recovery, (ORIGINAL, LABELS, MEMBER, LABELS == 0)),
}


def update_metric(metric, columns, indices):
    """Update `metric` with the rows at `indices`, and pass `indices` too if it takes them."""
    takes_index = "index" in metric._update_signature.parameters
    metric.update(*(column[indices].to(metric.device) for column in columns), *([indices] if takes_index else []))
