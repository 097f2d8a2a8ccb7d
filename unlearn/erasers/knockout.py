"""Requests in knockout mode, for a classifier."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from otk.proxy.knockout import KnockoutProxy
from otk.proxy.ledger import find_acknowledged
from otk.proxy.routing import GroupCounts
from otk.proxy.sample_index import SampleIndex
from otk.unlearn.erasers.base import ErasedData, Eraser
from otk.unlearn.erasers.tokens import TokenEraser
from otk.unlearn.receipt import ERASED_THRESHOLD, Check
from otk.unlearn.selection import retire_tokens


class KnockoutEraser(TokenEraser[KnockoutProxy], proxy_type=KnockoutProxy):
    """An input of an erased class must not be given an erased class, and any other must be fully rerouted."""

    probe_count = 128
    failure_advice = f"This mode erases whole classes, and groups of similar samples. {Eraser.failure_advice}"

    def edit_proxy(self, sample_index: SampleIndex, features: Tensor, labels: Tensor) -> KnockoutProxy:
        after, history = retire_tokens(super().edit_proxy(sample_index, features, labels)), self.before.history
        has_format_1_history = history and "request_id" not in history[-1]
        if has_format_1_history and any(entry["samples"] for entry in find_acknowledged(history)):
            # Format 1 does not record which groups were acknowledged, so the first later request guards all of them.
            return replace(after, guards=self.before.compute_group_counts())
        return after

    def find_forgotten(self, after: KnockoutProxy, features: Tensor, labels: Tensor, is_new: Tensor) -> Tensor:
        erased_mask = after.sample_index.erased_class_mask
        is_forgotten = torch.zeros_like(is_new)
        if (is_of_erased_class := erased_mask[labels]).any():
            is_forgotten = ~erased_mask[self.predict_classes(after, features)]
        if is_of_erased_class.all():
            return is_forgotten
        return is_forgotten.where(is_of_erased_class, torch.logical_or(*self._trace_routing(after, features, labels)))

    def check_empty_classes(self, after: KnockoutProxy, labels: Tensor) -> list[Check]:
        return [self.check_absent_classes(after, labels)]  # the routing uses no statistics of an erased class

    def guard_erasure(self, after: KnockoutProxy, erased: ErasedData, check: Check) -> tuple[KnockoutProxy, Check]:
        mask = ~after.sample_index.erased_class_mask[erased.labels]
        samples = erased.features[mask], erased.labels[mask]
        if check.status != "erased" or not mask.any() or self._trace_routing(after, *samples)[1].all():
            return after, check
        guards = zip(after.guards, after.compute_group_counts(samples[1].unique()), strict=True)
        guarded = self.model.prepare_proxy(replace(after, guards=GroupCounts(*map(torch.cat, guards))))
        coverage = float(self._trace_routing(guarded, *samples)[1].double().mean())
        return (guarded, check) if coverage >= ERASED_THRESHOLD else (after, replace(check, forgotten=coverage))

    def estimate_restored_counts(self, after: KnockoutProxy) -> Mapping[int, float]:
        retained = (~after.sample_index.erased_class_mask).nonzero().flatten().tolist()
        return {retained[0]: torch.inf} if len(retained) == 1 else {}  # guards hold unless one class gets every input

    def _trace_routing(self, proxy: KnockoutProxy, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return masks of the inputs that are fully rerouted as a group, and whose label a guard excludes."""
        is_rerouted = is_guarded = torch.zeros_like(labels, dtype=torch.bool)
        if (router := proxy.tables) is not None:
            features = features.to(router.means.device)
            logits, kernel = self.model.compute_head_logits(features), router.compute_kernel(features)
            is_rerouted = router.compute_gates(features, logits, kernel)[0][:, 1].cpu() == 1
            if router.guard_route is not None:
                excluded_mask = router.guard_route.find_excluded(features, kernel, logits).cpu()
                is_guarded = excluded_mask.gather(1, labels[:, None])[:, 0]
        return is_rerouted, is_guarded
