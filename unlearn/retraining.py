"""Retrain a model on a subset of its training data, with its recorded recipe or with its own training code."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, Subset
from torchmetrics import Metric

from otk.data import Images
from otk.data.loader import BatchReader, Data
from otk.data.workers import create_loader, get_loader_options
from otk.errors import OTKError
from otk.networks.spec import NetworkSpec
from otk.networks.split import copy_module
from otk.tasks import TASKS
from otk.tasks.training import Training, TrainingModule
from otk.utilities.distributed import DistributedContext
from otk.utilities.trainer import create_trainer, get_trainer_options, select_devices


def get_recipe(original: Any) -> Mapping[str, Any]:
    """Return the training recipe that `original` recorded."""
    if not ("training" in (getattr(original, "recipe", None) or {}) and original.spec):
        raise OTKError(
            "Only a model that `otk fit` or otk.Classifier trained from a NetworkSpec carries its recipe. Retrain any "
            "other model yourself, or pass the audit `trainer` for a LightningModule, or a function "
            "`retrain(dataset, seed)`."
        )
    return original.recipe


def retrain_model(
    original: Any,
    train_data: Data,
    retain_indices: Sequence[int],
    validation_data: Data | None,
    epochs: float | None = None,
    **options: Any,
) -> TrainingModule:
    """Train from the initial weights of `original` on the samples at `retain_indices`.

    `epochs` replaces the recipe's length, and `options` go to the Trainer.
    """
    recipe, train_reader = get_recipe(original), BatchReader(train_data)
    training, retain_loader = Training(**recipe["training"]), train_reader.create_subset_loader(retain_indices)
    dataset: Any = retain_loader.dataset
    if recipe["augment"]:
        if not isinstance(dataset, Images):
            raise OTKError(f"The recipe has augment=True, which needs otk.data images, not {type(dataset).__name__}.")
        dataset = replace(dataset, augment=True)
    validation_options = None
    if training.validates:
        if validation_data is None:
            raise OTKError("The recipe monitors the validation loss. Retrain with `otk fit --data.exclude`.")
        # A class that is absent from the retain set must not affect the schedule.
        reader = BatchReader(validation_data)
        retained_mask = torch.isin(reader.read_labels(), train_reader.read_labels()[list(retain_indices)])
        subset = reader.create_subset_loader(retained_mask.nonzero().flatten().tolist())
        validation_options = get_loader_options(subset) | {"batch_size": subset.batch_size}
        validation_set = Subset(subset.dataset, list(subset.sampler))
    options = get_trainer_options(original, options) | recipe["trainer"]
    if epochs is not None:
        if not 0 < epochs < math.inf:
            raise OTKError(f"`epochs` must be positive, but is {epochs}.")
        step_size = recipe["batch_size"] * options["accumulate_grad_batches"]
        options |= {"max_epochs": -1, "max_steps": max(1, int(epochs * len(retain_indices) / step_size))}
    trainer = create_trainer(**options)
    loader = _create_train_loader(dataset, retain_loader, recipe["batch_size"], trainer)
    spec = replace(original.spec, weights=NetworkSpec(**recipe["spec"]).weights)
    model = TASKS[spec.task].training_module_type(spec, training)
    device = trainer.strategy.root_device
    _fit_model(
        trainer, model, loader, validation_options and create_loader(validation_set, device, **validation_options)
    )
    return model


@dataclass(frozen=True)
class ModuleRecipe:
    """How to train a user's own LightningModule again, with its `training_step` and optimizers.

    Args:
        original: The module to copy and reset, unless there is a `model_factory`.
        model_factory: Returns an untrained module.
        trainer_options: The Trainer's arguments, which must include the length of training.
        batch_size: The original's batch size, summed over all its devices.
        device: The device to train on.
    """

    original: Any
    model_factory: Callable[[], LightningModule] | None
    trainer_options: Mapping[str, Any]
    batch_size: int | None
    device: torch.device

    def __post_init__(self) -> None:
        if not any((self.trainer_options.get(name) or 0) > 0 for name in ("max_epochs", "max_steps")):
            raise OTKError(
                "The length of the original's training is unknown. Set max_epochs or max_steps in `trainer`."
            )
        if self.batch_size is None:
            raise OTKError("The original's batch size is unknown. Pass `train_data` as a DataLoader with that size.")

    def create_module(self) -> LightningModule:
        """Return an untrained module, initialized from the global random number generator."""
        module = self.model_factory() if self.model_factory else copy_module(self.original)
        if not isinstance(module, LightningModule):
            source = "the result of `model_factory`" if self.model_factory else "`original`"
            raise OTKError(f"`trainer` trains a LightningModule, but {source} is a {type(module).__name__}.")
        if self.model_factory is None:
            _reset_weights(module.cpu().train())
        return module

    def fit_module(
        self, module: LightningModule, train_data: Data, retain_indices: Sequence[int], context: DistributedContext
    ) -> None:
        """Train `module` in the processes of `context` on the samples at `retain_indices`, without validation."""
        for metric in module.modules():
            if isinstance(metric, Metric):  # it would wait for the other ranks, which may train other modules
                metric.distributed_available_fn = lambda: False
        subset = BatchReader(train_data).create_subset_loader(retain_indices)
        options = {"limit_val_batches": 0} | copy.deepcopy(dict(self.trainer_options))  # callbacks have state
        try:
            trainer = create_trainer(**select_devices(self.device, context) | options)
            _fit_model(trainer, module, _create_train_loader(subset.dataset, subset, self.batch_size or 1, trainer))
        except MisconfigurationException as error:
            raise OTKError(f"Cannot train {type(module).__name__} with `trainer`={options}: {error}") from error


@torch.no_grad()
def _reset_weights(module: nn.Module) -> None:
    """Call every `reset_parameters`, and verify that no trained value remains."""
    state = module.state_dict(keep_vars=True)
    weights = {name: value for name, value in state.items() if isinstance(value, Tensor) and value.is_floating_point()}
    for weight in weights.values():
        weight.fill_(torch.nan)
    for submodule in reversed(list(module.modules())):  # children first, as in a constructor
        if reset := getattr(submodule, "reset_parameters", None) or getattr(submodule, "_reset_parameters", None):
            reset()
    state = module.state_dict()
    problems = [f"{name} is frozen" for name, weight in module.named_parameters() if not weight.requires_grad]
    problems += [f"no reset_parameters() sets {name}" for name in weights if state[name].isnan().any()]
    problems += [
        f"{name} is pretrained" for name, child in module.named_modules() if getattr(child, "name_or_path", "")
    ]
    if problems:
        raise OTKError(
            f"The initial weights of {type(module).__name__} are unknown: {problems[0]}. Pass `model_factory`, a "
            "function that returns the module as it was before training."
        )


def _create_train_loader(dataset: Any, retain_loader: DataLoader[Any], total_size: int, trainer: Trainer) -> Any:
    """`total_size` is the batch size, summed over all processes."""
    subset, batch_size = Subset(dataset, list(retain_loader.sampler)), max(1, total_size // trainer.world_size)
    options, sample_count = get_loader_options(retain_loader) | {"shuffle": True}, len(subset)
    if trainer.world_size > 1:  # Lightning's own sampler would shuffle all references alike
        seed = int(torch.randint(2**31, ()))
        sampler = DistributedSampler[Any](subset, trainer.world_size, trainer.global_rank, seed=seed)
        options, sample_count = options | {"shuffle": None, "sampler": sampler}, len(sampler)
    drop_last = sample_count % batch_size == 1
    return create_loader(subset, trainer.strategy.root_device, batch_size=batch_size, drop_last=drop_last, **options)


def _fit_model(trainer: Trainer, model: LightningModule, *loaders: Any) -> None:
    with torch.enable_grad(), torch.autocast(trainer.strategy.root_device.type, enabled=False):
        trainer.fit(model, *loaders)
