"""Requests and additions in exact mode."""

import torch
from torch import Tensor

from otk.proxy.exact import ExactProxy, expand_features
from otk.proxy.sample_index import SampleIndex
from otk.unlearn.erasers.base import ErasedData, Eraser
from otk.unlearn.receipt import NO_MATCH, Check


class ExactEraser(Eraser[ExactProxy], proxy_type=ExactProxy):
    """The new inverse must be that of the old statistics without the samples, and the head must solve them."""

    scope = "exact"
    success_note = "This equals retraining, provided that the encoder never trained on these samples."
    failure_advice = "The statistics have lost precision. Attach again without these samples."

    def verify_erasure(self, after: ExactProxy, erased: ErasedData) -> Check:
        if not (input_count := len(erased.labels) + int(erased.class_mask.sum())):
            return NO_MATCH
        if not erased.is_new.any():
            is_precise = all(entry["check"]["forgotten"] for entry in self.before.history if entry.get("removed"))
            return Check("the earlier receipts", input_count, float(is_precise))
        # Let v be the samples' sum. If P = A⁻¹ and P' = (A - ΦᵀΦ)⁻¹, then P' (v - ΦᵀΦ P v) = P v.
        expanded = expand_features(erased.features[erased.is_new].double(), after.projection)
        probe, class_weights = expanded.sum(0), torch.linspace(1, 2, len(after.class_sums), dtype=torch.float64)
        product = self.before.inverse_gram.multiply_rows(probe[None])[0]
        rows = torch.stack([probe - (expanded @ product) @ expanded, class_weights @ after.class_sums])
        expected = torch.stack([product, after.solution @ class_weights])
        errors = (after.inverse_gram.multiply_rows(rows) - expected).norm(dim=1)
        is_valid = (errors <= 1e-6 * expected.norm(dim=1)).all() and after.tables.weight.isfinite().all()
        return Check("the head's equations without the samples", len(expanded), float(is_valid))

    def add_samples(self, sample_index: SampleIndex, features: Tensor, labels: Tensor) -> ExactProxy:
        return self.before.update_sums(sample_index, features, labels, 1)
