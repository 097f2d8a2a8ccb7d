"""Chundawat, Tarun, Mandal and Kankanhalli, 2023. Their code calls it BlindSpot."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from otk.data.batches import Inputs
from otk.networks.split import Encoder, create_frozen_copy
from otk.unlearn.methods.base import Method, compute_kl_divergence
from otk.unlearn.methods.job import Job
from otk.unlearn.methods.training_loop import Epoch


@dataclass(frozen=True)
class BadTeacher(Method):
    """Distills an untrained network on the forget set, and the original on a fraction of the retain set."""

    epochs: int = 1
    lr: float = 1e-4
    temperature: float = 1.0
    retained_share: float = 0.3
    batch_size: int = 256

    access = ("weights", "retained data", "forget data")
    grid: ClassVar = {"lr": (1e-4, 1e-3, 1e-2), "epochs": (1, 5)}

    def create_epoch(self, job: Job) -> Epoch:
        """Return the distillation epoch. The teachers are frozen, so their logits are computed once."""
        teacher = Encoder(_create_untrained_copy(job.net))
        retain_count = max(1, round(self.retained_share * len(job.retain_indices)))
        retain_indices = job.retain_indices[torch.randperm(len(job.retain_indices))[:retain_count]]
        forget_logits = job.map_batches(lambda inputs, _: teacher(inputs).float(), job.forget_indices, teacher)
        targets = torch.cat([forget_logits, job.compute_teacher_logits(retain_indices)])

        def compute_loss(inputs: Inputs, teacher_logits: Tensor) -> Tensor:
            return compute_kl_divergence(teacher_logits, job.compute_logits(inputs), self.temperature) / job.class_count

        return job.create_epoch(torch.cat([job.forget_indices, retain_indices]), self.batch_size, compute_loss, targets)

    def edit(self, job: Job) -> None:
        job.train_network(torch.optim.Adam(job.net.parameters(), self.lr), [self.create_epoch(job)] * self.epochs)


def _create_untrained_copy(net: nn.Module) -> nn.Module:
    """Return the same architecture with random weights, even if `net` was built with pretrained ones."""
    untrained_net = create_frozen_copy(net)
    for parameter in untrained_net.parameters():  # covers parameters that no layer resets, such as a class token
        parameter.normal_(std=0.02)
    for layer in untrained_net.modules():
        if callable(reset_parameters := getattr(layer, "reset_parameters", None)):
            reset_parameters()
    return untrained_net
