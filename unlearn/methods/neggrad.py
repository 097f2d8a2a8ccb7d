"""Gradient ascent on the forget set: alone (Golatkar et al., 2020), or against descent (Kurmanji et al., 2023)."""

import itertools
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from otk.unlearn.methods.base import Method
from otk.unlearn.methods.job import Job


@dataclass(frozen=True)
class NegGrad(Method):
    """Minimizes -CE(forget)."""

    epochs: int = 5
    lr: float = 1e-4
    momentum: float = 0.5
    batch_size: int = 128

    access = ("weights", "forget data", "labels")
    grid: ClassVar = {"lr": (1e-4, 1e-3, 3e-3, 1e-2)}

    def edit(self, job: Job) -> None:
        epoch = job.create_epoch(job.forget_indices, self.batch_size, lambda *batch: -job.compute_loss(*batch))
        job.train_network(torch.optim.SGD(job.net.parameters(), self.lr, self.momentum), [epoch] * self.epochs)


@dataclass(frozen=True)
class NegGradPlus(Method):
    """Minimizes β CE(retain) - (1 - β) CE(forget). An epoch is one pass over the retained data."""

    beta: float = 0.95
    epochs: int = 10
    lr: float = 0.01
    batch_size: int = 128

    access = ("weights", "retained data", "forget data", "labels")
    grid: ClassVar = {"beta": (0.8, 0.9, 0.95, 0.99, 0.9999)}

    def edit(self, job: Job) -> None:
        batch_count = len(job.forget_indices.split(self.batch_size))
        forget_batches = itertools.chain.from_iterable(
            job.read_batches(job.forget_indices[torch.randperm(len(job.forget_indices))].tensor_split(batch_count))
            for _ in itertools.count()
        )

        def compute_loss(*batch: Any) -> Tensor:
            return self.beta * job.compute_loss(*batch) - (1 - self.beta) * job.compute_loss(*next(forget_batches))

        epoch = job.create_epoch(job.retain_indices, self.batch_size, compute_loss)
        job.train_network(torch.optim.SGD(job.net.parameters(), self.lr), [epoch] * self.epochs)
