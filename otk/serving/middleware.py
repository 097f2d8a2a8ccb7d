"""What both services share: authentication, limits, and error responses."""

import io
import secrets
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import anyio
import torch
from fastapi import Body, Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from torch import Tensor

from otk import __version__
from otk.data.images import Preprocessing, open_image, read_image_size
from otk.errors import OTKError, Unavailable
from otk.serving import protocol

MAX_PIXELS, MAX_TOTAL_PIXELS, MAX_ASPECT_RATIO = 50_000_000, 500_000_000, 50
MAX_CHUNK_SIZE = 128
"""The most rows that go through the encoder at once, which bounds the memory that a call takes."""

TensorBody = Annotated[bytes, Body(media_type=protocol.MEDIA_TYPE, description="safetensors, with the key inputs")]


class TensorResponse(Response):
    media_type = protocol.MEDIA_TYPE


def create_app(title: str, token: str | None) -> FastAPI:
    """Create a service. Without `token` it accepts only loopback host names, which prevents DNS rebinding."""
    descriptions = {400: "Malformed", 401: "Wrong token", 413: "Too large", 422: "Bad input", 503: "Unavailable"}
    responses: Any = {status: {"description": text} for status, text in descriptions.items()}
    # The interactive pages would load scripts from elsewhere into a page where tokens are typed.
    app = FastAPI(title=title, version=__version__, responses=responses, docs_url=None, redoc_url=None)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=protocol.MAX_BODY_BYTES)
    if not token:
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=[*protocol.LOOPBACK_HOSTS, "[::1]"])

    @app.exception_handler(OTKError)
    async def handle_otk_error(_: Request, error: OTKError) -> Response:
        return JSONResponse({"detail": _encode_printable(error)}, 503 if isinstance(error, Unavailable) else 422)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> Response:
        causes = (f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())  # without the input
        return JSONResponse({"detail": _encode_printable("; ".join(causes))}, 422)

    return app


def require_token(token: str | None, name: str, required: bool = False) -> list[Any]:
    """Return a route's dependencies. A route whose token is `required` and not set refuses everyone."""
    if not (token or required):
        return []
    scheme = HTTPBearer(scheme_name=name, auto_error=False)

    async def check_token(header: Annotated[HTTPAuthorizationCredentials | None, Depends(scheme)]) -> None:
        if not (token and header and secrets.compare_digest(header.credentials.encode(), token.encode())):
            reason = f"This needs the bearer token in {name}" + ("." if token else ", which the server lacks.")
            raise HTTPException(401, reason, {"WWW-Authenticate": "Bearer"})

    return [Depends(check_token)]


class BoundedExecutor:
    """Runs at most `max_workers` calls at a time in threads, so that one kind of request cannot starve the others."""

    def __init__(self, max_workers: int) -> None:
        self.limiter = anyio.CapacityLimiter(max_workers)

    async def __call__[T](self, function: Callable[[], T]) -> T:
        return await anyio.to_thread.run_sync(torch.no_grad()(function), limiter=self.limiter)


def read_batch(content: bytes, shape: Sequence[int] | None = None) -> Tensor:
    """Read tensors, which must be real numbers of the `shape` of one input if that is known."""
    return validate_batch(protocol.unpack_tensor("inputs", content), shape)


def read_rows(rows: Sequence[Sequence[float]], shape: Sequence[int] | None) -> Tensor:
    """Convert rows of numbers to a batch."""
    if len(lengths := set(map(len, rows))) > 1:
        raise OTKError(f"All rows must have one length, but they have {sorted(lengths)[:5]}.")
    return validate_batch(torch.tensor(rows, dtype=torch.float32), shape)


def validate_batch(inputs: Tensor, shape: Sequence[int] | None) -> Tensor:
    """Return `inputs` if they are within the limit, and fit `shape`."""
    require_batch_limit(len(inputs))
    if shape and not (inputs.shape[1:] == tuple(shape) and inputs.is_floating_point()):
        raise OTKError(f"The model takes real numbers of shape {tuple(shape)}, not {tuple(inputs.shape[1:])}.")
    return inputs


def read_images(files: Sequence[bytes], preprocessing: Preprocessing | None) -> Tensor:
    """Decode uploads, once their headers show that all are within the limits."""
    if preprocessing is None:
        raise OTKError("The proxy names no preprocessing of images. Send tensors, rows or texts.")
    require_batch_limit(len(files))
    streams = [io.BytesIO(content) for content in files]
    sizes = [read_image_size(stream, f"number {number}") for number, stream in enumerate(streams, 1)]
    areas, aspect_ratio = [width * height for width, height in sizes], max(max(size) / min(size) for size in sizes)
    if max(areas) > MAX_PIXELS or sum(areas) > MAX_TOTAL_PIXELS or aspect_ratio > MAX_ASPECT_RATIO:
        limits = f"{MAX_PIXELS:,} pixels per image, {MAX_TOTAL_PIXELS:,} per call"
        raise HTTPException(413, f"The limits are {limits}, and an aspect ratio of {MAX_ASPECT_RATIO} to 1.")
    return torch.stack([preprocessing(open_image(stream, f"number {n}")) for n, stream in enumerate(streams, 1)])


def require_batch_limit(count: int) -> None:
    """Refuse a call with too many samples."""
    if count > protocol.MAX_BATCH_SIZE:
        raise HTTPException(413, f"A call takes at most {protocol.MAX_BATCH_SIZE:,} samples, not {count:,}. Split it.")


def _encode_printable(text: object) -> str:
    return str(text).encode(errors="replace").decode()  # a JSON request can hold a lone surrogate
