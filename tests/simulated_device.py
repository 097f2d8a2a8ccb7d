"""An accelerator that computes on the CPU. Like a GPU it refuses mixed devices, and it counts the waits for it.

Installing it changes the process for good, so tests use it in a subprocess.
"""

from collections import Counter

import torch
from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "simulated"
COUNTS = Counter()
"""The number of "waits" and of "uploaded bytes", and the operations of matrix products on "cpu" and on the device."""
_WAITING = {"_local_scalar_dense", "nonzero", "equal", "bincount", "_unique2", "unique_consecutive", "masked_select"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm"}


class DeviceTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, content):
        layout = {"strides": content.stride(), "storage_offset": content.storage_offset(), "dtype": content.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, content.shape, device=f"{NAME}:0", **layout)
        tensor.content = content
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run_operation(operation, args, kwargs or {})

    def __tensor_flatten__(self):  # with these two, `Module.to` keeps each parameter's identity
        return ["content"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return DeviceTensor(parts["content"])

    def __repr__(self):
        return f"DeviceTensor({self.content})"

    def tolist(self):
        return self.cpu().tolist()


class DeviceMode(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return run_operation(operation, args, kwargs or {})


def map_tensors(function, value):
    """Several times faster than torch's `tree_map`."""
    if isinstance(value, list | tuple):
        return type(value)([map_tensors(function, item) for item in value])
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return function(value) if isinstance(value, torch.Tensor) else value


def run_operation(operation, args, kwargs):
    name, target = operation.overloadpacket.__name__, kwargs.get("device")
    tensors = []
    plain_args = map_tensors(
        lambda tensor: tensors.append(tensor) or getattr(tensor, "content", tensor), (args, kwargs)
    )
    on_device = {id(tensor.content): tensor for tensor in tensors if isinstance(tensor, DeviceTensor)}
    is_result_on_device = bool(on_device) if target is None else target.type == NAME
    if name in _PRODUCTS:
        left, right = args[-2:]
        COUNTS[NAME if on_device else "cpu"] += left.numel() * right.shape[-1]
    if not (on_device or is_result_on_device):
        return operation(*args, **kwargs)
    on_cpu = [tensor for tensor in tensors if not isinstance(tensor, DeviceTensor) and tensor.ndim]
    if name in ("_to_copy", "copy_"):
        is_result_on_device = is_result_on_device if name == "_to_copy" else isinstance(args[0], DeviceTensor)
        COUNTS["waits"] += not is_result_on_device
        COUNTS["uploaded bytes"] += on_cpu[0].nbytes if on_cpu and is_result_on_device else 0
    elif name in _INDEXING and isinstance(args[0], DeviceTensor):
        COUNTS["waits"] += any(isinstance(index, DeviceTensor) and index.dtype == torch.bool for index in args[1])
        on_cpu = [tensor for tensor in on_cpu if not any(tensor is index for index in args[1])]
    if on_cpu and on_device and name not in ("_to_copy", "copy_"):
        raise RuntimeError(f"{operation} got tensors on {NAME}:0 and on the CPU.")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{operation} got a generator of the CPU.")
    COUNTS["waits"] += name in _WAITING
    args, kwargs = plain_args
    result = operation(*args, **(kwargs if target is None else kwargs | {"device": torch.device("cpu")}))

    def wrap_tensor(content):
        return on_device[id(content)] if id(content) in on_device else DeviceTensor(content)

    return map_tensors(wrap_tensor, result) if is_result_on_device else result


class _Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass

    parse_devices = staticmethod(lambda devices: 1)
    name = staticmethod(lambda: NAME)


def install_device():
    """Register the device with torch and Lightning, and return it. It works inside a `DeviceMode`."""
    _setup_privateuseone_for_python_backend(NAME, _Backend())
    torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor(..., device=...)` is an ordinary copy
    torch.accelerator.get_memory_info = lambda device: (2**30, 2**30)
    device, choose_strategy = torch.device(NAME, 0), _AcceleratorConnector._choose_strategy
    AcceleratorRegistry.register(NAME, _Accelerator)
    _AcceleratorConnector._choose_strategy = lambda self: (
        SingleDeviceStrategy(device) if self._accelerator_flag == NAME else choose_strategy(self)
    )
    torch.autograd.set_multithreading_enabled(False)  # the engine has no thread for this device
    return device


def measure_counts(function):
    """Return the result of `function`, and what it added to `COUNTS`."""
    before, result = COUNTS.copy(), function()
    return result, COUNTS - before
