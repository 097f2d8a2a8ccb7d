"""Read any Dataset or DataLoader as batches that contain each sample exactly once."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, default_collate
from torch.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler, WeightedRandomSampler
from tqdm.auto import tqdm

from otk.data.batches import Inputs, collate_items, hash_inputs, require_labels, unpack_batch
from otk.data.workers import WorkerPool, create_loader, get_loader_options
from otk.errors import OTKError
from otk.utilities.distributed import DistributedContext

Data = Dataset[Any] | DataLoader[Any] | Sequence[Any]

DEFAULT_BATCH_SIZE = 128
_FULL_DATASET_SAMPLERS = (SequentialSampler, RandomSampler, WeightedRandomSampler, DistributedSampler)
_REREAD_SAMPLE_COUNT = 32


class BatchReader:
    """One process's shard of the data, in a fixed order, without padding or dropped samples.

    A DataLoader's batch size, collation and worker settings apply. Its shuffling, weighting, `drop_last` and
    `in_order` are ignored, but a sampler that selects a subset is respected. All passes use one set of workers.
    """

    def __init__(
        self, data: Data, context: DistributedContext = DistributedContext(), description: str = "Reading"
    ) -> None:
        if isinstance(data, Iterator):
            raise OTKError("The data must be readable more than once. Pass a Dataset or DataLoader, not an iterator.")
        if isinstance(data, str | Tensor) or not (isinstance(data, DataLoader | Dataset) or hasattr(data, "__len__")):
            raise OTKError(f"Expected a Dataset or DataLoader of (input, label), not {type(data).__name__}.")
        if isinstance(data, tuple | list) and len(data) == 2 and all(isinstance(part, Tensor) for part in data):
            raise OTKError("Expected a Dataset of (input, label), not a pair of tensors. Wrap them in a TensorDataset.")
        if isinstance(data, Mapping):
            raise OTKError(f"Expected one Dataset, but got a dict with the keys {list(data)[:5]}. Select a split.")
        loader = data if isinstance(data, DataLoader) else DataLoader(data, DEFAULT_BATCH_SIZE)  # type: ignore[arg-type]
        self.dataset: Any = loader.dataset
        self._description, self._quiet = description, True if context.rank else None  # None: quiet unless on a TTY
        self._batch_size = (loader.batch_size or DEFAULT_BATCH_SIZE) if loader.batch_sampler is not None else None
        self._options = get_loader_options(loader)
        if self._options["collate_fn"] is default_collate:
            self._options["collate_fn"] = collate_items
        self._pool: WorkerPool = getattr(loader, "pool", None) or WorkerPool(self.dataset, self._options)
        self.indices: Sequence[int] | None = None
        if not isinstance(self.dataset, IterableDataset):
            self.indices = _get_sampler_indices(loader)[context.rank :: context.world_size]
        elif context.world_size > 1:
            raise OTKError("An iterable dataset cannot be sharded exactly among processes. Use a map-style one.")

    def __iter__(self) -> Iterator[tuple[Inputs, Tensor | None]]:
        return map(unpack_batch, self.iterate_batches())

    def iterate_batches(self) -> Iterable[Any]:
        """Return the batches as they were collated."""
        source: Iterable[Any]
        if self.indices is None or self._batch_size is None:
            source, total = self._create_loader(self.indices), None
        else:
            index_batches = list(BatchSampler(self.indices, self._batch_size, drop_last=False))
            source, total = self._pool.read_batches(index_batches), len(index_batches)
        return tqdm(source, self._description, total, delay=1, leave=False, disable=self._quiet, unit="batch")

    def read_first_batch(self, count: int = 2) -> Any:
        """Return the first `count` samples, collated, or the first batch of an iterable dataset."""
        for batch in self._iterate_unpooled(self.indices and self.indices[:count], count):
            return batch
        raise OTKError("The data has no samples.")

    def read_first_inputs(self) -> Inputs:
        """Return the inputs of `read_first_batch`."""
        return unpack_batch(self.read_first_batch())[0]

    def create_subset_loader(self, indices: Sequence[int]) -> DataLoader[Any]:
        """Return a loader for the samples with these indices into this reader's order."""
        return self._create_loader(self._get_dataset_indices(indices))

    def read_batches(self, batches: Sequence[Sequence[int]]) -> Iterator[Any]:
        """Yield the collated samples for each batch of indices into this reader's order."""
        return self._pool.read_batches([self._get_dataset_indices(indices) for indices in batches])

    def read_labels(self) -> Tensor:
        """Return every sample's label. Only OTK's own datasets are trusted to list them without reading the items."""
        if self.indices is not None and getattr(self.dataset, "has_exact_labels", False):
            return torch.tensor(self.dataset.labels)[list(self.indices)]
        return torch.cat([require_labels(labels, inputs).cpu() for inputs, labels in self])

    def compute_digests(self) -> list[bytes]:
        """Return every sample's digest."""
        return [digest for inputs, _ in self for digest in hash_inputs(inputs)]

    def require_repeatable(self, known_digests: Sequence[bytes] = ()) -> None:
        """Raise an OTKError if reading an item twice gives different inputs.

        A map-style dataset is checked immediately. An iterable dataset may yield in any order, so it is checked only
        against `known_digests` from a complete pass.
        """
        if self.indices is None and not known_digests:
            return
        if not set(self._hash_sample_subset()) <= set(known_digests or self._hash_sample_subset()):
            raise OTKError(
                "The data gives different inputs when it is read twice, as random augmentation does. Samples are "
                "identified by their content, so pass the data with its evaluation transform."
            )

    def _hash_sample_subset(self) -> list[bytes]:
        indices = self.indices and self.indices[:: max(1, len(self.indices) // _REREAD_SAMPLE_COUNT)]
        digests = itertools.chain.from_iterable(
            hash_inputs(unpack_batch(batch)[0]) for batch in self._iterate_unpooled(indices)
        )
        return list(itertools.islice(digests, 2 * _REREAD_SAMPLE_COUNT))

    def _iterate_unpooled(self, indices: Sequence[int] | None, min_batch_size: int = 1) -> Iterator[Any]:
        batch_size = self._batch_size and max(self._batch_size, min_batch_size)
        return iter(DataLoader(self.dataset, batch_size, sampler=indices, collate_fn=self._options["collate_fn"]))

    def _get_dataset_indices(self, indices: Sequence[int]) -> list[int]:
        if self.indices is None:
            raise OTKError("Samples cannot be selected from an iterable dataset. Use a map-style one.")
        return [self.indices[index] for index in indices]

    def _create_loader(self, indices: Sequence[int] | None) -> DataLoader[Any]:
        loader: Any = create_loader(self.dataset, batch_size=self._batch_size, sampler=indices, **self._options)
        loader.pool = self._pool  # so that a BatchReader of this loader reuses the workers
        return loader


def create_pooled_loader(data: Data) -> DataLoader[Any]:
    """Return a loader for `data` from which every `BatchReader` reads with the same workers."""
    batches = BatchReader(data)
    return batches._create_loader(batches.indices)


def _get_sampler_indices(loader: DataLoader[Any]) -> Sequence[int]:
    sampler: Any = loader.sampler
    if loader.batch_size is None and loader.batch_sampler is not None:
        sampler = getattr(loader.batch_sampler, "sampler", itertools.chain.from_iterable(loader.batch_sampler))
    # Lightning wraps a user's sampler in a subclass of DistributedSampler, whose dataset contains the original.
    sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)
    if isinstance(sampler, _FULL_DATASET_SAMPLERS):
        return range(len(loader.dataset))  # type: ignore[arg-type]
    return sorted({int(index) for index in sampler})
