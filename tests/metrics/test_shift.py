"""The shift metrics against SciPy."""

import numpy as np
import pytest
from metric_cases import (
    FORGET,
    MODEL_FEATURES,
    ORIGINAL,
    REFERENCE,
    UNLEARNED,
)
from scipy.spatial.distance import cosine

from otk import metrics


def test_shift_metrics_match_scipy():
    forget_shifts, retain_shifts = (
        [(features - ORIGINAL)[mask].double().mean(0).numpy() for features in (UNLEARNED, REFERENCE)]
        for mask in (FORGET, ~FORGET)
    )
    gap = metrics.asymmetry_gap(*MODEL_FEATURES, FORGET)
    assert float(gap) == pytest.approx(cosine(*retain_shifts) - cosine(*forget_shifts), abs=1e-6)
    ratio = metrics.magnitude_ratio(*(features[FORGET] for features in MODEL_FEATURES))
    assert float(ratio) == pytest.approx(np.divide(*map(np.linalg.norm, forget_shifts)))
