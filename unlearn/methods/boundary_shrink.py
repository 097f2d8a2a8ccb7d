"""Chen, Gao, Liu, Peng and Wang, 2023."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from otk.data.batches import Inputs
from otk.errors import OTKError
from otk.unlearn.methods.base import Method, require_float_inputs
from otk.unlearn.methods.job import Job


@dataclass(frozen=True)
class BoundaryShrink(Method):
    """Trains each forget image towards the class that the original predicts after one adversarial step."""

    epsilon: float = 0.1
    """The step size, for pixel values in [0, 1]."""
    epochs: int = 10
    lr: float = 1e-5
    momentum: float = 0.9
    batch_size: int = 64
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    """The normalization of the images. Default: that of the dataset's `preprocessing`."""

    access = ("weights", "forget data", "labels")
    grid: ClassVar = {"epsilon": (0.1, 0.3), "lr": (1e-5, 1e-4, 1e-3)}

    def perturb_batch(self, job: Job, inputs: Inputs, labels: Tensor) -> Tensor:
        """Take one FGSM step away from `labels`, and round to a valid 8-bit image."""
        preprocessing = getattr(job.train_data.dataset, "preprocessing", self)
        if not ((mean := self.mean or preprocessing.mean) and (std := self.std or preprocessing.std)):
            raise OTKError("BoundaryShrink needs the mean and std that normalize the images. Set `mean` and `std`.")
        inputs = require_float_inputs(self, inputs).detach().requires_grad_()
        offset, scale = (inputs.new_tensor(values).view(-1, *[1] * (inputs.ndim - 2)) for values in (mean, std))
        (gradient,) = torch.autograd.grad(job.compute_loss(inputs, labels), inputs)
        pixels = (inputs.detach() * scale + offset + self.epsilon * gradient.sign()).clamp(0, 1)
        return ((pixels * 255).round() / 255 - offset) / scale

    def edit(self, job: Job) -> None:
        # The labels come from the frozen original, so they are computed once for all epochs.
        logits = job.map_batches(lambda *batch: job.compute_logits(self.perturb_batch(job, *batch)), job.forget_indices)
        epoch = job.create_epoch(job.forget_indices, self.batch_size, targets=logits.argmax(1))
        job.train_network(torch.optim.SGD(job.net.parameters(), self.lr, self.momentum), [epoch] * self.epochs)
