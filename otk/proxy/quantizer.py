"""The paper's trainable proxy: soft vector quantization with an EMA codebook and three losses."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from lightning import LightningModule
from torch import Tensor, nn
from tqdm.auto import tqdm

from otk.proxy.codebook import Codebook, compute_scores
from otk.proxy.config import Settings
from otk.utilities.distributed import DistributedContext
from otk.utilities.trainer import fit_silently

EPSILON = 1e-6
BATCH_SIZE, MOMENTUM, LEARNING_RATE = 256, 0.99, 2e-3


class Quantizer(LightningModule):
    """z ↦ f_up(Σ p_j c_j). Gradients train the two projections, and moving averages train the codewords.

    Every rank receives the whole batch and computes one shard of it. Gradients and EMA sums are all-reduced, so the
    result does not depend on the number of ranks.
    """

    counts: Tensor
    sums: Tensor

    def __init__(
        self,
        initial: Codebook,
        prediction_loss: Callable[[Tensor, Tensor], Tensor],
        settings: Settings,
        context: DistributedContext = DistributedContext(),
    ) -> None:
        super().__init__()
        self.initial, self.prediction_loss, self.settings, self.context = initial, prediction_loss, settings, context
        # The parameters are corrections, in units in which one learning rate suits any scale of features.
        self.down_delta = nn.Parameter(torch.zeros_like(initial.down_projection))
        self.up_delta = nn.Parameter(torch.zeros_like(initial.inverse_projection))
        self.register_buffer("counts", initial.centroids.new_full((len(initial),), BATCH_SIZE / len(initial)))
        self.register_buffer("sums", initial.centroids * self.counts[:, None])

    @property
    def down_projection(self) -> Tensor:
        return self.initial.down_projection + self.down_delta * self.initial.down_projection.square().mean().sqrt()

    @property
    def up_projection(self) -> Tensor:
        return self.initial.inverse_projection + self.up_delta * self.initial.inverse_projection.square().mean().sqrt()

    @property
    def codewords(self) -> Tensor:
        return self.sums / (self.counts[:, None] + EPSILON)

    def compute_losses(self, batch: Tensor) -> dict[str, Tensor]:
        """Return this rank's terms of the prediction, reconstruction and commitment losses, and update the EMA."""
        shard_size = len(shard := batch[self.context.rank :: self.context.world_size])
        features, codewords = shard if shard_size else batch[:1], self.codewords  # a placeholder has weight 0
        embeddings = (features - self.initial.center) @ self.down_projection
        scores = compute_scores(embeddings, codewords, self.initial.temperature)
        weights = (scores - scores.detach().amax(1, keepdim=True)).clamp(min=-30).softmax(1)
        quantized, fraction = weights @ codewords, shard_size / len(batch)
        local_counts = weights[:shard_size].sum(0)
        counts = self.context.all_reduce(local_counts)
        self.counts.lerp_(counts, 1 - MOMENTUM)
        local_sums = weights[:shard_size].detach().T @ embeddings[:shard_size]
        self.sums.lerp_(self.context.all_reduce(local_sums), 1 - MOMENTUM)
        # Codewords take no gradient, so their diversity is that of their usage: its KL divergence from uniform.
        usage = (counts + (local_counts - local_counts.detach())) / len(batch)
        diversity = (usage * (usage * len(usage)).log()).sum()
        decoded = quantized @ self.up_projection + self.initial.center
        return {
            "prediction": fraction * self.prediction_loss(features, decoded),
            "reconstruction": fraction * F.mse_loss(quantized, embeddings),
            "commitment": fraction * F.mse_loss(embeddings, codewords[scores.argmax(1)]) + diversity,
        }

    def training_step(self, batch: Tensor) -> Tensor:
        prediction, reconstruction, commitment = self.compute_losses(batch).values()
        return prediction + self.settings.reconstruction * reconstruction + self.settings.commitment * commitment

    def on_after_backward(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None if parameter.grad is None else self.context.all_reduce(parameter.grad)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), LEARNING_RATE)

    def fit_features(self, features: Tensor, epoch_count: int) -> tuple[Codebook, Tensor]:
        """Train on `features`, and return the codebook and f_up."""
        generator = torch.Generator().manual_seed(self.settings.seed)
        orders = [torch.randperm(len(features), generator=generator) for _ in range(epoch_count)]
        batches = [rows for order in orders for rows in order.to(features.device).split(BATCH_SIZE)]
        loader = tqdm((features[rows] for rows in batches), "Post-training", len(batches), False, delay=1, disable=None)
        fit_silently(self, loader, features.device)
        self.to(features.device)  # Lightning has moved it to the CPU
        down, inverse = self.down_projection.detach(), self.initial.inverse_projection
        inverse = torch.linalg.solve(inverse @ down, inverse)
        codebook = replace(self.initial, down_projection=down, inverse_projection=inverse, centroids=self.codewords)
        return codebook, self.up_projection.detach()
