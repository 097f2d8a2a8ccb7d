"""The interface behind which tasks differ. Attaching, requests and the proxy file are the same for all of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch.nn.functional as F
from lightning import LightningModule
from torch import Tensor, nn

from otk.data.batches import Inputs
from otk.data.feature_cache import EncodedBatch, FeatureCache
from otk.data.identities import SampleScanner
from otk.data.loader import Data
from otk.data.manifests import read_samples, read_subjects, read_texts
from otk.errors import OTKError
from otk.networks.spec import NetworkSpec
from otk.networks.split import forward_in_chunks
from otk.proxy.base import Head, Proxy
from otk.tasks.proxied_model import ProxiedModel
from otk.tasks.request_samples import ForgetSet
from otk.tasks.training import TrainingModule
from otk.utilities.distributed import DistributedContext

Scorer = Callable[[nn.Module, Any], Tensor]
"""Maps a network and a batch to each sample's accuracy, or to a score on that scale."""


class Task(ABC):
    """Where the proxy is inserted, what one row of features is, and which modules train and serve the network."""

    name: ClassVar[str]
    """Stored in proxy files."""
    network_type: ClassVar[type]
    training_module_type: ClassVar[type[TrainingModule]]
    proxied_model_type: ClassVar[type[ProxiedModel]]
    row_name: ClassVar[str] = "sample"
    """What a receipt calls one row of features."""
    takes_text: ClassVar[bool] = False
    predicts_classes: ClassVar[bool] = False
    has_class_outputs: ClassVar[bool] = False
    """Whether the model has one output per class."""
    recalls_samples: ClassVar[bool] = False
    """Whether reproducing retained training samples is the model's purpose, so that a purge must train on all."""

    def find_head(self, net: Any, data: Data, optional: bool) -> list[int] | None:
        """Return the `layers` for `split_network`. If the head is `optional`, the network may be an encoder alone."""
        return []

    @abstractmethod
    def split_network(self, net: Any, layers: Sequence[int] | None) -> tuple[nn.Module, nn.Module]:
        """Return frozen copies of the encoder and the head, between which the proxy is inserted."""

    @abstractmethod
    def join_network(self, model: ProxiedModel) -> Any:
        """Return a trainable copy of the network that `model` was split from."""

    def prepare_data(self, data: Data, classes: Sequence[str] | None = None) -> Data:
        """Return the user's data, in the same order, in the form that the task reads. `classes` are the model's."""
        return data

    def create_background_data(self, encoder: nn.Module, data: Data) -> Sequence[Data]:
        """Return data that attach reads besides the user's, as examples of inputs of no class."""
        return ()

    def encode_variants(self, encoder: nn.Module, data: Data, digests: Sequence[bytes]) -> EncodedBatch | None:
        """Encode transformed copies of some samples, which the proxy should treat as it does the samples."""
        return None

    def index_subjects(self, encoder: nn.Module, scanner: SampleScanner, key: str) -> dict[str, Any]:
        """Return the proxy's fields that block a subject without its samples."""
        return {}

    def retain_subjects(self, previous: Proxy, subjects: Tensor) -> dict[str, Any]:
        """Return those fields from an earlier proxy, for the subjects with these hashes alone."""
        return {}

    def encode_batch(self, encoder: nn.Module, inputs: Inputs, batch: EncodedBatch, is_request: bool) -> EncodedBatch:
        """Add the features to `batch`, which holds the digests and labels of `inputs`."""
        return batch._replace(features=forward_in_chunks(encoder, inputs))

    def list_rows(self, encoder: nn.Module, inputs: Inputs, batch: EncodedBatch, is_request: bool) -> EncodedBatch:
        """Like `encode_batch`, for data of a single class, where the features may be left out."""
        return self.encode_batch(encoder, inputs, batch, is_request)

    def count_classes(self, head: Head, feature_width: int) -> int | None:
        """Return the number of classes, if the head determines it."""
        return None

    def count_outputs(self, encoder: nn.Module, head: nn.Module, data: Data) -> int | None:
        """Return the number of classes, if it is known without the samples' labels."""
        return None

    @abstractmethod
    def create_purge_module(self, network: nn.Module, loss: Any) -> LightningModule:
        """Return a module that trains `network`, which has no training step of its own."""

    def resolve_initial(self, network: nn.Module, initial: Any, spec: NetworkSpec | None) -> Any:
        """Return the network or the file that `network` was fine-tuned from, given a purge's argument `initial`."""
        return initial

    def remove_erased_targets(self, batch: Any, erased_classes: Sequence[int]) -> Any:
        """Remove from a batch of retained samples what they tell of the erased classes."""
        return batch

    @abstractmethod
    def create_scorer(self, original: nn.Module, data: Data, erased_classes: Sequence[int], loss: Any) -> Scorer:
        """Return how a purge's check scores samples. A score that needs a scale takes it from `original` on `data`."""

    def describe_outputs(self, outputs: Tensor, classes: Sequence[str]) -> list[dict[str, Any]]:
        """Return each row of `outputs` as a prediction, in values for JSON."""
        return [{"outputs": row} for row in outputs.tolist()]

    def check_accuracy(self, head: Head, cache: FeatureCache, context: DistributedContext) -> None:  # noqa: B027
        """Warn if the model does not seem to have been trained on the data in `cache`."""

    def resolve_class_names(self, names: list[str]) -> list[str]:
        """Validate or complete the class names that the data or the user gave."""
        return names

    def require_erasable(self, classes: Sequence[int]) -> None:  # noqa: B027
        """Refuse a request for a class that the model cannot do without."""

    def compute_consistency_loss(self, expected: Tensor, actual: Tensor) -> Tensor:
        """Return the post-training loss between the head's outputs without and with the codebook."""
        return F.kl_div(actual.log_softmax(1), expected.log_softmax(1), reduction="batchmean", log_target=True)

    def read_samples(self, spec: NetworkSpec, forget_set: ForgetSet, is_request: bool) -> list[Any]:
        """Return the images or texts that `forget_set` names. If `is_request`, no file in a directory is skipped."""
        if forget_set.attributes:
            raise OTKError(f"Only a language model's samples have attributes, but got {list(forget_set.attributes)}.")
        paths, manifest = forget_set.samples, forget_set.manifest
        items = read_texts(paths) if spec.takes_text else read_samples(paths, is_request)
        return [*items, *(read_subjects(manifest, forget_set.subjects, spec.takes_text) if manifest else [])]
