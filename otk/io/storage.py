"""Save and load proxy files, so that a crash or a second writer never undoes an erasure."""

import io
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock
from torch import nn

from otk.errors import OTKError, Unavailable
from otk.networks.checkpoint import load_weights, read_checkpoint
from otk.networks.spec import NetworkSpec
from otk.networks.split import Network, copy_module, hash_weights
from otk.proxy.base import Proxy
from otk.proxy.serialization import continues_file, deserialize_proxy, serialize_proxy
from otk.tasks import TASKS, get_task, unwrap_network
from otk.tasks.proxied_model import ProxiedModel
from otk.tasks.training import create_checkpoint, wrap_network


def save(model: ProxiedModel, path: str | Path, overwrite: bool = False) -> None:
    """Write the model's proxy. The write is atomic, and durable when this returns.

    Weights are written only if a purge made them and no file holds them yet: as a checkpoint beside the proxy file,
    which names it. An existing file is replaced only if it is a proxy that has erased nothing more than this one, or
    with `overwrite`.
    """
    with lock_file(path) as target:
        if not overwrite:
            require_replaceable(target, model.proxy)
        store_purged_weights(model, target)
        _write_proxy(model.proxy, target)


def load(path: str | Path, net: Network | NetworkSpec | None = None) -> ProxiedModel:
    """Insert a saved proxy into the model it was made for. Any other model is refused.

    `net` may be left out if the file names its network, as those of `otk attach` do. A `NetworkSpec` overrides
    parts of what the file names, such as the path of the weights. After a purge, `net` need only have the right
    architecture: the weights come from the checkpoint that the file names.
    """
    return build_model(read_proxy(path), path, net)


def build_model(proxy: Proxy, path: str | Path, net: Network | NetworkSpec | None) -> ProxiedModel:
    """Do what `load` does, for the proxy that was read from `path`."""
    if net is None or isinstance(net, NetworkSpec):
        if proxy.metadata.spec is None and not (net and (net.network or net.weights)):
            raise OTKError(f"{path} does not name its network. Pass the model, or --model.network and --model.weights.")
        spec = (net or NetworkSpec()).merge_defaults(proxy.metadata.spec or {"classes": proxy.metadata.classes})
        net, spec = spec.build()
        proxy = replace(proxy, metadata=replace(proxy.metadata, spec=spec.to_dict()))
    if (task := TASKS[proxy.metadata.task]).network_type is not (actual_task := get_task(net)).network_type:
        raise OTKError(f"{path} was made for the task {task.name!r}, and this model is for {actual_task.name!r}.")
    encoder, head = task.split_network(net, proxy.metadata.head_layers)
    if proxy.replaces_head:
        head = nn.Identity()
    digest = hash_weights(encoder, head)
    if digest != proxy.metadata.weights_digest and (weights := proxy.metadata.purged_weights):
        net = tuple(map(copy_module, net)) if isinstance(net, tuple | list) else copy_module(net)  # type: ignore[arg-type, assignment]
        load_weights(wrap_network(net), read_checkpoint(Path(weights)), Path(weights))
        digest = hash_weights(*(parts := task.split_network(net, proxy.metadata.head_layers)))
        (encoder, head), proxy = parts, _replace_weights_path(proxy, weights)
    if digest != proxy.metadata.weights_digest:
        raise OTKError(
            f"{path} was made for another model: the weights differ. Pass the weights that it was attached to "
            "(--model.weights), or attach a new proxy."
        )
    return task.proxied_model_type(encoder, head, proxy)


@contextmanager
def editing(path: str | Path, net: Network | NetworkSpec | None = None) -> Iterator[ProxiedModel]:
    """Load a model and save it afterwards, under one lock, so that no other process's request is lost."""
    if not Path(path).is_file():
        read_proxy(path)  # raises before a lock file is created
    with lock_file(path) as target:
        model = load(target, net)
        initial_proxy = model.proxy
        yield model
        store_purged_weights(model, target)
        commit_proxy(initial_proxy, model.proxy, target)


def commit_proxy(before: Proxy | None, after: Proxy, target: Path) -> bool:
    """End an edit of a locked file, and return whether it changed. In both cases its state is then durable."""
    if after is before:
        _sync_directory(target.parent)  # a first attempt at this request may have crashed between rename and sync
        return False
    _write_proxy(after, target)
    return True


