"""Build an image classifier from timm, torchvision or transformers, with its published preprocessing."""

__lazy_modules__ = ["timm", "torchvision", "transformers"]

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import Tensor, nn

from otk.data.images import Preprocessing
from otk.errors import create_unknown_name_error
from otk.networks.checkpoint import NO_REMOTE_CODE, PRETRAINED_OPTIONS

_MAX_PREPROCESSING_ERROR = 0.02


class BuildArguments(NamedTuple):
    """The input of a network's builder."""

    name: str
    classes: Sequence[str]
    pretrained: bool
    options: dict[str, Any]
    image_size: int | None
    channel_count: int

    @property
    def class_count(self) -> int:
        return len(self.classes)


class BuiltNetwork(NamedTuple):
    """The output of a network's builder."""

    network: nn.Module
    preprocessing: Preprocessing = Preprocessing()
    matches_library_transform: bool = True
    implied_options: Mapping[str, Any] = {}
    """The options that the published weights require, and therefore also weights fine-tuned from them."""


def small_cnn(num_classes: int, width: int = 32, channels: int = 3) -> nn.Module:
    """Build four convolutions and a linear head, which train quickly from scratch on images of 8 to 64 pixels."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise([channels, width, 2 * width, 4 * width, 4 * width]):
        convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers[:-1], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, num_classes))


def build_small_cnn(args: BuildArguments) -> BuiltNetwork:
    """Build `small_cnn` for images of 32 pixels."""
    return BuiltNetwork(small_cnn(args.class_count, **args.options), Preprocessing(32))


def build_timm_model(args: BuildArguments) -> BuiltNetwork:
    """Build a timm model."""
    if ":" not in args.name and not timm.is_model(args.name):
        raise create_unknown_name_error("network", args.name, timm.list_models())
    network = timm.create_model(args.name, pretrained=args.pretrained, num_classes=args.class_count, **args.options)
    config = timm.data.resolve_model_data_config(network, args.options)
    uncropped = Preprocessing(config["input_size"][-1], config["mean"], config["std"], None, config["interpolation"])
    return BuiltNetwork(network, *_match_transform(uncropped, config["crop_pct"], timm.data.create_transform(**config)))


def build_cifar_resnet(args: BuildArguments) -> BuiltNetwork:
    """Build a timm ResNet with the stem for images of 32 pixels."""
    network: Any = build_timm_model(args).network
    network.conv1 = nn.Conv2d(network.conv1.in_channels, network.conv1.out_channels, 3, padding=1, bias=False)
    network.maxpool = nn.Identity()
    return BuiltNetwork(network, Preprocessing(32))


def build_torchvision_model(args: BuildArguments) -> BuiltNetwork:
    """Build a torchvision model."""
    models = torchvision.models
    if args.name not in models.list_models(models):
        raise create_unknown_name_error("torchvision network", args.name, models.list_models(models))
    weights: Any = models.get_model_weights(args.name)["DEFAULT"]
    source = models.get_model(args.name, weights=weights) if args.pretrained else nn.Identity()
    implied_options = {"transform_input": True} if getattr(source, "transform_input", False) else {}
    network = models.get_model(args.name, num_classes=args.class_count, **(implied_options | args.options))
    shapes = {key: value.shape for key, value in network.state_dict().items()}
    compatible_state = {key: value for key, value in source.state_dict().items() if value.shape == shapes.get(key)}
    network.load_state_dict(compatible_state, strict=False)
    preset = weights.transforms()
    uncropped = Preprocessing(preset.crop_size[0], preset.mean, preset.std, None, preset.interpolation.value)
    crop = uncropped.size / preset.resize_size[0]
    return BuiltNetwork(network, *_match_transform(uncropped, crop, preset), implied_options)


def build_transformers_model(args: BuildArguments) -> BuiltNetwork:
    """Build a transformers image classifier from the hub or a directory."""
    overrides = args.options | NO_REMOTE_CODE | {"num_labels": args.class_count}
    config = transformers.AutoConfig.from_pretrained(args.name, **overrides)
    auto_class = transformers.AutoModelForImageClassification
    if args.pretrained:
        network = _load_with_new_head(auto_class, args.name, config)
    else:
        network = auto_class.from_config(config, dtype=torch.float32, **NO_REMOTE_CODE)
    processor = transformers.AutoImageProcessor.from_pretrained(args.name, **NO_REMOTE_CODE)

    def transform_image(image: Image.Image) -> Tensor:
        return processor(image, return_tensors="pt")["pixel_values"][0]

    preset, size = processor.to_dict(), transform_image(_create_probe_image()).shape[-1]
    mean, std = (preset["image_mean"], preset["image_std"]) if preset.get("do_normalize") else ([0] * 3, [1] * 3)
    uncropped = Preprocessing(size, mean, std, None, "bicubic" if preset.get("resample") == 3 else "bilinear")
    resize = preset.get("size", {})
    crop = preset.get("crop_pct") or size / (resize.get("shortest_edge") or resize.get("height") or size)
    return BuiltNetwork(network, *_match_transform(uncropped, crop, transform_image))


def _load_with_new_head(auto_class: Any, name: str, config: Any) -> nn.Module:
    """Warn only about missing encoder weights. transformers reports a new head in the same terms."""
    with ExitStack() as stack:
        stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity_error()
        options = {"config": config, "ignore_mismatched_sizes": True, "output_loading_info": True}
        network, report = auto_class.from_pretrained(name, **options, **PRETRAINED_OPTIONS)
    unloaded_keys = sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])
    if keys := [key for key in unloaded_keys if key.startswith(f"{network.base_model_prefix}.")]:
        warnings.warn(f"{name} has no matching weights for {', '.join(keys[:5])}, so they are random.", stacklevel=2)
    return network


def _match_transform(uncropped: Preprocessing, crop: float, transform: Callable) -> tuple[Preprocessing, bool]:
    """Return the crop mode that is closest to a library's `transform`, and whether it reproduces that transform."""
    expected = transform(image := _create_probe_image())
    if expected.shape != uncropped.shape:
        return uncropped, False
    candidates = [uncropped, replace(uncropped, crop=crop), replace(uncropped, crop=crop, squeeze=True)]
    errors = [float((candidate(image) - expected).abs().mean() / expected.std()) for candidate in candidates]
    return candidates[errors.index(min(errors))], min(errors) < _MAX_PREPROCESSING_ERROR


def _create_probe_image() -> Image.Image:
    """Return a smooth, non-square image with a different pattern in each channel."""
    gradient = Image.linear_gradient("L")
    return Image.merge("RGB", [gradient, gradient.rotate(90), Image.radial_gradient("L")]).resize((96, 64))
