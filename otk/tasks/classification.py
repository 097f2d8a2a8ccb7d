"""The proxy is inserted before a classifier's last layer."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn

from otk.data.batches import unpack_labeled_batch
from otk.data.feature_cache import FeatureCache
from otk.data.loader import BatchReader, Data
from otk.errors import OTKError
from otk.networks.split import Encoder, Network, find_head, forward_in_chunks, join_network, split_network
from otk.proxy.base import Head
from otk.tasks.base import Scorer, Task
from otk.tasks.classifier import Classifier, ProxiedClassifier
from otk.tasks.proxied_model import ProxiedModel
from otk.utilities.distributed import DistributedContext


class Classification(Task):
    """Any network that is of no other task is a classifier."""

    name, network_type, predicts_classes, has_class_outputs = "classes", object, True, True
    training_module_type, proxied_model_type = Classifier, ProxiedClassifier

    def find_head(self, net: Network, data: Data, optional: bool) -> list[int] | None:
        if isinstance(net, tuple | list) and net[-1] is None and not optional:
            raise OTKError('The head is None, but only mode="exact" can do without a head.')
        return find_head(net, BatchReader(data).read_first_inputs(), optional)

    def split_network(self, net: Network, layers: Sequence[int] | None) -> tuple[nn.Module, nn.Module]:
        return split_network(net, layers)

    def join_network(self, model: ProxiedModel) -> Network:
        return join_network(model.encoder, model.head, model.proxy.metadata.head_layers)

    def create_purge_module(self, network: nn.Module, loss: Any) -> LightningModule:
        if loss is not None:
            raise OTKError("`loss` is for a model that was attached with one. Give a classifier a `training_step`.")
        return Classifier(network)

    def create_scorer(self, original: nn.Module, data: Data, erased_classes: Sequence[int], loss: Any) -> Scorer:
        def mark_correct(network: nn.Module, batch: Any) -> Tensor:
            """Classify among the retained classes. An output that is not finite counts as wrong."""
            inputs, labels = unpack_labeled_batch(batch)
            logits = forward_in_chunks(Encoder(network), inputs).float()
            is_finite = logits.isfinite().all(1)
            logits[:, list(erased_classes)] = -torch.inf
            return (logits.argmax(1) == labels.to(logits.device)) & is_finite

        return mark_correct

    def describe_outputs(self, outputs: Tensor, classes: Sequence[str]) -> list[dict[str, Any]]:
        rows = zip(*(column.tolist() for column in outputs.softmax(1).max(1)), strict=True)
        return [{"class": classes[index], "probability": probability} for probability, index in rows]

    def count_classes(self, head: Head, feature_width: int) -> int:
        try:
            return head(torch.zeros(2, feature_width)).shape[1]
        except RuntimeError as error:
            raise OTKError(f"The head does not take the encoder's {feature_width} features: {error}") from error

    def check_accuracy(self, head: Head, cache: FeatureCache, context: DistributedContext) -> None:
        def find_correct() -> Tensor:
            indices = torch.arange(0, len(cache), 1 + len(cache) // 4096)
            features = cache.select_rows(indices, cache.device)
            return head(features).argmax(1).cpu() == cache.labels[indices] if len(indices) else indices

        accuracy = float(torch.cat(context.gather_results(find_correct)).float().mean())
        if accuracy < 0.5 and context.rank == 0:
            warnings.warn(
                f"The model is right on only {accuracy:.0%} of its training data. Check that the preprocessing and "
                "the order of the classes are those that it was trained with.",
                stacklevel=5,
            )
