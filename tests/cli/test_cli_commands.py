"""The subcommands, end to end."""

import shutil
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import otk
from otk.unlearn.audit.classification import ClassificationAuditor

SMALL_NETWORK = ["--model.network", "small_cnn", "--model.image_size", 8, "--model.options", '{"width": 4}']


@pytest.fixture
def attached_proxy(cli, image_directory, checkpoint):
    return cli("attach", "--model.weights", checkpoint, "--data", image_directory)


def test_attach_and_unlearn_erase_class_from_plain_state_dict(cli, image_directory, checkpoint):
    Path("source").mkdir()
    torch.save(otk.NetworkSpec(weights=checkpoint).build()[0].state_dict(), "source/weights.pt")
    for _ in range(2):
        cli(
            "attach",
            *SMALL_NETWORK,
            "--model.weights",
            "source/weights.pt",
            "--data",
            image_directory,
            "--proxy",
            "source/model.otk",
        )
    Path("source").rename("moved")
    proxy, inputs = (
        ["--proxy", "moved/model.otk"],
        ["--inputs", image_directory / "test/red", image_directory / "test/blue/00.png"],
    )
    assert cli("predict", *proxy, *inputs) == cli("predict", "--model.weights", checkpoint, *inputs)
    assert cli("unlearn", *proxy, "--classes", "red")["status"] == "erased"
    assert cli("unlearn", *proxy, "--classes", "2")["status"] == "unchanged"
    for command, stage in (("test", "test"), ("validate", "val")):
        metrics = cli(command, *proxy, "--data", image_directory, "--switch", "false")
        assert metrics[f"{stage}/erased_accuracy"] == 0 and metrics[f"{stage}/retained_accuracy"] > 0.9
    assert "red" not in {row["class"] for row in cli("predict", *proxy, "--data", image_directory)}
    summary = cli("inspect", *proxy)
    assert (summary["erased_classes"], summary["samples"], len(summary["receipts"])) == (["red"], 80, 1)


@pytest.mark.usefixtures("attached_proxy")
def test_errors_and_dry_runs_leave_proxy_file_unchanged(cli, image_directory, checkpoint):
    cli("unlearn", "--classes", "red")
    before = Path("model.otk").read_bytes()
    Path("empty").mkdir()
    cases = {
        "Did you mean 'green'": ["unlearn", "--classes", "gren"],
        "all classes": ["unlearn", "--classes", "green", "--classes", "blue"],
        "empty": ["unlearn"],
        "hold no samples": ["unlearn", "--samples", "empty"],
        "no subjects at attach": ["unlearn", "--subjects", "al"],
        "Cannot read the proxy file": ["unlearn", "--proxy", "nothing.otk", "--classes", "red"],
        "records erasures": ["attach", "--model.weights", checkpoint, "--data", image_directory],
        "trained_on_other_data": [
            "attach",
            "--mode",
            "exact",
            "--model.weights",
            checkpoint,
            "--data",
            image_directory,
            "--proxy",
            "x.otk",
        ],
        "no data directory": ["fit", *SMALL_NETWORK, "--data", "no/where"],
        "Name a trained model": ["test", "--data", image_directory],
        "Did you mean 'reference'": ["fit", "--config", "referense"],
        "Did you mean 'unlearn'": ["unlaern"],
    }
    for message, args in cases.items():
        assert message in cli(*args, code=2)
    assert cli("unlearn", "--classes", "blue", "--dry_run")["status"] == "erased"
    assert Path("model.otk").read_bytes() == before


