"""The frozen part of a proxy: how features are assigned to codebook tokens."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from otk.proxy.base import Head

MIN_RELATIVE_WEIGHT = 1e-3
"""A token's weight is exactly 0 below this fraction of the sample's largest weight."""


@dataclass(frozen=True, eq=False)
class Codebook:
    """It is never edited after attach, so that a request subtracts exactly what attach added."""

    center: Tensor
    down_projection: Tensor
    """The embedding is z_e = (z - center) @ down_projection."""
    inverse_projection: Tensor
    """The least-squares map from z_e back to z - center."""
    centroids: Tensor
    """One embedding per codebook token."""
    temperature: float
    """τ, in units of squared distance between embeddings."""

    def __len__(self) -> int:
        return len(self.centroids)

    def embed_features(self, features: Tensor) -> Tensor:
        """Return z_e in float64, as the statistics require."""
        return (features.double() - self.center.double()) @ self.down_projection.double()

    def decode_embeddings(self, embeddings: Tensor) -> Tensor:
        """Map embeddings back to features."""
        return embeddings @ self.inverse_projection + self.center

    def assign_tokens(self, embeddings: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the row, the token and the value of each weight that `sparse_softmax_` would leave above 0."""
        scores = compute_scores(embeddings, self.centroids.to(embeddings.dtype), self.temperature)
        largest = scores.amax(1, keepdim=True)
        rows, tokens = (scores > largest + math.log(MIN_RELATIVE_WEIGHT)).nonzero(as_tuple=True)
        weights = (scores[rows, tokens] - largest[rows, 0]).exp_().sub_(MIN_RELATIVE_WEIGHT).clamp_(min=0)
        return rows, tokens, weights / torch.zeros_like(largest[:, 0]).index_add_(0, rows, weights)[rows]

    def move_to_classes(self, features: Tensor, labels: Tensor, head: Head) -> Tensor:
        """Synthesize features for classes without samples: swap each row's largest logit with that of its label."""
        logits = head(features)
        jacobian = head(self.center + self.inverse_projection) - head(self.center[None])
        largest, winners = logits.max(1, keepdim=True)
        swapped = logits.scatter(1, winners, logits.gather(1, labels[:, None])).scatter(1, labels[:, None], largest)
        inverse = torch.linalg.pinv(jacobian - jacobian.mean(1, keepdim=True), rtol=1e-3)
        return features + (swapped - logits) @ inverse @ self.inverse_projection


def split_for_cache(rows: Tensor) -> tuple[Tensor, ...]:
    """Split into blocks whose scores fit a CPU's cache, or that keep an accelerator busy."""
    return rows.split(512 if rows.is_cpu else 8192)


def compute_scores(embeddings: Tensor, codewords: Tensor, temperature: Tensor | float) -> Tensor:
    """Return -|z_e - c|² / τ for each embedding and codeword, up to a constant per row."""
    return torch.addmm(codewords.square().sum(1) / -temperature, embeddings * (2 / temperature), codewords.T)


def sparse_softmax_(scores: Tensor) -> Tensor:
    """Apply, in place, a softmax whose weights are lowered by `MIN_RELATIVE_WEIGHT` and clamped at 0.

    Unlike a threshold this is continuous, so rounding in the encoder cannot move a sample's weight between tokens.
    """
    weights = scores.sub_(scores.amax(1, keepdim=True)).clamp_(min=-20).exp_().sub_(MIN_RELATIVE_WEIGHT).clamp_(min=0)
    return weights.div_(weights.sum(1, keepdim=True))
