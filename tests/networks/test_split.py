"""Splitting classifiers into encoder and head."""

import copy

import pytest
import timm
import torch
import torchvision
import transformers
from blobs import X, Y, create_dataset, get_network
from torch import nn
from torch.utils.data import TensorDataset

import otk
from otk.networks.split import find_head, split_network

TINY_VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}

TINY_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}


def create_timm_factory(name, **options):
    return lambda: timm.create_model(name, num_classes=3, **options)


def create_torchvision_factory(name):
    return lambda: torchvision.models.get_model(name, num_classes=3)


def create_transformers_factory(name, config, options):
    return lambda: getattr(transformers, name)(getattr(transformers, config)(num_labels=3, **options))


MODELS = {
    "timm resnet18": (create_timm_factory("resnet18"), 512),
    "timm resnet50": (create_timm_factory("resnet50"), 2048),
    "timm mobilenetv3": (create_timm_factory("mobilenetv3_small_050"), 1024),
    "timm vit_tiny": (create_timm_factory("vit_tiny_patch16_224", img_size=32), 192),
    "timm two heads": (create_timm_factory("deit_tiny_distilled_patch16_224", img_size=32, depth=1), 384),
    "timm convolutional head": (create_timm_factory("dla46_c"), 256),
    "torchvision resnet34": (create_torchvision_factory("resnet34"), 512),
    "torchvision resnet152": (create_torchvision_factory("resnet152"), 2048),
    "torchvision mobilenet_v2": (create_torchvision_factory("mobilenet_v2"), 1280),
    "torchvision squeezenet": (create_torchvision_factory("squeezenet1_1"), 3),
    "transformers vit": (create_transformers_factory("ViTForImageClassification", "ViTConfig", TINY_VIT), 16),
    "transformers two heads": (
        create_transformers_factory("DeiTForImageClassificationWithTeacher", "DeiTConfig", TINY_VIT),
        32,
    ),
    "transformers resnet": (
        create_transformers_factory("ResNetForImageClassification", "ResNetConfig", TINY_RESNET),
        16,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_attach_and_forget_do_not_modify_classifier(name):
    build, width = MODELS[name]
    classifier, inputs = build().train(), torch.randn(18, 3, 32, 32)
    with torch.no_grad():
        for layer in classifier.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0  # with its initial statistics, an untrained network has outputs near zero
        classifier(inputs)
    initial_state = copy.deepcopy(classifier.state_dict())
    model = otk.attach(classifier, TensorDataset(inputs, torch.arange(18) % 3))
    assert classifier.training and all(parameter.requires_grad for parameter in classifier.parameters())
    assert all(value.equal(initial_state[key]) for key, value in classifier.state_dict().items())
    with torch.no_grad():
        expected = classifier.eval()(inputs)
    assert torch.allclose(model(inputs), getattr(expected, "logits", expected), atol=1e-4)
    assert model.features(inputs).shape == (18, width)
    otk.forget(model, classes=[1])
    otk.save(model, "model.otk")
    assert not (otk.load("model.otk", classifier)(inputs).argmax(1) == 1).any()


def test_split_that_changes_output_raises():
    classifier = nn.Sequential(*get_network(), nn.LogSoftmax(1))
    with pytest.raises(otk.OTKError, match=r"pair \(encoder, head\)"):
        otk.attach(classifier, create_dataset(X, Y))
    model = otk.attach((classifier[:-2], classifier[-2:]), create_dataset(X, Y))
    assert model(X).equal(classifier(X)) and otk.forget(model, classes=[0]).status == "erased"


def test_single_linear_layer_splits():
    classifier = nn.Linear(12, 4)
    encoder, head = split_network(classifier, find_head(classifier, X))
    assert encoder(X).equal(X) and head(X).equal(classifier(X))


def test_training_original_does_not_affect_proxied_model():
    classifier = copy.deepcopy(get_network())
    model = otk.attach(classifier, create_dataset(X, Y))
    classifier.train()(X * 3)
    assert model(X).equal(get_network()(X))
