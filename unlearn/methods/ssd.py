"""Selective synaptic dampening (Foster, Schoepf and Brintrup, 2024), and its loss-free form."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import torch
from torch import Tensor

from otk.data.batches import Inputs
from otk.unlearn.methods.base import Access, Method
from otk.unlearn.methods.job import Job


@dataclass(frozen=True)
class SSD(Method):
    """Shrinks each weight whose importance on the forget set is over α times that on the whole data.

    An importance is the mean over batches of the squared gradient of the batch's loss. So α is tied to the batch
    size and order. As in the authors' class experiments, the data is sorted by class.
    """

    alpha: float = 10.0
    dampening: float = 1.0
    """λ."""
    batch_size: int = 64
    baseline: Literal["all", "retained"] = "all"
    """`retained` takes the second importance from the shuffled retained data, as the audit paper does."""

    access: ClassVar[tuple[Access, ...]] = ("weights", "retained data", "forget data", "labels")
    grid: ClassVar[dict[str, tuple[float, ...]]] = {"alpha": (2, 3, 5, 10, 25, 50), "dampening": (0.1, 1)}
    _squared: ClassVar[bool] = True

    def compute_importance(self, job: Job, indices: Tensor) -> list[Tensor]:
        """Return one tensor per parameter, over the samples at `indices` in that order."""
        batches, name = indices.split(self.batch_size), f"{self._compute_terms.__qualname__} {self.batch_size}"
        compute_totals = partial(job.sum_batches, partial(self._compute_terms, job), batches, self._squared)
        return [total / len(batches) for total in job.load_or_compute(name, indices, compute_totals)]

    def edit(self, job: Job) -> None:
        baseline_indices = job.all_indices[job.labels[job.all_indices].argsort(stable=True)]
        if self.baseline == "retained":
            baseline_indices = job.retain_indices[torch.randperm(len(job.retain_indices))]
        importances = (self.compute_importance(job, indices) for indices in (job.forget_indices, baseline_indices))
        for parameter, forget, baseline in zip(job.net.parameters(), *importances, strict=True):
            factor = (self.dampening * baseline / forget).clamp(max=1).where(forget > self.alpha * baseline, 1)
            parameter.data *= factor.to(parameter.device)

    def _compute_terms(self, job: Job, inputs: Inputs, labels: Tensor) -> Iterable[Tensor]:
        return job.compute_gradients(job.compute_loss(inputs, labels))


@dataclass(frozen=True)
class LFSSD(SSD):
    """SSD without labels: an importance is the absolute gradient of the logits' squared norm."""

    alpha: float = 5.0

    access = ("weights", "retained data", "forget data")
    grid: ClassVar = {"alpha": (1.5, 2, 3, 5, 10), "dampening": (0.1, 1)}
    _squared = False

    def _compute_terms(self, job: Job, inputs: Inputs, labels: Tensor) -> Iterable[Tensor]:
        return map(torch.abs, job.compute_gradients(job.compute_logits(inputs).float().square().sum(1).mean()))
