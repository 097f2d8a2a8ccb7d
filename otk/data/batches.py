"""The one place where batches are collated and taken apart. It takes the usual layouts, and refuses others by name."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from blake3 import blake3
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from otk.errors import OTKError
from otk.utilities.devices import map_in_threads

Inputs = Tensor | Sequence[str] | Mapping[str, Any] | Sequence[Tensor]
"""A batch of one input, of texts, or of several inputs by name or by position."""
ITEM_KEYS = {"ids": ("id", "sample_id"), "subjects": ("subject", "user_id")}
LABEL_KEYS = ("label", "labels", "target", "targets", "y")
TOKEN_KEYS = ("input_ids", "attention_mask", "token_type_ids")
_INPUT_KEYS = ("pixel_values", "image", "images", "img", "input", "inputs", "x", "text")
_MIN_THREADED_SECONDS = 3e-5
_NAME_KEYS = (*ITEM_KEYS["ids"], *ITEM_KEYS["subjects"])


class CollatedItems(Sequence[tuple[Tensor, Any]]):
    """Items of (input, label) whose inputs are one tensor already, which `collate_items` need not copy."""

    def __init__(self, inputs: Tensor, labels: Sequence[Any]) -> None:
        self.inputs, self.labels = inputs, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index] if isinstance(index, slice) else (self.inputs[index], self.labels[index])


def collate_items(items: Sequence[Any]) -> Any:
    """Collate like torch, but pad token ids, and leave a column as a list if it fails and OTK does not read it."""
    if isinstance(items, CollatedItems):
        return [items.inputs, default_collate(list(items.labels))]
    try:
        if not isinstance(items[0], Mapping):
            return default_collate(list(items))
        batch: dict[str, Any] = {}
        for key, values in ((key, [item[key] for item in items]) for key in items[0]):
            if key in TOKEN_KEYS:
                batch[key] = pad_sequence([torch.as_tensor(value) for value in values], batch_first=True)
            elif isinstance(values[0], list) and values[0] and isinstance(values[0][0], int | float | list):
                batch[key] = torch.tensor(values) if key in _find_read_keys(items[0]) else values
            else:
                batch[key] = _collate_column(values, is_required=key in _find_read_keys(items[0]))
        if "input_ids" in batch and "attention_mask" not in batch:
            masks = [torch.ones(len(item["input_ids"]), dtype=torch.int64) for item in items]
            batch |= {} if len(set(map(len, masks))) == 1 else {"attention_mask": pad_sequence(masks, batch_first=True)}
        return batch
    except (TypeError, RuntimeError, KeyError, ValueError) as error:
        raise OTKError(
            f"The items cannot be collated into a batch: {error}. Each must be one (input, label) of equal shapes. "
            "Otherwise pass a DataLoader with your `collate_fn`, or with batch_size=None if the items are batches."
        ) from error


def _collate_column(values: list[Any], is_required: bool) -> Any:
    try:
        return default_collate(values)
    except (TypeError, RuntimeError):
        if is_required:
            raise
        return values


def _find_input_keys(batch: Mapping[str, Any]) -> list[str]:
    if "input_ids" in batch:
        return [key for key in TOKEN_KEYS if key in batch]
    known_keys = [key for key in _INPUT_KEYS if key in batch]
    other_keys = (key for key in batch if key not in (*LABEL_KEYS, *_NAME_KEYS))
    return known_keys[:1] or [key for key in other_keys if _is_numeric(batch[key])]


def _is_numeric(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return _is_numeric(value[0]) if is_list else isinstance(value, int | float) or hasattr(value, "shape")


def _find_read_keys(item: Mapping[str, Any]) -> list[str]:
    return [*_find_input_keys(item), *LABEL_KEYS]


def unpack_batch(batch: Any) -> tuple[Inputs, Any]:
    """Split a batch into inputs and targets, which may be None: `(input, target, ...)`, a dict, or inputs alone."""
    if isinstance(batch, Mapping):
        targets, keys = next((batch[key] for key in LABEL_KEYS if key in batch), None), _find_input_keys(batch)
        if len(keys) == 1 and keys[0] != "input_ids":
            return batch[keys[0]], targets
        if not keys or not all(isinstance(batch[key], Tensor) for key in keys):
            raise OTKError(
                f"A dict batch needs 'input_ids', one of {_INPUT_KEYS}, or tensors as its inputs, but it has "
                f"{tuple(batch)}."
            )
        return {key: batch[key] for key in keys}, targets
    if isinstance(batch, Tensor) or isinstance(batch[0], str):
        return batch, None
    return batch[0], batch[1] if len(batch) > 1 else None


def replace_targets(batch: Any, transform: Callable[[Tensor], Tensor]) -> Any:
    """Return `batch` with `transform` applied to the targets that `unpack_batch` finds."""
    if isinstance(batch, Mapping):
        key = next(key for key in LABEL_KEYS if key in batch)
        return {**batch, key: transform(batch[key])}
    return [batch[0], transform(batch[1]), *batch[2:]]


def unpack_labeled_batch(batch: Any) -> tuple[Inputs, Tensor]:
    """Unpack a batch that must have one class per sample, and return the classes as indices."""
    inputs, labels = unpack_batch(batch)
    return inputs, require_labels(labels, inputs)


def require_labels(labels: Any, inputs: Inputs) -> Tensor:
    """Return the class indices of a batch that must have them."""
    if labels is None:
        raise OTKError("The data must yield (input, label), but it has no labels.")
    labels = convert_labels(labels, count_samples(inputs))
    if labels.is_cpu and labels.min() < 0:  # on another device, the test would wait for it
        raise OTKError(f"Labels must be class indices from 0, but one is {int(labels.min())}. Drop unlabeled samples.")
    return labels


def convert_labels(labels: Any, count: int) -> Tensor:
    """Return the class indices of `count` samples, from indices or one-hot rows. They are -1 if `labels` is None."""
    if labels is None:
        return torch.full((count,), -1)
    if isinstance(labels, Tensor) and labels.shape[:1] == (count,):
        if labels.numel() == count and not (labels.is_floating_point() and (labels != labels.long()).any()):
            return labels.long().flatten()
        if labels.ndim == 2 and is_binary(labels) and (labels.sum(1) == 1).all():
            return labels.long().argmax(1)
    actual = f"a tensor of shape {tuple(labels.shape)}" if isinstance(labels, Tensor) else f"{labels!r:.40}"
    raise OTKError(
        f"Labels must be class indices, one whole number per sample, or one-hot rows, but a batch of {count} has "
        f"{actual}. Pass several inputs as ((a, b), label), and other targets with `loss`."
    )


def is_binary(targets: Any) -> bool:
    """Whether `targets` is a tensor of zeros and ones."""
    return isinstance(targets, Tensor) and bool(((targets == 0) | (targets == 1)).all())


def is_text(inputs: Any) -> bool:
    """Whether `inputs` is a batch of strings."""
    return isinstance(inputs, list | tuple) and bool(inputs) and isinstance(inputs[0], str)


def map_inputs(function: Callable[[Tensor], Tensor], inputs: Any) -> Any:
    """Apply `function` to each tensor in a batch of inputs."""
    if isinstance(inputs, Mapping):
        return {key: map_inputs(function, value) for key, value in inputs.items()}
    if isinstance(inputs, list | tuple) and not is_text(inputs):
        return tuple(map_inputs(function, value) for value in inputs)
    return function(inputs) if isinstance(inputs, Tensor) else inputs


def count_samples(inputs: Any) -> int:
    """Return the size of a batch of inputs."""
    return len(inputs) if isinstance(inputs, Tensor) or is_text(inputs) else count_samples(_list_parts(inputs)[0])


def hash_inputs(inputs: Any) -> list[bytes]:
    """Hash each input by its content, independently of batching, padding and memory format."""
    if isinstance(inputs, Mapping) and "input_ids" in inputs:
        token_ids = inputs["input_ids"].cpu().long()
        mask = inputs.get("attention_mask", torch.ones_like(token_ids)).cpu().bool()
        return [blake3(row[row_mask].numpy().tobytes()).digest() for row, row_mask in zip(token_ids, mask, strict=True)]
    if isinstance(inputs, Tensor):
        rows = inputs.detach().cpu().reshape(len(inputs), -1).contiguous().view(torch.uint8).numpy()
        return map_in_threads(lambda row: blake3(row).digest(), rows, _MIN_THREADED_SECONDS)  # type: ignore[arg-type]
    if is_text(inputs):
        return [blake3(getattr(text, "identity", text).encode()).digest() for text in inputs]
    return [blake3(b"".join(parts)).digest() for parts in zip(*map(hash_inputs, _list_parts(inputs)), strict=True)]


def _list_parts(inputs: Any) -> list[Any]:
    if not (isinstance(inputs, Mapping | list | tuple) and inputs):
        raise OTKError(f"Inputs must be tensors or strings, or a tuple or dict of those, not {type(inputs).__name__}.")
    return [inputs[key] for key in sorted(inputs)] if isinstance(inputs, Mapping) else list(inputs)
