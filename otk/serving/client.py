"""A provider's encoder and head, called over HTTP."""

import os
from typing import Any, Self

import httpx
import tenacity
import torch
from torch import Tensor, nn

from otk.errors import OTKError, Unavailable
from otk.serving import protocol


def connect(
    url: str, token: str | None = None, *, batch_size: int = 128, timeout: float = 60.0, retries: int = 3
) -> tuple[nn.Module, nn.Module]:
    """Return the (encoder, head) that `otk serve --role provider` serves at `url`.

    Args:
        url: Such as http://127.0.0.1:8001.
        token: Default: the environment's OTK_PROVIDER_TOKEN.
        batch_size: Larger batches are split into several HTTP requests.
        timeout: Seconds to wait for each response.
        retries: The number of retries, with exponential backoff, when the provider is unreachable or busy.
    """
    provider = _ProviderClient(url, token or os.environ.get("OTK_PROVIDER_TOKEN"), timeout, retries)
    return _RemoteModule(provider, "encoder", batch_size), _RemoteModule(provider, "head", protocol.MAX_BATCH_SIZE)


class _ProviderClient:
    def __init__(self, url: str, token: str | None, timeout: float, retries: int) -> None:
        try:
            parsed_url = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise OTKError(f"`url` {url!r} is invalid: {error}") from error
        if parsed_url.scheme not in ("http", "https"):
            raise OTKError(f"A provider's `url` must start with http:// or https://, but is {url!r}.")
        self.name, self.retries = f"The provider at {parsed_url.netloc.decode()}", retries
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        is_loopback = parsed_url.host in protocol.LOOPBACK_HOSTS  # it must bypass the environment's HTTP proxy
        self.client = httpx.Client(base_url=parsed_url, headers=headers, timeout=timeout, trust_env=not is_loopback)
        response = self.send_request("GET", "model")
        if protocol.WEIGHTS_HEADER not in response.headers:
            raise OTKError(f"{self.name} is not an OTK provider: its response lacks {protocol.WEIGHTS_HEADER}.")
        self.weights_digest, self.digests = response.headers[protocol.WEIGHTS_HEADER], response.json()

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def send_request(self, method: str, path: str, content: bytes | None = None) -> httpx.Response:
        """Retry on transient errors, which is safe since the provider is stateless."""
        retrying = tenacity.Retrying(
            stop=tenacity.stop_after_attempt(self.retries + 1),
            wait=tenacity.wait_exponential(0.1),
            retry=tenacity.retry_if_exception_type(Unavailable),
            reraise=True,
        )
        return retrying(self._send_once, method, path, content)

    def _send_once(self, method: str, path: str, content: bytes | None) -> httpx.Response:
        try:
            response = self.client.request(method, path, content=content, headers={"Content-Type": protocol.MEDIA_TYPE})
        except httpx.RequestError as error:
            raise Unavailable(f"{self.name} does not answer: {error or type(error).__name__}.") from error
        if not response.is_success:
            is_transient = response.status_code == httpx.codes.TOO_MANY_REQUESTS or response.is_server_error
            error_type = Unavailable if is_transient else OTKError
            raise error_type(f"{self.name} answered {response.status_code}: {response.text[:300]}")
        return response


class _RemoteModule(nn.Module):
    """The provider's encoder or head. It has no parameters, and is not differentiable."""

    def __init__(self, provider: _ProviderClient, name: str, batch_size: int) -> None:
        super().__init__()
        self.provider, self.name, self.batch_size = provider, name, min(batch_size, protocol.MAX_BATCH_SIZE)
        self.remote_digests: list[str] = provider.digests[name]
        """The hashes of the remote weights, which `hash_weights` uses in place of local ones."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not isinstance(inputs, Tensor):
            raise OTKError(f"A provider takes tensors, not {type(inputs).__name__}.")
        max_row_count = (protocol.MAX_BODY_BYTES - 1024) // max(1, inputs[:1].nbytes)
        chunks = inputs.split(max(1, min(self.batch_size, max_row_count)))
        return torch.cat([self._forward_chunk(chunk) for chunk in chunks]).to(inputs.device)

    def _forward_chunk(self, inputs: Tensor) -> Tensor:
        response = self.provider.send_request("POST", self.name, protocol.pack_tensor("inputs", inputs))
        if response.headers.get(protocol.WEIGHTS_HEADER) != self.provider.weights_digest:
            raise Unavailable(f"{self.provider.name} now serves other weights than those that the proxy was made for.")
        return protocol.unpack_tensor("outputs", response.content)
