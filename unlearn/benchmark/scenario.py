"""The requests of a benchmark."""

import random
from dataclasses import dataclass, field, replace
from typing import Self

import torch

from otk.data import LabelledData
from otk.errors import OTKError, create_unknown_name_error


@dataclass(frozen=True)
class Scenario:
    """One kind of request.

    Args:
        classes: Classes, or groups within a superclass.
        subjects: Instead of classes, all samples of these subjects.
        tune_on: Other classes, groups or subjects, on which each method's settings are tuned first.
        share: Instead of classes, this fraction of the training samples at random. Tuning uses another seed.
        draw: Instead of named classes, this many at random, and one more for tuning.
        sequential: Erase one class per request, and record the accuracy after each.
    """

    classes: list[str] = field(default_factory=list)
    tune_on: list[str] = field(default_factory=list)
    share: float = 0.0
    sequential: bool = False
    draw: int = 0
    subjects: list[str] = field(default_factory=list)

    def resolve_classes(self, data: LabelledData) -> Self:
        """Return the scenario with its random classes drawn, and validate it before any training."""
        if self.subjects:
            if self.classes or self.share or self.draw or self.sequential or set(self.subjects) & set(self.tune_on):
                raise OTKError(f"{self} has `subjects`, which combine only with other subjects in `tune_on`.")
            _find_subjects(data, self.subjects + self.tune_on)
            return self
        if self.draw:
            if self.classes or not 0 < self.draw < len(data.classes):
                raise OTKError(f"draw={self.draw} must be in [1, {len(data.classes) - 1}], and excludes `classes`.")
            tuning_class, *classes = random.Random(0).sample(data.classes, self.draw + 1)
            return replace(self, classes=classes, tune_on=[tuning_class], draw=0).resolve_classes(data)
        if bool(self.classes) == bool(self.share) or not 0 <= self.share < 1 or (self.sequential and self.share):
            raise OTKError(f"{self} needs either `classes`, or a `share` in (0, 1) without `sequential`.")
        if overlap := set(self.classes) & set(self.tune_on):
            raise OTKError(f"`tune_on` contains {overlap.pop()!r}, which is also reported in `classes`.")
        data.find_indices(self.classes + self.tune_on)
        if self.sequential and not set(self.classes) < set(data.classes):
            raise OTKError(f"With `sequential`, classes={self.classes} must be a proper subset of the data's classes.")
        return self

    @property
    def title(self) -> str:
        if self.share:
            return f"{100 * self.share:g} % of the samples"
        return (
            f"{len(self.classes)} classes in sequence" if self.sequential else ", ".join(self.classes + self.subjects)
        )

    def get_forget_indices(self, data: LabelledData, seed: int) -> list[int]:
        """Return the indices of the forget set in the training data."""
        if self.subjects:
            return _find_subjects(data, self.subjects)
        if not self.share:
            return data.find_indices(self.classes)
        count = len(data.dataset("train"))
        order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
        return sorted(order[: max(1, round(self.share * count))].tolist())

    def get_tuning_indices(self, data: LabelledData) -> list[int]:
        """Return the indices of the forget set for tuning. If it is empty, the settings are not tuned."""
        if self.subjects:
            return _find_subjects(data, self.tune_on)
        return self.get_forget_indices(data, 2**31) if self.share else data.find_indices(self.tune_on)


def _find_subjects(data: LabelledData, names: list[str]) -> list[int]:
    subjects = data.dataset("train").sample_subjects or []
    for name in set(names) - set(subjects):
        raise create_unknown_name_error("subject in the training data:", name, set(subjects) - {None})
    return [index for index, subject in enumerate(subjects) if subject in names]
