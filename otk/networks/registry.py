"""The table of the networks that `NetworkSpec.network` can name. A new network is one row of `NETWORKS`."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from otk.data.images import Preprocessing
from otk.networks import image_classifiers as classifiers
from otk.networks.autoencoder import VQGAN, VQVAE
from otk.networks.image_classifiers import BuildArguments, BuiltNetwork
from otk.networks.language_model import LanguageModel
from otk.networks.text_classifier import TextClassifier, read_class_names
from otk.networks.text_encoder import TextEncoder
from otk.networks.user_code import build_user_network

WEIGHT_SOURCE_OPTIONS = {"checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay"}


class RegisteredNetwork(NamedTuple):
    """A network, or a family of networks with a common name prefix."""

    build: Callable[[BuildArguments], BuiltNetwork]
    task: str = "classes"
    takes_text: bool = False
    has_hub_weights: bool = False
    """Whether `pretrained` loads weights that were not trained on the user's data."""
    takes_location: bool = False
    """Whether the name is a hub ID or a directory, in which a colon does not denote `module:function`."""
    read_classes: Callable[[str], list[str] | None] | None = None
    """Returns the output names of the weights that `pretrained` loads."""

    def loads_hub_weights(self, args: BuildArguments) -> bool:
        """Whether `args` select hub weights. A local directory or file may contain the user's own fine-tune."""
        is_local = (self.takes_location and Path(args.name).exists()) or args.options.keys() & WEIGHT_SOURCE_OPTIONS
        return args.pretrained and self.has_hub_weights and not is_local


def _build_text_classifier(args: BuildArguments) -> BuiltNetwork:
    return BuiltNetwork(TextClassifier(args.name, args.classes, args.pretrained, **args.options))


def _build_text_encoder(args: BuildArguments) -> BuiltNetwork:
    return BuiltNetwork(TextEncoder(args.name, **args.options))


def _build_language_model(args: BuildArguments) -> BuiltNetwork:
    return BuiltNetwork(LanguageModel.from_pretrained(args.name, args.pretrained, **args.options))


def _build_generator(generator_class: type[VQVAE], args: BuildArguments) -> BuiltNetwork:
    preprocessing = Preprocessing(args.image_size or 32, [0.5] * args.channel_count, [0.5] * args.channel_count)
    return BuiltNetwork(generator_class(preprocessing.size, args.channel_count, **args.options), preprocessing)


USER_CODE = RegisteredNetwork(build_user_network)
NETWORKS = {
    "timm/": RegisteredNetwork(classifiers.build_timm_model, has_hub_weights=True),
    "hf-hub:": RegisteredNetwork(classifiers.build_timm_model, has_hub_weights=True, takes_location=True),
    "local-dir:": RegisteredNetwork(classifiers.build_timm_model, takes_location=True),
    "cifar/": RegisteredNetwork(classifiers.build_cifar_resnet, has_hub_weights=True),
    "torchvision/": RegisteredNetwork(classifiers.build_torchvision_model, has_hub_weights=True),
    "transformers/": RegisteredNetwork(
        classifiers.build_transformers_model, has_hub_weights=True, takes_location=True, read_classes=read_class_names
    ),
    "small_cnn": RegisteredNetwork(classifiers.build_small_cnn, has_hub_weights=True),  # random, so never trained
    "text/": RegisteredNetwork(_build_text_encoder, takes_text=True, has_hub_weights=True, takes_location=True),
    "text_classifier/": RegisteredNetwork(
        _build_text_classifier,
        takes_text=True,
        has_hub_weights=True,
        takes_location=True,
        read_classes=read_class_names,
    ),
    "lm/": RegisteredNetwork(_build_language_model, "language", takes_text=True, takes_location=True),
    "vqvae": RegisteredNetwork(partial(_build_generator, VQVAE), "images"),
    "vqgan": RegisteredNetwork(partial(_build_generator, VQGAN), "images"),
}


def resolve_network(name: str | None) -> tuple[RegisteredNetwork, str]:
    """Return the row for `name` (timm's by default), and `name` without a registered prefix that ends in a slash."""
    name = name or ""
    key = re.split(r"(?<=[/:])", name)[0]
    entry = NETWORKS.get(key, NETWORKS["timm/"])
    if ":" in name and not entry.takes_location:
        return USER_CODE, name
    return entry, name.removeprefix(key) if key in NETWORKS and key.endswith("/") else name
