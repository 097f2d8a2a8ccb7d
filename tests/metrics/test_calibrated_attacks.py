"""The calibrated membership attacks, against their formulas and on scores with a known truth."""

import numpy as np
import pytest
import torch
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from otk import metrics

GENERATOR = torch.Generator().manual_seed(0)
MEMBER = torch.arange(2000) < 500
DIFFICULTY = 5 * torch.randn(2000, generator=GENERATOR)
REFERENCES = DIFFICULTY[:, None] + 0.5 * torch.randn(2000, 8, generator=GENERATOR)
RETRAINED = DIFFICULTY + 0.5 * torch.randn(2000, generator=GENERATOR)
ORIGINAL = RETRAINED + 1.5 * MEMBER


@pytest.mark.parametrize("reference_count", [1, 4])
@pytest.mark.parametrize("a", [0.0, 0.3, 1.0])
def test_rmia_equals_the_pairwise_formula(reference_count, a):
    """The offline formula of the paper's implementation, ml_privacy_meter, with gamma = 1."""
    target, out = ORIGINAL.double().sigmoid(), REFERENCES[:, :reference_count].double().sigmoid()
    ratios = target.numpy() / ((1 + a) / 2 * out.numpy().mean(1) + (1 - a) / 2)
    expected = np.mean(ratios[:, None] / ratios[~MEMBER.numpy()] > 1, axis=1)
    np.testing.assert_allclose(metrics.rmia_scores(target, out, ~MEMBER, a), expected)


@pytest.mark.parametrize("attack", ["calibrated", "rmia", "lira"])
def test_attack_finds_members_and_is_at_chance_on_a_retrained_model(attack):
    assert roc_auc_score(MEMBER, ORIGINAL) < 0.62
    assert metrics.calibrated_attack(ORIGINAL, REFERENCES, MEMBER, attack) > 0.68
    assert metrics.calibrated_attack(RETRAINED, REFERENCES, MEMBER, attack) == pytest.approx(0.5, abs=0.04)


def test_calibrated_scores_ignore_the_scale_and_offset_of_the_logits():
    scores = metrics.calibrated_scores(ORIGINAL, REFERENCES, ~MEMBER)
    rescaled = metrics.calibrated_scores(3 * ORIGINAL + 7, REFERENCES, ~MEMBER)
    torch.testing.assert_close(rescaled, 3 * scores, atol=1e-4, rtol=0)


def test_hardest_fraction_selects_the_lowest_reference_margins():
    is_hardest = REFERENCES.mean(1) < REFERENCES.mean(1).quantile(0.1)
    expected = roc_auc_score(MEMBER[is_hardest], metrics.lira_scores(ORIGINAL, REFERENCES)[is_hardest])
    assert metrics.calibrated_attack(ORIGINAL, REFERENCES, MEMBER, "lira", 0.1) == pytest.approx(expected)


def test_ulira_equals_the_gaussian_log_likelihood_ratio():
    out, unlearned = (torch.randn(50, 64, generator=GENERATOR).double() * scale + scale for scale in (1, 2))
    densities = [norm.logpdf(ORIGINAL[:50], shadow.mean(1), shadow.std(1)) for shadow in (unlearned, out)]
    np.testing.assert_allclose(metrics.ulira_scores(ORIGINAL[:50], unlearned, out), densities[0] - densities[1])
    with pytest.raises(ValueError, match="at least 2 shadow models, got 1"):
        metrics.ulira_scores(ORIGINAL[:50], unlearned[:, :1], out)


def test_label_margins_are_log_odds_and_finite_for_masked_logits():
    logits, labels = torch.randn(20, 4, generator=GENERATOR).double(), torch.arange(20) % 4
    torch.testing.assert_close(metrics.label_margins(logits, labels), logits.softmax(1)[range(20), labels].logit())
    logits[:, 0] = -torch.inf
    assert metrics.label_margins(logits, labels).isfinite().all()
