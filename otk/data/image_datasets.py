"""Data modules for image directories and for public image datasets."""

__lazy_modules__ = ["sklearn.datasets", "torchvision"]

from pathlib import Path
from typing import Any

import numpy as np
import torchvision
from sklearn.datasets import fetch_lfw_people, load_digits

from otk.data.datamodule import LabelledData, SampleList, Split
from otk.data.images import find_images
from otk.errors import OTKError

_SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_TINY_IMAGENET_URL = "https://cs231n.stanford.edu/tiny-imagenet-200.zip"


class ImageFolder(LabelledData):
    """Images in `root/{train,val,test}/CLASS/`, or in `root/CLASS/`, which then serves as every split."""

    def __init__(self, *args: Any, holdout: float = 0.0, **kwargs: Any) -> None:
        """Configure the data module.

        Args:
            holdout: If `root` has no splits, the fraction of each class's images, the last ones, to use for testing.
        """
        super().__init__(*args, **kwargs)
        if not 0 <= holdout < 1:
            raise OTKError(f"`holdout` must be in [0, 1), but is {holdout}.")
        self.holdout = holdout

    def list_samples(self, split: Split) -> SampleList:
        if not self.root.is_dir():
            raise OTKError(f"There is no data directory at {self.root}.")
        children = {directory.name.lower(): directory for directory in _list_directories(self.root)}
        # CIFAR-100 has a class called train, so the name alone does not mark a split: it needs class directories.
        splits = {key: children[name] for key, names in _SPLIT_NAMES.items() for name in names if name in children}
        splits = {name: directory for name, directory in splits.items() if _list_directories(directory)}
        other_directories = [path for path in children.values() if len(splits) == 1 and path not in splits.values()]
        if other_directories := list(filter(find_images, other_directories)):
            raise OTKError(
                f"{next(iter(splits.values()))} could be a split or a class, since it has subdirectories and "
                f"{other_directories[0]} has images. Move the classes into {self.root}/train/, and other images out."
            )
        if splits and split not in splits:
            if split == "train":
                raise OTKError(f"{self.root} has {' and '.join(splits)} data, but no train directory.")
            return []
        parent = splits.get(split, self.root)
        classes = {directory.name: find_images(directory) for directory in _list_directories(parent)}
        if not any(classes.values()):
            raise OTKError(f"{parent} has no images in class directories (expected {parent}/CLASS/a.jpg).")
        return _apply_holdout(classes, split, 0.0 if splits else self.holdout)


class LFW(LabelledData):
    """The people with at least 20 images in the funneled Labeled Faces in the Wild, downloaded when it is missing.

    The last quarter of each person's images is for testing.
    """

    def list_samples(self, split: Split) -> SampleList:
        if not (directory := self.root / "lfw_home" / "lfw_funneled").is_dir():
            try:
                fetch_lfw_people(data_home=self.root, min_faces_per_person=500)
            except OSError as error:
                raise OTKError(f"LFW is not in {directory}, and could not be downloaded: {error}") from error
        people = {person.name: find_images(person) for person in _list_directories(directory)}
        return _apply_holdout({name: files for name, files in people.items() if len(files) >= 20}, split, 0.25)


class Digits(LabelledData):
    """The 1,797 handwritten digits, of 8×8 pixels, that ship with scikit-learn. Every fourth one is for testing."""

    def list_samples(self, split: Split) -> SampleList:
        digits = load_digits()
        images = zip((digits.images * 255 / 16).astype(np.uint8), map(str, digits.target), strict=True)
        return [item for index, item in enumerate(images) if split == ("train" if index % 4 else "test")]


class CIFAR10(LabelledData):
    """CIFAR-10 in its Python layout, downloaded when it is missing."""

    torchvision_name = "CIFAR10"

    def list_samples(self, split: Split) -> SampleList:
        if split == "val":
            return []
        dataset = _load_dataset(self.torchvision_name, self.root, train=split == "train")
        return [(image, dataset.classes[label]) for image, label in zip(dataset.data, dataset.targets, strict=True)]


class CIFAR100(CIFAR10):
    """CIFAR-100 in its Python layout, downloaded when it is missing."""

    torchvision_name = "CIFAR100"


