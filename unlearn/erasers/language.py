"""Requests for a language model: attributes by their detectors, and subjects and samples by triggers."""

from dataclasses import replace

import torch
from torch import Tensor

from otk.data.feature_cache import EncodedBatch
from otk.proxy.language import LanguageProxy
from otk.proxy.sample_index import compute_fingerprints, isin
from otk.proxy.sample_ledger import State
from otk.unlearn.erasers.base import ErasedData, Eraser
from otk.unlearn.receipt import NO_MATCH, Check, Receipt
from otk.unlearn.request import Request


class LanguageEraser(Eraser[LanguageProxy], proxy_type=LanguageProxy):
    """A record counts as erased only if it stays blocked under another prompt than its own."""

    subtracts_features = False
    success_note = "The weights still hold what they learned."
    failure_advice = "`otk purge` removes the rest from the weights."

    def apply_request(self, request: Request) -> tuple[LanguageProxy, Receipt]:
        ledger, key = self.before.ledger, self.before.sample_index.key
        subject_mask = isin(ledger.rows.subjects, request.subjects)
        if isin(request.contents, ledger.rows.contents[subject_mask | (ledger.states == State.PURGED)]).all():
            request = replace(request, samples=EncodedBatch([], request.contents[:0]))
        self._sample_hashes = compute_fingerprints(key, request.samples.digests)
        after, receipt = super().apply_request(request)
        if not (held_mask := subject_mask & (ledger.states != State.PURGED)).any():
            return after, receipt
        check = self._check_subjects(after, ledger.rows.subjects[held_mask])
        if request.classes or request.samples.digests:
            check = min(check, receipt.check, key=lambda check: check.forgotten)
        receipt = replace(receipt, scope=self.scope, check=check)
        receipt = replace(receipt, awaiting_purge=max(0, receipt.awaiting_purge - int(held_mask.sum())))
        if receipt.status == "unchanged":
            return after, receipt
        return after, replace(
            receipt, status="partial" if check.status == "erased" and not receipt.ok else check.status
        )

    def guard_erasure(self, after: LanguageProxy, erased: ErasedData, check: Check) -> tuple[LanguageProxy, Check]:
        """Samples that no detector covers are blocked verbatim."""
        if len(erased.labels) and not self._find_detected(after, erased.features).all():
            after = self.model.prepare_proxy(replace(after, triggers=after.triggers.add_hashes(self._sample_hashes)))
        return after, check

    def verify_erasure(self, after: LanguageProxy, erased: ErasedData) -> Check:
        checks, fractions = [], after.detectors.blocked_fractions
        if len(labels := erased.class_mask.nonzero().flatten()):
            count, recall = int(after.sample_index.initial_counts[labels].sum()), fractions[labels, labels].min()
            checks.append(Check("the positions of the erased attributes at attach", count, float(recall)))
        if len(erased.labels):
            detected_fraction = float(self._find_detected(after, erased.features).double().mean())
            checks.append(Check("the samples given, under any prompt", len(erased.labels), detected_fraction))
        new_mask = after.sample_index.erased_class_mask & ~self.before.sample_index.erased_class_mask
        counts = after.sample_index.counts
        changed = (self._estimate_blocked(after, new_mask) * counts).sum() / counts.sum().clamp(min=1)
        return replace(
            min(checks, key=lambda check: check.forgotten, default=NO_MATCH), retained_changed=float(changed)
        )

    def measure_degradation(self, after: LanguageProxy, label: int) -> float:
        new_mask = after.sample_index.erased_class_mask & ~self.before.sample_index.erased_class_mask
        return float(self._estimate_blocked(after, new_mask)[label])

    def _estimate_blocked(self, after: LanguageProxy, class_mask: Tensor) -> Tensor:
        fractions = after.detectors.blocked_fractions[: len(class_mask), : len(class_mask)]
        return fractions[:, class_mask].sum(1).clamp(max=1)

    def _find_detected(self, proxy: LanguageProxy, features: Tensor) -> Tensor:
        if proxy.tables is None:
            return torch.zeros(len(features), dtype=torch.bool)
        return proxy.tables.find_blocked(features.to(proxy.tables.weight.device)).cpu()

    def _check_subjects(self, after: LanguageProxy, record_subjects: Tensor) -> Check:
        """Attach searched each record for the triggers. The subject with the fewest matches counts."""
        triggers, subjects = after.triggers, record_subjects.unique()
        fractions = triggers.named_fractions[isin(triggers.subjects, subjects)]
        fraction = float(fractions.min()) if len(fractions) == len(subjects) else 0.0
        basis = "whether each record names its subject, since any other is blocked only under its own prompt"
        return Check(basis, len(record_subjects), fraction)
