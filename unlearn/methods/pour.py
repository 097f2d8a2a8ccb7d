"""Le, Peng, Liu and Noble, 2025. Both forms follow descriptions of the paper: its own code was not available."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from otk.data.batches import Inputs
from otk.unlearn.methods.base import Method
from otk.unlearn.methods.job import Job
from otk.unlearn.methods.training_loop import Epoch
from otk.utilities.precision import cast_to_module


def compute_projection(job: Job) -> Tensor:
    """Return P, the projection onto the orthogonal complement of the erased classes' rows of the head."""
    rows = job.head.weight.detach()[job.classes].double().cpu()
    return (torch.eye(rows.shape[1]) - torch.linalg.pinv(rows) @ rows).float()


@dataclass(frozen=True)
class POURP(Method):
    """Projects the features by P. The erased logits become their biases, and can still be the largest."""

    access = ("weights",)
    classes_only = True

    def edit(self, job: Job) -> None:
        job.projection = compute_projection(job)
        job.head.weight.data = job.head.weight.data @ cast_to_module(job.projection, job.head)


@dataclass(frozen=True)
class POURD(Method):
    """Trains the encoder, on the forget set only, to output P times its old features. Head and BatchNorm are frozen."""

    epochs: int = 10
    lr: float = 1e-4
    batch_size: int = 128

    access = ("weights", "forget data")
    classes_only = True
    grid: ClassVar = {"lr": (1e-4, 3e-4, 1e-3, 3e-3)}

    def create_epoch(self, job: Job) -> Epoch:
        """Return an epoch over the forget set, with the projected features as targets."""

        def extract_features(inputs: Inputs, *_: Tensor) -> Tensor:
            head_inputs: list[Tensor] = []
            with job.head.register_forward_pre_hook(lambda _, args: head_inputs.append(args[0])):
                job.compute_logits(inputs)
            return head_inputs[0].float()

        def compute_loss(inputs: Inputs, targets: Tensor) -> Tensor:
            return (extract_features(inputs) - targets).square().sum(1).mean()

        targets = job.map_batches(torch.no_grad()(extract_features), job.forget_indices) @ compute_projection(job)
        return job.create_epoch(job.forget_indices, self.batch_size, compute_loss, targets)

    def edit(self, job: Job) -> None:
        job.head.requires_grad_(False)
        optimizer = torch.optim.Adam(job.net.parameters(), self.lr)
        job.train_network(optimizer, [self.create_epoch(job)] * self.epochs, train_mode=False)
        job.head.requires_grad_()
