"""Start DataLoader workers once, and keep them for every pass over a dataset."""

import multiprocessing
import os
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Subset

from otk.data.batches import collate_items
from otk.data.image_batches import Images
from otk.utilities.devices import CPU, select_compute_device

_WORKER_SETTINGS = ("num_workers", "worker_init_fn", "multiprocessing_context", "prefetch_factor", "timeout")


def create_loader(dataset: Any, device: torch.device = CPU, **options: Any) -> DataLoader[Any]:
    """Create a DataLoader whose workers persist between epochs. `options` are DataLoader's arguments.

    Without workers, `Images` are kept, augmented and normalized on `device`.
    """
    has_workers, device = bool(options.get("num_workers")), select_compute_device(device)
    if device != CPU and not has_workers and (moved := _move_images(dataset, device)) is not None:
        dataset, options["pin_memory"] = moved, False
    if isinstance(dataset.dataset if isinstance(dataset, Subset) else dataset, Images):
        options.setdefault("collate_fn", collate_items)
    if has_workers:
        # The fork server imports torch and Lightning once. Without this, every worker imports them again.
        multiprocessing.set_forkserver_preload(["__main__", __name__])
    return DataLoader(dataset, persistent_workers=has_workers, **options)


def _move_images(dataset: Any, device: torch.device) -> Any:
    if type(dataset) is Subset and (moved := _move_images(dataset.dataset, device)) is not None:
        return Subset(moved, dataset.indices)
    return replace(dataset, device=device) if type(dataset) is Images else None


def get_loader_options(loader: DataLoader[Any]) -> dict[str, Any]:
    """Return the arguments of `loader` that affect neither the selection of samples nor their order."""
    return {name: getattr(loader, name) for name in ("collate_fn", "pin_memory", *_WORKER_SETTINGS)}


class WorkerPool:
    """Reads any batches of one map-style dataset. Its workers exit when it is garbage-collected."""

    def __init__(self, dataset: Dataset[Any], options: dict[str, Any]) -> None:
        self.dataset, self.options = dataset, options
        # By process ID, because a forked process must not use its parent's workers.
        self._idle_loaders: dict[int, list[Any]] = defaultdict(list)
        # The finalizer keeps the loaders out of reference cycles, in which each worker would time out after 5 s.
        self._loaders: list[DataLoader[Any]] = []
        weakref.finalize(self, self._loaders.clear)

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerPool, (self.dataset, self.options)

    def read_batches(self, batches: Sequence[list[int]]) -> Iterator[Any]:
        """Yield the collated samples for each list of indices in `batches`.

        A read that begins while another is in progress gets its own workers.
        """
        if not batches:
            return
        idle_loaders = self._idle_loaders[os.getpid()]
        loader: Any = idle_loaders.pop() if idle_loaders else self._create_loader()
        loader.batch_sampler[:] = batches
        iterator = iter(loader)
        for _ in range(len(batches) - 1):
            yield next(iterator)
        last_batch = next(iterator)
        idle_loaders.append(loader)  # before the last yield: Lightning does not exhaust a sized iterable
        yield last_batch

    def _create_loader(self) -> DataLoader[Any]:
        # A private generator keeps the global random stream independent of num_workers.
        generator = torch.Generator().manual_seed(torch.initial_seed())
        self._loaders.append(create_loader(self.dataset, batch_sampler=[], generator=generator, **self.options))
        return self._loaders[-1]
