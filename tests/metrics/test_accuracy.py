"""The output-level metrics against scikit-learn."""

import pytest
import torch
from metric_cases import (
    FORGET,
    LABELS,
    LOGITS,
)
from sklearn.metrics import accuracy_score
from torchmetrics import MetricCollection

from otk import metrics


def test_collection_does_not_group_metrics_with_different_classes():
    collection = MetricCollection({"first": metrics.ForgetAccuracy([1]), "second": metrics.ForgetAccuracy([2])})
    collection.update(torch.tensor([0]), torch.tensor([0]))  # after this batch their counts are equal
    collection.update(torch.tensor([1, 0]), torch.tensor([1, 2]))
    assert collection.compute() == {"first": 1, "second": 0}


def test_accuracies_match_scikit_learn():
    forget, retain = (accuracy_score(LABELS[mask], LOGITS.argmax(1)[mask]) for mask in (FORGET, ~FORGET))
    assert float(metrics.forget_accuracy(LOGITS, LABELS, FORGET)) == pytest.approx(forget)
    assert float(metrics.retain_accuracy(LOGITS, LABELS, FORGET)) == pytest.approx(retain)
    actual = metrics.harmonic_mean(torch.tensor(forget), torch.tensor(retain))
    assert float(actual) == pytest.approx(2 / (1 / (1 - forget) + 1 / retain))


def test_labels_in_a_column_and_a_single_logit():
    labels, logits = torch.tensor([0, 1, 1, 0]), torch.tensor([[-1.0], [2.0], [-0.5], [-3.0]])
    for predictions in (logits, torch.cat([0 * logits, logits], 1)):
        for targets in (labels, labels[:, None], labels[:, None].float()):
            assert metrics.accuracy(predictions, targets) == metrics.Accuracy()(predictions, targets) == 0.75
