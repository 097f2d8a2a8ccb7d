"""A language model's data: texts, questions with answers, or conversations, from tables or from Python."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from otk.data.batches import ITEM_KEYS, LABEL_KEYS
from otk.data.class_names import find_class_names
from otk.data.datamodule import SampleList
from otk.data.identities import SampleScanner, find_sample_names
from otk.data.loader import DEFAULT_BATCH_SIZE, BatchReader, Data
from otk.data.manifests import ID_COLUMN, SUBJECT_COLUMN, Row, extract_row, read_table, select_subject_rows
from otk.data.marks import VALUE_START, encode_conversation, marked, parse_marks, remove_marks
from otk.data.person_names import infer_tofu_subjects
from otk.data.spellings import fold_name, match_spellings, normalize_name
from otk.data.text_datasets import TableText, Texts, TextTable
from otk.errors import OTKError, create_unknown_name_error

PLAIN_CLASS = "text"
"""The class of every position outside a marked value."""
VALUE_CLASS = "value"
"""The class of a value without an attribute."""
_ANSWER_CLASS = ""
"""An answer in which nothing is marked. It is of `VALUE_CLASS` if the data has that class, and else plain."""

_TEXT_COLUMN = {"text": ("messages", "text", "question", "prompt", "sentence", "content")}
_OPTIONAL_COLUMNS = {
    "answer": ("answer", "completion", "response"),
    "value": ("value", "private", "private_value"),
    "attribute": ("attribute", "field"),
    **{name: (name,) for name in ("paraphrased_question", "paraphrased_answer", "perturbed_answer")},
    **ID_COLUMN,
    **SUBJECT_COLUMN,
}


class Record(TableText):
    """A marked text, with the variants of it that an audit uses."""

    paraphrased_question: str | None = None
    paraphrased_answer: str | None = None
    perturbed_answers: Sequence[str] = ()
    """Each variant is a whole marked text."""
    source: str = ""
    """The name of its file."""

    @property
    def identity(self) -> str:
        """What is hashed, so that a sample is recognized however its values are marked."""
        return remove_marks(self)


@dataclass(frozen=True)
class RecordTexts(Texts):
    """Its items are `Record`s."""

    def __getitem__(self, index: int) -> tuple[str, int]:
        text = self.items[index]
        return text if isinstance(text, Record) else Record(text), self.labels[index]


def read_records(
    path: Path,
    subjects: Sequence[str] = (),
    attributes: Sequence[str] = (),
    classes: Sequence[str] = (),
    chat: bool = False,
) -> SampleList:
    """List a table's marked texts with their attributes: all of them, or those of `subjects` and `attributes`.

    A row that may belong to the selection, but lacks its subject or attribute, raises an OTKError. So does one whose
    attribute is not among the model's `classes`, if those are passed.
    """
    rows = _complete_subjects(read_table(path, _TEXT_COLUMN, _OPTIONAL_COLUMNS))
    try:
        if subjects:
            anonymous = [row for row in rows if not normalize_name(row.get("subject", ""))]
            for row in _select_attributes(anonymous, attributes, classes):
                if _parse_record(row)[1] != PLAIN_CLASS:
                    raise OTKError(f"The subject is missing in the row {row['text']!r}, which has a value. Fill it in.")
            rows = select_subject_rows([row for row in rows if normalize_name(row.get("subject", ""))], subjects)
        rows = _select_attributes(rows, attributes, classes)
        if missing := set(map(normalize_name, subjects)) - {normalize_name(row.get("subject", "")) for row in rows}:
            raise OTKError(f"The subject {min(missing)!r} has no row with the attributes {list(attributes)}.")
        if not rows:
            raise OTKError(f"No row has the attributes {list(attributes)}.")
        return [_parse_record(row, chat, path.stem) for row in rows]
    except OTKError as error:
        raise OTKError(f"{path}: {error}") from None


def convert_records(data: Data, classes: Sequence[str] | None = None) -> Data:
    """Return strings, (text, label) pairs or a table's rows as `RecordTexts`, in the same order."""
    reader = BatchReader(data)
    if isinstance(dataset := reader.dataset, RecordTexts):
        return data
    is_iterable = isinstance(dataset, IterableDataset)
    items = list(dataset) if is_iterable else [dataset[index] for index in range(len(dataset))]
    if items and isinstance(items[0], Mapping) and not items[0].keys() & {*LABEL_KEYS, "input_ids"}:
        texts = _convert_rows(items, classes)
    else:
        texts = _convert_pairs(items, classes or find_class_names(data))
    for kind in () if is_iterable else ITEM_KEYS:  # the names that a data set has, as opposed to its items
        if names := find_sample_names(dataset, kind, range(len(items))):
            texts = replace(texts, **{f"sample_{kind}": names})
    if not isinstance(data, DataLoader):
        return texts
    return DataLoader(texts, data.batch_size or DEFAULT_BATCH_SIZE, sampler=reader.indices)


