"""Encode what ranks tell each other as safetensors, with the plain values as JSON. Nothing is pickled."""

import json
import sys
from dataclasses import fields, is_dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from otk.errors import OTKError

_STRUCTURE = "structure"
_DECODERS: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict}


def encode_message(message: Any) -> Tensor:
    """Return the bytes of plain values, tensors, arrays, paths and errors, in containers and dataclasses."""
    tensors: dict[str, Tensor] = {}

    def encode_value(value: Any) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, Tensor | np.ndarray):
            source = value.detach() if isinstance(value, Tensor) else torch.from_numpy(value.copy())
            tensors[key := str(len(tensors))] = source.to("cpu", copy=True, memory_format=torch.contiguous_format)
            return ["tensor" if isinstance(value, Tensor) else "array", key]
        if isinstance(value, bytes | Path):
            return ["bytes", value.hex()] if isinstance(value, bytes) else ["path", str(value)]
        if is_dataclass(value) or hasattr(value, "_fields") or isinstance(value, OTKError):
            names = [field.name for field in fields(value)] if is_dataclass(value) else getattr(value, "_fields", ())
            arguments = getattr(value, "args", ()) if not names else (), {name: getattr(value, name) for name in names}
            return ["object", [type(value).__module__, type(value).__qualname__, encode_value(arguments)]]
        if isinstance(value, list | tuple | dict):
            kind = "dict" if isinstance(value, dict) else "list" if isinstance(value, list) else "tuple"
            return [kind, list(map(encode_value, value.items() if isinstance(value, dict) else value))]
        raise OTKError(f"A {type(value).__name__} cannot be sent to other ranks. Use tensors and plain values.")

    structure = json.dumps(encode_value(message)).encode()
    tensors[_STRUCTURE] = wrap_bytes(structure)
    return wrap_bytes(safetensors.torch.save(tensors))


def decode_message(content: Tensor) -> Any:
    """Invert `encode_message`. All tensors are on the CPU."""
    tensors = safetensors.torch.load(content.numpy().tobytes())

    def decode_value(encoded: Any) -> Any:
        match encoded:
            case ["tensor", key]:
                return tensors[key]
            case ["array", key]:
                return tensors[key].numpy()
            case ["bytes", text]:
                return bytes.fromhex(text)
            case ["path", text]:
                return Path(text)
            case ["object", [module_name, name, arguments]]:
                args, kwargs = decode_value(arguments)
                return attrgetter(name)(sys.modules[module_name])(*args, **kwargs)
            case [kind, items]:
                return _DECODERS[kind](map(decode_value, items))
        return encoded

    return decode_value(json.loads(tensors[_STRUCTURE].numpy().tobytes()))


def wrap_bytes(content: bytes) -> Tensor:
    """Return a copy of `content`, which must not be empty, as a tensor."""
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
