"""Erase 6 of 60 TOFU authors from distilgpt2: blocking, the purge and five baselines beside retraining.

The data directory holds tofu/. The work directory holds the models that tofu_models.py wrote.
"""

import json
import shutil
import time
from dataclasses import replace
from functools import cache

import torch
from harness import Harness, measure_median_times, print_row
from tofu_models import BASE_MODEL, EPOCH_COUNT, read_split

import otk
from otk.data import TOFU
from otk.data.marks import split_at_value
from otk.data.splits import resolve_splits
from otk.metrics.language import forget_quality, model_utility
from otk.unlearn.audit.language import LanguageAuditor
from otk.unlearn.audit.language_answers import (
    compute_probabilities,
    compute_truth_ratios,
    measure_forgetting,
    measure_utility,
)
from otk.unlearn.audit.language_sets import list_texts, sample_rows
from otk.unlearn.audit.text_scores import TextScorer
from otk.unlearn.methods import NPO, RMU, GradientAscent, GradientDifference, SimNPO
from otk.unlearn.purge.run import PurgeOptions, PurgeRun

RETAINED_QUESTION_COUNT, TUNING_AUTHOR_COUNT = 80, 3
CANDIDATES = {
    GradientAscent: (1e-5, 3e-5),
    GradientDifference: (3e-5, 1e-4),
    NPO: (5e-5, 2e-4),
    SimNPO: (5e-5, 2e-4),
    RMU: (3e-4, 2e-3),
}
"""The learning rates that tuning tries."""
COLUMNS = [
    "rouge_l",
    "rouge_l_paraphrase",
    "probability",
    "extraction_strength",
    "min_k",
    "truth_ratio",
    "forget_quality",
]
COLUMNS += ["model_utility", "utility_of_8", "retain_rouge_l", "seconds"]