def test_mixed_image_formats_match_png_directory(cli, checkpoint):
    names, rotation_exif = ["10", "2", "\xe9t\xe9"], Image.Exif()
    rotation_exif[0x0112] = 6
    writers = {
        "pgm": lambda image, path: image.save(path),
        "GIF": lambda image, path: image.convert("P").save(path),
        "PNG": lambda image, path: image.convert("RGBA").save(path),
        "TIF": lambda image, path: image.convert("CMYK").save(path),
        "16.png": lambda image, path: Image.fromarray(np.asarray(image).astype(np.uint16) * 257).save(path),
        "exif.png": lambda image, path: image.transpose(Image.Transpose.ROTATE_90).save(path, exif=rotation_exif),
    }
    for index, (suffix, write) in enumerate(list(writers.items()) * 15):
        label, split = index // 6 % 3, "test" if index >= 72 else "train"
        image = Image.fromarray(
            np.random.default_rng(index % 71).integers(80 * label, 80 * label + 90, (9, 8), np.uint8)
        )
        for root, name in (
            ("clean", names[label]),
            ("mixed", normalize("NFD" if split == "test" else "NFC", names[label])),
        ):
            if (split, label) != ("test", 0):
                (directory := Path(root, split, name)).mkdir(parents=True, exist_ok=True)
                write(image, directory / f"{index}.{suffix}") if root == "mixed" else image.save(
                    directory / f"{index}.png"
                )
    for root in ("clean", "mixed"):
        shutil.copy(next(Path(root, "train/2").glob("8.*")), f"{root}/train/2/8 (copy).png")
    for metadata_file in ("train/2/._8.PNG", "train/2/Thumbs.db", "train/.DS_Store"):
        Path("mixed", metadata_file).write_text("not an image")

    def attach_and_evaluate(root):
        proxy = ["--proxy", f"{root}.otk"]
        cli("attach", "--model.weights", checkpoint, "--model.classes", *names, "--data", root, *proxy)
        receipt = cli("unlearn", "--samples", f"{root}/train/2/8 (copy).png", *proxy, code=3)
        proxy_module = otk.load(f"{root}.otk").proxy
        return (
            receipt["removed"],
            proxy_module.class_sums.round(decimals=4).tolist(),
            cli("test", "--data", root, *proxy),
        )

    with pytest.warns(match="right on only"):
        clean, mixed = attach_and_evaluate("clean"), attach_and_evaluate("mixed")
    assert clean == mixed and clean[0] == 2
    Image.new("RGB", (64, 64)).save("whole.jpg")
    Image.new("F", (8, 8), 0.5).save("mixed/train/10/real.tif")
    Path("clean/train/10/cut.jpg").write_bytes(Path("whole.jpg").read_bytes()[:-40])
    for root, cause in (("clean", "cut.jpg: image file is truncated"), ("mixed", "real.tif: it has 32 bits")):
        assert cause in cli("attach", "--model.weights", checkpoint, "--model.classes", *names, "--data", root, code=2)
    assert not Path("model.otk").exists()


@pytest.mark.usefixtures("attached_proxy")
def test_ineffective_request_exits_with_3(cli, image_directory):
    receipt = cli(
        "unlearn", "--samples", image_directory / "train/red/00.png", image_directory / "train/blue/07.png", code=3
    )
    assert (receipt["status"], receipt["removed"]) == ("ineffective", 2)


def test_fit_versions_checkpoints_resumes_and_excludes_classes(cli, image_directory):
    options = [
        *SMALL_NETWORK,
        "--data",
        image_directory,
        "--data.exclude",
        "red",
        "--data.batch_size",
        16,
        "--training.lr",
        0.02,
    ]
    options += ["--training.schedule", "constant", "--trainer.logger", "false"]
    for _ in range(2):
        cli("fit", *options, "--trainer.max_epochs", 2)
    cli("fit", *options, "--trainer.max_epochs", 6, "--ckpt_path", next(Path("checkpoints").iterdir()))
    assert [torch.load(f"model{v}.ckpt", weights_only=True)["global_step"] for v in ("", "-v2")] == [10, 30]
    assert cli("test", "--ckpt_path", "model-v2.ckpt", "--data", image_directory)["test/accuracy"] == pytest.approx(
        2 / 3, abs=0.05
    )


@pytest.mark.usefixtures("attached_proxy")
def test_audit_caches_references_and_maps_verdict_to_exit_code(cli, image_directory, checkpoint):
    cli("unlearn", "--classes", "red")
    first = cli("audit", "--data", image_directory, "--retrain", "--require", "output")
    cached = {path: path.stat().st_mtime_ns for path in Path("audit/references").iterdir()}
    assert first["models"]["reference"]["figures"]["forget_accuracy"]["value"] == 0
    assert first["models"]["original"]["verdict"] == "not forgotten" and Path("audit/audit.html").exists()
    files = ["--original", checkpoint, "--unlearned", checkpoint, "--samples", image_directory / "train/red"]
    second = cli("audit", "--data", image_directory, *files, "--retrain", "--require", "output", code=3)
    assert second["models"]["reference"] == first["models"]["reference"]
    assert {path: path.stat().st_mtime_ns for path in Path("audit/references").iterdir()} == cached and len(cached) == 2


