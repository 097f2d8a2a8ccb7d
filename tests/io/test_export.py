"""`otk.export`."""

import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch
from blobs import GROUP, TEST_X, TEST_Y, X, Y, create_proxied_model, get_network, select_samples

import otk


@pytest.fixture
def image_proxy_file(cli, image_directory, checkpoint):
    cli("attach", "--model.weights", checkpoint, "--data", image_directory)


def load_export(path):
    if path.endswith(".pt2"):
        return torch.export.load(path).module()
    session = onnxruntime.InferenceSession(path)
    return lambda inputs: torch.from_numpy(session.run(None, {"inputs": inputs.numpy()})[0])


@pytest.mark.parametrize(
    ("mode", "path"), [("knockout", "a.pt2"), ("paper", "a.pt2"), ("exact", "a.pt2"), ("knockout", "a.onnx")]
)
def test_export_matches_model_and_holds_no_sample_or_erased_row(mode, path):
    model = create_proxied_model(mode)
    otk.forget(model, samples=select_samples((Y == 2) | (GROUP == 4)))
    otk.export(model, path, X)
    exported, retained = load_export(path), TEST_X[TEST_Y != 2]
    for inputs in (retained, retained[:1]):
        assert torch.allclose(exported(inputs)[:, [0, 1, 3]], model(inputs)[:, [0, 1, 3]], atol=1e-3)
    is_served = model(TEST_X).argmax(1) != 2  # paper mode may still predict the class, which its export cannot
    assert exported(TEST_X).argmax(1)[is_served].equal(model(TEST_X).argmax(1)[is_served])
    content = Path(path).read_bytes()  # neither format is compressed
    assert (get_network()[-1].weight[0].detach().numpy().tobytes() in content) == (mode != "exact")
    for secret in (model.proxy.sample_index.fingerprints[:1], X[0], get_network()[-1].weight[2].detach()):
        assert secret.numpy().tobytes() not in content


def test_several_inputs_become_arguments():
    class Sum(torch.nn.Linear):
        def forward(self, left, right):
            return super().forward(left + right)

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.head = Sum(12, 8), torch.nn.Linear(8, 1)

        def forward(self, left, right):
            return self.head(self.first(left, right))

    model = otk.attach(network := Network(), [({"left": x, "right": -2 * x}, y % 2) for x, y in zip(X, Y, strict=True)])
    otk.export(model, "a.pt2", {"left": X, "right": X})
    assert torch.allclose(load_export("a.pt2")(X[:5], X[5:10]), network(X[:5], X[5:10]), atol=1e-5)


@pytest.mark.parametrize(("path", "message"), [("a.bin", "names no format"), ("a", "has no save_pretrained")])
def test_unsupported_format_writes_nothing(path, message):
    with pytest.raises(otk.OTKError, match=message):
        otk.export(create_proxied_model(), path)
    assert not list(Path().iterdir())


@pytest.mark.usefixtures("image_proxy_file")
def test_export_runs_without_otk(cli):
    cli("unlearn", "--classes", "red")
    assert cli("export")["receipts"] == 1
    code = (
        "import sys, torch; sys.modules['otk'] = sys.modules['lightning'] = None\n"
        "print(float(torch.export.load('model.pt2').module()(torch.ones(5, 3, 8, 8))[0].softmax(0)[2]))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "0.0\n"
