"""Requests in paper mode."""

from collections.abc import Mapping

import torch
from torch import Tensor

from otk.proxy.paper import PaperProxy
from otk.proxy.sample_index import SampleIndex
from otk.unlearn.erasers.base import Eraser
from otk.unlearn.erasers.tokens import TokenEraser
from otk.unlearn.selection import mark_causal_tokens

RESTORATION_PROBE_COUNT = 2048


class PaperEraser(TokenEraser[PaperProxy], proxy_type=PaperProxy):
    """An input must no longer be given its label."""

    failure_advice = (
        "Subtraction alone often leaves predictions unchanged. Attach in knockout mode, or with a higher "
        f"`temperature`. {Eraser.failure_advice}"
    )

    def edit_proxy(self, sample_index: SampleIndex, features: Tensor, labels: Tensor) -> PaperProxy:
        return mark_causal_tokens(super().edit_proxy(sample_index, features, labels))

    def find_forgotten(self, after: PaperProxy, features: Tensor, labels: Tensor, is_new: Tensor) -> Tensor:
        # An input that the model always misclassified is not informative, unless its whole class is erased.
        was_recognized = self.find_recognized(self.before, features, labels)
        if not is_new.all():
            was_recognized |= ~is_new & (self.model.compute_head_logits(features).argmax(1) == labels)
        is_informative = was_recognized | after.sample_index.erased_class_mask[labels]
        return ~self.find_recognized(after, features, labels)[is_informative]

    def estimate_restored_counts(self, after: PaperProxy) -> Mapping[int, float]:
        """Compare both proxies on synthetic features around the tokens that earlier requests subtracted from."""
        statistics, codebook = self.before.statistics, self.before.codebook
        counts = torch.zeros(len(codebook), len(self.model.classes), dtype=torch.float64)
        counts[statistics.tokens, statistics.classes] = statistics.initial_counts - statistics.counts
        # The counts of erased classes are known only in total, which overestimates each of them.
        total = statistics.initial_token_counts - statistics.sum_by_token(statistics.initial_counts)
        counts[:, self.before.erased_classes] = total[:, None]
        if not len(tokens := (counts.amax(1) > 1e-3).nonzero().flatten()):
            return {}
        tokens = tokens.repeat(repeat_count := -(-RESTORATION_PROBE_COUNT // len(tokens)))
        features = self.before.sample_around(codebook.centroids[tokens])
        predictions = (self.predict_classes(proxy, features) for proxy in (self.before, after))
        old, new = (labels.bincount(counts[tokens, labels], counts.shape[1]) / repeat_count for labels in predictions)
        return dict(enumerate((new - old).clamp(min=0).tolist()))