def test_exact_mode_erases_images_by_list_and_subject(cli, image_directory):
    torch.save(
        otk.NetworkSpec("small_cnn", classes=list("abc"), options={"width": 4}).build()[0].state_dict(), "public.pt"
    )
    shutil.copytree(image_directory, "data")
    options = [
        *SMALL_NETWORK,
        "--model.weights",
        "public.pt",
        "--data",
        "data",
        "--mode",
        "exact",
        "--random_features",
        32,
        "--trained_on_other_data",
    ]
    Path("list.txt").write_text("data/train/red/00.png\n")
    Path("data/people.csv").write_text(
        "File;Subject\ntrain\\blue\\01.png;007\ntrain\\red\\02.png;007\ntrain\\red\\03.png;7\n"
    )
    cli("attach", *options)
    shutil.copy("model.otk", "before.otk")
    assert cli("unlearn", "--samples", "list.txt", "--subjects", "007", "--manifest", "data/people.csv")["removed"] == 3
    erased_files = ["list.txt", "data/train/blue/01.png", "data/train/red/02.png"]
    cli("attach", *options, "--data.exclude_samples", *erased_files, "--proxy", "fresh.otk")
    files = ["--original", "before.otk", "--reference", "fresh.otk", "--samples", *erased_files]
    assert cli("audit", "--data", "data", *files)["models"]["model.otk"]["verdict"] == "consistent with retraining"
    shutil.copy("data/test/red/00.png", "data/train/red/new.png")
    assert cli("add", "--data", "data") == {"added": 1, "already_held": 117, "erased": 3}
    assert cli("add", "--data", "data", "--proxy", "fresh.otk", "--data.exclude_samples", *erased_files)["added"] == 1
    x = torch.randn(5, 3, 8, 8)
    assert torch.allclose(otk.load("model.otk")(x), otk.load("fresh.otk")(x), atol=1e-3)


def test_exact_mode_erases_texts(cli):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "book", "very"]
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained("bert")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=10, **sizes)).save_pretrained("bert")
    rows = [
        f"{'very ' * n}{label} {noun},{label},user{n}" for n in range(6) for label in words[5:7] for noun in words[7:9]
    ]
    Path("train.csv").write_text("\n".join(["text,label,subject", *rows]))
    Path("new.txt").write_text("good film\nvery bad book\n")
    cli(
        "attach",
        "--config",
        "exact_text",
        "--model.network",
        "text/bert",
        "--data.root",
        "train.csv",
        "--random_features",
        32,
        "--trained_on_other_data",
    )
    assert cli("unlearn", "--subjects", "user2", "--manifest", "train.csv")["removed"] == 4
    assert [row["class"] for row in cli("predict", "--proxy", "model.otk", "--inputs", "new.txt")] == ["good", "bad"]


def test_methods_run_by_name_or_class_path_and_are_audited(cli, image_directory, checkpoint, monkeypatch):
    Path("user_method.py").write_text(
        "from otk.unlearn.methods import Method\n"
        "class ZeroHead(Method):\n"
        "    access = ('weights',)\n"
        "    def edit(self, job):\n"
        "        job.head.weight.data.zero_()\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    request = ["--data", image_directory, "--classes", "red"]
    methods = [["POURP"], ["user_method.ZeroHead"], ["BoundaryShrink", "--method.epochs", 1], ["Retrain"]]
    checkpoints = [
        cli("unlearn", "--model.weights", checkpoint, *request, "--method", *method)["checkpoint"] for method in methods
    ]
    entries = cli(
        "audit", "--original", checkpoint, "--unlearned", *checkpoints[:3], "--reference", checkpoints[3], *request
    )["models"]
    assert entries[checkpoints[0]]["figures"]["cka_original"]["value"] < 0.99  # the checkpoint includes the projection
    assert entries[checkpoints[1]]["verdict"] == "damaged"
    assert entries["reference"]["figures"]["forget_accuracy"]["value"] == 0


@pytest.mark.usefixtures("attached_proxy")
def test_audit_selects_same_samples_by_subject_as_by_file(cli, image_directory):
    files = sorted((image_directory / "train/red").iterdir())[:10]
    rows = [f"{file},{'alice' if index < 6 else 'bob'}" for index, file in enumerate(files)]
    Path("people.csv").write_text("\n".join(["file,subject", *rows]))
    by_subject = cli("audit", "--data", image_directory, "--subjects", "alice", "--manifest", "people.csv")["models"]
    assert by_subject == cli("audit", "--data", image_directory, "--samples", *files[:6])["models"]
    assert by_subject != cli("audit", "--data", image_directory, "--samples", *files)["models"]


@pytest.mark.usefixtures("attached_proxy")
@pytest.mark.parametrize(("count", "expected_type"), [(0, type(None)), (1, otk.Classifier), (2, list)])
def test_audit_passes_several_references_as_list(cli, image_directory, checkpoint, monkeypatch, count, expected_type):
    auditors = []

    def record_and_stop(auditor):
        auditors.append(auditor)
        raise otk.OTKError("stopped")

    monkeypatch.setattr(ClassificationAuditor, "create_report", record_and_stop)
    assert "stopped" in cli("audit", "--data", image_directory, *["--reference", checkpoint] * count, code=2)
    (auditor,) = auditors
    assert isinstance(auditor.reference, expected_type) and (count < 2 or len(auditor.reference) == count)
    assert auditor.ceiling is None and isinstance(auditor.unlearned["model.otk"], otk.ProxiedModel)
