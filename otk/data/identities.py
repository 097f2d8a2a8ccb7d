"""Find the id and the subject of each sample: in arguments, in the dataset, or in its items."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any
from uuid import UUID

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from otk.data.batches import ITEM_KEYS, Inputs, convert_labels, hash_inputs, unpack_batch
from otk.data.loader import BatchReader
from otk.data.spellings import normalize_name
from otk.errors import OTKError

Names = Iterable[str | int] | str | int
"""One id or subject, or several."""


def normalize_names(parameter: str, names: Any, allow_missing: bool = False) -> list[str]:
    """Convert ids or subjects to strings, so that 17 equals "17". A missing one becomes the empty string."""
    names = names.tolist() if hasattr(names, "tolist") else names
    normalized = []
    for name in [names] if isinstance(names, str | bytes) or not isinstance(names, Iterable) else names:
        name = name.item() if isinstance(name, Tensor) else name
        if isinstance(name, bool) or not isinstance(name, str | int | Integral | UUID | Path | None):
            raise OTKError(f"`{parameter}` takes strings or integers, but got {name!r:.60}.")
        normalized.append(
            "" if name is None else normalize_name(name.as_posix() if isinstance(name, Path) else str(name))
        )
    if not (allow_missing or all(normalized)):
        raise OTKError(f"`{parameter}` has an empty value at index {normalized.index('')}.")
    return normalized


class SampleScanner:
    """Yields the batches of a reader, and records what identifies each sample.

    Attributes:
        digests: The hash of each input that was yielded.
    """

    def __init__(
        self, reader: BatchReader, ids: Names | None = None, subjects: Names | None = None, reads_labels: bool = True
    ) -> None:
        """`ids` and `subjects` have a value for each item of the dataset. Without `reads_labels`, all labels are -1."""
        self._reads_labels = reads_labels
        self.reader, self.digests = reader, list[bytes]()
        self._labels = [torch.empty(0, dtype=torch.int64)]
        self._item_names: dict[str, list[str]] = {kind: [] for kind in ITEM_KEYS}
        self._names: dict[str, list[str]] = {}
        for kind, names in (("ids", ids), ("subjects", subjects)):
            if names is not None:
                self._names[kind] = values = normalize_names(kind, names, allow_missing=kind == "subjects")
                if reader.indices is not None:
                    _require_length(kind, values, len(reader.dataset))
                    self._names[kind] = [values[index] for index in reader.indices]
            elif reader.indices and (names := find_sample_names(reader.dataset, kind, reader.indices)):
                self._names[kind] = normalize_names(kind, names, allow_missing=True)

    def __iter__(self) -> Iterator[tuple[Inputs, list[bytes], Tensor]]:
        for batch in self.reader.iterate_batches():
            inputs, labels = unpack_batch(batch)
            digests = hash_inputs(inputs)
            self.digests += digests
            self._labels.append(convert_labels(labels if self._reads_labels else None, len(digests)).cpu())
            for kind, keys in ITEM_KEYS.items() if isinstance(batch, Mapping) else ():
                if kind not in self._names and (key := next((key for key in keys if key in batch), None)):
                    with suppress(OTKError):  # a column of other values means something else
                        self._item_names[kind] += normalize_names(key, batch[key], allow_missing=True)
            yield inputs, digests, self._labels[-1]

    def scan_once(self) -> None:
        """Read all samples, unless that is done already."""
        for _ in () if self.digests else self:
            pass

    @property
    def labels(self) -> Tensor:
        """The label of each sample that was yielded, or -1."""
        return torch.cat(self._labels)

    def get_names(self, kind: str) -> list[str]:
        """Return the "ids" or "subjects" of all samples after one pass, or an empty list if they have none."""
        if kind not in self._names:
            return self._item_names[kind]
        _require_length(kind, self._names[kind], len(self.digests))
        return self._names[kind]


def _require_length(kind: str, names: Sequence[str], sample_count: int) -> None:
    if len(names) != sample_count:
        raise OTKError(f"`{kind}` has {len(names):,} values, but the dataset has {sample_count:,} samples.")


def find_sample_names(dataset: Any, kind: str, indices: Sequence[int]) -> list[Any] | None:
    """Read `sample_ids` or `sample_subjects`. The ids of a torchvision image directory are its relative paths."""
    if (names := getattr(dataset, f"sample_{kind}", None)) is not None and len(names) == len(dataset):
        return [names[index] for index in indices]
    if isinstance(dataset, Subset):
        return find_sample_names(dataset.dataset, kind, [int(dataset.indices[index]) for index in indices])
    if isinstance(dataset, ConcatDataset):
        names = []
        for part, start, stop in zip(
            dataset.datasets, [0, *dataset.cumulative_sizes], dataset.cumulative_sizes, strict=False
        ):
            names += find_sample_names(part, kind, range(stop - start)) or [None] * (stop - start)
        return [names[index] for index in indices] if any(name is not None for name in names) else None
    if kind == "ids" and any(base.__name__ == "DatasetFolder" for base in type(dataset).__mro__):
        first_item = dataset[0]
        if not (isinstance(first_item, Mapping) and first_item.keys() & ITEM_KEYS[kind]):
            return [os.path.relpath(dataset.samples[index][0], dataset.root).replace(os.sep, "/") for index in indices]
    return None
