"""The interface that applies a request to a proxy, and the bookkeeping that all modes share."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from otk.data.feature_cache import compute_feature_checksums
from otk.errors import OTKError
from otk.proxy import Proxy
from otk.proxy.ledger import UNMATCHED_LABEL, find_acknowledged, get_request_id
from otk.proxy.sample_index import SampleIndex, compute_fingerprints, find_rows, isin, isin_sorted
from otk.proxy.sample_ledger import State
from otk.tasks.proxied_model import ProxiedModel
from otk.unlearn.ledger_update import update_ledger
from otk.unlearn.receipt import ERASED_THRESHOLD, NO_MATCH, Check, Cost, Receipt, Scope
from otk.unlearn.request import Request

_ERASER_TYPES: dict[type, type["Eraser"]] = {}


class ErasedData(NamedTuple):
    """What a request named: classes, and those of its samples that are or were training samples."""

    class_mask: Tensor
    features: Tensor
    labels: Tensor
    """As recorded at attach, whatever the request gave."""
    is_new: Tensor
    """A mask of the samples that this request subtracted, as opposed to an earlier one."""


class Eraser[P: Proxy](ABC):
    """Edits and verifies the proxy of one model. `class MyEraser(Eraser, proxy_type=MyProxy)` registers one."""

    scope: ClassVar[Scope] = "output"
    subtracts_features: ClassVar[bool] = True
    """Whether a request's samples must have the features that they had at attach."""
    success_note: ClassVar[str] = "The encoder's weights still hold what they learned."
    failure_advice: ClassVar[str] = "`otk purge` removes any samples from the weights."

    def __init_subclass__(cls, proxy_type: type[Proxy] | None = None) -> None:
        super().__init_subclass__()
        if proxy_type:
            _ERASER_TYPES[proxy_type] = cls

    def __init__(self, model: ProxiedModel) -> None:
        self.model = model
        self.before: P = model.proxy  # type: ignore[assignment]

    def apply_request(self, request: Request) -> tuple[P, Receipt]:
        """Return the proxy after `request`, and the receipt without its message. The model is not changed."""
        before, index, features = self.before, self.before.sample_index, request.samples.features
        requested = compute_fingerprints(index.key, request.samples.digests)
        class_mask = torch.isin(torch.arange(len(self.model.classes)), torch.tensor(request.classes).long())
        rows, sources = find_rows(index.fingerprints, requested)
        removed_mask = class_mask[index.labels].index_fill_(0, rows, True)
        if (len(index) and removed_mask.all()) or (class_mask | index.erased_class_mask).all():
            raise OTKError("The request would erase all classes that are left. Delete the model instead.")
        drift = compute_feature_checksums(features[sources]) - index.feature_checksums[rows] if len(rows) else rows
        if self.subtracts_features and (drift.abs() > before.metadata.tolerance).any():
            raise OTKError(
                "The encoder does not give these samples the features that it gave them at attach, so they cannot be "
                "subtracted. Its weights or precision have changed, or it is not deterministic. Load it as it was."
            )
        tombstones = before.tombstones.insert_rows(index.fingerprints[removed_mask], index.labels[removed_mask])
        unknown = requested[~isin_sorted(requested, tombstones.fingerprints)].unique()
        tombstones = tombstones.insert_rows(unknown, torch.full_like(unknown, UNMATCHED_LABEL))
        sample_index = index.remove_rows(removed_mask, class_mask)
        after = self.edit_proxy(sample_index, features[sources], index.labels[rows].long())
        update = update_ledger(before, request)
        after = self.model.prepare_proxy(replace(after, tombstones=tombstones, ledger=update.ledger))

        (indices, labels), is_held = tombstones.find_erased(requested), isin_sorted(requested, index.fingerprints)
        is_checked = ~isin(requested[indices], update.purged_contents) | is_held[indices]
        checked = indices[is_checked]
        erased = ErasedData(
            class_mask & ~update.purged_classes, features[checked], labels[is_checked], is_held[checked]
        )
        scope, check = self.scope, NO_MATCH
        if erased.class_mask.any() or len(checked):
            after, check = self.guard_erasure(after, erased, self.verify_erasure(after, erased))
        elif update.has_purged_data:
            scope, check = self._get_purge_outcome()
        if self.scope != "output" and check.status == "erased":  # what has left the statistics has left the model
            after = after.replace_ledger(after.ledger.replace_states(update.subtracted_mask, State.PURGED))

        names, held_count = self.model.classes, int(is_held.sum())
        known_count, old_masks = int(torch.isin(requested, requested[indices]).sum()), before.get_token_masks()
        token_counts = {name: int((mask & ~old_masks[name]).sum()) for name, mask in after.get_token_masks().items()}
        classes_erased = [names[label] for label in after.erased_classes if label not in before.erased_classes]
        has_changed = bool(removed_mask.any() or classes_erased)
        counts = {
            "matched": held_count + update.matched_count,
            "already_erased": known_count - held_count + update.already_erased_count,
            "unmatched": len(requested) - known_count + request.missing_count + update.unmatched_count,
        }
        receipt = Receipt(
            status=check.status if has_changed else "recorded" if update.matched_count else "unchanged",
            mode=before.settings.mode,
            scope=scope,
            request_id=str(uuid.uuid4()),
            reference=request.reference,
            classes=[names[label] for label in request.classes],
            samples=sum(counts.values()),
            **counts,  # type: ignore[arg-type]
            awaiting_purge=update.unblocked_count,
            removed=int(removed_mask.sum()),
            sample_classes=[names[label] for label in sorted({*labels.tolist(), *update.labels})],
            classes_erased=classes_erased,
            undone_requests=self._find_undone_requests(after) if has_changed else [],
            causal_tokens=token_counts.get("causal_tokens", 0),
            retired_tokens=token_counts.get("retired_tokens", 0),
            check=check,
        )
        return after, replace(receipt, status="partial") if receipt.status == "erased" and not receipt.ok else receipt

    def edit_proxy(self, sample_index: SampleIndex, features: Tensor, labels: Tensor) -> P:
        """Return the proxy without these samples. The arguments are those of `Proxy.subtract_samples`."""
        return self.before.subtract_samples(sample_index, features, labels)

    @abstractmethod
    def verify_erasure(self, after: P, erased: ErasedData) -> Check:
        """Measure on the edited proxy whether the data is erased."""

    def guard_erasure(self, after: P, erased: ErasedData, check: Check) -> tuple[P, Check]:
        """Make an erasure that passed its `check` hold under later requests, or fail the check."""
        return after, check

    def estimate_restored_counts(self, after: P) -> Mapping[int, float]:
        """Estimate, by class, how many more of the samples erased earlier `after` recognizes than `before`."""
        return {}

    def estimate_costs(self, after: P) -> dict[str, Cost]:
        """Return the effect of the edit on each retained class that it affects."""
        counts, old_counts, costs = after.sample_index.counts, self.before.sample_index.counts, {}
        for label in counts.nonzero().flatten().tolist():
            cost = Cost(int(old_counts[label] - counts[label]), self.measure_degradation(after, label))
            if cost.samples or cost.degraded_fraction:
                costs[self.model.classes[label]] = cost
        return costs

    def measure_degradation(self, after: P, label: int) -> float | None:
        """Return the fraction of a retained class that the edit stops recognizing, if that can be estimated."""
        return None

    def add_samples(self, sample_index: SampleIndex, features: Tensor, labels: Tensor) -> P:
        """Return the proxy with these samples, which `sample_index` already lists."""
        raise OTKError("Samples can be added only in exact mode. In the others, train the model and attach again.")

    def _get_purge_outcome(self) -> tuple[Scope, Check]:
        """Return the scope and the check of data that is no longer in the model."""
        if not (purges := self.before.history.purges):
            return self.scope, Check("the earlier receipts", 1, 1.0)
        return purges[-1]["scope"], Check(**purges[-1]["check"])

    def _find_undone_requests(self, after: P) -> list[str]:
        if not (self.before.history and (restored_counts := self.estimate_restored_counts(after))):
            return []
        acknowledged, names = find_acknowledged(self.before.unpurged_requests), self.model.classes

        def is_undone(entry: dict) -> bool:
            unrecorded = names if entry["samples"] else []  # format 1 does not record the samples' classes
            affected = {*entry["classes"], *entry.get("sample_classes", unrecorded)}
            restored_count = sum(count for label, count in restored_counts.items() if names[label] in affected)
            return restored_count > (1 - ERASED_THRESHOLD) / 2 * max(entry["removed"], entry["samples"])

        return [get_request_id(entry) for entry in acknowledged if is_undone(entry)]


def get_eraser(model: ProxiedModel) -> Eraser:
    """Return the eraser for the model's current proxy."""
    return next(_ERASER_TYPES[base] for base in type(model.proxy).__mro__ if base in _ERASER_TYPES)(model)
