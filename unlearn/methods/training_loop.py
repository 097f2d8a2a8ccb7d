"""The training loop of all gradient-based methods."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

from otk.data.batches import Inputs, unpack_batch
from otk.data.loader import BatchReader
from otk.errors import OTKError
from otk.utilities.trainer import log_step_metric

BatchFunction = Callable[[Inputs, Tensor], Tensor]
_DIVERGENCE_CHECK_INTERVAL = 50  # each check synchronizes with the GPU


@dataclass(frozen=True, eq=False)
class Epoch:
    """The samples of one epoch, as indices into `reader`, with one target per sample and the loss."""

    reader: BatchReader
    indices: Sequence[int]
    targets: Tensor
    batch_size: int
    loss: BatchFunction
    lr: float | None = None
    """Replaces the optimizer's learning rate from this epoch on."""
    synthetic_inputs: Sequence[Tensor] = ()

    def __len__(self) -> int:
        return len(self.targets)

    def read_batches(self, row_batches: Sequence[list[int]]) -> Iterator[tuple[Inputs, Tensor]]:
        """Yield `(inputs, targets)` for each batch of rows. Workers receive only indices, since `loss` is a closure."""
        sample_count = len(self.indices)
        # The first sample is read as a placeholder for each synthetic input.
        index_batches = [[self.indices[row if row < sample_count else 0] for row in rows] for rows in row_batches]
        for rows, batch in zip(row_batches, self.reader.read_batches(index_batches), strict=True):
            inputs = unpack_batch(batch)[0]
            for index, row in enumerate(rows):
                if row >= sample_count:
                    inputs[index] = self.synthetic_inputs[row - sample_count]  # type: ignore[index]
            yield inputs, self.targets[rows]

    def append_samples(self, inputs: Tensor, targets: Tensor) -> Self:
        """Return a copy that also contains these synthetic samples. The dataset's inputs must be tensors."""
        return replace(self, synthetic_inputs=list(inputs), targets=torch.cat([self.targets, targets]))


@dataclass(frozen=True)
class _EpochLoader:
    """Replaces a DataLoader, whose workers Lightning would restart in every epoch."""

    module: Any
    row_batches: Sequence[list[int]]

    def __len__(self) -> int:
        return len(self.row_batches)

    def __iter__(self) -> Iterator[tuple[Inputs, Tensor]]:
        return self.module.epochs[self.module.current_epoch].read_batches(self.row_batches)


class EpochTrainingModule(LightningModule):
    """Trains `net` on a sequence of `Epoch`s. With `zero_grad=False`, gradients accumulate across steps."""

    def __init__(
        self, net: nn.Module, optimizer: torch.optim.Optimizer, epochs: Sequence[Epoch], zero_grad: bool
    ) -> None:
        super().__init__()
        self.net, self.optimizer, self.epochs, self.should_zero_grad = net, optimizer, epochs, zero_grad
        self.max_abs_loss = torch.zeros(())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer

    def train_dataloader(self) -> _EpochLoader:
        epoch, world_size = self.epochs[self.current_epoch], self.trainer.world_size
        sampler: RandomSampler | DistributedSampler[int] = RandomSampler(epoch)
        if world_size > 1:
            seed = self.trainer.strategy.broadcast(int(torch.randint(2**31, ())))
            sampler = DistributedSampler(epoch, world_size, self.global_rank, seed=seed)  # type: ignore[arg-type]
        # The global batch size is independent of `world_size`, so that published settings keep their meaning.
        batch_size = max(1, epoch.batch_size // world_size)
        drop_last = len(sampler) > batch_size > 1 and len(sampler) % batch_size == 1  # BatchNorm needs two samples
        return _EpochLoader(self, list(BatchSampler(sampler, batch_size, drop_last)))

    def on_train_epoch_start(self) -> None:
        if (lr := self.epochs[self.current_epoch].lr) is not None:
            for group in self.optimizer.param_groups:
                group["lr"] = lr

    def training_step(self, batch: tuple[Inputs, Tensor]) -> Tensor:
        loss = self.epochs[self.current_epoch].loss(*batch)
        self.max_abs_loss = self.max_abs_loss.to(loss.device).maximum(loss.detach().abs())
        if self.global_step % _DIVERGENCE_CHECK_INTERVAL == 0:
            self.on_train_epoch_end()
        log_step_metric(self, "unlearn/loss", loss, len(batch[1]))
        return loss

    def on_train_epoch_end(self) -> None:
        if not self.max_abs_loss.isfinite():
            lr = self.optimizer.param_groups[0].get("lr")
            raise OTKError(f"Loss diverged to {self.max_abs_loss} by step {self.global_step} at {lr=}. Decrease `lr`.")

    def teardown(self, stage: str) -> None:
        self.epochs = ()  # this module and its Trainer form a reference cycle, which would keep the workers alive

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer) -> None:
        if self.should_zero_grad:
            optimizer.zero_grad()
