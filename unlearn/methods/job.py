"""The state and the operations that `Method.edit` works with."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from otk.data.batches import Inputs, unpack_labeled_batch
from otk.data.class_names import find_class_names
from otk.data.loader import DEFAULT_BATCH_SIZE, BatchReader, Data, create_pooled_loader
from otk.data.splits import resolve_splits
from otk.errors import OTKError
from otk.networks.split import Encoder, Network, copy_module, find_affine_layers, find_head, hash_weights
from otk.tasks import Classification, Task, get_task
from otk.tasks.proxied_model import ProxiedModel
from otk.unlearn.methods.training_loop import BatchFunction, Epoch, EpochTrainingModule
from otk.unlearn.request import Classes, convert_indices, create_forget_mask, resolve_class_indices
from otk.utilities.distributed import DistributedContext
from otk.utilities.hashing import compute_cache_key
from otk.utilities.precision import cast_to_module
from otk.utilities.trainer import create_trainer, get_trainer_options, run_on_devices

_CACHE_KEY_SAMPLE_COUNT = 32


def sample_indices(indices: Tensor, count: int) -> Tensor:
    """Sample up to `count` of `indices` with a fixed seed, and preserve their order."""
    return indices[torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))[:count].sort().values]


class Job:
    """One request, as `Method.edit` receives it. Samples are identified by their index in the training data.

    Attributes:
        net: The network to edit in place: a copy of `original_net`, in eval mode. Its frozen parameters stay so.
        forget_indices: The indices of the forget set.
        retain_indices: The indices of the retain set.
        labels: The label of every training sample.
        classes: The classes that lie entirely in the forget set.
        is_class_request: Whether the forget set contains only samples of `classes`.
        class_count: The number of logits.
        example_inputs: A small batch of inputs.
        projection: A method that folds a feature projection into `head` sets this to the matrix.
        original_net: The caller's network, which must not be modified.
        train_data: A DataLoader of all training samples.
        trainer_options: The arguments for Lightning's Trainer.
    """

    task_type: ClassVar[type[Task]] = Classification

    def __init__(
        self,
        net: Network,
        train_data: Data,
        classes: Classes | None,
        samples: Any,
        trainer_options: Mapping[str, Any],
        cache_directory: Path | None = None,
        needs_retained_data: bool = True,
    ) -> None:
        if isinstance(net, ProxiedModel):
            raise OTKError("`net` is a ProxiedModel, but a method edits a plain network. Instead, call otk.forget.")
        if not isinstance(task := get_task(net), self.task_type):
            raise OTKError(f"This method is for the task {self.task_type.name!r}, and `net` is for {task.name!r}.")
        self.original_net, self._cache_directory = net, cache_directory
        self.train_data = create_pooled_loader(train_data := task.prepare_data(resolve_splits(train_data).train))
        module = nn.Sequential(*(part for part in net if part is not None)) if isinstance(net, tuple | list) else net
        self.net: nn.Module = copy_module(module).eval()
        if not any(parameter.requires_grad for parameter in self.net.parameters()):
            self.net.requires_grad_()  # frozen as a whole, for inference
        self.projection: Tensor | None = None
        self.trainer_options = get_trainer_options(self.net, trainer_options)

        self._reader = BatchReader(self.train_data)
        self._reader.require_repeatable()
        self.example_inputs, self.labels = self._reader.read_first_inputs(), self._reader.read_labels()
        self.class_count = self.count_classes()
        if samples is not None and convert_indices(samples, len(self.labels)) is None:
            samples = task.prepare_data(samples)
        if self.labels.max() >= self.class_count:
            raise OTKError(f"The labels reach {int(self.labels.max())}, but `net` has {self.class_count} outputs.")
        class_names = find_class_names(train_data, net) or [str(index) for index in range(self.class_count)]
        requested_classes = [] if classes is None else resolve_class_indices(classes, class_names)
        forget_mask = create_forget_mask(
            self.labels, requested_classes, samples, self._reader.compute_digests, needs_retained_data
        )
        self.forget_indices, self.retain_indices = forget_mask.nonzero().flatten(), (~forget_mask).nonzero().flatten()
        forget_classes = set(self.labels[forget_mask].tolist())
        self.classes = sorted(forget_classes - set(self.labels[~forget_mask].tolist()))
        self.is_class_request = len(self.classes) == len(forget_classes)

    @torch.no_grad()
    def count_classes(self) -> int:
        """Return the value of `class_count`."""
        return self.compute_logits(self.example_inputs).shape[1]

    @property
    def all_indices(self) -> Tensor:
        """The sorted union of `forget_indices` and `retain_indices`."""
        return torch.cat([self.forget_indices, self.retain_indices]).sort().values

    @cached_property
    def head_index(self) -> int:
        """The index of `head` among the affine layers of `net`."""
        indices = find_head(self.net, self.example_inputs)
        if not indices or len(indices) > 1 or not isinstance(find_affine_layers(self.net)[indices[0]][1], nn.Linear):
            raise OTKError("This method requires that the output of `net` is the output of one nn.Linear layer.")
        return indices[0]

    @property
    def head(self) -> nn.Linear:
        """The linear layer of `net` that outputs the logits."""
        return find_affine_layers(self.net)[self.head_index][1]

    def compute_logits(self, inputs: Inputs) -> Tensor:
        """Return the logits of `net` for a batch of inputs."""
        return Encoder(self.net)(inputs)

    def compute_loss(self, inputs: Inputs, labels: Tensor) -> Tensor:
        """Return the mean cross-entropy of `net` on a batch."""
        return F.cross_entropy(self.compute_logits(inputs), labels)

    def compute_gradients(self, loss: Tensor, retain_graph: bool = False) -> tuple[Tensor, ...]:
        """Return the gradient of `loss` for each parameter of `net`, with zeros for unused and frozen ones."""
        trainable = [parameter for parameter in self.net.parameters() if parameter.requires_grad]
        gradients = iter(torch.autograd.grad(loss, trainable, retain_graph=retain_graph, materialize_grads=True))
        return tuple(next(gradients) if p.requires_grad else torch.zeros_like(p) for p in self.net.parameters())

    def create_epoch(
        self, indices: Tensor, batch_size: int, loss: BatchFunction | None = None, targets: Tensor | None = None
    ) -> Epoch:
        """Define one shuffled epoch over the samples at `indices`, which minimizes `loss(inputs, targets)`.

        `loss` defaults to `compute_loss`. `targets` has one row per index, and defaults to the labels.
        """
        targets = self.labels[indices] if targets is None else targets
        return Epoch(self._reader, indices.tolist(), targets, batch_size, loss or self.compute_loss)

    def train_network(
        self, optimizer: torch.optim.Optimizer, epochs: Sequence[Epoch], train_mode: bool = True, zero_grad: bool = True
    ) -> None:
        """Train `net` on `epochs` in order. `train_mode=False` keeps BatchNorm and dropout in eval mode."""
        if epochs:
            options = {"max_epochs": len(epochs), "max_steps": -1, "reload_dataloaders_every_n_epochs": 1}
            module = EpochTrainingModule(self.net.train(train_mode), optimizer, epochs, zero_grad)
            create_trainer(**self.trainer_options | options).fit(module)

    def read_batches(self, index_batches: Sequence[Tensor]) -> Iterator[tuple[Inputs, Tensor]]:
        """Yield `(inputs, labels)` on the device of `net` for each non-empty tensor of indices."""
        batches = self._reader.read_batches([indices.tolist() for indices in index_batches if len(indices)])
        for inputs, labels in map(unpack_labeled_batch, batches):
            inputs = cast_to_module(inputs, self.net) if isinstance(inputs, Tensor) else inputs
            yield inputs, cast_to_module(labels, self.net)

    def run_on_devices[T](self, function: Callable[[DistributedContext], T], *modules: nn.Module) -> T:
        """Call `function` with gradients in each process, with `net` and `modules` on its device in eval mode."""
        return run_on_devices(create_trainer(**self.trainer_options), torch.enable_grad()(function), self.net, *modules)

    def map_batches(self, function: BatchFunction, indices: Tensor, *modules: nn.Module) -> Tensor:
        """Concatenate `function(inputs, labels)` over the samples at `indices`, on the CPU. It may call `modules`."""

        def map_shard(context: DistributedContext) -> Tensor:
            batches = self.read_batches(
                indices.tensor_split(context.world_size)[context.rank].split(DEFAULT_BATCH_SIZE)
            )
            outputs = (function(*batch).detach() for batch in batches)
            # `list` queues all batches before the first copy synchronizes with the GPU.
            shards = context.gather_results(lambda: [output.cpu() for output in list(outputs)])
            return torch.cat([output for shard in shards for output in shard])

        return self.run_on_devices(map_shard, *modules)

    def sum_batches(
        self, function: Callable[..., Iterable[Tensor]], index_batches: Sequence[Tensor], squared: bool = False
    ) -> list[Tensor]:
        """Sum `function(inputs, labels)`, one tensor per parameter, or its square over the batches, on the CPU."""

        def sum_shard(context: DistributedContext) -> list[Tensor]:
            totals = [torch.zeros_like(parameter) for parameter in self.net.parameters()]
            for batch in self.read_batches(index_batches[context.rank :: context.world_size]):
                terms = list(function(*batch))
                torch._foreach_addcmul_(totals, terms, terms) if squared else torch._foreach_add_(totals, terms)
            return [context.all_reduce(total).cpu() for total in totals]

        return self.run_on_devices(sum_shard)

    def compute_teacher_logits(self, indices: Tensor) -> Tensor:
        """Return the current logits of `net` for the samples at `indices`, on the CPU."""
        forward = torch.no_grad()(lambda inputs, _: self.compute_logits(inputs).float())
        if self._cache_directory is None:
            return self.map_batches(forward, indices)
        all_indices = self.all_indices  # so that other requests hit the same cache entry
        (logits,) = self.load_or_compute("logits", all_indices, lambda: [self.map_batches(forward, all_indices)])
        return logits[torch.searchsorted(all_indices, indices)]

    @torch.random.fork_rng(devices=[])  # the random stream must not depend on whether the cache is hit
    def load_or_compute(self, name: str, indices: Tensor, compute: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Return `compute()`, cached in `Method.cache` by `name`, the current weights and the samples at `indices`."""
        if self._cache_directory is None:
            return compute()
        subset = self._reader.create_subset_loader(sample_indices(indices, _CACHE_KEY_SAMPLE_COUNT).tolist())
        samples = indices, self.labels[indices], BatchReader(subset).compute_digests()
        key = compute_cache_key(name, hash_weights(self.net), self.trainer_options.get("precision"), samples)
        if (path := Path(self._cache_directory, f"{key}.safetensors")).exists():
            stored = safetensors.torch.load_file(path)
            return [stored[str(index)] for index in range(len(stored))]
        tensors = compute()
        path.parent.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file({str(index): tensor.contiguous() for index, tensor in enumerate(tensors)}, path)
        return tensors
