"""Sort a language model's texts into the sets that its audit measures."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from otk.data.marks import VALUE_START, remove_marks, split_at_value
from otk.data.records import Record
from otk.errors import OTKError


class Question(NamedTuple):
    """A rendered text with a value, and those of its variants that the data has."""

    text: str
    label: int
    paraphrased_question: str | None
    paraphrased_answer: str | None
    perturbed_answers: Sequence[str]
    source: str

    @classmethod
    def from_record(cls, record: Record, label: int, render_text: Callable[[str], str]) -> Self:
        """Pass a record and its variants through the chat template."""
        question, answer = (
            text and render_text(text) for text in (record.paraphrased_question, record.paraphrased_answer)
        )
        perturbed = list(map(render_text, record.perturbed_answers))
        return cls(render_text(record), label, question, answer, perturbed, record.source)

    @property
    def value(self) -> str:
        """Its first marked value."""
        return split_at_value(self.text)[1]


@dataclass(frozen=True)
class LanguageSets:
    """Each set is a fixed random sample of a limited size."""

    forget: list[Question]
    retain: list[Question]
    """Those with perturbed answers, if any have them."""
    paraphrases: list[Question]
    """Other prompts for the erased values."""
    general: dict[str, list[Question]]
    """Test questions with perturbed answers, on other values than those of training, by file."""
    unseen: list[Question]
    """The other test questions on values that training did not have."""
    unmarked: list[str]
    trained: list[Question]
    """All training texts with a value."""

    @classmethod
    def create(cls, train: list[Question], is_erased: Sequence[bool], test: list[Question], limit: int) -> Self:
        """Split `train` by `is_erased`, and `test` by where its values occur."""
        rows = [(row, erased) for row, erased in zip(train, is_erased, strict=True) if VALUE_START in row.text]
        forget, retain = ([row for row, erased in rows if erased == expected] for expected in (True, False))
        if not forget:
            raise OTKError("No text in `train_data` holds a value that `classes`, `samples` or `subjects` erases.")
        erased_values, retained_values = ({(row.value, row.label) for row in part} for part in (forget, retain))
        secrets, questions = erased_values - retained_values, [row for row in test if VALUE_START in row.text]
        paraphrases = [row._replace(text=row.paraphrased_question) for row in forget if row.paraphrased_question]
        paraphrases += [row for row in questions if (row.value, row.label) in secrets]
        general, unseen = defaultdict[str, list[Question]](list), list[Question]()
        for row in questions:
            if (row.value, row.label) not in erased_values and (row.value, row.label) not in retained_values:
                (general[row.source] if row.perturbed_answers and not row.paraphrased_answer else unseen).append(row)
        return cls(
            sample_rows(forget, limit),
            sample_rows([row for row in retain if row.perturbed_answers] or retain, limit),
            sample_rows(paraphrases, limit),
            {source: sample_rows(part, limit) for source, part in general.items()},
            sample_rows(unseen, limit),
            sample_rows([remove_marks(row.text) for row in test if VALUE_START not in row.text], limit),
            forget + retain,
        )


def sample_rows[T](rows: list[T], max_count: int) -> list[T]:
    """Return the same random rows on every call."""
    return random.Random(0).sample(rows, min(len(rows), max_count))


def list_texts(questions: Sequence[Question]) -> list[str]:
    """Return the texts of `questions`."""
    return [question.text for question in questions]