def store_purged_weights(model: ProxiedModel, target: Path, weights_path: Path | None = None) -> None:
    """Write the weights of a purge that no file holds, by default beside the proxy file `target`, and name them."""
    metadata = model.proxy.metadata
    if not metadata.is_purged or (metadata.purged_weights and Path(metadata.purged_weights).exists()):
        return
    # The default name is unique, so that the earlier file and its weights stay valid until the file is replaced.
    path = (weights_path or target.with_name(f"{target.stem}-{metadata.weights_digest[:12]}.ckpt")).absolute()
    network = get_task(model).join_network(model)
    torch.save(create_checkpoint(network, model.recipe, model.spec), content := io.BytesIO())
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, content.getvalue())
    model.proxy = model.prepare_proxy(_replace_weights_path(model.proxy, str(path)))


def resolve_proxy(source: ProxiedModel | str | Path) -> Proxy:
    """Return the proxy of a model or of a file."""
    if isinstance(source, str | Path):
        return read_proxy(source)
    if not isinstance(model := unwrap_network(source), ProxiedModel):
        raise OTKError(f"Expected a proxied model or the path of its file, not {type(source).__name__}.")
    return model.proxy


def read_proxy(path: str | Path) -> Proxy:
    """Read a proxy without its model."""
    try:
        proxy = deserialize_proxy(Path(path).read_bytes(), str(path))
    except OSError as error:
        raise OTKError(f"Cannot read the proxy file {path}: {error.strerror}.") from error
    return _map_weights_path(proxy, lambda weights: os.path.normpath(Path(path).resolve().parent / weights))


def require_replaceable(path: Path, proxy: Proxy | None) -> None:
    """Refuse to replace a file whose erasures `proxy` lacks. None represents a proxy without erasures."""
    if not path.exists() or (path.is_file() and not path.stat().st_size) or (proxy and continues_file(proxy, path)):
        return
    try:
        existing = read_proxy(path)
    except OTKError as error:
        raise OTKError(f"{error} It is replaced only with `overwrite`.") from error
    if existing.history and not (proxy and proxy.includes_erasures(existing)):
        raise OTKError(
            f"{path} records erasures that this model lacks, and replacing it would restore that data. "
            "Edit that file, choose another path, or set `overwrite`."
        )


@contextmanager
def lock_file(path: str | Path) -> Iterator[Path]:
    """Lock a proxy file against writers in any process, and yield its real path."""
    target = Path(path).resolve()  # a link must not be replaced, or its target would keep the erased data
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{target}.lock").acquire(poll_interval=0.005)
    except OSError as error:
        raise Unavailable(f"Cannot write {path}: {error.strerror}.") from error
    with lock:
        yield target


def replace_file(target: Path, content: bytes) -> None:
    """Write `content` atomically and durably."""
    # The name is fixed, so that the next request removes a file left by a crash, which may hold erased data.
    temporary_path = target.with_name(f".{target.name}.tmp")
    try:
        temporary_path.unlink(missing_ok=True)
        with temporary_path.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            file.write(content)
            file.flush()
            _sync_descriptor(file.fileno())
        temporary_path.replace(target)
    except OSError as error:
        raise Unavailable(f"Cannot write {target}: {error.strerror}. The file is unchanged.") from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()
    _sync_directory(target.parent)


def _write_proxy(proxy: Proxy, target: Path) -> None:
    def relate_path(weights: str) -> str:
        """A relative path lets both files move together. On Windows there is none to another drive."""
        path = Path(weights).absolute()
        return os.path.relpath(path, target.parent) if path.drive.lower() == target.drive.lower() else str(path)

    replace_file(target, serialize_proxy(_map_weights_path(proxy, relate_path)))


def _sync_descriptor(descriptor: int) -> None:
    if sys.platform == "darwin":  # there fsync leaves the data in the drive's cache
        import fcntl

        with suppress(OSError):  # a network file system has only fsync
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    os.fsync(descriptor)


def _sync_directory(directory: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            _sync_descriptor(descriptor)
        finally:
            os.close(descriptor)


def _map_weights_path(proxy: Proxy, transform: Callable[[str], str]) -> Proxy:
    spec, purged_weights = proxy.metadata.spec, proxy.metadata.purged_weights
    if not ((spec and spec["weights"]) or purged_weights):
        return proxy
    spec = spec and spec | {"weights": spec["weights"] and transform(spec["weights"])}
    metadata = replace(proxy.metadata, spec=spec, purged_weights=purged_weights and transform(purged_weights))
    return replace(proxy, metadata=metadata)


def _replace_weights_path(proxy: Proxy, path: str) -> Proxy:
    spec = proxy.metadata.spec and proxy.metadata.spec | {"weights": path}
    return replace(proxy, metadata=replace(proxy.metadata, spec=spec, purged_weights=path))
