"""Run every entry on every scenario and seed. Each result is stored immediately, so a second run resumes."""

import json
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from otk.errors import OTKError
from otk.io.storage import replace_file
from otk.proxy.base import get_proxy_type
from otk.unlearn.audit.api import audit
from otk.unlearn.audit.extraction import extract_features
from otk.unlearn.audit.features import Features
from otk.unlearn.audit.report import CEILING, ORIGINAL, REFERENCE, AuditReport
from otk.unlearn.benchmark.language import LanguageTrial, run_language_audits
from otk.unlearn.benchmark.result_store import Result, ResultStore
from otk.unlearn.benchmark.scenario import Scenario
from otk.unlearn.benchmark.trial import BenchmarkEntry, Trial, is_head_replacing
from otk.unlearn.methods import Method

_REPORT_KEYS_FILENAME = "result-keys.json"


def run_benchmark(
    trials: Sequence[Trial], entries: Sequence[BenchmarkEntry], scenarios: Sequence[Scenario], output_directory: Path
) -> list[Result]:
    """Return all results. Settings are tuned with the first trial's original, and used for every seed."""
    if not (trials and entries and scenarios):
        raise OTKError("A benchmark needs at least one seed, one method or mode, and one scenario.")
    scenarios = [scenario.resolve_classes(trials[0].data) for scenario in scenarios]
    for mode in (entry for entry in entries if isinstance(entry, str)):
        get_proxy_type(mode)  # rejects an unknown mode before any training
    names = [entry if isinstance(entry, str) else type(entry).__name__ for entry in entries]
    entries_by_name = {
        name if names.count(name) == 1 else f"{name} {names[: index + 1].count(name)}": entries[index]
        for index, name in enumerate(names)
    }
    store, results = ResultStore(output_directory / "results", trials[0], entries_by_name), []
    for number, scenario in enumerate(scenarios, start=1):
        tuned = {name: _tune_entry(name, entry, trials[0], scenario, store) for name, entry in entries_by_name.items()}
        for trial in tqdm(trials, scenario.title, leave=False, disable=None, unit="seed"):
            report_directory = output_directory / f"audit-{number}" if trial is trials[0] else None
            run = BENCHMARKS[trial.spec.task][1]
            for name, result in run(trial, tuned, scenario, store, report_directory).items():
                identifiers = {"scenario": scenario.title, "method": name, "seed": trial.seed}
                results.append(identifiers | _describe_entry(tuned.get(name)) | result)
    return results


def _describe_entry(entry: BenchmarkEntry | None) -> Result:
    if not isinstance(entry, Method):
        return {"access": "proxy" if entry else "", "settings": ""}
    public_fields = [field for field in fields(entry) if not field.name.startswith("_")]
    changed_names = [field.name for field in public_fields if getattr(entry, field.name) != field.default]
    settings = [f"{name}={getattr(entry, name)}" for name in dict.fromkeys([*entry.grid, *changed_names])]
    return {"access": ", ".join(entry.access), "settings": ", ".join(settings)}


def _tune_entry(name: str, entry: Any, trial: Trial, scenario: Scenario, store: ResultStore) -> BenchmarkEntry:
    indices = scenario.get_tuning_indices(trial.data)
    if not (isinstance(entry, Method) and indices and (grid := entry.get_search_grid())):
        return entry

    def search_grid() -> Result:
        best_method = trial.tune_method(entry, indices, scenario)
        return {setting: getattr(best_method, setting) for setting in grid}

    settings = store.load_or_compute(store.get_path(trial, name, entry, "tuning", indices, grid), search_grid)
    return entry if "error" in settings else replace(entry, **settings)  # the entry's own run reports the error


