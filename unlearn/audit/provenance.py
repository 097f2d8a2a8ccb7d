"""Identify what an audit examined: the models by hash, and the requests in their ledgers."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from blake3 import blake3

from otk.networks.split import hash_weights
from otk.proxy.ledger import find_acknowledged, get_request_id, get_timestamp
from otk.tasks.proxied_model import ProxiedModel
from otk.unlearn.audit.features import Features


@dataclass(frozen=True)
class RequestRecord:
    """One receipt. A retried request has several, with the same `request_id`."""

    request_id: str
    time: str
    reference: str | None
    status: str
    scope: str | None
    """None in a format 1 receipt."""
    ok: bool
    """Whether the receipt was `ok`, and no later request has undone it."""
    classes: list[str]
    removed: int
    receipt_hash: str


@dataclass(frozen=True)
class ModelRecord:
    """The identity of one model. Only a proxied model has receipts."""

    hashed: Literal["weights", "features"]
    hash: str
    last_receipt_hash: str | None = None
    """The end of the ledger's hash chain, which also covers additions."""
    requests: tuple[RequestRecord, ...] = ()


@dataclass(frozen=True)
class Provenance:
    """When an audit ran, with which version of OTK, and on which models."""

    time: str
    version: str
    models: dict[str, ModelRecord]


def collect_provenance(models: Mapping[str, Any]) -> Provenance:
    """Record the current state of `models`: modules, pairs (encoder, head), proxied models or saved features."""
    return Provenance(
        get_timestamp(), version("otk-unlearn"), {name: _record_model(model) for name, model in models.items()}
    )


def _record_model(model: Any) -> ModelRecord:
    if isinstance(model, str | Path | Features):
        return ModelRecord("features", _hash_features(model if isinstance(model, Features) else Features.load(model)))
    if not isinstance(model, ProxiedModel):
        modules = model if isinstance(model, tuple | list) else (model,)
        return ModelRecord("weights", hash_weights(*(module for module in modules if module is not None)))
    history = model.proxy.history
    acknowledged = {entry["hash"] for entry in find_acknowledged(history)}
    requests = tuple(
        RequestRecord(
            request_id=get_request_id(entry),
            time=entry["time"],
            reference=entry.get("reference"),
            status=entry["status"],
            scope=entry.get("scope"),
            ok=entry["hash"] in acknowledged,
            classes=list(dict.fromkeys([*entry["classes"], *entry["classes_erased"]])),
            removed=entry["removed"],
            receipt_hash=entry["hash"],
        )
        for entry in history
        if entry["status"] not in ("added", "attached")
    )
    last_receipt_hash = history[-1]["hash"] if history else None
    return ModelRecord("weights", hash_weights(model.encoder, model.head), last_receipt_hash, requests)


def _hash_features(features: Features) -> str:
    hasher = blake3()
    for values in features.to_tensors().values():
        array = values.numpy(force=True)
        hasher.update(f"{array.dtype} {array.shape}".encode()).update(array.tobytes())
    return hasher.hexdigest()
