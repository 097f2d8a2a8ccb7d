"""A purge beside a running server."""

import itertools
import multiprocessing
import random
import time
from pathlib import Path

import safetensors.torch
import servers
import torch
from purge_cases import TRAIN, VALIDATION, X, create_model, get_network, measure_canary_recall

import otk
from otk.serving.operator import create_operator_app


def run_purge():
    otk.purge("model.otk", TRAIN, 4, validation_data=VALIDATION, net=get_network())


def test_kills_of_a_purge_lose_no_request_and_the_server_takes_up_its_result():
    otk.save(create_model(), "model.otk")
    network, rng, sample_ids, recorded = get_network(), random.Random(0), itertools.count(100), []
    create_app = lambda: create_operator_app("model.otk", network, delete_token="erase")  # noqa: E731
    with servers.serve_in_fork(create_app) as (url, _), servers.create_client(url, "erase") as client:

        def predict_logits(inputs):
            response = client.post("/predictions/tensors", content=safetensors.torch.save({"inputs": inputs}))
            return safetensors.torch.load(response.raise_for_status().content)["outputs"]

        def send_request(kind, name):
            outcome = client.post(f"/requests/{kind}", json={kind: [name]}).raise_for_status().json()
            assert not outcome["ok"] and outcome["receipt"]["status"] == "recorded"
            recorded.append(outcome["receipt"]["request_id"])

        send_request("subjects", "user-0")
        assert measure_canary_recall(predict_logits) == 1
        # Each run is killed after a random number of requests, so at a random point. The last one finishes.
        for request_count in (*(rng.randrange(1, 12) for _ in range(5)), 10_000):
            (process := multiprocessing.get_context("fork").Process(target=run_purge)).start()
            for _ in itertools.takewhile(lambda _, process=process: process.is_alive(), range(request_count)):
                send_request("ids", f"r{next(sample_ids)}")
                assert predict_logits(X[:2]).isfinite().all()
                time.sleep(0.2 * rng.random())
            process.kill()
            process.join()
            assert [state["request_id"] for state in client.get("/requests").json()] == recorded
            assert torch.allclose(otk.load("model.otk", network)(X[:50]), predict_logits(X[:50]), atol=1e-5)

        assert process.exitcode == 0 and measure_canary_recall(predict_logits) <= 0.1
        assert client.get("/requests").json()[0]["state"] == "removed"
        assert client.post("/requests/subjects", json={"subjects": ["user-0"]}).json()["ok"]
    assert len(otk.filter_erased("model.otk", TRAIN)) == len(X) - 20 - (len(recorded) - 1)
    assert not Path(".model.otk.purge").exists()
