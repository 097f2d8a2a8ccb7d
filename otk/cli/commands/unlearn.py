"""`otk unlearn` and its inverse, `otk add`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule, Trainer

from otk.cli import resolvers
from otk.cli.formatting import Report, create_receipt_report
from otk.errors import OTKError
from otk.networks.spec import NetworkSpec
from otk.tasks import TASKS
from otk.tasks.proxied_model import ProxiedModel
from otk.tasks.request_samples import ForgetSet
from otk.unlearn.api import add_samples, serve_request
from otk.unlearn.methods import Method
from otk.utilities.distributed import DistributedContext


def run_unlearn(
    trainer: Trainer,
    trainer_options: Mapping[str, Any],
    model: NetworkSpec,
    data: LightningDataModule,
    forget_set: ForgetSet,
    proxy: Path = resolvers.DEFAULT_PROXY_PATH,
    dry_run: bool = False,
    method: Method | None = None,
    out: Path | None = None,
    provider: str | None = None,
    reference: str | None = None,
) -> Report:
    """Erase classes or samples from a proxy file or, with a method, from a copy of the weights.

    Args:
        proxy: The file to edit. This cannot be undone.
        dry_run: Show the receipt and the cost to each retained class, and change nothing.
        method: A method that edits --model.weights instead, such as SSD, or the import path of your own class.
        out: A method's output checkpoint. Default: unlearned.ckpt, or unlearned-v1.ckpt if that exists.
        provider: The URL of a provider, instead of local weights.
        reference: Your identifier for the request, such as a ticket number. It is stored as plain text.
    """

    def apply_request(proxied: ProxiedModel) -> Report:
        request = resolvers.read_request(proxied, forget_set, reference)
        receipt = serve_request(proxied, request, DistributedContext.resolve(distributed=True), dry_run)
        return create_receipt_report(receipt)

    if method is None:
        return resolvers.edit_proxy_file(trainer, proxy, resolvers.resolve_source(model, provider), apply_request)
    if reference:
        raise OTKError("--method takes no --reference: it issues no receipt.")
    if dry_run or not (model.weights or model.pretrained):
        raise OTKError("--method requires --model.weights and --data. It writes a copy, so it has no --dry_run.")
    spec = resolvers.complete_spec(model, data)
    original = TASKS[spec.task].training_module_type(spec)
    resolvers.configure_data(data, original.spec)
    request = resolvers.resolve_request(original.spec, data, forget_set)
    result = method(original, **request, seed=torch.initial_seed(), trainer=trainer_options)
    out = out or resolvers.find_unused_path("unlearned")
    DistributedContext.resolve(distributed=True).run_on_rank_zero(lambda: result.save(out))
    note = "Nothing was checked: run otk audit."
    return Report({"checkpoint": str(out), "method": repr(method), "seconds": result.seconds, "note": note})


def run_add(
    trainer: Trainer,
    model: NetworkSpec,
    data: LightningDataModule,
    proxy: Path = resolvers.DEFAULT_PROXY_PATH,
    excludes_erased: bool = False,
) -> Report:
    """Add the training samples of --data to a proxy in exact mode.

    Args:
        proxy: The file to edit.
        excludes_erased: State that the data contains no sample that was erased while the file had format 1.
    """

    def add_train_split(proxied: ProxiedModel) -> Report:
        resolvers.configure_data(data, proxied.spec)
        context = DistributedContext.resolve(distributed=True)
        return Report(add_samples(proxied, data, excludes_erased, context)._asdict())

    return resolvers.edit_proxy_file(trainer, proxy, model, add_train_split)
