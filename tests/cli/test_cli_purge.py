import shutil
from pathlib import Path

import pytest
import torch

import otk
from otk.data import ImageFolder

USER_FILES = [f"train/{name}/{index:02}.png" for name in ("red", "blue") for index in (3, 5)]


@pytest.fixture(autouse=True)
def _attach_with_subjects(cli, image_directory, checkpoint):
    shutil.copytree(image_directory, "images")
    rows = [f"images/{file},Zoë" for file in USER_FILES]
    Path("people.csv").write_text("\r\n".join(["File,User", *rows, "train\\green\\01.png,Al"]), encoding="utf-8-sig")
    cli("attach", "--model.weights", checkpoint, "--data", "images", "--data.manifest", "people.csv")


def count_retained():
    data = ImageFolder("images")
    data.preprocessing = otk.load("model.otk").spec.preprocessing
    return len(otk.filter_erased("model.otk", data.dataset("train")))


@pytest.mark.parametrize(
    "options",
    [
        ["--subjects", "Zoë"],
        ["--ids", *USER_FILES],
        ["--subjects", "Zoë", "--manifest", "people.csv"],
        ["--samples", *(f"images/{file}" for file in USER_FILES)],
    ],
    ids=lambda options: options[-2] if "--manifest" in options else options[0],
)
def test_deleted_files_can_be_named(cli, options):
    for file in USER_FILES[:3]:
        Path("images", file).rename(Path(file).name + Path(file).parent.name)
    receipt = cli("unlearn", *options, code=3)
    assert (receipt["matched"], receipt["unmatched"]) == (4, 0)
    for file in USER_FILES[:3]:
        Path(Path(file).name + Path(file).parent.name).rename(Path("images", file))
    assert count_retained() == 116


def test_purge_replaces_the_file_and_inspect_follows_the_requests(cli, checkpoint):
    cli("unlearn", "--subjects", "Al", "--reference", "T-1", code=3)
    cli("unlearn", "--classes", "red")
    assert "is not the id" in cli("unlearn", "--samples", "images/train/green/none.png", code=2)
    assert [(row["state"], row["awaits_purge"]) for row in cli("inspect")["requests"]] == [
        ("recorded", True),
        ("blocked", True),
    ]
    assert "must be a new file" in cli("purge", "--data", "images", "--out", checkpoint, code=2)
    assert not cli("purge", "--data", "images", "--epochs", 0.2, "--max_accuracy_loss", 0, code=3)["ok"]

    receipt = cli("purge", "--data", "images", "--out", "purged.ckpt", "--trainer.callbacks+=Timer")
    assert (receipt["scope"], receipt["purge"]["method"], receipt["removed"]) == ("exact", "retraining", 41)
    assert [row["state"] for row in cli("inspect")["requests"]] == ["removed", "removed"]
    results = cli("test", "--model.weights", "purged.ckpt", "--data", "images")
    assert results["test/accuracy"] == pytest.approx(2 / 3, abs=0.03)
    assert "--original" in cli("audit", "--data", "images", code=2)

    cli("attach", "--model.weights", "purged.ckpt", "--data", "images", code=2)
    shutil.rmtree("images/train/red")
    Path("images/train/green/01.png").unlink()
    cli("attach", "--model.weights", "purged.ckpt", "--data", "images", "--previous", "model.otk")
    assert cli("unlearn", "--subjects", "Zoë", code=3)["matched"] == 2


def test_methods_take_ids_and_subjects(cli, checkpoint):
    options = [
        "--method",
        "NegGrad",
        "--model.weights",
        checkpoint,
        "--data",
        "images",
        "--data.manifest",
        "people.csv",
    ]
    paths = [
        cli("unlearn", *options, *names)["checkpoint"] for names in (["--subjects", "Zoë"], ["--ids", *USER_FILES])
    ]
    paths.append(cli("unlearn", *options, "--samples", *(f"images/{file}" for file in USER_FILES))["checkpoint"])
    states = [torch.load(path)["state_dict"]["network.0.weight"] for path in paths]
    assert states[0].equal(states[1]) and states[0].equal(states[2])
    assert "Did you mean 'Zoë'" in cli("unlearn", *options, "--subjects", "Zoe", code=2)
