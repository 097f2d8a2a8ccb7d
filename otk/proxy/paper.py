"""Mode `paper`: One-Turn Knockout as published. Every input goes through the codebook; a request only subtracts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from otk.proxy.base import FitInputs, Head, InferenceTables
from otk.proxy.codebook import Codebook, compute_scores, sparse_softmax_
from otk.proxy.quantizer import EPSILON
from otk.proxy.tokens import TokenProxy

SYNTHETIC_NOISE_SCALE = 2
"""Cell means alone would pass the check while a fifth of a class is still recognized. With noise of this many times
the samples' standard deviation around their centroids, the check follows test accuracy."""


@dataclass(eq=False, repr=False, kw_only=True)
class PaperProxy(TokenProxy, mode="paper"):
    """It stores the sum of every cell, however small, since the paper's codewords include every sample."""

    up_projection: Tensor

    default_temperature, default_epochs, min_cell_count, masks_erased_classes = 1.0, 1, 0.0, False

    @classmethod
    def _fit_fields(cls, inputs: FitInputs, codebook: Codebook, up: Tensor, features: Tensor, counts: Tensor) -> dict:
        return {"up_projection": up}

    def build_tables(self, head: Head) -> InferenceTables:
        """The codewords are s / (n + ε) for causal tokens, and the trained centroids for the others."""
        codebook, (sums, counts) = self.codebook, self.statistics.compute_token_sums()
        codewords = (sums / (counts[:, None] + EPSILON)).float().where(self.causal_mask[:, None], codebook.centroids)
        projections = {"down": codebook.down_projection, "up": self.up_projection}
        return InferenceTables(center=codebook.center, codewords=codewords, **projections)

    def forward(self, features: Tensor, head: Head) -> Tensor:
        tables = self.tables
        scores = compute_scores((features - tables.center) @ tables.down, tables.codewords, self.codebook.temperature)
        return sparse_softmax_(scores.detach()) @ tables.codewords @ tables.up + tables.center

    def sample_around(self, embeddings: Tensor) -> Tensor:
        """Return synthetic features, one near each of the `embeddings`."""
        noise = torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(0))
        return self.codebook.decode_embeddings(embeddings + SYNTHETIC_NOISE_SCALE * self.token_variance**0.5 * noise)

    def _decode_cells(self, cells: Tensor) -> Tensor:
        counts, sums = self.statistics.counts, self.statistics.sums
        return self.sample_around((sums[(counts > 0).cumsum(0)[cells] - 1] / counts[cells, None]).float())
