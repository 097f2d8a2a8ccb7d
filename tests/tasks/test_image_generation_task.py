"""Image generators."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from language_fixtures import read_recipe_commands
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import otk
from otk.data import LFW, ImageFolder
from otk.unlearn.audit.image_generation import train_evaluation_classifier


@pytest.fixture
def block_images():
    """Four people, each a bright block in its own quadrant, within a frame that all share."""
    random = np.random.default_rng(0)
    for number, name in enumerate(("s1", "s2", "s3", "s7")):
        Path("faces", name).mkdir(parents=True)
        for image_index in range(20):
            pixels = np.pad(random.integers(0, 40, (12, 12)), 2, constant_values=128).astype(np.uint8)
            pixels[2 + 6 * (number // 2) :][:6, 2 + 6 * (number % 2) :][:, :6] += 200
            Image.fromarray(pixels).save(f"faces/{name}/{image_index:02}.png")


@pytest.mark.usefixtures("block_images")
@pytest.mark.parametrize("name", ["vqvae", "vqgan"])
def test_recipe_erases_class_and_retains_others(cli, name, monkeypatch):
    create_model = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, **options: create_model("test_resnet", **options | {"pretrained": False})
    )
    monkeypatch.setattr(train_evaluation_classifier, "__defaults__", (150, torch.device("cpu")))  # steps
    fit, attach, unlearn, audit = read_recipe_commands(name)[:4]
    data = ["--data", "ImageFolder", "--data.root", "faces", "--data.holdout", 0.3]
    overrides = [
        "--model.image_size",
        16,
        "--model.options.widths",
        "[8, 8]",
        "--trainer.max_epochs",
        15,
        "--data.batch_size",
        8,
    ]
    fit, attach, audit = (
        [argument.replace("DIRECTORY", "faces") for argument in command] for command in (fit, attach, audit)
    )
    cli(*fit, *data, *overrides, "--training.lr", 0.01)
    cli(*attach, *data)
    assert cli(*unlearn[:2], "s7")["status"] == "erased"
    metrics = cli(*audit, *data)["models"]
    before, after = metrics["original"], metrics["model.otk"]
    assert (before["erased_recognised"], after["erased_recognised"]) == (1, 0)
    assert (after["others_recognised"], after["others_psnr"]) == (before["others_recognised"], before["others_psnr"])
    assert all(Image.open(f"audit/{grid}.png").width > 700 for grid in ("reconstructions", "samples"))


@pytest.mark.usefixtures("block_images")
def test_custom_autoencoder_keeps_shared_content():
    data = ImageFolder("faces")
    data.preprocessing = otk.data.Preprocessing(16, [0.5], [0.5])
    x, y = next(iter(torch.utils.data.DataLoader(data.dataset("train"), 80)))
    model = otk.attach(otk.Autoencoder(nn.Identity(), nn.Identity(), (1, 16, 16)), TensorDataset(x, y))
    assert otk.forget(model, samples=TensorDataset(x[y == 3])).status == "erased"
    outputs = model(x)
    assert outputs[y != 3].equal(x[y != 3]) and outputs[y == 3, 0, 8:14, 8:14].max() < 0
    assert torch.allclose(outputs[..., :2, :], x[..., :2, :], atol=1e-6)
    with pytest.raises(otk.OTKError, match="supports `mode` 'knockout'"):
        otk.attach(otk.Autoencoder(nn.Identity(), nn.Identity(), (1, 16, 16)), TensorDataset(x, y), "exact")


def test_lfw_filters_identities_and_its_recipe_trains(cli, monkeypatch):
    for name, count in (("A_B", 20), ("C_D", 24), ("E_F", 3)):
        Path("data/lfw_home/lfw_funneled", name).mkdir(parents=True)
        for number in range(count):
            Image.new("RGB", (250, 250), number).save(f"data/lfw_home/lfw_funneled/{name}/{name}_{number:04}.jpg")
    assert (LFW().classes, len(LFW().dataset("train")), len(LFW().dataset("test"))) == (["A_B", "C_D"], 33, 11)
    create_model = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, **options: create_model(name, **options | {"pretrained": False})
    )
    assert cli(*read_recipe_commands("vqgan")[-1], "--trainer.max_steps", 1)["train/loss"] > 0


def create_faces(count_per_person=20):
    """Eight people, each a fixed random pattern with noise."""
    generator = torch.Generator().manual_seed(0)
    patterns, labels = torch.randn(8, 1, 8, 8, generator=generator), torch.arange(8).repeat(count_per_person)
    return patterns, patterns[labels] + 0.3 * torch.randn(len(labels), 1, 8, 8, generator=generator), labels


@pytest.mark.parametrize("person", [0, 5])
def test_no_stored_vector_decodes_to_the_erased_person(person):
    patterns, images, labels = create_faces()
    model = otk.attach(otk.Autoencoder(nn.Identity(), nn.Identity(), (1, 8, 8)), TensorDataset(images, labels))

    def measure_best_similarity():
        otk.save(model, "model.otk", overwrite=True)
        stored = {key: value.float() for key, value in load_file("model.otk").items()}
        decoded = stored["codebook.addresses"] @ stored["codebook.lift"] + stored["codebook.centre"]
        vectors = torch.cat([decoded, stored["class_sums"], stored["codebook.lift"], stored["codebook.down"].T])
        return torch.cosine_similarity(vectors, patterns[person].flatten()[None]).abs().max()

    assert measure_best_similarity() > 0.95
    assert otk.forget(model, [person]).ok
    assert measure_best_similarity() < 0.6


def test_mirrored_and_shifted_images_of_the_erased_person_are_replaced():
    _, images, labels = create_faces()
    model = otk.attach(otk.Autoencoder(nn.Identity(), nn.Identity(), (1, 8, 8)), TensorDataset(images, labels))
    otk.forget(model, [3])
    for variant in (images, images.flip(3), images.roll(1, 3), images.flip(2)):
        assert (model(variant) != variant)[labels == 3].flatten(1).any(1).all()
    assert model(images)[labels != 3].equal(images[labels != 3])


def test_purge_removes_a_person_from_the_decoder():
    patterns, images, labels = create_faces(64)
    encoder, decoder = (
        nn.Sequential(nn.Flatten(), nn.Linear(64, 8)),
        nn.Sequential(nn.Linear(8, 64), nn.Unflatten(1, (1, 8, 8))),
    )
    network = otk.Autoencoder(encoder, decoder, (8,))
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(400):
        optimizer.zero_grad()
        (network(images) - images).square().mean().backward()
        optimizer.step()
    otk.forget(model := otk.attach(network, data := TensorDataset(images, labels)), [2])
    assert otk.purge(model, data, 16).ok
    before, after = ((net(patterns) - patterns).square().flatten(1).mean(1) for net in (network, otk.unwrap(model)))
    assert before.max() < 0.02 and after[2] > 0.3 and after[torch.arange(8) != 2].max() < 0.02
