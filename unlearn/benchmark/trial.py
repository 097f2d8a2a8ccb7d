"""One seed of a benchmark: its original model, and each entry's model after a request."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import mean
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils.data import Subset

from otk.data import LabelledData
from otk.data.loader import BatchReader, Data
from otk.factory import attach
from otk.networks.spec import NetworkSpec
from otk.networks.split import hash_weights
from otk.proxy.base import get_proxy_type
from otk.tasks import TASKS
from otk.tasks.classifier import Classifier
from otk.tasks.proxied_model import ProxiedModel
from otk.tasks.training import Training, TrainingModule
from otk.unlearn.api import forget
from otk.unlearn.audit.references import train_reference
from otk.unlearn.benchmark.scenario import Scenario
from otk.unlearn.methods import Method
from otk.unlearn.methods.tuning import compute_accuracy, tune
from otk.utilities.distributed import DistributedContext
from otk.utilities.hashing import compute_cache_key, hash_source
from otk.utilities.trainer import create_trainer, select_devices

BenchmarkEntry = Method | str
"""A method, or the name of a proxy mode."""
RequestCost = dict[str, float]
"""The `seconds` and `peak_megabytes` of one request. For a proxy they exclude attaching, which is done once."""
_FIRST_REFERENCE_SEED, _MEMORY_POLL_SECONDS = 1001, 0.02


def is_head_replacing(entry: BenchmarkEntry | None) -> bool:
    """Return whether `entry` is a mode that fits its own head on the untrained encoder."""
    return isinstance(entry, str) and get_proxy_type(entry).replaces_head


@dataclass(eq=False)
class Trial:
    """Caches its trained models in `model_directory`, under keys that cover their recipe and data.

    All ranks of `context` take every step together, each on its `device`.
    """

    spec: NetworkSpec
    training: Training
    data: LabelledData
    trainer_options: Mapping[str, Any]
    seed: int
    model_directory: Path
    device: torch.device
    context: DistributedContext

    def __post_init__(self) -> None:
        self.spec = replace(self.spec, seed=self.seed)
        self.train_set, self.test_set = self.data.dataset("train"), self.data.dataset(self.data.test_split)
        self.devices, self.is_distributed = select_devices(self.device, self.context), self.context.world_size > 1
        options = self.devices | {"precision": self.trainer_options.get("precision")}
        self.method_options: Any = {"seed": self.seed, "trainer": options}
        self._module_type = TASKS[self.spec.task].training_module_type
        self._proxied_models: dict[str, ProxiedModel] = {}

    @cached_property
    def cache_key(self) -> str:
        """A hash of everything that determines `original`."""
        options = {**self.trainer_options, "enable_progress_bar": None, "enable_checkpointing": None}
        options = {name: value for name, value in options.items() if isinstance(value, int | float | str)}
        recipe = self.spec.to_dict(), asdict(self.training), options, self.data.batch_size, self.data.augment
        network = self.spec.build()[0]
        module_name, is_import_path, _ = (self.spec.network or "").partition(":")
        model = hash_weights(network), repr(network), is_import_path and hash_source(module_name)
        digests = BatchReader(self.data.create_loader(self.train_set)).compute_digests()
        if self.training.validates:
            digests += BatchReader(self.data.val_dataloader()).compute_digests()
        return self.context.run_on_rank_zero(lambda: compute_cache_key(recipe, model, digests, self.train_set.labels))

    @cached_property
    def original(self) -> TrainingModule:
        """The model that is trained on all of the data."""
        path = self.model_directory / f"original-{self.cache_key}.ckpt"
        if not self.context.run_on_rank_zero(path.exists):
            trainer = create_trainer(**{**self.trainer_options, **self.devices})
            torch.manual_seed(self.seed)
            trainer.fit(self._module_type(self.spec, self.training), datamodule=self.data)
            trainer.save_checkpoint(path, weights_only=True)
        return self._module_type(replace(self.spec, weights=path)).to(self.device).eval()

    def get_initial_model(self, entry: BenchmarkEntry) -> nn.Module:
        """Return the model to which `entry` applies its first request."""
        if isinstance(entry, Method):
            return self.original
        if entry not in self._proxied_models:
            self._proxied_models[entry] = self.attach_proxy(entry)
        return self._proxied_models[entry].with_proxy(self._proxied_models[entry].proxy)

    def attach_proxy(self, mode: str, forget_indices: Sequence[int] = ()) -> ProxiedModel:
        """Attach a proxy that is fitted without the samples at `forget_indices`."""
        net = Classifier(self.spec).to(self.original.device) if is_head_replacing(mode) else self.original
        data = Subset(self.train_set, self._get_retain_indices(forget_indices)) if forget_indices else self.train_set
        options: Any = {"classes": self.data.classes, "distributed": self.is_distributed}
        return attach(net, data, mode, trained_on_other_data=True, **options)

    def train_references(self, forget_indices: Sequence[int], count: int) -> list[Any]:
        """Retrain the original without the samples at `forget_indices`, with `count` different seeds."""
        data = self.data.create_loader(self.train_set), self.test_set, self._get_retain_indices(forget_indices)
        identity = compute_cache_key(self.cache_key, forget_indices).encode()
        seeds, where = range(_FIRST_REFERENCE_SEED, _FIRST_REFERENCE_SEED + count), (self.model_directory, self.context)
        return [train_reference(self.original, *data, identity, seed, *where) for seed in seeds]

    def apply_request(
        self, entry: BenchmarkEntry, model: Any, indices: Sequence[int], erased_indices: Sequence[int] = ()
    ) -> tuple[nn.Module, RequestCost]:
        """Erase the samples at `indices` from `model`, from which those at `erased_indices` are already erased."""
        if isinstance(entry, Method):
            retain_indices, train_set = self._get_retain_indices(erased_indices), self.train_set
            columns = ([column[index] for index in retain_indices] for column in (train_set.items, train_set.labels))
            loader = self.data.create_loader(self.data.create_dataset(*columns))
            forget_mask = torch.isin(torch.tensor(retain_indices), torch.tensor(indices))
            with _measure_cost() as cost:
                result = entry(model, loader, samples=forget_mask, **self.method_options)
            return self.context.broadcast_weights(result.model), cost | {"seconds": result.seconds}
        with _measure_cost() as cost:
            self.send_request(model, indices, entry)
        return model, cost

    def send_request(self, model: ProxiedModel, indices: Sequence[int], entry: str) -> None:
        """Make a proxied model forget the samples at `indices`: by their classes, if they are whole classes."""
        classes = None if is_head_replacing(entry) else self.find_whole_classes(indices)
        samples = Subset(self.train_set, indices) if classes is None else None
        forget(model, classes, samples, distributed=self.is_distributed)

    def find_whole_classes(self, indices: Sequence[int]) -> list[int] | None:
        """Return the classes of the samples at `indices`, if they have no other samples."""
        labels = torch.tensor(self.train_set.labels)
        classes = labels[list(indices)].unique()
        return classes.tolist() if torch.isin(labels, classes).sum() == len(indices) else None

    def tune_method(self, method: Method, indices: Sequence[int], scenario: Scenario) -> Method:
        """Return `method` with the best settings of its grid, for the forget set at `indices`."""
        target = 0.0
        if not (scenario.tune_on and set(scenario.tune_on) <= set(self.data.classes)):
            target = compute_accuracy(self.train_references(indices, 1)[0].eval(), Subset(self.train_set, indices))
        options = {"samples": indices, "target": target, **self.method_options}
        return tune(method, self.original, self.train_set, self.test_set, **options)

    def run_sequence(self, class_names: Sequence[str], entry: BenchmarkEntry) -> dict[str, Any]:
        """Erase one class per request, and record the test accuracy on the retained classes after each."""
        model = self.get_initial_model(entry).eval()
        erased_indices, erased_classes, costs = list[int](), list[int](), list[RequestCost]()

        def evaluate_model(data: Data, excluded_classes: Sequence[int] = ()) -> float:
            with self.use_precision():
                return compute_accuracy(model, data, excluded_classes)

        curve = [evaluate_model(self.test_set)]
        for name in class_names:
            model, cost = self.apply_request(entry, model, indices := self.data.find_indices([name]), erased_indices)
            erased_indices += indices
            erased_classes.append(self.data.classes.index(name))
            costs.append(cost)
            curve.append(evaluate_model(self.test_set, erased_classes))
        forget_accuracy = evaluate_model(Subset(self.train_set, erased_indices))
        seconds, peak_megabytes = ([cost[key] for cost in costs] for key in ("seconds", "peak_megabytes"))
        cost = {"seconds": mean(seconds), "peak_megabytes": max(peak_megabytes)}
        return {"curve": curve, "test_accuracy": curve[-1], "forget_accuracy": forget_accuracy, **cost}

    def use_precision(self) -> AbstractContextManager[None]:
        """Return a context that evaluates in the precision of the training."""
        return create_trainer(**self.method_options["trainer"]).precision_plugin.forward_context()

    def _get_retain_indices(self, forget_indices: Sequence[int]) -> list[int]:
        return sorted(set(range(len(self.train_set))) - set(forget_indices))


@contextmanager
def _measure_cost() -> Iterator[RequestCost]:
    """Time a block, and record the peak resident memory of the process or, on a GPU, the peak that torch allocates."""
    process, stop_event, is_on_gpu = psutil.Process(), threading.Event(), torch.cuda.is_initialized()
    cost, rss_samples = RequestCost(), [process.memory_info().rss]

    def poll_memory() -> None:
        while not stop_event.wait(_MEMORY_POLL_SECONDS):
            rss_samples.append(process.memory_info().rss)

    threading.Thread(target=poll_memory).start()
    if is_on_gpu:
        torch.cuda.reset_peak_memory_stats()
    start_time = time.perf_counter()
    try:
        yield cost
    finally:
        cost["seconds"] = time.perf_counter() - start_time
        stop_event.set()
    cost["peak_megabytes"] = (torch.cuda.max_memory_allocated() if is_on_gpu else max(rss_samples)) / 1e6
