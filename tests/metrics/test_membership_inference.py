"""The attacks against a scikit-learn pipeline."""

import plain_pipeline
import pytest
import torch
from metric_cases import (
    ATTACK_COLUMNS,
    LOGITS,
    MEMBER,
    ORIGINAL,
    N,
)

from otk import metrics


@pytest.mark.parametrize("name", ["badt", "pour", "sure"])
@pytest.mark.parametrize(("level", "values"), [("logit", LOGITS), ("representation", ORIGINAL)])
def test_attacks_match_scikit_learn(name, level, values):
    actual = getattr(metrics, f"{name}_attack")(values, *ATTACK_COLUMNS, level)
    assert float(actual) == pytest.approx(
        plain_pipeline.compute_attack_rate(name, level, values, *ATTACK_COLUMNS), abs=0.01
    )


@pytest.mark.parametrize("name", ["badt", "pour", "sure"])
def test_attacks_detect_separable_members_and_score_only_held_out_samples(name):
    assert metrics.attack_calls(name, "representation", ORIGINAL + 9 * MEMBER[:, None], *ATTACK_COLUMNS).all()
    noise = torch.randn(N, 600)  # an attack could memorize this
    calls = metrics.attack_calls(name, "representation", noise, *ATTACK_COLUMNS, score_all=True)
    assert float(calls.double().mean()) == pytest.approx(0.5, abs=0.1) and len(calls) >= 400
