"""`otk.forget` and `otk.add`: edit a copy of the proxy, record the receipt, and only then change the model."""

import threading
import time
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from lightning import LightningDataModule

from otk.data.feature_cache import compute_feature_checksums
from otk.data.identities import Names
from otk.data.loader import Data
from otk.data.splits import resolve_splits
from otk.errors import OTKError
from otk.proxy.ledger import get_timestamp
from otk.proxy.sample_index import isin_sorted
from otk.tasks import get_task
from otk.tasks.proxied_model import ProxiedModel
from otk.unlearn.erasers import Eraser, get_eraser
from otk.unlearn.receipt import ERASED_THRESHOLD, Check, Receipt
from otk.unlearn.request import Classes, Request, RequestArguments, encode_samples, require_proxied
from otk.utilities.distributed import DistributedContext
from otk.utilities.precision import full_precision

EDIT_LOCK = threading.Lock()
"""Held from reading a model's proxy to replacing it, so that no thread's request is lost."""


class AdditionCounts(NamedTuple):
    """The numbers of samples that were added, and of those that were skipped for either reason."""

    added: int
    already_held: int
    erased: int


def forget(
    model: ProxiedModel,
    classes: Classes | None = None,
    samples: Data | None = None,
    *,
    ids: Names | None = None,
    subjects: Names | None = None,
    reference: str | None = None,
    dry_run: bool = False,
    distributed: bool = False,
) -> Receipt:
    """Erase classes or samples from `model`, in place. On bad input, nothing changes.

    Args:
        model: What `otk.attach` or `otk.load` returned.
        classes: Indices or names. No data is needed.
        samples: A Dataset or DataLoader of (input, label), preprocessed as for attach.
        ids: The ids of training samples. No data is needed: they are recorded, and `otk.purge` completes the request.
        subjects: Selects all samples of these subjects, like `ids`.
        reference: Your name for the request, such as a ticket number. It is stored in clear.
        dry_run: Return the receipt that the request would get, and change nothing.
        distributed: Shard the work over the initialized process group. Every rank must then make this call.
    """
    context = DistributedContext.resolve(distributed)
    request = Request.from_arguments(model, RequestArguments(classes, samples, reference, ids, subjects), context)
    return serve_request(model, request, context, dry_run)


def add(model: ProxiedModel, samples: Data, *, excludes_erased: bool = False, distributed: bool = False) -> int:
    """Make `model` what attach would have given with these samples too, and return how many were added.

    Samples that it already holds are skipped, and so are all samples and classes that a request has named.

    Args:
        model: A model in exact mode.
        samples: A Dataset or DataLoader of (input, label).
        excludes_erased: State that `samples` holds none that was erased while the proxy file had format 1.
        distributed: As for `forget`.
    """
    counts = add_samples(model, samples, excludes_erased, DistributedContext.resolve(distributed))
    if counts.erased:
        warnings.warn(f"{counts.erased:,} of the samples were not added, since requests named them.", stacklevel=2)
    return counts.added


@torch.inference_mode(False)
@torch.no_grad()
def serve_request(model: ProxiedModel, request: Request, context: DistributedContext, dry_run: bool = False) -> Receipt:
    """Apply and record a request. A retry is not recorded again."""
    with EDIT_LOCK, full_precision(model):
        eraser, history = get_eraser(model), model.proxy.history
        digest = request.compute_digest(model.proxy.sample_index.key)
        attempts = history.attempts.get(digest, ())
        proxy, receipt = eraser.apply_request(request)
        # A repeat gets the first outcome, unless that was `ok` and a later request has undone it.
        first, is_purged = attempts[0] if attempts else None, receipt.ok and bool(history.purges)
        if first and not is_purged and (receipt.ok or not first["ok"] or first is history[-1]):
            receipt = replace(receipt, check=Check(**first["check"]), undone_requests=first["undone_requests"])
        retried = next((entry for entry in attempts if request.reference in (None, entry["reference"])), None)
        if retried := retried if receipt.status == "unchanged" else None:
            receipt = replace(receipt, request_id=retried["request_id"], reference=retried["reference"])
        message = _format_message(receipt, eraser, first)
        if dry_run:
            message = f"Dry run, so nothing was changed. The receipt would say: {message}"
            receipt = replace(receipt, costs=eraser.estimate_costs(proxy))
        seconds = time.perf_counter() - request.start_time
        receipt = context.run_on_rank_zero(lambda: replace(receipt, message=message, seconds=seconds, dry_run=dry_run))
        if not (dry_run or retried):
            model.proxy = proxy.append_receipt(receipt.to_dict() | {"digest": digest})
    return receipt


