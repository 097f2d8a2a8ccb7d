"""Measure purges against retraining and the baselines. Usage: purge.py DATA WORK PART[:SETTING] ..."""

import argparse
import logging
import statistics
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from calibration_models import SETTINGS, Setting, create_generator
from harness import print_row
from purge_baselines import compare_baselines, plot_budgets
from purge_text import TEXT
from purge_trial import Trial, compute_logits, to_channels_last
from safetensors.torch import load_file
from torch.utils.data import TensorDataset

import otk

REQUEST, SEEDS, ROUND_COUNT = "mixed2", (0, 1, 2), 10
WEAK_PURGES = [
    (0.1, 1),
    (0.2, 1),
    (0.4, 1),
    (0.7, 1),
    (1, 0.3),
    (2, 0.2),
    (4, 0.05),
    (4, 0.1),
    (4, 0.2),
    (4, 0.3),
    (4, 0.45),
    (8, 0.15),
]
SOUND_PURGES = [(epochs, 1) for epochs in (4, 4, 4, 4, 5, 5, 6, 6, 8, 8, 12, 12)]
"""Pairs of epochs and strength."""


def get_budget(setting: Setting) -> float:
    return setting.recipe.epochs / (10 if setting.width else 5)


def measure_defaults(setting: Setting) -> None:
    """Three seeds with default settings, and an audit of all three."""
    trial, epochs = Trial(setting, REQUEST), get_budget(setting)
    results = [trial.run_purge(epochs, seed) for seed in SEEDS]
    models = {f"seed {seed}": setting.build_network() for seed in SEEDS}
    for seed, network in zip(SEEDS, models.values(), strict=True):
        network.load_state_dict(load_file(trial.get_purged_path(epochs, seed)))
    original, references = setting.load_model(), trial.load_references()

    def run_audit() -> dict[str, list[Any]]:
        data = {"train_data": trial.train_data, "test_data": TensorDataset(trial.test_inputs, trial.test_labels)}
        for network in (original, *references, *models.values()):
            to_channels_last(network)
        report = otk.audit(original, models, references, samples=trial.forget_mask.nonzero().flatten(), **data)
        return {
            name: [entry.figures["cka_forget"].value, entry.verdict, entry.reason]
            for name, entry in report.entries.items()
        }

    audit = trial.load_or_compute("audit", run_audit)
    networks = original, *references, *models.values()
    relearning = trial.load_or_compute("relearning", lambda: list(map(trial.measure_relearning, networks)))
    retrained = statistics.mean(relearning[1:3])
    print_row("Model", "Accuracy", "AUC", "Advantage left", "Relearning", "Gap closed", "CKA", "Verdict", "ok", "s")
    print_row("original", *trial.original.values(), 1.0, relearning[0], 0.0, *audit["original"][:2])
    print_row("retrained", *trial.retrained.values(), 0.0, retrained, 1.0, audit["second retraining"][0])
    for name, result, auc in zip(models, results, relearning[3:], strict=True):
        left, closed = trial.compute_advantage_left(result["auc"]), (relearning[0] - auc) / (relearning[0] - retrained)
        cells = result["accuracy"], result["auc"], left, auc, closed, *audit[name][:2], result["ok"], result["seconds"]
        print_row(name, *cells)


def measure_check(setting: Setting) -> None:
    """Compare each receipt with what an attack that has references finds."""
    trial = Trial(setting, REQUEST)
    print_row(
        "Kind", "Epochs", "Strength", "Carried over", "Accuracy change", "Advantage left", "ok", "ok, unvalidated"
    )
    for kind, cases in (("weak", WEAK_PURGES), ("sound", SOUND_PURGES)):
        for seed, (epochs, strength) in enumerate(cases):
            result = trial.run_purge(epochs, seed, strength)
            change, left = result["accuracy"] - trial.original["accuracy"], trial.compute_advantage_left(result["auc"])
            is_ok_unvalidated = trial.check_without_validation(epochs, seed, strength)
            print_row(kind, epochs, strength, result["carried_over"], change, left, result["ok"], is_ok_unvalidated)


def measure_rounds(setting: Setting) -> None:
    """Each round erases 1.5 % of the samples, purges, and fine-tunes for one epoch at a tenth of the rate."""
    trial = Trial(setting, "scattered0")
    groups = torch.randperm(len(trial.labels), generator=create_generator(1))[: len(trial.labels) * 15 // 100]
    groups, ids = groups.tensor_split(ROUND_COUNT), range(len(trial.labels))
    model, accuracies, snapshots = otk.attach(setting.load_model(), trial.train_data, ids=ids), [], []
    for index, group in enumerate(groups):
        otk.forget(model, ids=group)
        receipt = trial.purge_model(model, trial.inputs, trial.labels, seed=index)
        network, retained = otk.unwrap(model), otk.filter_erased(model, trial.train_data, ids)
        recipe = replace(setting.recipe, lr=setting.recipe.lr / 10, epochs=1)
        setting.train_network(network, torch.tensor(retained.indices), recipe, seed=index)
        model = otk.attach(network, retained, previous=model)
        accuracies.append(
            float((compute_logits(network, trial.test_inputs).argmax(1) == trial.test_labels).double().mean())
        )
        snapshots.append(network)
        print_row(index + 1, receipt.ok, receipt.purge.epochs, accuracies[-1])
    references = [setting.build_network() for _ in range(2)]
    for seed, reference in enumerate(references):
        setting.train_network(reference, torch.tensor(retained.indices), setting.recipe, seed)
    print_row("Samples", "Original", "After their own round", "After the last round", "Retrained")
    for name, rows in (("round 1", groups[0]), ("rounds 1 to 5", torch.cat(groups[:5])), ("all", torch.cat(groups))):
        trial.select_targets(rows)
        trial.base_results = list(map(trial.evaluate_network, (setting.load_model(), *references)))
        own_round = snapshots[{"round 1": 0, "rounds 1 to 5": 4, "all": -1}[name]]
        scores = trial.original, trial.measure_network(own_round), trial.measure_network(network), trial.retrained
        print_row(name, *(score["auc"] for score in scores))
    print_row("accuracy", *(score["accuracy"] for score in scores))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_flush_denormal(True)
    parts = {"defaults": measure_defaults, "check": measure_check, "rounds": measure_rounds}
    parts |= {"baselines": compare_baselines, "plot": plot_budgets}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="the directory that holds cifar10/")
    parser.add_argument("work_directory", type=Path, help="where models and results are kept between runs")
    parser.add_argument("runs", nargs="+", help=f"one of {', '.join(parts)}, a colon, and a setting: defaults:cnn")
    directories = vars(parser.parse_args())
    settings = {setting.name: setting for setting in (*SETTINGS, TEXT)}
    for part, name in (run.split(":") for run in directories.pop("runs")):
        print(f"\n## {part}: {name}\n", flush=True)
        parts[part](replace(settings[name], **directories))
