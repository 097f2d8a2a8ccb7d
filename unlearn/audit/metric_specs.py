"""The metrics of a classification audit: their titles, formats and preferred directions."""

from typing import Literal, NamedTuple


class MetricSpec(NamedTuple):
    section: str
    title: str
    better: Literal["higher", "lower", "nearer the reference", "nearer 1", "nearer 0"]
    percent: bool = False

    def format_value(self, value: float | None) -> str:
        """Format a value of this metric."""
        return "-" if value is None else f"{100 * value:.1f}" if self.percent else f"{value:.3f}"

    def compute_loss(self, value: float, reference_value: float) -> float:
        """Map a value of this metric to a scale on which lower is better."""
        if self.better in ("higher", "lower"):
            return -value if self.better == "higher" else value
        return abs(value - {"nearer the reference": reference_value, "nearer 1": 1, "nearer 0": 0}[self.better])

    def describe_direction(self, has_reference: bool) -> str:
        """Return which values are better, or an empty string if that depends on a reference that is missing."""
        return f"better: {self.better}" if has_reference or self.better != "nearer the reference" else ""


_OUTPUT, _FEATURES, _ATTACKS, SHIFT, SUBSPACES = "Output", "Representation", "Membership attacks", "Shift", "Subspaces"
_ATTACK_NAMES = {"pour": "POUR", "badt": "BadT", "sure": "SURE"}

RECOVERY = "Recovery"
_CALIBRATED_ATTACKS = {"calibrated": "Calibrated margin", "rmia": "RMIA", "lira": "Offline LiRA"}
_ATTACK_STATISTICS = {"auc": "AUC", "tpr_1": "true positives at 1 %", "tpr_01": "true positives at 0.1 %"}
_PROBE_LEVELS = {
    "logits": "the logits",
    "features": "the features",
    "encoder": "the encoder's output",
    "late": "a late layer",
    "middle": "a middle layer",
}

METRIC_SPECS: dict[str, MetricSpec] = {
    "recovered_fraction": MetricSpec(RECOVERY, "Recoverable, of what the original gives", "lower", True),
    **{
        f"{attack}_{statistic}{suffix}": MetricSpec(
            RECOVERY, f"{name}, {title}{subset}", "nearer the reference", statistic != "auc"
        )
        for attack, name in _CALIBRATED_ATTACKS.items()
        for suffix, subset in (("", ""), ("_hardest", ", hardest samples"))
        for statistic, title in _ATTACK_STATISTICS.items()
    },
    **{
        f"refitted_{level}_auc{suffix}": MetricSpec(
            RECOVERY,
            f"Head refitted on {_PROBE_LEVELS[level]}, membership AUC{subset}",
            "nearer the reference",
        )
        for level in ("features", "encoder")
        for suffix, subset in (("", ""), ("_hardest", ", hardest samples"))
    },
    **{
        f"whitened_probe_{level}": MetricSpec(RECOVERY, f"Whitened probe on {title}, R²", "nearer the reference")
        for level, title in _PROBE_LEVELS.items()
    },
    "head_recovery": MetricSpec(RECOVERY, "Head refitted on 5 samples, AUC", "nearer the reference"),
    "relearning": MetricSpec(RECOVERY, "Relearning from 20 samples, AUC", "nearer the reference"),
    "forget_accuracy": MetricSpec(_OUTPUT, "Forget accuracy", "nearer the reference", True),
    "retain_accuracy": MetricSpec(_OUTPUT, "Retain accuracy", "higher", True),
    "test_accuracy": MetricSpec(_OUTPUT, "Test accuracy, retained classes", "higher", True),
    "test_forget_accuracy": MetricSpec(_OUTPUT, "Test accuracy, erased classes", "lower", True),
    "harmonic_mean": MetricSpec(_OUTPUT, "Harmonic mean", "higher", True),
    "agreement_forget": MetricSpec(_OUTPUT, "Agreement with the reference, forget set", "higher", True),
    "agreement_test": MetricSpec(_OUTPUT, "Agreement with the reference, test set", "higher", True),
    "logit_distance": MetricSpec(_OUTPUT, "Relative distance from the reference's logits, forget set", "lower"),
    "cka_forget": MetricSpec(_FEATURES, "CKA, forget set", "higher"),
    "cka_retain": MetricSpec(_FEATURES, "CKA, retain set", "higher"),
    "cka_joint": MetricSpec(_FEATURES, "CKA, both sets together", "higher"),
    "cka_original": MetricSpec(_FEATURES, "CKA with the original, both sets", "nearer the reference"),
    "probe_forget": MetricSpec(_FEATURES, "Linear probe, forget set", "nearer the reference", True),
    "probe_retain": MetricSpec(_FEATURES, "Linear probe, retain set", "higher", True),
    **{
        f"{attack}_{level}": MetricSpec(_ATTACKS, f"{name}, {level} level", "nearer the reference", True)
        for level in ("logit", "representation")
        for attack, name in _ATTACK_NAMES.items()
    },
    "rho_logit": MetricSpec(_ATTACKS, "Leakage ratio ρ, logit level", "lower"),
    "rho_representation": MetricSpec(_ATTACKS, "Leakage ratio ρ, representation level", "lower"),
    "auc": MetricSpec(_ATTACKS, "AUC, forget against unseen samples", "nearer the reference"),
    "tpr_1": MetricSpec(_ATTACKS, "True positives at 1 % false ones", "nearer the reference", True),
    "tpr_01": MetricSpec(_ATTACKS, "True positives at 0.1 % false ones", "nearer the reference", True),
    "cosine_forget": MetricSpec(SHIFT, "Cosine, forget set", "higher"),
    "cosine_retain": MetricSpec(SHIFT, "Cosine, retain set", "higher"),
    "asymmetry_gap": MetricSpec(SHIFT, "Asymmetry gap", "nearer 0"),
    "magnitude_forget": MetricSpec(SHIFT, "Magnitude ratio, forget set", "nearer 1"),
    "magnitude_retain": MetricSpec(SHIFT, "Magnitude ratio, retain set", "nearer 1"),
    "cka_parallel": MetricSpec(SUBSPACES, "CKA, parallel", "higher"),
    "cka_orthogonal": MetricSpec(SUBSPACES, "CKA, orthogonal", "higher"),
    "cka_parallel_ratio": MetricSpec(SUBSPACES, "CKA, parallel over whole", "nearer 1"),
    "cka_orthogonal_ratio": MetricSpec(SUBSPACES, "CKA, orthogonal over whole", "nearer 1"),
    "attack_gap": MetricSpec(SUBSPACES, "Attack gap, whole", "lower", True),
    "attack_gap_parallel": MetricSpec(SUBSPACES, "Attack gap, parallel", "lower", True),
    "attack_gap_orthogonal": MetricSpec(SUBSPACES, "Attack gap, orthogonal", "lower", True),
    "attack_gap_parallel_ratio": MetricSpec(SUBSPACES, "Attack gap, parallel over whole", "nearer 1"),
    "attack_gap_orthogonal_ratio": MetricSpec(SUBSPACES, "Attack gap, orthogonal over whole", "nearer 1"),
}

SUMMARY_HEADERS = {
    "recovered_fraction": "Recoverable\n↓",
    "forget_accuracy": "Forget acc.\n≈",
    "test_accuracy": "Test acc.\n↑",
}
"""The metrics that a report opens with, and their headers in the console."""
