"""`otk.purge` and `otk.unwrap`."""

import time
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule

from otk.data.loader import Data
from otk.data.splits import resolve_splits
from otk.errors import OTKError
from otk.io import storage
from otk.networks.spec import NetworkSpec
from otk.networks.split import Network
from otk.proxy import Proxy
from otk.proxy.ledger import find_acknowledged, get_request_id
from otk.proxy.sample_index import isin, isin_sorted
from otk.proxy.sample_ledger import State
from otk.tasks import get_task, unwrap_network
from otk.tasks.proxied_model import ProxiedModel
from otk.tasks.targets import Loss
from otk.unlearn.api import EDIT_LOCK
from otk.unlearn.erasers import get_eraser
from otk.unlearn.purge.receipts import create_idle_receipt, create_purge_receipt
from otk.unlearn.purge.run import PurgeOptions, PurgeRun, run_without_training
from otk.unlearn.receipt import Receipt
from otk.unlearn.request import Request, RequestArguments, require_proxied, validate_reference
from otk.utilities.distributed import DistributedContext
from otk.utilities.precision import full_precision


@torch.inference_mode(False)
def purge(
    model: ProxiedModel | str | Path,
    train_data: Data | LightningDataModule,
    epochs: float | None = None,
    *,
    validation_data: Data | None = None,
    augmented_data: Data | None = None,
    initial: Network | str | Path | None = None,
    loss: Loss | None = None,
    max_accuracy_loss: float = 0.01,
    strength: float = 1.0,
    seed: int = 0,
    trainer: Mapping[str, Any] | None = None,
    reference: str | None = None,
    net: Network | NetworkSpec | None = None,
    out: str | Path | None = None,
    checkpoint_path: str | Path | None = None,
) -> Receipt:
    """Remove all that requests have named from the weights, and rebuild the proxy from the retained data.

    The model changes in place, and only if the receipt's check passes. Requests may arrive meanwhile.

    Args:
        model: A proxied model, or the path of its file, which is then replaced as servers expect.
        train_data: The data of attach, with or without the erased samples. A data module also gives the next two.
        epochs: The budget, in passes over the retained data. Default: a tenth of the recorded training, or else 4,
            which is doubled up to twice if the check fails.
        validation_data: Samples that the model never trained on. They make the check much stronger.
        augmented_data: `train_data` in the same order, with the random augmentation of its training.
        initial: The published network that was fine-tuned, or a file of its weights. It must never have trained on the
            data. Default: the one that the model's `NetworkSpec` names, if it is `pretrained`.
        loss: As for `otk.attach`, whose value is the default. A loaded model needs it again.
        max_accuracy_loss: The fraction of accuracy that may be lost, beyond sampling error.
        strength: Above 1, less of the old weights is left, and more accuracy is lost.
        seed: For every random choice.
        trainer: Arguments for Lightning's Trainer, such as devices, precision and logger.
        reference: As for `otk.forget`.
        net: For a file, as for `otk.load`.
        out: For a file, the new checkpoint, which must not exist. Default: a unique name beside the file.
        checkpoint_path: Where to save the progress, from which the same call resumes. Default: none, or for a file a
            hidden one beside it.
    """
    start_time = time.perf_counter()
    validate_reference(reference)
    if isinstance(model, str | Path):
        path, trainer = Path(model).resolve(), {"accelerator": "auto", **(trainer or {})}
        # Only one rank reads the file, since a request may arrive while the others start.
        proxy = run_without_training(
            trainer, lambda context: context.run_on_rank_zero(partial(storage.read_proxy, model))
        )
        snapshot = storage.build_model(proxy, model, net)
        checkpoint_path = checkpoint_path or path.with_name(f".{path.name}.purge")
    else:
        require_proxied(model)
        if out or net is not None:
            raise OTKError("`out` and `net` apply only if `model` is a path. Otherwise, otk.save writes the weights.")
        path, snapshot = None, (model := unwrap_network(model)).with_proxy(model.proxy)
    progress_path = Path(checkpoint_path) if checkpoint_path else None
    options = PurgeOptions(
        epochs, initial, max_accuracy_loss, strength, seed, trainer or {}, progress_path, loss or snapshot.loss
    )
    if not (requests := snapshot.proxy.unpurged_requests):
        return create_idle_receipt(snapshot.proxy, reference)
    _require_unused(out)
    splits = resolve_splits(train_data)
    arguments = {"augmented": augmented_data, "validation": validation_data}
    splits = splits._replace(**{name: data for name, data in arguments.items() if data is not None})

    run = PurgeRun(snapshot, splits, options)
    attempt = run.find_purged_network()
    purged = None if attempt.findings.failures else run.rebuild_model(attempt.network, snapshot.proxy.ledger)
    receipt = run.context.run_on_rank_zero(
        lambda: create_purge_receipt(run, attempt, requests, reference, time.perf_counter() - start_time)
    )

    def commit_file(target: Path, purged: ProxiedModel) -> Receipt:
        with storage.lock_file(target):
            _require_unused(out)
            final_receipt = _merge_requests(run, purged, storage.read_proxy(target), receipt)
            storage.store_purged_weights(purged, target, Path(out) if out else None)
            storage.commit_proxy(None, purged.proxy, target)
        return final_receipt

    if purged is not None and path is not None:
        receipt = run.context.run_on_rank_zero(lambda: commit_file(path, purged))
    elif purged is not None and isinstance(model, ProxiedModel):
        with EDIT_LOCK:
            receipt = _merge_requests(run, purged, model.proxy, receipt)
            model.replace_parts(purged)
    if progress_path:
        progress_path.unlink(missing_ok=True)
    return receipt


