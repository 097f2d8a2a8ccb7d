"""The baselines for language models that train on a loss of the forget set, and usually of retained texts too."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from otk.networks.language_model import LanguageModel
from otk.tasks.language import LanguageModeling
from otk.tasks.training import unwrap_network
from otk.unlearn.methods.base import Access, Method
from otk.unlearn.methods.job import Job


class LanguageJob(Job):
    """The samples are records, and their labels are attributes."""

    task_type = LanguageModeling

    @property
    def network(self) -> LanguageModel:
        """`net` without any training module around it."""
        return unwrap_network(self.net)

    def count_classes(self) -> int:
        return int(self.labels.max()) + 1

    def compute_loss(self, inputs: Any, labels: Tensor) -> Tensor:
        return self.network.compute_loss(inputs)

    def iterate_retained_texts(self, batch_size: int) -> Iterator[Sequence[str]]:
        """Yield random batches of retained texts without end. Each rank takes its own part of each batch."""
        world_size, rank = (
            (torch.distributed.get_world_size(), torch.distributed.get_rank())
            if torch.distributed.is_initialized()
            else (1, 0)
        )
        for _ in itertools.count():
            batches = self.retain_indices[torch.randperm(len(self.retain_indices))].split(batch_size)
            yield from (texts for texts, _ in self.read_batches([b.roll(rank)[::world_size] for b in batches]))  # type: ignore[misc]


@dataclass(frozen=True)
class LanguageMethod(Method):
    """Takes AdamW steps on the forget set, each with one batch of retained texts if `retain_weight` is not 0."""

    lr: float = 1e-5
    epochs: int = 10
    batch_size: int = 32
    retain_weight: float = 1.0

    job_type = LanguageJob
    access: ClassVar[tuple[Access, ...]] = ("weights", "retained data", "forget data")
    grid: ClassVar[Mapping[str, Sequence[Any]]] = {"lr": (1e-5, 3e-5, 1e-4, 3e-4)}

    @abstractmethod
    def compute_forget_loss(self, job: LanguageJob, texts: Sequence[str], targets: Tensor) -> Tensor:
        """Return the loss of a batch of the forget set. `targets` has its rows of `compute_targets`."""

    def compute_targets(self, job: LanguageJob) -> Tensor | None:
        """Return one row per sample of the forget set, from the weights before training."""
        return None

    def compute_retain_loss(self, job: LanguageJob, texts: Sequence[str]) -> Tensor:
        """Return the loss of a batch of retained texts."""
        return job.network.compute_loss(texts)

    def select_parameters(self, job: LanguageJob) -> list[nn.Parameter]:
        """Return the parameters to train."""
        return [weight for weight in job.net.parameters() if weight.requires_grad]

    def edit(self, job: Any) -> None:
        retained_texts = job.iterate_retained_texts(self.batch_size)

        def compute_loss(texts: Any, targets: Tensor) -> Tensor:
            loss = self.compute_forget_loss(job, texts, targets)
            if self.retain_weight:
                loss = loss + self.retain_weight * self.compute_retain_loss(job, next(retained_texts))
            return loss

        epoch = job.create_epoch(job.forget_indices, self.batch_size, compute_loss, self.compute_targets(job))
        optimizer = torch.optim.AdamW(self.select_parameters(job), self.lr, weight_decay=0.01, fused=True)
        job.train_network(optimizer, [epoch] * self.epochs, train_mode=False)


@dataclass(frozen=True)
class GradientDifference(LanguageMethod):
    """Minimizes CE(retain) - CE(forget) (Liu et al., 2022)."""

    def compute_forget_loss(self, job: LanguageJob, texts: Sequence[str], targets: Tensor) -> Tensor:
        return -job.network.compute_loss(texts)


@dataclass(frozen=True)
class GradientAscent(GradientDifference):
    """Minimizes -CE(forget) (Jang et al., 2023)."""

    retain_weight: float = 0.0

    access = ("weights", "forget data")


@dataclass(frozen=True)
class NPO(LanguageMethod):
    """Negative preference optimization (Zhang et al., 2024): -2/β log σ(-β log(π(y) / π_original(y))) + CE(retain)."""

    beta: float = 0.1

    def compute_targets(self, job: LanguageJob) -> Tensor:
        compute_losses = torch.no_grad()(lambda texts, _: job.network.compute_text_losses(texts)[0])
        return job.map_batches(compute_losses, job.forget_indices)

    def compute_forget_loss(self, job: LanguageJob, texts: Sequence[str], targets: Tensor) -> Tensor:
        return -2 / self.beta * F.logsigmoid(self.beta * (job.network.compute_text_losses(texts)[0] - targets)).mean()


@dataclass(frozen=True)
class SimNPO(LanguageMethod):
    """NPO without a reference model (Fan et al., 2024): -2/β log σ(β (CE(y) - δ)), with CE per token, + CE(retain)."""

    beta: float = 4.5
    delta: float = 0.0
    forget_weight: float = 0.125

    def compute_forget_loss(self, job: LanguageJob, texts: Sequence[str], targets: Tensor) -> Tensor:
        losses, token_counts = job.network.compute_text_losses(texts)
        margins = losses / token_counts.clamp(min=1) - self.delta
        return -2 * self.forget_weight / self.beta * F.logsigmoid(self.beta * margins).mean()
