"""The content and integrity of proxy files."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from blobs import X, create_proxied_model, get_network
from safetensors.torch import load_file, save_file

import otk
from otk.proxy import serialization

PATH = Path("model.otk")


def test_file_holds_no_weights_or_sample_rows():
    otk.save(create_proxied_model(), PATH)
    tensors = load_file(PATH)
    assert json.loads(tensors["otk.json"].numpy().tobytes())["version"] == 4
    values = torch.cat([tensor.flatten().float() for tensor in tensors.values() if tensor.is_floating_point()])
    assert not any(torch.isin(weight, values).float().mean() > 0.1 for weight in get_network().parameters())
    assert not [
        name for name, tensor in tensors.items() if tensor.ndim > 1 and tensor.numel() and len(X) in tensor.shape
    ]


def test_corruption_is_detected():
    otk.save(create_proxied_model(), PATH)
    content_bytes = PATH.read_bytes()
    flipped = [
        content_bytes[:offset] + bytes([content_bytes[offset] ^ 1]) + content_bytes[offset + 1 :]
        for offset in range(0, len(content_bytes), len(content_bytes) // 60)
    ]
    for content in (b"", b"text", content_bytes[:100], content_bytes[:-1], content_bytes + b"\0", *flipped):
        PATH.write_bytes(content)
        with pytest.raises(otk.OTKError, match="damaged"):
            otk.load(PATH, get_network())
    save_file(get_network().state_dict(), PATH)
    with pytest.raises(otk.OTKError, match="other safetensors file"):
        otk.load(PATH, get_network())
    with pytest.raises(otk.OTKError, match="No such file"):
        otk.load("missing.otk", get_network())


def test_newer_format_and_altered_history_raise(monkeypatch):
    model = create_proxied_model()
    otk.forget(model, classes=[0])
    otk.forget(model, classes=[1])
    PATH.write_bytes(serialization.serialize_proxy(replace(model.proxy, history=model.proxy.history[1:])))
    with pytest.raises(otk.OTKError, match="receipt 1 does not follow"):
        otk.load(PATH, get_network())
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "FORMAT_VERSION", 5)
        otk.save(model, PATH, overwrite=True)
    with pytest.raises(otk.OTKError, match=r"format 5.*Upgrade"):
        otk.load(PATH, get_network())