def unwrap(model: ProxiedModel) -> Any:
    """Return a copy of the network that was attached, of its own class, with the current weights and no proxy."""
    require_proxied(model)
    model = unwrap_network(model)
    if model.proxy.replaces_head:
        raise OTKError(
            f"In {model.proxy.settings.mode} mode the proxy is the head, so it cannot be removed. Export it."
        )
    if count := len(model.proxy.unpurged_requests):
        warnings.warn(f"These weights still hold the data of {count:,} requests. Call otk.purge first.", stacklevel=2)
    return get_task(model).join_network(model)


def _require_unused(out: str | Path | None) -> None:
    if out and Path(out).exists():
        raise OTKError(f"`out` must be a new file, so that the earlier weights outlast a failure, but {out} exists.")


@torch.no_grad()
def _merge_requests(run: PurgeRun, purged: ProxiedModel, current: Proxy, receipt: Receipt) -> Receipt:
    """Give `purged` the ledger and the receipts of `current`, which may have served requests since the run began."""
    old, data = run.model.proxy, run.data
    late_entries = current.history[len(old.history) :]
    if current.history[: len(old.history)] != old.history or not all("digest" in entry for entry in late_entries):
        raise OTKError("The model was replaced, purged or added to during the purge. Run it again.")
    ledger = current.ledger.replace_states(old.ledger.erased_mask, State.PURGED)
    ledger = ledger.replace_states(ledger.states == State.CONTROL, State.RETAINED)
    if receipt.scope == "weights":
        is_control = isin(ledger.rows.contents, data.rows.contents[data.control_indices])
        ledger = ledger.replace_states(is_control & ~ledger.erased_mask, State.CONTROL)
    proxy = purged.proxy.replace_ledger(ledger)
    # What was blocked meanwhile is in the new weights and statistics, so it is blocked again.
    classes = [label for label, name in enumerate(purged.classes) if name in ledger.requested_classes]
    classes = [label for label in classes if label not in proxy.erased_classes]
    indices = data.retained_indices[isin_sorted(data.rows.contents[data.retained_indices], ledger.requested_hashes)]
    if classes or len(indices):
        purged.proxy, arguments = (
            proxy,
            RequestArguments(classes, data.create_loader(indices) if len(indices) else None),
        )
        with full_precision(purged):
            proxy, outcome = get_eraser(purged).apply_request(
                Request.from_arguments(purged, arguments, DistributedContext())
            )
        if not outcome.ok and (undone := list(map(get_request_id, find_acknowledged(late_entries)))):
            message = (
                f"{receipt.message} These requests arrived meanwhile, and are no longer blocked: {', '.join(undone)}."
            )
            receipt = replace(receipt, status="partial", undone_requests=undone, message=message)
    purged.proxy = proxy.append_receipt(receipt.to_dict(), current.history)
    return receipt
