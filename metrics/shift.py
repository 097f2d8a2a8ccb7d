"""Compare the shift, or mean change of the features from the original model, of unlearning and of retraining.

The shifts of two models are comparable only if the models share a basis, as after the same initialization.
"""

from typing import ClassVar

import torch
from torch import Tensor

from otk.metrics.base import CHUNK_SIZE, ListStateMetric, Scalar, check_same_length


def mean_shift(original: Tensor, other: Tensor) -> Tensor:
    """Compute the mean change of the features, in float64."""
    if original.shape != other.shape or not len(original):
        raise ValueError(f"Expected equal, non-empty shapes, got {tuple(original.shape)} and {tuple(other.shape)}.")
    return _sum_differences(original, other) / len(original)


def shift_cosine(original: Tensor, unlearned: Tensor, reference: Tensor) -> Tensor:
    """Compute the cosine between the shifts of unlearning and of retraining: 1 if they are parallel."""
    return _compute_cosine(mean_shift(original, unlearned), mean_shift(original, reference))


def magnitude_ratio(original: Tensor, unlearned: Tensor, reference: Tensor) -> Tensor:
    """Divide the norm of unlearning's shift by that of retraining's: above 1 if unlearning overshoots."""
    return mean_shift(original, unlearned).norm() / _compute_norm(mean_shift(original, reference), "reference")


def asymmetry_gap(original: Tensor, unlearned: Tensor, reference: Tensor, forget: Tensor) -> Tensor:
    """Compute the shift cosine on the forget samples minus that on the retained samples."""
    masks = forget.bool(), ~forget.bool()
    return compute_cosine_gap(*(shift_cosine(original[mask], unlearned[mask], reference[mask]) for mask in masks))


def compute_cosine_gap[T: Scalar](forget_cosine: T, retain_cosine: T) -> T:
    """Compute the asymmetry gap from the two shift cosines."""
    return forget_cosine - retain_cosine


class _ShiftMetric(ListStateMetric):
    full_state_update = True  # otherwise `forward` would append one sum per batch
    state_ndims: ClassVar = {"unlearned_sum": 2, "reference_sum": 2}

    def _accumulate_shifts(self, original: Tensor, *others: Tensor) -> None:
        self._append_states(*(_sum_differences(original, other)[None] for other in others))
        for name in self.state_ndims:
            setattr(self, name, [self._concatenate_state(name).sum(0, keepdim=True)])

    def _get_sums(self) -> list[Tensor]:
        return [state.sum(0) for state in self._get_states()]


class ShiftCosine(_ShiftMetric):
    """See `shift_cosine`."""

    higher_is_better: bool | None = True

    def update(self, original: Tensor, unlearned: Tensor, reference: Tensor) -> None:
        check_same_length(original, unlearned, reference)
        self._accumulate_shifts(original, unlearned, reference)

    def compute(self) -> Tensor:
        return _compute_cosine(*self._get_sums())


class MagnitudeRatio(ShiftCosine):
    """See `magnitude_ratio`."""

    higher_is_better = None

    def compute(self) -> Tensor:
        unlearned, reference = self._get_sums()
        return unlearned.norm() / _compute_norm(reference, "reference")


class AsymmetryGap(_ShiftMetric):
    """See `asymmetry_gap`."""

    higher_is_better = False
    state_ndims = dict.fromkeys(["unlearned_forget", "reference_forget", "unlearned_retain", "reference_retain"], 2)

    def update(self, original: Tensor, unlearned: Tensor, reference: Tensor, forget: Tensor) -> None:
        check_same_length(original, unlearned, reference, forget)
        forget = forget.bool().view(-1, *[1] * (original.ndim - 1))
        # Indexing by a mask would synchronize with the device, so the excluded rows get a difference of zero.
        masked = (other.where(mask, original) for mask in (forget, ~forget) for other in (unlearned, reference))
        self._accumulate_shifts(original, *masked)

    def compute(self) -> Tensor:
        sums = self._get_sums()
        return compute_cosine_gap(_compute_cosine(*sums[:2]), _compute_cosine(*sums[2:]))


def _sum_differences(original: Tensor, other: Tensor) -> Tensor:
    chunks = zip(original.split(CHUNK_SIZE), other.split(CHUNK_SIZE), strict=True)
    return torch.stack([(new.double() - old).sum(0).flatten() for old, new in chunks]).sum(0)


def _compute_norm(shift: Tensor, model_name: str) -> Tensor:
    if not 0 < (norm := shift.norm()) < torch.inf:
        raise ValueError(f"The shift of `{model_name}` has norm {float(norm)}, so it has no direction.")
    return norm


def _compute_cosine(unlearned: Tensor, reference: Tensor) -> Tensor:
    return unlearned @ reference / (_compute_norm(unlearned, "unlearned") * _compute_norm(reference, "reference"))
