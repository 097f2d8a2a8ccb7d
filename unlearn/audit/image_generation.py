"""Audit an image generator with an independently trained classifier."""

__lazy_modules__ = ["torchvision.utils"]

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional.image import peak_signal_noise_ratio
from torchvision.utils import make_grid

from otk.data.batches import require_labels
from otk.data.class_names import find_class_names
from otk.data.loader import BatchReader, Data
from otk.errors import OTKError
from otk.networks.image_classifiers import small_cnn
from otk.tasks.classifier import Classifier
from otk.tasks.image_generation import ImageGeneration
from otk.tasks.training import Training, unwrap_network
from otk.unlearn.audit.base import Auditor
from otk.unlearn.audit.intervals import Estimate, Estimates
from otk.unlearn.audit.report import ORIGINAL, AuditReport, ReportFormatter, decide_output_verdict
from otk.unlearn.audit.verdict import Decision
from otk.unlearn.methods.job import sample_indices
from otk.unlearn.request import Classes
from otk.utilities.devices import CPU
from otk.utilities.precision import cast_to_module
from otk.utilities.trainer import create_trainer, select_devices

_BATCH_SIZE, _GRID_COLUMN_COUNT, _GRID_CELL_SIZE, _MAX_RECOGNITION_RATE = 64, 12, 64, 0.05
_JUDGE_BATCH_SIZE = 32


def audit_generator(
    original: Any,
    unlearned: Any,
    reference: Any = None,
    *,
    train_data: Data,
    test_data: Data,
    classes: Classes | None = None,
    judge: nn.Module | None = None,
    samples_drawn: int = 512,
) -> AuditReport:
    """Measure how often reconstructions and samples are recognized, and render grids with one row per model.

    Args:
        original: The `Autoencoder` before unlearning.
        unlearned: One model, proxied or not, or several by name.
        reference: A generator that was trained without the erased classes.
        train_data: The original's training images, with their labels.
        test_data: Held-out images.
        classes: The erased classes. Default: those that the proxied models have erased.
        judge: A classifier of these images. Default: `train_evaluation_classifier(train_data)`.
        samples_drawn: The number of images that each model samples from its prior, if it has one.
    """
    arguments = original, unlearned, reference, train_data, test_data, classes
    return ImageGenerationAuditor(*arguments, classifier=judge, sample_count=samples_drawn).create_report()


@dataclass
class ImageGenerationAuditor(Auditor):
    """See `otk.audit_generator`."""

    task_type = ImageGeneration
    classifier: nn.Module | None = None
    sample_count: int = 512

    @torch.no_grad()
    def compute_metrics(self) -> dict[str, Estimates]:
        if self.samples is not None:
            raise OTKError("A generator is audited by class. Pass `classes` instead of `samples`.")
        images, labels = _load_images(self.test_data)
        self.class_names = find_class_names(self.train_data) or [str(index) for index in range(int(labels.max()) + 1)]
        erased_classes = torch.tensor(self.resolve_erased_classes(self.class_names))
        if (erased := torch.isin(labels, erased_classes)).all() or not erased.any():
            raise OTKError("`test_data` must hold images of both the erased and the retained classes.")
        classifier = self.classifier or train_evaluation_classifier(self.train_data, device=self.device)
        low, high = map(float, images.aminmax())

        def estimate_recognition(outputs: Tensor) -> Estimates:
            is_correct = _run_model(classifier, outputs).argmax(1) == labels
            subsets = {"erased_recognised": is_correct[erased], "others_recognised": is_correct[~erased]}
            return {key: Estimate.from_proportion(outcomes) for key, outcomes in subsets.items()}

        results, reconstructions, samples, masks = {"real pictures": estimate_recognition(images)}, [images], [], []
        for name, model in self.models.items():
            model = unwrap_network(model).eval()
            reconstructions.append(outputs := _run_model(model, images).clamp(low, high))
            psnr = float(peak_signal_noise_ratio(outputs[~erased], images[~erased], high - low, dim=(1, 2, 3)))
            results[name] = estimate_recognition(outputs) | {"others_psnr": Estimate(psnr)}
            results[name]["erased_in_samples"] = Estimate(note="no samples")
            if self.sample_count and unwrap_network(self.original).has_prior:
                with torch.random.fork_rng():
                    torch.manual_seed(0)
                    batches = [model.sample(_BATCH_SIZE).cpu() for _ in range(0, self.sample_count, _BATCH_SIZE)]
                samples.append(torch.cat(batches).float().clamp(low, high))
                masks.append(torch.isin(_run_model(classifier, samples[-1]).argmax(1), erased_classes))
                results[name]["erased_in_samples"] = Estimate.from_proportion(masks[-1])
        grids = {"reconstructions": _create_grid(reconstructions, erased, low, high)}
        grids |= {"samples": _create_grid(samples, masks[0], low, high)} if samples else {}
        self.formatter = ReportFormatter(images=grids)
        return results

    def decide_verdict(self, name: str, metrics: Mapping[str, Estimates]) -> Decision:
        max_rate = max(_MAX_RECOGNITION_RATE, 1 / len(self.class_names))
        return decide_output_verdict(
            metrics[name]["erased_recognised"], metrics[ORIGINAL]["erased_recognised"], max_rate
        )


def train_evaluation_classifier(train_data: Data, steps: int = 600, device: torch.device = CPU) -> nn.Module:
    """Train a small CNN on the real images and on low-pass filtered copies, which resemble reconstructions."""
    if len(indices := (reader := BatchReader(train_data)).indices or ()) > (count := steps * _JUDGE_BATCH_SIZE):
        train_data = reader.create_subset_loader(sample_indices(torch.arange(len(indices)), count).tolist())
    images, labels = _load_images(train_data)
    filtered = F.interpolate(F.avg_pool2d(images, 2), images.shape[2:], mode="bilinear")
    data = DataLoader(
        TensorDataset(torch.cat([images, filtered]), labels.repeat(2)), _JUDGE_BATCH_SIZE, shuffle=True, drop_last=True
    )
    with torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(0)
        model = Classifier(small_cnn(int(labels.max()) + 1, 16, images.shape[1]), Training(lr=0.005))
        model.to(memory_format=torch.channels_last)
        create_trainer(**select_devices(device), max_steps=steps, limit_val_batches=0).fit(model, data)
    return model.to(device, memory_format=torch.contiguous_format).eval()


def _load_images(data: Data) -> tuple[Tensor, Tensor]:
    images, labels = zip(
        *((inputs, require_labels(labels, inputs)) for inputs, labels in BatchReader(data)), strict=True
    )
    return torch.cat(images), torch.cat(labels)


def _run_model(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model(cast_to_module(batch, model)).float() for batch in images.split(_BATCH_SIZE)]).cpu()


def _create_grid(rows: list[Tensor], erased_mask: Tensor, low: float, high: float) -> Tensor:
    """Fill up to half of the columns with erased images, and the rest with evenly spaced retained images."""
    erased, retained = erased_mask.nonzero().flatten(), (~erased_mask).nonzero().flatten()
    half = _GRID_COLUMN_COUNT // 2
    indices = torch.cat([erased[:half], retained[:: max(1, len(retained) // half)]])[:_GRID_COLUMN_COUNT]
    cells = (torch.cat([row[indices] for row in rows]) - low) / (high - low)
    cells = F.interpolate(cells, scale_factor=max(1, _GRID_CELL_SIZE // cells.shape[-1]))
    return make_grid(cells, len(indices), pad_value=1)
