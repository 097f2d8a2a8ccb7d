"""Images are decoded once, and a batch has the bits of its single images."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset
from torchvision import transforms

from otk.data import ImageFolder, Images, Preprocessing, image_batches
from otk.data.loader import BatchReader


@pytest.fixture
def decoded_sources(monkeypatch):
    sources, open_image = [], image_batches.open_image
    monkeypatch.setattr(image_batches, "open_image", lambda source: sources.append(source) or open_image(source))
    return sources


@pytest.fixture
def datamodule(image_directory):
    data = ImageFolder(image_directory, batch_size=16, augment=True)
    data.preprocessing = Preprocessing(6)
    return data


@pytest.mark.parametrize(("max_bytes", "thread_count"), [(2**20, 1), (2**20, 3), (0, 1)])
def test_batches_equal_torchvision(datamodule, max_bytes, thread_count, monkeypatch):
    monkeypatch.setattr(image_batches, "MAX_CACHE_BYTES", max_bytes)
    monkeypatch.setattr(image_batches, "_MIN_THREADED_SECONDS", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    dataset, indices = datamodule.dataset("train"), [*range(119, 0, -3), 5, 5, -1]
    steps = transforms.Resize(6), transforms.ToTensor(), transforms.Normalize(Preprocessing.mean, Preprocessing.std)
    expected = torch.stack([transforms.Compose(steps)(Image.open(dataset.items[index])) for index in indices])
    for batches in (BatchReader(Subset(dataset, indices)), DataLoader(dataset, 20, sampler=indices)):
        inputs, labels = map(torch.cat, zip(*batches, strict=True))
        assert inputs.equal(expected) and labels.tolist() == [dataset.labels[index] for index in indices]


def test_data_module_decodes_each_file_once(datamodule, decoded_sources):
    for loader in (datamodule.train_dataloader(), datamodule.train_dataloader(), datamodule.dataset("train")):
        list(loader)
    assert sorted(decoded_sources) == datamodule.dataset("train").items
    datamodule.preprocessing = Preprocessing(4)
    assert datamodule.dataset("train")[0][0].shape == (3, 4, 4)


def test_cache_follows_neither_other_items_nor_a_pickle():
    dataset = Images([np.full((64, 64, 3), value, np.uint8) for value in (0, 255)], [0, 1], "ab", Preprocessing(64))
    size, (first, _) = len(pickle.dumps(dataset)), dataset[0]
    assert replace(dataset, items=dataset.items[::-1])[1][0].equal(first) and len(pickle.dumps(dataset)) == size


def test_subclass_keeps_its_own_items():
    class NegatedImages(Images):
        def __getitem__(self, index):
            return -super().__getitem__(index)[0], 7

    inputs, labels = BatchReader(NegatedImages([np.zeros((2, 2, 3), np.uint8)], [0], "a")).read_first_batch()
    assert inputs.min() > 0 and labels.tolist() == [7]
