"""Building library models with their published preprocessing."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image

import otk
from otk.networks.split import find_head, split_network

TINY_VIT = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "image_size": 32,
}

IMAGE = Image.fromarray(load_sample_image("china.jpg")[:400:2, ::2])


def build_and_preprocess(name, **options):
    classifier, spec = otk.NetworkSpec(name, classes=["a", "b"], **options).build()
    rebuilt_spec = otk.NetworkSpec(**spec.to_dict()).build()[1]
    assert rebuilt_spec == spec
    return classifier, spec.preprocessing(IMAGE)


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "test_resnet", "convnext_atto.d2_in1k", "eva02_tiny_patch14_336"])
@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_timm_preprocessing_is_reproduced(name, crop_mode):
    classifier, actual = build_and_preprocess(name, options={"pretrained_cfg_overlay": {"crop_mode": crop_mode}})
    assert actual.equal(timm.data.create_transform(**timm.data.resolve_model_data_config(classifier))(IMAGE))


PROCESSORS = {
    "ViT": {"size": {"height": 32, "width": 32}},
    "DeiT": {"size": {"height": 40, "width": 40}, "crop_size": {"height": 32, "width": 32}},
    "Bit": {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}, "do_normalize": False},
    "ConvNext": {"size": {"shortest_edge": 384}},
}


@pytest.mark.parametrize("processor_name", PROCESSORS)
def test_transformers_preprocessing_is_reproduced(processor_name):
    transformers.ViTConfig(**TINY_VIT).save_pretrained("vit")
    (
        processor := getattr(transformers, f"{processor_name}ImageProcessor")(**PROCESSORS[processor_name])
    ).save_pretrained("vit")
    difference = build_and_preprocess("transformers/vit")[1] - processor(IMAGE, return_tensors="pt")["pixel_values"][0]
    assert difference.abs().mean() < 0.002


def test_unsupported_preprocessing_must_be_set_explicitly():
    transformers.ViTConfig(**TINY_VIT).save_pretrained("vit")
    transformers.MobileViTImageProcessor(size=40, crop_size=32).save_pretrained("vit")  # it swaps red and blue
    with pytest.raises(otk.OTKError, match="published preprocessing"):
        build_and_preprocess("transformers/vit")
    assert build_and_preprocess("transformers/vit", image_size=32, mean=[0] * 3, std=[1] * 3)[1].shape == (3, 32, 32)
    with pytest.raises(otk.OTKError, match="Did you mean 'resnet18'"):
        build_and_preprocess("resnt18")


def test_transformers_weights_are_cast_to_float32():
    transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=3, **TINY_VIT)).bfloat16().save_pretrained(
        "vit"
    )
    transformers.ViTImageProcessor(size=32).save_pretrained("vit")
    for pretrained in (False, True):
        assert (
            next(build_and_preprocess("transformers/vit", pretrained=pretrained)[0].parameters()).dtype == torch.float32
        )


def test_only_missing_encoder_weights_warn(recwarn):
    transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=3, **TINY_VIT)).save_pretrained("vit")
    transformers.ViTImageProcessor(size=32).save_pretrained("vit")
    build_and_preprocess("transformers/vit", pretrained=True)
    assert not [warning for warning in recwarn if "random" in str(warning.message)]
    with pytest.warns(match="position_embeddings, so they are random"):
        build_and_preprocess("transformers/vit", pretrained=True, options={"image_size": 64})


@pytest.mark.filterwarnings("ignore:The default weight initialization", "ignore:auxiliary heads")
@pytest.mark.parametrize("name", ["densenet121", "googlenet"])
def test_pretrained_torchvision_features_match_reference(name, monkeypatch):
    state = torchvision.models.get_model(name, **{"init_weights": False} if name == "googlenet" else {}).state_dict()
    published = {re.sub(r"(denselayer\d+\.[a-z]+)(\d(?!.num))", r"\1.\2", key): value for key, value in state.items()}
    weights = torchvision.models.get_model_weights(name).DEFAULT
    monkeypatch.setattr(type(weights), "get_state_dict", lambda *_, **__: dict(published))
    options = {"init_weights": False} if name == "googlenet" else {}
    actual, spec = otk.NetworkSpec(f"torchvision/{name}", pretrained=True, options=options, classes=["a", "b"]).build()
    torch.save(actual.state_dict(), "tuned.pt")
    inputs = spec.preprocessing(IMAGE)[None]
    assert inputs[0].equal(weights.transforms()(IMAGE))
    classifiers = (
        torchvision.models.get_model(name, weights=weights),
        actual,
        replace(spec, weights=Path("tuned.pt")).build()[0],
    )
    expected, *outputs = (
        split_network(classifier, find_head(classifier, inputs))[0](inputs) for classifier in classifiers
    )
    assert all((features - expected).norm() <= 1e-4 * expected.norm() for features in outputs)
