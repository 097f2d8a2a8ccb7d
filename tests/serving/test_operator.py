"""The operator's service."""

import os
from pathlib import Path

import pytest
from blobs import GROUP, X, Y, create_proxied_model
from servers import create_client, serve_in_fork, serve_in_thread
from serving_fixtures import (
    create_operator,
    create_provider,
    post_tensor,
)

import otk
from otk.io import storage


def test_dry_run_reports_costs_and_retry_is_idempotent():
    otk.save(create_proxied_model(), "model.otk")
    with serve_in_thread(create_operator()) as url, create_client(url, "erase") as http_client:
        dry, real, repeat = (
            post_tensor(http_client, "/requests/tensors", X[GROUP == 4], dry_run=dry).json()["receipt"]
            for dry in (True, False, False)
        )
    assert dry["costs"]["bee"]["samples"] == dry["removed"] == real["removed"] == 40 and dry["status"] == real["status"]
    assert (repeat["status"], len(storage.read_proxy("model.otk").history)) == ("unchanged", 1)


@pytest.mark.parametrize("module_name", ["encoder", "head"])
def test_provider_crash_leaves_file_unchanged(module_name):
    otk.save(create_proxied_model(), "model.otk")
    before = Path("model.otk").read_bytes()

    def create_crashing_provider():
        getattr(create_proxied_model(), module_name).register_forward_hook(lambda *_: os._exit(1))
        return create_provider()

    with (
        serve_in_fork(create_crashing_provider) as (provider_url, _),
        serve_in_thread(create_operator(otk.connect(provider_url, "lend", retries=1))) as url,
    ):
        response = post_tensor(create_client(url, "erase"), "/requests/tensors", X[Y == 2])
    assert response.status_code == 503 and Path("model.otk").read_bytes() == before
