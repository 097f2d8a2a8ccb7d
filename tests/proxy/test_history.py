"""A long chain of receipts."""

import json
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
from purge_cases import IDS, create_model, get_network

import otk
from otk.io.storage import read_proxy
from otk.proxy import history
from otk.proxy.serialization import serialize_proxy

PATH = Path("model.otk")


@pytest.fixture(scope="module")
def model():
    model = create_model()
    for sample_id in IDS[: 2 * history.BLOCK_LENGTH + 1]:
        otk.forget(model, ids=[sample_id], reference=f"ticket {sample_id}")
    return model


def test_receipts_survive_compression_and_identify_retries(model):
    otk.save(model, PATH)
    loaded = otk.load(PATH, get_network())
    assert len(loaded.proxy.history.blocks) == 2 and loaded.proxy.history == model.proxy.history
    assert otk.forget(loaded, ids=[IDS[3]]).request_id == model.proxy.history[3]["request_id"]


def test_request_and_save_hash_only_the_new_receipt(model, monkeypatch):
    otk.save(model := model.with_proxy(model.proxy), PATH)
    calls, hash_entry = [], history._hash_entry
    monkeypatch.setattr(history, "_hash_entry", lambda *args: calls.append(args) or hash_entry(*args))
    otk.forget(model, ids=[IDS[-1]])
    otk.save(model, PATH)
    assert len(calls) == 1 and read_proxy(PATH).history == model.proxy.history


def test_diverged_model_does_not_replace_the_file(model):
    for sample_id, copy in zip(IDS[-2:], copies := [model.with_proxy(model.proxy) for _ in range(2)], strict=True):
        otk.forget(copy, ids=[sample_id])
    otk.save(copies[0], PATH)
    for other in (copies[1], model):
        with pytest.raises(otk.OTKError, match="records erasures"):
            otk.save(other, PATH)


def test_altered_block_is_refused(model):
    first, second = model.proxy.history.blocks
    entries = json.loads(zlib.decompress(first))
    entries[5]["reference"] = "another ticket"
    altered = history.History(model.proxy.history, [zlib.compress(json.dumps(entries).encode()), second])
    PATH.write_bytes(serialize_proxy(replace(model.proxy, history=altered)))
    with pytest.raises(otk.OTKError, match="does not follow"):
        read_proxy(PATH)
