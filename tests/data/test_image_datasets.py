"""Public datasets and image directories in their on-disk layouts."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from file_writers import write_file, write_images
from torchvision import datasets

from otk import OTKError, data

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 3072), dtype=np.uint8)


def collect_labels(loader):
    return sorted(torch.cat([batch[1] for batch in loader]).tolist())


@pytest.fixture
def _skip_checksums(monkeypatch):
    """The small test files cannot match the published checksums."""
    for module in (datasets.cifar, datasets.flowers102):
        monkeypatch.setattr(module, "check_integrity", lambda path, *_: Path(path).exists())


@pytest.mark.usefixtures("_skip_checksums")
def test_cifar_layouts_are_read():
    for name in [f"data_batch_{index}" for index in range(1, 6)] + ["test_batch"]:
        write_file(f"data/cifar-10-batches-py/{name}", pickle.dumps({"data": PIXELS, "labels": [0, 1, 1, 1]}))
    write_file("data/cifar-10-batches-py/batches.meta", pickle.dumps({"label_names": ["airplane", "truck"]}))
    for name in ("train", "test"):
        write_file(f"data/cifar-100-python/{name}", pickle.dumps({"data": PIXELS, "fine_labels": [0, 1, 2, 2]}))
    write_file("data/cifar-100-python/meta", pickle.dumps({"fine_label_names": ["apple", "rocket", "tank"]}))
    cifar10 = data.CIFAR10(exclude=["airplane"])
    assert (collect_labels(cifar10.train_dataloader()), collect_labels(cifar10.val_dataloader())) == (
        [1] * 15,
        [1, 1, 1],
    )
    assert cifar10.dataset("test").items[0][0, 1].tolist() == PIXELS[0, 1::1024].tolist()
    assert collect_labels(data.CIFAR100().test_dataloader()) == [0, 1, 2, 2]
    cifar20 = data.CIFAR20(exclude=["rocket"])
    assert (cifar20.classes, collect_labels(cifar20.train_dataloader())) == (
        ["fruit_and_vegetables", "vehicles_2"],
        [0, 1, 1],
    )
    assert len(cifar20.superclass_by_class) == 100 and len(set(cifar20.superclass_by_class.values())) == 20


@pytest.mark.usefixtures("_skip_checksums")
def test_flowers_pets_and_tiny_imagenet_layouts_are_read():
    for index in range(1, 7):
        write_images(f"data/flowers-102/jpg/image_{index:05}.jpg")
    scipy.io.savemat("data/flowers-102/imagelabels.mat", {"labels": [1, 11, 1, 11, 11, 11]})
    scipy.io.savemat("data/flowers-102/setid.mat", {"trnid": [1, 2], "valid": [3, 4], "tstid": [5, 6]})
    assert (data.Flowers().classes, collect_labels(data.Flowers().test_dataloader())) == (["000", "010"], [1, 1])

    for split in ("trainval", "test"):
        write_file(f"data/oxford-iiit-pet/annotations/{split}.txt", "Abyssinian_1 1 1 1\namerican_bulldog_1 2 2 1\n")
    for name in ("Abyssinian_1", "american_bulldog_1"):
        write_images(f"data/oxford-iiit-pet/images/{name}.jpg")
    assert (data.Pets().classes, collect_labels(data.Pets().train_dataloader())) == (
        ["Abyssinian", "American Bulldog"],
        [0, 1],
    )

    write_file("data/tiny-imagenet-200/wnids.txt", "n02\nn01\n")
    write_file("data/tiny-imagenet-200/val/val_annotations.txt", "val_0.JPEG\tn02\t0\t32\t44\t62\n")
    for name in ("train/n01/images/n01_0", "train/n02/images/n02_0", "val/images/val_0"):
        write_images(f"data/tiny-imagenet-200/{name}.JPEG")
    assert (
        collect_labels(data.TinyImageNet().train_dataloader()),
        collect_labels(data.TinyImageNet().test_dataloader()),
    ) == (
        [0, 1],
        [1],
    )


def test_image_folder_skips_other_files_and_sorts_class_names():
    for name in ("train/é/a.JPG", "train/10/a.png", "train/2/deep/a.png", "train/2/.hidden.png", "test/é/a.png"):
        write_images(f"data/{name}")
    write_file("data/train/2/notes.txt", "x")
    write_images("data/train/.ipynb_checkpoints/a.png")
    datamodule = data.ImageFolder(exclude_samples=["data/train/10/a.png"])
    assert datamodule.classes == ["10", "2", "é"]
    assert (collect_labels(datamodule.train_dataloader()), collect_labels(datamodule.test_dataloader())) == (
        [1, 2],
        [2],
    )
    with pytest.raises(OTKError, match="Unknown class or group"):
        data.ImageFolder(exclude=["3"]).train_dataloader()


def test_class_named_train_is_not_a_split():
    for name in ("tram", "train"):
        write_images(f"data/{name}/a.png")
    assert data.ImageFolder().classes == ["train", "tram"]


def test_class_named_train_with_subdirectories_is_not_taken_for_a_split():
    write_images("data/train/steam/a.png", "data/train/diesel/a.png", "data/car/a.png")
    with pytest.raises(OTKError, match="a split or a class"):
        data.ImageFolder().dataset("train")
