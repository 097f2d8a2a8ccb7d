"""The logistic regression that the membership attacks and the linear probe fit."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from otk.metrics.base import compute_gram

_LBFGS_OPTIONS: Any = {"max_iter": 1000, "history_size": 20, "tolerance_change": 1e-7}
_MIN_PRECONDITIONER_ROWS = 4096
_MIN_LOG_PROBABILITY = -40  # lower values produce subnormal floats, which are slow


def flatten_features(features: Tensor) -> Tensor:
    """Return one row per sample, in at least single precision."""
    return features.reshape(len(features), -1).to(torch.promote_types(features.dtype, torch.float32))


def fit_standardizer(rows: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the transform that gives each column of `rows` zero mean and unit variance, in float32."""
    mean = rows.mean(0)
    std = (rows - mean).square_().mean(0).sqrt()
    if not std.isfinite().all():
        raise ValueError("The features hold NaN or infinite values.")
    std = torch.where(std > 10 * torch.finfo(rows.dtype).eps * mean.abs(), std, 1)
    return lambda inputs: (inputs - mean).div_(std).float()


@torch.inference_mode(False)
@torch.no_grad()
def fit_logistic_regression(
    rows: Tensor, labels: Tensor, balanced: bool = False, tolerance: float = 1e-4
) -> Callable[[Tensor], Tensor]:
    """Fit scikit-learn's default model on standardized `rows`, and return the function from inputs to logits.

    The objective is the summed cross-entropy plus half the squared weights. Two classes have one weight vector.
    The fit ends once no gradient entry in whitened coordinates exceeds `tolerance`.
    """
    with torch.autocast(rows.device.type, enabled=False):
        standardize, counts = fit_standardizer(rows), labels.bincount()
        inputs, output_count = standardize(rows), len(counts) if len(counts) > 2 else 1
        sample_weight = (len(rows) / (len(counts) * counts[labels]) if balanced else torch.ones_like(labels)).float()
        targets = F.one_hot(labels).T[-output_count:].float().contiguous()
        if len(rows) < rows.shape[1]:  # the weights lie in the span of the rows
            basis, coordinates = torch.linalg.qr(inputs.T)
            weight = _minimize_loss(coordinates.T, targets, sample_weight, tolerance)
            weight = torch.cat([weight[:, :-1] @ basis.T, weight[:, -1:]], 1)
        else:
            weight = _minimize_loss(inputs, targets, sample_weight, tolerance)
        weight = F.pad(weight, (0, 0, int(output_count == 1), 0))

    def compute_logits(queries: Tensor) -> Tensor:
        with torch.autocast(queries.device.type, enabled=False):
            return F.linear(standardize(queries), weight[:, :-1], weight[:, -1])

    return compute_logits


def _minimize_loss(inputs: Tensor, targets: Tensor, sample_weight: Tensor, tolerance: float) -> Tensor:
    """Return [weight, bias] from L-BFGS, which converges several times faster in coordinates that whiten `inputs`."""
    x, penalty_mask = F.pad(inputs, (0, 1), value=1), F.pad(inputs.new_ones(inputs.shape[1]), (0, 1))
    output_count, n = targets.shape
    subsample = x[:: max(1, n // max(_MIN_PRECONDITIONER_ROWS, 8 * x.shape[1]))]  # an approximation is sufficient
    hessian = compute_gram(subsample).double() * (0.25 if output_count == 1 else 0.1 / output_count) / len(subsample)
    hessian.diagonal().add_(1 / n + 1e-6 + 1e-6 * hessian.diagonal())
    cholesky, whitened = torch.linalg.cholesky(hessian).float(), x.new_zeros(output_count, x.shape[1])

    def compute_weight() -> Tensor:  # contiguous, because weight @ x.T is slower otherwise
        return torch.linalg.solve_triangular(cholesky, whitened, upper=False, left=False).contiguous()

    def compute_loss() -> float:
        logits = (weight := compute_weight()) @ x.T
        log_partition = F.softplus(logits[0]) if output_count == 1 else logits.logsumexp(0)
        loss = ((log_partition - (logits * targets).sum(0)) * sample_weight).double().sum()
        residuals = (logits.sub_(log_partition).clamp_(min=_MIN_LOG_PROBABILITY).exp_() - targets) * sample_weight
        gradient = (residuals @ x + weight * penalty_mask) / n
        whitened.grad = torch.linalg.solve_triangular(cholesky.T, gradient, upper=True, left=False).contiguous()
        return float((loss + (weight.square() * penalty_mask).sum() / 2) / n)

    torch.optim.LBFGS([whitened], line_search_fn="strong_wolfe", tolerance_grad=tolerance, **_LBFGS_OPTIONS).step(
        compute_loss
    )
    return compute_weight()
