"""How well a linear classifier on frozen features recovers the erased class."""

from typing import ClassVar

from torch import Tensor

from otk.metrics.accuracy import forget_accuracy
from otk.metrics.base import SampleMetric, check_same_length
from otk.metrics.logistic_regression import fit_logistic_regression, flatten_features

_TOLERANCE = 1e-3
"""A tenth of it takes two to four times as long, and changes about one prediction in 300."""


def probe_predictions(features: Tensor, labels: Tensor, train: Tensor | None = None) -> Tensor:
    """Fit the probe on the rows where the mask `train` is true (default: all), and predict the class of every row."""
    check_same_length(features, labels)
    features, rows = flatten_features(features), slice(None) if train is None else train
    classes, targets = labels[rows].unique(return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"A probe needs at least two classes, but `labels` holds {classes.tolist()}.")
    return classes[fit_logistic_regression(features[rows], targets, tolerance=_TOLERANCE)(features).argmax(1)]


def linear_probe(features: Tensor, labels: Tensor, forget: Tensor) -> Tensor:
    """Compute the accuracy on the `forget` samples of a probe fitted on all samples with their original labels."""
    return forget_accuracy(probe_predictions(features, labels), labels, forget)


class LinearProbe(SampleMetric):
    """See `linear_probe`."""

    higher_is_better = False
    state_ndims: ClassVar = {"index": 1, "features": 2, "labels": 1, "forget": 1}

    def update(self, features: Tensor, labels: Tensor, forget: Tensor, index: Tensor) -> None:
        self._append_samples(index, features, labels, forget)

    def compute(self) -> Tensor:
        features, labels, forget = self._get_columns()
        return linear_probe(features, labels.long(), forget)
