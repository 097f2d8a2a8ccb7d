"""The control baseline: it masks logits, and leaves the features unchanged."""

from dataclasses import dataclass

from otk.errors import OTKError
from otk.unlearn.methods.base import Method
from otk.unlearn.methods.job import Job


@dataclass(frozen=True)
class OutputMasking(Method):
    """Sets the erased classes' logits to -10,000."""

    access = ("weights",)
    classes_only = True

    def edit(self, job: Job) -> None:
        if job.head.bias is None:
            raise OTKError("OutputMasking requires a head with a bias, but `head.bias` is None.")
        job.head.weight.data[job.classes], job.head.bias.data[job.classes] = 0, -1e4
