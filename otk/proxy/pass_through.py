"""The proxy of a model whose samples have no class to route by. It holds the ledger, and masks erased labels."""

from dataclasses import replace
from typing import Any, Self

from torch import Tensor

from otk.proxy.base import FitInputs, Head, Proxy
from otk.proxy.sample_index import SampleIndex


class PassThroughProxy(Proxy):
    """It keeps no statistics, so only a purge removes samples."""

    has_statistics = False

    @classmethod
    def fit(cls, inputs: FitInputs, **fields: Any) -> Self:
        return cls(**fields)

    def forward(self, features: Tensor, head: Head) -> Tensor:
        return features

    def subtract_samples(self, sample_index: SampleIndex, features: Tensor, labels: Tensor) -> Self:
        return replace(self, sample_index=sample_index)


class BinaryLabelsProxy(PassThroughProxy, mode="knockout", task="labels"):
    """For one logit, or one logit per label."""


class CustomLossProxy(PassThroughProxy, mode="knockout", task="loss"):
    """For regression, embeddings and other outputs that only the user's loss interprets."""
