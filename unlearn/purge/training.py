"""Run a purge's training on a Lightning Trainer, with the module's own loss and hooks."""

import io
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader, DistributedSampler, Subset

from otk.data.workers import create_loader, get_loader_options
from otk.io.storage import replace_file
from otk.networks.checkpoint import read_checkpoint
from otk.unlearn.purge.optimizer import RotationOptimizer, RotationPlan
from otk.utilities.distributed import DistributedContext
from otk.utilities.trainer import create_trainer, log_step_metric

_CHECKPOINT_COUNT = 10
_METRIC = "purge/carried_over"
_FIXED_OPTIONS = {"max_epochs": -1, "min_epochs": None, "min_steps": None, "accumulate_grad_batches": 1}
_FIXED_OPTIONS |= {"limit_train_batches": None, "limit_val_batches": 0, "num_sanity_val_steps": 0}


@dataclass(eq=False)
class PurgeTraining(Callback):
    """One run, which replaces the optimizer and the loader of the module that it fits.

    Args:
        loader: Selects the samples to train on, with a list as its sampler.
        batch_size: Summed over all processes.
        plan: For the optimizer.
        seed: For shuffling, augmentation and dropout.
        checkpoint_path: Where to save the progress ten times. A run resumes from it if it has the same `key`.
        transform_batch: Applied to each collated batch.
    """

    loader: DataLoader[Any]
    batch_size: int
    plan: RotationPlan
    seed: int
    checkpoint_path: Path | None
    key: str
    transform_batch: Callable[[Any], Any]

    def fit_module(self, module: LightningModule, trainer_options: Mapping[str, Any]) -> float:
        """Train `module` in place, and return the fraction of its old weights that is left."""
        path, self.module = self.checkpoint_path, module
        stored = read_checkpoint(path) if path and path.exists() else {}
        self.stored = stored if stored.get("key") == self.key else {}
        self.first_step = self.stored.get("step", 0)
        hooks = {"configure_optimizers": self.create_optimizer, "train_dataloader": self.create_train_loader}
        vars(module).update(hooks, configure_callbacks=self.list_callbacks)
        callbacks = trainer_options.get("callbacks") or []
        options = {"callbacks": [*(callbacks if isinstance(callbacks, list) else [callbacks]), self]}
        options |= {"max_steps": self.plan.step_count - self.first_step, **_FIXED_OPTIONS}  # type: ignore[dict-item]
        trainer = create_trainer(**{**trainer_options, **options})
        with torch.random.fork_rng(), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            trainer.fit(module.train())
        return float(trainer.callback_metrics[_METRIC])

    def create_optimizer(self) -> RotationOptimizer:
        """Replaces the module's `configure_optimizers`."""
        self.optimizer = RotationOptimizer(self.module, self.plan)
        if self.stored:
            self.module.load_state_dict(self.stored["state_dict"])
            self.optimizer.load_state_dict(self.stored["optimizer"])
        return self.optimizer

    def create_train_loader(self) -> DataLoader[Any]:
        """Replaces the module's `train_dataloader`."""
        trainer, subset = self.module.trainer, Subset(self.loader.dataset, list(self.loader.sampler))
        # Lightning adds the epoch to the sampler's seed.
        seed = (self.seed * 1_000_003 + self.first_step * 1009) % 2**62
        torch.manual_seed(seed + trainer.global_rank)
        sampler = DistributedSampler[Any](subset, trainer.world_size, trainer.global_rank, seed=seed, drop_last=True)
        batch_size = min(len(sampler), max(2, self.batch_size // trainer.world_size))
        options, device = get_loader_options(self.loader), trainer.strategy.root_device
        options["collate_fn"] = partial(_collate_and_transform, options["collate_fn"], self.transform_batch)
        return create_loader(subset, device, batch_size=batch_size, sampler=sampler, drop_last=True, **options)

    def list_callbacks(self) -> list[Callback]:
        """Replaces the module's `configure_callbacks`, whose early stopping and checkpoints belong to its training."""
        return []

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        step = self.first_step + trainer.global_step
        if (
            step % math.ceil(self.plan.step_count / _CHECKPOINT_COUNT)
            and trainer.global_step > 1
            and step < self.plan.step_count
        ):
            return
        log_step_metric(pl_module, _METRIC, carried_over := self.optimizer.carried_over, 1)
        if math.isnan(carried_over):
            trainer.should_stop = True
        elif step == self.plan.step_count:
            DistributedContext.resolve(trainer.world_size > 1).broadcast_weights(pl_module)
        elif self.checkpoint_path and trainer.is_global_zero:
            state = {"state_dict": pl_module.state_dict(), "optimizer": self.optimizer.state_dict()}
            torch.save(state | {"key": self.key, "step": step}, content := io.BytesIO())
            replace_file(self.checkpoint_path, content.getvalue())


def _collate_and_transform(collate: Callable[[Any], Any], transform: Callable[[Any], Any], items: Any) -> Any:
    return transform(collate(items))
