"""Consistency between servers and their proxy file."""

import random
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest
import servers
from blobs import GROUP, NAMES, X, create_proxied_model, get_network, select_samples
from servers import create_client, serve_in_fork
from serving_fixtures import (
    CENTERS,
    CLASS_COUNT,
    IDENTITY_PAIR,
    attach_many_classes,
    create_operator,
    fetch_logits,
)

import otk
from otk.io import storage
from otk.serving import protocol
from otk.serving.model_store import ModelStore
from otk.serving.operator import create_operator_app


def get_served_classes(http_client):
    response = http_client.post(
        "/predictions/tensors", content=protocol.pack_tensor("inputs", X), headers={"Content-Type": protocol.MEDIA_TYPE}
    )
    return {NAMES[index] for index in protocol.unpack_tensor("outputs", response.raise_for_status().content).argmax(1)}


def test_acknowledged_class_is_never_predicted_by_any_server():
    otk.save(attach_many_classes(), "model.otk")
    acknowledged, done = [], threading.Event()

    def predict(url):
        observed = 0
        with create_client(url, "see") as http_client:
            while not done.is_set():
                before, outputs = (
                    set(acknowledged),
                    fetch_logits(http_client, CENTERS.repeat(3, 1)),
                )  # more than one chunk
                is_masked = outputs < -1e30
                assert (is_masked == is_masked[0]).all() and not before & set(outputs.argmax(1).tolist())
                observed += bool(before)
        return observed

    def erase(url, indices):
        with create_client(url, "erase") as http_client:
            for index in indices:
                assert http_client.post("/requests/classes", json={"classes": [index]}).json()["ok"]
                acknowledged.append(index)

    with (
        serve_in_fork(lambda: create_operator(IDENTITY_PAIR)) as (first, _),
        serve_in_fork(lambda: create_operator(IDENTITY_PAIR)) as (second, _),
        ThreadPoolExecutor(10) as pool,
    ):
        readers = [pool.submit(predict, url) for url in (first, second) * 4]
        writers = [pool.submit(erase, url, range(start, 45, 2)) for start, url in enumerate((first, second))]
        try:
            for index in range(45, 50):
                with otk.editing("model.otk", IDENTITY_PAIR) as model:
                    otk.forget(model, [index])
                acknowledged.append(index)
            [writer.result() for writer in writers]
        finally:
            done.set()
        assert all(reader.result() for reader in readers)
    assert storage.read_proxy("model.otk").erased_classes == list(range(50))


@pytest.mark.parametrize("seed", range(5))
def test_kill_preserves_acknowledged_requests_atomically(seed):
    otk.save(attach_many_classes(), "model.otk")
    acknowledged = servers.erase_until_killed(
        lambda: create_operator(IDENTITY_PAIR), range(CLASS_COUNT - 1), random.Random(seed).uniform(0.05, 0.2)
    )
    model, expected = (
        otk.load("model.otk", IDENTITY_PAIR),
        attach_many_classes().with_proxy(attach_many_classes().proxy),
    )
    assert model.erased_classes in (acknowledged, [*acknowledged, len(acknowledged)])
    for index in model.erased_classes:
        otk.forget(expected, [index])
    assert model.features(CENTERS).equal(expected.features(CENTERS))


def test_full_disk_request_is_neither_acknowledged_nor_applied():
    otk.save(create_proxied_model(), "model.otk")
    before = Path("model.otk").read_bytes()

    def create_limited_operator():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 4,) * 2)
        return create_operator()

    with serve_in_fork(create_limited_operator) as (url, _):
        response = create_client(url, "erase").post("/requests/classes", json={"classes": ["cat"]})
        assert 2 in fetch_logits(create_client(url, "see"), X).argmax(1)
    assert response.status_code == 503 and "is unchanged" in response.text
    assert Path("model.otk").read_bytes() == before and {path.name for path in Path().iterdir()} == {
        "model.otk",
        "model.otk.lock",
    }


def test_server_keeps_its_erasures_when_the_file_is_replaced():
    for path in ("model.otk", "old.otk"):
        otk.save(create_proxied_model(), path)
    with servers.serve_in_thread(create_operator_app("model.otk", get_network(), None, "erase")) as url:
        http_client = servers.create_client(url, "erase")
        http_client.post("/requests/classes", json={"classes": ["cat"]})
        shutil.copy("old.otk", "model.otk")
        assert get_served_classes(http_client) == {"ant", "bee", "dog"}
        assert http_client.get("/health").raise_for_status().json()["status"] == "conflict"
        with otk.editing("model.otk", get_network()) as model:
            otk.forget(model, ["dog"])
        assert get_served_classes(http_client) == {"ant", "bee"}
        assert http_client.post("/requests/classes", json={"classes": ["cat"]}).json()["ok"]
        assert http_client.get("/health").json() == {"status": "ok"}
        assert otk.load("model.otk", get_network()).erased_classes == [2, 3]

        shutil.copy("old.otk", "model.otk")
        with otk.editing("model.otk", get_network()) as model:
            otk.forget(model, samples=select_samples(GROUP == 4))
        assert (
            http_client.get("/classes").status_code == 503
            and "otk unlearn" in http_client.get("/health").json()["detail"]
        )
        with otk.editing("model.otk", get_network()) as model:
            otk.forget(model, ["cat", "dog"])
        assert get_served_classes(http_client) == {"ant", "bee"}


def test_idle_worker_learns_of_an_erasure_from_the_mirror():
    for path in ("model.otk", "old.otk"):
        otk.save(create_proxied_model(), path)
    apps = [
        create_operator_app("model.otk", get_network(), None, "erase", mirror_path=Path("mirror.otk")) for _ in range(2)
    ]
    with servers.serve_in_thread(apps[0]) as busy_url, servers.serve_in_thread(apps[1]) as idle_url:
        servers.create_client(busy_url, "erase").post("/requests/classes", json={"classes": ["cat"]})
        shutil.copy("old.otk", "model.otk")
        assert get_served_classes(servers.create_client(idle_url)) == {"ant", "bee", "dog"}


def test_file_is_read_once_until_it_changes(monkeypatch):
    otk.save(model := create_proxied_model(), "model.otk")
    monkeypatch.setattr(storage, "read_proxy", read_proxy := Mock(wraps=storage.read_proxy))
    store = ModelStore("model.otk", get_network(), "cpu", None)
    assert (store.get_model().erased_classes, read_proxy.call_count) == ([], 1)
    otk.forget(model, ["cat"])
    otk.save(model, "model.otk")
    assert store.get_model().erased_classes == [2]
