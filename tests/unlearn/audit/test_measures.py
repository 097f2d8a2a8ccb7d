"""The metrics in a classification report."""

import pytest
from audit_cases import get_features, get_report, get_retrained_model
from blobs import X, Y, get_network

from otk import metrics
from otk.unlearn.audit.intervals import Estimate


def test_shifts_require_a_shared_basis():
    report = get_report()
    assert report["third"].figures["cosine_forget"].value > 0.8
    assert report["unrelated"].figures["cosine_forget"] == Estimate(note="no shared basis")
    assert report["unrelated"].figures["cka_forget"].value > 0


def test_values_lie_within_their_intervals():
    report = get_report()
    for entry in report.entries.values():
        for name, estimate in entry.figures.items():
            assert (estimate.value is None) == bool(estimate.note), name
            assert estimate.low is None or estimate.low - 1e-6 <= estimate.value <= estimate.high + 1e-6, name
    assert (
        report.compute_gap_fraction("original", "cka_joint"),
        report.compute_gap_fraction("second retraining", "cka_joint"),
    ) == (0, 1)


def test_report_matches_the_functions_in_metrics():
    models = get_network(), get_retrained_model(4), get_retrained_model(1)
    features, actual = [get_features(model).features[: len(X)] for model in models], get_report().figures["third"]
    assert actual["asymmetry_gap"] == pytest.approx(float(metrics.asymmetry_gap(*features, Y == 2)))
    original = get_features(get_network())
    columns = original.labels, original.member, original.labels == 2
    expected = metrics.subspace_residuals(*(get_features(model).features for model in models), *columns)
    for key in ("cka_parallel", "cka_orthogonal", "cka_parallel_ratio", "cka_orthogonal_ratio"):
        assert actual[key] == pytest.approx(float(expected[key]))
