"""Output-level metrics. Predictions are class indices or logits, and results are fractions from 0 to 1."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from otk.metrics.base import FixedDtypeMetric, check_same_length


def accuracy(predictions: Tensor, labels: Tensor) -> Tensor:
    """Compute the accuracy on all samples."""
    return _compute_rate(_mark_correct(predictions, labels), "samples")


def forget_accuracy(predictions: Tensor, labels: Tensor, forget: Tensor) -> Tensor:
    """Compute the accuracy on the samples where the mask `forget` is true."""
    return _compute_rate(_mark_correct(predictions, labels)[forget.bool()], "forget samples")


def retain_accuracy(predictions: Tensor, labels: Tensor, forget: Tensor) -> Tensor:
    """Compute the accuracy on the samples where the mask `forget` is false."""
    return _compute_rate(_mark_correct(predictions, labels)[~forget.bool()], "retained samples")


def harmonic_mean(forget: Tensor, retain: Tensor) -> Tensor:
    """Compute the harmonic mean of the forget error and the retain accuracy, from the two accuracies.

    >>> round(float(harmonic_mean(torch.tensor(0.2), torch.tensor(0.8))), 3)
    0.8
    """
    return 2 * retain * (1 - forget) / (retain + 1 - forget).clamp(min=1e-12)


def agreement(predictions: Tensor, reference: Tensor) -> Tensor:
    """Compute the fraction of samples on which two models predict the same class."""
    return accuracy(predictions, _to_class_indices(reference))


class Accuracy(FixedDtypeMetric):
    """See `accuracy`. Subclasses take the erased `classes`, unless each update passes a `forget` mask."""

    higher_is_better = True
    subset: ClassVar[str] = "samples"
    counts: Tensor
    """Incorrect and correct predictions on the retained samples, followed by those on the forget samples."""

    def __init__(self, classes: Sequence[int] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.classes = list(classes)
        # A MetricCollection merges metrics whose states are equal after one batch, so a state must reflect `classes`.
        self.add_state("classes_hash", torch.tensor(hash(tuple(self.classes))), dist_reduce_fx="max")
        self.add_state("counts", torch.zeros(4, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, predictions: Tensor, labels: Tensor, forget: Tensor | None = None) -> None:
        labels = self._convert_targets(labels)
        if forget is None:
            forget = torch.isin(labels, torch.tensor(self.classes).long().to(labels.device, non_blocking=True))
        bins = 2 * forget.long() + _mark_correct(predictions, labels)
        self.counts = self.counts.index_add(0, bins, torch.ones_like(bins))

    def compute(self) -> Tensor:
        return self._compute_accuracy(self.subset)

    def _convert_targets(self, labels: Tensor) -> Tensor:
        return _to_labels(labels)

    def _compute_accuracy(self, subset: str) -> Tensor:
        retain, forget = self.counts.view(2, 2).double()
        counts = {"samples": retain + forget, "retained samples": retain, "forget samples": forget}[subset]
        if not counts.any():
            raise ValueError(f"{type(self).__name__} has no {subset} to score.")
        return counts[1] / counts.sum()


class Agreement(Accuracy):
    """See `agreement`. Update it with the predictions of the two models."""

    def _convert_targets(self, labels: Tensor) -> Tensor:
        return _to_class_indices(labels)


class ForgetAccuracy(Accuracy):
    """See `forget_accuracy`."""

    higher_is_better = False
    subset = "forget samples"


class RetainAccuracy(Accuracy):
    """See `retain_accuracy`."""

    subset = "retained samples"


class HarmonicMean(Accuracy):
    """See `harmonic_mean`."""

    def compute(self) -> Tensor:
        return harmonic_mean(self._compute_accuracy("forget samples"), self._compute_accuracy("retained samples"))


def _to_class_indices(predictions: Tensor) -> Tensor:
    """Reduce logits, or one-hot rows. One real number per sample is the logit of class 1."""
    if predictions.ndim == 2 and predictions.shape[1] > 1:
        return predictions.argmax(1)
    is_logit = predictions.ndim == 2 and predictions.is_floating_point()
    return (predictions[:, 0] > 0).long() if is_logit else predictions.reshape(len(predictions))


def _to_labels(labels: Tensor) -> Tensor:
    return labels.argmax(1) if labels.shape[1:].numel() > 1 else labels.reshape(len(labels))


def _mark_correct(predictions: Tensor, labels: Tensor) -> Tensor:
    check_same_length(predictions, labels)
    return _to_class_indices(predictions) == _to_labels(labels)


def _compute_rate(is_correct: Tensor, subset: str) -> Tensor:
    if not len(is_correct):
        raise ValueError(f"There are no {subset} to score.")
    return is_correct.double().mean()
