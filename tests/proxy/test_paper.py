"""Paper mode against its equations."""

import pytest
import torch
from blobs import TEST_X, TEST_Y, X, Y, compute_statistics, create_dataset, create_proxied_model, get_network

import otk


def test_paper_mode_matches_equations():
    model = create_proxied_model("paper")
    codebook, (counts, _) = model.proxy.codebook, compute_statistics(model, X, Y)
    otk.forget(model, classes=[2])
    remaining, sums = (part.sum(0) for part in compute_statistics(model, X[Y != 2], Y[Y != 2]))
    causal = (counts[2] / 120) / (remaining / 360) > 1.5
    values = torch.where(causal[:, None], sums / (remaining[:, None] + 1e-6), codebook.centroids).float()
    weights = (
        -torch.cdist((model.encoder(TEST_X) - codebook.center) @ codebook.down_projection, values).square()
        / codebook.temperature
    ).softmax(1)
    assert model.proxy.causal_mask.equal(causal) and causal.any()
    assert torch.allclose(
        model.features(TEST_X), weights @ values @ model.proxy.up_projection + codebook.center, atol=0.05
    )


@pytest.mark.parametrize("temperature", [0.3, 1, 3, 10])
def test_paper_mode_check_tracks_test_accuracy(temperature):
    model = otk.attach(get_network(), create_dataset(X, Y), "paper", temperature=temperature)
    receipt = otk.forget(model, classes=[2])
    remaining = (model(TEST_X[TEST_Y == 2]).argmax(1) == 2).float().mean().item()
    assert receipt.check.forgotten == pytest.approx(1 - remaining, abs=0.15)
    assert receipt.status != "erased" or remaining <= 0.02
