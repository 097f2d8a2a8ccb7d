"""Record a network's inner activations: the input of its head, and pooled inputs of its intermediate layers."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from otk.data.batches import Inputs
from otk.errors import OTKError
from otk.utilities.precision import full_precision

OUTPUT, HEAD_INPUT = "output", "head input"
_RELATIVE_DEPTHS = {"middle": 0.5, "late": 0.75}
_MAX_WIDTH = 4096
_LAYER_TYPES = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
_RELATIVE_TOLERANCE = 1e-3


class ActivationRecorder(nn.Module):
    """Returns a network's output, the input of `head` and the intermediate activations as columns of one matrix.

    Attributes:
        widths: The number of columns of each of them by name, in the order of the columns.
    """

    def __init__(self, network: nn.Module, probe_inputs: Inputs, head: nn.Module | None = None) -> None:
        super().__init__()
        self.network = network
        layers = [layer for layer in network.modules() if isinstance(layer, _LAYER_TYPES) or layer is head]
        output, calls = self._record_calls(layers, probe_inputs)
        modules = [module for module, _ in calls]
        layer_count = len(calls) if head is None else modules.index(head)
        features = output if head is None else calls[layer_count][1]
        # Layers whose first dimension is not the batch, as in a sequence-first transformer, have no row per sample.
        indices = [index for index in range(layer_count) if calls[index][1] is not None]
        selected = {} if head is None else {HEAD_INPUT: layer_count}
        is_raw = isinstance(probe_inputs, Tensor) and probe_inputs.is_floating_point()
        for name, depth in _RELATIVE_DEPTHS.items() if indices else ():
            values = calls[index := indices[int(depth * len(indices))]][1]
            is_redundant = values.equal(features) or (is_raw and values.equal(calls[indices[0]][1]))
            if values.shape[1] <= _MAX_WIDTH and not is_redundant:
                selected[name] = index
        self.widths = {OUTPUT: output.shape[1]} | {name: calls[index][1].shape[1] for name, index in selected.items()}
        # A layer with shared weights is called several times, so each is identified with the index of its call.
        self._sources = [(modules[index], modules[:index].count(modules[index])) for index in selected.values()]

    def forward(self, inputs: Inputs) -> Tensor:
        output, calls = self._record_calls({layer for layer, _ in self._sources}, inputs)
        columns = [[values for module, values in calls if module is layer][index] for layer, index in self._sources]
        return torch.cat([output, *(values.to(output.device) for values in columns)], 1)

    def split_columns(self, outputs: Tensor) -> dict[str, Tensor]:
        """Return the parts of a result of `forward` by name."""
        parts = outputs.split(list(self.widths.values()), 1)
        return {name: part.contiguous() for name, part in zip(self.widths, parts, strict=True)}

    def _record_calls(self, layers: Iterable[nn.Module], inputs: Inputs) -> tuple[Tensor, list[tuple[nn.Module, Any]]]:
        mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
        calls: list[tuple[nn.Module, Tensor | None]] = []
        with _register_pre_hooks(layers, lambda layer, args: calls.append((layer, _pool_input(layer, args, mask)))):
            output = self.network(inputs).float()
        return output, [(layer, rows if rows is None or len(rows) == len(output) else None) for layer, rows in calls]


def find_head_module(network: nn.Module, probe_inputs: Inputs) -> nn.Module:
    """Return the innermost submodule that contains the last executed weight matrix and determines the output.

    The input of a submodule determines the output if reversing its rows, and nothing else, reverses the output's.
    `network` is a `split.Encoder`.
    """
    weighted = [module for module in network.modules() if _count_matrices(module)]
    calls: list[nn.Module] = []
    with _register_pre_hooks(weighted, lambda module, _: calls.append(module)), full_precision(network):
        logits = network(probe_inputs)
    require_logits(logits, type(network.network).__name__)
    for module in reversed(calls):
        if calls.count(module) > 1 or calls[-1] not in module.modules():
            continue
        if _count_matrices(module) == _count_matrices(network):
            break  # its input is the network's raw input
        if (output := _run_with_reversed_input(network, module, probe_inputs, logits.flip(0))) is None:
            continue
        if output.numel() != logits.numel():
            break  # the head is an operation of a parent's `forward`, and this module belongs to the encoder
        if torch.allclose(output.view_as(logits).sigmoid(), logits.flip(0)):
            raise OTKError(f"{type(network.network).__name__} returns probabilities. Remove its final sigmoid.")
        return module
    raise OTKError(
        f"Cannot find the representation of {type(network.network).__name__}: it has no final submodule whose input "
        "determines the logits (of a tuple, the first element). Pass it as a pair (encoder, head)."
    )


def require_logits(outputs: Tensor, name: str) -> None:
    """Raise an `OTKError` if the rows of `outputs` are probabilities, on which the attacks would be too weak."""
    tolerance = torch.finfo(torch.bfloat16).eps
    if (outputs >= 0).all() and ((outputs.float().sum(1) - 1).abs() < tolerance).all():
        raise OTKError(f"{name} returns probabilities, but the audit needs logits. Remove its final softmax.")


def _run_with_reversed_input(network: nn.Module, module: nn.Module, inputs: Inputs, expected: Tensor) -> Tensor | None:
    """Return the output of `module` if reversing the rows of its input vector makes `network` return `expected`."""
    outputs = []

    def reverse_rows(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        is_vector = args and isinstance(args[0], Tensor) and args[0].shape[2:].numel() == 1
        return (args[0].flip(0), *args[1:]) if is_vector else args

    with (
        _register_pre_hooks([module], reverse_rows),
        module.register_forward_hook(lambda _, __, output: outputs.append(output)),
        full_precision(network),
    ):
        actual = network(inputs)
    # The tolerance is relative to the difference between rows, because a masked logit has an arbitrary magnitude.
    difference = float((expected - expected.flip(0)).nan_to_num(0, 0, 0).abs().max())
    is_equal = torch.allclose(actual, expected, torch.finfo(actual.dtype).eps, _RELATIVE_TOLERANCE * difference)
    return outputs[0] if difference and is_equal and isinstance(outputs[0], Tensor) else None


def _count_matrices(module: nn.Module) -> int:
    return sum(tensor.ndim > 1 for tensor in (*module.parameters(), *module.buffers()))


def _pool_input(layer: nn.Module, args: tuple[Any, ...], mask: Tensor | None) -> Tensor | None:
    """Average a layer's input over its spatial or token positions."""
    if not args or not isinstance(values := args[0], Tensor) or values.is_nested or values.ndim < 2:
        return None
    if values.ndim == 2:
        return values.to(torch.float32, copy=True)  # a later in-place operation may overwrite it
    if not isinstance(layer, nn.Linear):
        return values.mean(list(range(2, values.ndim)), dtype=torch.float32)
    if mask is None or values.shape[:-1] != mask.shape:
        return values.mean(list(range(1, values.ndim - 1)), dtype=torch.float32)
    weights = mask.to(values.device, non_blocking=mask.is_cpu)[..., None]
    return (values * weights).sum(1, dtype=torch.float32) / weights.sum(1).clamp(min=1)


@contextmanager
def _register_pre_hooks(modules: Iterable[nn.Module], hook: Callable[[nn.Module, Any], Any]) -> Iterator[None]:
    """Register `hook` temporarily and for this thread only, since other threads may be serving the same model."""
    thread_id = threading.get_ident()

    def run_hook(module: nn.Module, args: Any) -> Any:
        return hook(module, args) if threading.get_ident() == thread_id else None

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(run_hook))
        yield
