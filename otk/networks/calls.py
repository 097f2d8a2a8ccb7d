"""Call a network as its author expects, and find the tensor in what it returns."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from otk.data.batches import Inputs, count_samples, is_text, map_inputs
from otk.errors import OTKError
from otk.utilities.precision import cast_to_module


def call_network(network: nn.Module, inputs: Inputs) -> Any:
    """Pass several inputs as arguments if `forward` takes them so, and else as one."""
    inputs = map_inputs(partial(cast_to_module, module=network), inputs)
    args, kwargs = (inputs,), {}
    if isinstance(inputs, Mapping) and _accepts_arguments(network, **inputs):
        args, kwargs = (), _restore_padding(network, dict(inputs))  # type: ignore[assignment]
    elif isinstance(inputs, tuple) and not is_text(inputs) and _accepts_arguments(network, *inputs):
        args = inputs
    try:
        return network(*args, **kwargs)
    except (torch.OutOfMemoryError, OTKError):
        raise  # not caused by the inputs, and batch size finders catch OutOfMemoryError
    except (RuntimeError, AssertionError, ValueError, IndexError, TypeError, AttributeError) as error:
        raise OTKError(f"{type(network).__name__} cannot run on these inputs: {error}") from error


def extract_outputs(network: nn.Module, output: Any, inputs: Inputs) -> Tensor:
    """Return the logits or features in a network's `output`, as one row per sample."""
    if isinstance(output, tuple | list):
        output = output[0]
    elif isinstance(output, Mapping):
        if (
            "logits" not in output
            and "last_hidden_state" in output
            and isinstance(inputs, Mapping)
            and "attention_mask" in inputs
        ):
            mask = cast_to_module(inputs["attention_mask"], network)[..., None]
            return (output["last_hidden_state"] * mask).sum(1) / mask.sum(1)
        output = output.get("logits", output.get("pooler_output"))
    if not isinstance(output, Tensor):
        raise OTKError(f"{type(network).__name__} must return a tensor, or an output that has logits.")
    # A network that squeezes its output drops the batch's dimension for one sample, and the last for one logit.
    output = output.flatten(1) if output.ndim > 1 else output.reshape(count_samples(inputs), -1)
    return output.contiguous()  # a view of a class token would keep all other tokens in memory


def _accepts_arguments(network: nn.Module, /, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(getattr(network, "_orig_mod", network).forward).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _restore_padding(network: nn.Module, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """A decoder's classifier finds the last token by the padding's id, which OTK's collation does not know."""
    pad_id = getattr(getattr(network, "config", None), "pad_token_id", None)
    if pad_id and {"input_ids", "attention_mask"} <= inputs.keys():
        inputs["input_ids"] = inputs["input_ids"].where(inputs["attention_mask"].bool(), pad_id)
    return inputs
