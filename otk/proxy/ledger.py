"""The record of requests: tombstones for their samples, and what their receipts amount to."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

import numpy as np
import torch
from torch import Tensor

from otk.proxy.history import Entry, History
from otk.proxy.sample_index import find_rows

UNMATCHED_LABEL = -1
"""The label of a sample that a request named, and that was not among the training samples."""


@dataclass(frozen=True, eq=False)
class Tombstones:
    """They distinguish an erased sample from an unknown one, and keep both from being added later."""

    fingerprints: Tensor
    """Under the sample index's key, in ascending order, so that the order of the requests is not stored."""
    labels: Tensor

    @classmethod
    def create_empty(cls) -> Self:
        """Return the tombstones of a proxy without requests."""
        return cls(torch.empty(0, dtype=torch.int64), torch.empty(0, dtype=torch.int32))

    def insert_rows(self, fingerprints: Tensor, labels: Tensor) -> Self:
        """Return these tombstones and the given ones, whose `fingerprints` must be in ascending order."""
        indices = torch.searchsorted(self.fingerprints, fingerprints).numpy()
        columns = ((self.fingerprints, fingerprints), (self.labels, labels))
        return type(self)(*(torch.from_numpy(np.insert(old.numpy(), indices, new.numpy())) for old, new in columns))

    def find_erased(self, fingerprints: Tensor) -> tuple[Tensor, Tensor]:
        """Return the indices of the `fingerprints` that belonged to training samples, and those samples' labels."""
        rows, indices = find_rows(self.fingerprints, fingerprints)
        labels = self.labels[rows].long()
        return indices[labels != UNMATCHED_LABEL], labels[labels != UNMATCHED_LABEL]


def get_timestamp() -> str:
    """Return the current UTC time in ISO 8601."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def get_request_id(entry: Entry) -> str:
    """Return a receipt's id. Receipts of format 1 have none, and are identified by their hash."""
    return entry.get("request_id") or entry["hash"]


def find_acknowledged(history: Sequence[Entry]) -> list[Entry]:
    """Return the `ok` receipts that no later receipt names as undone."""
    undone_ids = {request_id for entry in history for request_id in entry.get("undone_requests", ())}
    return [entry for entry in history if entry.get("ok") and get_request_id(entry) not in undone_ids]


def find_unpurged(history: History, is_exact: bool) -> list[Entry]:
    """Return the receipts of the requests whose data the weights still hold. If `is_exact`, `ok` ones leave none."""
    purged_ids = {request_id for entry in history.purges for request_id in entry["purge"]["requests"]}
    return [
        entry
        for entry in history
        if any(map(entry.get, ("classes", "removed", "matched", "already_erased")))
        and not (entry["ok"] and (is_exact or entry.get("scope", "output") != "output"))
        and not entry.get("purge")
        and get_request_id(entry) not in purged_ids
    ]
