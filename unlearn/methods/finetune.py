"""Golatkar, Achille and Soatto, 2020."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from otk.unlearn.methods.base import Method
from otk.unlearn.methods.job import Job


@dataclass(frozen=True)
class Finetune(Method):
    """Continues to minimize cross-entropy, on the retain set only. The defaults are the SSD benchmark's."""

    epochs: int = 5
    lr: float = 0.02
    momentum: float = 0.9
    weight_decay: float = 5e-4
    batch_size: int = 64

    access = ("weights", "retained data", "labels")
    grid: ClassVar = {"lr": (0.005, 0.02, 0.1)}

    def edit(self, job: Job) -> None:
        optimizer = torch.optim.SGD(job.net.parameters(), self.lr, self.momentum, weight_decay=self.weight_decay)
        job.train_network(optimizer, [job.create_epoch(job.retain_indices, self.batch_size)] * self.epochs)
