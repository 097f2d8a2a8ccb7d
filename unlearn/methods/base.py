"""The interface of a method that edits weights."""

import inspect
import time
from abc import ABCMeta, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from lightning import LightningModule
from lightning.fabric.plugins import TorchCheckpointIO
from torch import Tensor, nn

from otk.data.batches import Inputs
from otk.data.loader import Data
from otk.errors import OTKError
from otk.networks.split import Network, insert_projection
from otk.tasks.training import create_checkpoint, unwrap_network
from otk.unlearn.methods.job import Job, sample_indices
from otk.unlearn.request import Classes
from otk.utilities.devices import get_device

Access = Literal["weights", "recipe", "retained data", "forget data", "labels"]
_MIN_SUBSAMPLE_COUNT = 500


@dataclass(frozen=True)
class Unlearned:
    """The result of a method. It claims no erasure: audit it."""

    edited: nn.Module = field(repr=False)
    """A network of the original's architecture."""
    projection: Tensor | None = field(repr=False)
    """If the method projects the features: the matrix, which `edited` has folded into its head."""
    head_layer: int | None = field(repr=False)
    retained: Tensor = field(repr=False)
    """The indices of the retained training samples. Pass only these samples to a further request."""
    seconds: float

    @property
    def model(self) -> nn.Module:
        """The unlearned model, with `projection` applied to its features."""
        if self.projection is None or self.head_layer is None:
            return self.edited
        return insert_projection(self.edited, self.head_layer, self.projection)

    def save(self, path: str | Path) -> None:
        """Write a checkpoint that `--model.weights` and `otk audit` read."""
        spec = getattr(self.edited, "spec", None)
        checkpoint = {"state_dict": self.edited.state_dict(), "otk": {"spec": spec.to_dict() if spec else {}}}
        if isinstance(unwrap_network(self.edited), LightningModule):  # the user's own class, which then loads it
            checkpoint = create_checkpoint(self.edited, None, spec)
        if self.projection is not None:
            checkpoint["otk_projection"] = {"layer": self.head_layer, "projection": self.projection}
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        TorchCheckpointIO().save_checkpoint(checkpoint, path)  # atomically


class _MethodMeta(ABCMeta):
    """Records which settings the caller omitted: a value alone cannot tell a default from an equal argument."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        method = super().__call__(*args, **kwargs)
        values = {name: getattr(method, name) for name in method.grid}
        if method._implicit is None:
            arguments = inspect.signature(method.__init__).bind(*args, **kwargs).arguments
            names = values.keys() - arguments.keys() - kwargs.keys()
        else:  # dataclasses.replace passes every field, so only those that it changes become explicit
            names = {name for name, value in method._implicit.items() if values[name] == value}
        object.__setattr__(method, "_implicit", {name: values[name] for name in names})
        return method

    @property
    def __signature__(cls) -> inspect.Signature:
        """The signature of the constructor, which `__call__` would hide from `help` and editors."""
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        return signature.replace(parameters=list(signature.parameters.values())[1:])


@dataclass(frozen=True, kw_only=True)
class Method(metaclass=_MethodMeta):
    """Subclass it as a frozen dataclass whose fields are the settings, and implement `edit`."""

    subsample: float = 1.0
    """Use this fraction of the forget set and of the retain set, but at least 500 samples of each."""
    cache: Path | None = field(default=None, repr=False)
    """A directory that caches importances and the original's outputs for later calls on the same weights and data."""
    _implicit: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)
    """The settings of `grid` that the caller omitted, with their values."""

    access: ClassVar[tuple[Access, ...]]
    job_type: ClassVar[type[Job]] = Job
    classes_only: ClassVar[bool] = False
    """Whether it supports only requests for whole classes."""
    grid: ClassVar[Mapping[str, Sequence[Any]]] = {}
    """The values of its sensitive settings that `tune` tries."""

    def get_search_grid(self) -> dict[str, Sequence[Any]]:
        """Return `grid` without the settings that were passed explicitly."""
        return {name: values for name, values in self.grid.items() if name in (self._implicit or ())}

    @abstractmethod
    def edit(self, job: Job) -> None:
        """Modify `job.net`, which is a copy of the original."""

    @torch.inference_mode(False)
    def __call__(
        self,
        net: Network,
        train_data: Data,
        classes: Classes | None = None,
        samples: Data | Sequence[int] | Tensor | None = None,
        *,
        seed: int = 0,
        trainer: Mapping[str, Any] | None = None,
    ) -> Unlearned:
        """Unlearn on a copy of `net`.

        Args:
            net: A classifier, a pair (encoder, head), or for their methods a `LanguageModel`. It is not changed.
            train_data: All of its training data, as a map-style Dataset or DataLoader without augmentation.
            classes: The classes to forget, as indices or names.
            samples: The samples to forget, as data or as indices into `train_data`.
            seed: The seed of the random number generators.
            trainer: Arguments for Lightning's Trainer, such as devices, precision and logger.
        """
        if not 0 < self.subsample <= 1:
            raise OTKError(f"`subsample` must be in (0, 1], but is {self.subsample}.")
        with torch.random.fork_rng(), torch.enable_grad():
            needs_retained_data = "retained data" in self.access
            job = self.job_type(net, train_data, classes, samples, trainer or {}, self.cache, needs_retained_data)
            frozen_values = {p: p.detach().clone() for p in job.net.parameters() if not p.requires_grad}
            retain_indices, device = job.retain_indices, get_device(job.net)
            if self.classes_only and not job.is_class_request:
                raise OTKError(f"{type(self).__name__} erases only whole classes, but the request has part of a class.")
            torch.manual_seed(seed)
            job.forget_indices, job.retain_indices = (
                sample_indices(indices, max(_MIN_SUBSAMPLE_COUNT, round(self.subsample * len(indices))))
                for indices in (job.forget_indices, job.retain_indices)
            )
            start_time = time.perf_counter()
            self.edit(job)
            seconds = time.perf_counter() - start_time
        for parameter, value in frozen_values.items():  # some methods write to the weights without an optimizer
            parameter.detach().copy_(value)
        edited = job.net.eval().to(device)
        edited.zero_grad()
        if not all(value.isfinite().all() for value in edited.state_dict().values() if isinstance(value, Tensor)):
            raise OTKError(f"{self} diverged: the weights are not finite. Decrease its step size or noise scale.")
        head_index = None if job.projection is None else job.head_index
        return Unlearned(edited, job.projection, head_index, retain_indices, seconds)


def compute_kl_divergence(teacher_logits: Tensor, student_logits: Tensor, temperature: float) -> Tensor:
    """Return the batch mean of KL(teacher ‖ student), with both logits divided by `temperature`."""
    teacher, student = ((logits.float() / temperature).log_softmax(1) for logits in (teacher_logits, student_logits))
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def require_float_inputs(method: Method, inputs: Inputs) -> Tensor:
    """Reject inputs, such as texts, to which `method` cannot add noise."""
    if not (isinstance(inputs, Tensor) and inputs.is_floating_point()):
        raise OTKError(f"{type(method).__name__} requires inputs that are floating-point tensors.")
    return inputs


def find_convolutions(method: Method, net: nn.Module) -> list[nn.Conv2d]:
    """Return the layers that `method` edits, or reject a network without any."""
    if not (
        layers := [layer for layer in net.modules() if isinstance(layer, nn.Conv2d) and layer.weight.requires_grad]
    ):
        raise OTKError(f"{type(method).__name__} edits trainable nn.Conv2d layers, and {type(net).__name__} has none.")
    return layers
