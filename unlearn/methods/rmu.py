"""Representation misdirection for unlearning (Li et al., 2024)."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from otk.errors import OTKError
from otk.networks.language_model import LanguageModel
from otk.networks.split import create_frozen_copy
from otk.unlearn.methods.language import LanguageJob, LanguageMethod

_UPDATED_BLOCK_COUNT = 3


class _BlockReached(Exception):
    """Ends a forward pass at the block whose output is needed."""


class _MisdirectionJob(LanguageJob):
    frozen_network: Any
    control_vector: Tensor


@dataclass(frozen=True)
class RMU(LanguageMethod):
    """Moves one block's activations on the forget set to a fixed random vector, and keeps those on retained texts.

    It trains the last matrix, the MLP's output projection, of that block and of the two before it.
    """

    lr: float = 5e-5
    layer: int | None = None
    """The index of the block. Default: a quarter into the model, but at least the third."""
    steering: float = 2.0
    """The norm of the random vector, as a multiple of the median norm of the activations."""

    job_type = _MisdirectionJob
    grid: ClassVar = {"lr": (5e-5, 3e-4, 1e-3), "retain_weight": (1.0, 100.0)}

    def edit(self, job: Any) -> None:
        updated = set(self.select_parameters(job))
        others = [weight for weight in job.net.parameters() if weight.requires_grad and weight not in updated]
        job.frozen_network = create_frozen_copy(job.network)
        with torch.no_grad():
            activations = self._compute_activations(job.network, job.example_inputs).cpu()
        direction = F.normalize(torch.rand(activations.shape[1]), dim=0)
        job.control_vector = direction * self.steering * activations.norm(dim=1).median()
        for weight in others:
            weight.requires_grad_(False)
        super().edit(job)
        for weight in others:
            weight.requires_grad_()

    def select_parameters(self, job: LanguageJob) -> list[nn.Parameter]:
        blocks = self._list_blocks(job.network)[-_UPDATED_BLOCK_COUNT:]
        matrices = ([p for p in block.parameters() if p.ndim == 2 and p.requires_grad] for block in blocks)
        if not (parameters := [weights[-1] for weights in matrices if weights]):
            raise OTKError("RMU needs a trainable matrix in the blocks up to `layer`, but they are frozen.")
        return parameters

    def compute_forget_loss(self, job: Any, texts: Sequence[str], targets: Tensor) -> Tensor:
        activations = self._compute_activations(job.network, texts)
        return (activations - job.control_vector.to(activations.device)).square().mean()

    def compute_retain_loss(self, job: Any, texts: Sequence[str]) -> Tensor:
        activations = self._compute_activations(job.network, texts)
        return F.mse_loss(activations, self._compute_activations(job.frozen_network.to(activations.device), texts))

    def _list_blocks(self, network: LanguageModel) -> list[nn.Module]:
        """Return the transformer's blocks up to `layer`."""
        lists = (module for module in network.modules() if isinstance(module, nn.ModuleList))
        blocks = list(max(lists, key=lambda module: sum(p.numel() for p in module.parameters()), default=()))
        layer = min(max(len(blocks) // 4 - 1, 2), len(blocks) - 1) if self.layer is None else self.layer
        if not 0 <= layer < len(blocks):
            raise OTKError(f"`layer` must be the index of one of the model's {len(blocks)} blocks, but is {layer}.")
        return blocks[: layer + 1]

    def _compute_activations(self, network: LanguageModel, texts: Sequence[str]) -> Tensor:
        """Return the block's output for each vocabulary token of `texts`."""
        outputs = []

        def capture_output(_: nn.Module, __: Any, output: Any) -> None:
            outputs.append((output[0] if isinstance(output, tuple) else output)[batch.attention_mask].float())
            raise _BlockReached

        with self._list_blocks(network)[-1].register_forward_hook(capture_output):
            for _, batch in network.tokenize(texts).split_by_length():
                with suppress(_BlockReached):
                    network(batch.ids, attention_mask=batch.attention_mask, use_cache=False)
        return torch.cat(outputs)
