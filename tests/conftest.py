import json

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

from otk.cli import main

settings.register_profile("quick", max_examples=15, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # the tensors here are too small to benefit from threads

COLORS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture
def cli(capsys):
    """Run a command, check its exit code, and return its JSON, or its message if it refuses."""

    def run(*args, code=0):
        capsys.readouterr()
        try:
            main([*map(str, args), "--json"])
            status = 0
        except SystemExit as exit_error:
            status = exit_error.code
        output = capsys.readouterr()
        assert status in np.atleast_1d(code), output.err or output.out[:500]
        return output.err if code == 2 else json.loads(output.out)

    return run


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """An image directory with three colors."""
    root, random = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for split, count in (("train", 40), ("test", 15)):
        for name, color in COLORS.items():
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = random.normal(color + random.normal(0, 25, 3), 30, (8, 8, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{number:02}.png")
    return root


@pytest.fixture(scope="session")
def checkpoint(image_directory, tmp_path_factory):
    """A small network that `otk fit` trained on those images."""
    path = tmp_path_factory.mktemp("trained") / "model.ckpt"
    network = ["--model.network", "small_cnn", "--model.image_size", "8", "--model.options", '{"width": 4}']
    run = ["--trainer.max_epochs", "8", "--training.lr", "0.02", "--trainer.default_root_dir", str(path.parent)]
    main(["fit", *network, *run, "--data", str(image_directory), "--data.batch_size", "16", "--out", str(path)])
    return path
