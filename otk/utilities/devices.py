"""Where work runs: on a model's device, or in threads on the cores at hand."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import is_dataclass, replace
from functools import cache
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from otk.utilities.precision import cast_to_module

CPU = torch.device("cpu")


def get_device(module: nn.Module) -> torch.device:
    """Return the device of the module's weights, which is the CPU if it has none."""
    return cast_to_module(torch.empty(0, device=CPU), module).device


def select_compute_device(device: torch.device) -> torch.device:
    """Return the device for statistics and caches: `device`, unless that is MPS, which has no float64."""
    return CPU if device.type == "mps" else device


def move_tensors[T](value: T, device: torch.device) -> T:
    """Return `value` with all tensors in its containers and dataclasses on `device`."""

    def move_leaf(leaf: Any) -> Any:
        if is_dataclass(leaf):
            return replace(leaf, **move_tensors(vars(leaf), device))  # type: ignore[type-var]
        return leaf.to(device) if isinstance(leaf, Tensor) else leaf

    return pytree.tree_map(move_leaf, value)


def get_memory_budget(device: torch.device) -> int:
    """Return the number of bytes that one cache may take on `device`: a quarter of this process's part of the free."""
    if device != CPU:
        return torch.accelerator.get_memory_info(device)[0] // 4
    process_count = min(dist.get_world_size(), os.cpu_count() or 1) if dist.is_initialized() else 1
    return psutil.virtual_memory().available // (4 * process_count)


def find_argmax(rows: Tensor) -> Tensor:
    """Return `rows.argmax(1)`, which on a CPU NumPy computes several times faster."""
    return torch.from_numpy(rows.detach().float().numpy().argmax(1)) if rows.is_cpu else rows.argmax(1)


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T], min_seconds: float) -> list[R]:
    """Apply `function` in as many threads as torch may use, unless its second call takes under `min_seconds`."""
    results, start_time = list(map(function, items[:1])), time.perf_counter()
    results += map(function, items[1:2])
    is_quick, items = time.perf_counter() - start_time < min_seconds, items[2:]
    if is_quick or (count := min(torch.get_num_threads(), len(items))) < 2:
        return results + list(map(function, items))
    parts = (items[index * len(items) // count : (index + 1) * len(items) // count] for index in range(count))
    mapped = _get_executor(os.getpid()).map(lambda part: list(map(function, part)), parts)
    return results + [result for part in mapped for result in part]


@cache
def _get_executor(process_id: int) -> ThreadPoolExecutor:
    """A forked process lacks its parent's threads, so each has its own executor."""
    return ThreadPoolExecutor(os.cpu_count())
