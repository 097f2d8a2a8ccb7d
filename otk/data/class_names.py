"""Find the names of a model's classes, and refuse those that could name the wrong one."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from otk.data.batches import LABEL_KEYS, collate_items, convert_labels, unpack_batch
from otk.errors import OTKError

_PROBE_COUNT = 16


def find_class_names(data: Any, net: Any = None) -> list[str] | None:
    """Return the names that the network's spec, the data or the network's `config.id2label` gives."""
    if names := getattr(getattr(net, "spec", None), "classes", None):
        return list(names)
    data_names, model_names = _find_dataset_names(data), read_id2label(getattr(net, "config", None))
    if data_names and model_names and data_names != model_names and set(data_names) == set(model_names):
        raise OTKError(
            f"The data orders the classes as {data_names[:5]}, and the model's id2label as {model_names[:5]}. "
            "Label the data in the model's order, or pass `classes` if id2label is wrong."
        )
    return data_names or model_names


def read_id2label(config: Any) -> list[str] | None:
    """Return the names in a transformers configuration, unless they are its placeholders."""
    id2label = getattr(config, "id2label", None) or {}
    names = [str(id2label[key]) for key in sorted(id2label, key=int)]
    return None if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names


def _find_dataset_names(data: Any) -> list[str] | None:
    if isinstance(data, ConcatDataset) and not hasattr(data, "classes"):
        candidates = [names for names in map(_find_dataset_names, data.datasets) if names]
        if any(names != candidates[0] for names in candidates):
            raise OTKError("The parts of the ConcatDataset have different `classes`, so a label has several meanings.")
        return next(iter(candidates), None)
    if isinstance(classes := getattr(data, "classes", None), Iterable) and not isinstance(classes, str):
        return list(map(str, classes)) if _has_own_labels(data, data) else None
    if isinstance(features := getattr(data, "features", None), Mapping):  # as in Hugging Face datasets
        feature = next((features[key] for key in LABEL_KEYS if key in features), None)
        return list(getattr(feature, "names", None) or ()) or None
    if (inner := getattr(data, "dataset", None)) is None:
        return None
    return _find_dataset_names(inner) if isinstance(data, DataLoader | Subset) or _has_own_labels(data, inner) else None


def _has_own_labels(data: Any, source: Any) -> bool:
    """Whether the items of `data` have the labels in `source.targets`, which a wrapper or a transform may change."""
    targets = getattr(source, "targets", None)
    if (
        targets is None
        or isinstance(data, IterableDataset)
        or not hasattr(data, "__len__")
        or len(targets) != len(data)
    ):
        return True
    indices = range(0, len(data), max(1, len(data) // _PROBE_COUNT))
    labels = [int(convert_labels(unpack_batch(collate_items([data[index]]))[1], 1)) for index in indices]
    return labels == [targets[index] for index in indices]
