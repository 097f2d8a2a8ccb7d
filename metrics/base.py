"""Base classes whose float64 states survive dtype casts, and synchronize even if a process has no data."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric

CHUNK_SIZE = 2048
"""Rows that are converted to float64 at a time."""
_BAND_HEIGHT = 256


class Scalar(Protocol):
    """A scalar tensor, or another number type, such as an estimate that propagates its confidence interval."""

    def __sub__(self, other: Self, /) -> Self: ...
    def __truediv__(self, other: Self, /) -> Self: ...
    def __abs__(self) -> Any: ...


class FixedDtypeMetric(Metric):
    """A metric whose states follow a parent module to its device, but not to its dtype.

    MPS has no float64, so its metrics work on the CPU.
    """

    is_differentiable = False
    full_state_update = False

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Any = "") -> Any:
        device = fn(torch.empty(0, device=self.device)).device
        return super()._apply(lambda state: state.to("cpu" if device.type == "mps" else device), exclude_state)

    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        @wraps(update)
        def update_states(*args: Any, **kwargs: Any) -> None:
            args, kwargs = tree_map_only(
                Tensor, lambda tensor: tensor.cpu() if tensor.is_mps else tensor, (args, kwargs)
            )
            update(*args, **kwargs)

        return super()._wrap_update(update_states)


class ListStateMetric(FixedDtypeMetric):
    """Each state is a list of float64 tensors, concatenated along dimension 0. The data determines their sizes."""

    state_ndims: ClassVar[dict[str, int]]
    """The name of each state, and the number of dimensions of its tensors."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name in self.state_ndims:
            self.add_state(name, default=[], dist_reduce_fx=None)

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Append another metric's states. Unlike in torchmetrics, `full_state_update` does not prevent this."""
        if not isinstance(incoming_state, dict | type(self)):
            raise ValueError(f"`incoming_state` must be a dict or {type(self).__name__}, got {type(incoming_state)}.")
        states = incoming_state if isinstance(incoming_state, dict) else incoming_state.metric_state
        for name in self.state_ndims:
            getattr(self, name).extend(tensor.to(self.device, copy=True) for tensor in states[name])
        self._computed = None

    def _sync_dist(self, *args: Any, **kwargs: Any) -> None:
        # torchmetrics gathers once per list item, so every process must hold exactly one, of equal ndim and dtype.
        for name in self.state_ndims:
            setattr(self, name, [self._concatenate_state(name)])
        super()._sync_dist(*args, **kwargs)

    def _append_states(self, *tensors: Tensor) -> None:
        for (name, ndim), tensor in zip(self.state_ndims.items(), tensors, strict=True):
            flattened = tensor.detach()[..., None].flatten(ndim - 1)
            getattr(self, name).append(flattened.to(self.device, torch.float64, copy=True))

    def _concatenate_state(self, name: str) -> Tensor:
        tensors = [tensor for tensor in getattr(self, name) if len(tensor)]
        if not tensors:
            return torch.empty([0] * self.state_ndims[name], dtype=torch.float64, device=self.device)
        return torch.cat(tensors) if len(tensors) > 1 else tensors[0]

    def _get_states(self) -> list[Tensor]:
        states = [self._concatenate_state(name) for name in self.state_ndims]
        if not len(states[0]):
            raise ValueError(f"{type(self).__name__} has no samples. Call `update` before `compute`.")
        return states


class SampleMetric(ListStateMetric):
    """Stores every sample, for metrics that fit a model. Its first state is each sample's `index` in the dataset."""

    def _append_samples(self, index: Tensor, *columns: Tensor) -> None:
        check_same_length(index, *columns)
        self._append_states(index, *columns)

    def _get_columns(self) -> list[Tensor]:
        """Sort by `index`, so that batching has no effect, and drop the duplicates that pad a distributed sampler."""
        index, *columns = self._get_states()
        sorted_index, order = index.sort(stable=True)
        is_first = torch.cat([order.new_ones(1, dtype=torch.bool), sorted_index[1:] != sorted_index[:-1]])
        return [column[order[is_first]] for column in columns]


def compute_gram(rows: Tensor) -> Tensor:
    """Return rowsᵀ rows, from the bands of one triangle. NumPy's would start threads that compete with torch's."""
    gram = rows.new_empty(rows.shape[1], rows.shape[1])
    for start in range(0, len(gram), _BAND_HEIGHT):
        band = rows[:, start : start + _BAND_HEIGHT].T @ rows[:, start:]
        gram[start : start + _BAND_HEIGHT, start:], gram[start:, start : start + _BAND_HEIGHT] = band, band.T
    return gram


def check_same_length(*tensors: Tensor) -> None:
    """Raise a `ValueError` unless all tensors have the same number of rows."""
    if len(set(row_counts := [len(tensor) for tensor in tensors])) > 1:
        raise ValueError(f"Expected one row per sample in each argument, got {row_counts} rows.")
