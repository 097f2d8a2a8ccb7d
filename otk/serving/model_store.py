"""A model that follows its proxy file, while any number of threads and processes read and edit it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from otk.errors import OTKError, Unavailable
from otk.io import storage
from otk.networks.spec import NetworkSpec
from otk.networks.split import Network
from otk.proxy.base import Proxy
from otk.tasks.proxied_model import ProxiedModel
from otk.unlearn.api import forget


class ModelStore:
    """Serves the file's state once it is on disk, but never reverts an erasure that it has seen.

    The workers of one server share the latest state through a copy at `mirror_path`, so that a worker which was idle
    during a request does not accept a file that lacks it.
    """

    def __init__(
        self, path: str | Path, net: Network | NetworkSpec | None, device: torch.device | str, mirror_path: Path | None
    ) -> None:
        self.path, self._mirror_path, self._lock = Path(path).absolute(), mirror_path, threading.RLock()
        self.conflict: str | None = None
        """Why the served state is not the file's, as of the last call."""
        self._is_safe = True
        # The signature is read first, so that a concurrent write is detected by the next refresh.
        self._signatures = {self.path: _get_signature(self.path)} if self.path.exists() else {}
        self._model = storage.load(path, net).to(device)
        # Later weights come from the file, so a spec that overrides its weights applies only to the first ones.
        self._net, self._device = replace(net, weights=None) if isinstance(net, NetworkSpec) else net, device
        if mirror_path and mirror_path.exists():  # a restarted worker may have loaded an older file
            self._adopt_proxy(storage.read_proxy(mirror_path))
        self._write_mirror()

    def refresh(self) -> ProxiedModel:
        """Reload the file if it changed, and return the latest model. No later request changes that object."""
        with self._lock:
            is_mirror_updated = self._mirror_path is not None and self._adopt_mirror(self._mirror_path)
            if (signature := _get_signature(self.path)) != self._signatures.get(self.path) or is_mirror_updated:
                self._adopt_file(_read_proxy(self.path))
                self._signatures[self.path] = signature
            return self._model

    def get_model(self) -> ProxiedModel:
        """Return the latest model, unless it lacks an erasure that the file records."""
        with self._lock:
            model = self.refresh()
            if not self._is_safe:
                raise Unavailable(str(self.conflict))
            return model

    @contextmanager
    def edit_model(self) -> Iterator[ProxiedModel]:
        """Yield a copy of the latest model under the file's lock, and save it afterwards, which ends a conflict."""
        with storage.lock_file(self.path) as target:
            before = self.get_model()
            model = before.with_proxy(before.proxy)
            yield model
            if storage.commit_proxy(None if self.conflict else before.proxy, model.proxy, target):
                with self._lock:
                    self._model, self.conflict, self._signatures[self.path] = model, None, _get_signature(self.path)
                    self._write_mirror()

    def _adopt_mirror(self, path: Path) -> bool:
        if not path.exists() or (signature := _get_signature(path)) == self._signatures.get(path):
            return False
        if (stored := _read_proxy(path)).includes_erasures(self._model.proxy):
            self._adopt_proxy(stored)
        self._signatures[path] = signature
        return True

    def _adopt_file(self, stored: Proxy) -> None:
        served = self._model.proxy
        has_same_weights = stored.metadata.weights_digest == served.metadata.weights_digest
        if not has_same_weights and stored.sample_index.key != served.sample_index.key:
            raise Unavailable(f"{self.path.name} is now a proxy for another model. Restart the server.")
        if stored.includes_erasures(served):
            self._adopt_proxy(stored)
            self.conflict, self._is_safe = None, True
        else:
            if classes := sorted(set(stored.erased_classes) - set(served.erased_classes)):
                self._erase_classes(classes)
            self._is_safe = self._model.proxy.includes_erasures(stored)
            self.conflict = f"{self.path.name} was replaced by a file that lacks erasures which this server has seen. "
            self.conflict += (
                "They stay in force until it stops. Restore the newer file, or send any request to write it again."
                if self._is_safe
                else "It also records other erasures. Repeat the missing requests on it with `otk unlearn`."
            )
        self._write_mirror()

    def _adopt_proxy(self, stored: Proxy) -> None:
        """Serve `stored`, with the weights that it names if a purge or a later attach has changed them."""
        if stored.metadata.weights_digest == self._model.proxy.metadata.weights_digest:
            self._model = self._model.with_proxy(stored)
            return
        try:
            model = storage.build_model(stored, self.path.name, self._net).to(self._device)
        except OTKError as error:
            raise Unavailable(f"{self.path.name} now needs other weights: {error}") from error
        if (model.input_shape, model.preprocessing) != (self._model.input_shape, self._model.preprocessing):
            raise Unavailable(f"{self.path.name} now takes other inputs. Restart the server.")
        self._model = model

    def _erase_classes(self, classes: list[int]) -> None:
        model = self._model.with_proxy(self._model.proxy)
        try:
            forget(model, classes)
        except Unavailable:
            raise
        except OTKError:
            return  # such as in exact mode, where the conflict then stops the predictions
        self._model = model

    def _write_mirror(self) -> None:
        if self._mirror_path:
            with storage.lock_file(self._mirror_path) as target:
                if not target.exists() or not _read_proxy(target).includes_erasures(self._model.proxy):
                    storage.commit_proxy(None, self._model.proxy, target)


def _read_proxy(path: Path) -> Proxy:
    try:
        return storage.read_proxy(path)
    except OTKError as error:
        raise Unavailable(str(error)) from error


def _get_signature(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError as error:
        raise Unavailable(f"Cannot read the proxy file {path.name}: {error.strerror}.") from error
    return status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size
