"""Projections from centered features to the codebook's embedding space, each with its inverse."""

import torch
import torch.nn.functional as F
from torch import Tensor

from otk.proxy.packed_matrix import PackedSymmetricMatrix


def compute_principal_axes(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return up to `count` leading eigenvalues and eigenvectors of rowsᵀ rows, without those at rounding level."""
    is_wide = len(rows) < rows.shape[1]  # the smaller of the two products has the same eigenvalues
    eigenvalues, axes = torch.linalg.eigh(_compute_gram(rows.T if is_wide else rows))
    count = min(count, int((eigenvalues > 1e-6 * eigenvalues.sum()).sum()))
    eigenvalues, axes = eigenvalues.flip(0)[:count], axes.flip(1)[:, :count]
    return eigenvalues, rows.T.double() @ axes / eigenvalues.sqrt() if is_wide else axes


def fit_guided_pca(centered: Tensor, targets: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Fit PCA in a metric that gives half its weight to the directions that predict `targets`: logits or labels."""
    eigenvalues, axes = compute_principal_axes(centered, 4 * width)
    variances = eigenvalues / len(centered)
    whitening = axes / variances.sqrt()
    logits = (targets - targets.mean(1, keepdim=True) if targets.ndim > 1 else F.one_hot(targets)).float()
    coefficients = whitening.T @ (centered.T @ (logits - logits.mean(0))).double()
    halves = [(variances / variances.sum()).sqrt().diag(), coefficients.T / coefficients.norm().clamp(min=1e-15)]
    weights, directions = compute_principal_axes(torch.cat(halves), width)
    # With logits, scale halfway to whitening: at full scale the class directions dominate the groups within classes.
    scale = (weights.sqrt() / weights.sqrt().mean()) ** (0.5 if targets.ndim > 1 else 1)
    return (whitening @ directions * scale).float(), ((axes * variances.sqrt()) @ directions / scale).T.float()


def fit_discriminants(centered: Tensor, targets: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Fit Fisher's discriminants of labels, with shrinkage. From few images they generalize better than PCA."""
    counts = targets.bincount().clamp(min=1)
    means = centered.new_zeros(len(counts), centered.shape[1]).index_add_(0, targets, centered) / counts[:, None]
    residuals = centered - means[targets]
    variances, axes = torch.linalg.eigh(_compute_gram(residuals) / len(residuals))
    whitening = axes / (variances + 0.3 * variances.mean() + 1e-6 * centered.square().mean()).sqrt()
    eigenvalues, directions = compute_principal_axes(centered.double() @ whitening, width)
    projection = whitening @ directions
    return projection.float(), ((centered.double() @ projection).T @ centered.double() / eigenvalues[:, None]).float()


def _compute_gram(rows: Tensor) -> Tensor:
    return PackedSymmetricMatrix.from_rows(rows).to_dense().double()
