"""Name the reference models, train the missing ones, and cache them."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from otk.data.batches import Inputs
from otk.data.loader import BatchReader, Data
from otk.errors import OTKError
from otk.io.storage import replace_file
from otk.networks.split import Encoder, create_frozen_copy, create_probe_inputs
from otk.tasks import TASKS
from otk.unlearn.audit.report import CEILING, REFERENCE
from otk.unlearn.retraining import ModuleRecipe, get_recipe, retrain_model
from otk.utilities.distributed import DistributedContext
from otk.utilities.hashing import compute_cache_key
from otk.utilities.trainer import select_devices


def get_reference_name(index: int) -> str:
    """Return the name of the reference with this zero-based index."""
    return (REFERENCE, CEILING)[index] if index < 2 else f"retraining {index + 1}"


@torch.no_grad()
def is_encoder_head_pair(models: list[Any], train_data: Data | None) -> bool:
    """Tell a list [encoder, head] from a list of two references, by the inputs that its second element accepts."""
    if len(models) != 2 or train_data is None or not isinstance(models[0], nn.Module):
        return False
    if not isinstance(models[1], nn.Module):
        return models[1] is None
    inputs = create_probe_inputs(BatchReader(train_data).read_first_inputs())
    first, second = (Encoder(create_frozen_copy(model)) for model in models)
    outputs = first(inputs)
    is_pair = _get_output_shape(second, outputs) is not None
    if is_pair and _get_output_shape(second, inputs) == outputs.shape:
        raise OTKError(
            "`reference` could be a pair [encoder, head] or a list of two models. Pass a pair as a tuple, and two "
            "models as `reference` and `ceiling`."
        )
    return is_pair


def train_reference(
    original: Any,
    train_data: Data,
    test_data: Data,
    indices: list[int],
    data_digest: bytes,
    seed: int,
    cache: Path,
    context: DistributedContext,
    trainer_options: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Retrain `original` on the samples at `indices`, whose hash is `data_digest`, unless rank 0 has it cached."""
    recipe, options = get_recipe(original), dict(trainer_options or {})
    if conflicts := [name for name, value in recipe["trainer"].items() if options.get(name, value) != value]:
        raise OTKError(f"`trainer` sets {conflicts} differently from the original's recipe {recipe['trainer']}.")
    key = compute_cache_key(recipe, seed, data_digest, *sorted(options.items()))
    if not context.run_on_rank_zero((path := cache / f"reference-{key}.ckpt").exists):
        with _use_seed(seed):
            devices = select_devices(original.device, context)
            model = retrain_model(original, train_data, indices, test_data, **devices | options)
        model.trainer.save_checkpoint(path, weights_only=True)
    spec = original.spec if context.rank else replace(original.spec, weights=path)
    return context.broadcast_weights(TASKS[spec.task].training_module_type(spec).to(original.device))


def train_module_reference(
    recipe: ModuleRecipe,
    train_data: Data,
    indices: list[int],
    data_digest: bytes,
    seed: int,
    cache: Path,
    context: DistributedContext,
) -> nn.Module:
    """Like `train_reference`, for a user's own LightningModule."""
    with _use_seed(seed):
        module = recipe.create_module()
        identity = module, recipe.trainer_options, recipe.batch_size, seed, data_digest
        path = cache / f"reference-{(key := compute_cache_key(*identity))}.pt"
        if not context.run_on_rank_zero(path.exists):
            is_cacheable = key == compute_cache_key(*identity)  # the key is random if the source cannot be hashed
            recipe.fit_module(module, train_data, indices, context)
            if is_cacheable and context.rank == 0:
                torch.save(module.state_dict(), content := io.BytesIO())
                cache.mkdir(parents=True, exist_ok=True)
                replace_file(path, content.getvalue())
        elif context.rank == 0:
            module.load_state_dict(torch.load(path, "cpu", weights_only=True))
    return context.broadcast_weights(module.to(recipe.device))


@contextmanager
def _use_seed(seed: int) -> Iterator[None]:
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        yield


def _get_output_shape(network: Encoder, inputs: Inputs) -> torch.Size | None:
    try:
        return network(inputs).shape
    except (OTKError, TypeError, AttributeError):
        return None
