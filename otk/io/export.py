"""Export an edited model in a format that needs no OTK."""

import io
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from otk.data.batches import Inputs, is_text, map_inputs
from otk.errors import OTKError
from otk.io.storage import replace_file
from otk.networks.calls import extract_outputs
from otk.networks.split import create_frozen_copy, find_affine_layers, reset_output_rows
from otk.tasks import get_task, unwrap_network
from otk.tasks.proxied_model import ProxiedModel
from otk.tasks.training import wrap_network
from otk.utilities.precision import cast_to_module

ERASED_BIAS = -1e4
"""With its row zeroed, an erased class gets this logit. It is finite in half precision."""
_ONNX_CHECK_COUNT, _MAX_ONNX_BYTES = 32, 2**31 - 1


@torch.inference_mode(False)
@torch.no_grad()
def export(model: ProxiedModel, path: str | Path, example: Inputs | None = None) -> None:
    """Write the model in the format that the suffix of `path` selects.

    No export holds statistics, fingerprints, inputs or an erased class's head row. None follows later requests.

    Args:
        model: What `otk.attach` or `otk.load` returned.
        path: `.pt2` is for `torch.export.load(path).module()` on a CPU, and `.onnx` is checked with onnxruntime. Both
            take batches of any size. If no request awaits a purge,
            `.pt`, `.pth` and `.safetensors` give a plain state dict, and a path without a suffix a
            `save_pretrained` directory.
        example: A batch of inputs. It is needed unless the model takes one tensor of real numbers.
    """
    model, path = unwrap_network(model), Path(path)
    if path.suffix.lower() not in _WRITERS:
        suffixes = ", ".join(filter(None, _WRITERS))
        raise OTKError(f"The suffix {path.suffix!r} names no format. Use {suffixes}, or none for a directory.")
    if any(hasattr(module, "remote_digests") for module in model.modules()):
        raise OTKError("An export holds the weights, so it must be made where they are: at the provider.")
    _WRITERS[path.suffix.lower()](model, path, example)


class _ExportedModel(nn.Module):
    """A copy on the CPU, without what only Lightning and checkpoints need, such as the serialized proxy."""

    def __init__(self, model: ProxiedModel, keys: list[str] | None) -> None:
        super().__init__()
        # The archive mistakes a channels-last weight for a view of a larger one, which it cannot find.
        self.encoder, self.head = (
            create_frozen_copy(part).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
            for part in (model.encoder, model.head)
        )
        exported = type(model)(self.encoder, self.head, replace(model.proxy))  # its tables come from the whole head
        if not model.proxy.replaces_head:
            _remove_erased_rows(nn.Sequential(self.encoder, self.head), model)
            exported.proxy.drop_erased_logits()
        self.proxy, self._forward, self._keys = exported.proxy, exported.forward, keys

    def forward(self, *tensors: Tensor) -> Tensor:
        inputs: Any = (
            dict(zip(self._keys, tensors, strict=True)) if self._keys else tensors[0] if len(tensors) == 1 else tensors
        )
        output = self._forward(inputs)
        return output if isinstance(output, Tensor) else extract_outputs(self, output, inputs)


def _trace_program(model: ProxiedModel, example: Inputs | None) -> torch.export.ExportedProgram:
    """Several inputs become positional arguments, in the order of `example`."""
    spec, shape = model.spec, model.input_shape
    if get_task(model).takes_text or (spec and spec.takes_text) or is_text(example):
        raise OTKError("A model that takes strings cannot be traced. Export it to a directory, after a purge.")
    if example is None:
        if not shape:
            raise OTKError("The proxy does not record the shape of its input, so export needs an `example` batch.")
        example = torch.zeros(1, *shape)
    module = _ExportedModel(model, list(example) if isinstance(example, Mapping) else None)
    # The archive must not hold the example, and a mask of ones keeps a trace from taking the path for empty texts.
    ones = map_inputs(
        lambda tensor: cast_to_module(tensor.new_ones(2, *tensor.shape[1:]).cpu(), module.encoder), example
    )
    tensors, dim = tuple(pytree.tree_leaves(ones)), torch.export.Dim
    shapes = tuple(
        {0: dim.DYNAMIC} | ({1: dim.AUTO} if isinstance(example, Mapping) and "input_ids" in example else {})
        for _ in tensors
    )
    return torch.export.export(module, tensors, dynamic_shapes=(shapes,))


def _write_program(model: ProxiedModel, path: Path, example: Inputs | None) -> None:
    program = _trace_program(model, example)
    program.example_inputs = None
    torch.export.save(program, content := io.BytesIO())
    replace_file(path, content.getvalue())


