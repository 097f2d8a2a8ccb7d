"""The linear discriminant between a class's erased and its retained counts, located at the centroids."""

from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from otk.proxy.codebook import Codebook

_FITTERS, _MAX_CACHED_COUNT = WeakKeyDictionary[Codebook, Any](), 1024
"""A request refits only the classes whose counts it changed. The cache ends with its codebook, as at a purge."""


def fit_discriminant(codebook: Codebook, ridge: float, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias for the two rows of `counts`. `ridge` is added to the covariance's diagonal."""
    if codebook not in _FITTERS:
        _FITTERS[codebook] = lru_cache(_MAX_CACHED_COUNT)(partial(_solve_discriminant, codebook.centroids))
    return _FITTERS[codebook](ridge, counts.float().numpy().tobytes())


def _solve_discriminant(centroids: Tensor, ridge: float, counts: bytes) -> tuple[Tensor, Tensor]:
    """`counts` holds a class's erased and its retained counts, in float32."""
    pair = torch.frombuffer(bytearray(counts), dtype=torch.float32).view(2, -1).double()
    pair, centroids = pair[:, pair.any(0)], centroids[pair.any(0)].double()
    totals = pair.sum(1).clamp(min=1e-12)
    means = pair @ centroids / totals[:, None]
    covariance = ((centroids.T * pair.sum(0)) @ centroids - (means.T * totals) @ means) / totals.sum()
    covariance.diagonal().add_(ridge)
    weight = torch.linalg.solve(covariance, means[0] - means[1])
    return weight, (totals[0] / totals[1]).log() - weight @ means.mean(0)
