"""The membership inference attacks BadT, POUR and SURE, as configured by Yong, Ong and Chan (2026).

Each takes one row per sample of the training set (`member`) and the test set, and returns the fraction of the scored
forget samples that it classifies as members. The target is the reference model's rate, not zero.
"""

__lazy_modules__ = ["sklearn.model_selection", "sklearn.utils"]

from typing import Any, ClassVar, Literal, get_args

import numpy as np
import torch
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.utils import resample
from torch import Tensor

from otk.metrics.base import SampleMetric, check_same_length
from otk.metrics.logistic_regression import fit_logistic_regression, fit_standardizer, flatten_features

Attack = Literal["pour", "badt", "sure"]
Level = Literal["logit", "representation"]
_SEED, _FOLD_COUNT, _NEIGHBOR_COUNT, _MIN_SAMPLE_COUNT = 42, 5, 5, 10


def entropy(logits: Tensor) -> Tensor:
    """Compute the entropy of each prediction, which is the membership signal at the logit level."""
    probabilities = logits.double().softmax(1)
    return -(probabilities * (probabilities + 1e-10).log()).sum(1)


def attack_calls(
    attack: Attack,
    level: Level,
    values: Tensor,
    labels: Tensor,
    member: Tensor,
    forget: Tensor,
    score_all: bool = False,
) -> Tensor:
    """Return, for each scored forget sample in row order, whether the attack classifies it as a member.

    Args:
        attack: `badt` separates retained from test samples, and scores all forget samples. `pour` (logistic
            regression, 5 folds) and `sure` (5 nearest neighbors, 80/20 split) separate training from test samples,
            and score only held-out forget samples.
        level: Whether `values` are logits, of which the entropy is used, or features.
        values: One row per sample.
        labels: The class indices, by which all splits are stratified.
        member: The mask of the training samples.
        forget: The mask of the training samples that were to be erased.
        score_all: Also score the forget samples outside the attack's subsample, which reduces the variance.
    """
    check_same_length(values, labels, member, forget)
    if attack not in get_args(Attack) or level not in get_args(Level):
        raise ValueError(f"Expected one of {get_args(Attack)} and one of {get_args(Level)}, got {attack=}, {level=}.")

    def select_inputs(indices: np.ndarray) -> Tensor:
        rows = values[torch.from_numpy(indices)]
        return flatten_features(entropy(rows) if level == "logit" else rows)

    member = member.bool()
    is_member = member.cpu().numpy()
    is_forget = forget.bool().cpu().numpy() & is_member
    strata = 2 * labels.cpu().numpy() + is_member
    pool = _sample_balanced(strata, is_member & ~is_forget if attack == "badt" else is_member, ~is_member)
    is_unpooled = is_forget & (score_all or attack == "badt")
    is_unpooled[pool] = False
    splits = _create_splits(pool, strata[pool], cross_validate=attack == "pour")
    unpooled_chunks = np.array_split(np.flatnonzero(is_unpooled), len(splits))
    predict = _predict_nearest_neighbors if attack == "sure" else _predict_logistic
    predictions = torch.full_like(labels, -1)
    for (train, held_out), unpooled in zip(splits, unpooled_chunks, strict=True):
        if len(scored := np.concatenate([held_out[is_forget[held_out]], unpooled])):
            predictions[scored] = predict(select_inputs(train), member[train], select_inputs(scored))
    if (predictions < 0).all():
        raise ValueError(f"None of the {is_forget.sum()} forget samples was scored. Add more, or pass score_all=True.")
    return predictions[predictions >= 0].bool()


def badt_attack(values: Tensor, labels: Tensor, member: Tensor, forget: Tensor, level: Level = "logit") -> Tensor:
    """Compute the success rate of the Bad Teacher attack. On features, it detects the class rather than membership."""
    return attack_calls("badt", level, values, labels, member, forget).double().mean()


def pour_attack(values: Tensor, labels: Tensor, member: Tensor, forget: Tensor, level: Level = "logit") -> Tensor:
    """Compute the success rate of the POUR attack, which the audit paper recommends at both levels."""
    return attack_calls("pour", level, values, labels, member, forget).double().mean()


def sure_attack(values: Tensor, labels: Tensor, member: Tensor, forget: Tensor, level: Level = "logit") -> Tensor:
    """Compute the success rate of the SURE attack."""
    return attack_calls("sure", level, values, labels, member, forget).double().mean()


class _AttackMetric(SampleMetric):
    attack: ClassVar[Attack]
    state_ndims: ClassVar = {"index": 1, "inputs": 2, "labels": 1, "member": 1, "forget": 1}

    def __init__(self, level: Level = "logit", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.level = level

    def update(self, values: Tensor, labels: Tensor, member: Tensor, forget: Tensor, index: Tensor) -> None:
        """Add a batch. `index` must be unique across the training and test sets, as in their concatenation."""
        self._append_samples(index, values, labels, member, forget)

    def compute(self) -> Tensor:
        values, labels, member, forget = self._get_columns()
        return attack_calls(self.attack, self.level, values, labels.long(), member, forget).double().mean()


class BadTAttack(_AttackMetric):
    """See `badt_attack`."""

    attack = "badt"


class POURAttack(_AttackMetric):
    """See `pour_attack`."""

    attack = "pour"


class SUREAttack(_AttackMetric):
    """See `sure_attack`."""

    attack = "sure"


def _sample_balanced(strata: np.ndarray, is_member: np.ndarray, is_test: np.ndarray) -> np.ndarray:
    """Return the indices of all test samples, and of a stratified sample of at most as many members."""
    members, tests = np.flatnonzero(is_member), np.flatnonzero(is_test)
    if min(counts := (len(members), len(tests))) < _MIN_SAMPLE_COUNT:
        raise ValueError(f"An attack needs {_MIN_SAMPLE_COUNT} training and test samples each, got {counts}.")
    if len(members) > len(tests):
        members = resample(members, replace=False, n_samples=len(tests), stratify=strata[members], random_state=_SEED)
    return np.concatenate([members, tests])


def _create_splits(pool: np.ndarray, strata: np.ndarray, cross_validate: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    if np.unique(strata, return_counts=True)[1].min() < _FOLD_COUNT:
        strata = strata % 2  # a class has fewer samples than there are folds, so stratify by membership only
    if not cross_validate:
        return [tuple(train_test_split(pool, test_size=0.2, stratify=strata, random_state=_SEED))]
    folds = StratifiedKFold(_FOLD_COUNT, shuffle=True, random_state=_SEED).split(pool, strata)
    return [(pool[train], pool[held_out]) for train, held_out in folds]


def _predict_logistic(inputs: Tensor, member: Tensor, queries: Tensor) -> Tensor:
    return fit_logistic_regression(inputs, member.long(), balanced=True)(queries).argmax(1)


def _predict_nearest_neighbors(inputs: Tensor, member: Tensor, queries: Tensor) -> Tensor:
    standardize = fit_standardizer(inputs)
    squared_norms = (inputs := standardize(inputs)).square().sum(1)
    distances = (torch.addmm(squared_norms, part, inputs.T, alpha=-2) for part in standardize(queries).split(256))
    neighbors = torch.cat([part.topk(_NEIGHBOR_COUNT, largest=False).indices for part in distances])
    return (2 * member[neighbors].sum(1) > _NEIGHBOR_COUNT).long()
