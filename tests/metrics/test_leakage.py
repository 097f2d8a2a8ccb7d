"""The ROC summaries against scikit-learn."""

import pytest
from metric_cases import (
    MEMBER,
    ORIGINAL,
)
from sklearn.metrics import roc_auc_score, roc_curve

from otk import metrics


def test_roc_summaries_match_scikit_learn_on_large_tied_scores():
    scores = (ORIGINAL[:, 0] * 3).round() * 100
    fpr, tpr, _ = roc_curve(MEMBER, scores, drop_intermediate=False)
    assert float(metrics.membership_auc(scores, MEMBER)) == pytest.approx(roc_auc_score(MEMBER, scores))
    assert float(metrics.true_positive_rate(scores, MEMBER, 0.05)) == pytest.approx(tpr[fpr <= 0.05].max())
