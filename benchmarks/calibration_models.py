"""The settings of calibration.py, and their originals, references and retrainings. Run it to train them in advance."""

import argparse
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_digits
from timm.models import VisionTransformer
from torch import Tensor, nn

from otk.networks.spec import NetworkSpec

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REFERENCE_COUNT = 2


class SinglePositionConv2d(nn.Conv2d):
    """A padded 3×3 convolution with one output position. Skipping the padding halves ResNet-18's time on a CPU."""

    def forward(self, inputs: Tensor) -> Tensor:
        taps = slice(1, 1 + inputs.shape[-1])
        return F.linear(inputs.flatten(1), self.weight[..., taps, taps].flatten(1))[..., None, None]


@dataclass(frozen=True)
class Recipe:
    optimizer: str
    lr: float
    weight_decay: float
    epochs: int
    initial_seed: int = 0


@dataclass(frozen=True)
class Setting:
    """A network, its data and its recipe. `stride` selects every n-th CIFAR-10 training image."""

    name: str
    recipe: Recipe
    other_recipe: Recipe
    """With another optimizer."""
    requests: tuple[str, ...]
    """`classN` names a class, `scatteredN` a random tenth of the samples under the seed N, and `mixedN` the class N
    with a random 5 % of the samples."""
    retraining_count: int
    stride: int = 0
    width: int = 0
    """Of the small CNN or the ViT. 0 selects the pretrained ResNet-18."""
    batch_size: int = 128
    data_directory: Path = Path()
    work_directory: Path = Path()

    @cached_property
    def data(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The training inputs and labels, and the test inputs and labels."""
        if not self.stride:
            digits = load_digits()
            inputs = torch.tensor(digits.images / 8 - 1).float()[:, None].repeat(1, 3, 1, 1)
            labels, is_test = torch.tensor(digits.target), torch.randperm(1797, generator=create_generator(0)) < 600
            return inputs[~is_test], labels[~is_test], inputs[is_test], labels[is_test]
        directory = self.data_directory / "cifar10"
        return *read_images(directory / "train", self.stride), *read_images(directory / "test", 1 + (self.stride > 5))

    def get_forget_mask(self, request: str) -> Tensor:
        labels, number = self.data[1], int(request[-1])
        if request.startswith("class"):
            return labels == number
        order = torch.randperm(len(labels), generator=create_generator(number))
        if request.startswith("mixed"):
            return (labels == number) | (order < len(labels) * 0.05 / 0.9)
        return order < len(labels) // 10

    def build_network(self, seed: int = 0) -> nn.Module:
        if self.name == "vit":
            torch.manual_seed(seed)
            return VisionTransformer(32, 4, num_classes=10, embed_dim=self.width, depth=3, num_heads=3)
        if self.width:
            return NetworkSpec(
                "small_cnn", options={"width": self.width}, classes=list("0123456789"), seed=seed
            ).build()[0]
        torch.manual_seed(seed)
        network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
        for layer in network.layer4.modules():
            if getattr(layer, "kernel_size", None) == (3, 3):
                layer.__class__ = SinglePositionConv2d
        return network

    def get_retraining_recipe(self, index: int) -> tuple[str, Recipe]:
        """Every second retraining departs from the original's recipe."""
        variants = {
            "other optimizer": replace(self.other_recipe, initial_seed=index),
            "other initial weights": replace(self.recipe, initial_seed=index),
            "longer": replace(self.recipe, epochs=self.recipe.epochs * 3 // 2),
            "shorter": replace(self.recipe, epochs=self.recipe.epochs * 3 // 4),
        }
        return list(variants.items())[index // 2 % 4] if index % 2 else ("same recipe", self.recipe)

    def load_model(self, request: str | None = None, role: str = "original", index: int = 0) -> nn.Module:
        """Return the original, a reference or a retraining. It is trained if it is not stored yet."""
        path = self.work_directory / f"{self.name}-{request or 'all'}-{role}{index}.safetensors"
        recipe = self.get_retraining_recipe(index)[1] if role == "retraining" else self.recipe
        network = self.build_network(recipe.initial_seed)
        if not path.exists():
            mask = ~self.get_forget_mask(request) if request else slice(None)
            self.train_network(
                network, mask, recipe, seed=100 * len(role) + len(path.name) + 1000 * index + 7 * ord(role[2])
            )
            save_file({name: value.contiguous() for name, value in network.state_dict().items()}, path)
        network.load_state_dict(load_file(path))
        return network.to(DEVICE).eval()

    def train_network(self, network: nn.Module, mask: Tensor | slice, recipe: Recipe, seed: int) -> None:
        """Train with a linear warm-up over a tenth of the steps, a linear decay, and on CIFAR-10 crops and flips."""
        inputs, labels = (column[mask].to(DEVICE) for column in self.data[:2])
        network.to(DEVICE, memory_format=torch.channels_last).train()
        options = {"lr": recipe.lr, "weight_decay": recipe.weight_decay, "fused": True}
        if recipe.optimizer == "sgd":
            optimizer = torch.optim.SGD(network.parameters(), momentum=0.9, nesterov=True, **options)
        else:
            optimizer = torch.optim.AdamW(network.parameters(), **options)
        batch_count = len(labels) // self.batch_size
        total = batch_count * recipe.epochs
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min(10 * (step + 1), (total - step) / 0.9) / total
        )
        torch.manual_seed(seed)
        for _ in range(recipe.epochs):
            augmented = augment_images(inputs) if self.stride else inputs
            for rows in torch.randperm(len(labels), device=DEVICE).split(self.batch_size)[:batch_count]:
                batch = (
                    augmented[rows].contiguous(memory_format=torch.channels_last) if inputs.ndim == 4 else inputs[rows]
                )
                with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                    loss = F.cross_entropy(network(batch), labels[rows])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
        network.eval()


def create_generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


@cache
def read_images(directory: Path, stride: int) -> tuple[Tensor, Tensor]:
    paths = [sorted(child.iterdir())[::stride] for child in sorted(directory.iterdir())]
    pixels = np.stack([np.asarray(Image.open(path).convert("RGB")) for class_paths in paths for path in class_paths])
    labels = torch.tensor([label for label, class_paths in enumerate(paths) for _ in class_paths])
    return (torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255 - 0.47) / 0.25, labels


def augment_images(images: Tensor) -> Tensor:
    """Shift each image by up to 2 pixels, and flip half of them."""
    padded, shifts = F.pad(images, (2, 2, 2, 2), "reflect"), torch.randint(25, (len(images),), device=images.device)
    shifted = torch.empty_like(images)
    for shift in range(25):
        shifted[shifts == shift] = padded[shifts == shift, :, shift // 5 : shift // 5 + 32, shift % 5 : shift % 5 + 32]
    return shifted.where(torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5, shifted.flip(3))


_DIGIT_REQUESTS, _IMAGE_REQUESTS = ("class3", "scattered0", "class7", "class8", "scattered1"), ("class9", "scattered0")
_CNN_RECIPES = Recipe("sgd", 0.1, 5e-4, 40), Recipe("adamw", 5e-3, 0.05, 40)
_RESNET_RECIPES = Recipe("adamw", 1e-3, 0.05, 10), Recipe("sgd", 0.03, 5e-4, 10)
SETTINGS = [
    Setting("digits", Recipe("adamw", 0.01, 0.05, 12), Recipe("sgd", 0.1, 5e-4, 12), _DIGIT_REQUESTS, 8, 0, 16, 50),
    Setting("cnn-small", *_CNN_RECIPES, _IMAGE_REQUESTS, 8, stride=12, width=16),
    Setting("pretrained-small", *_RESNET_RECIPES, _IMAGE_REQUESTS, 2, stride=25),
    Setting("cnn", *_CNN_RECIPES, ("mixed2",), 1, stride=2, width=32),
    Setting("vit", Recipe("adamw", 2e-3, 0.1, 30), Recipe("sgd", 0.05, 5e-4, 30), ("mixed2",), 1, 5, 96),
    Setting("pretrained", *_RESNET_RECIPES, ("mixed2",), 1, stride=5),
]


def parse_settings(description: str | None) -> list[Setting]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data_directory", type=Path, help="the directory that holds cifar10/")
    parser.add_argument("work_directory", type=Path, help="where models are stored between runs")
    parser.add_argument("names", nargs="+", choices=[setting.name for setting in SETTINGS])
    directories = vars(parser.parse_args())
    names = directories.pop("names")
    directories["work_directory"].mkdir(parents=True, exist_ok=True)
    return [replace(setting, **directories) for setting in SETTINGS if setting.name in names]


if __name__ == "__main__":
    for setting in parse_settings(__doc__):
        setting.load_model()
        for role, count in (("reference", REFERENCE_COUNT), ("retraining", setting.retraining_count)):
            for index in range(count):
                for request in setting.requests:
                    setting.load_model(request, role, index)
