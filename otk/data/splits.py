"""Take the training and validation data from a LightningDataModule."""

import copy
from contextlib import suppress
from typing import Any, NamedTuple

from lightning import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader, Subset

from otk.data.datamodule import LabelledData
from otk.data.loader import BatchReader, Data
from otk.errors import OTKError


class Splits(NamedTuple):
    """`augmented` has the samples of `train` in the same order, as training sees them."""

    train: Data
    augmented: Data
    validation: Data | None = None


def resolve_splits(data: Data | LightningDataModule) -> Splits:
    """Return the splits of a data module. Any other data is the training data alone."""
    if not isinstance(data, LightningDataModule):
        return Splits(data, data)
    if isinstance(data, LabelledData):
        split = data.find_held_out_split()
        validation = data.create_loader(data.dataset(split)) if split else None
        return Splits(data.create_loader(data.dataset("train")), data.train_dataloader(), validation)
    if not _is_set_up(data):  # a second `setup` could draw another random split
        data.prepare_data()
        data.setup("fit")
    train, validation = (
        data.train_dataloader(),
        data.val_dataloader() if is_overridden("val_dataloader", data) else None,
    )
    for name, loader in (("train", train), ("val", train if validation is None else validation)):
        if not isinstance(loader, DataLoader):
            raise OTKError(f"{name}_dataloader() must return one DataLoader, not a {type(loader).__name__}.")
    try:
        BatchReader(train).require_repeatable()
    except OTKError:
        if (transform := _find_transform(validation)) is None or _find_transform(train) is None:
            raise
        plain = copy.copy(train)
        vars(plain)["dataset"] = _replace_transform(train.dataset, transform)  # DataLoader forbids the assignment
        return Splits(plain, train, validation)
    return Splits(train, train, validation)


def resolve_audit_data(train_data: Any, test_data: Any) -> tuple[Any, Any]:
    """Replace a data module by its training data and, unless `test_data` is given, its test or validation data."""
    if not isinstance(train_data, LightningDataModule):
        return train_data, test_data
    splits = resolve_splits(train_data)
    if test_data is None and not isinstance(train_data, LabelledData) and is_overridden("test_dataloader", train_data):
        train_data.setup("test")
        test_data = train_data.test_dataloader()
    if test_data is None and splits.validation is None:
        raise OTKError(
            f"An audit needs test samples apart from the training ones, and {type(train_data).__name__} has none."
        )
    return splits.train, splits.validation if test_data is None else test_data


def _is_set_up(data: LightningDataModule) -> bool:
    with suppress(AttributeError, TypeError, ValueError, KeyError, AssertionError, OSError, RuntimeError):
        return len(data.train_dataloader().dataset) > 0
    return False


def _find_transform(data: Any) -> Any:
    return _find_transform(data.dataset) if isinstance(data, DataLoader | Subset) else getattr(data, "transform", None)


def _replace_transform(dataset: Any, transform: Any) -> Any:
    dataset = copy.copy(dataset)
    if isinstance(dataset, Subset):
        dataset.dataset = _replace_transform(dataset.dataset, transform)
    else:
        dataset.transform = transform
    return dataset
