"""Models whose targets are not one class per sample: one logit, several labels, regression and embeddings."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from lightning import LightningModule
from torch import Tensor, nn

from otk.data.batches import Inputs, count_samples, is_binary, map_inputs, replace_targets, unpack_batch
from otk.data.feature_cache import EncodedBatch
from otk.data.loader import BatchReader, Data
from otk.errors import OTKError
from otk.networks.calls import call_network
from otk.networks.split import Encoder, Network, join_network, split_network
from otk.tasks.base import Scorer, Task
from otk.tasks.proxied_model import ProxiedModel
from otk.tasks.training import TrainingModule
from otk.utilities.precision import cast_to_module

Loss = Callable[[Any, Any], Tensor]
"""Maps a batch's outputs and targets to its mean loss, or to one loss per sample."""


class LossModule(TrainingModule):
    """Trains a network on a function of the network and a batch."""

    def __init__(self, network: nn.Module, compute_losses: Callable[[nn.Module, Any], Tensor]) -> None:
        super().__init__(network)
        self.compute_losses = compute_losses

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self.compute_losses(self.network, batch).mean()


class ProxiedTargetModel(ProxiedModel):
    """Call it as you would the original. The logits of erased labels are masked."""

    def forward(self, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        proxy, network = self.proxy, self.encoder.get_submodule("network")
        if args or kwargs:
            output = self.head(network(*(args if inputs is None else (inputs, *args)), **kwargs))
        else:
            output = self.head(call_network(network, inputs))
        if not (self.switch and proxy.erased_classes):
            return output
        if isinstance(output, Mapping):
            return type(output)(logits=proxy.mask_logits(output["logits"]))  # type: ignore[call-arg]
        return (proxy.mask_logits(output[0]),) if isinstance(output, tuple) else proxy.mask_logits(output)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        return Encoder(self)(unpack_batch(batch)[0])

    def compute_batch_metrics(self, batch: Any) -> dict[str, Tensor]:
        task: Any = _TASK_TYPES[self.proxy.metadata.task]()
        return task.compute_metrics(self, batch)


class TargetTask(Task):
    """The network stays whole. The classes are its outputs."""

    network_type, proxied_model_type, training_module_type = object, ProxiedTargetModel, TrainingModule

    def find_head(self, net: Any, data: Data, optional: bool) -> list[int] | None:
        return None if isinstance(net, tuple | list) else []

    def split_network(self, net: Network, layers: Sequence[int] | None) -> tuple[nn.Module, nn.Module]:
        return split_network(net, layers)

    def join_network(self, model: ProxiedModel) -> Network:
        return join_network(model.encoder, model.head, model.proxy.metadata.head_layers)

    def encode_batch(self, encoder: nn.Module, inputs: Inputs, batch: EncodedBatch, is_request: bool) -> EncodedBatch:
        return EncodedBatch([], batch.labels[:0])

    def create_purge_module(self, network: nn.Module, loss: Loss | None) -> LightningModule:
        return LossModule(network, partial(self.compute_losses, loss=loss))

    def compute_losses(self, network: nn.Module, batch: Any, loss: Loss | None, per_sample: bool = False) -> Tensor:
        """Return the loss of a batch: in any shape, or with `per_sample` one value for each sample."""
        if loss is None:
            raise OTKError("This model was attached with `loss`, and no file stores code. Pass `loss` again.")
        inputs, targets = unpack_batch(batch)
        outputs, targets = call_network(network, inputs), map_inputs(partial(cast_to_module, module=network), targets)
        outputs, count = (
            outputs.get("logits", outputs) if isinstance(outputs, Mapping) else outputs,
            count_samples(inputs),
        )
        values = loss(outputs, targets)
        if not per_sample:
            return values
        if values.shape[:1] != (count,):
            rows = (map_inputs(lambda tensor, i=i: tensor[i : i + 1], (outputs, targets)) for i in range(count))  # type: ignore[misc]
            values = torch.stack([loss(*row).mean() for row in rows])
        return values.reshape(count, -1).float().mean(1)


class BinaryLabels(TargetTask):
    """Each output is the logit of one label, and each target is 0 or 1."""

    name, has_class_outputs = "labels", True

    def count_outputs(self, encoder: nn.Module, head: nn.Module, data: Data) -> int:
        return _compute_binary_logits(nn.Sequential(encoder, head), BatchReader(data).read_first_batch())[0].shape[1]

    def compute_losses(self, network: nn.Module, batch: Any, loss: Loss | None, per_sample: bool = False) -> Tensor:
        if loss is not None:
            return super().compute_losses(network, batch, loss, per_sample)
        return F.binary_cross_entropy_with_logits(*_compute_binary_logits(network, batch), reduction="none").mean(1)

    def describe_outputs(self, outputs: Tensor, classes: Sequence[str]) -> list[dict[str, Any]]:
        return [{"probabilities": dict(zip(classes, row, strict=True))} for row in outputs.sigmoid().tolist()]

    def remove_erased_targets(self, batch: Any, erased_classes: Sequence[int]) -> Any:
        indices = torch.tensor(erased_classes, dtype=torch.int64)
        return replace_targets(batch, lambda targets: targets.index_fill(1, indices, 0)) if len(indices) else batch

    def create_scorer(self, original: nn.Module, data: Data, erased_classes: Sequence[int], loss: Any) -> Scorer:
        return partial(_compute_jaccard_index, erased_classes=erased_classes)

    def compute_metrics(self, model: ProxiedModel, batch: Any) -> dict[str, Tensor]:
        """Return what the Trainer's loops log."""
        return {"accuracy": _compute_jaccard_index(model, batch, model.erased_classes).mean()}


class CustomLoss(TargetTask):
    """Only the user's `loss` interprets the outputs and targets."""

    name = "loss"

    def count_outputs(self, encoder: nn.Module, head: nn.Module, data: Data) -> int:
        return 1

    def require_erasable(self, classes: Sequence[int]) -> None:
        if classes:
            raise OTKError("A model that was attached with `loss` has no classes. Name `ids`, `subjects` or `samples`.")

    def create_scorer(self, original: nn.Module, data: Data, erased_classes: Sequence[int], loss: Any) -> Scorer:
        """The score is 1 - loss / chance, where chance is the original's loss with the targets in another order."""
        chance_losses = []
        for batch in BatchReader(data).iterate_batches():
            inputs, targets = unpack_batch(batch)
            order = torch.randperm(count_samples(inputs), generator=torch.Generator().manual_seed(0))
            shuffled = inputs, map_inputs(lambda tensor, order=order: tensor[order], targets)  # type: ignore[misc]
            chance_losses.append(self.compute_losses(original, shuffled, loss, per_sample=True))
        chance = float(torch.cat(chance_losses).abs().mean().clamp(min=1e-12))
        return lambda network, batch: 1 - self.compute_losses(network, batch, loss, per_sample=True) / chance

    def compute_metrics(self, model: ProxiedModel, batch: Any) -> dict[str, Tensor]:
        """Return what the Trainer's loops log."""
        return {"loss": self.compute_losses(model, batch, model.loss).mean()}


_TASK_TYPES = {task_type.name: task_type for task_type in (BinaryLabels, CustomLoss)}


def _compute_binary_logits(network: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    inputs, targets = unpack_batch(batch)
    logits = Encoder(network)(inputs).float()
    if (
        not isinstance(targets, Tensor)
        or targets.numel() != logits.numel()
        or (targets.is_cpu and not is_binary(targets))
    ):
        raise OTKError(f"The labels must be 0 or 1 for each of the {logits.shape[1]} outputs. Otherwise pass `loss`.")
    return logits, targets.to(logits).view_as(logits)


def _compute_jaccard_index(network: nn.Module, batch: Any, erased_classes: Sequence[int]) -> Tensor:
    """Compare the sets of predicted and true labels, among the retained ones. For one logit this is the accuracy."""
    logits, targets = _compute_binary_logits(network, batch)
    is_retained = torch.ones(logits.shape[1], dtype=torch.bool).index_fill(
        0, torch.tensor(erased_classes).long(), False
    )
    predicted, expected = (mask & is_retained.to(logits.device) for mask in (logits > 0, targets > 0))
    return ((predicted & expected).sum(1) / (predicted | expected).sum(1)).nan_to_num(1) * ~logits.isnan().any(1)
