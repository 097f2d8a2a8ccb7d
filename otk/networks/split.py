"""Split a classifier into encoder and head, and verify that the split preserves its output."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from blake3 import blake3
from torch import Tensor, nn

from otk.data.batches import Inputs
from otk.errors import OTKError
from otk.networks.calls import call_network, extract_outputs
from otk.utilities.precision import cast_to_module, full_precision

Network = nn.Module | tuple[nn.Module, nn.Module | None]
_BYTES_PER_THREAD = 6 * 2**20
_TRAINABLE_NAMES = "_otk_trainable_names"


class Encoder(nn.Module):
    """Calls a network as its library expects, on its own device, and returns one feature vector per sample."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.detached_layers: dict[str, nn.Module] = {}
        """The layers that form the head, by name. They are no submodules, so they stay out of the state dict."""

    def forward(self, inputs: Inputs) -> Tensor:
        return extract_outputs(self.network, call_network(self.network, inputs), inputs)


class _HeadPlaceholder(nn.Module):
    """Replaces one of several heads whose outputs the network averages, so that the average concatenates the inputs."""

    def __init__(self, index: int, count: int) -> None:
        super().__init__()
        self.index, self.count = index, count

    def forward(self, features: Tensor) -> Tensor:
        zeros = torch.zeros_like(features)
        return torch.cat([features * self.count if i == self.index else zeros for i in range(self.count)], dim=1)


class _LinearHead(nn.Linear):
    """A head whose weights are assigned. Random initialization would take a tenth of the time of `otk.load`."""

    def reset_parameters(self) -> None:
        pass