class CIFAR20(CIFAR100):
    """CIFAR-100 labeled with its 20 superclasses. The 100 classes remain as groups."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.superclass_by_class = {name: key for key, names in _CIFAR20_SUPERCLASSES.items() for name in names.split()}


class Flowers(LabelledData):
    """Oxford Flowers-102, downloaded when it is missing. Its classes are numbered from 000."""

    def list_samples(self, split: Split) -> SampleList:
        dataset = _load_dataset("Flowers102", self.root, split=split)
        return [(file, f"{label:03}") for file, label in zip(dataset._image_files, dataset._labels, strict=True)]


class Pets(LabelledData):
    """Oxford-IIIT Pet, with its 37 breeds, downloaded when it is missing."""

    def list_samples(self, split: Split) -> SampleList:
        if split == "val":
            return []
        dataset = _load_dataset("OxfordIIITPet", self.root, split="trainval" if split == "train" else "test")
        return [(file, dataset.classes[label]) for file, label in zip(dataset._images, dataset._labels, strict=True)]


class TinyImageNet(LabelledData):
    """Tiny ImageNet, downloaded when it is missing. Its test images have no labels, so `val` is used for testing."""

    def list_samples(self, split: Split) -> SampleList:
        directory = self.root if (self.root / "wnids.txt").is_file() else self.root / "tiny-imagenet-200"
        if not directory.is_dir():
            torchvision.datasets.utils.download_and_extract_archive(_TINY_IMAGENET_URL, self.root)
        if split == "train":
            names = (directory / "wnids.txt").read_text().split()
            return [(image, name) for name in names for image in find_images(directory / "train" / name)]
        if split == "test":
            return []
        rows = map(str.split, (directory / "val" / "val_annotations.txt").read_text().splitlines())
        return [(directory / "val" / "images" / row[0], row[1]) for row in rows if row]


def _apply_holdout(classes: dict[str, list[Path]], split: Split, holdout: float) -> SampleList:
    return [
        (image, name)
        for name, images in classes.items()
        for index, image in enumerate(images)
        if not holdout or (index < round((1 - holdout) * len(images))) == (split == "train")
    ]


def _list_directories(parent: Path) -> list[Path]:
    return sorted(path for path in parent.iterdir() if not path.name.startswith((".", "__MACOSX")) and path.is_dir())


def _load_dataset(name: str, root: Path, **options: Any) -> Any:
    """Load a torchvision dataset. torchvision verifies CIFAR's published checksums before it unpickles anything."""
    try:
        return getattr(torchvision.datasets, name)(root, download=True, **options)
    except (OSError, RuntimeError) as error:
        raise OTKError(f"{name} is not in {root}, and could not be downloaded: {error}") from error


_CIFAR20_SUPERCLASSES = {
    "aquatic_mammals": "beaver dolphin otter seal whale",
    "fish": "aquarium_fish flatfish ray shark trout",
    "flowers": "orchid poppy rose sunflower tulip",
    "food_containers": "bottle bowl can cup plate",
    "fruit_and_vegetables": "apple mushroom orange pear sweet_pepper",
    "household_electrical_devices": "clock keyboard lamp telephone television",
    "household_furniture": "bed chair couch table wardrobe",
    "insects": "bee beetle butterfly caterpillar cockroach",
    "large_carnivores": "bear leopard lion tiger wolf",
    "large_man_made_outdoor_things": "bridge castle house road skyscraper",
    "large_natural_outdoor_scenes": "cloud forest mountain plain sea",
    "large_omnivores_and_herbivores": "camel cattle chimpanzee elephant kangaroo",
    "medium_mammals": "fox porcupine possum raccoon skunk",
    "non_insect_invertebrates": "crab lobster snail spider worm",
    "people": "baby boy girl man woman",
    "reptiles": "crocodile dinosaur lizard snake turtle",
    "small_mammals": "hamster mouse rabbit shrew squirrel",
    "trees": "maple_tree oak_tree palm_tree pine_tree willow_tree",
    "vehicles_1": "bicycle bus motorcycle pickup_truck train",
    "vehicles_2": "lawn_mower rocket streetcar tank tractor",
}
