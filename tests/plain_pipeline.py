"""The attacks and the probe as a plain scikit-learn pipeline: the reference for tests and benchmarks."""

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import resample


def compute_attack_rate(name, level, values, labels, member, forget):
    values, labels, member, forget = (tensor.numpy() for tensor in (values, labels, member, forget))
    if level == "logit":
        probabilities = np.exp(values.astype(float) - values.max(1, keepdims=True))
        probabilities /= probabilities.sum(1, keepdims=True)
        values = -(probabilities * np.log(probabilities + 1e-10)).sum(1, keepdims=True)
    members, non_members = np.flatnonzero(member & ~forget if name == "badt" else member), np.flatnonzero(~member)
    members = resample(members, replace=False, n_samples=len(non_members), stratify=labels[members], random_state=42)
    pool = np.concatenate([members, non_members])
    strata = 2 * labels[pool] + member[pool]
    if name == "pour":
        splits = [(pool[a], pool[b]) for a, b in StratifiedKFold(5, shuffle=True, random_state=42).split(pool, strata)]
    else:
        splits = [train_test_split(pool, test_size=0.2, stratify=strata, random_state=42)]
    rates = []
    for train, held_out in splits:
        classifier = (
            KNeighborsClassifier(5) if name == "sure" else LogisticRegression(max_iter=1000, class_weight="balanced")
        )
        model = make_pipeline(StandardScaler(), classifier).fit(values[train], member[train])
        rates.append(model.predict(values[forget if name == "badt" else held_out[forget[held_out]]]).mean())
    return float(np.mean(rates))


def compute_probe_accuracy(features, labels, forget):
    features, labels, forget = (tensor.numpy() for tensor in (features, labels, forget))
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(features, labels)
    return model.score(features[forget], labels[forget])
