"""Decode images and convert them to network inputs."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from otk.errors import OTKError

ImageSource = Path | np.ndarray
IMAGE_SUFFIXES = ".avif .bmp .gif .jfif .jp2 .jpe .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()  # noqa: SIM905
# Some of Pillow's other formats run external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
_SYSTEM_FILE = re.compile(r"\._.*|\.DS_Store|\.localized|Icon\r|(eh)?Thumbs\.db|desktop\.ini", re.IGNORECASE)


def find_images(directory: Path) -> list[Path]:
    """List the images below `directory` in sorted order, without hidden files and directories."""
    return [path for path in _walk_files(directory, include_hidden=False) if path.suffix.lower() in IMAGE_SUFFIXES]


def find_requested_images(directory: Path) -> list[Path]:
    """List every file below `directory` except OS metadata, and raise an OTKError if one is not an image."""
    files = [path for path in _walk_files(directory, include_hidden=True) if not _SYSTEM_FILE.fullmatch(path.name)]
    if unsupported := [str(path) for path in files if path.suffix.lower() not in IMAGE_SUFFIXES]:
        names = ", ".join(unsupported[:5]) + (f" and {len(unsupported) - 5:,} more" if len(unsupported) > 5 else "")
        raise OTKError(
            f"The request names {directory}, which contains files that OTK does not read as images: {names}. Convert "
            "images to PNG or JPEG and move other files out, or name the images themselves or a list of them."
        )
    return files


def _walk_files(directory: Path, include_hidden: bool) -> Iterator[Path]:
    for entry in sorted(directory.iterdir(), key=lambda entry: entry.name):
        if include_hidden or not entry.name.startswith("."):
            yield from _walk_files(entry, include_hidden) if entry.is_dir() else [entry]


def open_image(source: ImageSource | BinaryIO, name: str | None = None) -> Image.Image:
    """Decode `source` to 8-bit RGB, with its EXIF orientation applied. `name` identifies it in error messages."""
    if isinstance(source, np.ndarray):
        return Image.fromarray(source).convert("RGB")
    with _open_header(source, name) as image:
        if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
            raise ValueError("it has 32 bits per value, so its white level is unknown. Save it with 8 or 16 bits.")
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit values at 255
            return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
        rgb = image.convert("RGB")
        if image.has_transparency_data and rgb.getcolors(1):  # it is drawn in its alpha channel alone
            background = "white" if rgb.convert("L").getpixel((0, 0)) < 128 else "black"  # type: ignore[operator]
            return Image.composite(rgb, Image.new("RGB", rgb.size, background), image.convert("RGBA").getchannel("A"))
        return rgb


def read_image_size(source: BinaryIO, name: str) -> tuple[int, int]:
    """Read the width and height from the header alone."""
    with _open_header(source, name) as image:
        return image.size


@contextmanager
def _open_header(source: Path | BinaryIO, name: str | None) -> Iterator[Image.Image]:
    try:
        with Image.open(source, formats=_FORMATS) as image:
            yield image
    except Image.UnidentifiedImageError as error:
        raise OTKError(f"Cannot read the image {name or source}: it is none of {', '.join(_FORMATS)}.") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise OTKError(f"Cannot read the image {name or source}: {error}") from error


@dataclass(frozen=True)
class Preprocessing:
    """The deterministic transform from an image to a network input."""

    size: int = 224
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    """One value per channel. A single value makes the input grayscale."""
    std: Sequence[float] = (0.229, 0.224, 0.225)
    crop: float | None = None
    """Scale the shorter side to `size / crop` and crop the center. None resizes the whole image to `size`."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    squeeze: bool = False
    """With `crop`, scale both sides to `size / crop`."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one input."""
        return len(self.mean), self.size, self.size

    def __call__(self, image: Image.Image) -> Tensor:
        return self.normalize_(torch.from_numpy(self.resize_image(image).astype(np.float32, "C")))

    def resize_image(self, image: Image.Image) -> np.ndarray:
        """Return the bytes of one input. Pillow resizes identically on every processor, as fingerprints require."""
        resampling = Image.Resampling[self.interpolation.upper()]
        if len(self.mean) == 1:
            image = image.convert("L")
        if self.crop is None:
            image = image.resize((self.size, self.size), resampling)
        else:
            target = int(self.size / self.crop)
            width, height = (target if self.squeeze else target * side // min(image.size) for side in image.size)
            left, top = round((width - self.size) / 2), round((height - self.size) / 2)
            image = image.resize((width, height), resampling).crop((left, top, left + self.size, top + self.size))
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    def normalize_(self, pixels: Tensor) -> Tensor:
        """Convert float32 pixels from 0 to 255 to inputs, in place. The bits are the same on every device."""
        constants = torch.tensor([[255] * len(self.mean), self.mean, self.std], dtype=torch.float32)
        white, mean, std = constants.to(pixels.device, non_blocking=True)[..., None, None]
        return pixels.div_(white).sub_(mean).div_(std)  # a GPU would multiply by the reciprocal of a plain number
