"""Post-training. tests/utilities/test_distributed.py compares it across numbers of ranks."""

import random

import numpy as np
import pytest
import torch
from blobs import X, Y, create_dataset, create_proxied_model, get_network

import otk
from otk.proxy.config import Settings
from otk.proxy.quantizer import MOMENTUM, Quantizer
from otk.tasks import Classification


def create_quantizer():
    model = create_proxied_model()

    def compute_prediction_loss(expected, actual):
        return Classification().compute_consistency_loss(model.head(expected), model.head(actual))

    return Quantizer(model.proxy.codebook, compute_prediction_loss, Settings()), model.encoder(X)


def test_step_updates_moving_averages():
    quantizer, features = create_quantizer()
    codebook = quantizer.initial
    embeddings = (features - codebook.center) @ codebook.down_projection
    weights = (-torch.cdist(embeddings, codebook.centroids).square() / codebook.temperature).softmax(1)
    counts = MOMENTUM * quantizer.counts + (1 - MOMENTUM) * weights.sum(0)
    sums = MOMENTUM * quantizer.sums + (1 - MOMENTUM) * weights.T @ embeddings
    losses = quantizer.compute_losses(features)
    torch.testing.assert_close((quantizer.counts, quantizer.sums), (counts, sums), atol=1e-3, rtol=1e-3)
    expected = (weights @ codebook.centroids - embeddings).square().mean().item()
    assert losses["reconstruction"].item() == pytest.approx(expected, rel=1e-2)


def test_training_decreases_all_losses():
    quantizer, features = create_quantizer()
    before = create_quantizer()[0].compute_losses(features)
    quantizer.fit_features(features, epoch_count=30)
    after = quantizer.compute_losses(features)
    assert [name for name in before if not after[name] < before[name]] == []


def test_training_preserves_global_random_state(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")  # as after `seed_everything`, whose seed `Trainer.fit` applies again
    net, expected = get_network(), (random.getstate(), np.random.get_state()[1].tolist())
    otk.attach(net, create_dataset(X, Y), "paper")
    assert (random.getstate(), np.random.get_state()[1].tolist()) == expected
