"""The wire format and the limits that the services and their clients share."""

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from otk.errors import OTKError

MAX_BODY_BYTES = 64 * 2**20
MAX_BATCH_SIZE = 1000
LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
MEDIA_TYPE = "application/octet-stream"
WEIGHTS_HEADER = "X-OTK-Weights"
"""Holds the digest of the weights that computed a provider's response."""


def pack_tensor(name: str, tensor: Tensor) -> bytes:
    """Write one tensor as safetensors."""
    return safetensors.torch.save({name: tensor.detach().cpu().contiguous()})


def unpack_tensor(name: str, content: bytes) -> Tensor:
    """Read a batch that `pack_tensor` wrote."""
    try:
        tensor = safetensors.torch.load(content)[name]
        is_valid = tensor.ndim > 1 and torch.stack(tensor.aminmax()).isfinite().all()  # faster than isfinite
    except (SafetensorError, KeyError, ValueError, RuntimeError, IndexError) as error:
        raise OTKError(f"The body must be safetensors with a tensor of real numbers called {name!r}.") from error
    if not is_valid:
        raise OTKError(f"{name!r} must be a batch of finite numbers, with one row per sample.")
    return tensor
