"""`otk demo`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import otk
from otk.cli.formatting import Report, create_receipt_report, create_table
from otk.data import Digits
from otk.data.datamodule import SampleList, Split
from otk.utilities.trainer import create_trainer

_NOISE_STD, _USER_COUNT, _USER = 90, 12, "user-3"
_COLUMNS = {
    "test_accuracy": "accuracy on other digits",
    "head_recovery": "attack on the digit",
    "calibrated_auc": "attack on the user",
}


class _NoisyDigits(Digits):
    """A network memorizes these, as larger networks do real data."""

    def list_samples(self, split: Split) -> SampleList:
        random = np.random.default_rng(len(split))
        samples = super().list_samples(split)
        return [(np.clip(random.normal(image, _NOISE_STD), 0, 255).astype(np.uint8), name) for image, name in samples]


def run_demo(out: Path = Path("otk-demo"), digit: int = 7) -> Report:
    """Train on handwritten digits, then erase, purge and audit a class and one user's samples, offline.

    Args:
        out: The directory for the model, its proxy and the report.
        digit: The class to erase.
    """
    print(f"Training on scikit-learn's digits with added noise, then removing the {digit} and {_USER}...")
    data = _NoisyDigits(batch_size=100)
    spec = otk.NetworkSpec("small_cnn", options={"width": 16}, classes=data.classes, image_size=8)
    original: Any = otk.Classifier(spec, otk.Training(lr=0.01))
    data.preprocessing = original.spec.preprocessing
    torch.manual_seed(0)
    trainer = create_trainer(accelerator="cpu", max_epochs=20, limit_val_batches=0, enable_progress_bar=False)
    trainer.fit(original, datamodule=data)
    trainer.save_checkpoint(out / "model.ckpt", weights_only=True)

    train_data, test_data = data.dataset("train"), data.dataset("test")
    subjects = [f"user-{index * _USER_COUNT // len(train_data)}" for index in range(len(train_data))]
    model = otk.attach(original, data, subjects=subjects, spec=replace(original.spec, weights=out / "model.ckpt"))
    receipts = [otk.forget(model, classes=[digit]), otk.forget(model, subjects=[_USER])]
    blocked = model.with_proxy(model.proxy)
    receipts.append(otk.purge(model, data, trainer={"enable_progress_bar": False}))
    otk.save(model, out / "model.otk", overwrite=True)

    print("Retraining twice without them, for the audit...")
    options: dict[str, Any] = {"train_data": train_data, "test_data": test_data, "cache": out / "references"}
    samples = [index for index, subject in enumerate(subjects) if subject == _USER]
    models = {"purged": model, "blocked": blocked}
    report = otk.audit(original, models, classes=[digit], samples=samples, retrain=True, **options)
    rows = [
        [name, *(f"{report[name].figures[key].value:.2f}" for key in _COLUMNS), report[name].verdict]
        for name in ("original", "blocked", "purged", "reference")
    ]
    view = [part for receipt in receipts for part in (*create_receipt_report(receipt).view, "\n")]
    view += [
        create_table(["", *_COLUMNS.values(), "verdict"], rows),
        "An attack's AUC is 0.5 by chance, and at most 1.",
    ]
    view.append(f"\nThe full report is in {report.save(out)}")
    values = {"receipt": receipts[0].to_dict(), "purge": receipts[-1].to_dict(), "audit": report.to_dict()}
    return Report(values, view, receipts[-1].ok)
