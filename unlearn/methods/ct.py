"""Convolution transpose, from the NeurIPS 2023 unlearning competition, as benchmarked by Cadet et al., 2024."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from otk.unlearn.methods.base import Method, find_convolutions
from otk.unlearn.methods.job import Job


@dataclass(frozen=True)
class CT(Method):
    """Swaps the height and width of each square kernel, and trains on the retain set with a cosine schedule."""

    epochs: int = 3
    lr: float = 1e-3
    momentum: float = 0.9
    weight_decay: float = 5e-4
    batch_size: int = 64

    access = ("weights", "retained data", "labels")
    grid: ClassVar = {"lr": (1e-3, 1e-2, 0.1)}

    def edit(self, job: Job) -> None:
        for layer in find_convolutions(self, job.net):
            if layer.kernel_size[0] == layer.kernel_size[1]:
                layer.weight.data.copy_(layer.weight.data.mT.clone())
        optimizer = torch.optim.SGD(job.net.parameters(), self.lr, self.momentum, weight_decay=self.weight_decay)
        epoch = job.create_epoch(job.retain_indices, self.batch_size)
        rates = (self.lr * (1 + math.cos(math.pi * index / self.epochs)) / 2 for index in range(self.epochs))
        job.train_network(optimizer, [replace(epoch, lr=rate) for rate in rates])
