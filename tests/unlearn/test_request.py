"""Validation of requests."""

import pytest
import torch
from blobs import NAMES, X, Y, create_dataset, create_proxied_model, get_network, select_samples
from torch.utils.data import TensorDataset

import otk


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"classes": ["caat"]}, "Did you mean 'cat'"),
        ({"classes": ["ant", "zebra"]}, "Known: ant, bee"),
        ({"classes": [4]}, "no class 4"),
        ({"classes": [-1]}, "no class -1"),
        ({"classes": [1.0]}, "a name or an index"),
        ({"classes": [True]}, "a name or an index"),
        ({"classes": NAMES}, "all classes"),
        ({"samples": select_samples(slice(None))}, "all classes"),
        ({}, "empty"),
        ({"classes": []}, "empty"),
        ({"samples": select_samples(slice(0))}, "empty"),
        ({"samples": "directory"}, "Dataset or DataLoader"),
        ({"samples": TensorDataset(X[:2] * torch.nan, Y[:2])}, "non-finite"),
        ({"samples": TensorDataset(X[:2, :5], Y[:2])}, "cannot run"),
    ],
)
def test_invalid_request_raises_and_changes_nothing(request_, message):
    model = create_proxied_model()
    before = model.proxy
    with pytest.raises(otk.OTKError, match=message):
        otk.forget(model, **request_)
    assert model.proxy is before


def test_modified_encoder_is_refused():
    model = otk.attach(get_network(), create_dataset(X, Y))
    model.encoder.network[0].weight.mul_(1.1)
    with pytest.raises(otk.OTKError, match="features that it gave them at attach"):
        otk.forget(model, samples=select_samples(slice(20)))
