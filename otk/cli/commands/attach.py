"""`otk attach`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning import LightningDataModule, Trainer

from otk.cli.formatting import Report, create_proxy_report
from otk.cli.resolvers import DEFAULT_PROXY_PATH, complete_spec, configure_data, resolve_loss
from otk.data.splits import resolve_splits
from otk.errors import OTKError
from otk.factory import attach
from otk.io.storage import read_proxy, require_replaceable, save
from otk.networks.spec import NetworkSpec
from otk.proxy.config import Settings
from otk.utilities.distributed import DistributedContext
from otk.utilities.precision import select_precision
from otk.utilities.trainer import run_on_devices


def run_attach(
    trainer: Trainer,
    model: NetworkSpec,
    data: LightningDataModule,
    settings: Settings,
    proxy: Path = DEFAULT_PROXY_PATH,
    overwrite: bool = False,
    trained_on_other_data: bool = False,
    previous: Path | None = None,
    loss: str | None = None,
) -> Report:
    """Attach a proxy to a trained model, and save it.

    Args:
        proxy: The file to write.
        overwrite: Replace a file that records erasures. The data that it had erased is then served again.
        trained_on_other_data: For exact mode, state that the encoder never trained on any of this data. It is
            required unless --model.pretrained loads published weights.
        previous: The proxy file of earlier weights, whose ledger and receipts continue. It may be --proxy itself.
        loss: For regression and other targets, a function package.module:name of a batch's outputs and targets.
    """
    if not (model.weights or model.pretrained):
        raise OTKError("Name the trained model with --model.weights FILE or --ckpt_path FILE.")
    if not overwrite:
        require_replaceable(proxy, read_proxy(previous) if previous else None)
    network, spec = complete_spec(model, data).build()
    configure_data(data, spec)
    options: dict[str, Any] = asdict(settings) | {
        "trained_on_other_data": trained_on_other_data,
        "previous": previous,
        "loss": resolve_loss(loss),
        "precision": select_precision(trainer.precision),
    }

    def attach_and_save(context: DistributedContext) -> Report:
        loader = resolve_splits(data).train
        proxied = attach(network.to(trainer.strategy.root_device), loader, spec=spec, distributed=True, **options)
        context.run_on_rank_zero(lambda: save(proxied, proxy, overwrite))
        return create_proxy_report(proxy, proxied.proxy)

    return run_on_devices(trainer, attach_and_save)
