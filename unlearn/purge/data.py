"""Select the samples that a purge trains on and checks with."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from otk.data.loader import DEFAULT_BATCH_SIZE, BatchReader, Data, create_pooled_loader
from otk.data.splits import Splits
from otk.errors import OTKError
from otk.proxy import Proxy
from otk.proxy.sample_index import isin, isin_sorted
from otk.proxy.sample_ledger import State
from otk.tasks import Task

CONTROL_FRACTION, MIN_CONTROL_COUNT, MAX_CONTROL_COUNT = 0.025, 40, 1000
MAX_VALIDATION_COUNT, MAX_RECALLED_COUNT = 10_000, 128
_MAX_RELABELED_FRACTION = 0.1


class PurgeData:
    """Only samples that the ledger lists as retained are used, so that an altered copy of an erased one never is.

    Attributes:
        rows: The content and label of each sample of the training data.
        retained_indices: The indices into `rows` of the retained samples.
        control_indices: Those of them that are left out of training.
        check_sets: Loaders by name, for `measure_outcomes`.
    """

    def __init__(self, proxy: Proxy, task: Task, splits: Splits, seed: int) -> None:
        ledger, names = proxy.ledger, proxy.metadata.classes
        prepared = {id(data): task.prepare_data(data, names) for data in splits if data is not None}
        splits = Splits(*(prepared.get(id(data)) for data in splits))  # type: ignore[arg-type]
        self.reader = BatchReader(create_pooled_loader(splits.train), description="Identifying")
        self._augmented = self.reader if splits.augmented is splits.train else BatchReader(splits.augmented)
        if self.reader.indices is None or len(self._augmented.indices or ()) != len(self.reader.indices):
            raise OTKError("A purge needs map-style `train_data`, and `augmented_data` must have the same samples.")
        self.batch_size = getattr(splits.augmented, "batch_size", None) or DEFAULT_BATCH_SIZE
        self.reader.require_repeatable()
        named_rows = proxy.read_samples(self.reader)
        self.rows = rows = named_rows.drop_names()
        is_listed = isin_sorted(rows.contents, ledger.rows.contents)
        if 2 * is_listed.sum() <= len(is_listed):
            raise OTKError(
                f"Only {int(is_listed.sum()):,} of the {len(is_listed):,} samples in `train_data` are from attach. "
                "Pass that data, with the same preprocessing. To include new data, attach again with `previous`."
            )
        if ledger.count_relabeled(rows) > _MAX_RELABELED_FRACTION * is_listed.sum():
            raise OTKError(
                "The labels in `train_data` differ from those at attach, as they do when a class's directory is "
                f"deleted. Keep the indices of the classes {names[:10]}."
            )
        # Names decide between equal inputs only if they are those that the ledger has.
        has_ledger_names = isin(named_rows.hash_rows()[is_listed], ledger.rows.hash_rows()).all()
        is_erased = ledger.find_erased(named_rows if has_ledger_names else rows, names)
        self.retained_indices = (is_listed & ~is_erased).nonzero().flatten()
        if 2 * len(self.retained_indices) < (held_count := int((ledger.states < State.INHERITED).sum())):
            raise OTKError(
                f"`train_data` has only {len(self.retained_indices):,} of the {held_count:,} retained samples. A purge "
                "keeps only what it trains on, so pass all of them."
            )
        generator = torch.Generator().manual_seed(seed + len(proxy.history))
        if task.recalls_samples:
            is_unpurged = isin(rows.contents, ledger.rows.contents[ledger.states == State.ERASED])
            is_unpurged &= ~isin(rows.contents, rows.contents[self.retained_indices])
            self._select_recalled(is_unpurged.nonzero().flatten(), generator)
            return
        self._select_controls(proxy, generator)
        if splits.validation is not None and (loader := _filter_validation_data(proxy, splits.validation)):
            self.check_sets["validation"] = loader

    def create_loader(self, indices: Tensor, augmented: bool = False) -> DataLoader[Any]:
        """Return a loader for the samples at `indices`."""
        return (self._augmented if augmented else self.reader).create_subset_loader(indices.tolist())

    def _select_recalled(self, erased_indices: Tensor, generator: torch.Generator) -> None:
        """Train on all retained samples. Check those, and the erased ones if the data still has them."""
        self.control_indices, self.trained_indices = erased_indices[:0], self.retained_indices
        self.check_sets = {
            name: self.create_loader(indices[torch.randperm(len(indices), generator=generator)[:MAX_RECALLED_COUNT]])
            for name, indices in (("erased", erased_indices), ("retained", self.retained_indices))
            if len(indices)
        }

    def _select_controls(self, proxy: Proxy, generator: torch.Generator) -> None:
        """Choose samples without duplicates that the current weights were trained on."""
        indices = self.retained_indices[torch.randperm(len(self.retained_indices), generator=generator)]
        contents, ledger = self.rows.contents[indices], proxy.ledger
        _, inverse, copy_counts = contents.unique(return_inverse=True, return_counts=True)
        is_eligible = (copy_counts[inverse] == 1) & isin(
            contents, ledger.rows.contents[ledger.states == State.RETAINED]
        )
        count = max(round(CONTROL_FRACTION * len(indices)), min(MIN_CONTROL_COUNT, len(indices) // 8))
        is_control = is_eligible & (is_eligible.cumsum(0) <= min(count, MAX_CONTROL_COUNT))
        self.control_indices, self.trained_indices = indices[is_control], indices[~is_control].sort().values
        sets = {"control": self.control_indices, "trained": indices[~is_control][:MAX_CONTROL_COUNT]}
        self.check_sets = {name: self.create_loader(rows) for name, rows in sets.items() if len(rows)}


def _filter_validation_data(proxy: Proxy, data: Data) -> DataLoader[Any] | None:
    """Keep samples of retained classes that are neither training samples nor those of an erased subject."""
    reader = BatchReader(data, description="Identifying")
    rows = proxy.read_samples(reader)
    if proxy.has_statistics and (rows.labels.min() < 0 or rows.labels.max() >= len(proxy.metadata.classes)):
        raise OTKError(f"`validation_data` needs labels from 0 to {len(proxy.metadata.classes) - 1}.")
    is_unusable = isin_sorted(rows.contents, proxy.ledger.rows.contents)
    is_unusable |= isin_sorted(rows.subjects.contiguous(), proxy.ledger.requested_hashes)
    indices = (~is_unusable & ~isin(rows.labels, torch.tensor(proxy.erased_classes))).nonzero().flatten()
    if not len(indices):
        raise OTKError("`validation_data` has no sample of a retained class that is not also a training sample.")
    order = torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))
    return reader.create_subset_loader(indices[order[:MAX_VALIDATION_COUNT]].sort().values.tolist())