def forward_in_chunks(module: nn.Module, inputs: Inputs, max_chunk_size: int | None = None) -> Tensor:
    """Run a module that is in eval mode on a batch of any size, in chunks of at most `max_chunk_size` rows."""
    if not isinstance(inputs, Tensor):
        return module(inputs)
    chunk_size = max_chunk_size or len(inputs)
    if any(weight.is_cpu and weight.numel() for weight in module.parameters()):
        # The allocator returns large blocks to the OS, and the resulting page faults can double the time on a CPU.
        chunk_size = min(chunk_size, max(1, _BYTES_PER_THREAD * torch.get_num_threads() // max(1, inputs[:1].nbytes)))
    return torch.cat([module(chunk) for chunk in inputs.split(chunk_size)])


def compute_head_logits(head: nn.Module, features: Tensor) -> Tensor:
    """Return the head's logits in float32, on the device of `features`."""
    return head(cast_to_module(features, head)).to(features.device, torch.float32)


def split_network(network: Network, layers: Sequence[int] | None) -> tuple[Encoder, nn.Module]:
    """Return frozen copies of the encoder and head. `layers` comes from `find_head`, and is ignored for a pair."""
    if isinstance(network, tuple | list):
        if len(network) != 2 or not (isinstance(network[0], nn.Module) and isinstance(network[1], nn.Module | None)):
            raise OTKError("Pass a classifier, or a pair (encoder, head) of torch.nn.Module.")
        encoder, head = network
        return Encoder(create_frozen_copy(encoder)), nn.Identity() if head is None else create_frozen_copy(head)
    if layers is None:
        raise OTKError("This proxy was attached to a pair (encoder, head). Pass the same pair.")
    return _detach_head(create_frozen_copy(network), layers)


def _detach_head(body: nn.Module, layers: Sequence[int]) -> tuple[Encoder, nn.Module]:
    if not layers:
        return Encoder(body), nn.Identity()
    affine_layers = find_affine_layers(body)
    if max(layers) >= len(affine_layers):
        raise OTKError("The proxy was made for another model: this one has fewer layers.")
    names, heads = zip(*(affine_layers[index] for index in layers), strict=True)
    for layer in heads:
        if layer._forward_pre_hooks:  # pruning and weight normalization update `weight` only in a forward pass
            layer(layer.weight.new_zeros(1, *layer.weight.shape[1:]))
    weight = torch.cat([layer.weight.flatten(1) for layer in heads], dim=1) / len(heads)
    biases = [layer.bias for layer in heads if layer.bias is not None]
    head = _LinearHead(weight.shape[1], weight.shape[0], bias=bool(biases), device="meta")
    head.weight = nn.Parameter(weight, requires_grad=False)
    if biases:
        head.bias = nn.Parameter(torch.stack(biases).sum(0) / len(heads), requires_grad=False)
    for index, name in enumerate(names):
        placeholder = _HeadPlaceholder(index, len(layers)) if len(layers) > 1 else nn.Identity()
        body = _replace_submodule(body, name, placeholder)
    encoder = Encoder(body)
    encoder.detached_layers = dict(zip(names, heads, strict=True))
    return encoder, head.eval()


def join_network(encoder: Any, head: nn.Module, layers: Sequence[int] | None) -> Network:
    """Return a trainable copy of the network that `split_network` split."""
    if layers is None:
        return create_trainable_copy(encoder.network), create_trainable_copy(head)
    copied = copy_module(encoder)
    network, weight = copied.network, cast_to_module(cast_to_module(torch.empty(0), encoder), head)
    for name, layer in copied.detached_layers.items():
        network = _replace_submodule(network, name, layer.to(weight))
    return _restore_gradients(network)


def _replace_submodule(network: nn.Module, name: str, replacement: nn.Module) -> nn.Module:
    if name:  # the empty name denotes the network itself
        network.set_submodule(name, replacement)
    return network if name else replacement


@torch.no_grad()
def find_head(network: Network, inputs: Inputs, optional: bool = False) -> list[int] | None:
    """Find the layers that form the head: the last linear layer, or the last two of a distilled model.

    The result holds indices into `find_affine_layers`, which unlike names do not depend on wrappers. A candidate is
    accepted only if head(encoder(x)) equals the network's output on a probe shaped like `inputs`. With `optional`,
    a network without a head gives an empty list.
    """
    if isinstance(network, tuple | list):
        return None
    if not isinstance(network, nn.Module):
        raise OTKError(f"Pass a classifier, or a pair (encoder, head) of nn.Module, not {type(network).__name__}.")
    if type(network).__name__ == "SqueezeNet":
        return []  # it pools after its last layer, so its representation is its logits
    inputs = create_probe_inputs(inputs)
    frozen, call_order = create_frozen_copy(network), []
    for index, (_, layer) in enumerate(find_affine_layers(frozen)):
        layer.register_forward_hook(lambda *_, index=index: call_order.append(index))
    with full_precision(frozen):
        expected = Encoder(frozen)(inputs)
    tolerance = max(1e-4, 8 * torch.finfo(expected.dtype).eps) * float(expected.nan_to_num().abs().max())
    for layers in [call_order[-count:] for count in (1, 2) if count <= len(call_order)]:
        try:
            encoder, head = _detach_head(frozen if len(layers) == 1 else create_frozen_copy(network), layers)
            with full_precision(frozen):
                if torch.allclose(head(encoder(inputs)), expected, rtol=0, atol=tolerance, equal_nan=True):
                    return layers
        except (RuntimeError, AttributeError, OTKError):
            continue  # a shape mismatch only means that these layers are not the head
    if optional:
        return []
    if (expected >= 0).all() and torch.allclose(expected.sum(1), torch.ones_like(expected[:, 0]), atol=1e-2):
        raise OTKError(
            f"{type(network).__name__} returns probabilities, but OTK needs logits. Remove its final softmax."
        )
    raise OTKError(f"{type(network).__name__} does not end in a linear layer. Pass it as a pair (encoder, head).")


def create_probe_inputs(inputs: Inputs) -> Inputs:
    """Return inputs for a test forward pass: noise if `inputs` are floats, so that no sample is read twice."""
    if isinstance(inputs, Tensor) and inputs.is_floating_point():
        return torch.randn(2, *inputs.shape[1:], generator=torch.Generator().manual_seed(0), dtype=inputs.dtype)
    return inputs


def hash_weights(*modules: nn.Module) -> str:
    """Identify weights by their values alone, so that names, order and device do not matter."""
    return combine_digests([digest for module in modules for digest in hash_tensors(module)])


def combine_digests(digests: Sequence[str]) -> str:
    """Hash the result of `hash_tensors`, independently of its order."""
    return blake3(bytes.fromhex("".join(sorted(digests)))).hexdigest()


def hash_tensors(module: nn.Module) -> list[str]:
    """Hash each floating-point tensor. A provider's client has no tensors, but lists their `remote_digests`."""
    tensors = (value for value in module.state_dict().values() if isinstance(value, Tensor))
    flat = (tensor.detach().cpu().float().reshape(-1) for tensor in tensors if tensor.is_floating_point())
    remote_digests = [digest for submodule in module.modules() for digest in getattr(submodule, "remote_digests", ())]
    return [blake3(row.view(torch.uint8).numpy().data).hexdigest() for row in flat] + remote_digests


def copy_module[M: nn.Module](module: M) -> M:
    """Deep-copy a module, also if pruning, weight normalization or a hook has left a computed tensor on it."""
    module = getattr(module, "_orig_mod", module)
    layers = [*module.modules(), *getattr(module, "detached_layers", {}).values()]
    values = (value for layer in layers for value in vars(layer).values() if type(value) is Tensor)
    return copy.deepcopy(module, {id(value): value.detach().clone() for value in values if not value.is_leaf})


def create_frozen_copy(module: nn.Module) -> nn.Module:
    """Copy a module for inference, so that neither OTK nor the module's owner can change the other's weights."""
    frozen = copy_module(module).eval()
    for submodule in frozen.modules():
        if names := [name for name, weight in submodule.named_parameters(recurse=False) if weight.requires_grad]:
            vars(submodule)[_TRAINABLE_NAMES] = names
    return frozen.requires_grad_(False)


def create_trainable_copy(frozen: nn.Module) -> nn.Module:
    """Copy the result of `create_frozen_copy`, with gradients enabled where its source had them."""
    return _restore_gradients(copy_module(frozen))


def _restore_gradients(module: nn.Module) -> nn.Module:
    for submodule in module.modules():
        for name in vars(submodule).pop(_TRAINABLE_NAMES, ()):
            submodule.get_parameter(name).requires_grad_()
    return module


def find_affine_layers(network: nn.Module) -> list[tuple[str, Any]]:
    """Return the (name, layer) pairs that could be a head: linear layers and 1×1 convolutions."""
    layers = ((name, layer) for name, layer in network.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d))
    return [(name, layer) for name, layer in layers if getattr(layer, "kernel_size", (1, 1)) == (1, 1)]


@torch.no_grad()
def reset_output_rows(layer: nn.Module, rows: list[int], bias: float = 0) -> None:
    """Make these outputs of an affine layer constant. Under weight normalization, a direction must not be zero."""
    for name, parameter in layer.named_parameters():
        parameter[rows] = bias if name == "bias" else float(name.endswith(("weight_v", "original1")))


def insert_projection(network: nn.Module, layer: int, projection: Tensor) -> nn.Module:
    """Return a copy of `network` that applies `projection` before its head, the affine layer with index `layer`."""
    network = copy_module(network)
    name, head = find_affine_layers(network)[layer]
    return _replace_submodule(network, name, nn.Sequential(_Projection(cast_to_module(projection, head)), head))


class _Projection(nn.Module):
    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.matrix = nn.Parameter(matrix, requires_grad=False)

    def forward(self, features: Tensor) -> Tensor:
        return features @ self.matrix