@torch.inference_mode(False)
@torch.no_grad()
def add_samples(
    model: ProxiedModel, data: Data | LightningDataModule, excludes_erased: bool, context: DistributedContext
) -> AdditionCounts:
    """Do what `add` does, and return all counts."""
    require_proxied(model)
    (_, labels, features), rows = encode_samples(model, resolve_splits(data).train, context)
    if len(rows.contents) != len(labels):
        raise OTKError("Samples can be added only in exact mode.")
    if labels.min() < 0 or labels.max() >= len(model.classes):
        raise OTKError(f"Samples to add need labels from 0 to {len(model.classes) - 1}.")
    with EDIT_LOCK, full_precision(model):
        index, ledger = model.proxy.sample_index, model.proxy.ledger
        fingerprints = rows.contents
        is_held = isin_sorted(fingerprints, index.fingerprints)
        is_erased = ledger.find_erased(rows, model.classes) & ~is_held
        new_ledger = ledger.add_rows(rows.select_rows(~(is_held | is_erased)))
        fingerprints, labels, features = (column[~(is_held | is_erased)] for column in (fingerprints, labels, features))
        sample_index = index.add_rows(fingerprints, labels, compute_feature_checksums(features))
        proxy = get_eraser(model).add_samples(sample_index, features, labels).replace_ledger(new_ledger)
        if len(labels) and (untracked_count := ledger.untracked_count) and not excludes_erased:
            raise OTKError(
                f"{untracked_count:,} samples were erased while the proxy file had format 1, which has no tombstones, "
                "so adding could restore them. Set `excludes_erased` if the data holds none of them."
            )
        if len(labels):
            entry = {"status": "added", "added": len(labels), "time": context.run_on_rank_zero(get_timestamp)}
            model.proxy = model.prepare_proxy(proxy).append_receipt(entry)
    return AdditionCounts(len(labels), int(is_held.sum()), int(is_erased.sum()))


def _format_message(receipt: Receipt, eraser: Eraser, first: dict[str, Any] | None) -> str:
    """Explain a receipt, and what to do if it is not `ok`. `first` is the receipt that it repeats, if any."""
    check, unit = receipt.check, get_task(eraser.model).row_name
    count, unit = (receipt.removed, unit) if receipt.removed or not receipt.matched else (receipt.matched, "sample")
    removed = f"{count:,} training {unit}{'s' * (count != 1)}"
    if receipt.status == "unchanged":
        message = "Nothing changed: the request holds nothing new. "
        if first:
            message += f"It repeats the request {first['request_id']}, whose status was {first['status']}. "
        failure = "A later request has undone it." if first and first["ok"] else "The data is not shown to be erased."
        message += "The data is erased." if receipt.ok else failure
    elif receipt.status == "recorded":
        message = "Recorded, so that OTK never trains on these samples again."
    elif check.status == "erased":
        classes = f", and with them {', '.join(receipt.classes_erased)}" if receipt.classes_erased else ""
        erased = f"{removed}{classes}" if receipt.removed else ", ".join(receipt.classes_erased) or removed
        message = f"Erased {erased}. {eraser.success_note if receipt.ok else 'That is not sufficient.'}"
    elif check.forgotten >= ERASED_THRESHOLD:
        message = (
            f"Not shown to be erased: {removed} left the statistics and are rerouted, but {check.still_recognised:.0%} "
            "are still given their label. An audit shows whether a retrained model does the same."
        )
    else:
        passed = f"only {check.forgotten:.0%}" if check.forgotten else "none"
        message = f"Not erased: {removed} left the retained data, but {passed} passed the check, on {check.basis}. "
        message += eraser.failure_advice
    if receipt.awaiting_purge:
        count = receipt.awaiting_purge
        message += f" The weights still hold {count:,} sample{'s' * (count != 1)}: `otk purge` completes the request."
    if receipt.unmatched:
        message += (
            f" {receipt.unmatched:,} of the {receipt.samples:,} {unit}s given match no training {unit}. They were never"
            f" trained on, or differ in name, content or preprocessing from {unit}s that are still held."
        )
    if receipt.undone_requests:
        message += f" It undoes these earlier requests: {', '.join(receipt.undone_requests)}."
    return message
