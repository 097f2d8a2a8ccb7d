"""Run the predictions that wait at one time as one batch, which takes less time per sample."""

from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from otk.errors import OTKError
from otk.networks.split import Encoder, forward_in_chunks
from otk.serving.middleware import MAX_CHUNK_SIZE, BoundedExecutor
from otk.tasks.proxied_model import ProxiedModel

Result = tuple[ProxiedModel, Tensor]
"""The model that served a call, and its logits."""


class PredictionBatcher:
    """No call is delayed for the sake of another, and none fails because of another's inputs."""

    def __init__(self, get_model: Callable[[], ProxiedModel]) -> None:
        self._get_model, self._executor = get_model, BoundedExecutor(1)
        self._waiting: deque[tuple[Callable[[], Any], Future[Result]]] = deque()

    async def predict_inputs(self, read_inputs: Callable[[], Any]) -> Result:
        """Return the logits for `read_inputs()`, from a model that has every erasure acknowledged before this call."""
        self._waiting.append((read_inputs, future := Future[Result]()))
        await self._executor(lambda: self._serve_until(future))
        return future.result()

    def _serve_until(self, future: Future[Result]) -> None:
        while not future.done():
            groups, row_count = defaultdict[Any, list[Any]](list), 0
            while self._waiting and row_count < MAX_CHUNK_SIZE:
                read_inputs, waiting = self._waiting.popleft()
                try:
                    row_count += len(inputs := read_inputs())
                    layout = (inputs.shape[1:], inputs.dtype) if isinstance(inputs, Tensor) else waiting
                    groups[layout].append((inputs, waiting))
                except Exception as error:
                    waiting.set_exception(error)
            for calls in groups.values():
                self._serve_calls(calls)

    def _serve_calls(self, calls: list[tuple[Any, Future[Result]]]) -> None:
        try:
            model, inputs = self._get_model(), calls[0][0] if len(calls) == 1 else torch.cat([x for x, _ in calls])
            chunks = (inputs[start : start + MAX_CHUNK_SIZE] for start in range(0, len(inputs), MAX_CHUNK_SIZE))
            logits = torch.cat([forward_in_chunks(Encoder(model), chunk) for chunk in chunks]).cpu()
            if logits.isnan().any():
                raise OTKError("The inputs are too large for the model: its output is not a number.")
            results = logits.split([len(part) for part, _ in calls])
        except Exception as error:
            for call in calls:
                self._serve_calls([call]) if len(calls) > 1 else call[1].set_exception(error)
            return
        for (_, future), rows in zip(calls, results, strict=True):
            future.set_result((model, rows))
