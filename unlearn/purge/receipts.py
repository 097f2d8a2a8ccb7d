"""Write the receipt of a purge."""

import uuid
from typing import Any

from otk.data.loader import BatchReader
from otk.proxy import Proxy
from otk.proxy.history import Entry
from otk.proxy.ledger import get_request_id
from otk.proxy.sample_ledger import State
from otk.tasks.training import wrap_network
from otk.unlearn.purge.run import Attempt, PurgeRun
from otk.unlearn.receipt import Check, PurgeRecord, Receipt

_SUCCESS_NOTES = {
    "rotation": "This approximates retraining; an audit shows how closely.",
    "retraining": "The model was retrained from its initial weights, so this is exact.",
    "refit": "This equals retraining, provided that the encoder never trained on these samples.",
}
_ADVICE = {
    "diverged": "Check the loss and the precision.",
    "weak": "Increase `epochs` or `strength`.",
    "accuracy": "Increase `epochs`, pass the published network that was fine-tuned as `initial`, or accept the loss "
    "with `max_accuracy_loss`.",
}


def create_idle_receipt(proxy: Proxy, reference: str | None) -> Receipt:
    """Return the receipt of a purge that has nothing to remove."""
    message = "Nothing changed: no request awaits a purge."
    scope, check = "exact" if proxy.replaces_head else "weights", Check("the earlier receipts", len(proxy.history), 1.0)
    return _create_receipt(proxy, 0, status="unchanged", message=message, scope=scope, reference=reference, check=check)


def create_purge_receipt(
    run: PurgeRun, attempt: Attempt, requests: list[Entry], reference: str | None, seconds: float
) -> Receipt:
    """Describe the last attempt of `run`, which covers `requests`."""
    proxy, (evidence, failures), ledger = run.model.proxy, attempt.findings, run.model.proxy.ledger
    sample_count, retained_count = int((ledger.states == State.ERASED).sum()), len(run.data.retained_indices)
    skipped_count, has_validation = len(run.data.rows.contents) - retained_count, "control" not in run.data.check_sets
    has_validation |= "validation" in run.data.check_sets
    request_ids, has_initial = list(map(get_request_id, requests)), run.options.initial is not None
    record = PurgeRecord(request_ids, attempt.method, run.epochs, retained_count, skipped_count, evidence, has_initial)
    if failures:
        message = f"Nothing changed: the purge failed its check, since {', and '.join(failures.values())}. "
        message += _ADVICE[next(iter(failures))]
        if "accuracy" in failures and not has_validation:
            message += " The old weights were trained on those samples, so pass `validation_data` to measure the loss."
    else:
        counts = (f"{n:,} {noun}{'s' * (n != 1)}" for n, noun in ((sample_count, "sample"), (len(requests), "request")))
        message = "Removed {} of {} from the model. ".format(*counts) + _SUCCESS_NOTES[attempt.method]
        if attempt.method == "rotation":
            message += "" if has_validation else " Without `validation_data`, the loss of accuracy is only estimated."
            if any(not weight.requires_grad for weight in wrap_network(attempt.network).parameters()) and any(
                weight.requires_grad for weight in wrap_network(attempt.network).parameters()
            ):
                message += " Frozen weights are assumed never to have trained on the data."
        message += " Delete earlier copies of the model, which still hold it."
    input_count = sum(len(BatchReader(data).indices or ()) for data in run.data.check_sets.values())
    basis = ", ".join(name.replace("_", " ") for name in evidence) or "a fit to the retained samples alone"
    return _create_receipt(
        proxy,
        sample_count,
        status="ineffective" if failures else "erased",
        message=message,
        scope="weights" if attempt.method == "rotation" else "exact",
        reference=reference,
        check=Check(basis, input_count, float(not failures)),
        purge=record,
        seconds=seconds,
    )


def _create_receipt(proxy: Proxy, sample_count: int, **fields: Any) -> Receipt:
    counts: dict[str, Any] = dict.fromkeys(("already_erased", "unmatched", "causal_tokens", "retired_tokens"), 0)
    counts |= {
        "samples": sample_count,
        "matched": sample_count,
        "removed": sample_count * (fields["status"] == "erased"),
    }
    lists: dict[str, Any] = {name: [] for name in ("classes", "sample_classes", "classes_erased", "undone_requests")}
    lists["classes_erased"] = [proxy.metadata.classes[label] for label in proxy.erased_classes if counts["removed"]]
    return Receipt(mode=proxy.settings.mode, request_id=str(uuid.uuid4()), **counts | lists | fields)