def _write_onnx(model: ProxiedModel, path: Path, example: Inputs | None) -> None:
    import onnxruntime  # optional, so not at the top: before Python 3.15 that import would be eager

    program = _trace_program(model, example)
    names = list(example) if isinstance(example, Mapping) else None
    # A real batch takes paths that the traced one, of ones, may not.
    tensors = (
        pytree.tree_leaves(example)
        if example is not None
        else [torch.randn(3, *program.example_inputs[0][0].shape[1:])]
    )
    tensors = [
        tensor[:_ONNX_CHECK_COUNT].detach().cpu().to(traced.dtype)
        for tensor, traced in zip(tensors, program.example_inputs[0], strict=True)
    ]
    names = names or (["inputs"] if len(tensors) == 1 else [f"inputs_{index}" for index in range(len(tensors))])
    try:
        # onnxscript's optimizer changes the routing's results. onnxruntime optimizes a model when it loads it.
        converted = torch.onnx.export(
            program, input_names=names, output_names=["outputs"], verbose=False, optimize=False
        )
    except torch.onnx.OnnxExporterError as error:
        raise OTKError(f"The model cannot be converted to ONNX: {error.__cause__ or error}") from error
    assert converted is not None
    if (proto := converted.model_proto).ByteSize() > _MAX_ONNX_BYTES:
        raise OTKError("One ONNX file holds at most 2 GiB. Export to a .pt2 file.")
    session = onnxruntime.InferenceSession(content := proto.SerializeToString(), providers=["CPUExecutionProvider"])
    feed = {name: tensor.numpy() for name, tensor in zip(names, tensors, strict=True)}
    actual, expected = torch.from_numpy(session.run(None, feed)[0]), program.module()(*tensors)
    if not torch.allclose(
        actual, expected, rtol=1e-2, atol=1e-3 * float(expected[expected > ERASED_BIAS / 2].abs().max())
    ):
        raise OTKError(f"onnxruntime's outputs differ from the model's, so {path} was not written.")
    replace_file(path, content)


def _create_plain_network(model: ProxiedModel) -> nn.Module:
    if model.proxy.replaces_head:
        raise OTKError(f"In {model.proxy.settings.mode} mode the proxy is the head. Export to a .pt2 or .onnx file.")
    model.require_purged()
    network = wrap_network(get_task(model).join_network(model)).cpu()
    _remove_erased_rows(network, model, len(model.proxy.metadata.head_layers or ()) or 1)
    return network


def _write_state_dict(model: ProxiedModel, path: Path, _: Inputs | None) -> None:
    state = {
        name: value.clone(memory_format=torch.contiguous_format)
        for name, value in _create_plain_network(model).state_dict().items()
    }
    if path.suffix.lower() == ".safetensors":
        replace_file(path, safetensors.torch.save(state))
    else:
        torch.save(state, content := io.BytesIO())
        replace_file(path, content.getvalue())


def _write_directory(model: ProxiedModel, path: Path, _: Inputs | None) -> None:
    if not callable(save_pretrained := getattr(network := _create_plain_network(model), "save_pretrained", None)):
        raise OTKError(f"{type(network).__name__} has no save_pretrained. Give {path} a suffix, such as .safetensors.")
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise OTKError(f"{path} exists, and may hold earlier weights. Export to a new directory.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as directory:
            save_pretrained(Path(directory, "model"))
            Path(directory, "model").replace(path)
    except OSError as error:
        raise OTKError(f"Cannot write {path}: {error.strerror}.") from error


def _remove_erased_rows(network: nn.Module, model: ProxiedModel, head_count: int = 1) -> None:
    """Zero the erased classes' rows in the last `head_count` layers that have one row per class."""
    if not get_task(model).has_class_outputs:
        return
    layers = [layer for _, layer in find_affine_layers(network) if len(layer.weight) == len(model.classes)]
    for layer in layers[-head_count:] if model.erased_classes else ():
        if layer.bias is None and not model.proxy.unpurged_requests:
            continue  # a purge has trained this row to lose, and a logit of 0 could win
        reset_output_rows(layer, model.erased_classes, ERASED_BIAS)


_WRITERS: dict[str, Callable[[ProxiedModel, Path, Inputs | None], None]] = {
    ".pt2": _write_program,
    ".onnx": _write_onnx,
    "": _write_directory,
}
_WRITERS |= dict.fromkeys((".pt", ".pth", ".safetensors"), _write_state_dict)
