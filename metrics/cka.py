"""Linear centered kernel alignment (Kornblith et al. 2019), accumulated in float64 moments.

Each row is augmented to u = [x̃, |x̃|², 1], with x̃ = (x - origin) / scale. The sums of u uᵀ determine both estimators,
and an affine map of x̃ is a linear map of u. The sums are therefore accumulated around an origin within the data, which
avoids cancellation, and are centered only in `compute`. A *frame* is the vector [origin, scale].
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from otk.metrics.base import CHUNK_SIZE, ListStateMetric, check_same_length, compute_gram

_MOMENT_PAIRS = ((0, 0), (1, 1), (0, 1))  # xx, yy, xy


def cka(x: Tensor, y: Tensor, unbiased: bool = False) -> Tensor:
    """Compute the similarity of two representations: 1 if they differ only by rotation, scale and offset.

    >>> x = torch.tensor([[0.0, 1.0], [1.0, 3.0], [4.0, 2.0]])
    >>> round(float(cka(x, 5 * x.flip(1) + 7)), 6)
    1.0
    """
    metric = CKA(unbiased, sync_on_compute=False).to(x.device)
    metric.update(*(_reduce_width(rows.to(metric.device)) for rows in (x, y)))
    return metric.compute()


class CKA(ListStateMetric):
    """See `cka`. Memory depends on the two widths, not on the number of samples."""

    higher_is_better = True
    full_state_update = True  # otherwise `forward` would append one set of moments per batch
    state_ndims: ClassVar = {"x_frame": 2, "y_frame": 2, "xx_moment": 3, "yy_moment": 3, "xy_moment": 3}

    def __init__(self, unbiased: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.unbiased = unbiased

    def update(self, x: Tensor, y: Tensor) -> None:
        check_same_length(x, y)
        if not len(x):
            return
        x, y = x.detach().reshape(len(x), -1), y.detach().reshape(len(y), -1)
        widths = x.shape[1], y.shape[1]
        if not self.x_frame:
            zeros = (x.new_zeros(()).expand(1, widths[i] + 2, widths[j] + 2) for i, j in _MOMENT_PAIRS)
            self._append_states(_create_frame(x)[None], _create_frame(y)[None], *zeros)
        x_frame, y_frame, *moments = (getattr(self, name)[0][0] for name in self.state_ndims)
        if widths != (expected_widths := (len(x_frame) - 1, len(y_frame) - 1)):
            raise ValueError(f"`x` and `y` have widths {widths}, but had {expected_widths} in earlier batches.")
        for x_chunk, y_chunk in zip(x.split(CHUNK_SIZE), y.split(CHUNK_SIZE), strict=True):
            augmented = _augment_rows(x_chunk, x_frame), _augment_rows(y_chunk, y_frame)
            for moment, (i, j) in zip(moments, _MOMENT_PAIRS, strict=True):
                moment += compute_gram(augmented[i]) if i == j else augmented[i].T @ augmented[j]

    def compute(self) -> Tensor:
        # Each process, and each merged metric, contributes one shard with frames of its own.
        (x_frame, y_frame, *moments), *shards = zip(*self._get_states(), strict=True)
        for shard in shards:
            frame_pairs = zip(shard[:2], (x_frame, y_frame), strict=True)
            transforms = [((old[:-1] - new[:-1]) / new[-1], old[-1] / new[-1]) for old, new in frame_pairs]
            moments = list(map(torch.add, moments, _transform_moments(shard[2:], transforms)))
        if (sample_count := int(moments[0][-1, -1])) < (min_count := 4 if self.unbiased else 2):
            raise ValueError(f"CKA with unbiased={self.unbiased} needs at least {min_count} rows, got {sample_count}.")
        # Center in the frame's units: adding the mean to a large origin would lose it to rounding.
        centered = _transform_moments(moments, [(-moment[:-2, -1] / sample_count, 1.0) for moment in moments[:2]])
        xx, yy, xy = (_compute_hsic(moment, self.unbiased) for moment in centered)
        for name, hsic in (("x", xx), ("y", yy)):
            if not hsic.isfinite():
                raise ValueError(f"{name} holds NaN or infinite values, so CKA is undefined.")
            if hsic <= 0:
                raise ValueError(f"{name} does not vary enough between the samples, so CKA is undefined.")
        return xy / (xx.sqrt() * yy.sqrt())


def _create_frame(rows: Tensor) -> Tensor:
    """Use a sample as the origin, so that a constant column becomes exactly 0."""
    scale = rows.abs().max().double()
    return torch.cat([rows[0].double(), torch.where(scale > 0, scale, 1.0)[None]])


def _augment_rows(rows: Tensor, frame: Tensor) -> Tensor:
    augmented = frame.new_empty(len(rows), len(frame) + 1)
    normalized = augmented[:, :-2].copy_(rows).sub_(frame[:-1]).div_(frame[-1])
    augmented[:, -2] = torch.linalg.vector_norm(normalized, dim=1).square()
    augmented[:, -1] = 1
    return augmented


def _transform_moments(moments: Sequence[Tensor], transforms: Sequence[tuple[Tensor, Any]]) -> list[Tensor]:
    """Return the moments of factor * x̃ + offset, given one (offset, factor) for x and one for y."""

    def transform_rows(moment: Tensor, offset: Tensor, factor: Tensor | float) -> Tensor:
        linear, quadratic, constant = moment[:-2], moment[-2], moment[-1]
        quadratic = factor**2 * quadratic + 2 * factor * offset @ linear + offset @ offset * constant
        return torch.vstack([(factor * linear).addr_(offset, constant), quadratic, constant])

    pairs = zip(moments, _MOMENT_PAIRS, strict=True)
    return [transform_rows(transform_rows(moment, *transforms[i]).T, *transforms[j]).T for moment, (i, j) in pairs]


def _reduce_width(rows: Tensor) -> Tensor:
    """Return rows with the same pairwise distances, and no more columns than rows."""
    if not 0 < len(rows) < rows[:1].numel() // 2:
        return rows
    rows = rows.flatten(1).double()
    return torch.linalg.qr((rows - rows[0]).T, mode="r").R.T


def _compute_hsic(moment: Tensor, unbiased: bool) -> Tensor:
    """Compute the Hilbert-Schmidt criterion of a centered moment, up to a factor (unbiased: Song et al. 2012)."""
    hsic, n = moment[:-2, :-2].square().sum(), moment[-1, -1]
    if not unbiased:
        return hsic
    return hsic - n / (n - 2) * moment[-2, -2] + moment[-2, -1] * moment[-1, -2] / ((n - 1) * (n - 2))
