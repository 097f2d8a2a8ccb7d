"""Feature extraction, and saved features."""

import copy

import torch
from audit_cases import DATA, get_features, get_report, get_retrained_model
from blobs import X, Y, create_dataset, get_network
from torch import nn

import otk


def test_each_sample_is_encoded_once():
    recorded_inputs, net = [], copy.deepcopy(get_network())
    model = otk.attach(net, create_dataset(X, Y))
    otk.forget(model, classes=[2])
    for layer in (net[0], model.encoder.network[0]):
        layer.register_forward_hook(lambda _, inputs, __: recorded_inputs.append(inputs[0]))
    otk.audit(net, model, **DATA)
    assert (torch.cat(recorded_inputs)[:, None] == X).all(2).sum(0).unique().tolist() == [1]


def test_operations_after_the_last_linear_layer_are_audited():
    class MaskedClassifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = get_network()

        def forward(self, x):
            return self.net(x).index_fill(1, torch.tensor(2), -torch.inf)

    report = otk.audit(get_network(), MaskedClassifier(), get_retrained_model(1), classes=[2], **DATA)
    assert report["unlearned"].figures == report["output masked"].figures


def test_saved_features_give_equal_metrics():
    report = get_report()
    for name, model in (
        ("original", get_network()),
        ("third", get_retrained_model(4)),
        ("reference", get_retrained_model(1)),
    ):
        get_features(model).save(f"{name}.npz")
    saved_report = otk.audit("original.npz", "third.npz", "reference.npz", samples=(Y == 2).nonzero().flatten())
    for name in ("cka_forget", "pour_logit", "probe_forget"):
        assert saved_report["unlearned"].figures[name] == report["third"].figures[name]
