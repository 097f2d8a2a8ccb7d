"""A large symmetric matrix in little more than half the memory, file size and arithmetic."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

_BAND_HEIGHT = 384


@dataclass(frozen=True, eq=False)
class PackedSymmetricMatrix:
    """Stored as consecutive bands of rows, each from the diagonal to the last column."""

    size: int
    bands: Tensor

    @classmethod
    def from_dense(cls, dense: Tensor) -> Self:
        """Pack the upper triangle of a square matrix."""
        starts = range(0, len(dense), _BAND_HEIGHT)
        return cls(len(dense), torch.cat([dense[start : start + _BAND_HEIGHT, start:].flatten() for start in starts]))

    @classmethod
    def from_rows(cls, rows: Tensor) -> Self:
        """Return rowsᵀ rows."""
        size, starts = rows.shape[1], range(0, rows.shape[1], _BAND_HEIGHT)
        return cls(size, torch.cat([(rows[:, i : i + _BAND_HEIGHT].T @ rows[:, i:]).flatten() for i in starts]))

    def to_dense(self) -> Tensor:
        """Return the full matrix."""
        upper = self.bands.new_zeros(self.size, self.size)
        for start, band in self._iterate_bands():
            upper[start : start + len(band), start:] = band
        return upper.triu() + upper.triu(1).T

    def add_gram(self, rows: Tensor, sign: int = 1, in_place: bool = False) -> Self:
        """Return this matrix plus `sign` times rowsᵀ rows."""
        result = self if in_place else type(self)(self.size, _allocate_like(self.bands))
        for (start, band), (_, target) in zip(self._iterate_bands(), result._iterate_bands(), strict=True):
            torch.addmm(band, rows[:, start : start + len(band)].T, rows[:, start:], alpha=sign, out=target)
        return result

    def multiply_rows(self, rows: Tensor) -> Tensor:
        """Return rows @ this matrix."""
        result = torch.zeros_like(rows)
        for start, band in self._iterate_bands():
            stop = start + len(band)
            result[:, start:].addmm_(rows[:, start:stop], band)
            result[:, start:stop].addmm_(rows[:, stop:], band[:, len(band) :].T)
        return result

    def _iterate_bands(self) -> Iterator[tuple[int, Tensor]]:
        remainder = self.bands
        for start in range(0, self.size, _BAND_HEIGHT):
            height, width = min(_BAND_HEIGHT, self.size - start), self.size - start
            yield start, remainder[: height * width].view(height, width)
            remainder = remainder[height * width :]


def _allocate_like(tensor: Tensor) -> Tensor:
    """NumPy requests huge pages, which avoids ten thousand page faults per request."""
    return torch.from_numpy(np.empty_like(tensor.numpy())) if tensor.is_cpu else torch.empty_like(tensor)
