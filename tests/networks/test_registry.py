"""Resolving network names through the registry."""

from pathlib import Path

import pytest
from torch import nn

from otk import NetworkSpec, OTKError
from otk.networks.image_classifiers import BuildArguments, BuiltNetwork
from otk.networks.registry import NETWORKS, RegisteredNetwork, resolve_network


@pytest.mark.parametrize(
    ("name", "task", "takes_text", "has_hub_weights"),
    [
        ("resnet18", "classes", False, True),
        ("hf-hub:owner/model", "classes", False, True),
        ("local-dir:fine_tuned", "classes", False, False),
        ("timm/local-dir:fine_tuned", "classes", False, False),
        ("transformers/owner/model", "classes", False, True),
        ("transformers/fine_tuned", "classes", False, False),
        ("text/owner/model", "classes", True, True),
        ("text/fine_tuned", "classes", True, False),
        ("lm/C:/model", "language", True, False),
        ("vqgan", "images", False, False),
        ("package.module:function", "classes", False, False),
    ],
)
def test_name_determines_task_input_and_weight_source(name, task, takes_text, has_hub_weights):
    Path("fine_tuned").mkdir()
    assert (NetworkSpec(name).task, NetworkSpec(name).takes_text) == (task, takes_text)
    entry, model_name = resolve_network(name)
    args = BuildArguments(model_name, 2, True, {}, None, 3)
    assert entry.loads_hub_weights(args) == has_hub_weights
    assert not entry.loads_hub_weights(args._replace(pretrained=False))
    assert not entry.loads_hub_weights(args._replace(options={"checkpoint_path": "fine_tuned.pt"}))


@pytest.mark.parametrize("name", ["package.module:function", "lm:function", "vqvae:function", "timm/module:function"])
def test_code_named_by_stored_spec_raises(name):
    with pytest.raises(OTKError, match="never run"):
        NetworkSpec().merge_defaults({"network": name})


def test_one_row_registers_a_network(monkeypatch):
    entry = RegisteredNetwork(lambda args: BuiltNetwork(nn.Linear(int(args.name), args.class_count)), takes_text=True)
    monkeypatch.setitem(NETWORKS, "linear/", entry)
    network, spec = NetworkSpec("linear/5", classes=["a", "b"]).build()
    assert network.weight.shape == (2, 5) and spec.takes_text
