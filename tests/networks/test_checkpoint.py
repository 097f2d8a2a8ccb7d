"""Reading weights from checkpoints."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune

import otk
from otk.networks.checkpoint import load_weights, read_checkpoint

SPEC = {"network": "small_cnn", "classes": ["a", "b"], "options": {"width": 2}}


@pytest.mark.parametrize(
    ("name", "save_state"),
    [
        ("plain.pt", torch.save),
        ("plain.safetensors", lambda state, path: save_file({k: v.contiguous() for k, v in state.items()}, path)),
        ("ddp.pth", lambda state, path: torch.save({f"module._orig_mod.{k}": v for k, v in state.items()}, path)),
        ("nested.pt", lambda state, path: torch.save({"model": state, "epoch": 3}, path)),
        (
            "lightning.ckpt",
            lambda state, path: torch.save(
                {"state_dict": {"loss.weight": torch.ones(2)} | {f"model.{k}": v for k, v in state.items()}}, path
            ),
        ),
    ],
)
def test_checkpoint_formats_round_trip(name, save_state):
    state = otk.NetworkSpec(**SPEC, seed=5).build()[0].state_dict()
    save_state(state, name)
    loaded = otk.NetworkSpec(**SPEC, weights=name).build()[0].state_dict()
    assert all(value.equal(state[key]) for key, value in loaded.items())


class PicklePayload:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_invalid_checkpoint_raises_without_unpickling():
    state = otk.NetworkSpec(**SPEC).build()[0].state_dict()
    cases = {
        "unsafe to load": {"state_dict": state, "extra": PicklePayload()},
        "do not fit": otk.NetworkSpec(**SPEC | {"classes": list("abc")}).build()[0].state_dict(),
        "Unexpected key": state | {"99.weight": torch.ones(1)},
        "several times": {f"{copy}.{k}": v for copy in ("model", "ema") for k, v in state.items()},
    }
    for message, content in cases.items():
        torch.save(content, "weights.pt")
        with pytest.raises(otk.OTKError, match=message):
            otk.NetworkSpec(**SPEC, weights=Path("weights.pt")).build()
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("layout", ["other key", "NumPy metric", "pruned", "EMA"])
def test_usual_checkpoint_layouts_load_the_same_weights(layout, recwarn):
    source, target = nn.Linear(4, 3), nn.Linear(4, 3)
    if layout == "pruned":
        prune.l1_unstructured(source, "weight", 0.5)
    state, other = source.state_dict(), target.state_dict()
    extras = {"NumPy metric": {"best": np.float32(0.9), "epoch": np.int64(3)}, "EMA": {"model_ema": other}}
    torch.save({"network_state": state, **extras.get(layout, {})}, path := Path("a.pt"))
    load_weights(target, read_checkpoint(path), path)
    assert target.weight.equal(source.weight)
    assert any("model_ema" in str(warning.message) for warning in recwarn) == (layout == "EMA")


def test_two_state_dicts_are_ambiguous():
    state = nn.Linear(4, 3).state_dict()
    with pytest.raises(otk.OTKError, match="several state dicts"):
        load_weights(nn.Linear(4, 3), {"student": state, "teacher": state}, Path("a.pt"))
