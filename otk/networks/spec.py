"""Name a network, its weights and its preprocessing once, and build them wherever they are needed."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import nn

from otk.data.images import Preprocessing
from otk.errors import OTKError
from otk.networks.checkpoint import load_weights, read_checkpoint
from otk.networks.image_classifiers import BuildArguments
from otk.networks.provenance import register_published_weights
from otk.networks.registry import USER_CODE, resolve_network
from otk.networks.split import find_affine_layers, insert_projection
from otk.networks.user_code import is_module_class, names_code, read_hyperparameters
from otk.utilities.precision import full_precision


@dataclass(frozen=True)
class NetworkSpec:
    """A network and its preprocessing. Checkpoints of `otk fit` and proxy files carry one.

    Args:
        network: A timm name (resnet18), torchvision/NAME, transformers/ID_OR_PATH, text/ID_OR_PATH,
            text_classifier/ID_OR_PATH, small_cnn,
            cifar/resnet18 (a timm ResNet with the stem for 32 pixels), lm/ID_OR_PATH, vqvae, vqgan, or your own
            package.module:function, which is called with num_classes, or package.module:LightningModuleClass.
        weights: A state dict, safetensors file or Lightning checkpoint.
        pretrained: Start from the network's published weights.
        backbone: Start from a checkpoint of this network for other classes, without its head.
        options: Further arguments for the network's constructor.
        classes: Class names in the order of the outputs. Default: those of the data.
        image_size: Side of the input in pixels. Default: the network's published size and crop.
        mean: Mean of each channel. Default: the network's published one.
        std: Standard deviation of each channel. Default: the network's published one.
        crop: Scale the shorter side to image_size / crop, and crop the center.
        squeeze: With crop, scale both sides to image_size / crop, regardless of the aspect ratio.
        interpolation: The resampling filter for resizing.
        seed: Seed of the initial weights, so that a reference model has the same initialization as the original.
    """

    network: str | None = None
    weights: Path | None = None
    pretrained: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    classes: list[str] | None = None
    image_size: int | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    crop: float | None = None
    interpolation: Literal["bilinear", "bicubic"] | None = None
    seed: int = 0
    backbone: str | None = None
    squeeze: bool | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", Path(self.weights) if self.weights else None)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-serializable values."""
        return asdict(self) | {"weights": self.weights and str(self.weights)}

    def merge_defaults(self, stored: Mapping[str, Any]) -> Self:
        """Fill the unset fields from `stored`, a spec that was read from a file."""
        if self.network is None and resolve_network(stored.get("network"))[0] is USER_CODE:
            raise OTKError(
                f"The file names the network {stored['network']}, which is code, and code named by a file is never "
                f"run. If you trust it, pass --model.network {stored['network']}."
            )
        if not self.options and names_code(stored.get("options")):
            raise OTKError("The file's options name a class, and code named by a file is never run. Pass them again.")
        defaults = type(self)().to_dict()
        return type(self)(**{**stored, **{k: value for k, value in self.to_dict().items() if value != defaults[k]}})

    def merge_checkpoint_spec(self) -> Self:
        """Fill the unset fields from the spec in `weights`, if `otk fit` wrote that file."""
        if self.weights is None:
            return self
        return self.merge_defaults(read_checkpoint(self.weights).get("otk", {}).get("spec", {}) | {"weights": None})

    def build(self) -> tuple[nn.Module, Self]:
        """Return the network with its weights, and this spec with all preprocessing fields set."""
        spec = self.merge_checkpoint_spec()
        if spec.is_module_class and spec.weights:
            spec = replace(
                spec, options=read_hyperparameters(spec.network or "", read_checkpoint(spec.weights)) | spec.options
            )
        if spec.network is None or not (spec.classes or spec.is_module_class):
            raise OTKError("Set the network, as in --model.network resnet18, and pass data or --model.classes.")
        entry, name = resolve_network(spec.network)
        pretrained, channel_count = spec.pretrained and spec.weights is None, len(spec.mean or Preprocessing.mean)
        args = BuildArguments(name, spec.classes or [], pretrained, spec.options, spec.image_size, channel_count)
        try:
            with torch.random.fork_rng(devices=[]), full_precision():
                torch.default_generator.manual_seed(spec.seed)
                network, published, matches_library_transform, implied_options = entry.build(args)
        except (OSError, ImportError, AssertionError, AttributeError, KeyError, TypeError, RuntimeError) as error:
            raise OTKError(f"Cannot build the network {spec.network!r}: {error}") from error
        if not (matches_library_transform or (spec.image_size and spec.mean and spec.std)):
            raise OTKError(
                f"The published preprocessing of {spec.network} is more than a square resize, a crop and a "
                "normalization. Set --model.image_size, mean, std and crop, or attach from Python."
            )
        if spec.weights is not None:
            checkpoint = read_checkpoint(spec.weights)
            load_weights(network, checkpoint, spec.weights)
            if "otk_projection" in checkpoint:
                network = insert_projection(network, **checkpoint["otk_projection"])
        elif spec.backbone is not None:
            source, _ = NetworkSpec(weights=Path(spec.backbone)).build()
            source.set_submodule(*find_affine_layers(network)[-1])  # keeps the new head
            load_weights(network, source.state_dict(), Path(spec.backbone))
        elif entry.loads_hub_weights(args):
            register_published_weights(network)
        if entry is not USER_CODE:  # channels_last is faster, but user code may call view() on its feature maps
            network.to(memory_format=torch.channels_last)
        if spec.is_module_class and spec.image_size is None:  # its data module does the preprocessing
            return network, spec
        if spec.image_size is not None:
            published = Preprocessing(spec.image_size, published.mean, published.std)
        fields = {key: getattr(spec, key) or getattr(published, key) for key in ("crop", "interpolation")}
        fields |= {key: list(getattr(spec, key) or getattr(published, key)) for key in ("mean", "std")}
        fields["squeeze"] = published.squeeze if spec.squeeze is None else spec.squeeze
        return network, replace(spec, options={**implied_options, **spec.options}, image_size=published.size, **fields)

    @property
    def is_module_class(self) -> bool:
        """Whether `network` names the user's own LightningModule."""
        return resolve_network(self.network)[0] is USER_CODE and is_module_class(self.network or "")

    @property
    def task(self) -> str:
        """The name of the network's task: classes, language or images."""
        return resolve_network(self.network)[0].task

    @property
    def takes_text(self) -> bool:
        """Whether the inputs are texts, not images."""
        return resolve_network(self.network)[0].takes_text

    @property
    def preprocessing(self) -> Preprocessing:
        """The preprocessing of a spec that `build` returned."""
        if not (self.image_size and self.mean and self.std):
            raise OTKError("The preprocessing is unknown. Set --model.image_size, --model.mean and --model.std.")
        interpolation = self.interpolation or "bilinear"
        return Preprocessing(self.image_size, self.mean, self.std, self.crop, interpolation, bool(self.squeeze))
