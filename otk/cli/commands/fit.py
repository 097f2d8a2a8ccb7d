"""`otk fit`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule, Trainer

from otk.cli.formatting import Report
from otk.cli.resolvers import complete_spec, configure_data, find_unused_path
from otk.errors import OTKError
from otk.networks.spec import NetworkSpec
from otk.tasks import TASKS
from otk.tasks.training import Training


def run_fit(
    trainer: Trainer,
    model: NetworkSpec,
    data: LightningDataModule,
    training: Training,
    out: Path | None = None,
    ckpt_path: str | None = None,
) -> Report:
    """Train a model.

    Args:
        out: The output checkpoint. Default: model.ckpt, or model-v1.ckpt if that exists.
        ckpt_path: A checkpoint from which to resume training.
    """
    spec = complete_spec(model, data)
    module: Any
    if spec.is_module_class:  # it has its own loss and optimizer
        if training != Training():
            raise OTKError(f"--training does not apply to {spec.network}, which configures its own optimizer.")
        module, spec = replace(spec, seed=spec.seed or torch.initial_seed()).build()
    else:
        module = TASKS[spec.task].training_module_type(spec, training)
        spec = module.spec
    configure_data(data, spec)
    out = out or find_unused_path("model")
    out.parent.mkdir(parents=True, exist_ok=True)
    trainer.fit(module, datamodule=data, ckpt_path=ckpt_path, weights_only=True)
    trainer.save_checkpoint(out, weights_only=True)
    return Report({"checkpoint": str(out)} | {name: float(value) for name, value in trainer.callback_metrics.items()})
