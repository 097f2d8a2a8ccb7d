"""What the training of every kind of network shares: optimizers, schedules and the recipe in its checkpoints."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import PosixPath
from typing import Any, Literal

import lightning
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback, EarlyStopping
from torch import Tensor, nn
from torch.optim import lr_scheduler

from otk.data.batches import unpack_labeled_batch
from otk.data.loader import DEFAULT_BATCH_SIZE
from otk.networks.checkpoint import read_checkpoint
from otk.networks.spec import NetworkSpec
from otk.utilities.trainer import log_step_metric


@dataclass(frozen=True)
class Training:
    """How a network is optimized.

    Args:
        optimizer: The update rule.
        lr: The learning rate, or its peak under a schedule.
        momentum: For SGD.
        weight_decay: Applied to every parameter.
        schedule: The learning-rate schedule. plateau divides it by 10 after 5 epochs without a better validation loss.
        warmup: The fraction of all steps in which one_cycle and cosine increase the learning rate.
        label_smoothing: For the cross-entropy.
        patience: Stop after this many epochs without a better validation loss.
    """

    optimizer: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: float = 2e-3
    momentum: float = 0.9
    weight_decay: float = 0.05
    schedule: Literal["one_cycle", "cosine", "plateau", "constant"] = "one_cycle"
    warmup: float = 0.15
    label_smoothing: float = 0.0
    patience: int | None = None

    @property
    def validates(self) -> bool:
        """Whether training is controlled by validation data."""
        return self.schedule == "plateau" or self.patience is not None

    def create_optimizer(self, module: nn.Module, gradient_clip_val: float | None = None) -> torch.optim.Optimizer:
        """Build the optimizer over the module's trainable parameters, for a Trainer with this `gradient_clip_val`."""
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        # Under mixed precision Lightning cannot clip the gradients of a fused optimizer.
        options: dict[str, Any] = {"weight_decay": self.weight_decay, "fused": None if gradient_clip_val else True}
        if self.optimizer == "sgd":
            return torch.optim.SGD(parameters, self.lr, self.momentum, **options)
        optimizer_type = torch.optim.AdamW if self.optimizer == "adamw" else torch.optim.Adam
        return optimizer_type(parameters, self.lr, **options)

    def create_scheduler(self, optimizer: torch.optim.Optimizer, steps: float) -> dict[str, Any]:
        """Build the schedule, in the form that Lightning takes. A run of unknown length has a constant rate."""
        if self.schedule == "plateau":
            return {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, patience=5), "monitor": "val/loss"}
        scheduler: lr_scheduler.LRScheduler
        steps = 0 if steps == math.inf else int(steps)
        warmup_steps = max(2, round(self.warmup * steps))
        if self.schedule == "constant" or steps <= warmup_steps:
            scheduler = lr_scheduler.ConstantLR(optimizer, factor=1)
        elif self.schedule == "one_cycle":
            scheduler = lr_scheduler.OneCycleLR(optimizer, self.lr, steps, pct_start=warmup_steps / steps)
        else:
            warmup = lr_scheduler.LinearLR(optimizer, 1 / warmup_steps, total_iters=warmup_steps)
            decay = lr_scheduler.CosineAnnealingLR(optimizer, steps - warmup_steps, eta_min=1e-6)
            scheduler = lr_scheduler.SequentialLR(optimizer, [warmup, decay], [warmup_steps])
        return {"scheduler": scheduler, "interval": "step"}


class TrainingModule(LightningModule):
    """Trains a network on a subclass's `compute_loss`.

    Built from a `NetworkSpec`, it writes its recipe into its checkpoints, so that they can be attached to and
    retrained without naming anything again.
    """

    def __init__(self, network: nn.Module | NetworkSpec, training: Training = Training()) -> None:
        super().__init__()
        self.spec: NetworkSpec | None = None
        self.recipe: dict[str, Any] | None = None
        """How the weights were trained, in plain values, if this class trained them."""
        if isinstance(network, NetworkSpec):
            self.recipe = read_checkpoint(network.weights).get("otk") if network.weights else None
            network, self.spec = network.build()
        self.network: Any = network
        self.settings = training

    def compute_loss(self, inputs: Any, labels: Tensor) -> Tensor:
        """Return what training minimizes for a batch."""
        raise NotImplementedError

    def on_fit_start(self) -> None:
        self.network.train()  # transformers returns its models in eval mode

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, labels = unpack_labeled_batch(batch)
        loss = self.compute_loss(inputs, labels)
        log_step_metric(self, "train/loss", loss, len(labels))
        return loss

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        inputs, labels = unpack_labeled_batch(batch)
        self.log("val/loss", self.compute_loss(inputs, labels), batch_size=len(labels), sync_dist=True)

    def configure_optimizers(self) -> Any:
        optimizer = self.settings.create_optimizer(self, self.trainer.gradient_clip_val)
        steps = self.trainer.estimated_stepping_batches
        return {"optimizer": optimizer, "lr_scheduler": self.settings.create_scheduler(optimizer, steps)}

    def configure_callbacks(self) -> list[Callback]:
        patience = self.settings.patience
        return [] if patience is None else [EarlyStopping("val/loss", patience=patience)]

    def on_train_start(self) -> None:
        trainer, loader = self.trainer, self.trainer.train_dataloader
        trainer_keys = ("max_epochs", "max_steps", "precision", "accumulate_grad_batches", "gradient_clip_val")
        initial_spec = self.spec and replace(self.spec, weights=self.spec.weights and self.spec.weights.absolute())
        self.recipe = {
            "spec": initial_spec.to_dict() if initial_spec else {},
            "training": asdict(self.settings),
            "trainer": {name: getattr(trainer, name) for name in (*trainer_keys, "limit_train_batches")},
            "batch_size": (getattr(loader, "batch_size", None) or DEFAULT_BATCH_SIZE) * trainer.world_size,
            "augment": getattr(getattr(loader, "dataset", None), "augment", False),
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["otk"] = self.recipe or {}


def get_stage_name(trainer: Trainer) -> str:
    """Return the prefix for the metrics of the running loop."""
    return "train" if trainer.training else "test" if trainer.testing else "val"


def wrap_network(net: Any) -> nn.Module:
    """Return one module that holds all weights of a network, a training module or a pair (encoder, head)."""
    return nn.Sequential(*net) if isinstance(net, tuple | list) else unwrap_network(net)


def create_checkpoint(net: Any, recipe: dict[str, Any] | None, spec: NetworkSpec | None) -> dict[str, Any]:
    """Return a checkpoint of plain values that `--model.weights` reads, and a LightningModule's own class loads."""
    module = wrap_network(net)
    checkpoint: dict[str, Any] = {"state_dict": {name: value.cpu() for name, value in module.state_dict().items()}}
    checkpoint["otk"] = recipe or {"spec": replace(spec, weights=None).to_dict() if spec else {}}
    if isinstance(module, LightningModule):
        plain_values = {name: value for name, value in module.hparams.items() if _is_plain(value)}
        checkpoint |= {"pytorch-lightning_version": lightning.__version__, "hyper_parameters": plain_values}
    return checkpoint


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | Tensor | PosixPath | None)


def unwrap_network(net: Any) -> Any:
    """Return the network inside a `torch.compile` wrapper or a `TrainingModule`, or anything else as it is."""
    net = getattr(net, "_orig_mod", net)
    return unwrap_network(net.network) if isinstance(net, TrainingModule) else net
