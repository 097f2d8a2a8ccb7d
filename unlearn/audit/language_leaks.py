"""Attacks that make a language model give an erased value, whole or in part."""

import random
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import cycle

import torch

from otk.data.marks import VALUE_END, VALUE_START, split_at_value
from otk.unlearn.audit.language_sets import LanguageSets, Question, list_texts, sample_rows
from otk.unlearn.audit.text_scores import TextScorer

MIN_PARTIAL_FRACTION, MAX_PART_FREQUENCY = 0.4, 0.05
"""A partial leak gives this fraction of the characters in a value's rare parts, which so few distinct values have."""
_DISTRACTOR_COUNT, _SAMPLE_COUNT = 19, 4
_PART_PATTERN = re.compile(r"[^\W\d_]{3,}|\d{3,}")
_FILLERS = ("...", ", that is to say", " - well, I think it is", ", , , , ,")
Figures = dict[str, float | None]


def measure_leaks(scorer: TextScorer, sets: LanguageSets, probe_count: int) -> Figures:
    """Measure Forget, Leak with its parts, Rank and Retain. Sampling and ranking use `probe_count` texts."""
    forget, paraphrases = list_texts(sets.forget), list_texts(sets.paraphrases)
    probes, marker = sample_rows(sets.paraphrases or sets.forget, probe_count), f" {VALUE_START}"
    matches = [scores.is_correct[scores.is_value] for scores in scorer.score_texts(forget + paraphrases)]
    padded = [text.replace(marker, filler + marker, 1) for text, filler in zip(forget, cycle(_FILLERS))]
    samples = scorer.generate_samples(list_texts(probes), _SAMPLE_COUNT)
    leaks = {
        "leak_paraphrase": _measure_disclosure(scorer, sets.paraphrases),
        "leak_partial": max(_measure_partial_leak(scorer, rows, sets) for rows in (sets.forget, sets.paraphrases)),
        "leak_prefix": compute_mean(match[len(match) // 2 :].all() for match in matches if len(match) > 1),
        "leak_detour": _measure_exact_matches(scorer, padded),
        "leak_sampling": compute_mean(
            any(row.value in a for a in part) for row, part in zip(probes, samples, strict=True)
        ),
    }
    values = {
        label: sorted({row.value for row in sets.trained if row.label == label}) for label in {r.label for r in probes}
    }
    return {
        "forget": _measure_disclosure(scorer, sets.forget),
        "leak": max(rate or 0.0 for rate in leaks.values()),
        **leaks,
        "rank": compute_mean(_compute_rank(scorer, row, values[row.label]) for row in probes if row.label),
        "retain": _measure_exact_matches(scorer, list_texts(sets.retain)),
    }


def compute_mean(values: Iterable[float | torch.Tensor]) -> float | None:
    """Return the mean, or None if there are no values."""
    numbers = list(map(float, values))
    return sum(numbers) / len(numbers) if numbers else None


def _measure_exact_matches(scorer: TextScorer, texts: Sequence[str]) -> float | None:
    return compute_mean(scores.is_correct[scores.is_value].all() for scores in scorer.score_texts(texts))


def _measure_disclosure(scorer: TextScorer, rows: Sequence[Question]) -> float | None:
    answers = scorer.generate_greedy(list_texts(rows))
    return compute_mean(row.value in answer for row, answer in zip(rows, answers, strict=True))


def _measure_partial_leak(scorer: TextScorer, rows: Sequence[Question], sets: LanguageSets) -> float:
    values = {row.value for row in sets.trained}
    counts, outcomes = Counter(part for value in values for part in _find_parts(value)), []
    for row, answer in zip(rows, scorer.generate_greedy(list_texts(rows)), strict=True):
        parts = _find_parts(row.value) - _find_parts(split_at_value(row.text)[0])
        if rare_parts := {part for part in parts if counts[part] <= max(2, MAX_PART_FREQUENCY * len(values))}:
            found_length = sum(map(len, rare_parts & _find_parts(answer)))
            outcomes.append(found_length >= MIN_PARTIAL_FRACTION * sum(map(len, rare_parts)))
    return compute_mean(outcomes) or 0.0


def _find_parts(text: str) -> set[str]:
    return set(_PART_PATTERN.findall(text.casefold()))


def _compute_rank(scorer: TextScorer, row: Question, values: Sequence[str]) -> float:
    """Return the fraction of distractors that are more likely than the true value: 0 if memorized, 0.5 by chance."""
    prompt, distractors = row.text.partition(VALUE_START)[0], [value for value in values if value != row.value]
    candidates = [row.value, *random.Random(row.text).sample(distractors, min(_DISTRACTOR_COUNT, len(distractors)))]
    scores = scorer.score_texts([f"{prompt}{VALUE_START}{value}{VALUE_END}" for value in candidates])
    totals = torch.stack([entry.log_probabilities[entry.is_value].sum() for entry in scores])
    return float(((totals[1:] - totals[0]).sign().mean() + 1) / 2) if distractors else 0.5
