"""The interface that the proxies of all modes implement."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from otk.data.feature_cache import EncodedBatch, FeatureCache
from otk.data.identities import Names, SampleScanner
from otk.data.loader import BatchReader
from otk.errors import OTKError, create_unknown_name_error
from otk.proxy.config import ModelMetadata, Settings
from otk.proxy.history import Entry, History
from otk.proxy.ledger import UNMATCHED_LABEL, Tombstones, find_unpurged
from otk.proxy.sample_index import SampleIndex, isin_sorted
from otk.proxy.sample_ledger import SampleLedger, SampleRows
from otk.utilities.distributed import DistributedContext

Head = Callable[[Tensor], Tensor]
_PROXY_TYPES: dict[tuple[str, str], type["Proxy"]] = {}


@dataclass(frozen=True)
class FitInputs:
    """What `Proxy.fit` may use."""

    cache: FeatureCache
    """The features and labels of this rank's shard. Its `device` is the model's, if that has float64."""
    digests: list[bytes]
    """The content hashes of the samples of all ranks."""
    head: Head
    consistency_loss: Callable[[Tensor, Tensor], Tensor]
    """The task's distance between the head's expected and actual output."""
    context: DistributedContext
    secret_generator: torch.Generator
    """For noise that the proxy file must not help to predict."""
    encode_variants: Callable[[], EncodedBatch | None]
    """The task's `encode_variants` on the whole data. Call it on one rank."""
    is_rounded: bool = False
    """Whether the features come from mixed precision, so that a request cannot reproduce them."""


class InferenceTables(nn.Module):
    """Holds tensors as buffers that follow the model's device, keep their dtype, and stay out of its state dict."""

    def __init__(self, **tables: Tensor | nn.Module | None) -> None:
        super().__init__()
        for name, table in tables.items():
            if isinstance(table, Tensor):
                self.register_buffer(name, table.contiguous(), persistent=False)
            else:
                setattr(self, name, table)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(lambda table: table.to(fn(table.new_empty(0)).device), recurse)


