"""Keep erased data out of your own `fit`."""

from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import DataLoader, SequentialSampler, WeightedRandomSampler

from otk.data.identities import Names
from otk.data.loader import BatchReader, Data
from otk.data.workers import create_loader, get_loader_options
from otk.errors import OTKError
from otk.io.storage import resolve_proxy
from otk.proxy import Proxy
from otk.tasks.proxied_model import ProxiedModel
from otk.unlearn.exclusion import filter_dataset


class ExcludeErased(Callback):
    """Applies `otk.filter_erased` to the training DataLoader, each time that Lightning asks for it."""

    def __init__(
        self, model: ProxiedModel | str | Path, ids: Names | None = None, subjects: Names | None = None
    ) -> None:
        """Take the arguments of `otk.filter_erased`. `ids` and `subjects` describe the training loader's dataset."""
        self.model, self.ids, self.subjects = model, ids, subjects
        self._proxy: Proxy | None = None
        self._subset: Any = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            # Lightning has no public hook between a loader's creation and its use.
            source = trainer.fit_loop._data_source
            vars(source)["dataloader"] = lambda: self._filter_loader(type(source).dataloader(source))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        vars(trainer.fit_loop._data_source).pop("dataloader", None)

    def filter_again(self, data: Data) -> Data:
        """Remove from another view of the training data what the run left out."""
        if self._proxy is None or BatchReader(data).dataset is self._subset:
            return data
        subset = filter_dataset(self._proxy, data, self.ids, self.subjects)
        is_loader = isinstance(data, DataLoader)
        return create_loader(subset, batch_size=data.batch_size, **get_loader_options(data)) if is_loader else subset  # type: ignore[union-attr, arg-type]

    def _filter_loader(self, loader: Any) -> DataLoader[Any]:
        if not isinstance(loader, DataLoader) or loader.batch_size is None:
            raise OTKError("ExcludeErased needs one DataLoader with a `batch_size`. Use otk.filter_erased instead.")
        self._proxy = resolve_proxy(self.model)
        subset = self._subset = filter_dataset(self._proxy, loader, self.ids, self.subjects)
        rank_zero_info(f"ExcludeErased: training on {len(subset):,} of {len(subset.dataset):,} samples.")  # type: ignore[arg-type]
        sampler, options = loader.sampler, get_loader_options(loader)
        if isinstance(sampler, WeightedRandomSampler):
            count = sampler.num_samples if sampler.replacement else min(sampler.num_samples, len(subset))
            options["sampler"] = WeightedRandomSampler(sampler.weights[subset.indices], count, sampler.replacement)  # type: ignore[arg-type]
        else:
            options["shuffle"] = not isinstance(sampler, SequentialSampler)
        # BatchNorm cannot train on a last batch of one sample.
        drop_last = loader.drop_last or len(subset) % loader.batch_size == 1 < len(subset)
        return create_loader(subset, batch_size=loader.batch_size, drop_last=drop_last, **options)
