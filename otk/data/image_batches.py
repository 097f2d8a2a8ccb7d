"""A dataset of images that decodes each once, and converts and augments whole batches on any device."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from otk.data.batches import CollatedItems
from otk.data.images import ImageSource, Preprocessing, open_image
from otk.utilities.devices import CPU, get_memory_budget, map_in_threads

MAX_CACHE_BYTES = 8 * 2**30
_MIN_THREADED_SECONDS = 5e-4
"""An image that decodes faster spends most of its time under the interpreter's lock, where threads would slow it."""
_MAX_ROTATION_DEGREES, _MAX_TRANSLATION_FRACTION = 15, 1 / 8


class PixelCache:
    """Keeps resized images as bytes on each device that reads them, if all of them fit there. A copy starts empty."""

    def __init__(self, items: Sequence[ImageSource], preprocessing: Preprocessing) -> None:
        self.items, self.preprocessing = items, preprocessing
        self._stores: dict[torch.device, tuple[Tensor, np.ndarray] | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PixelCache, (self.items, self.preprocessing)

    def matches(self, items: Sequence[ImageSource], preprocessing: Preprocessing) -> bool:
        """Whether it holds these images, under this transform."""
        has_same_items = items is self.items or (
            len(items) == len(self.items) and all(map(operator.is_, items, self.items))
        )
        return has_same_items and preprocessing == self.preprocessing

    @torch.inference_mode(False)
    def read_pixels(self, indices: np.ndarray, device: torch.device = CPU) -> Tensor:
        """Return the images at `indices` as one uint8 tensor on `device`."""
        if device not in self._stores:
            self._stores[device] = self._create_store(device)
        if (store := self._stores[device]) is None:
            return self._load_pixels(indices, device)
        pixels, is_loaded = store
        if len(missing := indices[~is_loaded[indices]]):
            pixels[torch.from_numpy(missing).to(device, non_blocking=True)] = self._load_pixels(missing, device)
            is_loaded[missing] = True
        return pixels.index_select(0, torch.from_numpy(indices % len(pixels)).to(device, non_blocking=True))

    def _create_store(self, device: torch.device) -> tuple[Tensor, np.ndarray] | None:
        shape, worker = (len(self.items), *self.preprocessing.shape), get_worker_info()
        if math.prod(shape) * (worker.num_workers if worker else 1) > min(MAX_CACHE_BYTES, get_memory_budget(device)):
            return None
        return torch.empty(shape, dtype=torch.uint8, device=device), np.zeros(len(self.items), bool)

    def _load_pixels(self, indices: np.ndarray, device: torch.device) -> Tensor:
        if device != CPU:
            return self.read_pixels(indices).to(device, non_blocking=True)
        pixels = np.empty((len(indices), *self.preprocessing.shape), np.uint8)

        def decode_image(row: int) -> None:
            pixels[row] = self.preprocessing.resize_image(open_image(self.items[int(indices[row])]))

        map_in_threads(decode_image, range(len(indices)), _MIN_THREADED_SECONDS)
        return torch.from_numpy(pixels)


@dataclass(frozen=True)
class Images(Dataset[tuple[Tensor, int]]):
    """Labeled images, each decoded when it is first read."""

    items: Sequence[ImageSource]
    labels: Sequence[int]
    classes: Sequence[str]
    preprocessing: Preprocessing = Preprocessing()
    augment: bool = False
    sample_ids: Sequence[str | None] | None = None
    sample_subjects: Sequence[str | None] | None = None
    device: torch.device = CPU
    """Where the inputs are made."""
    cache: Any = field(default=None, repr=False, compare=False)
    """The `PixelCache` of another dataset, which is shared if it has the same images."""
    has_exact_labels: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not (self.cache and self.cache.matches(self.items, self.preprocessing)):
            object.__setattr__(self, "cache", PixelCache(self.items, self.preprocessing))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._read_items([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        is_overridden = type(self).__getitem__ is not Images.__getitem__
        return [self[index] for index in indices] if is_overridden else self._read_items(indices)

    def _read_items(self, indices: Sequence[int]) -> CollatedItems:
        labels = [self.labels[index] for index in indices]
        pixels = self.cache.read_pixels(np.array(list(map(int, indices))), self.device).float()
        return CollatedItems(self.preprocessing.normalize_(augment_images(pixels) if self.augment else pixels), labels)


def augment_images(images: Tensor) -> Tensor:
    """Randomly rotate, translate and flip each square image of a batch, and fill the corners with zeros."""
    size, (x, y, rotation, flip) = images.shape[-1], 2 * torch.rand(4, len(images), dtype=torch.float32) - 1
    shifts = (_MAX_TRANSLATION_FRACTION * size * torch.stack([x, y], 1)).round() * (2 / size)
    angles, signs = (_MAX_ROTATION_DEGREES * rotation).deg2rad(), torch.where(flip > 0, -1, 1)
    # From a pixel of the result to its source: the flip, the shift and the rotation, each undone in this order.
    matrices = torch.stack([angles.cos(), angles.sin(), -angles.sin(), angles.cos()], 1).view(-1, 2, 2)
    offsets = -(matrices * shifts[:, None]).sum(2)
    transforms = torch.stack([matrices[..., 0] * signs[:, None], matrices[..., 1], offsets], 2)
    with torch.autocast(images.device.type, enabled=False):
        grid = F.affine_grid(transforms.to(images.device, non_blocking=True), list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, "nearest", align_corners=False)
