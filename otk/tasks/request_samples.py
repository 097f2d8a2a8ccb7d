"""A forget set as names and files, from which `Task.read_samples` reads the samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from otk.errors import OTKError


@dataclass(frozen=True)
class ForgetSet:
    """The forget set.

    Args:
        classes: Class names or indices. Methods and audits also take groups within a superclass.
        samples: Images, directories of images, or lists of files (text, CSV or JSON Lines).
        manifest: CSV or JSON Lines with the columns file and subject.
        subjects: People or other sources. Selects all of their samples, or with a manifest their files in it.
        attributes: For a language model, select only these attributes of the samples or subjects.
        ids: The ids of samples. An image's id is its path relative to the data directory.
    """

    classes: Sequence[str | int] = ()
    samples: Sequence[Path] = ()
    manifest: Path | None = None
    subjects: Sequence[str] = ()
    attributes: Sequence[str] = ()
    ids: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.manifest is not None and not self.subjects:
            raise OTKError("--manifest requires --subjects.")
        if self.attributes and (self.ids or not self.has_samples):
            raise OTKError("--attributes narrows --samples or --manifest. Select a whole attribute with --classes.")

    @property
    def has_samples(self) -> bool:
        """Whether it names files or texts."""
        return bool(self.samples or self.manifest)
