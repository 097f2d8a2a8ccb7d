"""Collectives for the processes that share one pass over data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from otk.errors import OTKError
from otk.utilities.messages import decode_message, encode_message

_BYTES_PER_COLLECTIVE = 2**26


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank in a process group. The default is a single process."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def resolve(cls, distributed: bool) -> Self:
        """Return the default process group if `distributed` is true and one is initialized."""
        if distributed and dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        return cls()

    def gather_results[T](self, function: Callable[[], T]) -> list[T]:
        """Run `function` on every rank, and return all results on each. `encode_message` must accept them.

        An `OTKError` on one rank is raised on all of them, so that none waits in a collective.
        """
        if self.world_size == 1:
            return [function()]
        try:
            content = encode_message(function())
        except OTKError as error:
            content = encode_message(error)
        sizes, results = torch.zeros(self.world_size, dtype=torch.int64, device="cpu"), []
        sizes[self.rank] = len(content)
        for rank, size in enumerate(self.all_reduce(sizes).tolist()):
            received = content if rank == self.rank else content.new_empty(size)
            for chunk in received.split(_BYTES_PER_COLLECTIVE):  # so that a GPU holds one chunk at a time
                _broadcast_tensor(chunk, rank)
            results.append(decode_message(received))
        for result in results:
            if isinstance(result, OTKError):
                raise result
        return results

    def run_on_rank[T](self, rank: int, function: Callable[[], T]) -> T:
        """Run `function` on one rank only, and return its result on every rank."""
        results: list[Any] = self.gather_results(lambda: function() if self.rank == rank else None)
        return results[rank]

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `run_on_rank` for rank 0."""
        return self.run_on_rank(0, function)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Return the sum of `tensor` over all ranks. It is not differentiable, and leaves `tensor` unchanged."""
        if self.world_size == 1:
            return tensor.detach()
        total = _copy_for_backend(tensor)
        dist.all_reduce(total)
        return total.to(tensor.device)

    def broadcast_weights[M: nn.Module](self, module: M) -> M:
        """Give `module` the weights of rank 0, in place. Under DDP, each rank has its own BatchNorm statistics."""
        for tensor in (*module.parameters(), *module.buffers()) if self.world_size > 1 else ():
            _broadcast_tensor(tensor.detach(), 0)
        return module


def _broadcast_tensor(tensor: Tensor, rank: int) -> None:
    dist.broadcast(copy := _copy_for_backend(tensor), rank)
    tensor.copy_(copy)


def _copy_for_backend(tensor: Tensor) -> Tensor:
    device = torch.device("cuda") if dist.get_backend() == "nccl" else tensor.device
    return tensor.detach().to(device, memory_format=torch.contiguous_format, copy=True)
