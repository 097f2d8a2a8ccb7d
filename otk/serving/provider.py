"""The provider's service: calls to the encoder and the head, and nothing of their weights."""

from collections.abc import Sequence

from fastapi import FastAPI, Response
from torch import nn

from otk.networks.split import Encoder, combine_digests, forward_in_chunks, hash_tensors
from otk.serving import middleware, protocol
from otk.serving.middleware import MAX_CHUNK_SIZE, BoundedExecutor, TensorBody, TensorResponse, read_batch
from otk.utilities.precision import full_precision


def create_provider_app(
    encoder: nn.Module, head: nn.Module, token: str | None = None, input_shape: Sequence[int] | None = None
) -> FastAPI:
    """Create the ASGI application, for modules that are in eval mode."""
    app, auth = middleware.create_app("OTK provider", token), middleware.require_token(token, "OTK_PROVIDER_TOKEN")
    digests = {"encoder": hash_tensors(encoder), "head": hash_tensors(head)}
    headers = {protocol.WEIGHTS_HEADER: combine_digests([*digests["encoder"], *digests["head"]])}
    executors = {encoder: BoundedExecutor(2), head: BoundedExecutor(4)}

    async def run_module(module: nn.Module, body: bytes, shape: Sequence[int] | None) -> Response:
        def compute_outputs() -> bytes:
            with full_precision(module):
                outputs = forward_in_chunks(Encoder(module), read_batch(body, shape), MAX_CHUNK_SIZE)
            return protocol.pack_tensor("outputs", outputs.float())

        return TensorResponse(await executors[module](compute_outputs), headers=headers)

    @app.get("/health")
    async def get_health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/model", dependencies=auth)
    async def get_digests(response: Response) -> dict[str, list[str]]:
        """A hash of each weight tensor, by which a proxy identifies its model."""
        response.headers.update(headers)
        return digests

    @app.post("/encoder", dependencies=auth, response_class=TensorResponse)
    async def encode_inputs(body: TensorBody) -> Response:
        """From preprocessed inputs to features, as the tensor outputs."""
        return await run_module(encoder, body, input_shape)

    @app.post("/head", dependencies=auth, response_class=TensorResponse)
    async def classify_features(body: TensorBody) -> Response:
        """From features to logits, as the tensor outputs."""
        return await run_module(head, body, None)

    return app
