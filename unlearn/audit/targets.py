"""Audit a model with binary labels or a custom loss: by a per-sample attack, and by a probe for each erased label."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.data import Subset

from otk.data.batches import unpack_batch
from otk.data.class_names import find_class_names
from otk.data.loader import BatchReader, Data
from otk.errors import OTKError
from otk.metrics.calibrated_attacks import score_membership
from otk.metrics.recovery import regress_targets
from otk.networks.split import create_frozen_copy, find_head, split_network
from otk.tasks import BinaryLabels, CustomLoss, get_task
from otk.tasks.proxied_model import ProxiedModel
from otk.tasks.targets import TargetTask
from otk.tasks.training import wrap_network
from otk.unlearn.audit.base import Auditor
from otk.unlearn.audit.comparison import compare_evidence
from otk.unlearn.audit.evidence import MEMBERSHIP_SUBSETS, Evidence, measure_auc, measure_class_detection
from otk.unlearn.audit.intervals import Estimate, Estimates
from otk.unlearn.audit.references import get_reference_name
from otk.unlearn.audit.report import ORIGINAL
from otk.unlearn.audit.verdict import Decision, decide_from_attacks
from otk.unlearn.request import create_forget_mask

MAX_SCORE_DROP = 0.03
_FIRST_SEED = 1001


class CustomLossAuditor(Auditor):
    """See `otk.audit`. Each rank runs the whole audit."""

    task_type: ClassVar[type[TargetTask]] = CustomLoss

    def name_references(self) -> dict[str, Any]:
        references = self.reference if isinstance(self.reference, list) else [self.reference]
        references = [model for model in (*references, self.ceiling) if model is not None]
        if self.relearn or (self.retrain and not callable(self.retrain)) or not (references or self.retrain):
            raise OTKError("This model's audit needs a `reference`, or a function `retrain`, and has no `relearn`.")
        references += [None] * (2 - len(references)) * bool(self.retrain)
        return {get_reference_name(index): model for index, model in enumerate(references)}

    def compute_metrics(self) -> dict[str, Estimates]:
        self.task: TargetTask = self.task_type()
        proxied = next((model for model in self.unlearned.values() if isinstance(model, ProxiedModel)), None)
        self.loss = self.loss or (proxied.loss if proxied else None)
        names = proxied.classes if proxied else find_class_names(self.train_data, self.original) or []
        self.erased_labels = self.resolve_erased_classes(names)
        self.task.require_erasable(self.erased_labels)
        reader = BatchReader(self.train_data)
        reader.require_repeatable()
        indices = torch.arange(len(reader.indices or ()))
        is_forgotten = indices < 0
        if self.samples is not None:
            is_forgotten = create_forget_mask(indices, [], self.samples, reader.compute_digests)
        self.retained, forgotten = (
            reader.create_subset_loader(indices[m].tolist()) for m in (~is_forgotten, is_forgotten)
        )
        for seed, name in enumerate(self.reference_names, _FIRST_SEED):
            if name not in self.models:
                if self.erased_labels:
                    raise OTKError(
                        "`retrain` cannot leave out a label. Pass a `reference` that was trained without it."
                    )
                self.models[name] = self.retrain(Subset(self.retained.dataset, list(self.retained.sampler)), seed)
        return self._measure_models(forgotten)

    def decide_verdict(self, name: str, metrics: Mapping[str, Estimates]) -> Decision:
        if name in self.reference_names:
            return Decision(None, "", True)
        lowest = min(metrics[other]["test_score"].value or 0 for other in (ORIGINAL, *self.reference_names))
        if (score := metrics[name]["test_score"]).high < lowest - MAX_SCORE_DROP:  # type: ignore[operator]
            return Decision("damaged", f"Its test score is {score.value:.3f}, against {lowest:.3f} without unlearning.")
        references = [self.evidence[other] for other in self.reference_names]
        comparisons = compare_evidence(self.evidence[name], self.evidence[ORIGINAL], references)
        return decide_from_attacks(comparisons, self.is_masked[name])

    @torch.no_grad()
    def _measure_models(self, forgotten: Data) -> dict[str, Estimates]:
        networks = {name: _create_plain_copy(model) for name, model in self.models.items()}
        score_batch = self.task.create_scorer(networks[ORIGINAL], self.test_data, self.erased_labels, self.loss)
        batches = list(BatchReader(self.test_data).iterate_batches())
        forget_batches = list(BatchReader(forgotten).iterate_batches())
        scores = {
            name: torch.cat([score_batch(net, batch) for batch in batches]).cpu() for name, net in networks.items()
        }
        margins = {name: self._compute_margins(net, [*forget_batches, *batches]) for name, net in networks.items()}
        test_count = len(scores[ORIGINAL])
        is_member = torch.arange(len(margins[ORIGINAL])) < len(margins[ORIGINAL]) - test_count
        self.evidence: dict[str, dict[str, Evidence]] = {name: {} for name in networks}
        self.is_masked: dict[str, bool] = {}
        for name, evidence in self.evidence.items():
            others = [margins[other] for other in self.reference_names if other != name]
            for suffix, fraction in MEMBERSHIP_SUBSETS.items() if others else ():
                values, rows = score_membership(
                    margins[name], torch.stack(others, 1), is_member, "calibrated", fraction
                )
                try:
                    result = measure_auc(values[rows], is_member[rows])
                except ValueError:  # too few samples
                    continue
                influences = torch.zeros_like(values).index_copy(0, rows, result.influences)
                evidence[f"calibrated_auc{suffix}"] = result._replace(
                    influences=influences, is_membership=True, part="output"
                )
            if self.erased_labels:
                evidence["head_recovery"] = self._probe_labels(networks[name])
            erased = getattr(self.models[name], "erased_classes", ())
            self.is_masked[name] = bool(self.erased_labels) and set(self.erased_labels) <= set(erased)
        return {
            name: {"test_score": Estimate.from_statistic(torch.mean, scores[name])}
            | {key: result.estimate for key, result in evidence.items()}
            for name, evidence in self.evidence.items()
        }

    def _compute_margins(self, network: torch.nn.Module, batches: list[Any]) -> Tensor:
        """A low loss means a member. Its logarithm spreads the values near 0, as a classifier's margin does."""
        batches = [self.task.remove_erased_targets(batch, self.erased_labels) for batch in batches]
        losses = torch.cat([self.task.compute_losses(network, batch, self.loss, per_sample=True) for batch in batches])
        return -(losses.cpu().double() / 1e-6).asinh()

    def _probe_labels(self, network: torch.nn.Module) -> Evidence:
        """Fit a linear head for the erased labels on the retained samples, and score it on the test samples."""
        encoder = split_network(network, find_head(network, BatchReader(self.test_data).read_first_inputs()))[0]
        parts = [
            (
                encoder(inputs).float().cpu(),
                targets[:, self.erased_labels].float(),
                torch.full((len(targets),), data is self.retained),
            )
            for data in (self.retained, self.test_data)
            for inputs, targets in map(unpack_batch, BatchReader(data).iterate_batches())
        ]
        features, targets, is_train = map(torch.cat, zip(*parts, strict=True))
        scores = regress_targets(features, targets, is_train)[~is_train]
        try:
            results = [
                measure_class_detection(s[:, None], t > 0) for s, t in zip(scores.T, targets[~is_train].T, strict=True)
            ]
        except ValueError as error:
            raise OTKError(f"`test_data` has too few samples with and without an erased label. {error}") from error
        return max(results, key=lambda result: result.strength)


class BinaryLabelsAuditor(CustomLossAuditor):
    """See `otk.audit`."""

    task_type = BinaryLabels


def _create_plain_copy(model: Any) -> torch.nn.Module:
    network = get_task(model).join_network(model) if isinstance(model, ProxiedModel) else model
    return create_frozen_copy(wrap_network(network))