def _run_audits(
    trial: Trial, entries: dict[str, Any], scenario: Scenario, store: ResultStore, report_directory: Path | None
) -> dict[str, Result]:
    """Apply the request with every entry first, so that the original and the references are evaluated only once."""
    if scenario.sequential:
        return _run_sequences(trial, entries, scenario, store)
    indices, names = scenario.get_forget_indices(trial.data, trial.seed), (ORIGINAL, REFERENCE, CEILING, *entries)
    loaders = trial.data.create_loader(trial.train_set), trial.data.create_loader(trial.test_set)
    paths = {name: store.get_path(trial, name, entries.get(name), "audit", indices) for name in names}
    if report_directory:
        store.context.run_on_rank_zero(lambda: _remove_stale_report(report_directory, paths))

    def apply_and_extract(name: str) -> Result:
        model, cost = trial.apply_request(entries[name], trial.get_initial_model(entries[name]), indices)
        with trial.use_precision():
            features = extract_features({name: model}, *loaders, store.context)[0][name]
        store.context.run_on_rank_zero(lambda: features.save(paths[name].with_suffix(".npz")))
        return cost

    results: dict[str, Result] = {}
    pending: dict[str | None, list[str]] = {}  # by the mode that has its own original and reference, or None
    for name, path in paths.items():
        results[name], entry = store.read_result(path) or {}, entries.get(name)
        is_cached = bool(results[name])
        if entry and not is_cached:
            results[name] = store.load_or_compute(path.with_suffix(".cost"), partial(apply_and_extract, name))
        if not is_cached and "error" not in results[name]:
            pending.setdefault(entry if is_head_replacing(entry) else None, []).append(name)

    for mode, group in pending.items():
        models = {name: Features.load(paths[name].with_suffix(".npz")) for name in group if name in entries}
        original = trial.get_initial_model(mode) if mode else trial.original
        references = [trial.attach_proxy(mode, indices), None] if mode else trial.train_references(indices, 2)
        data: dict[str, Any] = {"train_data": loaders[0], "test_data": loaders[1], "samples": indices}
        data["distributed"] = trial.is_distributed
        with trial.use_precision():
            report = audit(original, models or original, references[0], ceiling=references[1], **data)
        if report_directory and not mode:
            keys = {name: paths[name].stem for name in (ORIGINAL, *models)}
            store.context.run_on_rank_zero(partial(_save_first_report, report, report_directory, keys))
        for name in group:
            metrics = {key: estimate.value for key, estimate in report[name].figures.items()}
            results[name] |= {"verdict": report[name].verdict, **metrics}
            store.write_result(paths[name], results[name])
            for suffix in (".cost", ".npz"):
                paths[name].with_suffix(suffix).unlink(missing_ok=True)
    return results


def _save_first_report(report: AuditReport, directory: Path, keys: dict[str, str]) -> None:
    if not (directory / "audit.html").exists():
        report.save(directory)
        replace_file(directory / _REPORT_KEYS_FILENAME, json.dumps(keys).encode())


def _remove_stale_report(directory: Path, paths: dict[str, Path]) -> None:
    """Delete the audit report in `directory`, unless each result that it shows is still among `paths`."""
    keys_path, current_keys = directory / _REPORT_KEYS_FILENAME, {name: path.stem for name, path in paths.items()}
    if not (keys_path.exists() and json.loads(keys_path.read_text()).items() <= current_keys.items()):
        for filename in ("audit.html", "audit.json", "audit.csv", _REPORT_KEYS_FILENAME):
            (directory / filename).unlink(missing_ok=True)


def _run_sequences(trial: Trial, entries: dict[str, Any], scenario: Scenario, store: ResultStore) -> dict[str, Result]:
    paths = {name: store.get_path(trial, name, entry, "sequence", scenario.classes) for name, entry in entries.items()}
    run_sequence = partial(trial.run_sequence, scenario.classes)
    return {name: store.load_or_compute(paths[name], partial(run_sequence, entry)) for name, entry in entries.items()}


BENCHMARKS: dict[str, tuple[type[Trial], Callable[..., dict[str, Result]]]] = {
    "classes": (Trial, _run_audits),
    "language": (LanguageTrial, run_language_audits),
}
"""For each task, its kind of trial and the function that measures one scenario."""
