"""Serve requests inside a Lightning run."""

import json
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor

from otk.data.identities import Names, SampleScanner
from otk.data.loader import BatchReader, Data
from otk.data.splits import resolve_splits
from otk.errors import OTKError
from otk.io.storage import read_proxy, save
from otk.tasks import get_task
from otk.tasks.proxied_model import ProxiedModel
from otk.unlearn.api import serve_request
from otk.unlearn.methods import Method
from otk.unlearn.pending import PendingRequests
from otk.unlearn.receipt import Receipt
from otk.unlearn.request import (
    EMPTY_REQUEST_MESSAGE,
    Classes,
    Request,
    RequestArguments,
    convert_indices,
    create_forget_mask,
    normalize_classes,
    resolve_class_indices,
)
from otk.utilities.distributed import DistributedContext
from otk.utilities.trainer import select_devices

_STEPS_BETWEEN_GATHERS = 50


class AttachingCallback(Callback):
    """Attaches a proxy when `fit` ends, and then calls `Erasure.apply_pending_requests`."""


class Erasure(Callback):
    """Applies requests to the run's proxied model: the module itself, one inside it, or the one that `Attach` makes.

    Requests given here are applied before the first batch, and those from `submit` before the next one. With
    several processes, submitted requests wait for the next 50th training step or an epoch boundary, where all
    ranks synchronize. Receipts are logged, and kept in `receipts`.
    """

    def __init__(
        self,
        classes: Sequence[int | str] | None = None,
        samples: Any = None,
        path: str | Path | None = None,
        method: Method | None = None,
        train_data: Any = None,
        reference: str | None = None,
        ids: Names | None = None,
        subjects: Names | None = None,
    ) -> None:
        """Take the first request, if there is one.

        Args:
            classes: Indices or names.
            samples: A Dataset or DataLoader of (input, label).
            path: A proxy file to write after each request. A run that starts from an older state loads it.
            method: For a module without a proxy, a method whose result is loaded into the module's own weights.
                It gives no receipt, and training on the same data afterwards undoes it.
            train_data: For a method, all that the module was trained on.
            reference: Your name for the first request, as for `otk.forget`.
            ids: As for `otk.forget`.
            subjects: As for `otk.forget`.
        """
        if method is not None and train_data is None:
            raise OTKError("`method` requires `train_data`, but it is None.")
        self.method, self.train_data, self.path, self._has_edited_weights = method, train_data, path, False
        self.receipts: list[Receipt] = []
        arguments = self._normalize_request(classes, samples, reference, ids, subjects)
        self._initial_request = None if arguments.is_empty else arguments
        self._is_initial_due = False
        self._model: ProxiedModel | None = None
        self._queue: deque[RequestArguments] = deque()
        self._pending = PendingRequests()

    def submit(
        self,
        classes: Classes | None = None,
        samples: Data | None = None,
        reference: str | None = None,
        *,
        ids: Names | None = None,
        subjects: Names | None = None,
    ) -> None:
        """Queue a request, from any thread of any process. A class that the run's model lacks is refused at once."""
        if classes is not None and self._model is not None:
            classes = resolve_class_indices(classes, self._model.classes)
        if (arguments := self._normalize_request(classes, samples, reference, ids, subjects)).is_empty:
            raise OTKError(EMPTY_REQUEST_MESSAGE)
        self._queue.append(arguments)

    def _normalize_request(self, *values: Any) -> RequestArguments:
        arguments = RequestArguments(*values).normalize()
        if self.method is not None and (arguments.ids or arguments.subjects):
            raise OTKError("`method` needs classes or samples, and takes neither `ids` nor `subjects`.")
        return arguments._replace(classes=None if arguments.classes is None else normalize_classes(arguments.classes))

    def apply_pending_requests(self, trainer: Trainer, model: ProxiedModel, scanner: SampleScanner) -> list[OTKError]:
        """Apply the requests that arrived before `Attach` made the proxy, and return the errors of invalid ones."""
        self._process_queue(trainer, trainer.lightning_module)
        errors, context = [], DistributedContext.resolve(distributed=True)
        for index in range(len(self._pending.requests)):
            try:
                self._apply_request(trainer, model, self._pending.read_request(index, model, scanner, context))
            except OTKError as error:
                errors.append(error)
        return errors

    def state_dict(self) -> dict[str, Any]:
        return self._pending.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._pending = PendingRequests.from_state_dict(state_dict)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Process the requests at the start of a run, after its checkpoint is restored."""
        if (model := _find_proxied_model(pl_module)) is None or model is not self._model:
            self._model = model
            if model is not None and self.path is not None and Path(self.path).exists():
                stored = read_proxy(self.path)  # only the file has the requests that followed the last checkpoint
                if stored.sample_index.key == model.proxy.sample_index.key and stored.includes_erasures(model.proxy):
                    if stored.metadata.weights_digest != model.proxy.metadata.weights_digest:
                        raise OTKError(f"{self.path} has later weights than the run's model. Use otk.load on it.")
                    model.proxy = model.prepare_proxy(stored)
            is_deferred = model is None and trainer.state.fn != "fit" and find_callback(trainer, AttachingCallback)
            if self._initial_request and not (is_deferred or self._has_edited_weights):
                self._is_initial_due = True
        self._process_queue(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        (self._process_queue if trainer.state.fn == "fit" else self.on_fit_start)(trainer, pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if trainer.world_size == 1 or batch_idx % _STEPS_BETWEEN_GATHERS == 0:
            self._process_queue(trainer, pl_module)

    def on_validation_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if trainer.world_size == 1:  # ranks may have unequal numbers of these batches, so a collective could hang
            self._process_queue(trainer, pl_module)

    def _process_queue(self, trainer: Trainer, pl_module: LightningModule) -> None:
        context = DistributedContext.resolve(distributed=True)
        # Samples stay on the rank that has them. Every rank has the initial request, which therefore has no owner.
        own = [self._queue.popleft() for _ in range(len(self._queue))]
        requests: list[tuple[int | None, Any]] = [(None, self._initial_request)] if self._is_initial_due else []
        self._is_initial_due = False
        for rank, count in enumerate(context.gather_results(own.__len__)):
            requests += [(rank, arguments) for arguments in (own if rank == context.rank else [None] * count)]
        if not requests:
            return
        model, failure = _find_proxied_model(pl_module), None
        will_attach = trainer.state.fn == "fit" and find_callback(trainer, AttachingCallback)
        if model is None and self.method is None and not will_attach:
            raise OTKError(f"{type(pl_module).__name__} has no proxy. Use otk.attach, or fit with the Attach callback.")
        for owner, arguments in requests:
            run_on_owner = partial(context.run_on_rank, owner or 0)
            try:
                if self.method is not None:
                    request = run_on_owner(partial(self._find_samples, pl_module, arguments))
                    self._edit_weights(trainer, pl_module, self.method, *request)
                elif model is None:
                    self._pending.add_request(*run_on_owner(partial(_hash_samples, arguments)))
                elif owner is None:
                    self._apply_request(trainer, model, Request.from_arguments(model, arguments, context))
                else:
                    start_time, read_request = time.perf_counter(), partial(Request.from_arguments, model, arguments)
                    encoded = run_on_owner(partial(read_request, DistributedContext()))
                    self._apply_request(trainer, model, replace(encoded, start_time=start_time))
            except OTKError as error:  # an invalid request must not discard the others
                failure = error
        if failure:
            raise failure

    def _find_samples(self, module: LightningModule, arguments: RequestArguments) -> tuple[Any, Tensor | None]:
        """Return the classes of a method's request, and the indices of its samples in `train_data`."""
        classes, samples, task = arguments.classes, arguments.samples, get_task(module)
        if samples is not None:
            reader = BatchReader(task.prepare_data(resolve_splits(self.train_data).train))
            labels = torch.zeros(len(reader.indices or ()), dtype=torch.int64)
            if (indices := convert_indices(samples, len(labels))) is None:
                mask = create_forget_mask(labels, [], task.prepare_data(samples), reader.compute_digests, False)
                indices = mask.nonzero().flatten()
        return classes, None if samples is None else indices

    def _edit_weights(self, trainer: Trainer, module: LightningModule, method: Method, *request: Any) -> None:
        context = DistributedContext.resolve(distributed=True)
        options = select_devices(trainer.strategy.root_device, context) | {"precision": trainer.precision}
        result = method(context.broadcast_weights(module), self.train_data, *request, trainer=options)
        module.load_state_dict(context.broadcast_weights(result.edited).state_dict())
        _log_metrics(trainer, seconds=result.seconds)
        # The next request would otherwise train on the samples that this one erased.
        self.train_data = BatchReader(self.train_data).create_subset_loader(result.retained.tolist())
        self._has_edited_weights = True

    def _apply_request(self, trainer: Trainer, model: ProxiedModel, request: Request) -> None:
        receipt = serve_request(model, request, context := DistributedContext.resolve(distributed=True))
        if (path := self.path) is not None:
            context.run_on_rank_zero(lambda: save(model, path))
        self.receipts.append(receipt)
        (rank_zero_info if receipt.ok else rank_zero_warn)(f"Erasure: {receipt.status}. {receipt.message}")
        _log_metrics(trainer, removed=receipt.removed, forgotten=receipt.check.forgotten, seconds=receipt.seconds)
        if trainer.loggers and (log_directory := trainer.log_dir) and trainer.is_global_zero:
            Path(log_directory).mkdir(parents=True, exist_ok=True)
            with Path(log_directory, "receipts.jsonl").open("a") as file:
                print(json.dumps(receipt.to_dict()), file=file)

    on_test_start = on_predict_start = on_fit_start
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_train_epoch_end = on_train_end = on_validation_end = on_test_end = on_predict_end = _process_queue


def find_callback[C: Callback](trainer: Trainer, callback_type: type[C]) -> C | None:
    """Return the Trainer's first callback of this type."""
    return next((callback for callback in vars(trainer)["callbacks"] if isinstance(callback, callback_type)), None)


def _hash_samples(arguments: RequestArguments) -> tuple[RequestArguments, list[bytes]]:
    """Return the arguments without their samples, and the digests of those."""
    if arguments.samples is None:
        return arguments, []
    (reader := BatchReader(arguments.samples)).require_repeatable()
    return arguments._replace(samples=None), reader.compute_digests()


def _log_metrics(trainer: Trainer, **metrics: float) -> None:
    for logger in trainer.loggers:
        logger.log_metrics({f"erasure/{name}": value for name, value in metrics.items()}, trainer.global_step)


def _find_proxied_model(module: LightningModule) -> ProxiedModel | None:
    models = [child for child in module.modules() if isinstance(child, ProxiedModel)]
    if len(models) > 1:
        raise OTKError(f"{type(module).__name__} holds {len(models)} proxied models. Call otk.forget on each.")
    return models[0] if models else None
