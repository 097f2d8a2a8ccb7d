"""The linear probe against a scikit-learn pipeline."""

import plain_pipeline
import pytest
from metric_cases import (
    FORGET,
    LABELS,
    ORIGINAL,
)

from otk import metrics


def test_linear_probe_matches_scikit_learn():
    expected = plain_pipeline.compute_probe_accuracy(ORIGINAL, LABELS, FORGET)
    assert float(metrics.linear_probe(ORIGINAL, LABELS, FORGET)) == pytest.approx(expected, abs=0.01)
