"""Impair and repair (Tarun, Chundawat, Mandal and Kankanhalli, 2023)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from otk.unlearn.methods.base import Method, require_float_inputs
from otk.unlearn.methods.job import Job
from otk.utilities.precision import cast_to_module


@dataclass(frozen=True)
class UNSIR(Method):
    """Trains on noise that maximizes the erased class's loss, labeled as that class, and then on the retain set."""

    noise_images: int = 256
    noise_used: int = 3
    """The number of noise images per copy. The published code uses 3, the number of channels, by mistake."""
    noise_copies: int = 20
    noise_steps: int = 40
    noise_lr: float = 0.1
    noise_penalty: float = 0.1
    retained_per_class: int = 1000
    impair_epochs: int = 1
    impair_lr: float = 0.02
    repair_epochs: int = 1
    repair_lr: float = 0.01
    repair_weight_decay: float = 0.0
    batch_size: int = 256

    access = ("weights", "retained data", "labels")
    classes_only = True
    grid: ClassVar = {"impair_lr": (1e-3, 5e-3, 0.02), "repair_lr": (1e-3, 0.01)}

    def compute_noise_loss(self, job: Job, noise: Tensor, label: int) -> Tensor:
        """Return the loss that `optimize_noise` minimizes."""
        labels = torch.full((len(noise),), label, device=noise.device)
        return -job.compute_loss(noise, labels) + self.noise_penalty * noise.flatten(1).square().sum(1).mean()

    def optimize_noise(self, job: Job, label: int) -> Tensor:
        """Optimize one batch of noise against the frozen network, and return the first `noise_used` images."""
        input_shape = require_float_inputs(self, job.example_inputs).shape[1:]
        noise = cast_to_module(torch.randn(self.noise_images, *input_shape), job.net).requires_grad_()
        optimizer = torch.optim.Adam([noise], self.noise_lr)
        for _ in range(self.noise_steps):  # `clone`, because autocast would reuse its cached cast of a leaf tensor
            (noise.grad,) = torch.autograd.grad(self.compute_noise_loss(job, noise.clone(), label), noise)
            optimizer.step()
        return noise.detach().cpu()[: self.noise_used]

    def edit(self, job: Job) -> None:
        noise_batches = (self.optimize_noise(job, label) for label in job.classes)  # evaluated on rank 0 only
        noise = job.run_on_devices(lambda context: context.run_on_rank_zero(lambda: torch.cat(list(noise_batches))))
        noise_labels = torch.tensor(job.classes).repeat_interleave(len(noise) // len(job.classes))
        labels = job.labels[job.retain_indices]
        indices = [job.retain_indices[labels == label][: self.retained_per_class] for label in labels.unique()]
        repair_epoch, copy_count = job.create_epoch(torch.cat(indices), self.batch_size), self.noise_copies
        noise_copies = noise.repeat(copy_count, *[1] * (noise.ndim - 1))
        impair_epoch = repair_epoch.append_samples(noise_copies, noise_labels.repeat(copy_count))
        job.train_network(torch.optim.Adam(job.net.parameters(), self.impair_lr), [impair_epoch] * self.impair_epochs)
        optimizer = torch.optim.Adam(job.net.parameters(), self.repair_lr, weight_decay=self.repair_weight_decay)
        job.train_network(optimizer, [repair_epoch] * self.repair_epochs)
