"""Saliency unlearning (Fan et al., 2024)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from otk.unlearn.methods.base import Method
from otk.unlearn.methods.job import Job


@dataclass(frozen=True)
class SalUn(Method):
    """Trains on random labels for the forget set and true labels for the rest, but updates only the salient weights."""

    share: float = 0.5
    """The fraction of all weights that is updated, ranked by the magnitude of the forget set's summed gradient."""
    epochs: int = 10
    lr: float = 0.013
    momentum: float = 0.9
    weight_decay: float = 5e-4
    batch_size: int = 256

    access = ("weights", "retained data", "forget data", "labels")
    grid: ClassVar = {"lr": (1e-3, 0.013, 0.05), "share": (0.2, 0.5)}

    def compute_masks(self, job: Job) -> list[Tensor]:
        """Return a mask of the salient entries of each parameter."""
        index_batches = job.forget_indices.split(self.batch_size)
        gradients = job.sum_batches(lambda *batch: job.compute_gradients(job.compute_loss(*batch)), index_batches)
        saliency = torch.cat([gradient.abs().flatten() for gradient in gradients])
        mask = torch.zeros_like(saliency, dtype=torch.bool)
        mask[saliency.topk(int(self.share * len(saliency)), sorted=False).indices] = True
        return list(map(Tensor.view_as, mask.split([gradient.numel() for gradient in gradients]), gradients))

    def edit(self, job: Job) -> None:
        parameters, masks = list(job.net.parameters()), self.compute_masks(job)
        initial_values = [parameter.detach().clone() for parameter in parameters]
        masks = [mask.to(parameter.device) for mask, parameter in zip(masks, parameters, strict=True)]
        optimizer = torch.optim.SGD(parameters, self.lr, self.momentum, weight_decay=self.weight_decay)

        def restore_masked_weights(*_: object) -> None:
            """Masking the gradients is not enough, since weight decay also changes weights with zero gradient."""
            for parameter, mask, initial_value in zip(parameters, masks, initial_values, strict=True):
                torch.where(mask, parameter.data, initial_value, out=parameter.data)

        optimizer.register_step_post_hook(restore_masked_weights)
        retain_epoch, epochs = job.create_epoch(job.retain_indices, self.batch_size), []
        for _ in range(self.epochs):
            random_labels = torch.randint(job.class_count, job.forget_indices.shape)
            epochs += [job.create_epoch(job.forget_indices, self.batch_size, targets=random_labels), retain_epoch]
        job.train_network(optimizer, epochs)
