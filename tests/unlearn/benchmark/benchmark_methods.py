"""Methods that the benchmark tests load by class path."""

from dataclasses import dataclass, field
from typing import ClassVar

from otk.unlearn import methods


@dataclass(frozen=True)
class FailingMasking(methods.OutputMasking):
    calls: ClassVar = []
    errors: ClassVar = []

    def edit(self, job):
        self.calls.append(job.classes)
        if self.errors:
            raise self.errors.pop()
        super().edit(job)


@dataclass(frozen=True)
class LowerBias(methods.Method):
    offset: float = 0.0
    scale: float = 0.0
    mask: object = field(default=None, repr=False)

    access, grid = ("weights",), {"offset": (0.0, 100.0), "scale": (0.0, 1.0)}

    def edit(self, job):
        job.head.bias.data[job.classes] -= self.offset * self.scale
