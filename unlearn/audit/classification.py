"""Audit classifiers at their output and in their representation."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from blake3 import blake3
from torch import Tensor
from torch.utils.data import DataLoader, Subset
from tqdm.auto import tqdm

from otk.data.class_names import find_class_names
from otk.data.identities import SampleScanner
from otk.data.loader import BatchReader, create_pooled_loader
from otk.errors import OTKError
from otk.networks.split import Network
from otk.tasks import Classification, get_task
from otk.tasks.classifier import Classifier
from otk.tasks.proxied_model import ProxiedModel
from otk.unlearn.audit.activations import require_logits
from otk.unlearn.audit.base import Auditor
from otk.unlearn.audit.classification_report import ClassificationFormatter
from otk.unlearn.audit.comparison import compare_evidence, estimate_recovered_fraction
from otk.unlearn.audit.evidence import Evidence, EvidenceCollector
from otk.unlearn.audit.extraction import ENCODER_ONLY_SUFFIX, UNMASKED_SUFFIX, extract_features, train_and_extract
from otk.unlearn.audit.features import Features, share_equal_tensors
from otk.unlearn.audit.intervals import Estimate, Estimates
from otk.unlearn.audit.measures import MetricEvaluator, shuffle_indices
from otk.unlearn.audit.metric_specs import METRIC_SPECS
from otk.unlearn.audit.references import (
    get_reference_name,
    is_encoder_head_pair,
    train_module_reference,
    train_reference,
)
from otk.unlearn.audit.relearning import Relearner
from otk.unlearn.audit.report import CEILING, MASKED, ORIGINAL, REFERENCE
from otk.unlearn.audit.verdict import Decision, VerdictRule
from otk.unlearn.request import create_forget_mask
from otk.unlearn.retraining import ModuleRecipe, get_recipe
from otk.utilities.devices import select_compute_device
from otk.utilities.distributed import DistributedContext
from otk.utilities.precision import full_precision

Model = Network | Features | str | Path
"""A classifier, a pair (encoder, head), a proxied model, or saved features."""
MAX_SAMPLE_COUNT = 100_000
"""Of the forget set, and of the retain set. It bounds the memory, and more would hardly narrow an interval."""
_FIRST_SEED, _DEFAULT_REFERENCE_COUNT = 1001, 2
_MIN_RANK_BATCH_SIZE = 16
"""With fewer samples on each rank, BatchNorm would make a shared reference worse than the original."""
_RESERVED_NAMES = ORIGINAL, REFERENCE, CEILING, MASKED


def require_classifier(model: Model) -> None:
    """Raise an `OTKError` if `model` belongs to another task."""
    if not isinstance(get_task(model), Classification):
        raise OTKError("Audit a language model with otk.audit_language, and a generator with otk.audit_generator.")


class ClassificationAuditor(Auditor):
    """See `otk.audit`.

    Attributes:
        views: The features of every model on the CPU, also of the references that have no row in the report.
    """

    task_type, module_type = Classification, Classifier

    def name_references(self) -> dict[str, Any]:
        is_list = isinstance(self.reference, list) and not is_encoder_head_pair(self.reference, self.train_data)
        references = list(self.reference) if is_list else [] if self.reference is None else [self.reference]
        if any(model is None for model in references):
            raise OTKError("The list `reference` holds None. Pass `retrain` to train more references.")
        count = _DEFAULT_REFERENCE_COUNT if self.retrain is True or callable(self.retrain) else self.retrain or 0
        if not isinstance(count, int) or count < 0:
            raise OTKError(f"`retrain` must be a bool, a number of references or a function, got {self.retrain!r}.")
        if (self.trainer or self.model_factory) and (not count or callable(self.retrain)):
            raise OTKError("`trainer` and `model_factory` apply only if `retrain` is True or a number.")
        if self.ceiling is not None:
            if not (references or count):
                raise OTKError("`ceiling` is the second retrained model. Pass the first as `reference`.")
            references = [*(references[:1] or [None]), self.ceiling, *references[1:]]
        references += [None] * (count - len(references))
        return {get_reference_name(index): model for index, model in enumerate(references)}

    @torch.inference_mode(False)
    def compute_metrics(self) -> dict[str, Estimates]:
        reserved = [*_RESERVED_NAMES, *self.reference_names[2:]]
        if not self.unlearned or self.unlearned.keys() & reserved:
            raise OTKError(f"`unlearned` needs a model, and no name in {reserved}, got {list(self.unlearned)}.")
        for model in self.models.values():
            require_classifier(model)
        proxied = next((model for model in self.unlearned.values() if isinstance(model, ProxiedModel)), None)
        class_names = proxied.classes if proxied else find_class_names(self.train_data, self.original) or []
        if class_names or self.classes is None:
            self.resolve_erased_classes(class_names)  # reject an invalid request before the pass over the data
        recipe = self._create_module_recipe()
        if self.train_data is not None and self.test_data is not None:
            self.train_data, self.test_data = map(create_pooled_loader, (self.train_data, self.test_data))

        self.audited_data, scanner = self.train_data, None
        if selection := self._select_samples(class_names):
            scanner, is_audited = selection
            self.audited_data = scanner.reader.create_subset_loader(is_audited.nonzero().flatten().tolist())
        views, digests = self._collect_features(self.models)
        original = views[ORIGINAL]
        if len(class_names) != original.logits.shape[1]:
            class_names = [str(index) for index in range(original.logits.shape[1])]
        train_labels, digests = (
            (scanner.labels, scanner.digests) if scanner else (original.labels[original.member], digests)
        )
        erased_classes = self.resolve_erased_classes(class_names)
        train_forget = create_forget_mask(train_labels, erased_classes, self.samples, lambda: digests)
        forget = original.member.masked_scatter(original.member, train_forget[is_audited] if scanner else train_forget)
        erased = torch.isin(original.labels, train_labels[train_forget].unique())
        erased &= ~torch.isin(original.labels, train_labels[~train_forget].unique())
        self.relearned: dict[str, Evidence] = {}
        if self.relearn:
            self.relearner = Relearner(self.audited_data, self.test_data, original, forget, erased)
            for name in list(self.models)[self.context.rank :: self.context.world_size]:
                self.relearned[name] = self.relearner.measure_relearning(self.models[name])
        if missing := [name for name in self.reference_names if name not in views]:
            trained = self._retrain_references(missing, recipe, ~train_forget, train_labels, digests)
            views, self.models = views | trained, self.models | trained
        with full_precision():
            return self._evaluate_views(share_equal_tensors(views), forget, erased, class_names)

    def decide_verdict(self, name: str, metrics: Mapping[str, Estimates]) -> Decision:
        if name in self.reference_names:
            return Decision(None, "", True)
        references = [metrics[reference] for reference in self.reference_names[:2]]
        rule = VerdictRule(metrics[ORIGINAL], references, self.is_class_erasure)
        similarity = metrics.get(name + ENCODER_ONLY_SUFFIX, metrics[name])["cka_original"]
        return rule.decide_verdict(metrics[name] | {"cka_original": similarity}, self.comparisons[name])

    def _select_samples(self, class_names: Sequence[str]) -> tuple[SampleScanner, Tensor] | None:
        """Scan a large training set without any model, and return a mask of the samples to audit."""
        has_saved_features = any(isinstance(model, Features | str | Path) for model in self.models.values())
        if has_saved_features or self.train_data is None:
            return None
        if len((reader := BatchReader(self.train_data, description="Identifying")).indices or ()) <= MAX_SAMPLE_COUNT:
            return None
        (scanner := SampleScanner(reader)).scan_once()
        names = class_names or list(map(str, range(int(scanner.labels.max()) + 1)))
        is_forget = create_forget_mask(
            scanner.labels, self.resolve_erased_classes(names), self.samples, lambda: scanner.digests
        )
        indices = torch.cat([shuffle_indices(mask)[:MAX_SAMPLE_COUNT] for mask in (is_forget, ~is_forget)])
        return scanner, torch.zeros_like(is_forget).index_fill_(0, indices, True)

    def _collect_features(self, models: Mapping[str, Model]) -> tuple[dict[str, Features], list[bytes]]:
        loaded = {name: Features.load(item) if isinstance(item, str | Path) else item for name, item in models.items()}
        saved = {name: model for name, model in loaded.items() if isinstance(model, Features)}
        for name, view in saved.items():
            require_logits(view.logits, f"The model {name!r}")
        if not (networks := {name: model for name, model in loaded.items() if not isinstance(model, Features)}):
            return saved, []
        if self.train_data is None or self.test_data is None:
            raise OTKError(f"train_data and test_data are needed to extract the features of {list(networks)}.")
        views, digests = extract_features(networks, self.audited_data, self.test_data, self.context)
        # A proxied original, reference or ceiling has additional views, which the report omits.
        prefixes = tuple(f"{name}, " for name in (*_RESERVED_NAMES, *self.reference_names))
        return saved | {name: view for name, view in views.items() if not name.startswith(prefixes)}, digests

    def _create_module_recipe(self) -> ModuleRecipe | None:
        """Return how to train the references, unless a function or the original's own recipe does."""
        options = self.trainer or {}
        if options.keys() & {"accelerator", "devices", "strategy", "num_nodes"}:
            raise OTKError(
                f"Each reference trains on the original's device, so `trainer` cannot select any: {options}."
            )
        if self.model_factory is None and (not options or getattr(self.original, "spec", None)):
            return None
        batch_size = self.train_data.batch_size if isinstance(self.train_data, DataLoader) else None
        return ModuleRecipe(self.original, self.model_factory, options, batch_size, self.device)

    def _retrain_references(
        self, names: list[str], recipe: ModuleRecipe | None, retain: Tensor, labels: Tensor, digests: list[bytes]
    ) -> dict[str, Features]:
        if not digests:
            raise OTKError("`retrain` needs `train_data`, `test_data`, and `original` as a model.")
        indices, cache = retain.nonzero().flatten().tolist(), Path(self.cache)
        digest = blake3(b"".join(digests[index] for index in indices) + labels[indices].numpy().tobytes()).digest()

        def train_model(name: str, context: DistributedContext) -> Network:
            seed = _FIRST_SEED + self.reference_names.index(name)
            if callable(self.retrain):
                loader = BatchReader(self.train_data).create_subset_loader(indices)
                return self.retrain(Subset(loader.dataset, list(loader.sampler)), seed)
            if recipe is not None:
                return train_module_reference(recipe, self.train_data, indices, digest, seed, cache, context)
            data = self.train_data, self.test_data
            return train_reference(self.original, *data, indices, digest, seed, cache, context, self.trainer)

        def train_and_relearn(name: str, context: DistributedContext) -> Network:
            model = train_model(name, context)
            self.relearned |= {name: self.relearner.measure_relearning(model)} if self.relearn else {}
            return model

        arguments = names, self.audited_data, self.test_data, self.context
        batch_size = (
            0 if callable(self.retrain) else recipe.batch_size if recipe else get_recipe(self.original)["batch_size"]
        )
        can_share = (batch_size or 0) >= _MIN_RANK_BATCH_SIZE * self.context.world_size
        return train_and_extract(train_and_relearn, *arguments, can_share)

    def _evaluate_views(
        self, views: dict[str, Features], forget: Tensor, erased: Tensor, class_names: list[str]
    ) -> dict[str, Estimates]:
        original = views[ORIGINAL]
        for name, view in views.items():
            if not (view.labels.equal(original.labels) and view.member.equal(original.member)):
                raise OTKError(f"{name!r} has other samples than the original, or has them in another order.")
            if view.logits.shape != original.logits.shape:
                raise OTKError(f"{name!r} has {view.logits.shape[1]} outputs. Keep the original's {len(class_names)}.")
        if len(erased_classes := original.labels[erased].unique()):
            min_logit = torch.finfo(original.logits.dtype).min
            views[MASKED] = replace(original, logits=original.logits.index_fill(1, erased_classes, min_logit))
        self.views = {name: views[name] for name in (*_RESERVED_NAMES, *views) if name in views}
        self.is_class_erasure = bool(erased[forget].all())
        reported = {name: view for name, view in self.views.items() if name not in self.reference_names[2:]}
        self.formatter = ClassificationFormatter(reported, forget, [class_names[index] for index in erased_classes])
        metrics, evidence = self._measure_views(forget, erased)
        references = [evidence[name] for name in self.reference_names]
        self.comparisons = {name: compare_evidence(evidence[name], evidence[ORIGINAL], references) for name in reported}
        for name, comparisons in self.comparisons.items() if references else ():
            metrics[name]["recovered_fraction"] = estimate_recovered_fraction(comparisons)
        note = "does not apply here" if references else "needs a reference"
        return {name: {key: metrics[name].get(key, Estimate(note=note)) for key in METRIC_SPECS} for name in reported}

    def _measure_views(
        self, forget: Tensor, erased: Tensor
    ) -> tuple[dict[str, Estimates], dict[str, dict[str, Evidence]]]:
        """Measure each view on one rank, and return the metrics and the evidence of all views on every rank."""
        context, device = self.context, select_compute_device(self.device)
        views, forget = share_equal_tensors(self.views, device), forget.to(device)
        references = {name: views[name] for name in self.reference_names}
        evaluator = MetricEvaluator(views, forget, erased.to(device))
        collector = EvidenceCollector(references, forget, erased.to(device), views[ORIGINAL])
        relearned = ChainMap(*context.gather_results(lambda: self.relearned))

        def measure_view(name: str) -> tuple[Estimates, dict[str, Evidence]]:
            evidence, metrics = collector.collect_evidence(name, views[name])
            model_name = name.removesuffix(ENCODER_ONLY_SUFFIX).removesuffix(UNMASKED_SUFFIX)
            if result := relearned.get(ORIGINAL if name == MASKED else model_name):
                evidence["relearning"], metrics["relearning"] = result, result.estimate
            return metrics | (
                {} if name in self.reference_names[2:] else evaluator.evaluate_model(views[name])
            ), evidence

        names = list(views)[context.rank :: context.world_size]
        progress = tqdm(names, "Measuring", delay=1, leave=False, disable=True if context.rank else None)
        results = ChainMap(*context.gather_results(lambda: {name: measure_view(name) for name in progress}))
        return {name: results[name][0] for name in views}, {name: results[name][1] for name in views}