@dataclass(eq=False, repr=False, kw_only=True)
class Proxy(nn.Module, ABC):
    """The editable layer between a frozen encoder and a frozen head.

    Its fields are the stored state. They stay on the CPU in their own precision, and inference reads only the buffers
    that `build_tables` derives from them. A proxy is never edited in place: a request returns a new one, so that a
    failure changes nothing and a prediction sees one state throughout.

    A subclass registers a mode with `class MyProxy(Proxy, mode="my_mode")`, and `task=` unless it is for classifiers.
    """

    settings: Settings
    metadata: ModelMetadata
    sample_index: SampleIndex
    tombstones: Tombstones
    ledger: SampleLedger
    history: History
    """The receipts of all requests, purges and additions, oldest first."""

    replaces_head: ClassVar[bool] = False
    """Whether it fits its own head. All that the model learned from the data is then in the proxy."""
    has_statistics: ClassVar[bool] = True
    """Whether it sums the samples' features by class. Otherwise their labels are not read."""
    masks_erased_classes: ClassVar[bool] = True
    """Whether the output switch applies."""
    min_class_count: ClassVar[int] = 2
    allows_mixed_precision: ClassVar[bool] = False
    """Whether a subtraction stays right if it lacks the rounding errors that the features had at attach."""

    def __init_subclass__(cls, mode: str | None = None, task: str = "classes") -> None:
        super().__init_subclass__()
        if mode:
            _PROXY_TYPES[task, mode] = cls

    def __post_init__(self) -> None:
        super().__init__()
        self.history = self.history if isinstance(self.history, History) else History(self.history)
        self.training = False
        self.tables: Any = None
        self.output_switch: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        # A field is never a parameter or a submodule, and nn.Module's checks would take a tenth of a request's time.
        (object if name in self.__dataclass_fields__ else nn.Module).__setattr__(self, name, value)

    @classmethod
    @abstractmethod
    def fit(cls, inputs: FitInputs, **fields: Any) -> Self:
        """Build the proxy, identically on every rank. `fields` holds the fields of `Proxy` itself."""

    @abstractmethod
    def forward(self, features: Tensor, head: Head) -> Tensor:
        """Map the encoder's float32 features to those that the head receives."""

    @abstractmethod
    def subtract_samples(self, sample_index: SampleIndex, features: Tensor, labels: Tensor) -> Self:
        """Return a proxy for `sample_index`, which lacks these samples and all others of its erased classes."""

    def compute_logits(self, features: Tensor, head: Head) -> Tensor:
        """Map the result of `forward` to the model's output, before the output switch."""
        return head(features)

    def build_tables(self, head: Head) -> InferenceTables | None:
        """Derive from the fields, on the CPU, what `forward` reads from `self.tables`."""
        return None

    def prepare_inference(self, head: Head) -> None:
        """Register the buffers for inference."""
        self.tables = self.build_tables(head)
        is_active = self.masks_erased_classes and self.erased_classes
        self.output_switch = InferenceTables(mask=self.sample_index.erased_class_mask if is_active else None)

    def drop_erased_logits(self) -> None:
        """Adapt the buffers, in place, to a head that has lost the rows of the erased classes."""

    def mask_logits(self, logits: Tensor) -> Tensor:
        """Give the erased classes the lowest finite logit. Unlike -inf, it does not make entropies NaN."""
        mask = self.output_switch.mask
        return logits if mask is None else logits.masked_fill(mask.to(logits.device), torch.finfo(logits.dtype).min)

    def get_token_masks(self) -> dict[str, Tensor]:
        """Return masks over the codebook tokens by name, for receipts and `otk inspect` to count."""
        return {}

    @cached_property
    def erased_classes(self) -> list[int]:
        """The classes that were requested, or have lost all of their samples."""
        return self.sample_index.erased_class_mask.nonzero().flatten().tolist()

    @property
    def unpurged_requests(self) -> list[Entry]:
        """The receipts of the requests that await a purge."""
        return find_unpurged(self.history, self.replaces_head)

    def create_scanner(
        self, reader: BatchReader, ids: Names | None = None, subjects: Names | None = None
    ) -> SampleScanner:
        """Return a scanner that reads samples as attach did."""
        return SampleScanner(reader, ids, subjects, self.has_statistics)

    def read_samples(self, reader: BatchReader, ids: Names | None = None, subjects: Names | None = None) -> SampleRows:
        """Identify all samples under this proxy's key, without running a model."""
        (scanner := self.create_scanner(reader, ids, subjects)).scan_once()
        return SampleRows.from_scanner(self.sample_index.key, scanner)

    def append_receipt(self, entry: Entry, history: History | None = None) -> Self:
        """Return this state with `entry` after its history, or after `history`. It shares the buffers."""
        proxy = copy.copy(self)
        proxy.history = (self.history if history is None else history).append_receipt(entry, self.sample_index.key)
        return proxy

    def replace_ledger(self, ledger: SampleLedger) -> Self:
        """Return this state with another ledger. It shares the buffers."""
        proxy = copy.copy(self)
        proxy.ledger = ledger
        return proxy

    def includes_erasures(self, other: "Proxy") -> bool:
        """Whether this proxy can replace `other` without restoring erased data."""
        if self.history.starts_with(len(other.history), other.history):
            return True
        index, other_index = self.sample_index, other.sample_index
        if any(entry not in self.history.purges for entry in other.history.purges):
            return False
        if index.key == other_index.key:
            has_tombstones = isin_sorted(other.tombstones.fingerprints, self.tombstones.fingerprints).all()
            is_covered = bool(has_tombstones and isin_sorted(index.fingerprints, other_index.fingerprints).all())
            is_covered = is_covered and self.ledger.includes_erasures(other.ledger)
            required_mask = other_index.erased_class_mask
        else:  # fingerprints under two keys are not comparable, so each class that lost samples must be erased
            is_covered = UNMATCHED_LABEL not in other.tombstones.labels and not other.ledger.has_named_requests
            required_mask = other_index.erased_class_mask | (other_index.counts < other_index.initial_counts)
        required_names = {other.metadata.classes[label] for label in required_mask.nonzero().flatten().tolist()}
        return is_covered and required_names <= {self.metadata.classes[label] for label in self.erased_classes}


def get_proxy_type(mode: str, task: str = "classes") -> type[Proxy]:
    """Return the registered proxy class for a mode and the name of a task."""
    if (task, mode) in _PROXY_TYPES:
        return _PROXY_TYPES[task, mode]
    modes = [known_mode for known_task, known_mode in _PROXY_TYPES if known_task == task]
    if any(mode == known_mode for _, known_mode in _PROXY_TYPES):
        raise OTKError(f"The task {task!r} supports `mode` {' or '.join(map(repr, modes))}, not {mode!r}.")
    raise create_unknown_name_error("mode", mode, modes)
