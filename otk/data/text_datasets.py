"""Labeled texts from CSV or JSON Lines."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from torch.utils.data import Dataset

from otk.data.datamodule import LabelledData, SampleList, Split
from otk.data.manifests import ID_COLUMN, SUBJECT_COLUMN, TEXT_COLUMN, Row, read_table
from otk.errors import OTKError


@dataclass(frozen=True)
class Texts(Dataset[tuple[str, int]]):
    """Labeled texts."""

    items: Sequence[str]
    labels: Sequence[int]
    classes: Sequence[str]
    sample_ids: Sequence[str | None] | None = None
    sample_subjects: Sequence[str | None] | None = None
    has_exact_labels: ClassVar[bool] = True

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> tuple[str, int]:
        return str(self.items[index]), self.labels[index]


class TableText(str):
    """A text that knows the id and the subject of its row."""

    sample_id: str | None = None
    subject: str | None = None

    @classmethod
    def from_row(cls, text: str, row: Row) -> Self:
        """Attach the columns id and subject of `row` to `text`."""
        table_text = cls(text)
        table_text.sample_id, table_text.subject = row.get("id"), row.get("subject")
        return table_text


class TextTable(LabelledData):
    """`root/{train,val,test}.csv` (or `.jsonl`, `.parquet`) or one such file for every split.

    The columns are text and label, and optionally id and subject.
    """

    labels_may_be_indices = True

    def identify_samples(self, items: Sequence[Any]) -> tuple[list[str | None], list[str | None]]:
        if self.manifest:
            raise OTKError("`manifest` is for images. Give the table of texts a column subject instead.")
        return [getattr(item, "sample_id", None) for item in items], [getattr(item, "subject", None) for item in items]

    def list_samples(self, split: Split) -> SampleList:
        candidates = [self.root, *(self.root / f"{split}{suffix}" for suffix in (".csv", ".tsv", ".jsonl", ".parquet"))]
        path = next(filter(Path.is_file, candidates), None)
        if path is None and split == "train":
            raise OTKError(f"There is no train.csv or train.jsonl in {self.root}.")
        return self.read_file(path) if path else []

    def read_file(self, path: Path) -> SampleList:
        """List the samples of the table at `path`."""
        rows = read_table(path, TEXT_COLUMN | {"label": ("label", "class", "category")}, ID_COLUMN | SUBJECT_COLUMN)
        return [(TableText.from_row(row["text"], row), row["label"]) for row in rows]

    def create_dataset(self, items: Sequence[Any], labels: Sequence[int]) -> Texts:
        return Texts(items, labels, self.classes)
