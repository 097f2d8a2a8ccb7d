"""Intermediate activations, and the representation of networks that do not end in a linear layer."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from audit_cases import DATA
from blobs import TEST_X, X, Y, create_dataset
from torch import nn

import otk
from otk.unlearn.audit.extraction import extract_features
from otk.unlearn.audit.features import Features

ALL_INPUTS = torch.cat([X, TEST_X])


def create_encoder():
    torch.manual_seed(0)
    layers = [module for _ in range(3) for module in (nn.Conv1d(5, 5, 3, padding=1), nn.Tanh())]
    return nn.Sequential(nn.Unflatten(1, (2, 6)), nn.Conv1d(2, 5, 1), *layers, nn.Flatten())


class Function(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, inputs):
        return self.function(self, inputs)


def create_cosine_head():
    weight = nn.Parameter(torch.randn(4, 30))
    return Function(lambda self, x: 10 * F.normalize(x) @ F.normalize(self.weight).T, weight=weight)


def create_lora_head():
    layers = {"base": nn.Linear(30, 4), "down": nn.Linear(30, 2), "up": nn.Linear(2, 4)}
    return Function(lambda self, x: self.base(x) + self.up(self.down(x)), **layers)


def create_masked_head():
    return Function(lambda self, x: self.linear(x).index_fill(1, torch.tensor(2), -torch.inf), linear=nn.Linear(30, 4))


@pytest.mark.parametrize(
    "create_head", [lambda: nn.Linear(30, 4), create_cosine_head, create_lora_head, create_masked_head]
)
@torch.no_grad()
def test_activations_equal_those_of_the_truncated_network(create_head):
    network = nn.Sequential(encoder := create_encoder(), create_head())
    features = otk.extract(network, **DATA)
    torch.testing.assert_close(features.features, encoder(ALL_INPUTS))
    torch.testing.assert_close(features.logits, network(ALL_INPUTS))
    expected = {"middle": encoder[:4](ALL_INPUTS).mean(2), "late": encoder[:6](ALL_INPUTS).mean(2)}
    torch.testing.assert_close(features.intermediate, expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: self.head(self.encoder(x)).softmax(1), "probabilities"),
        (lambda self, x: self.head(self.encoder(x)).sigmoid(), "probabilities"),
        (lambda self, x: (features := self.encoder(x), self.head(features)), "tuple"),
        (lambda self, x: F.linear(F.normalize(self.encoder(x)), self.head.weight), r"\(encoder, head\)"),
        (lambda self, x: self.head(self.encoder(x)) + x[:, :4], r"\(encoder, head\)"),
    ],
)
def test_an_unverifiable_representation_is_refused(function, message):
    with pytest.raises(otk.OTKError, match=message):
        otk.extract(Function(function, encoder=create_encoder(), head=nn.Linear(30, 4)), **DATA)


def test_the_raw_input_is_not_an_intermediate_activation():
    assert not otk.extract(nn.Sequential(nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 4)), **DATA).intermediate


def test_padding_does_not_change_activations():
    class TextEncoder(nn.Sequential):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids)[:, 0]

    encoder = TextEncoder(nn.Embedding(9, 6), nn.Linear(6, 6), nn.Linear(6, 6))
    data = [
        {"input_ids": torch.tensor([i, 5, 8]), "attention_mask": torch.tensor([1, 1, 0]), "label": i} for i in (0, 1)
    ]
    actual = otk.extract((encoder, nn.Linear(6, 2)), data, data).intermediate["middle"][:2]
    torch.testing.assert_close(actual, encoder[1](encoder[0](torch.tensor([[0, 5], [1, 5]]))).mean(1))


def test_equal_activations_are_one_object_and_no_hook_remains():
    network = nn.Sequential(create_encoder(), nn.Linear(30, 4))
    model = otk.attach(network, create_dataset(X, Y))
    otk.forget(model, classes=[2])
    edited = nn.Sequential(create_encoder(), nn.Linear(30, 4))
    edited[0][6].bias.data += 1
    views, _ = extract_features({"original": network, "proxy": model, "edited": edited}, **DATA)
    assert len({id(view.intermediate["late"]) for view in views.values()}) == 1
    assert [name for name, view in views.items() if "encoder" in view.intermediate] == ["proxy", "proxy, switch off"]
    assert views["proxy"].intermediate["encoder"] is views["original"].features
    assert not any(module._forward_pre_hooks for module in (*model.modules(), *network.modules()))


def test_intermediate_arrays_are_optional_on_disk():
    features = otk.extract(nn.Sequential(create_encoder(), nn.Linear(30, 4)), **DATA)
    features.save("new.npz")
    torch.testing.assert_close(Features.load("new.npz").intermediate, features.intermediate)
    np.savez("old.npz", **{name: values for name, values in np.load("new.npz").items() if "." not in name})
    assert Features.load("old.npz").intermediate == {}
