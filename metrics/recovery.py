"""Recover an erased class from whitened features, which no offset, rotation or scale of the features changes.

Each attack is fitted on the rows in the mask `train`, and evaluated on the others. `erased` is a mask of the rows that
belong to erased classes.
"""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from otk.metrics.base import CHUNK_SIZE, SampleMetric, check_same_length, compute_gram
from otk.metrics.leakage import membership_auc

EIGENVALUE_FLOOR = 1e-11
"""Relative to the norm of the features' correlation matrix. Directions below it are float32 rounding."""
SHOT_COUNT, DRAW_COUNT, FEW_SHOT_RIDGE = 5, 16, 0.1


def fit_whitening(features: Tensor, ridge: float = 0) -> tuple[Tensor, Tensor]:
    """Return the mean and the matrix W for which (features - mean) @ W has unit covariance, shrunk by `ridge`."""
    origin = features.mean(0).double()  # near enough to the mean that nothing cancels
    covariance, offset = origin.new_zeros(len(origin), len(origin)), torch.zeros_like(origin)
    for chunk in features.split(CHUNK_SIZE):
        covariance += compute_gram(centered := chunk.to(torch.float64, copy=True).sub_(origin))
        offset += centered.sum(0) / len(features)
    covariance, mean = covariance.div_(len(features)).addr_(offset, offset, alpha=-1), origin + offset
    std = covariance.diagonal().sqrt()
    scale = (1 / std).where(std > 1e-6 * mean.abs(), 0)  # a constant column varies only by rounding
    correlation = covariance.mul_(scale).mul_(scale[:, None])
    correlation.diagonal().add_(ridge + EIGENVALUE_FLOOR * correlation.norm().clamp(min=1))
    return mean, torch.linalg.solve_triangular(torch.linalg.cholesky(correlation), scale.diag(), upper=False).T


def regress_targets(features: Tensor, targets: Tensor, train: Tensor) -> Tensor:
    """Regress `targets` on the features by least squares, and return the prediction for every row."""
    check_same_length(features, targets, train)
    train_features, train_targets = features.flatten(1)[train], targets[train]
    mean, whitening = fit_whitening(train_features)
    products = mean.new_zeros(len(mean), targets.shape[1])
    for chunk, chunk_targets in zip(train_features.split(CHUNK_SIZE), train_targets.split(CHUNK_SIZE), strict=True):
        products += chunk.to(torch.float64, copy=True).sub_(mean).T @ chunk_targets.double()
    weight, bias = whitening @ (whitening.T @ products) / len(train_targets), train_targets.mean(0, dtype=torch.float64)
    chunks = (chunk.to(torch.float64, copy=True).sub_(mean) for chunk in features.flatten(1).split(CHUNK_SIZE))
    return torch.cat([chunk @ weight + bias for chunk in chunks])


def whitened_probe_errors(features: Tensor, labels: Tensor, train: Tensor, erased: Tensor) -> Tensor:
    """Return each evaluated row's squared error over the variance: one column for erased classes, one for retained."""
    train, labels = train.bool(), labels.long()
    check_same_length(labels, erased)
    one_hot = labels[:, None] == torch.arange(int(labels.max()) + 1, device=labels.device)
    scores, targets = regress_targets(features, one_hot, train)[~train].clamp(0, 1), one_hot[~train].double()
    is_erased = torch.isin(torch.arange(scores.shape[1], device=labels.device), labels[erased.bool()])
    errors, variances = (scores - targets).square(), targets.var(0, correction=0)
    if not (variances[is_erased].any() and variances[~is_erased].any()):
        raise ValueError("The test samples must include both erased and retained classes.")
    return torch.stack([errors[:, mask].sum(1) / variances[mask].sum() for mask in (is_erased, ~is_erased)], 1)


def whitened_probe(features: Tensor, labels: Tensor, train: Tensor, erased: Tensor) -> Tensor:
    """Compute R², the fraction of the erased classes' one-hot variance that a linear probe explains on unseen rows."""
    return 1 - whitened_probe_errors(features, labels, train, erased)[:, 0].mean()


def head_recovery_scores(features: Tensor, labels: Tensor, train: Tensor, erased: Tensor) -> Tensor:
    """Refit each erased class's head row from `SHOT_COUNT` samples, and score the evaluated rows for any of them.

    The result has one column for each of `DRAW_COUNT` random choices of the samples.
    """
    check_same_length(features, labels, train, erased)
    features, train, erased = features.flatten(1), train.bool(), erased.bool()
    if not ((train & erased).any() and (train & ~erased).any()):
        raise ValueError("The training samples must include both erased and retained classes.")
    mean, whitening = fit_whitening(features[train & ~erased], FEW_SHOT_RIDGE)
    evaluated, generator = features[~train].double() - mean, torch.Generator().manual_seed(0)
    scores = evaluated.new_full((len(evaluated), DRAW_COUNT), -torch.inf)
    for label in labels[train & erased].unique():
        rows = (train & (labels == label)).nonzero().flatten()
        draws = torch.stack([torch.randperm(len(rows), generator=generator)[:SHOT_COUNT] for _ in range(DRAW_COUNT)])
        directions = (features[rows[draws.to(rows.device)]].double().mean(1) - mean) @ whitening
        scores = scores.maximum(evaluated @ (whitening @ F.normalize(directions, dim=1).T))
    return scores


def head_recovery(features: Tensor, labels: Tensor, train: Tensor, erased: Tensor) -> Tensor:
    """Compute the mean AUC with which `head_recovery_scores` detect the erased classes."""
    scores = head_recovery_scores(features, labels, train, erased)
    return torch.stack([membership_auc(column, erased[~train.bool()]) for column in scores.T]).mean()


class WhitenedProbe(SampleMetric):
    """See `whitened_probe`."""

    higher_is_better = False
    state_ndims: ClassVar = {"index": 1, "features": 2, "labels": 1, "train_mask": 1, "erased": 1}

    def update(self, features: Tensor, labels: Tensor, train: Tensor, erased: Tensor, index: Tensor) -> None:
        self._append_samples(index, features, labels, train, erased)

    def compute(self) -> Tensor:
        return whitened_probe(*self._get_columns())


class HeadRecovery(WhitenedProbe):
    """See `head_recovery`."""

    def compute(self) -> Tensor:
        return head_recovery(*self._get_columns())
