"""The bases of the proxies that record their samples on codebook tokens."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from otk.proxy.base import FitInputs, Proxy
from otk.proxy.codebook import Codebook
from otk.proxy.codebook_initialization import anonymize_centroids, initialize_codebook, sample_features
from otk.proxy.projections import fit_guided_pca
from otk.proxy.quantizer import Quantizer
from otk.proxy.sample_index import SampleIndex
from otk.proxy.statistics import MIN_GROUP_COUNT, CellSums, Statistics
from otk.utilities.devices import CPU, move_tensors


@dataclass(eq=False, repr=False, kw_only=True)
class TokenProxy(Proxy):
    """The base of the modes knockout and paper."""

    codebook: Codebook
    statistics: Statistics
    causal_mask: Tensor
    """The tokens that the erased data uses δ times more than the retained data."""

    default_temperature: ClassVar[float] = 0.1
    default_epochs: ClassVar[int] = 0
    min_cell_count: ClassVar[float] = MIN_GROUP_COUNT
    clusters_by_label: ClassVar[bool] = False
    """Whether the projection and the tokens follow the labels, and not the head's logits."""
    fit_projection = staticmethod(fit_guided_pca)

    @classmethod
    def fit(cls, inputs: FitInputs, **fields: Any) -> Self:
        settings, counts = fields["settings"], fields["sample_index"].counts
        context, head, generator = inputs.context, inputs.head, inputs.secret_generator
        features, labels, token_count = sample_features(inputs, settings, len(counts))
        device = features.device

        def initialize() -> Codebook:
            targets = labels if cls.clusters_by_label else head(features)
            arguments = cls.fit_projection, token_count, settings, generator
            return initialize_codebook(features, targets, inputs.encode_variants(), *arguments)

        codebook = move_tensors(context.run_on_rank_zero(initialize), device)
        variance, up_projection = codebook.temperature / codebook.centroids.shape[1], codebook.inverse_projection
        relative_temperature = settings.temperature or cls.default_temperature
        codebook = replace(codebook, temperature=codebook.temperature * relative_temperature)
        if epoch_count := cls.default_epochs if settings.epochs is None else settings.epochs:
            quantizer = Quantizer(codebook, lambda *pair: inputs.consistency_loss(*map(head, pair)), settings, context)
            codebook, up_projection = quantizer.fit_features(features, epoch_count)
        codebook = context.run_on_rank_zero(partial(anonymize_centroids, codebook, features, variance, generator))
        sum_cells = partial(CellSums.from_features, move_tensors(codebook, device), inputs.cache.iterate_chunks(device))
        sums = move_tensors(CellSums.merge_parts(context.gather_results(sum_cells)), CPU)
        # Rounding moves part of a sample's weight between tokens, where a request would leave it in the cells' sums.
        statistics = Statistics.from_sums(sums, len(codebook), math.inf if inputs.is_rounded else cls.min_cell_count)
        codebook, causal_mask = move_tensors(codebook, CPU), torch.zeros(len(codebook), dtype=torch.bool)
        own_fields = move_tensors(cls._fit_fields(inputs, codebook, up_projection, features, counts), CPU)
        return cls(**fields, codebook=codebook, statistics=statistics, causal_mask=causal_mask, **own_fields)

    @classmethod
    @abstractmethod
    def _fit_fields(cls, inputs: FitInputs, codebook: Codebook, up: Tensor, features: Tensor, counts: Tensor) -> dict:
        """Return the fields of the subclass, given f_up, the sample that was clustered, and the class counts."""

    @property
    def token_variance(self) -> float:
        """The variance of the embeddings around their nearest centroids, per dimension."""
        relative_temperature = self.settings.temperature or self.default_temperature
        return self.codebook.temperature / relative_temperature / self.codebook.centroids.shape[1]

    def subtract_samples(self, sample_index: SampleIndex, features: Tensor, labels: Tensor) -> Self:
        statistics = self.statistics.remove_classes(sample_index.erased_class_mask)
        if (mask := ~sample_index.erased_class_mask[labels]).any():
            sums = CellSums.from_features(self.codebook, [(features[mask], labels[mask])])
            statistics = statistics.subtract_sums(
                sums, self.allows_mixed_precision and statistics.min_count == math.inf
            )
        return replace(self, sample_index=sample_index, statistics=statistics)

    def get_token_masks(self) -> dict[str, Tensor]:
        return {"tokens": torch.ones_like(self.causal_mask), "causal_tokens": self.causal_mask}

    def generate_synthetic_features(self, class_mask: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return features and labels that are distributed like the retained samples of the classes in `class_mask`."""
        cells = class_mask[self.statistics.classes].nonzero().flatten()
        cumulative = self.statistics.counts[cells].cumsum(0)
        cells = cells[torch.searchsorted(cumulative, (torch.arange(count) + 0.5) * cumulative[-1] / count)]
        return self._decode_cells(cells), self.statistics.classes[cells]

    def _decode_cells(self, cells: Tensor) -> Tensor:
        return self.codebook.decode_embeddings(self.codebook.centroids[self.statistics.tokens[cells]])


@dataclass(eq=False, repr=False, kw_only=True)
class RetiringProxy(TokenProxy):
    """Mode knockout: inputs pass through unchanged, unless they are assigned to tokens that erased data dominated."""

    class_sums: Tensor
    """Σ z over each class's retained samples, in float64. Zero where fewer than three are retained."""
    retired_mask: Tensor
    """The tokens that erased classes dominated."""
    retired_cells: Tensor
    """The cells that an erased group dominated, within a retained class."""

    @classmethod
    def _fit_fields(cls, inputs: FitInputs, codebook: Codebook, up: Tensor, features: Tensor, counts: Tensor) -> dict:
        sums = features.new_zeros(len(counts), inputs.cache.feature_count, dtype=torch.float64)
        for chunk, labels in inputs.cache.iterate_chunks(features.device):
            sums.index_add_(0, labels, chunk.double())
        return {
            "class_sums": inputs.context.all_reduce(sums).cpu() * (counts[:, None] > MIN_GROUP_COUNT),
            "retired_mask": torch.zeros(len(codebook), dtype=torch.bool),
            "retired_cells": torch.empty(0, dtype=torch.int64),
        }

    def subtract_samples(self, sample_index: SampleIndex, features: Tensor, labels: Tensor) -> Self:
        sums = self.class_sums.index_add(0, labels, features.double(), alpha=-1) if len(labels) else self.class_sums
        sums = sums * (sample_index.counts[:, None] > MIN_GROUP_COUNT)
        return replace(super().subtract_samples(sample_index, features, labels), class_sums=sums)

    def get_token_masks(self) -> dict[str, Tensor]:
        return super().get_token_masks() | {"retired_tokens": self.retired_mask | self.group_retired_mask}

    @property
    def group_retired_mask(self) -> Tensor:
        """The tokens of `retired_cells`."""
        return torch.zeros_like(self.retired_mask).index_fill_(0, self.retired_cells % len(self.codebook), True)

    def forward(self, features: Tensor, head: Any) -> Tensor:
        return features if (tables := self.tables) is None else tables.forward(features, head)
