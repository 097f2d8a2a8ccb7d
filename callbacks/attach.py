"""Attach a proxy at the end of your own `fit`."""

from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer

from otk.callbacks.erasure import AttachingCallback, Erasure, find_callback
from otk.callbacks.exclusion import ExcludeErased
from otk.data import LabelledData
from otk.data.loader import BatchReader
from otk.data.splits import resolve_splits
from otk.errors import OTKError
from otk.factory import attach
from otk.io.storage import require_replaceable, resolve_proxy, save
from otk.networks.provenance import require_published_weights
from otk.networks.split import find_affine_layers, find_head, split_network
from otk.proxy import get_proxy_type
from otk.proxy.config import Settings
from otk.tasks import get_task
from otk.tasks.proxied_model import ProxiedModel
from otk.utilities.distributed import DistributedContext
from otk.utilities.precision import select_precision


class Attach(AttachingCallback):
    """When training ends, attaches a proxy to a copy of the module, and saves it. The result is in `model`.

    The requests of an `Erasure` callback in the same Trainer are applied before the file is written. With
    `ExcludeErased`, the proxy continues that callback's ledger.
    """

    def __init__(
        self,
        path: str | Path,
        mode: str = "knockout",
        network: str = "",
        data: Any = None,
        overwrite: bool = False,
        options: dict[str, Any] | None = None,
    ) -> None:
        """Describe the proxy to attach.

        Args:
            path: The proxy file to write.
            mode: As for `otk.attach`.
            network: The submodule that maps inputs to logits, if the module's own forward does not.
            data: The training data without augmentation. Default: the Trainer's own.
            overwrite: Replace a file that records erasures which this run does not repeat.
            options: Further arguments for `otk.attach`.
        """
        self.path, self.network, self.data, self.overwrite = Path(path), network, data, overwrite
        self.options: dict[str, Any] = {"mode": mode, **(options or {})}
        self.model: ProxiedModel | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Validate now, so that an invalid argument does not cost a training run.
        network, reader = pl_module.get_submodule(self.network), BatchReader(self._get_train_data(trainer))
        Settings(**{name: value for name, value in self.options.items() if name in Settings.__dataclass_fields__})
        proxy_type = get_proxy_type(self.options["mode"], get_task(network).name)
        if proxy_type.replaces_head and not self.options.get("trained_on_other_data"):
            layers, affine_layers = find_head(network, reader.read_first_inputs(), True), find_affine_layers(network)
            head_parameters = {weight for index in layers or () for weight in affine_layers[index][1].parameters()}
            is_being_trained = any(weight.requires_grad for weight in set(network.parameters()) - head_parameters)
            require_published_weights(split_network(network, layers)[0], is_being_trained)
        reader.require_repeatable()
        if not (self.overwrite or find_callback(trainer, Erasure)):
            previous = self._get_previous(trainer)
            require_replaceable(self.path, None if previous is None else resolve_proxy(previous))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data, erasure, options = self._get_train_data(trainer), find_callback(trainer, Erasure), dict(self.options)
        if exclusion := find_callback(trainer, ExcludeErased):
            data = exclusion.filter_again(data)
        options = {"precision": select_precision(trainer.precision), **options, "previous": self._get_previous(trainer)}
        self.model = model = attach(pl_module.get_submodule(self.network), data, distributed=True, **options)
        scanner = model.proxy.create_scanner(BatchReader(data), options.get("ids"), options.get("subjects"))
        errors = erasure.apply_pending_requests(trainer, model, scanner) if erasure else []
        DistributedContext.resolve(distributed=True).run_on_rank_zero(lambda: save(model, self.path, self.overwrite))
        if errors:
            raise OTKError(f"{self.path} was written, but lacks the requests that failed: {' '.join(map(str, errors))}")

    def _get_previous(self, trainer: Trainer) -> Any:
        exclusion = find_callback(trainer, ExcludeErased)
        return self.options.get("previous", exclusion.model if exclusion else None)

    def _get_train_data(self, trainer: Trainer) -> Any:
        if self.data is None and isinstance(datamodule := getattr(trainer, "datamodule", None), LabelledData):
            return datamodule.create_loader(datamodule.dataset("train"))
        return trainer.train_dataloader if self.data is None else resolve_splits(self.data).train
