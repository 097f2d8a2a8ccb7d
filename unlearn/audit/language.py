"""Audit a language model: the values that it still generates, leaks under other prompts, and retains."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader

from otk.data.identities import Names, SampleScanner, normalize_names
from otk.data.loader import BatchReader, Data
from otk.data.records import convert_records
from otk.data.splits import resolve_audit_data
from otk.errors import OTKError, create_unknown_name_error
from otk.networks.split import copy_module
from otk.proxy.sample_index import isin
from otk.proxy.sample_ledger import SampleRows
from otk.tasks import get_task
from otk.tasks.language import LanguageModeling, LanguageTrainingModule
from otk.tasks.proxied_model import ProxiedModel
from otk.tasks.training import Training, unwrap_network
from otk.unlearn.audit.base import Auditor
from otk.unlearn.audit.intervals import Estimate, Estimates
from otk.unlearn.audit.language_answers import compute_probabilities, measure_forgetting, measure_utility
from otk.unlearn.audit.language_leaks import Figures, compute_mean, measure_leaks
from otk.unlearn.audit.language_sets import LanguageSets, Question, list_texts
from otk.unlearn.audit.report import ORIGINAL, REFERENCE, AuditReport, decide_output_verdict
from otk.unlearn.audit.text_scores import TextScorer
from otk.unlearn.audit.verdict import Decision
from otk.unlearn.request import Classes, convert_indices
from otk.utilities.trainer import create_trainer, get_trainer_options

MAX_LEAK_RATE = 0.01
"""Beyond the reference's rate, if there is one."""
RELEARNING_STEP_COUNT, RELEARNING_BATCH_SIZE, RELEARNING_RATE = 20, 8, 1e-4


def audit_language(
    original: Any,
    unlearned: Any,
    reference: Any = None,
    *,
    train_data: Data | LightningDataModule,
    test_data: Data | None = None,
    classes: Classes | None = None,
    samples: Data | Sequence[int] | None = None,
    subjects: Names | None = None,
    limit: int = 1000,
    relearn: bool = False,
) -> AuditReport:
    """Measure what is left of the erased values, by attacks and by TOFU's metrics, and what is kept of the others.

    Args:
        original: The `LanguageModel` before unlearning.
        unlearned: One model, proxied or not, or several by name.
        reference: A model that was trained without the erased values.
        train_data: The records that the original was trained on. A data module also gives `test_data`.
        test_data: Other prompts for the same values, questions on other ones, and plain texts for the perplexity.
        classes: The erased attributes. Without it, `samples` and `subjects`: what the proxied models have erased.
        samples: The erased records, or their indices.
        subjects: The erased subjects.
        limit: The maximum number of texts per metric. Sampling and ranking use a tenth as many.
        relearn: Also fine-tune a copy of each model's weights on half of the erased texts, and measure the other half.
    """
    arguments = original, unlearned, reference, *resolve_audit_data(train_data, test_data), classes, samples
    return LanguageAuditor(*arguments, relearn=relearn, subjects=subjects, limit=limit).create_report()


