"""Store benchmark results, each under a key that covers all of its inputs."""

import json
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

import otk.metrics
import otk.unlearn
from otk.data.loader import BatchReader
from otk.errors import OTKError
from otk.io.storage import replace_file
from otk.unlearn.benchmark.trial import BenchmarkEntry, Trial
from otk.unlearn.methods import Method
from otk.utilities.hashing import compute_cache_key, read_sources

Result = dict[str, Any]
"""JSON values: scenario, method and seed, and then metrics, a curve or an error."""


def hash_method(method: Method) -> str:
    """Hash the class and every setting except `cache`, whether or not `repr` shows it."""
    names = [field.name for field in fields(method) if field.name not in ("cache", "_implicit")]
    return compute_cache_key(type(method), {name: getattr(method, name) for name in names})


def hash_otk() -> str:
    """Hash OTK's version, its source (which also changes between releases) and the version of torch."""
    sources = read_sources(package.__path__[0] for package in (otk, otk.metrics, otk.unlearn))
    return compute_cache_key(otk.__version__, str(torch.__version__), sources)


class ResultStore:
    """Hashes the code before any training, so that an edit during the run is not mistaken for the code that ran."""

    def __init__(self, directory: Path, trial: Trial, entries: Mapping[str, BenchmarkEntry]) -> None:
        self.directory, self.context = directory, trial.context
        self._method_keys = {name: hash_method(entry) for name, entry in entries.items() if isinstance(entry, Method)}
        test_digests = BatchReader(trial.data.create_loader(trial.test_set)).compute_digests()
        self._common_key = compute_cache_key(hash_otk(), test_digests, trial.test_set.labels)
        directory.mkdir(parents=True, exist_ok=True)

    def get_path(self, trial: Trial, name: str, entry: BenchmarkEntry | None, *request: Any) -> Path:
        """Return the file of a result. `entry` is None for the original and the references."""
        identity: Any = entry or name
        if isinstance(entry, Method):
            identity = self._method_keys[name], [getattr(entry, setting) for setting in entry.grid]
        values = self._common_key, trial.cache_key, identity, request
        return self.directory / f"{self.context.run_on_rank_zero(lambda: compute_cache_key(*values))}.json"

    def read_result(self, path: Path) -> Result | None:
        """Return the result at `path`, if there is one."""
        return self.context.run_on_rank_zero(lambda: json.loads(path.read_text()) if path.exists() else None)

    def write_result(self, path: Path, result: Result) -> None:
        """Store the `result` of rank 0."""
        self.context.run_on_rank_zero(lambda: replace_file(path, json.dumps(result).encode()))

    def load_or_compute(self, path: Path, compute: Callable[[], Result]) -> Result:
        """Return the result at `path`, after computing it if it is missing. An error is returned, but not stored."""
        if self.read_result(path) is None:
            try:
                result = compute()
            except Exception as error:  # a failing third-party method must not abort the other entries
                return {"error": str(error) if isinstance(error, OTKError) else repr(error)}
            self.write_result(path, result)
        return self.read_result(path) or {}
