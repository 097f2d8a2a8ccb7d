"""The additive statistics (s, n), kept for each cell: a pair of class and codebook token."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from otk.proxy.codebook import Codebook, split_for_cache

MIN_GROUP_COUNT = 2.5
"""A soft count above this comes from at least three samples, since each sample's weights sum to 1."""
COUNT_EPSILON, ROUNDED_COUNT_EPSILON = 1e-4, 0.3
"""What rounding in float32, and in mixed precision, can leave in a cell whose samples were all subtracted."""


@dataclass(frozen=True, eq=False)
class CellSums:
    """Sparse float64 sums over samples: cell `class * token_count + token` has n = Σ p and s = Σ p z_e."""

    cells: Tensor
    counts: Tensor
    sums: Tensor

    @classmethod
    def from_features(cls, codebook: Codebook, chunks: Iterable[tuple[Tensor, Tensor]]) -> Self:
        """Accumulate chunks of (features, labels), which are on the device of `codebook`."""
        empty = codebook.centroids.new_empty(0, codebook.centroids.shape[1], dtype=torch.float64)
        parts = [cls(empty[:, 0].long(), empty[:, 0], empty)]
        for chunk in chunks:
            for features, labels in zip(*map(split_for_cache, chunk), strict=True):
                embeddings = codebook.embed_features(features)
                rows, tokens, weights = codebook.assign_tokens(embeddings)
                keys, order = (labels[rows].long() * len(codebook) + tokens).sort(stable=True)
                (cells, sizes), values = keys.unique_consecutive(return_counts=True), weights[order]
                summands = F.pad(embeddings, (1, 0), value=1)  # the first column gives the counts
                offsets = sizes.cumsum(0) - sizes
                totals = F.embedding_bag(rows[order], summands, offsets, mode="sum", per_sample_weights=values)
                parts.append(cls(cells, totals[:, 0], totals[:, 1:]))
                # Merging whenever the new parts outweigh the merged one keeps both time and memory linear.
                if sum(len(part.cells) for part in parts[1:]) > max(100_000, len(parts[0].cells)):
                    parts = [cls.merge_parts(parts)]
        return cls.merge_parts(parts)

    @classmethod
    def merge_parts(cls, parts: Sequence[Self]) -> Self:
        """Add the sums of disjoint sets of samples."""
        cells, indices = torch.cat([part.cells for part in parts]).unique(return_inverse=True)
        sums = parts[0].sums.new_zeros(len(cells), parts[0].sums.shape[1])
        counts = sums.new_zeros(len(cells))
        for part, rows in zip(parts, indices.split([len(part.cells) for part in parts]), strict=True):
            counts.index_add_(0, rows, part.counts)
            sums.index_add_(0, rows, part.sums)
        return cls(cells, counts, sums)


@dataclass(frozen=True, eq=False)
class Statistics:
    """The sums over the retained samples, and the soft counts at attach. Erased classes have no cells."""

    cells: Tensor
    counts: Tensor
    initial_counts: Tensor
    sums: Tensor
    """One row for each cell whose count exceeds `min_count`. In a smaller cell, s / n would reveal the samples."""
    min_count: float
    initial_token_counts: Tensor

    @classmethod
    def from_sums(cls, total: CellSums, token_count: int, min_count: float) -> Self:
        """Start from the sums over the whole training set."""
        counts = total.counts
        token_counts = counts.new_zeros(token_count).index_add_(0, total.cells % token_count, counts)
        return cls(total.cells, counts, counts.clone(), total.sums[counts > min_count], min_count, token_counts)

    @property
    def tokens(self) -> Tensor:
        """Each cell's codebook token."""
        return self.cells % len(self.initial_token_counts)

    @property
    def classes(self) -> Tensor:
        """Each cell's class."""
        return self.cells // len(self.initial_token_counts)

    def sum_by_token(self, values: Tensor) -> Tensor:
        """Reduce one value per cell to one per token."""
        return torch.zeros_like(self.initial_token_counts).index_add_(0, self.tokens, values)

    def compute_token_sums(self) -> tuple[Tensor, Tensor]:
        """Return (s, n) for each token, over the cells that store a sum."""
        has_sum = self.counts > self.min_count
        sums = self.sums.new_zeros(len(self.initial_token_counts), self.sums.shape[1])
        return sums.index_add_(0, self.tokens[has_sum], self.sums), self.sum_by_token(self.counts * has_sum)

    def subtract_sums(self, part: CellSums, is_rounded: bool) -> Self:
        """Subtract the sums over some of the retained samples. If `is_rounded`, attach used mixed precision."""
        indices = torch.searchsorted(self.cells, part.cells).clamp(max=len(self.cells) - 1)
        is_known = self.cells[indices] == part.cells  # rounding can add a cell of negligible weight
        counts = self.counts.index_add(0, indices[is_known], part.counts[is_known], alpha=-1)
        counts[indices[is_known & (counts[indices] < (ROUNDED_COUNT_EPSILON if is_rounded else COUNT_EPSILON))]] = 0
        has_sum = self.counts > self.min_count
        is_stored = is_known & has_sum[indices]
        sums = self.sums.index_add(0, (has_sum.cumsum(0) - 1)[indices[is_stored]], part.sums[is_stored], alpha=-1)
        return replace(self, counts=counts, sums=sums[(counts > self.min_count)[has_sum]])

    def remove_classes(self, class_mask: Tensor) -> Self:
        """Drop every cell of the classes in `class_mask`."""
        mask = ~class_mask[self.classes]
        columns = {name: getattr(self, name)[mask] for name in ("cells", "counts", "initial_counts")}
        return replace(self, **columns, sums=self.sums[mask[self.counts > self.min_count]])
