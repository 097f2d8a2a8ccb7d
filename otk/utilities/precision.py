"""Isolate the statistics from a run's precision settings, since a request must subtract exactly what attach added."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

# The settings are process-wide, so the first thread to enter sets them, and the last to exit restores them.
_LOCK, _RESTORE_STACK, _ACTIVE_CONTEXTS = threading.Lock(), ExitStack(), list[str]()
_DEFAULT_WEIGHT = torch.empty(0, dtype=torch.float32, device="cpu")
Precision = Literal["32-true", "bf16-mixed", "16-mixed"]
AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


@contextmanager
def full_precision(module: nn.Module | None = None) -> Iterator[None]:
    """Use float32 as the default dtype, and disable TF32, bfloat16 matmuls and autocast (CPU and `module`'s device)."""
    device_type = _get_first_weight(module).device.type
    with _LOCK:
        if not _ACTIVE_CONTEXTS:
            _RESTORE_STACK.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
            _disable_reduced_products()
        _ACTIVE_CONTEXTS.append(device_type)
    try:
        with torch.autocast("cpu", enabled=False), torch.autocast(device_type, enabled=False):
            yield
    finally:
        with _LOCK:
            _ACTIVE_CONTEXTS.pop()
            if not _ACTIVE_CONTEXTS:
                _RESTORE_STACK.close()


def _disable_reduced_products() -> None:
    """A flag reads as its parent's value unless it has its own. Parents are cleared first, so that none is pinned."""
    backends: Any = torch.backends
    parents, leaves = (backends, backends.cudnn), (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    for flags in (*parents, *leaves, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn):
        _RESTORE_STACK.callback(setattr, flags, "fp32_precision", flags.fp32_precision)
        flags.fp32_precision = "none" if flags in parents else "ieee"


def select_precision(trainer_precision: str) -> Precision:
    """Return a Trainer's precision if it is mixed. Any other would cast the weights, so it gives float32."""
    return trainer_precision if trainer_precision in AUTOCAST_DTYPES else "32-true"  # type: ignore[return-value]


def get_feature_tolerance(encoder: nn.Module) -> float:
    """Return the relative error in a sample's features that rounding in the encoder's dtype may cause."""
    return max(1e-3, 8 * torch.finfo(_get_first_weight(encoder).dtype).eps)


def cast_to_module(tensor: Tensor, module: nn.Module) -> Tensor:
    """Move `tensor` to the module's device and, if it is floating-point, to the module's dtype."""
    weight = _get_first_weight(module, tensor)
    return tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else None, non_blocking=weight.is_cuda)


def _get_first_weight(module: nn.Module | None, default: Tensor = _DEFAULT_WEIGHT) -> Tensor:
    weights = () if module is None else module.parameters()
    return next((weight for weight in weights if weight.is_floating_point()), default)
