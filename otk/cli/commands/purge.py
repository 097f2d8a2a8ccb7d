"""`otk purge`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule, Trainer

from otk.cli.formatting import Report, create_receipt_report
from otk.cli.resolvers import DEFAULT_PROXY_PATH, configure_data, resolve_loss
from otk.data import LabelledData
from otk.io.storage import load
from otk.networks.spec import NetworkSpec
from otk.unlearn.purge.api import purge


def run_purge(
    trainer: Trainer,
    trainer_options: Mapping[str, Any],
    model: NetworkSpec,
    data: LightningDataModule,
    proxy: Path = DEFAULT_PROXY_PATH,
    epochs: float | None = None,
    out: Path | None = None,
    initial: str | None = None,
    loss: str | None = None,
    max_accuracy_loss: float = 0.01,
    strength: float = 1.0,
    reference: str | None = None,
) -> Report:
    """Remove all that requests have named from the weights, and rebuild the proxy. A killed run resumes.

    Args:
        proxy: The file to replace. Servers and other requests may use it meanwhile.
        epochs: The budget, in passes over the retained data. Default: a tenth of the recorded training, or else 4.
        out: The new checkpoint. Default: a unique name beside the proxy file.
        initial: The published weights that were fine-tuned, unless the network is `pretrained`. For a language model
            also a hub name or a directory.
        loss: As for `otk attach`.
        max_accuracy_loss: The fraction of accuracy that may be lost, beyond sampling error.
        strength: Above 1, less of the old weights is left, and more accuracy is lost.
        reference: Your identifier for the purge, such as a ticket number. It is stored as plain text.
    """
    proxied = load(proxy, model)
    configure_data(data, proxied.spec)
    if isinstance(data, LabelledData):
        data.augment = data.augment or bool((proxied.recipe or {}).get("augment"))
    receipt = purge(
        proxy,
        data,
        epochs,
        initial=initial,
        loss=resolve_loss(loss),
        max_accuracy_loss=max_accuracy_loss,
        strength=strength,
        seed=torch.initial_seed(),
        trainer=trainer_options,
        reference=reference,
        net=model,
        out=out,
    )
    return create_receipt_report(receipt)
