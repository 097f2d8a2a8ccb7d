"""Predictions and features in knockout mode."""

import pytest
import torch
from blobs import GROUP, TEST_GROUP, TEST_X, TEST_Y, create_proxied_model, get_network, select_samples

import otk


def test_model_equals_original_before_requests():
    assert create_proxied_model()(TEST_X).equal(get_network()(TEST_X))


@pytest.mark.parametrize("erased", [[0], [3], [1, 2], [0, 1, 3]])
def test_predictions_equal_masking_with_switch_disabled(erased):
    model = create_proxied_model()
    receipt = otk.forget(model, classes=erased)
    masked = get_network()(TEST_X).index_fill(1, torch.tensor(erased), -torch.inf).argmax(1)
    assert (receipt.status, receipt.removed) == ("erased", 120 * len(erased))
    assert model(TEST_X).softmax(1)[:, erased].count_nonzero() == 0
    model.switch = False
    assert model(TEST_X).argmax(1).equal(masked)
    assert torch.allclose(model.head(model.features(TEST_X)), model(TEST_X))


def test_only_erased_class_is_rerouted():
    model = create_proxied_model()
    otk.forget(model, classes="cat")
    is_unchanged = (model.features(TEST_X) == model.encoder(TEST_X)).all(1)
    assert not is_unchanged[TEST_Y == 2].any()
    assert is_unchanged[TEST_Y != 2].float().mean() > 0.97


def test_group_is_rerouted_and_its_class_is_retained():
    model = create_proxied_model()
    receipt = otk.forget(model, samples=select_samples(GROUP == 4))
    is_rerouted = (model.features(TEST_X) != model.encoder(TEST_X)).any(1)
    is_correct = model(TEST_X).argmax(1) == TEST_Y
    assert receipt.status == "erased" and receipt.retired_tokens > 0 and not model.erased_classes
    assert is_rerouted[TEST_GROUP == 4].all()
    assert is_correct[TEST_GROUP == 4].float().mean() < 0.2
    assert is_correct[TEST_GROUP != 4].float().mean() > 0.98
