"""Authentication, limits and error responses."""

import contextlib
from pathlib import Path
from unittest import SkipTest

import pytest
import schemathesis
import servers
import torch
from blobs import X, create_proxied_model, get_network
from hypothesis import HealthCheck, given, settings
from hypothesis.errors import Unsatisfiable
from servers import create_client, serve_in_thread
from serving_fixtures import (
    create_operator,
    create_png,
    create_provider,
    create_uploads,
    post_tensor,
)

import otk
from otk.io import storage
from otk.serving import protocol
from otk.serving.operator import create_operator_app


@pytest.fixture
def image_proxy_file(cli, image_directory, checkpoint):
    cli("attach", "--model.weights", checkpoint, "--data", image_directory)


def test_prediction_and_deletion_require_separate_tokens(cli, monkeypatch):
    otk.save(create_proxied_model(), "model.otk")
    request = {"url": "/requests/classes", "json": {"classes": ["cat"]}}
    with (
        serve_in_thread(create_operator()) as url,
        serve_in_thread(create_operator_app("model.otk", get_network())) as open_url,
    ):
        for token in (None, "see", "eras"):
            assert (
                create_client(url, token).post(**request).status_code
                == create_client(url, token).get("/receipts").status_code
                == 401
            )
        assert [
            post_tensor(create_client(url, t), "/predictions/tensors", X).status_code for t in (None, "erase", "see")
        ] == [
            401,
            401,
            200,
        ]
        assert post_tensor(create_client(open_url), "/predictions/tensors", X).status_code == 200
        assert create_client(open_url, "None").post(**request).status_code == 401
        assert create_client(open_url).get("/classes", headers={"Host": "rebound.example"}).status_code == 400
    assert not storage.read_proxy("model.otk").history
    with pytest.raises(otk.OTKError, match="must differ"):
        create_operator_app("model.otk", get_network(), "same", "same")
    for name in servers.TOKENS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("uvicorn.run", lambda *_, **__: pytest.fail("it would have listened"))
    assert "OTK_PREDICT_TOKEN" in cli("serve", "--host", "0.0.0.0", code=2)
    assert "OTK_PROVIDER_TOKEN" in cli("serve", "--host", "0.0.0.0", "--role", "provider", code=2)


@pytest.mark.usefixtures("image_proxy_file")
def test_invalid_and_oversized_requests_change_nothing(image_directory):
    before, image = Path("model.otk").read_bytes(), (image_directory / "train/red/00.png").read_bytes()
    with (
        serve_in_thread(create_operator_app("model.otk", delete_token="erase")) as url,
        create_client(url, "erase") as http_client,
    ):
        responses = {
            "1,000 samples": post_tensor(http_client, "/requests/tensors", torch.zeros(1001, 3, 8, 8)),
            "50,000,000 pixels": http_client.post("/requests/pictures", files=create_uploads(create_png((8000, 8000)))),
            "50 to 1": http_client.post("/predictions/pictures", files=create_uploads(create_png((1, 5000)))),
            "Too Large": http_client.post("/predictions/tensors", content=bytes(protocol.MAX_BODY_BYTES + 1)),
            "number 2": http_client.post("/requests/pictures", files=create_uploads(image, image[:100])),
            "none of JPEG": http_client.post("/requests/pictures", files=create_uploads(b"%!PS-Adobe-3.0 EPSF-3.0")),
            "shape (3, 8, 8)": post_tensor(http_client, "/predictions/tensors", torch.zeros(1, 3, 9, 9)),
            "finite": post_tensor(http_client, "/predictions/tensors", torch.full((1, 3, 8, 8), torch.nan)),
            "Did you mean 'red'": http_client.post("/requests/classes", json={"classes": ["blue", "rad"]}),
            "query.dryrun": http_client.post("/requests/classes?dryrun=true", json={"classes": ["red"]}),
            "body.dry_run": http_client.post("/requests/classes", json={"classes": ["red"], "dry_run": True}),
            "valid": http_client.post("/requests/classes", json={"classes": [True]}),
        }
    assert [response.status_code for response in responses.values()] == [413] * 4 + [422] * 8
    assert [cause for cause, response in responses.items() if cause not in response.text] == []
    assert Path("model.otk").read_bytes() == before


@pytest.mark.usefixtures("image_proxy_file")
@pytest.mark.parametrize("role", ["operator", "provider"])
def test_schemathesis_finds_no_server_error(role):
    app = create_operator_app("model.otk", delete_token="lend") if role == "operator" else create_provider()
    statuses = set()
    with serve_in_thread(app) as url:
        schema = schemathesis.openapi.from_url(f"{url}/openapi.json")
        for operation in schema.get_all_operations():
            for mode in schemathesis.GenerationMode:

                @settings(max_examples=20, suppress_health_check=list(HealthCheck))
                @given(operation.ok().as_strategy(generation_mode=mode))
                def call(case):
                    statuses.add(case.call(headers={"Authorization": "Bearer lend"}).status_code)

                with contextlib.suppress(Unsatisfiable, SkipTest):  # an operation without input has no bad input
                    call()
    assert {200, 422} <= statuses and max(statuses) < 500
