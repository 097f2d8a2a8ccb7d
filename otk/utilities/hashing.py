"""Compute cache keys from the content of values, files and source code."""

import ast
import io
import pickle
import sys
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from blake3 import blake3

_KEY_BYTES = 16
_map_distributions = cache(metadata.packages_distributions)


def compute_cache_key(*values: Any) -> str:
    """Hash `values` to a hexadecimal string that is the same in every process.

    Tensors and the files that a `Path` names are hashed by content, classes and functions by `hash_source`. If a value
    cannot be serialized, the key is random, so that it is always a cache miss.
    """
    stream = io.BytesIO()
    pickler = _ContentPickler(stream)
    pickler.fast = True  # with the memo, the bytes would depend on which equal values are one object
    try:
        pickler.dump(values)
    except (pickle.PicklingError, TypeError, ValueError, RecursionError):
        return uuid.uuid4().hex
    return blake3(stream.getvalue()).hexdigest(_KEY_BYTES)


class _ContentPickler(pickle.Pickler):
    """Serializes files, tensors and code by content. The output is hashed, and never loaded."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self._hash_package = cache(hash_source)  # a model refers to the same package many times

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, Path) and value.is_file():
            return f"{value} {blake3().update_mmap(value).hexdigest()}"
        if isinstance(value, torch.Tensor):
            content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return f"{value.dtype} {value.shape} {blake3(content).hexdigest()}"
        if isinstance(value, set | frozenset):
            return repr(sorted(map(repr, value)))
        if isinstance(value, type | FunctionType):
            return f"{value.__module__}.{value.__qualname__} {self._hash_package(value.__module__.partition('.')[0])}"
        return None


def hash_source(module_name: str) -> str:
    """Hash the source of a module's top-level package and, transitively, of the packages that it imports.

    Imported packages in site-packages contribute their version instead. OTK and torch are skipped.
    """
    root = module_name.partition(".")[0]
    if root == "__main__":
        return uuid.uuid4().hex  # an interactive definition has no source to compare
    pending, hashes = {root}, dict[str, Any]()
    while pending:
        name = pending.pop()
        hashes[name] = []
        if name in ("otk", "torch", "__main__", *sys.stdlib_module_names) or not (spec := find_spec(name)):
            continue
        locations = [Path(location) for location in spec.submodule_search_locations or [spec.origin or ""]]
        if name != root and any({"site-packages", "dist-packages"} & set(path.parts) for path in locations):
            hashes[name] = [metadata.version(distribution) for distribution in _map_distributions().get(name, ())]
            continue
        for source in read_sources(locations):
            hashes[name].append(blake3(source).hexdigest())
            pending |= _parse_imports(source) - hashes.keys()
    return compute_cache_key(sorted(hashes.items()))


def read_sources(locations: Iterable[str | Path]) -> list[bytes]:
    """Read the Python files at or below `locations`, in a deterministic order."""
    paths = (path for root in map(Path, locations) for path in (root, *sorted(root.rglob("*.py"))))
    return [path.read_bytes() for path in paths if path.is_file()]


def _parse_imports(source: bytes) -> set[str]:
    """Return the top-level packages that `source` imports, also inside functions."""
    modules: list[str] = []
    with suppress(SyntaxError):  # such a file cannot be imported either
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                modules.append(node.module)
    return {module.partition(".")[0] for module in modules}
