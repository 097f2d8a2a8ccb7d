"""A complete mode outside the package: a nearest class mean classifier."""

from dataclasses import dataclass, replace

import torch

from otk.proxy.base import InferenceTables, Proxy
from otk.proxy.serialization import PROXY_KEYS, STORED_KEYS
from otk.unlearn.erasers import Eraser
from otk.unlearn.receipt import Check


@dataclass(eq=False, repr=False, kw_only=True)
class NearestMeanProxy(Proxy, mode="nearest_mean"):
    class_sums: torch.Tensor

    replaces_head = True

    @classmethod
    def fit(cls, inputs, **fields):
        sums = torch.zeros(len(fields["metadata"].classes), inputs.cache.feature_count, dtype=torch.float64)
        for features, labels in inputs.cache.iterate_chunks():
            sums.index_add_(0, labels, features.double())
        return cls(**fields, class_sums=inputs.context.all_reduce(sums))

    def subtract_samples(self, sample_index, features, labels):
        sums = self.class_sums.index_add(0, labels, features.double(), alpha=-1) if len(labels) else self.class_sums
        return replace(self, sample_index=sample_index, class_sums=sums * (sample_index.counts[:, None] > 0))

    def build_tables(self, head):
        return InferenceTables(means=(self.class_sums / self.sample_index.counts[:, None]).float())

    def forward(self, features, head):
        return features

    def compute_logits(self, features, head):
        return -(features[:, None] - self.tables.means).square().sum(2).nan_to_num(1e30)  # an empty class has no mean


class NearestMeanEraser(Eraser[NearestMeanProxy], proxy_type=NearestMeanProxy):
    scope, success_note = "exact", "The class means are those of the retained samples."

    def verify_erasure(self, after, erased):
        difference = self.before.class_sums - after.class_sums
        if erased.is_new.any():
            difference.index_add_(0, erased.labels[erased.is_new], erased.features[erased.is_new].double(), alpha=-1)
        residuals = after.class_sums.where(after.sample_index.erased_class_mask[:, None], difference)
        return Check("the class sums", len(residuals), float(residuals.abs().max() < 1e-6))


STORED_KEYS[NearestMeanProxy] = PROXY_KEYS | {"class_sums": "class_sums"}
