"""The interface that the audits of all tasks implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from otk.errors import OTKError
from otk.tasks import Task
from otk.tasks.proxied_model import ProxiedModel
from otk.tasks.training import TrainingModule
from otk.unlearn.audit.intervals import Estimates
from otk.unlearn.audit.provenance import collect_provenance
from otk.unlearn.audit.report import ORIGINAL, REFERENCE, AuditReport, ReportEntry, ReportFormatter
from otk.unlearn.audit.verdict import Decision
from otk.unlearn.request import Classes, resolve_class_indices
from otk.utilities.distributed import DistributedContext
from otk.utilities.precision import cast_to_module


@dataclass
class Auditor(ABC):
    """One audit of one or more unlearned models. The fields are the arguments of `otk.audit`."""

    task_type: ClassVar[type[Task]]
    module_type: ClassVar[type[TrainingModule]] = TrainingModule
    """The module that loads a checkpoint for this audit."""
    can_relearn: ClassVar[bool] = False

    original: Any
    unlearned: Any
    reference: Any = None
    train_data: Any = None
    test_data: Any = None
    classes: Classes | None = None
    samples: Any = None
    ceiling: Any = None
    retrain: Any = False
    cache: str | Path = "otk-references"
    trainer: Mapping[str, Any] | None = None
    model_factory: Callable[[], Any] | None = None
    distributed: bool = False
    relearn: bool = False
    loss: Any = None

    @property
    def device(self) -> torch.device:
        """The original's device, which is the CPU for saved features."""
        parts = self.original if isinstance(self.original, tuple | list) else [self.original]
        return cast_to_module(
            torch.empty(0), nn.ModuleList(part for part in parts if isinstance(part, nn.Module))
        ).device

    @property
    def context(self) -> DistributedContext:
        """The processes that run this audit together."""
        return DistributedContext.resolve(self.distributed)

    def name_references(self) -> dict[str, Any]:
        """Return the references by name. One that is still to be trained is None."""
        if self.retrain or self.ceiling is not None or isinstance(self.reference, list):
            raise OTKError("Only a classifier's audit supports `retrain`, `ceiling` and several references.")
        if self.relearn and not self.can_relearn:
            raise OTKError("Only the audit of a classifier or a language model supports `relearn`.")
        return {} if self.reference is None else {REFERENCE: self.reference}

    @abstractmethod
    def compute_metrics(self) -> dict[str, Estimates]:
        """Return the metrics of each model by name, in report order. `models` holds the models."""

    @abstractmethod
    def decide_verdict(self, name: str, metrics: Mapping[str, Estimates]) -> Decision:
        """Return the verdict on the model `name`, given the result of `compute_metrics`."""

    def create_report(self) -> AuditReport:
        """Run the audit. `compute_metrics` may replace `formatter` to add content to the report."""
        self.unlearned = dict(self.unlearned) if isinstance(self.unlearned, Mapping) else {"unlearned": self.unlearned}
        references = self.name_references()
        self.reference_names: list[str] = list(references)
        models = {ORIGINAL: self.original, **references}
        self.models = {name: model for name, model in models.items() if model is not None} | self.unlearned
        self.formatter = ReportFormatter()
        metrics = self.compute_metrics()
        entries = {name: ReportEntry(*self.decide_verdict(name, metrics), metrics[name]) for name in metrics}
        return AuditReport(entries, list(self.unlearned), self.formatter, collect_provenance(self.models))

    def resolve_erased_classes(self, class_names: Sequence[str]) -> list[int]:
        """Return the indices of `classes` or, without `classes` and `samples`, those that the proxied models erased."""
        if self.classes is not None or self.samples is not None:
            return [] if self.classes is None else resolve_class_indices(self.classes, class_names)
        models = [model for model in self.unlearned.values() if isinstance(model, ProxiedModel)]
        erased = {tuple(model.erased_classes) for model in models}
        if len(erased) != 1 or () in erased or any(map(_has_erased_samples, models)):
            raise OTKError("Cannot infer the forget set from `unlearned`. Pass `classes`, `samples` or both.")
        return list(erased.pop())


def _has_erased_samples(model: ProxiedModel) -> bool:
    """Whether a class has lost some of its samples, but not all."""
    ledger, index = model.proxy.ledger, model.proxy.sample_index
    labels = set(ledger.rows.labels[ledger.erased_mask].unique().tolist())
    return index.has_partly_erased_class or bool(labels - {*model.erased_classes, *[-1] * model.proxy.has_statistics})
