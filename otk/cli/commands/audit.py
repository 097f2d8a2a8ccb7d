"""`otk audit`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule, Trainer

from otk.cli.formatting import Report
from otk.cli.resolvers import (
    DEFAULT_PROXY_PATH,
    complete_spec,
    configure_data,
    create_test_loader,
    resolve_loss,
    resolve_request,
)
from otk.errors import OTKError
from otk.io.storage import load, read_proxy
from otk.networks.checkpoint import read_checkpoint
from otk.networks.spec import NetworkSpec
from otk.tasks import TASKS, select_task
from otk.tasks.proxied_model import ProxiedModel
from otk.tasks.request_samples import ForgetSet
from otk.unlearn.audit.features import Features
from otk.unlearn.audit.registry import get_auditor
from otk.unlearn.audit.report import Requirement
from otk.utilities.distributed import DistributedContext
from otk.utilities.trainer import run_on_devices


def run_audit(
    trainer: Trainer,
    model: NetworkSpec,
    data: LightningDataModule,
    forget_set: ForgetSet,
    unlearned: Sequence[Path] = (DEFAULT_PROXY_PATH,),
    original: Path | None = None,
    reference: list[Path] | Path | None = None,
    ceiling: Path | None = None,
    retrain: bool = False,
    reference_count: int = 2,
    relearn: bool = False,
    loss: str | None = None,
    out: Path = Path("audit"),
    require: Requirement | None = None,
) -> Report:
    """Audit proxies (.otk), saved features (.npz) or weights. The default forget set is the proxy's erased classes.

    Args:
        unlearned: The models to audit.
        original: The model before unlearning. Default: the one that the proxy was attached to.
        reference: One or more models retrained without the forget set.
        ceiling: A second reference, which shows how close to the reference a model can come.
        retrain: Train the missing references from the original's recipe, and cache them below --out.
        reference_count: The number of references that --retrain completes.
        relearn: Also measure how fast a copy of each model relearns the erased classes.
        loss: As for `otk attach`.
        out: The directory for audit.html, audit.json and audit.csv.
        require: Exit with 3 unless every model is consistent with retraining, or has forgotten at its output.
    """
    reference_paths: Sequence[Path | None] = (reference or [None]) if not isinstance(reference, Path) else [reference]
    paths = [*reference_paths, ceiling, *unlearned]
    (original_model, *models), spec = _load_models(original, paths, model, data, trainer.strategy.root_device)
    *references, ceiling_model = models[: len(reference_paths) + 1]
    names = [path.name for path in unlearned]
    names = names if len(set(names)) == len(names) else list(map(str, unlearned))
    unlearned_models = dict(zip(names, models[len(reference_paths) + 1 :], strict=True))
    options: dict[str, Any] = {"classes": forget_set.classes or None}
    if spec is not None:
        configure_data(data, spec)
        options = resolve_request(spec, data, forget_set) | {"test_data": create_test_loader(data)}
    elif forget_set.has_samples or forget_set.ids or forget_set.subjects:
        raise OTKError("Saved features do not identify their files. Call otk.audit with the samples' indices.")
    options |= {"reference": references if len(references) > 1 else references[0], "ceiling": ceiling_model}
    options |= {"retrain": retrain and reference_count, "relearn": relearn, "cache": out / "references"}
    options["loss"] = resolve_loss(loss)
    if retrain and spec and spec.is_module_class:
        options |= _describe_retraining(spec)
    proxied = next((model for model in unlearned_models.values() if isinstance(model, ProxiedModel)), original_model)
    auditor_type = get_auditor(select_task(proxied, options.get("train_data"), options["loss"]))

    def create_report(context: DistributedContext) -> Report:
        auditor = auditor_type(original_model, unlearned_models, **options, distributed=context.world_size > 1)
        report = auditor.create_report()
        view: list[Any] = [report, f"\nThe full report is in {context.run_on_rank_zero(lambda: report.save(out))}"]
        return Report(report.to_dict(), view, require is None or report.meets_requirement(require))

    return run_on_devices(trainer, create_report)


def _describe_retraining(spec: NetworkSpec) -> dict[str, Any]:
    """Train the user's own LightningModule for as many steps as its checkpoint records."""
    if not (step_count := spec.weights and read_checkpoint(spec.weights).get("global_step")):
        raise OTKError(f"{spec.weights} does not record the length of its training. Pass --reference instead.")
    return {
        "trainer": {"max_steps": step_count},
        "model_factory": lambda: replace(spec, weights=None, seed=torch.initial_seed()).build()[0],
    }


def _load_models(
    original: Path | None, paths: Sequence[Path | None], spec: NetworkSpec, data: LightningDataModule, device: Any
) -> tuple[list[Any], NetworkSpec | None]:
    """Load `original` and `paths`. Also return their common spec, unless all are saved features."""
    original, spec = original or spec.weights, replace(spec, weights=None)
    if original is None:
        proxy_path = next((path for path in paths if path and path.suffix == ".otk"), None)
        if proxy_path is None or (proxy := read_proxy(proxy_path)).replaces_head or not proxy.metadata.spec:
            raise OTKError("Name the model before unlearning, with --original FILE.")
        if proxy.metadata.is_purged:
            raise OTKError(f"{proxy_path} has purged weights. Name those from before the purge, with --original FILE.")
        spec = spec.merge_defaults(proxy.metadata.spec)
        original = spec.weights
    common_spec: NetworkSpec | None = None
    models: list[Any] = []
    for path in (original, *paths):
        if (path is None and models) or (path and path.suffix == ".npz"):  # an original may be the published weights
            models.append(path and Features.load(path))
            continue
        model: Any = load(path, spec) if path and path.suffix == ".otk" else None
        if model is None:
            file_spec = replace(spec, weights=path).merge_checkpoint_spec()
            if common_spec and not file_spec.network:  # weights from another toolkit use the original's network
                file_spec = file_spec.merge_defaults(common_spec.to_dict())
            file_spec = complete_spec(file_spec, data)
            model = get_auditor(TASKS[file_spec.task]).module_type(file_spec)
        common_spec = common_spec or model.spec
        if _get_data_format(model.spec) != _get_data_format(common_spec):
            raise OTKError(f"{path} has other classes or preprocessing than the original. Audit its saved features.")
        models.append(model.to(device))
    return models, common_spec


def _get_data_format(spec: NetworkSpec) -> tuple[Any, ...]:
    return spec.image_size and spec.preprocessing, spec.classes
