"""Image decoding, preprocessing and augmentation."""

from pathlib import Path

import numpy as np
import pytest
import torch
from file_writers import write_file
from PIL import ExifTags, Image
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms import v2

from otk import OTKError, data
from otk.data.images import open_image

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 3072), dtype=np.uint8)


def test_open_image_normalizes_mode_and_orientation():
    gray = PIXELS[0, :24].reshape(4, 6)
    image, exif = Image.fromarray(gray), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for mode, suffix in (("L", "pgm"), ("P", "png"), ("RGBA", "png"), ("CMYK", "tif")):
        image.convert(mode).save(f"{mode}.{suffix}")
    Image.fromarray(gray.astype(np.uint16) * 257).save("16_bit.png")
    image.transpose(Image.Transpose.ROTATE_90).save("rotated.png", exif=exif)
    assert [(np.asarray(open_image(path)) == gray[..., None]).all() for path in Path().iterdir()] == [True] * 6
    write_file("truncated.png", Path("RGBA.png").read_bytes()[:60])
    with pytest.raises(OTKError, match=r"truncated\.png"):
        open_image(Path("truncated.png"))


@pytest.mark.parametrize("size", [(64, 48), (37, 83)])
def test_preprocessing_matches_torchvision(size):
    image, preprocessing = (
        Image.fromarray(PIXELS[0].reshape(32, 32, 3)).resize(size),
        data.Preprocessing(21, crop=0.875),
    )
    steps = [
        transforms.Resize(24),
        transforms.CenterCrop(21),
        transforms.ToTensor(),
        transforms.Normalize(preprocessing.mean, preprocessing.std),
    ]
    assert preprocessing(image).equal(transforms.Compose(steps)(image))


def test_augmentation_matches_distribution_of_torchvision_transforms():
    pixels = np.zeros((48, 48, 3), np.uint8)
    pixels[10:13, 8:11, 0] = pixels[10:13, 32:35, 1] = 255
    preprocessing = data.Preprocessing(48, [0] * 3, [1] * 3)
    dataset = data.Images([pixels], [0], ["a"], preprocessing, augment=True)
    transform = v2.Compose([v2.RandomAffine(15, (1 / 8, 1 / 8)), v2.RandomHorizontalFlip()])

    def locate_markers(images):
        masks = torch.stack(images)[:, :2]
        rows, columns = ((masks.sum(dim) @ torch.arange(48.0)) / masks.sum((2, 3)) for dim in (3, 2))
        return torch.cat([rows, columns, rows.diff()], 1).T

    actual = locate_markers([dataset[0][0] for _ in range(1000)])
    expected = locate_markers([preprocessing(transform(Image.fromarray(pixels))) for _ in range(1000)])
    assert min(ks_2samp(*pair).pvalue for pair in zip(actual, expected, strict=True)) > 1e-3


@pytest.mark.parametrize(("ink", "background"), [(0, 255), (255, 0)])
def test_image_drawn_in_its_alpha_channel_keeps_its_shape(ink, background):
    pixels = np.full((4, 4, 4), ink, np.uint8)
    pixels[..., 3] = 255 * np.eye(4)
    Image.fromarray(pixels).save("a.png")
    assert (np.asarray(open_image(Path("a.png")))[..., 0] == np.where(np.eye(4), ink, background)).all()
