"""Any number of references, and references from a user's own LightningModule."""

import pytest
import torch
from audit_cases import DATA, get_features, get_retrained_model
from blobs import X, Y, get_network
from lightning import seed_everything
from torch import nn
from torch.utils.data import DataLoader
from user_module import UserModule

import otk
from otk.unlearn.audit.classification import ClassificationAuditor

LOADERS = DATA | {"train_data": DataLoader(DATA["train_data"], 40)}


def run_auditor(original, **options):
    auditor = ClassificationAuditor(original, original, classes=[2], **LOADERS | options)
    return auditor, auditor.create_report()


def test_all_references_have_views_and_two_have_rows():
    models = [get_retrained_model(seed) for seed in (1, 2, 3)]
    pair = models[2][:-1], models[2][-1]
    auditor, report = run_auditor(
        get_network(), reference=[models[0], pair], ceiling=models[1], train_data=DATA["train_data"]
    )
    assert auditor.reference_names == ["reference", "second retraining", "retraining 3"]
    for name, model in zip(auditor.reference_names, models, strict=True):
        assert auditor.views[name].logits.equal(get_features(model).logits)
    assert list(report.entries) == ["original", "reference", "second retraining", "output masked", "unlearned"]


def test_a_list_of_encoder_and_head_is_one_reference():
    def count_references(reference):
        return len(ClassificationAuditor(get_network(), get_network(), reference, **DATA).name_references())

    assert count_references([get_network()[:-1], get_network()[-1]]) == count_references([get_network(), None]) == 1
    assert count_references([nn.Linear(12, 12), nn.Linear(12, 4)]) == 1
    assert count_references([get_network(), get_network()]) == 2
    with pytest.raises(otk.OTKError, match="could be a pair"):
        count_references([nn.Linear(12, 12), nn.Linear(12, 12)])


def test_references_of_a_user_module_are_trained_without_the_forget_set_and_cached(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that it is restored
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    seed_everything(0)
    original, batches, training_step = UserModule(), [], UserModule.training_step
    original.network[0].weight.data.fill_(100)
    monkeypatch.setattr(
        UserModule, "training_step", lambda self, batch: (batches.append(batch), training_step(self, batch))[1]
    )
    options = {"retrain": 3, "reference": get_retrained_model(1), "trainer": {"max_epochs": 2}}
    first, _ = run_auditor(original, **options)
    assert len(batches) == 2 * 2 * int((Y != 2).sum()) // 40 and all((labels != 2).all() for _, labels in batches)
    assert not batches[0][0].equal(batches[len(batches) // 2][0])
    for view in map(first.views.get, first.reference_names[1:]):
        assert (view.logits[: len(X)].argmax(1) == Y)[Y != 2].float().mean() > 0.9 and view.features.max() < 100
    assert (original.network[0].weight == 100).all()
    batches.clear()
    second, _ = run_auditor(original, **options)
    assert not batches and second.views["retraining 3"].logits.equal(first.views["retraining 3"].logits)
    run_auditor(original, retrain=1, trainer={"max_steps": 3})
    assert len(batches) == 3


def test_unknown_training_is_refused_and_a_factory_supplies_the_initial_weights():
    unresettable, trainer = UserModule(), {"max_steps": 1}
    unresettable.scale = nn.Parameter(torch.ones(1))
    cases = {
        "sets scale": (unresettable, {"trainer": trainer}),
        "is frozen": (UserModule().requires_grad_(False), {"trainer": trainer}),
        "max_epochs": (UserModule(), {"trainer": {"precision": 32}}),
        "batch size": (UserModule(), {"trainer": trainer, **DATA}),
        "cannot select": (UserModule(), {"trainer": trainer | {"devices": 2}}),
        "is a Sequential": (get_network(), {"trainer": trainer}),
    }
    for message, (original, options) in cases.items():
        with pytest.raises(otk.OTKError, match=message):
            run_auditor(original, retrain=True, **options)
    auditor, _ = run_auditor(unresettable, retrain=1, trainer=trainer, model_factory=UserModule)
    assert auditor.reference_names == ["reference"]
