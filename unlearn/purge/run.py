"""Produce and check the purged weights, without changing the model."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from otk.builder import ProxyBuilder
from otk.data.splits import Splits
from otk.errors import OTKError
from otk.networks.spec import NetworkSpec
from otk.networks.split import find_affine_layers, reset_output_rows
from otk.proxy.sample_ledger import SampleLedger
from otk.tasks import get_task
from otk.tasks.base import Scorer
from otk.tasks.proxied_model import ProxiedModel
from otk.tasks.training import Training, wrap_network
from otk.unlearn.purge.check import Findings, Outcomes, check_accuracy, check_removal, measure_outcomes
from otk.unlearn.purge.data import PurgeData
from otk.unlearn.purge.initial_weights import build_initial_network, match_anchors
from otk.unlearn.purge.optimizer import RotationPlan
from otk.unlearn.purge.training import PurgeTraining
from otk.unlearn.retraining import retrain_model
from otk.utilities.distributed import DistributedContext
from otk.utilities.hashing import compute_cache_key
from otk.utilities.precision import select_precision
from otk.utilities.trainer import create_trainer, get_trainer_options, run_on_devices

TARGET_CARRIED_OVER, ANCHORED_TARGET = 0.2, 0.15
"""From random and from published weights."""
FIRST_PURGE_MAX_SCALE = 2.2
"""A short run must move further from published weights than the fine-tuning did. Later ones keep that distance."""
DEFAULT_EPOCHS, DEFAULT_BUDGET_FRACTION, BUDGET_FACTORS = 4, 0.1, (1, 2, 4)
MIN_STEP_COUNT, MIN_BATCH_SIZE = 256, 16
"""A short run gains from more steps, so batches are half those of training. A small data set gets smaller ones, and
by default more epochs, so that a run has this many steps."""
PROBE_FRACTION, PROBE_MIN_ACCURACY = 1 / 3, 0.95
"""On data this easy, this part of the budget first tries a short retraining from the initial weights."""


@dataclass(frozen=True)
class PurgeOptions:
    """The arguments of `otk.purge` that have the same names."""

    epochs: float | None = None
    initial: Any = None
    max_accuracy_loss: float = 0.01
    strength: float = 1.0
    seed: int = 0
    trainer: Mapping[str, Any] = field(default_factory=dict)
    checkpoint_path: Path | None = None
    loss: Any = None

    def __post_init__(self) -> None:
        for name, limit in (("epochs", 100_000), ("strength", 100)):
            if (value := getattr(self, name)) is not None and not 0 < value <= limit:
                raise OTKError(f"`{name}` must be above 0 and at most {limit:,}, but is {value}.")
        if not 0 <= self.max_accuracy_loss < 1:
            raise OTKError(f"`max_accuracy_loss` is a fraction from 0 to below 1, but is {self.max_accuracy_loss}.")


class Attempt(NamedTuple):
    """One candidate for the purged network, and what its check found."""

    method: str
    network: Any
    findings: Findings


class PurgeRun:
    """Tries the cheapest method that can remove the data. `epochs` counts the passes of all attempts."""

    def __init__(self, model: ProxiedModel, splits: Splits, options: PurgeOptions) -> None:
        self.model, self.options, self.task, self.recipe = model, options, get_task(model), model.recipe
        if options.initial is None and any(e["purge"].get("has_initial") for e in model.proxy.history.purges):
            raise OTKError("An earlier purge was given `initial`. Pass it again: the default may hold erased data.")
        self.trainer_options = get_trainer_options(model.encoder, options.trainer)
        self.data, self.epochs = PurgeData(model.proxy, self.task, splits, options.seed), 0.0
        self.context = DistributedContext()
        self._score_batch: Scorer | None = None

    def find_purged_network(self) -> Attempt:
        """Return the first attempt that passes its check, or else the last."""
        if self.model.proxy.replaces_head:
            return Attempt("refit", self.task.join_network(self.model), Findings({}, {}))
        if self.data.check_sets.keys() <= {"trained"}:
            raise OTKError("`train_data` has too few distinct samples for the check. Pass `validation_data`.")
        training_epochs, sample_count = self._count_training_epochs(), len(self.data.retained_indices)
        default_epochs = DEFAULT_BUDGET_FRACTION * training_epochs if training_epochs else DEFAULT_EPOCHS
        default_epochs = max(default_epochs, MIN_STEP_COUNT * MIN_BATCH_SIZE / sample_count)
        budgets = [self.options.epochs] if self.options.epochs else [default_epochs * f for f in BUDGET_FACTORS]
        for budget in budgets:
            if self._can_retrain and training_epochs and budget >= training_epochs:
                return self._retrain_network(None)
            if not self.epochs and self._should_probe():
                if not (attempt := self._retrain_network(PROBE_FRACTION * budget)).findings.failures:
                    return attempt
                budget -= PROBE_FRACTION * budget
            attempt = self._rotate_network(budget)
            if not attempt.findings.failures or "diverged" in attempt.findings.failures:
                break
        return attempt

    def rebuild_model(self, network: Any, ledger: SampleLedger) -> ProxiedModel:
        """Fit a new proxy for `network` to the retained samples alone."""
        old, is_purged = self.model.proxy, not self.model.proxy.replaces_head
        spec = self.model.spec and replace(self.model.spec, weights=None)

        def build_model(context: DistributedContext) -> ProxiedModel:
            loader = self.data.create_loader(self.data.retained_indices)
            options = spec, context, self.options.loss, select_precision(self.trainer_options.get("precision", ""))
            builder = ProxyBuilder(network, loader, self.task, old.settings, old.metadata.classes, *options)
            subject_fields = self.task.retain_subjects(old, ledger.rows.subjects[~ledger.erased_mask])
            return builder.build_model(loader, old.sample_index.key, ledger, subject_fields=subject_fields)

        model = self._run_on_devices(build_model, network).to(self.model._for_ddp.device)
        metadata = replace(model.proxy.metadata, is_purged=True) if is_purged else old.metadata
        model.proxy, model.recipe = model.prepare_proxy(replace(model.proxy, metadata=metadata)), self.recipe
        return model

    def _rotate_network(self, epochs: float) -> Attempt:
        network = self.task.join_network(self.model)
        module, sample_count = self._create_training_module(network), len(self.data.trained_indices)
        total = epochs * len(self.data.retained_indices)
        batch_size = min(self.data.batch_size // 2, int(total // MIN_STEP_COUNT))
        batch_size = min(max(batch_size, min(MIN_BATCH_SIZE, self.data.batch_size)), sample_count)
        anchors, head = self._find_anchors(wrap_network(network)), self._reset_erased_outputs(network)
        names: dict[Any, str] = {weight: name for name, weight in module.named_parameters()}
        step_count = max(1, int(total // batch_size))
        target = (ANCHORED_TARGET if anchors else TARGET_CARRIED_OVER) ** self.options.strength
        max_scale = FIRST_PURGE_MAX_SCALE if anchors and not self.model.proxy.history.purges else 1
        named_anchors = {names[weight]: anchor for weight, anchor in anchors.items()}
        plan = RotationPlan(step_count, target, [names[weight] for weight in head], named_anchors, max_scale)
        contents, digest = self.data.rows.contents[self.data.trained_indices], self.model.proxy.metadata.weights_digest
        settings = batch_size, plan, self.options.seed
        key = compute_cache_key(digest, contents, *settings) if self.options.checkpoint_path else ""
        loader = self.data.create_loader(self.data.trained_indices, augmented=True)
        transform = partial(self.task.remove_erased_targets, erased_classes=self.model.erased_classes)
        before = self._outcomes_before  # first, so that a missing loss or a bad validation set costs no training
        training = PurgeTraining(loader, *settings, self.options.checkpoint_path, key, transform)
        carried_over = training.fit_module(module.float(), self.trainer_options)
        self.epochs += step_count * batch_size / len(self.data.retained_indices)
        purged = self._copy_weights(network)
        if not all(weight.isfinite().all() for weight in module.parameters()) or math.isnan(carried_over):
            return Attempt("rotation", purged, Findings({}, {"diverged": "the weights are not finite"}))
        after = self._measure_outcomes(purged)
        removal = check_removal(before, after, carried_over)
        accuracy = check_accuracy(before, after, self.options.max_accuracy_loss)
        findings = Findings(removal.evidence | accuracy.evidence, removal.failures | accuracy.failures)
        return Attempt("rotation", purged, findings)

    def _retrain_network(self, epochs: float | None) -> Attempt:
        """Run the recipe on all retained samples: for `epochs`, or else for its own length."""
        assert self.recipe and self._initial_network
        before = self._outcomes_before
        original, indices = self.task.training_module_type(self._initial_network[1]), self.data.retained_indices
        original.recipe = self.recipe | {"augment": False}  # the loader brings its own augmentation
        loader, validation = self.data.create_loader(indices, augmented=True), self.data.check_sets.get("validation")
        with torch.random.fork_rng():
            torch.manual_seed(self.options.seed)
            trained = retrain_model(original, loader, range(len(indices)), validation, epochs, **self.trainer_options)
        self.epochs += epochs or self._count_training_epochs() or 0
        network = self._copy_weights(trained)
        after = self._measure_outcomes(network)
        if (
            validation is None and "control" in after
        ):  # the control samples were trained on, so they show only a failure of training
            after = {"control": after["control"], "trained": after["control"]}
        return Attempt("retraining", network, check_accuracy(before, after, self.options.max_accuracy_loss))

    def _create_training_module(self, network: Any) -> LightningModule:
        """Use the network's own training step if it has one, and else the task's loss."""
        if not any(weight.requires_grad for weight in wrap_network(network).parameters()):
            wrap_network(network).requires_grad_()  # frozen as a whole, for inference
        if not any(weight.ndim > 1 for weight in wrap_network(network).parameters()):
            raise OTKError("The model has no weight matrix here. Purge it where its weights are.")
        is_module = isinstance(network, LightningModule)
        if is_module and is_overridden("training_step", network) and network.automatic_optimization:
            return network
        return self.task.create_purge_module(wrap_network(network), self.options.loss)

    @torch.no_grad()
    def _reset_erased_outputs(self, network: Any) -> list[nn.Parameter]:
        """Zero the head's rows of the erased classes, and return the head's parameters."""
        layers = (
            self.task.find_head(wrap_network(network), self.data.create_loader(self.data.trained_indices), True) or ()
        )
        heads = [find_affine_layers(wrap_network(network))[index] for index in layers]
        for _, head in heads:
            if len(head.weight) == len(self.model.classes) and any(p.requires_grad for p in head.parameters()):
                reset_output_rows(head, self.model.erased_classes)
        return [weight for _, head in heads for weight in head.parameters()]

    def _find_anchors(self, network: nn.Module) -> dict[torch.Tensor, torch.Tensor]:
        """Return the published weights that were fine-tuned. A network that started at random has none."""
        initial = self.task.resolve_initial(network, self.options.initial, spec := self.model.spec)
        if initial is None and spec and spec.pretrained and (built := build_initial_network(spec)):
            initial = built[0]
        anchors = {} if initial is None else match_anchors(network, initial)
        is_unchanged = [weight.equal(anchor.to(weight)) for weight, anchor in anchors.items()]
        if len(anchors) == len(list(network.parameters())) and all(is_unchanged):
            raise OTKError("`initial` has the model's current weights. Pass those from before it saw the data.")
        for weight, is_equal in zip(anchors, is_unchanged, strict=True):
            weight.requires_grad_(not is_equal)  # what has changed was trained, whether or not it is frozen now
        return anchors

    def _copy_weights(self, source: Any) -> Any:
        """Return the user's network with the weights of `source`, and without anything that training added."""
        network = self.task.join_network(self.model)
        wrap_network(network).load_state_dict(wrap_network(source).state_dict())
        return network

    def _count_training_epochs(self) -> float | None:
        if not self.recipe:
            return None
        epochs, steps = (self.recipe["trainer"][name] or -1 for name in ("max_epochs", "max_steps"))
        lengths = epochs, steps * self.recipe["batch_size"] / len(self.data.retained_indices)
        return min((length for length in lengths if length > 0), default=None)

    @cached_property
    def _initial_network(self) -> tuple[nn.Module, NetworkSpec] | None:
        """The start of the recipe, unless that is a checkpoint, which may hold erased data."""
        spec = self.recipe and self.recipe["spec"] and NetworkSpec(**self.recipe["spec"])
        return build_initial_network(spec) if spec and not (spec.weights or spec.backbone) else None

    @property
    def _can_retrain(self) -> bool:
        if not (self.recipe and self._initial_network):
            return False
        return "validation" in self.data.check_sets or not Training(**self.recipe["training"]).validates

    def _should_probe(self) -> bool:
        is_measurable = self._can_retrain and "validation" in self.data.check_sets
        return is_measurable and bool(self._outcomes_before["validation"].mean() >= PROBE_MIN_ACCURACY)

    @cached_property
    def _outcomes_before(self) -> Outcomes:
        return self._measure_outcomes(self.task.join_network(self.model), skip="trained")

    def _measure_outcomes(self, network: Any, skip: str = "") -> Outcomes:
        sets = {name: data for name, data in self.data.check_sets.items() if name != skip}
        sets = {name: data for name, data in sets.items() if name != "trained" or "validation" not in sets}

        def measure_sets(context: DistributedContext) -> Outcomes:
            if self._score_batch is None:  # the original is always measured first
                arguments = next(reversed(sets.values())), self.model.erased_classes, self.options.loss
                self._score_batch = self.task.create_scorer(wrap_network(network), *arguments)
            return measure_outcomes(wrap_network(network), sets, self._score_batch, context)

        return self._run_on_devices(measure_sets, network)

    def _run_on_devices[T](self, work: Callable[[DistributedContext], T], network: Any) -> T:
        def run_work(context: DistributedContext) -> T:
            self.context = context
            return work(context)

        return run_without_training(self.trainer_options, run_work, wrap_network(network))


def run_without_training[T](
    options: Mapping[str, Any], work: Callable[[DistributedContext], T], *modules: nn.Module
) -> T:
    """Run `work` on the devices that `options` select. Their precision is for training, and must not cast `modules`."""
    return run_on_devices(
        create_trainer(**{**options, "precision": None, "callbacks": None, "logger": False}), work, *modules
    )
