"""SIGTERM ends every command, and every Trainer that OTK creates, at once and with status 143."""

import contextlib
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from blobs import X, Y, create_dataset, get_network
from lightning import Callback

from otk.cli import main
from otk.data import Images
from otk.unlearn import methods


@pytest.fixture
def terminate_on_read(monkeypatch):
    """Return a function that makes the n-th read of an image raise SIGTERM, and returns the list of reads."""

    def install(read_count):
        reads, read_items = [], Images._read_items

        def read_and_signal(images, indices):
            for index in indices:
                reads.append(index)
                if len(reads) == read_count:
                    signal.raise_signal(signal.SIGTERM)
            return read_items(images, indices)

        monkeypatch.setattr(Images, "_read_items", read_and_signal)
        return reads

    return install


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".lock"}


@pytest.mark.parametrize(
    ("command", "read_count"),
    [
        ("attach --proxy new.otk --model.weights {checkpoint}", 100),
        ("unlearn --samples {image_directory}/train/red", 30),
        ("unlearn --method Finetune --classes red --model.weights {checkpoint}", 200),
        ("unlearn --method SSD --classes red --model.weights {checkpoint}", 200),
        ("audit --classes red --retrain --require output", 100),  # in feature extraction
        ("audit --classes red --retrain --require output", 600),  # in the training of the reference
        ("test --proxy model.otk", 45),  # in the last batch
        ("predict --proxy model.otk", 20),
        ("fit --model.network small_cnn --model.image_size 8 --trainer.logger false", 50),
    ],
)
def test_command_exits_at_once_and_writes_nothing(
    command, read_count, cli, image_directory, checkpoint, terminate_on_read, capsys
):
    cli("attach", "--model.weights", checkpoint, "--data", image_directory)
    Path("otk-last-fit.yaml").touch()
    expected_files, expected_handler = read_files(), signal.getsignal(signal.SIGTERM)
    reads = terminate_on_read(read_count)
    with pytest.raises(SystemExit) as raised:
        main(
            [
                *command.format(checkpoint=checkpoint, image_directory=image_directory).split(),
                "--data",
                str(image_directory),
            ]
        )
    assert (raised.value.code, len(reads), capsys.readouterr().out) == (143, read_count, "")
    Path("otk-last-fit.yaml").write_bytes(b"")  # fit saves its options before it trains
    assert read_files() == expected_files
    assert signal.getsignal(signal.SIGTERM) == expected_handler


@pytest.mark.parametrize("suppressed", [(), (SystemExit,)], ids=["raised", "suppressed"])
def test_method_exits_with_143_in_python(suppressed):
    class Terminate(Callback):
        def on_train_batch_start(self, *_):
            with contextlib.suppress(*suppressed):
                signal.raise_signal(signal.SIGTERM)

    method = methods.Finetune(epochs=1, batch_size=512)
    with pytest.raises(SystemExit) as raised:
        method(get_network(), create_dataset(X, Y), [2], trainer={"callbacks": [Terminate()]})
    assert raised.value.code == 143
    assert torch.is_grad_enabled()


def test_successful_command_leaves_standard_error_empty(image_directory, checkpoint):
    arguments = ["test", "--model.weights", checkpoint, "--data", image_directory]
    process = subprocess.run([sys.executable, "-m", "otk", *arguments], capture_output=True, text=True, check=True)
    assert process.stderr == ""
