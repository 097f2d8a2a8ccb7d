"""Kurmanji, Triantafillou, Hayes and Triantafillou, 2023."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from otk.data.batches import Inputs
from otk.tasks.training import Training
from otk.unlearn.methods.base import Method, compute_kl_divergence
from otk.unlearn.methods.job import Job
from otk.unlearn.methods.training_loop import Epoch


@dataclass(frozen=True)
class SCRUB(Method):
    """Alternates epochs that diverge from the original on the forget set, and match it on the retain set.

    With d = T² KL(original ‖ model), the first minimize -d, and the second γ CE + α d. The defaults are the authors'
    for large data.
    """

    epochs: int = 3
    forget_epochs: int = 2
    gamma: float = 0.99
    alpha: float = 0.001
    temperature: float = 4.0
    optimizer: Literal["sgd", "adam"] = "sgd"
    lr: float = 5e-4
    milestones: tuple[int, ...] = (3, 5, 9)
    """After each of these epochs the learning rate is multiplied by `decay`."""
    decay: float = 0.1
    weight_decay: float = 5e-4
    forget_batch_size: int = 512
    batch_size: int = 256

    access = ("weights", "retained data", "forget data", "labels")
    grid: ClassVar = {"lr": (5e-4, 5e-3, 2e-2), "optimizer": ("sgd", "adam")}

    def create_epochs(self, job: Job) -> list[Epoch]:
        """Return the schedule. Targets are the original's logits, followed by the label for a retained sample."""

        def compute_distance(teacher_logits: Tensor, logits: Tensor) -> Tensor:
            return self.temperature**2 * compute_kl_divergence(teacher_logits, logits, self.temperature)

        def compute_forget_loss(inputs: Inputs, targets: Tensor) -> Tensor:
            return -compute_distance(targets, job.compute_logits(inputs))

        def compute_retain_loss(inputs: Inputs, targets: Tensor) -> Tensor:
            logits, labels = job.compute_logits(inputs), targets[:, -1].long()
            return self.gamma * F.cross_entropy(logits, labels) + self.alpha * compute_distance(targets[:, :-1], logits)

        targets = job.compute_teacher_logits(job.forget_indices)
        forget_epoch = job.create_epoch(job.forget_indices, self.forget_batch_size, compute_forget_loss, targets)
        targets = torch.cat([job.compute_teacher_logits(job.retain_indices), job.labels[job.retain_indices, None]], 1)
        retain_epoch = job.create_epoch(job.retain_indices, self.batch_size, compute_retain_loss, targets)
        return [
            replace(epoch, lr=self.lr * self.decay ** sum(milestone <= index for milestone in self.milestones))
            for index in range(self.epochs)
            for epoch in ([forget_epoch, retain_epoch] if index < self.forget_epochs else [retain_epoch])
        ]

    def edit(self, job: Job) -> None:
        training = Training(self.optimizer, self.lr, weight_decay=self.weight_decay)
        optimizer = training.create_optimizer(job.net, job.trainer_options.get("gradient_clip_val"))
        job.train_network(optimizer, self.create_epochs(job))
