"""A model's features and logits on the training and test samples: the input of a classification audit."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from otk.errors import OTKError

_REQUIRED_ARRAYS = "features", "logits", "labels", "member"
_INTERMEDIATE_PREFIX = "intermediate."


@dataclass(frozen=True, eq=False)
class Features:
    """One row per sample, in the same order for every model. On disk it is an `.npz` file with these arrays."""

    features: Tensor
    logits: Tensor
    labels: Tensor
    member: Tensor
    """True for the samples of the original's training set, False for test samples."""
    intermediate: Mapping[str, Tensor] = field(default_factory=dict)
    """Pooled activations before `features`, by name. On disk they are the optional arrays `intermediate.NAME`."""

    def __post_init__(self) -> None:
        shapes = {name: tuple(getattr(self, name).shape) for name in _REQUIRED_ARRAYS}
        if list(map(len, shapes.values())) != [2, 2, 1, 1] or len({shape[0] for shape in shapes.values()}) > 1:
            raise OTKError(f"Expected two matrices and two vectors with one row per sample, got {shapes}.")
        if not _is_finite(self.features) or not (self.logits < torch.inf).all():
            raise OTKError("`features` or `logits` holds NaN or infinite values.")
        if self.member.all() or not self.member.any():
            raise OTKError("`member` must mark both training samples (true) and test samples (false).")
        if self.labels.min() < 0 or self.labels.max() >= self.logits.shape[1]:
            raise OTKError(f"`labels` must be from 0 to {self.logits.shape[1] - 1}, the index of the last logit.")
        for name, values in self.intermediate.items():
            if values.ndim != 2 or len(values) != len(self.labels) or not _is_finite(values):
                raise OTKError(f"`intermediate[{name!r}]` must be a finite matrix with {len(self.labels)} rows.")

    def to_tensors(self) -> dict[str, Tensor]:
        """Return all tensors by their names on disk."""
        intermediate = {_INTERMEDIATE_PREFIX + name: values for name, values in self.intermediate.items()}
        return {name: getattr(self, name) for name in _REQUIRED_ARRAYS} | intermediate

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        """Invert `to_tensors`, converting to the dtypes that the audit uses."""
        features, logits, labels, member = (tensors[name] for name in _REQUIRED_ARRAYS)
        intermediate = {
            name.removeprefix(_INTERMEDIATE_PREFIX): values.float()
            for name, values in tensors.items()
            if name.startswith(_INTERMEDIATE_PREFIX)
        }
        return cls(features.float(), logits.float(), labels.long(), member.bool(), intermediate)

    def save(self, path: str | Path) -> None:
        """Write an `.npz` file. It holds every sample's features, so it is as sensitive as the data."""
        arrays: dict[str, Any] = {name: values.cpu().numpy() for name, values in self.to_tensors().items()}
        with Path(path).open("wb") as file:
            np.savez(file, **arrays)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read an `.npz` file from any toolkit."""
        try:
            with np.load(path, allow_pickle=False) as file:
                names = [*_REQUIRED_ARRAYS, *(name for name in file.files if name.startswith(_INTERMEDIATE_PREFIX))]
                tensors = {name: torch.from_numpy(file[name]) for name in names}
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise OTKError(f"Cannot read features, logits, labels and member from {path}: {error}") from error
        return cls.from_tensors(tensors)


def _is_finite(values: Tensor) -> bool:
    return not values.numel() or bool(torch.stack(values.aminmax()).isfinite().all())  # faster than isfinite


def share_equal_tensors(views: Mapping[str, Features], device: torch.device | str = "cpu") -> dict[str, Features]:
    """Return `views` on `device` with one object for all equal tensors, because metrics are cached by identity."""
    distinct: list[tuple[Tensor, Tensor]] = []

    def deduplicate(tensor: Tensor) -> Tensor:
        for source, result in distinct:
            if source is tensor or (
                (source.dtype, source.device) == (tensor.dtype, tensor.device) and source.equal(tensor)
            ):
                return result
        distinct.append((tensor, tensor.to(device)))
        return distinct[-1][1]

    return {
        name: Features.from_tensors({key: deduplicate(values) for key, values in view.to_tensors().items()})
        for name, view in views.items()
    }
