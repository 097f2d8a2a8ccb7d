"""Augmentation and exclusion in the data modules."""

from pathlib import Path

import pytest
from file_writers import write_table

from otk import OTKError, data


def test_only_train_dataloader_is_augmented(image_directory):
    datamodule = data.ImageFolder(image_directory, augment=True)
    assert datamodule.dataset("train")[0][0].equal(datamodule.dataset("train")[0][0])
    assert not datamodule.train_dataloader().dataset[0][0].equal(datamodule.dataset("train")[0][0])


@pytest.mark.parametrize("content", ["", "file\n"])
def test_empty_exclusion_list_raises(content, image_directory):
    Path("list.csv").write_text(content)
    with pytest.raises(OTKError, match="is empty"):
        data.ImageFolder(image_directory, exclude_samples=["list.csv"]).dataset("train")


@pytest.mark.parametrize("datamodule_class", [data.TextTable, data.Records])
def test_augment_has_no_effect_on_text(datamodule_class):
    table = write_table("text,label\nfirst,a\nsecond,b\nthird,a\n")
    ((texts, _),) = datamodule_class(table, augment=True).train_dataloader()
    assert sorted(texts) == ["first", "second", "third"]
