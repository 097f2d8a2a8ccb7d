"""The arguments of otk.audit."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from audit_cases import DATA, get_features
from blobs import GROUP, X, create_proxied_model, get_network, select_samples, train_network

import otk
from otk.unlearn.audit import classification


def test_retrain_function_receives_only_retained_data():
    calls = []

    def retrain_model(data, seed):
        x, y = map(torch.stack, zip(*data, strict=True))
        calls.append((x, seed))
        return train_network(x, y, seed)

    report = otk.audit(
        get_network(), create_proxied_model(), samples=select_samples(GROUP == 4), retrain=retrain_model, **DATA
    )
    assert all(x.equal(X[GROUP != 4]) for x, _ in calls) and len({seed for _, seed in calls}) == 2
    assert report.figures["reference"]["forget_accuracy"] == 1  # the class's other groups teach it this one
    assert report["unlearned"].verdict == "inconclusive" and "output masked" not in report.entries


def test_invalid_arguments_raise():
    original = get_features(get_network())
    Path("broken.npz").write_text("no")
    cases = {
        "Cannot infer the forget set": lambda: otk.audit(original, original),
        "Did you mean 'cat'": lambda: otk.audit(get_network(), get_network(), classes=["kat"], **DATA),
        "another order": lambda: otk.audit(original, replace(original, labels=original.labels.flip(0)), classes=[2]),
        "train_data and test_data are needed": lambda: otk.audit(original, get_network(), classes=[2]),
        "Cannot read": lambda: otk.audit(original, "broken.npz", classes=[2]),
        "NaN": lambda: replace(original, features=original.features * torch.nan),
        "not in train_data": lambda: otk.audit(get_network(), get_network(), samples=DATA["test_data"], **DATA),
        "carries its recipe": lambda: otk.audit(get_network(), get_network(), classes=[2], retrain=True, **DATA),
    }
    for message, call in cases.items():
        with pytest.raises(otk.OTKError, match=message):
            call()


def test_large_training_set_is_sampled_and_references_still_train_on_all_of_it(monkeypatch):
    monkeypatch.setattr(classification, "MAX_SAMPLE_COUNT", 100)
    sizes, model = [], create_proxied_model()
    otk.forget(model, classes=[2])
    report = otk.audit(get_network(), model, retrain=lambda data, _: sizes.append(len(data)) or get_network(), **DATA)
    view = report.formatter.features["original"]
    assert sizes == [360, 360] and (view.member.sum(), (view.labels[view.member] == 2).sum()) == (200, 100)
    assert [report.figures["unlearned"][f"{name}_accuracy"] for name in ("forget", "retain")] == [0, 1]
