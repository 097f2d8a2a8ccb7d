"""Datasets, data modules, preprocessing, and readers for users' own data."""

# DataLoader workers import this package to unpickle a dataset, and do not need Lightning.
__lazy_modules__ = [
    f"otk.data.{name}"
    for name in ("datamodule", "image_datasets", "records", "synthetic_profiles", "text_datasets", "tofu")
]

from otk.data.datamodule import LabelledData
from otk.data.image_batches import Images
from otk.data.image_datasets import CIFAR10, CIFAR20, CIFAR100, LFW, Digits, Flowers, ImageFolder, Pets, TinyImageNet
from otk.data.images import Preprocessing
from otk.data.marks import marked
from otk.data.records import Records
from otk.data.synthetic_profiles import Profiles
from otk.data.text_datasets import Texts, TextTable
from otk.data.tofu import TOFU

__all__ = ["Images", "LabelledData", "Preprocessing", "Texts", "marked"]
__all__ += ["CIFAR10", "CIFAR20", "CIFAR100", "LFW", "Digits", "Flowers", "ImageFolder", "Pets", "TinyImageNet"]
__all__ += ["TOFU", "Profiles", "Records", "TextTable"]
