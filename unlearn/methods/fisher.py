"""Golatkar, Achille and Soatto, 2020, as implemented in their code."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from otk.data.batches import Inputs
from otk.unlearn.methods.base import Method
from otk.unlearn.methods.job import Job

_EPSILON, _ERASED_CLASS_VARIANCE = 1e-8, 1e-4
_MAX_HEAD_VARIANCE, _MAX_VARIANCE, _HEAD_AND_BIAS_SCALE = 100, 1000, 10


@dataclass(frozen=True)
class Fisher(Method):
    """Adds to each weight noise of variance α / F, where F is its Fisher information on the retained data."""

    alpha: float = 1e-6
    samples: int | None = None
    """Estimate F from this many retained samples. Each costs one backward pass per class."""

    access = ("weights", "retained data")
    grid: ClassVar = {"alpha": (1e-8, 1e-7, 1e-6, 1e-5)}

    def compute_information(self, job: Job) -> list[Tensor]:
        """Return the mean over samples of Σ_k p_k (∂ ln p_k / ∂θ)², one tensor per parameter."""

        def sum_over_classes(inputs: Inputs, _: Tensor) -> list[Tensor]:
            totals = [torch.zeros_like(parameter) for parameter in job.net.parameters()]
            for log_p in job.compute_logits(inputs).float().log_softmax(1)[0]:
                gradients = job.compute_gradients(log_p * (log_p.detach() / 2).exp(), retain_graph=True)
                torch._foreach_addcmul_(totals, gradients, gradients)
            return totals

        indices = job.retain_indices[torch.randperm(len(job.retain_indices))[: self.samples]]
        totals = job.load_or_compute("Fisher", indices, lambda: job.sum_batches(sum_over_classes, indices.split(1)))
        return [total / len(indices) for total in totals]

    def edit(self, job: Job) -> None:
        head_parameters = set(job.head.parameters())
        for parameter, information in zip(job.net.parameters(), self.compute_information(job), strict=True):
            max_variance = _MAX_HEAD_VARIANCE if parameter in head_parameters else _MAX_VARIANCE
            variance = self.alpha * (1 / (information + _EPSILON)).clamp(max=max_variance)
            if variance.ndim > 1:
                variance = variance.mean(1, keepdim=True).expand_as(variance).clone()
            if parameter in head_parameters:
                parameter.data[job.classes], variance[job.classes] = 0, _ERASED_CLASS_VARIANCE
            if parameter in head_parameters or variance.ndim == 1:
                variance *= _HEAD_AND_BIAS_SCALE
            parameter.data += (variance.sqrt() * torch.randn_like(variance)).to(parameter.device)
