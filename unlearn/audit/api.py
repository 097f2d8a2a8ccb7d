"""`otk.audit`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning import LightningDataModule, LightningModule
from torch import Tensor
from torch.utils.data import Dataset

from otk.data.loader import Data
from otk.data.splits import resolve_audit_data
from otk.networks.split import Network
from otk.tasks import TASKS, Classification, select_task
from otk.tasks.proxied_model import ProxiedModel
from otk.tasks.targets import Loss, TargetTask
from otk.unlearn.audit.classification import Model
from otk.unlearn.audit.registry import get_auditor
from otk.unlearn.audit.report import AuditReport
from otk.unlearn.request import Classes


def audit(
    original: Model,
    unlearned: Model | Mapping[str, Model],
    reference: Model | list[Model] | None = None,
    *,
    train_data: Data | LightningDataModule | None = None,
    test_data: Data | None = None,
    classes: Classes | None = None,
    samples: Data | Sequence[int] | Tensor | None = None,
    ceiling: Model | None = None,
    retrain: bool | int | Callable[[Dataset[Any], int], Network] = False,
    cache: str | Path = "otk-references",
    trainer: Mapping[str, Any] | None = None,
    model_factory: Callable[[], LightningModule] | None = None,
    distributed: bool = False,
    relearn: bool = False,
    loss: Loss | None = None,
) -> AuditReport:
    """Compare unlearned models, from any toolkit, with the original and with retraining.

    Args:
        original: The model before unlearning.
        unlearned: One model, or several by name.
        reference: A model retrained without the forget set, or a list of them. Without one, the report lists its
            limitations.
        train_data: The original's whole training set, without augmentation. A data module also gives
            `test_data`. Saved features need no data.
        test_data: Samples that no model was trained on.
        classes: The erased classes. Default: those that the proxied models have erased.
        samples: The erased samples, as data or as indices into `train_data`.
        ceiling: A second retrained model, which shows how similar to the reference a model can be.
        retrain: Train references until there are this many in all. True means 2, and so does a function, which is
            called with the retained data and a seed. Otherwise they follow the original's recipe, or `trainer`.
        cache: The directory for the references that are not trained by a function.
        trainer: The Trainer's arguments for `retrain`. For your own LightningModule they must include `max_epochs` or
            `max_steps`, and `train_data` must be a DataLoader with the original's batch size. Each reference is then
            a copy of `original` after `reset_parameters()`, trained on one device without validation.
        model_factory: Returns an untrained LightningModule for `retrain`. Pass it if the original started from
            pretrained weights or from an initialization of its own.
        distributed: Shard the work over the default process group. Every rank must call with the same arguments, and
            receives the same report.
        relearn: Also fine-tune a copy of each model on a few samples of the erased classes, and measure how much
            faster than the references it learns them.
        loss: As for `otk.attach`. Such a model, like one with binary labels, gets the per-sample attack alone.
    """
    train_data, test_data = resolve_audit_data(train_data, test_data)
    models = unlearned.values() if isinstance(unlearned, Mapping) else [unlearned]
    task = select_task(next((model for model in models if isinstance(model, ProxiedModel)), original), train_data, loss)
    auditor_type = get_auditor(task if isinstance(task, TargetTask) else TASKS[Classification.name])
    arguments = original, unlearned, reference, train_data, test_data, classes, samples, ceiling, retrain, cache
    return auditor_type(*arguments, trainer, model_factory, distributed, relearn, loss).create_report()