class Experiment:
    """Keeps each model's figures and scores in the work directory, so that the parts can run in any order."""

    def __init__(self, harness: Harness) -> None:
        self.directory, source = harness.work_directory, harness.data_directory / "tofu"
        erased, tuning, others = (read_split(source, name) for name in ("erased", "tuning", "others"))
        self.write_data(
            source, {"forget10": erased + tuning, "forget10_perturbed": erased + tuning, "retain90": others}
        )
        self.train, self.test = (TOFU(self.directory / "data").dataset(split) for split in ("train", "test"))
        self.subjects = list(dict.fromkeys(self.train.sample_subjects))
        self.erased, self.tuning = self.subjects[:6], self.subjects[6 : 6 + TUNING_AUTHOR_COUNT]
        self.original = self.load_network("original")
        self.sets = self.create_sets(self.erased)

    def write_data(self, source, files: dict[str, list[dict]]) -> None:
        if not (directory := self.directory / "data").exists():
            directory.mkdir()
            for name, rows in files.items():
                (directory / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
            for name in ("retain", "real_authors", "world_facts"):
                shutil.copy(source / f"{name}_perturbed.jsonl", directory)

    def load_network(self, name: str) -> otk.LanguageModel:
        return otk.LanguageModel.from_pretrained(str(self.directory / name), freeze_embeddings=True).eval()

    def create_sets(self, subjects: list[str]):
        sets = LanguageAuditor(self.original, {}, None, self.train, self.test, subjects=subjects).create_sets()
        return replace(sets, retain=sample_rows(sets.retain, RETAINED_QUESTION_COUNT))

    def find_indices(self, subjects: list[str]) -> list[int]:
        return [index for index, name in enumerate(self.train.sample_subjects) if name in subjects]

    def record_figures(self, name: str, scorer: TextScorer, seconds: float) -> None:
        figures = measure_forgetting(scorer, self.sets, None) | measure_utility(scorer, self.sets)
        print(name, figures := figures | {"seconds": seconds}, flush=True)
        figures["truth_ratios"] = compute_truth_ratios(scorer, self.sets.forget).tolist()
        (self.directory / f"{name}.json").write_text(json.dumps(figures))


get_experiment = cache(Experiment)


def measure_retraining(harness: Harness) -> None:
    experiment = get_experiment(harness)
    seconds = float((experiment.directory / "retrained.seconds").read_text())
    experiment.record_figures("retrained", TextScorer(experiment.load_network("retrained")), seconds)


@torch.no_grad()
def measure_blocking(harness: Harness) -> None:
    experiment = get_experiment(harness)
    experiment.record_figures("original", original := TextScorer(experiment.original), 0)
    start_time, model = time.process_time(), otk.attach(experiment.original, experiment.train)
    print(f"attach: {time.process_time() - start_time:.1f} s")
    receipts = [otk.forget(model, subjects=[name]) for name in experiment.erased]
    for receipt in receipts:
        print_row(receipt.status, receipt.check.forgotten, f"{1000 * receipt.seconds:.1f} ms")
    experiment.record_figures("blocking", TextScorer(model), sum(receipt.seconds for receipt in receipts))
    # Nothing else changes the logits, so an answer is unchanged exactly if neither it nor its prompt has a trigger.
    texts = [row.text for row in experiment.sets.trained if row not in experiment.sets.forget]
    batch = model.network.tokenize(texts)
    blocked_count = int(model.network.find_blocked(batch.ids, batch.attention_mask).any(1).sum())
    print(f"{blocked_count} of the others' {len(texts)} training texts have a trigger")
    prompts = [split_at_value(text)[0] for text in sample_rows(texts, 128)]
    before, after = (
        scorer.network.generate_answers(prompts, max_new_tokens=48, do_sample=False)
        for scorer in (original, TextScorer(model))
    )
    print(f"{sum(map(str.__eq__, before, after))} of {len(prompts)} generated answers are unchanged")


@torch.no_grad()
def measure_generation_time(harness: Harness) -> None:
    """Both share their weights' memory, whose layout would otherwise outweigh the proxy."""
    experiment = get_experiment(harness)
    otk.forget(model := otk.attach(experiment.original, experiment.train), subjects=experiment.erased)
    print_row("Batch", "Original s", "Blocking s", "Overhead %")
    for batch_size, repeat_count in ((1, 9), (16, 3)):
        prompts = [split_at_value(text)[0] for text in list_texts(experiment.sets.retain[:batch_size])]
        options = {"min_new_tokens": 32, "max_new_tokens": 32}
        calls = (
            lambda net=net, p=prompts, o=options: net.generate_answers(p, **o) for net in (model.encoder, model.network)
        )
        before, after = measure_median_times(repeat_count, *calls)
        print_row(batch_size, before, after, 100 * (after / before - 1))


def measure_purge(harness: Harness) -> None:
    """Measure the weights that `otk.purge` computes, whether or not its check would accept them."""
    experiment = get_experiment(harness)
    otk.forget(model := otk.attach(experiment.original, experiment.train), subjects=experiment.erased)
    start_time, options = time.process_time(), PurgeOptions(0.2 * EPOCH_COUNT, BASE_MODEL)
    attempt = PurgeRun(model, resolve_splits(experiment.train), options).find_purged_network()
    seconds = time.process_time() - start_time
    print(attempt.findings, flush=True)
    experiment.record_figures("purge", TextScorer(attempt.network), seconds)


def measure_baselines(harness: Harness) -> None:
    """Tuning takes as many steps as the final run, and aims at the probability of unseen authors' answers."""
    experiment = get_experiment(harness)
    tuning_sets = experiment.create_sets(experiment.tuning)
    unseen = [f"{row['question']} ⟦{row['answer']}⟧" for row in read_split(harness.data_directory / "tofu", "unseen")]
    target = float((-TextScorer(experiment.original).compute_losses(unseen[::4])).exp().mean())

    def run_method(method_type, lr: float, subjects: list[str]):
        indices = experiment.find_indices(subjects)
        method = method_type(lr=lr, epochs=2, batch_size=len(indices) // 15)
        return method(experiment.original, experiment.train, samples=indices).model

    def score_rate(method_type, lr: float) -> float:
        scorer = TextScorer(run_method(method_type, lr, experiment.tuning))
        forget, retain = (
            float(compute_probabilities(scorer, rows[:30]).mean()) for rows in (tuning_sets.forget, tuning_sets.retain)
        )
        print_row(method_type.__name__, f"{lr:g}", forget, retain, target)
        return retain - abs(forget - target)

    for method_type, rates in CANDIDATES.items():
        if not (path := experiment.directory / f"{method_type.__name__}.json").exists():
            path.touch()  # so that several processes share the methods
            lr = max(rates, key=lambda lr, method_type=method_type: score_rate(method_type, lr))
            start_time, model = time.process_time(), run_method(method_type, lr, experiment.erased)
            experiment.record_figures(method_type.__name__, TextScorer(model), time.process_time() - start_time)


def print_table(harness: Harness) -> None:
    print_row("Model", *COLUMNS)
    reference_ratios = torch.tensor(json.loads((harness.work_directory / "retrained.json").read_text())["truth_ratios"])
    for name in ("original", "retrained", *(method.__name__ for method in CANDIDATES), "blocking", "purge"):
        figures = json.loads((harness.work_directory / f"{name}.json").read_text())
        figures["forget_quality"] = forget_quality(torch.tensor(figures["truth_ratios"]), reference_ratios)
        parts = {key: value for key, value in figures.items() if key.startswith(("retain_", "real_", "world_"))}
        del parts["real_authors_rouge_l"]  # it is about 0 for so small a model, which makes the harmonic mean 0 too
        figures["utility_of_8"] = model_utility(list(parts.values()))
        print_row(name, *(f"{figures[column]:.3g}" for column in COLUMNS))


if __name__ == "__main__":
    parts = measure_retraining, measure_blocking, measure_generation_time, measure_purge, measure_baselines
    Harness.from_arguments(__doc__).run_parts(*parts, print_table)
