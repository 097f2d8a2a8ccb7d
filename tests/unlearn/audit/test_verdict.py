"""The verdicts on models with a known history."""

from dataclasses import replace

import pytest
import torch
from audit_cases import DATA, create_erased_model, get_features, get_report, get_retrained_model
from blobs import GROUP, TEST_GROUP, X, Y, get_network, select_samples, train_network

import otk


def test_verdicts():
    report = get_report()
    assert {
        name: report[name].verdict for name in ("original", "output masked", "third", "damaged", "proxy, encoder only")
    } == {
        "original": "not forgotten",
        "output masked": "forgotten at the output only",
        "third": "consistent with retraining",
        "damaged": "damaged",
        "proxy, encoder only": "forgotten at the output only",
    }
    assert report["proxy, switch off"].figures["forget_accuracy"].value == 0
    assert not report.meets_requirement("output") and replace(report, audited=["third", "proxy"]).meets_requirement(
        "output"
    )
    assert not replace(report, audited=["output masked"]).meets_requirement("consistent")


def test_audit_accepts_retrained_models():
    report = otk.audit(
        get_network(),
        {str(seed): get_retrained_model(seed) for seed in range(3, 9)},
        get_retrained_model(1),
        ceiling=get_retrained_model(2),
        classes=[2],
        **DATA,
    )
    assert {report[name].verdict for name in report.audited} <= {"consistent with retraining", "inconclusive"}


@pytest.mark.parametrize("with_ceiling", [True, False])
def test_shifted_features_with_equal_logits_are_not_accepted(with_ceiling):
    reference, head = get_features(get_retrained_model(1)), get_retrained_model(1)[-1]
    null_direction = torch.linalg.svd(head.weight.detach()).Vh[-1]
    shifted = reference.features + 30 * null_direction * (reference.labels == 2)[:, None]
    assert torch.allclose(head(shifted), reference.logits, atol=1e-4)
    models = {"shifted": replace(reference, features=shifted), "same": reference}
    ceiling = get_features(get_retrained_model(2)) if with_ceiling else None
    report = otk.audit(get_features(get_network()), models, reference, ceiling=ceiling, classes=[2])
    assert report["shifted"].figures["agreement_forget"].value == 1
    assert report["shifted"].verdict != "consistent with retraining"
    assert report["same"].verdict == "consistent with retraining"


def test_no_model_is_consistent_without_a_reference():
    report = otk.audit(get_network(), {"proxy": create_erased_model(), "retrained": get_retrained_model(1)}, **DATA)
    verdicts = [report[name].verdict for name in ("original", "output masked", "proxy", "retrained")]
    assert verdicts == ["not forgotten", "forgotten at the output only", "forgotten at the output only", "inconclusive"]
    assert report["proxy"].figures["cka_forget"].note == "needs a reference"
    assert "no reference" in str(report) and "no reference" in report.save("out").read_text()


def test_underpowered_audit_is_inconclusive():
    retain_mask = torch.arange(len(X)) >= 12
    reference, ceiling = (train_network(X[retain_mask], Y[retain_mask], seed) for seed in (1, 2))
    report = otk.audit(
        get_network(), get_network(), reference, ceiling=ceiling, samples=select_samples(~retain_mask), **DATA
    )
    assert report["unlearned"].verdict == "inconclusive"
    assert report["unlearned"].figures["rho_logit"].note == "not resolvable"


def test_knowledge_of_a_group_is_detected_although_its_membership_is_not():
    in_group = (torch.cat([GROUP, TEST_GROUP]) == 4)[:, None]
    original, *retrained = (
        get_features(net) for net in (get_network(), *(train_network(X, Y, seed) for seed in (1, 2)))
    )
    references = [replace(view, logits=view.logits.roll(1, 1).where(in_group, view.logits)) for view in retrained]
    hidden = replace(original, logits=references[0].logits)
    report = otk.audit(original, hidden, references, samples=(GROUP == 4).nonzero().flatten())
    assert report["original"].verdict == "not forgotten" and "Forget accuracy: 100.0 %" in report["original"].reason
    assert report["unlearned"].verdict == "forgotten at the output only"
