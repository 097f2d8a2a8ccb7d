"""`otk validate`, `otk test` and `otk predict`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader

from otk.cli.formatting import Report, create_table
from otk.cli.resolvers import DEFAULT_PROXY_PATH, complete_spec, configure_data, read_unlabeled, resolve_source
from otk.data import LabelledData
from otk.data.class_names import find_class_names
from otk.data.loader import DEFAULT_BATCH_SIZE
from otk.data.splits import resolve_audit_data
from otk.errors import OTKError
from otk.io.storage import load
from otk.networks.spec import NetworkSpec
from otk.tasks import TASKS, select_task
from otk.tasks.classifier import Classifier
from otk.tasks.request_samples import ForgetSet


@dataclass(frozen=True)
class ModelSource:
    """The model to evaluate.

    Args:
        proxy: Run the model with this proxy file.
        provider: The URL of a provider, instead of local weights.
        switch: Mask the logits of erased classes.
    """

    proxy: Path | None = None
    provider: str | None = None
    switch: bool = True

    def load_module(self, trainer: Trainer, spec: NetworkSpec, data: LightningDataModule | None) -> Any:
        """Load the classifier from a proxy file or from weights alone, and configure `data` for it."""
        if trainer.world_size > 1:
            raise OTKError(f"Evaluation runs on one device so that each input counts once, not {trainer.world_size}.")
        if self.proxy or self.provider:
            module: Any = load(self.proxy or DEFAULT_PROXY_PATH, resolve_source(spec, self.provider))
            module.switch = self.switch
        elif spec.weights or spec.pretrained:
            module = Classifier(complete_spec(spec, data))
        else:
            raise OTKError("Name a trained model, with --proxy FILE or --model.weights FILE.")
        if module.spec and not TASKS[module.spec.task].predicts_classes:
            raise OTKError(f"This command is for classifiers. Measure {module.spec.network} with otk audit.")
        if data is not None:
            configure_data(data, module.spec)
        return module


def run_validate(trainer: Trainer, model: NetworkSpec, data: LightningDataModule, source: ModelSource) -> Report:
    """Measure accuracy on the validation data."""
    module = source.load_module(trainer, model, data)
    return _create_report(trainer.validate(module, datamodule=data, verbose=False), data)


def run_test(trainer: Trainer, model: NetworkSpec, data: LightningDataModule, source: ModelSource) -> Report:
    """Measure accuracy on the test data."""
    return _create_report(trainer.test(source.load_module(trainer, model, data), datamodule=data, verbose=False), data)


def run_predict(
    trainer: Trainer, model: NetworkSpec, data: LightningDataModule, source: ModelSource, inputs: Sequence[Path] = ()
) -> Report:
    """Print each input's most probable class. Inputs that are neither files nor texts are identified by index.

    Args:
        inputs: Images, directories or lists of files. Default: the test data.
    """
    module = source.load_module(trainer, model, None if inputs else data)
    if inputs:
        dataset = read_unlabeled(module.spec, ForgetSet(samples=inputs), False)
        loader: Any = (
            data.create_loader(dataset) if isinstance(data, LabelledData) else DataLoader(dataset, DEFAULT_BATCH_SIZE)
        )
    else:
        loader = data.predict_dataloader() if isinstance(data, LabelledData) else resolve_audit_data(data, None)[1]
    logits = torch.cat(trainer.predict(module, loader)).float()  # type: ignore[arg-type]
    items = getattr(loader.dataset, "items", None)
    items = items if isinstance(items, Sequence) else range(len(logits))
    names = [str(item) if isinstance(item, Path | str) else index for index, item in enumerate(items)]
    classes = (
        getattr(module, "classes", None) or find_class_names(loader, module) or list(map(str, range(logits.shape[1])))
    )
    predictions = select_task(module, None if inputs else loader).describe_outputs(logits, classes)
    rows = [{"input": name} | prediction for name, prediction in zip(names, predictions, strict=True)]
    return Report(rows, [create_table(rows[0], map(dict.values, rows))])


def _create_report(results: Sequence[Any], data: LightningDataModule) -> Report:
    if not results:
        raise OTKError(f"There are no test or validation samples in {getattr(data, 'root', type(data).__name__)}.")
    return Report(results[0])
