"""Read weights from safetensors, a state dict or a Lightning checkpoint, without running code from the file."""

import argparse
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import AttributeDict
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from otk.errors import OTKError

NO_REMOTE_CODE: dict[str, Any] = {"trust_remote_code": False}
PRETRAINED_OPTIONS: dict[str, Any] = NO_REMOTE_CODE | {"use_kernels": False, "dtype": torch.float32}
"""For transformers' loaders. By default they download and run kernels, so that features would depend on hub access, and
they keep a checkpoint's half precision, in which subtracting statistics is not exact."""
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net")
_NUMPY_TYPES = np.float16, np.float32, np.float64, np.int32, np.int64, np.bool_
_SAFE_GLOBALS: list[Any] = [argparse.Namespace, AttributeDict, PosixPath, np.dtype, np.float64().__reduce__()[0]]
_SAFE_GLOBALS += [type(np.dtype(scalar_type)) for scalar_type in _NUMPY_TYPES]  # metrics are often NumPy scalars


def read_checkpoint(path: Path) -> Mapping[str, Any]:
    """Load a weights file that contains only tensors and plain values."""
    if not path.is_file():
        raise OTKError(f"There is no weights file at {path}.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, OSError, KeyError, IndexError) as error:
        raise OTKError(
            f"Cannot read {path}: it is corrupt, or contains Python objects that are unsafe to load. "
            "Save the weights alone, with torch.save(model.state_dict(), path)."
        ) from error
    if not isinstance(checkpoint, Mapping):
        raise OTKError(f"{path} contains a {type(checkpoint).__name__}, not a state dict.")
    return checkpoint


def find_state_dict(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the weights in `checkpoint`, by name."""
    candidates = [
        key
        for key, value in checkpoint.items()
        if isinstance(value, Mapping) and value and all(isinstance(item, Tensor) for item in value.values())
    ]
    averages = [key for key in candidates if re.search(r"(?<![a-z])ema(?![a-z])", str(key).lower())]
    keys = [key for key in _STATE_DICT_KEYS if isinstance(checkpoint.get(key), Mapping)][:1]
    keys = keys or [key for key in candidates if key not in averages] or averages
    if len(keys) > 1:
        raise OTKError(f"The checkpoint has several state dicts, {keys}. Save the one that you deploy alone.")
    if keys and averages and keys != averages:
        warnings.warn(
            f"Loading {keys[0]}, and not {averages[0]}. If you deploy the average, save it alone.", stacklevel=2
        )
    state = checkpoint[keys[0]] if keys else checkpoint
    return {key.replace("_orig_mod.", ""): value for key, value in state.items() if isinstance(value, Tensor)}


def load_weights(network: nn.Module, checkpoint: Mapping[str, Any], path: Path) -> None:
    """Load `checkpoint`, read from `path`, into `network`, ignoring key prefixes from DDP, compile or a wrapper."""
    stored = find_state_dict(checkpoint)
    if not any(
        key.endswith("_mask") for key in network.state_dict()
    ):  # the weights were pruned, and the network is not
        for name in [key.removesuffix("_orig") for key in stored if key.endswith("_orig")]:
            if f"{name}_mask" in stored:
                stored[name] = stored.pop(f"{name}_orig") * stored.pop(f"{name}_mask")
    expected_keys = sorted(key for key in network.state_dict() if not key.endswith("num_batches_tracked"))
    candidates = [key.removesuffix(expected_keys[0]) for key in stored if key.endswith(expected_keys[0])]
    prefixes = [prefix for prefix in candidates if all(prefix + key in stored for key in expected_keys)]
    if len(prefixes) > 1:
        raise OTKError(f"{path} contains this network several times, under the prefixes {prefixes}. Save only one.")
    prefix = next(iter(prefixes or candidates), "")
    try:
        network.load_state_dict({k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)})
    except RuntimeError as error:
        detail = " ".join(str(error).split()[5:])[:400]
        raise OTKError(f"The weights in {path} do not fit the network or its number of classes: {detail}") from error
