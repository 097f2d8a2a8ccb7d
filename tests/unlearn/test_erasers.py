"""The checks that decide the status of a receipt."""

import torch
from blobs import GROUP, TEST_X, X, Y, create_dataset, create_proxied_model, get_network, select_samples
from torch import nn

import otk
from otk.proxy import routing


def test_class_request_does_not_restore_group():
    model = create_proxied_model()
    otk.forget(model, samples=select_samples(GROUP == 4))
    otk.forget(model, classes=[0, 2])
    assert otk.forget(model, samples=select_samples(GROUP == 4)).ok


def test_scattered_samples_are_ineffective_and_receipt_advises():
    model = create_proxied_model()
    receipt = otk.forget(model, samples=select_samples(slice(5)))
    assert (receipt.status, receipt.removed, receipt.ok) == ("ineffective", 5, False)
    assert "otk purge" in receipt.message
    assert model(TEST_X).equal(get_network()(TEST_X))
    repeat = otk.forget(model, samples=select_samples(slice(5)))
    assert (repeat.status, repeat.ok) == ("unchanged", False)


def test_group_with_scattered_samples_is_partial():
    receipt = otk.forget(create_proxied_model(), samples=select_samples((GROUP == 4) | (torch.arange(len(X)) < 12)))
    assert (receipt.status, receipt.ok) == ("partial", False)


def test_rerouted_but_recognized_group_is_partial(monkeypatch):
    monkeypatch.setattr(routing.GroupRoute, "forward", lambda _, features, __: torch.zeros(len(features), 1))
    receipt = otk.forget(create_proxied_model(), samples=select_samples(GROUP == 4))
    assert (receipt.status, receipt.check.forgotten, receipt.check.still_recognised) == ("partial", 1, 1)
    assert "still given their label" in receipt.message and not receipt.ok


def test_check_fails_for_constant_head():
    class ConstantClassHead(nn.Module):
        def forward(self, features):
            return get_network()[-1](features) + torch.tensor([1e3, 0, 0, 0])

    receipt = otk.forget(otk.attach((get_network()[:-1], ConstantClassHead()), create_dataset(X, Y)), classes=[0])
    assert receipt.status == "ineffective"