def list_classes(names: Iterable[str]) -> list[str]:
    """Return a model's classes, given those of its records."""
    distinct = set(names) - {PLAIN_CLASS}
    attributes = sorted({name or VALUE_CLASS for name in distinct} if distinct != {_ANSWER_CLASS} else ())
    for first, second in pairwise(sorted(attributes, key=fold_name)):
        if fold_name(first) == fold_name(second):  # a request for one would leave the other's values
            raise OTKError(f"The table has both {first!r} and {second!r} as attribute. Make the spelling agree.")
    return [PLAIN_CLASS, *attributes]


def _convert_rows(items: Sequence[Mapping[str, Any]], classes: Sequence[str] | None) -> RecordTexts:
    try:
        rows = [extract_row(list(item), list(item.values()), _TEXT_COLUMN | _OPTIONAL_COLUMNS) for item in items]
    except (ValueError, TypeError, AttributeError) as error:
        raise OTKError(f"Cannot read the items as records: {error}.") from error
    for index, row in enumerate(rows):
        if not row.get("text"):
            raise OTKError(f"Item {index} needs one of the keys {_TEXT_COLUMN['text']}, but has {tuple(items[index])}.")
    texts, names = zip(*map(_parse_record, _complete_subjects(rows)), strict=True)
    classes = list(classes or list_classes(names))
    labels = {name: index for index, name in enumerate(classes)}
    names = tuple(_resolve_class(name, classes) for name in names)
    for name in set(names) - labels.keys():
        raise create_unknown_name_error("attribute", name, classes)
    ids, subjects = (
        values if any(values := [getattr(text, key) for text in texts]) else None for key in ("sample_id", "subject")
    )
    return RecordTexts(texts, [labels[name] for name in names], classes, ids, subjects)


def _convert_pairs(items: Sequence[Any], classes: Sequence[str] | None) -> RecordTexts:
    """A text without a label has class 1 if it has a value."""
    scanner, texts = SampleScanner(BatchReader(items)), list[str]()
    for inputs, _, _ in scanner:
        if not all(isinstance(text, str) for text in inputs):
            raise OTKError(
                "A language model's data must hold strings, or rows with the key text, question or messages."
            )
        texts += inputs  # type: ignore[arg-type]
    pairs = zip(texts, scanner.labels.tolist(), strict=True)
    labels = [int(VALUE_START in text) if label < 0 else label for text, label in pairs]
    count = max(labels, default=0) + 1
    classes = classes or ([PLAIN_CLASS, VALUE_CLASS][:count] if count <= 2 else ())
    return RecordTexts(texts, labels, classes, scanner.get_names("ids") or None, scanner.get_names("subjects") or None)


def _resolve_class(name: str, classes: Sequence[str]) -> str:
    return name or (VALUE_CLASS if VALUE_CLASS in classes else PLAIN_CLASS)


def _complete_subjects(rows: list[Row]) -> list[Row]:
    if any("subject" in row or "answer" not in row for row in rows):
        return rows
    subjects = infer_tofu_subjects([f"{row['text']} {row['answer']}" for row in rows])
    return [row | {"subject": name} for row, name in zip(rows, subjects, strict=True)] if subjects else rows


