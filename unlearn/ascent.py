"""The baselines that edit a language model's weights: NegGrad, and joint training."""

import copy
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from otk.errors import OTKError
from otk.networks.language_model import LanguageModel
from otk.tasks.training import Training, TrainingModule
from otk.utilities.trainer import create_trainer, get_trainer_options


@torch.enable_grad()
def ascend(
    net: LanguageModel,
    private: Sequence[str],
    public: Sequence[str] = (),
    lr: float = 1e-5,
    steps: int = 50,
    batch_size: int = 32,
    **trainer: Any,
) -> LanguageModel:
    """Return a copy of `net` after gradient ascent on the `private` texts, and descent on any `public` texts."""
    rng = random.Random(0)

    class AscentModule(TrainingModule):
        def compute_loss(self, inputs: Any, labels: Tensor) -> Tensor:
            retain_loss = self.network.compute_loss(rng.choices(public, k=len(inputs))) if public else 0
            if not (loss := retain_loss - self.network.compute_loss(inputs)).isfinite():
                raise OTKError(f"Loss diverged at step {self.global_step} with {lr=}. Decrease `lr`.")
            return loss

    module = AscentModule(copy.deepcopy(net), Training("adam", lr, weight_decay=0, schedule="constant"))
    samples: Any = [(text, 0) for text in rng.choices(private, k=steps * batch_size)]
    options = get_trainer_options(net, {"max_epochs": 1, "limit_val_batches": 0, **trainer})
    create_trainer(**options).fit(module, DataLoader(samples, batch_size))
    return module.network.eval()
