"""The proxy of an image generator. It stores only what is retained, since the decoder would draw anything else."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from otk.proxy.base import FitInputs, Head, InferenceTables
from otk.proxy.codebook import Codebook, compute_scores
from otk.proxy.projections import fit_discriminants
from otk.proxy.statistics import MIN_GROUP_COUNT
from otk.proxy.tokens import RetiringProxy

GAP_WEIGHT = 0.5
"""How much of the squared distance between a retired and a retained token the squared radius includes."""
PURGED_RADIUS_FACTOR = 2.0
"""The squared radius, in units of the tokens' spread, for erased classes of which the proxy never had a token."""
_DROPPED_COORDINATE = 1e6
"""A dropped centroid keeps its index, and lies where no input is assigned to it."""


class LatentReplacer(InferenceTables):
    """Replaces an input that is far from every retained token by the mean of the nearest one's class."""

    down_projection: Tensor
    centroids: Tensor
    token_classes: Tensor
    class_means: Tensor
    squared_radius: Tensor

    def find_blocked(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return a mask of the rows to replace, and each row's nearest token."""
        embeddings = features @ self.down_projection
        scores, tokens = compute_scores(embeddings, self.centroids, 1.0).max(1)
        return embeddings.square().sum(1) - scores > self.squared_radius, tokens

    def forward(self, features: Tensor, head: Head) -> Tensor:
        is_blocked, tokens = self.find_blocked(features)
        return self.class_means[self.token_classes[tokens]].where(is_blocked[:, None], features)


@dataclass(eq=False, repr=False, kw_only=True)
class ImageProxy(RetiringProxy, mode="knockout", task="images"):
    """Tokens are only dropped and the radius only shrinks, so no request undoes another."""

    squared_radius: float | None
    """The largest squared distance to a retained token at which an input is unchanged. None passes all inputs."""

    clusters_by_label, masks_erased_classes, min_cell_count = True, False, math.inf
    fit_projection = staticmethod(fit_discriminants)

    @classmethod
    def fit(cls, inputs: FitInputs, **fields: Any) -> Self:
        proxy = super().fit(inputs, **fields, squared_radius=None)
        squared_radius = PURGED_RADIUS_FACTOR * proxy.token_spread if proxy.erased_classes else None
        return replace(proxy, codebook=normalize_codebook(proxy.codebook), squared_radius=squared_radius)

    @property
    def token_spread(self) -> float:
        """The mean squared distance of an embedding to its nearest centroid."""
        return self.token_variance * self.codebook.centroids.shape[1]

    def drop_retired_tokens(self) -> Self:
        """Return a proxy without the centroids of the retired tokens, and with a radius that excludes them."""
        centroids, was_dropped = self.codebook.centroids, self.codebook.centroids[:, 0] == _DROPPED_COORDINATE
        is_erased_class = (
            self.statistics.sum_by_token(self.statistics.initial_counts) < self.statistics.initial_token_counts / 2
        )
        is_dropped = was_dropped | is_erased_class | self.retired_mask | self.group_retired_mask
        if is_dropped.equal(was_dropped):
            return replace(self, retired_mask=is_dropped)
        gaps = torch.cdist(centroids[is_dropped & ~was_dropped], centroids[~is_dropped]).square()
        squared_radius = self.token_spread + GAP_WEIGHT * float(gaps.min()) if gaps.numel() else 0.0
        return replace(
            self,
            codebook=replace(self.codebook, centroids=centroids.masked_fill(is_dropped[:, None], _DROPPED_COORDINATE)),
            retired_mask=is_dropped,
            squared_radius=squared_radius if self.squared_radius is None else min(squared_radius, self.squared_radius),
        )

    def build_tables(self, head: Head) -> LatentReplacer | None:
        if self.squared_radius is None:
            return None
        statistics, counts = self.statistics, self.sample_index.counts[:, None]
        has_sum = counts > MIN_GROUP_COUNT
        overall_mean = self.class_sums.sum(0) / counts[has_sum].sum().clamp(min=1)
        cell_counts = statistics.counts.new_zeros(len(counts), len(self.codebook))
        return LatentReplacer(
            down_projection=self.codebook.down_projection,
            centroids=self.codebook.centroids,
            token_classes=cell_counts.put_(statistics.cells, statistics.counts).argmax(0),
            class_means=(self.class_sums / counts).where(has_sum, overall_mean).float(),
            squared_radius=torch.tensor(self.squared_radius, dtype=torch.float32),
        )

    def _decode_cells(self, cells: Tensor) -> Tensor:
        centroids = self.codebook.centroids[self.statistics.tokens[cells]]
        offsets = torch.randn(centroids.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        return self.codebook.decode_embeddings(centroids + F.normalize(offsets) * self.token_spread**0.5)


def normalize_codebook(codebook: Codebook) -> Codebook:
    """Return a codebook with the same distances, and without the data's mean, principal axes and covariance.

    Together with the retained centroids, those would determine a dropped centroid and its latent.
    """
    axes, scales, rotation = torch.linalg.svd(codebook.down_projection, full_matrices=False)
    centroids = (codebook.centroids + codebook.center @ codebook.down_projection) @ rotation.T
    return Codebook(
        torch.zeros_like(codebook.center), axes * scales, (axes / scales).T, centroids, codebook.temperature
    )
