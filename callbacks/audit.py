"""Audit the run's model when the run ends."""

from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import nn

from otk.networks.split import copy_module
from otk.tasks.proxied_model import ProxiedModel
from otk.unlearn.audit.api import audit
from otk.unlearn.audit.classification import require_classifier
from otk.unlearn.audit.report import AuditReport
from otk.utilities.devices import get_device
from otk.utilities.distributed import DistributedContext


class Audit(Callback):
    """Compares the module at the end of `fit` or `test` with what it was at the start. The result is in `report`.

    For a proxied model the original is its own encoder and head, or in exact mode its proxy when the run was set up.
    The audit runs on all ranks, on the Trainer's devices. Rank 0 writes its files and logs its metrics.
    """

    def __init__(self, train_data: Any, test_data: Any, out: str | Path | None = None, **options: Any) -> None:
        """Describe the audit.

        Args:
            train_data: As for `otk.audit`.
            test_data: As for `otk.audit`.
            out: The output directory for the JSON, CSV and HTML reports.
            options: Further arguments for `otk.audit`, such as classes, reference and original.
        """
        self.out, self.options = out, {"train_data": train_data, "test_data": test_data, **options}
        self.report: AuditReport | None = None
        self._is_pending = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_classifier(pl_module)
        self._is_pending = stage in ("fit", "test")
        # Audit after every other callback's last hook, so that their order does not matter.
        trainer.callbacks = sorted(trainer.callbacks, key=lambda other: other is self)  # type: ignore[attr-defined]
        if "original" in self.options:
            return
        if not isinstance(pl_module, ProxiedModel):
            self.options["original"] = copy_module(pl_module)
        elif pl_module.proxy.replaces_head:
            self.options["original"] = pl_module.with_proxy(pl_module.proxy)
        else:
            self.options["original"] = pl_module.encoder.network, pl_module.head

    @torch.inference_mode(False)
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Run the audit, before Lightning moves the module to the CPU."""
        if not self._is_pending:
            return
        self._is_pending, context = False, DistributedContext.resolve(trainer.world_size > 1)
        options: dict[str, Any] = self.options | {"unlearned": pl_module, "distributed": context.world_size > 1}
        for name in ("original", "unlearned", "reference", "ceiling"):
            options[name] = _replicate_models(options.get(name), trainer.strategy.root_device, context)
        self.report = report = audit(**options)
        values = {f"audit/{name}": value for name, value in report.figures["unlearned"].items() if value is not None}
        for logger in trainer.loggers if trainer.is_global_zero else ():
            logger.log_metrics(values, trainer.global_step)
            logger.save()
        if (output_directory := self.out) is not None:
            context.run_on_rank_zero(lambda: report.save(output_directory))

    on_test_end = on_fit_end = on_train_end  # a fit that has no step left skips on_train_end


def _replicate_models(model: Any, device: torch.device, context: DistributedContext) -> Any:
    """Return a model, a pair or a list of models on `device` with the weights of rank 0, leaving `model` unchanged."""
    if isinstance(model, tuple | list):
        return type(model)(_replicate_models(part, device, context) for part in model)
    if not isinstance(model, nn.Module):
        return model
    if context.world_size > 1 and not isinstance(model, ProxiedModel):  # a proxied model is equal on all ranks
        return context.broadcast_weights(copy_module(model).to(device))
    return model if get_device(model) == device else copy_module(model).to(device)
