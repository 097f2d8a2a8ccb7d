"""Predictions that wait together share a forward pass, and nothing else."""

import asyncio
import copy
import threading

import torch
from blobs import TEST_X, create_proxied_model

import otk
from otk.serving.batching import PredictionBatcher


def serve_together(batches):
    """Return each call's logits or error, and the size of each forward pass."""
    model, sizes, all_are_waiting = copy.deepcopy(create_proxied_model()), [], threading.Event()
    model.encoder.register_forward_hook(lambda _, __, output: sizes.append(len(output)))
    batcher = PredictionBatcher(lambda: model)

    async def send_calls():
        calls = [batcher.predict_inputs(lambda batch=batch: all_are_waiting.wait() and batch) for batch in batches]
        asyncio.get_running_loop().call_soon(lambda: asyncio.get_running_loop().call_soon(all_are_waiting.set))
        return await asyncio.gather(*calls, return_exceptions=True)

    return [result if isinstance(result, Exception) else result[1] for result in asyncio.run(send_calls())], sizes


def test_each_call_gets_its_own_rows():
    batches = TEST_X[:200].split([16, 1, 100, 50, 33])
    results, sizes = serve_together(batches)
    assert sizes == [128, 39, 33]
    for logits, batch in zip(results, batches, strict=True):
        assert torch.allclose(logits, create_proxied_model()(batch), atol=1e-4)


def test_bad_inputs_fail_only_their_own_call():
    results, _ = serve_together([TEST_X[:2], TEST_X[:2] * torch.inf, TEST_X[:2, :5], None, TEST_X[2:4]])
    assert [type(result) for result in results[1:4]] == [otk.OTKError, otk.OTKError, TypeError]
    assert torch.allclose(torch.cat(results[::4]), create_proxied_model()(TEST_X[:4]), atol=1e-4)
