"""The solver against scikit-learn."""

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from otk.metrics.logistic_regression import fit_logistic_regression


@pytest.mark.parametrize("classes", [2, 3])
def test_underdetermined_fit_matches_scikit_learn(classes):
    rows, labels = torch.randn(60, 90), torch.arange(30) % classes
    expected = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8)).fit(rows[:30].double(), labels)
    actual = fit_logistic_regression(rows[:30], labels)(rows[30:]).softmax(1)
    assert abs(actual.numpy() - expected.predict_proba(rows[30:].double())).max() < 0.01
