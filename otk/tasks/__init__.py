"""What differs between classifiers, language models and image generators."""

from typing import Any

import torch
from torch import Tensor, nn

from otk.data.batches import is_binary, unpack_batch
from otk.data.loader import BatchReader, Data
from otk.networks.split import Encoder, create_frozen_copy, find_affine_layers
from otk.tasks.base import Task
from otk.tasks.classification import Classification
from otk.tasks.image_generation import ImageGeneration
from otk.tasks.language import LanguageModeling
from otk.tasks.proxied_model import ProxiedModel
from otk.tasks.targets import BinaryLabels, CustomLoss
from otk.tasks.training import unwrap_network, wrap_network

__all__ = ["TASKS", "Task", "get_task", "select_task", "unwrap_network"]
TASKS: dict[str, Task] = {
    task.name: task for task in (CustomLoss(), BinaryLabels(), Classification(), LanguageModeling(), ImageGeneration())
}
_ONE_HOT_PROBE_COUNT = 1024


def get_task(model: Any) -> Task:
    """Return the task of a network, a training module or a proxied model. The last matching entry of `TASKS` wins."""
    if isinstance(network := unwrap_network(model), ProxiedModel):
        return TASKS[network.proxy.metadata.task]
    return next(task for task in reversed(TASKS.values()) if isinstance(network, task.network_type))


@torch.no_grad()
def select_task(model: Any, data: Data | None, loss: Any = None) -> Task:
    """Like `get_task`, but tell a classifier from a model with other targets, by its data or by a `loss`."""
    task, parts = get_task(model), model if isinstance(model, tuple | list) else [model]
    is_plain = all(isinstance(part, nn.Module) and not isinstance(part, ProxiedModel) for part in parts)
    if not (isinstance(task, Classification) and is_plain) or data is None:
        return task
    if loss is not None:
        return TASKS[CustomLoss.name]
    inputs, targets = unpack_batch((reader := BatchReader(data)).read_first_batch())
    if not is_binary(targets):
        return task
    if targets.shape[1:].numel() > 1:
        rows: Tensor = unpack_batch(reader.read_first_batch(_ONE_HOT_PROBE_COUNT))[1]
        return task if (rows.sum(1) == 1).all() else TASKS[BinaryLabels.name]
    network = wrap_network(model)
    may_have_one_logit = any(len(layer.weight) == 1 for _, layer in find_affine_layers(network))
    has_one_logit = may_have_one_logit and Encoder(create_frozen_copy(network))(inputs).shape[1] == 1
    return TASKS[BinaryLabels.name] if has_one_logit else task
