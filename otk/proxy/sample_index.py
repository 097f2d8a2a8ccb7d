"""The index of the samples that the statistics hold."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor


@dataclass(frozen=True, eq=False)
class SampleIndex:
    """One row for each training sample that has not been erased. Duplicates have a row each."""

    key: str
    """Random for each ledger, so that fingerprints from two files cannot be linked."""
    fingerprints: Tensor
    """Keyed 64-bit hashes of the inputs, in ascending order."""
    labels: Tensor
    feature_checksums: Tensor
    """One number per sample, which shows whether a request subtracts the features that were added."""
    initial_counts: Tensor
    """The number of samples that were ever added to each class."""
    requested_classes: Tensor
    """A mask of the classes that a request has named."""

    @classmethod
    def create_empty(cls, class_count: int, key: str) -> Self:
        """Return an index without samples."""
        empty, counts = torch.empty(0, dtype=torch.int64), torch.zeros(class_count, dtype=torch.int64)
        return cls(key, empty, empty.int(), empty.float(), counts, counts.bool())

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def counts(self) -> Tensor:
        """The current number of samples in each class."""
        return self.labels.bincount(minlength=len(self.initial_counts))

    @cached_property
    def erased_class_mask(self) -> Tensor:
        """A mask of the classes that were requested, or have lost all of their samples."""
        return self.requested_classes | ((self.counts == 0) & (self.initial_counts > 0))

    @property
    def has_partly_erased_class(self) -> bool:
        """Whether a class has lost some of its samples, but not all."""
        return bool((self.counts * (self.initial_counts - self.counts)).any())

    def add_rows(self, fingerprints: Tensor, labels: Tensor, feature_checksums: Tensor) -> Self:
        """Return an index that also holds these samples."""
        fingerprints, order = torch.cat([self.fingerprints, fingerprints]).sort(stable=True)
        return replace(
            self,
            fingerprints=fingerprints,
            labels=torch.cat([self.labels, labels.int()])[order],
            feature_checksums=torch.cat([self.feature_checksums, feature_checksums])[order],
            initial_counts=self.initial_counts + labels.bincount(minlength=len(self.initial_counts)),
        )

    def remove_rows(self, row_mask: Tensor, class_mask: Tensor) -> Self:
        """Return an index without the rows in `row_mask`, after a request for the classes in `class_mask`."""
        retained_mask = ~row_mask.numpy()  # NumPy selects by mask several times faster
        names = ("fingerprints", "labels", "feature_checksums")
        columns: dict = {name: torch.from_numpy(getattr(self, name).numpy()[retained_mask]) for name in names}
        return replace(self, **columns, requested_classes=self.requested_classes | class_mask)


def create_key() -> str:
    """Return a random key for `compute_fingerprints`."""
    return secrets.token_hex(32)


def compute_fingerprints(key: str, digests: Sequence[bytes]) -> Tensor:
    """Hash the digests of inputs to 64 bits under `key`."""
    key_bytes = bytes.fromhex(key)
    content = b"".join(blake3(digest, key=key_bytes).digest(8) for digest in digests)
    return torch.from_numpy(np.frombuffer(content, dtype="<i8").copy())


def find_rows(sorted_values: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows of `sorted_values` that equal a query, and for each row the index of the first such query."""
    distinct, first_indices = map(torch.from_numpy, np.unique(queries.numpy(), return_index=True))
    start, stop = (torch.searchsorted(sorted_values, distinct, right=right) for right in (False, True))
    counts = stop - start
    rows = (start - (counts.cumsum(0) - counts)).repeat_interleave(counts) + torch.arange(int(counts.sum()))
    return rows, first_indices.repeat_interleave(counts)


def isin_sorted(queries: Tensor, sorted_values: Tensor) -> Tensor:
    """Return `torch.isin(queries, sorted_values)`, by binary search."""
    return torch.searchsorted(sorted_values, queries) < torch.searchsorted(sorted_values, queries, right=True)


def isin(queries: Tensor, values: Tensor) -> Tensor:
    """Return `torch.isin(queries, values)`, which NumPy computes several times faster."""
    return torch.from_numpy(np.isin(queries.numpy(), values.numpy()))