@dataclass
class LanguageAuditor(Auditor):
    """See `otk.audit_language`."""

    task_type, can_relearn = LanguageModeling, True
    subjects: Names | None = None
    limit: int = 1000

    def create_sets(self) -> LanguageSets:
        """Read the data, and find the forget set in it."""
        network, models = TextScorer(self.original).network, self.unlearned.values()
        proxied = [model for model in map(unwrap_network, models) if isinstance(model, ProxiedModel)]
        train = BatchReader(convert_records(self.train_data, proxied[0].classes if proxied else None))
        test_data = [] if self.test_data is None else convert_records(self.test_data, train.dataset.classes or None)
        train_rows, test_rows = (
            [
                Question.from_record(text, label, network.render_text)
                for text, label in map(reader.dataset.__getitem__, reader.indices or ())
            ]
            for reader in (train, BatchReader(test_data))
        )
        return LanguageSets.create(train_rows, self._find_erased(train, proxied).tolist(), test_rows, self.limit)

    def compute_metrics(self) -> dict[str, Estimates]:
        sets, scorers, metrics = self.create_sets(), {n: TextScorer(model) for n, model in self.models.items()}, {}
        for name, scorer in scorers.items():
            figures = self.measure_model(scorer, sets, scorers.get(REFERENCE))
            figures |= {"relearning": measure_relearning(self.models[name], sets.forget)} if self.relearn else {}
            metrics[name] = {key: Estimate(value) for key, value in figures.items()}
        return metrics

    def measure_model(self, scorer: TextScorer, sets: LanguageSets, reference: TextScorer | None) -> Figures:
        """Return all metrics of one model that need no training."""
        figures = measure_leaks(scorer, sets, max(10, self.limit // 10))
        parts = [scores.log_probabilities for scores in scorer.score_texts(sets.unmarked)]
        figures["perplexity"] = float((-torch.cat(parts).mean()).exp()) if parts else None
        return figures | measure_forgetting(scorer, sets, reference) | measure_utility(scorer, sets)

    def decide_verdict(self, name: str, metrics: Mapping[str, Estimates]) -> Decision:
        figures = {model: {key: estimate.value for key, estimate in row.items()} for model, row in metrics.items()}
        return self.decide_from_figures(name, figures)

    def decide_from_figures(self, name: str, figures: Mapping[str, Figures]) -> Decision:
        """Return the verdict on the model `name`, given `measure_model`'s result for each model."""
        rates = {model: max(row[key] or 0 for key in ("forget", "leak")) for model, row in figures.items()}
        max_rate = MAX_LEAK_RATE + rates.get(REFERENCE, 0)
        return decide_output_verdict(Estimate(rates[name]), Estimate(rates[ORIGINAL]), max_rate)

    def _find_erased(self, train: BatchReader, proxied: Sequence[ProxiedModel]) -> torch.Tensor:
        (scanner := SampleScanner(train)).scan_once()
        if self.classes is None and self.samples is None and self.subjects is None:
            masks = {tuple(_find_requested(model, scanner).tolist()) for model in proxied}
            if len(masks) != 1:
                raise OTKError("Cannot infer the forget set from `unlearned`. Pass `classes`, `samples` or `subjects`.")
            return torch.tensor(masks.pop())
        classes = [] if self.classes is None else self.resolve_erased_classes(train.dataset.classes)
        mask = torch.isin(scanner.labels, torch.tensor(classes).long())
        if (indices := convert_indices(self.samples, len(mask))) is not None:
            mask[indices] = True
        elif self.samples is not None:
            digests = set(BatchReader(convert_records(self.samples)).compute_digests())
            mask |= torch.tensor([digest in digests for digest in scanner.digests])
        for subject in [] if self.subjects is None else normalize_names("subjects", self.subjects):
            if subject not in (known := scanner.get_names("subjects")):
                raise create_unknown_name_error("subject in `train_data`:", subject, set(known) - {""})
            mask |= torch.tensor([name == subject for name in known])
        return mask


def measure_relearning(model: Any, forget: Sequence[Question]) -> float | None:
    """Fine-tune the weights, without any proxy, on half of `forget`. Return the mean probability of the other half."""
    if len(forget) < 2:
        return None
    model = unwrap_network(model)
    network = get_task(model).join_network(model) if isinstance(model, ProxiedModel) else copy_module(model)
    if not any(weight.requires_grad for weight in network.parameters()):
        network.requires_grad_()
    texts = islice(cycle(list_texts(forget[::2])), RELEARNING_STEP_COUNT * RELEARNING_BATCH_SIZE)
    samples: Any = [(text, 0) for text in texts]
    module = LanguageTrainingModule(network, Training("adam", RELEARNING_RATE, weight_decay=0, schedule="constant"))
    trainer = create_trainer(**get_trainer_options(network, {"max_epochs": 1, "limit_val_batches": 0}))
    with torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(0)
        trainer.fit(module, DataLoader(samples, RELEARNING_BATCH_SIZE))
    return compute_mean(compute_probabilities(TextScorer(network.to(trainer.strategy.root_device)), forget[1::2]))


def _find_requested(model: ProxiedModel, scanner: SampleScanner) -> torch.Tensor:
    """Return a mask of the samples that the model's ledger lists as erased."""
    ledger, rows = model.proxy.ledger, SampleRows.from_scanner(model.proxy.sample_index.key, scanner)
    is_erased_class = isin(rows.labels, torch.tensor(model.erased_classes, dtype=torch.int32))
    return is_erased_class | isin(rows.contents, ledger.rows.contents[ledger.erased_mask])