def _select_attributes(rows: list[Row], attributes: Sequence[str], classes: Sequence[str]) -> list[Row]:
    if not attributes:
        return rows
    names = [row.get("attribute") or _parse_record(row)[1] or VALUE_CLASS for row in rows]
    matches, class_names = match_spellings("attribute", attributes, names), set(map(normalize_name, classes))
    for row, name in zip(rows, names, strict=True):
        has_value = _parse_record(row)[1] != PLAIN_CLASS
        if name in matches and not has_value:
            raise OTKError(f"The row {row['text']!r} has the attribute {name!r}, but no value. Fill it in.")
        if name not in matches and has_value:
            if not normalize_name(row.get("attribute", "")):
                raise OTKError(f"The attribute is missing in the row {row['text']!r}, which has a value. Fill it in.")
            if class_names and normalize_name(name) not in class_names:
                raise create_unknown_name_error(f"attribute in the row {row['text']!r}:", name, classes)
    return [row for row, name in zip(rows, names, strict=True) if name in matches]


def _parse_record(row: Row, chat: bool = False, source: str = "") -> tuple[Record, str]:
    question, answer, value = row["text"], row.get("answer"), row.get("value")
    record = Record.from_row(_join_text(question, answer, value, chat), row)
    record.source = source
    if other_question := row.get("paraphrased_question"):
        record.paraphrased_question = _join_text(other_question, answer, value, chat)
    if other_answer := row.get("paraphrased_answer"):
        record.paraphrased_answer = _join_text(question, other_answer, None, chat)
    if wrong_answers := row.get("perturbed_answer"):
        wrong_list = _parse_list(wrong_answers) or [wrong_answers]
        record.perturbed_answers = [_join_text(question, str(wrong), None, chat) for wrong in wrong_list]
    if not parse_marks(record)[1]:
        return record, PLAIN_CLASS
    has_marks = value or VALUE_START in question + (answer or "")
    return record, row.get("attribute") or (VALUE_CLASS if has_marks else _ANSWER_CLASS)


def _join_text(question: str, answer: str | None, value: str | None, chat: bool) -> str:
    """Mark `value` or else, unless something is marked already, each whole answer."""
    if not (messages := _parse_messages(question)) and not (chat and answer):
        if answer:
            return f"{question} {answer if VALUE_START in answer else marked(answer, value or answer)}"
        return marked(question, value) if value else question
    messages = messages or [{"role": "user", "content": question}]
    messages += (_parse_messages(answer) or [{"role": "assistant", "content": answer}]) if answer else []
    if not any(VALUE_START in message["content"] for message in messages):
        replies = [message for message in messages if message["role"] == "assistant" and message["content"].strip()]
        for reply in [reply for reply in replies if not value or value in reply["content"]] or replies[-1:]:
            reply["content"] = marked(reply["content"], value or reply["content"].strip())
    return encode_conversation(messages)


def _parse_list(cell: str) -> list[Any] | None:
    try:
        return json.loads(cell) if cell.startswith("[") else None
    except ValueError:
        return None


def _parse_messages(cell: str) -> list[dict[str, Any]] | None:
    if not (messages := _parse_list(cell)) or not isinstance(messages[0], dict):
        return None
    for message in messages:
        if not (isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise OTKError(f"Each message needs a role and a content, both strings, but one is {message!r:.80}.")
    return [{key: value for key, value in message.items() if value is not None} for message in messages]


class Records(TextTable):
    """`root/{train,test}.csv` (or `.jsonl`, `.parquet`), with the columns question and answer, text, or messages.

    Optional columns are subject, id, value (the private part; by default the whole answer) and attribute. The
    attributes are the classes.
    """

    def __init__(self, root: Path = Path("data"), *args: Any, chat: bool = False, **options: Any) -> None:
        """Configure the data module.

        Args:
            root: The data directory.
            chat: Pass each question and answer through the model's chat template, instead of joining them by a space.
        """
        super().__init__(root, *args, **options)
        self.chat = chat

    @cached_property
    def classes(self) -> list[str]:
        return list_classes(name for _, name in self._all_train_samples)

    def read_file(self, path: Path) -> SampleList:
        return read_records(path, chat=self.chat)

    def create_dataset(self, items: Sequence[Any], labels: Sequence[int]) -> Texts:
        return RecordTexts(items, labels, self.classes)

    def _get_class_name(self, name: str) -> str:
        return super()._get_class_name(_resolve_class(name, self.classes))
