"""The contract of every metric class: batching, casts, merging and logging."""

import doctest
import importlib

import pytest
import torch
from lightning import LightningModule, Trainer
from metric_cases import (
    ATTACK_COLUMNS,
    FORGET,
    LABELS,
    LOGITS,
    METRIC_CASES,
    ORIGINAL,
    REFERENCE,
    UNLEARNED,
    N,
    update_metric,
)
from torchmetrics import MetricCollection

from otk import metrics


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.cka(torch.full((9, 2), 0.1), ORIGINAL[:9]), "x does not vary"),
        (lambda: metrics.cka(ORIGINAL, UNLEARNED * torch.nan), "y holds NaN"),
        (lambda: metrics.cka(ORIGINAL[:3], UNLEARNED[:3], unbiased=True), "at least 4"),
        (lambda: metrics.cka(ORIGINAL[:3], UNLEARNED), "one row per sample"),
        (lambda: metrics.cka(ORIGINAL[:0], UNLEARNED[:0]), "no samples"),
        (lambda: metrics.shift_cosine(ORIGINAL, ORIGINAL, REFERENCE), "no direction"),
        (lambda: metrics.leakage_ratio(*torch.tensor([0.1, 0.5, 0.5])), "undefined"),
        (lambda: metrics.forget_accuracy(LOGITS, LABELS, LABELS < 0), "no forget samples"),
        (lambda: metrics.pour_attack(LOGITS, LABELS, LABELS >= 0, FORGET), "10 training and test samples"),
        (lambda: metrics.linear_probe(ORIGINAL * torch.nan, LABELS, FORGET), "NaN"),
    ],
)
def test_undefined_metric_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", METRIC_CASES)
def test_class_matches_function_across_batches_and_parent_casts(name, device):
    create_metric, function, columns = METRIC_CASES[name]
    parent = torch.nn.ModuleList([create_metric()]).to(device)
    update_metric(parent[0], columns, torch.arange(9))
    parent[0].reset()
    for rows in torch.randperm(N).split(700):
        update_metric(parent[0], columns, rows)
        parent.to(torch.bfloat16)
    assert float(parent[0].compute()) == pytest.approx(float(function(*columns)), abs=1e-7 if device == "cpu" else 0.01)


@pytest.mark.parametrize("name", METRIC_CASES)
def test_class_supports_set_dtype_and_merge_state(name):
    create_metric, function, columns = METRIC_CASES[name]
    first, second = create_metric(), create_metric()
    update_metric(first, columns, torch.arange(0, N, 2))
    update_metric(second, columns, torch.arange(1, N, 2))
    first.set_dtype(torch.half).merge_state(second)
    assert float(first.compute()) == pytest.approx(float(function(*columns)), abs=2e-3)


def test_metrics_support_collections_and_self_log():
    class LoggingModule(LightningModule):
        def __init__(self):
            super().__init__()
            self.outputs = MetricCollection([metrics.ForgetAccuracy([0]), metrics.RetainAccuracy([0])])
            self.similarities = MetricCollection({"biased": metrics.CKA(), "unbiased": metrics.CKA(unbiased=True)})
            self.attack = metrics.POURAttack()

        def test_step(self, rows):
            self.outputs.update(LOGITS[rows], LABELS[rows])
            self.similarities.update(ORIGINAL[rows], UNLEARNED[rows])
            self.attack.update(LOGITS[rows], *(column[rows] for column in ATTACK_COLUMNS), rows)
            self.log_dict({**self.outputs, **self.similarities, "attack": self.attack}, batch_size=1)

    trainer = Trainer(accelerator="cpu", precision="bf16-mixed", logger=False, enable_progress_bar=False)
    (logged,) = trainer.test(LoggingModule(), iter(torch.arange(N).split(500)), verbose=False)
    expected = {
        "ForgetAccuracy": metrics.forget_accuracy(LOGITS, LABELS, LABELS == 0),
        "RetainAccuracy": metrics.retain_accuracy(LOGITS, LABELS, LABELS == 0),
        "biased": metrics.cka(ORIGINAL, UNLEARNED),
        "unbiased": metrics.cka(ORIGINAL, UNLEARNED, unbiased=True),
        "attack": metrics.pour_attack(LOGITS, *ATTACK_COLUMNS),
    }
    assert logged == pytest.approx({name: float(value) for name, value in expected.items()})


@pytest.mark.parametrize("module", ["accuracy", "cka", "leakage"])
def test_doctests(module):
    results = doctest.testmod(importlib.import_module(f"otk.metrics.{module}"))
    assert results.attempted and not results.failed


@pytest.mark.parametrize("name", METRIC_CASES)
def test_forward_returns_the_batch_value_and_accumulates(name):
    create_metric, function, columns = METRIC_CASES[name]
    metric = create_metric()
    for indices in torch.arange(N).view(-1, 2).T:
        batch = [column[indices] for column in columns]
        value = metric(*batch, *([indices] if hasattr(metric, "index") else []))
        assert float(value) == pytest.approx(float(function(*batch)), abs=2e-3)
    assert float(metric.compute()) == pytest.approx(float(function(*columns)), abs=2e-3)


@pytest.mark.parametrize("name", METRIC_CASES)
def test_compute_without_samples_raises(name):
    with pytest.warns(UserWarning, match="before the"), pytest.raises(ValueError, match=r"has no .*samples"):
        METRIC_CASES[name][0]().compute()
