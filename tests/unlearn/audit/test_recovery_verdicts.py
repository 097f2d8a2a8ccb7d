"""The verdicts on networks that memorize their data, and on models that only hide it."""

import copy
import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

import otk
from otk.unlearn.audit.evidence import measure_auc

CONSISTENT, OUTPUT_ONLY = "consistent with retraining", "forgotten at the output only"
GENERATOR = torch.Generator().manual_seed(0)
LABELS = torch.arange(2400) % 6
INPUTS = torch.randn(2400, 60, generator=GENERATOR) + 2.5 * F.one_hot(LABELS, 60)
DATA = {"train_data": TensorDataset(INPUTS[:900], LABELS[:900]), "test_data": TensorDataset(INPUTS[900:], LABELS[900:])}
FORGET_MASKS = {"nothing": LABELS[:900] < 0, "class": LABELS[:900] == 0, "scattered": torch.arange(900) < 240}
ROTATION = torch.linalg.qr(torch.randn(16, 16, generator=GENERATOR)).Q


@functools.cache
def train_network(request="nothing", seed=0):
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(60, 64), nn.ReLU(), nn.Linear(64, 8), nn.Linear(8, 6))
    optimizer = torch.optim.Adam(network.parameters(), 0.01, weight_decay=3e-3)
    inputs, labels = DATA["train_data"][~FORGET_MASKS[request]]
    for _ in range(150):
        optimizer.zero_grad()
        F.cross_entropy(network(inputs), labels).backward()
        optimizer.step()
    return network.eval()


def run_audit(request, models, reference_count=2, **options):
    references = [train_network(request, seed) for seed in range(1, 1 + reference_count)]
    indices = FORGET_MASKS[request].nonzero().flatten()
    return otk.audit(train_network(), models, references, samples=indices, **DATA, **options)


@pytest.mark.parametrize("reference_count", [1, 4])
@pytest.mark.parametrize("request_name", ["class", "scattered"])
def test_retrainings_are_accepted_and_hidden_knowledge_is_rejected(request_name, reference_count):
    original, retrained = (otk.extract(model, **DATA) for model in (train_network(), train_network(request_name, 10)))
    mixed = torch.cat([retrained.features, 1e-3 * original.features], 1) @ ROTATION
    models = {str(seed): train_network(request_name, seed) for seed in (10, 11, 12)}
    models["mixed"] = replace(retrained, features=mixed)
    models["original features"] = replace(retrained, features=original.features)
    report = run_audit(request_name, models, reference_count)
    assert [report[name].verdict for name in ("original", *models)] == [
        "not forgotten", CONSISTENT, CONSISTENT, CONSISTENT, OUTPUT_ONLY, OUTPUT_ONLY
    ]  # fmt: skip
    assert report.figures["mixed"]["recovered_fraction"] > 0.7 > 0.3 > report.figures["10"]["recovered_fraction"]
    assert (report.figures["original"]["lira_auc"] is not None) == (
        request_name == "scattered" and reference_count == 4
    )


def test_lowered_logit_is_rejected_although_the_features_are_a_retrained_model():
    original, retrained = (otk.extract(model, **DATA) for model in (train_network(), train_network("class", 10)))
    report = run_audit("class", replace(retrained, logits=original.logits - 30 * F.one_hot(torch.tensor(0), 6)))
    assert report.figures["unlearned"]["forget_accuracy"] == 0
    assert report["unlearned"].verdict == OUTPUT_ONLY and "from the model's output" in report["unlearned"].reason


def test_samples_that_are_marked_out_by_errors_count_as_damage():
    retrained = otk.extract(train_network("scattered", 10), **DATA)
    penalty = 20 * F.one_hot(LABELS, 6) * (torch.arange(2400) < 240)[:, None]
    assert (
        run_audit("scattered", replace(retrained, logits=retrained.logits - penalty))["unlearned"].verdict == "damaged"
    )


def test_relearning_separates_the_original_from_retrained_models_and_changes_no_weights():
    weights = copy.deepcopy(train_network().state_dict())
    report = run_audit("class", train_network("class", 10), relearn=True)
    values = {name: metrics["relearning"] for name, metrics in report.figures.items()}
    assert values["output masked"] == values["original"] > max(values["reference"], values["unlearned"])
    assert report["unlearned"].verdict == CONSISTENT
    torch.testing.assert_close(train_network().state_dict(), weights, rtol=0, atol=0)
    with pytest.raises(otk.OTKError, match="test samples of wholly erased classes"):
        run_audit("scattered", train_network(), relearn=True)
    with pytest.raises(otk.OTKError, match="given as saved features"):
        run_audit("class", otk.extract(train_network(), **DATA), relearn=True)


def test_standard_error_of_the_auc_matches_its_spread_over_samples():
    is_positive, generator = torch.arange(300) < 100, torch.Generator().manual_seed(0)
    draws = (torch.randn(300, 300, generator=generator) + is_positive).round(decimals=1)
    results = [measure_auc(scores, is_positive) for scores in draws]
    assert results[0].strength == pytest.approx(roc_auc_score(is_positive, draws[0]))
    spread = np.std([result.strength for result in results])
    assert np.mean([float(result.influences.norm()) for result in results]) == pytest.approx(spread, rel=0.15)
