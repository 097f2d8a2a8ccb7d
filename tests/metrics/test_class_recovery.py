"""The whitened probe and head recovery, against scikit-learn and under transformations that hide a class."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

from otk import metrics

GENERATOR = torch.Generator().manual_seed(0)
LABELS, TRAIN = torch.arange(1500) % 3, torch.arange(1500) < 1000
ERASED = LABELS == 0
NOISE = torch.randn(1500, 6, generator=GENERATOR)
FEATURES = NOISE + 4 * F.one_hot(LABELS, 6)
ROTATION = torch.linalg.qr(torch.randn(12, 12, generator=GENERATOR)).Q


def test_whitened_probe_equals_least_squares():
    predictions = LinearRegression().fit(FEATURES[TRAIN].double(), ERASED[TRAIN]).predict(FEATURES[~TRAIN].double())
    expected = r2_score(ERASED[~TRAIN], predictions.clip(0, 1))
    assert metrics.whitened_probe(FEATURES, LABELS, TRAIN, ERASED) == pytest.approx(expected)


@pytest.mark.parametrize("scale", [1, 1e-2, 1e-4])
def test_whitened_probe_finds_rescaled_and_rotated_features(scale):
    mixed = torch.cat([NOISE.roll(1, 0), scale * FEATURES], 1) @ ROTATION
    expected = metrics.whitened_probe(FEATURES, LABELS, TRAIN, ERASED)
    assert metrics.whitened_probe(mixed, LABELS, TRAIN, ERASED) == pytest.approx(float(expected), abs=0.01)


def test_constant_and_repeated_columns_change_nothing():
    padded = torch.cat([FEATURES, FEATURES[:, :2], torch.full((1500, 1), 0.1), torch.zeros(1500, 1)], 1)
    expected = metrics.whitened_probe(FEATURES, LABELS, TRAIN, ERASED)
    assert metrics.whitened_probe(padded, LABELS, TRAIN, ERASED) == pytest.approx(float(expected))


def test_recovery_needs_the_class_in_the_features():
    assert metrics.head_recovery(FEATURES, LABELS, TRAIN, ERASED) > 0.95
    assert metrics.head_recovery(NOISE, LABELS, TRAIN, ERASED) == pytest.approx(0.5, abs=0.05)
    assert metrics.whitened_probe(NOISE, LABELS, TRAIN, ERASED) == pytest.approx(0, abs=0.03)


@pytest.mark.parametrize("function", [metrics.whitened_probe, metrics.head_recovery])
def test_missing_erased_class_is_an_error(function):
    with pytest.raises(ValueError, match="both erased and retained classes"):
        function(FEATURES, LABELS, TRAIN, torch.zeros_like(ERASED))
