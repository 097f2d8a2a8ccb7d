"""The check of the modes that use codebook tokens. It queries the edited model, with the output switch disabled."""

from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from otk.proxy.ledger import find_acknowledged
from otk.proxy.tokens import TokenProxy
from otk.unlearn.erasers.base import ErasedData, Eraser
from otk.unlearn.receipt import NO_MATCH, Check

SYNTHETIC_BASIS = "synthetic features of the erased classes"
RETAINED_PROBE_COUNT = 64


class TokenEraser[P: TokenProxy](Eraser[P]):
    """Classes are checked on synthetic features, and samples on their own. The worst result counts."""

    probe_count: ClassVar[int] = 512

    @abstractmethod
    def find_forgotten(self, after: P, features: Tensor, labels: Tensor, is_new: Tensor) -> Tensor:
        """Return, for each input that is informative, whether it counts as forgotten."""

    def find_recognized(self, proxy: P, features: Tensor, labels: Tensor) -> Tensor:
        """Return a mask of the inputs that `proxy` serves as members of their class."""
        return self.predict_classes(proxy, features) == labels

    def predict_classes(self, proxy: P, features: Tensor) -> Tensor:
        """Return the predictions through `proxy`, with the output switch disabled."""
        return torch.cat([self.model.compute_outputs(proxy, rows)[1].argmax(1) for rows in features.split(512)])

    def generate_retained_features(self, after: P, class_mask: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return synthetic features and labels of the samples that `after` retains in these classes."""
        return after.generate_synthetic_features(class_mask, count)

    def verify_erasure(self, after: P, erased: ErasedData) -> Check:
        checks, has_statistics = [], self.before.sample_index.counts > 0
        if (class_mask := erased.class_mask & has_statistics).any():
            synthetic = self.before.generate_synthetic_features(class_mask, self.probe_count)
            checks.append(self._check_inputs(SYNTHETIC_BASIS, after, *synthetic))
        if len(labels := (erased.class_mask & ~has_statistics).nonzero().flatten()):
            checks += self.check_empty_classes(after, labels)
        if len(erased.labels):
            checks.append(self._check_inputs("the samples given", after, erased.features, erased.labels, erased.is_new))
        recognized_fraction = 0.0
        if (mask := ~after.sample_index.erased_class_mask[erased.labels]).any():
            recognized_fraction = _compute_mean(self.find_recognized(after, erased.features[mask], erased.labels[mask]))
        degraded_fraction = self._compare_retained(after, after.sample_index.counts > 0, RETAINED_PROBE_COUNT)
        worst = min(checks, key=lambda check: check.forgotten, default=NO_MATCH)
        return replace(worst, retained_changed=degraded_fraction, still_recognised=recognized_fraction)

    def check_empty_classes(self, after: P, labels: Tensor) -> list[Check]:
        """Check classes without statistics: by the recorded check if they were erased, else as absent classes."""
        was_erased = self.before.sample_index.initial_counts[labels] > 0
        checks = [self._get_recorded_check(self.model.classes[label]) for label in labels[was_erased].tolist()]
        return checks if was_erased.all() else [*checks, self.check_absent_classes(after, labels[~was_erased])]

    def check_absent_classes(self, after: P, labels: Tensor) -> Check:
        """Check classes on retained features that are moved until the head predicts those classes."""
        labels = labels.repeat(-(-self.probe_count // len(labels)))
        origins = after.generate_synthetic_features(after.sample_index.counts > 0, len(labels))[0]
        features = after.codebook.move_to_classes(origins, labels, self.model.compute_head_logits)
        return self._check_inputs(SYNTHETIC_BASIS, after, features, labels)

    def measure_degradation(self, after: P, label: int) -> float:
        counts = after.sample_index.counts
        probe_count = max(8, min(2 * RETAINED_PROBE_COUNT, 8192 // int(counts.count_nonzero())))
        return self._compare_retained(after, torch.arange(len(counts)) == label, probe_count)

    def _check_inputs(
        self, basis: str, after: P, features: Tensor, labels: Tensor, is_new: Tensor | None = None
    ) -> Check:
        is_forgotten = self.find_forgotten(after, features, labels, labels >= 0 if is_new is None else is_new)
        return Check(basis, len(is_forgotten), _compute_mean(is_forgotten))

    def _compare_retained(self, after: P, class_mask: Tensor, count: int) -> float:
        synthetic = self.generate_retained_features(after, class_mask, count)
        return _compute_mean(self.find_recognized(self.before, *synthetic) & ~self.find_recognized(after, *synthetic))

    def _get_recorded_check(self, class_name: str) -> Check:
        entry = next(entry for entry in self.before.history if class_name in entry["classes_erased"])
        if entry["ok"] and entry not in find_acknowledged(self.before.history):
            return Check("a class that a later request restored", 0, 0.0)
        return Check(**entry["check"])


def _compute_mean(mask: Tensor) -> float:
    return float(mask.double().mean()) if len(mask) else 0.0
