"""The provider's client."""

import copy
import threading

import pytest
import servers
import torch
from blobs import X, create_proxied_model
from fastapi import Response
from servers import serve_in_thread
from serving_fixtures import (
    create_provider,
)

import otk
from otk.errors import Unavailable
from otk.serving.provider import create_provider_app


def test_client_retries_times_out_and_detects_changed_weights():
    app, failures, port, release = create_provider(), [], servers.find_free_port(), threading.Event()

    @app.middleware("http")
    async def inject_failure(request, call_next):
        if failures and failures.pop() == "busy":
            return Response(status_code=503)
        return await call_next(request)

    with serve_in_thread(app, port) as url:
        encoder, _ = otk.connect(url, "lend", retries=2)
        failures[:] = ["busy"] * 2
        assert torch.allclose(encoder(X), create_proxied_model().encoder(X), atol=1e-5)
        failures[:] = ["busy"] * 3
        with pytest.raises(Unavailable, match="503"):
            encoder(X)
    with pytest.raises(Unavailable, match="does not answer"):
        encoder(X)
    other = copy.deepcopy(create_proxied_model().encoder)
    next(other.parameters()).add_(1)
    with (
        serve_in_thread(create_provider_app(other, create_proxied_model().head, "lend"), port),
        pytest.raises(Unavailable, match="other weights"),
    ):
        encoder(X)
    other.register_forward_pre_hook(lambda *_: release.wait() and None)
    with serve_in_thread(create_provider_app(other, create_proxied_model().head)) as url:
        with pytest.raises(Unavailable, match="does not answer"):
            otk.connect(url, timeout=0.5, retries=0)[0](X)
        release.set()
