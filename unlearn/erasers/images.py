"""Requests for an image generator."""

from dataclasses import replace

import torch
from torch import Tensor

from otk.proxy.images import ImageProxy
from otk.proxy.sample_index import SampleIndex
from otk.unlearn.erasers.tokens import TokenEraser
from otk.unlearn.receipt import Check
from otk.unlearn.selection import retire_tokens


class ImageEraser(TokenEraser[ImageProxy], proxy_type=ImageProxy):
    """The outputs show no class, so an input must be replaced."""

    failure_advice = "The proxy blocks whole classes, and groups of similar samples. `otk purge` removes any samples."

    def edit_proxy(self, sample_index: SampleIndex, features: Tensor, labels: Tensor) -> ImageProxy:
        return retire_tokens(super().edit_proxy(sample_index, features, labels)).drop_retired_tokens()

    def find_recognized(self, proxy: ImageProxy, features: Tensor, labels: Tensor) -> Tensor:
        if proxy.tables is None:
            return torch.ones_like(labels, dtype=torch.bool)
        return ~proxy.tables.find_blocked(features.to(proxy.tables.centroids.device))[0].cpu()

    def find_forgotten(self, after: ImageProxy, features: Tensor, labels: Tensor, is_new: Tensor) -> Tensor:
        return ~self.find_recognized(after, features, labels)

    def generate_retained_features(self, after: ImageProxy, class_mask: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Retained samples also lie on the tokens that the request drops."""
        return replace(after, codebook=self.before.codebook).generate_synthetic_features(class_mask, count)

    def check_absent_classes(self, after: ImageProxy, labels: Tensor) -> Check:
        return Check("a class that had no samples at attach", 0, 0.0)
