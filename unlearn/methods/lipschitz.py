"""Just-in-time unlearning (Foster et al., 2025)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from otk.data.batches import Inputs
from otk.unlearn.methods.base import Method, require_float_inputs
from otk.unlearn.methods.job import Job


@dataclass(frozen=True)
class Lipschitz(Method):
    """Flattens the logits around each forget sample, by minimizing |z(x) - z(x')| / |x - x'| over noisy copies x'."""

    sigma: float = 0.5
    lr: float = 3e-4
    copies: int = 25
    batch_size: int = 128
    keep_gradients: bool = True
    """The authors' code never clears the gradients between steps, and their learning rates assume that."""

    access = ("weights", "forget data")
    grid: ClassVar = {"sigma": (0.1, 0.5), "lr": (3e-4, 3e-3, 3e-2)}

    def compute_loss(self, job: Job, inputs: Inputs) -> Tensor:
        """Return the Lipschitz ratio, summed over the batch and averaged over the noisy copies."""
        inputs, logits, losses = require_float_inputs(self, inputs), job.compute_logits(inputs), []
        for _ in range(self.copies):
            with torch.no_grad():
                noisy_inputs = (inputs + self.sigma * torch.randn_like(inputs)).clamp(inputs.min(), inputs.max())
                noisy_logits = job.compute_logits(noisy_inputs)
            losses.append(((logits - noisy_logits).norm(dim=1) / (inputs - noisy_inputs).flatten(1).norm(dim=1)).sum())
        return torch.stack(losses).mean()

    def edit(self, job: Job) -> None:
        epoch = job.create_epoch(job.forget_indices, self.batch_size, lambda inputs, _: self.compute_loss(job, inputs))
        job.train_network(torch.optim.SGD(job.net.parameters(), self.lr), [epoch], zero_grad=not self.keep_gradients)
