"""Benchmark a language model. Its entries are measured by their answers, and not by extracted features."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from otk.errors import OTKError
from otk.unlearn.api import forget
from otk.unlearn.audit.language import LanguageAuditor
from otk.unlearn.audit.language_answers import compute_probabilities
from otk.unlearn.audit.language_sets import LanguageSets
from otk.unlearn.audit.report import ORIGINAL, REFERENCE
from otk.unlearn.audit.text_scores import TextScorer
from otk.unlearn.benchmark.result_store import Result, ResultStore
from otk.unlearn.benchmark.scenario import Scenario
from otk.unlearn.benchmark.trial import BenchmarkEntry, Trial
from otk.unlearn.methods import Method

_TUNING_LIMIT = 200


class LanguageTrial(Trial):
    """A request names whole attributes or whole subjects where it can, as a user's would."""

    def send_request(self, model: Any, indices: Sequence[int], entry: str) -> None:
        subjects = self.train_set.sample_subjects or [None] * len(self.train_set)
        names = {subjects[index] for index in indices}
        if None not in names and sum(name in names for name in subjects) == len(indices):
            forget(model, subjects=sorted(names))
        else:
            super().send_request(model, indices, entry)

    def tune_method(self, method: Method, indices: Sequence[int], scenario: Scenario) -> Method:
        """Maximize the retained answers' probability, less the distance of the erased ones' from the reference's."""
        sets, grid, scores = self.create_auditor({}, None, indices).create_sets(), method.get_search_grid(), {}
        target = _measure_probabilities(self.train_references(indices, 1)[0], sets)[0]
        for values in itertools.product(*grid.values()):
            candidate = replace(method, **dict(zip(grid, values, strict=True)))
            try:
                model = candidate(self.original, self.train_set, samples=indices, **self.method_options).model
            except OTKError:  # it diverged
                continue
            forget_probability, retain_probability = _measure_probabilities(model, sets)
            scores[candidate] = retain_probability - abs(forget_probability - target)
        return max(scores, key=scores.__getitem__, default=method)

    def create_auditor(self, models: dict[str, Any], reference: Any, indices: Sequence[int]) -> LanguageAuditor:
        """Return the audit of `models` for the forget set at `indices`."""
        return LanguageAuditor(self.original, models, reference, self.train_set, self.test_set, samples=list(indices))


def run_language_audits(
    trial: Any,
    entries: dict[str, BenchmarkEntry],
    scenario: Scenario,
    store: ResultStore,
    report_directory: Path | None,
) -> dict[str, Result]:
    """Measure one model at a time, so that at most three are in memory. There is no report beyond the table."""
    if scenario.sequential:
        raise OTKError("`sequential` is for classifiers.")
    indices = scenario.get_forget_indices(trial.data, trial.seed)
    paths = {name: store.get_path(trial, name, entries.get(name), indices) for name in (ORIGINAL, REFERENCE, *entries)}
    auditor, reference = trial.create_auditor({}, None, indices), trial.train_references(indices, 1)[0]
    sets, scorers, results = auditor.create_sets(), {REFERENCE: TextScorer(reference)}, dict[str, Result]()

    def measure_entry(name: str) -> Result:
        model, cost = trial.original, {}
        if name in entries:
            model, cost = trial.apply_request(entries[name], trial.get_initial_model(entries[name]), indices)
        with trial.use_precision():
            metrics = auditor.measure_model(scorers.get(name) or TextScorer(model), sets, scorers[REFERENCE])
        return cost | metrics

    for name, path in paths.items():
        results[name] = store.load_or_compute(path, partial(measure_entry, name))
    measured = {name: result for name, result in results.items() if "error" not in result}
    for name in measured.keys() & entries.keys() if ORIGINAL in measured else ():
        results[name]["verdict"] = auditor.decide_from_figures(name, measured).verdict
    return results


@torch.no_grad()
def _measure_probabilities(model: Any, sets: LanguageSets) -> list[float]:
    scorer = TextScorer(model)
    return [float(compute_probabilities(scorer, rows[:_TUNING_LIMIT]).mean()) for rows in (sets.forget, sets.retain)]
