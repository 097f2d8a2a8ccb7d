"""Random relabeling (Graves, Nagisetty and Ganesh, 2021), under the name that benchmarks use."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from otk.errors import OTKError
from otk.unlearn.methods.base import Method
from otk.unlearn.methods.job import Job


@dataclass(frozen=True)
class Amnesiac(Method):
    """Assigns each forget sample one incorrect label, and trains on those together with the retain set."""

    epochs: int = 5
    lr: float = 1e-3
    batch_size: int = 64

    access = ("weights", "retained data", "forget data", "labels")
    grid: ClassVar = {"lr": (1e-4, 1e-3, 3e-3)}

    def relabel_samples(self, job: Job) -> Tensor:
        """Return all training labels, where each forget sample has a random other label of a retained class."""
        weights = 1 - F.one_hot(job.labels[job.forget_indices], job.class_count).float()
        weights[:, job.classes] = 0
        if not weights.any(1).all():
            raise OTKError(f"Amnesiac needs another label for each forget sample, but erases classes {job.classes}.")
        return job.labels.index_put((job.forget_indices,), weights.multinomial(1)[:, 0])

    def edit(self, job: Job) -> None:
        epoch = job.create_epoch(job.all_indices, self.batch_size, targets=self.relabel_samples(job)[job.all_indices])
        job.train_network(torch.optim.Adam(job.net.parameters(), self.lr), [epoch] * self.epochs)
