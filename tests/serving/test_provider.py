"""The provider's service."""

import pytest
import torch
from blobs import GROUP, TEST_X, X, Y, create_dataset, create_proxied_model, select_samples
from servers import serve_in_thread
from serving_fixtures import (
    create_provider,
)

import otk


@pytest.mark.parametrize("mode", ["knockout", "paper", "exact"])
def test_provider_serves_as_encoder_and_head(mode):
    otk.save(local := create_proxied_model(mode), "model.otk")
    with serve_in_thread(create_provider()) as url:
        pair = otk.connect(url, "lend", batch_size=50)
        models = (
            otk.load("model.otk", pair),
            otk.attach(pair, create_dataset(X, Y), mode, random_features=64, trained_on_other_data=True),
        )
        for model in (local, *models):
            otk.forget(model, samples=select_samples(GROUP == 4))
        assert torch.allclose(models[0](TEST_X), local(TEST_X), atol=1e-3)
        assert (models[1](TEST_X).argmax(1) == local(TEST_X).argmax(1)).float().mean() > 0.97
        with pytest.raises(otk.OTKError, match="401"):
            otk.connect(url, "wrong")
        with pytest.raises(otk.OTKError, match="at the provider"):
            otk.export(models[0], "model.pt2", X)
