"""Find weights from before the training, which hold nothing of its data."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from otk.errors import OTKError
from otk.networks.checkpoint import find_state_dict, read_checkpoint
from otk.networks.provenance import is_published
from otk.networks.registry import USER_CODE, WEIGHT_SOURCE_OPTIONS, resolve_network
from otk.networks.spec import NetworkSpec
from otk.tasks.training import wrap_network


def build_initial_network(spec: NetworkSpec | None) -> tuple[nn.Module, NetworkSpec] | None:
    """Build `spec` with random or published weights. Return None if it may load weights of another origin."""
    if spec is None or resolve_network(spec.network)[0] is USER_CODE or spec.options.keys() & WEIGHT_SOURCE_OPTIONS:
        return None
    network, spec = replace(spec, weights=None, backbone=None).build()
    return (network, spec) if not spec.pretrained or is_published(network) else None


def match_anchors(network: nn.Module, initial: Any) -> dict[Tensor, Tensor]:
    """Map each parameter of `network` to its value in `initial`. A new head has none."""
    is_file = isinstance(initial, str | Path)
    values = find_state_dict(read_checkpoint(Path(initial))) if is_file else wrap_network(initial).state_dict()
    parameters = dict(network.named_parameters())
    # A LightningModule holds the published network under a prefix, and so does a transformers classifier.
    first_key = next((key for key, value in values.items() if value.ndim > 1), "")
    anchors: dict[Tensor, Tensor] = {}
    for prefix in sorted(name.removesuffix(first_key) for name in parameters if name.endswith(first_key)):
        pairs = ((parameters.get(prefix + key), value) for key, value in values.items())
        anchors = max(anchors, {p: value for p, value in pairs if p is not None and p.shape == value.shape}, key=len)
    if 2 * sum(weight.numel() for weight in anchors) < sum(weight.numel() for weight in parameters.values()):
        source = initial if is_file else type(initial).__name__
        raise OTKError(f"`initial` must be the network before fine-tuning, but the weights of {source} do not fit it.")
    return anchors
