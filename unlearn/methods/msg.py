"""Masked small gradients, from the NeurIPS 2023 unlearning competition, as benchmarked by Cadet et al., 2024."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from otk.unlearn.methods.base import Method, find_convolutions
from otk.unlearn.methods.job import Job


@dataclass(frozen=True)
class MSG(Method):
    """Redraws the convolution weights on which the retain and forget gradients agree most, and trains mainly those."""

    fraction: float = 0.3
    """The fraction of each convolution's weights that is redrawn."""
    gradient_scale: float = 0.1
    """The factor on the gradients of a convolution's other weights."""
    epochs: int = 5
    lr: float = 1e-3
    """The peak. The rate rises and then falls linearly, from epoch to epoch."""
    momentum: float = 0.9
    weight_decay: float = 5e-4
    batch_size: int = 64

    access = ("weights", "retained data", "forget data", "labels")
    grid: ClassVar = {"lr": (1e-3, 1e-2, 0.1), "fraction": (0.3, 0.6)}

    def compute_masks(self, job: Job) -> dict[Tensor, Tensor]:
        """Mask in each convolution the weights where CE(retain) - CE(forget) has the smallest summed gradient."""
        weights = [layer.weight for layer in find_convolutions(self, job.net)]
        retained = job.retain_indices[torch.randperm(len(job.retain_indices))[: len(job.forget_indices)]]
        sums = [
            job.sum_batches(lambda *batch: job.compute_gradients(job.compute_loss(*batch)), rows.split(self.batch_size))
            for rows in (retained, job.forget_indices)
        ]
        sizes = {weight: (a - b).abs() for weight, a, b in zip(job.net.parameters(), *sums, strict=True)}
        ranks = {weight: sizes[weight].flatten().argsort().argsort().view(weight.shape) for weight in weights}
        return {weight: rank < round(self.fraction * rank.numel()) for weight, rank in ranks.items()}

    def edit(self, job: Job) -> None:
        masks = self.compute_masks(job)
        for weight, mask in masks.items():
            fresh = nn.init.kaiming_normal_(torch.empty(weight.shape), mode="fan_out", nonlinearity="relu")
            weight.data.copy_(fresh.where(mask, weight.data.cpu()))
        optimizer = torch.optim.SGD(job.net.parameters(), self.lr, self.momentum, weight_decay=self.weight_decay)
        scales = {weight: torch.where(mask, 1, self.gradient_scale) for weight, mask in masks.items()}

        def scale_gradient(weight: Tensor) -> None:
            scales[weight] = scales[weight].to(weight)
            weight.grad *= scales[weight]  # type: ignore[operator]

        handles = [weight.register_post_accumulate_grad_hook(scale_gradient) for weight in masks]
        epoch, peak = job.create_epoch(job.retain_indices, self.batch_size), (self.epochs + 1) // 2
        factors = (min(n / peak, (self.epochs + 1 - n) / (self.epochs + 1 - peak)) for n in range(1, self.epochs + 1))
        job.train_network(optimizer, [replace(epoch, lr=self.lr * factor) for factor in factors])
        for handle in handles:
            handle.remove()
