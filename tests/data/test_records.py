"""Selecting the records of a request."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from file_writers import write_table

from otk import OTKError, data
from otk.cli.resolvers import read_unlabeled
from otk.tasks.request_samples import ForgetSet

LANGUAGE_SPEC = SimpleNamespace(task="language", takes_text=True, classes=["text", "city", "password", "phone"])


def write_records(*changes, name="records.jsonl"):
    rows = [
        {"question": "Q", "answer": str(index), "attribute": "phone", "subject": "Al Li"} | change
        for index, change in enumerate(changes)
    ]
    return write_table("\n".join(map(json.dumps, rows)), name)


def test_records_are_selected_under_every_equivalent_spelling():
    manifest = write_records(
        {},
        {"subject": "Al\xa0 Li"},
        {"attribute": "pho\u200bne"},
        {"attribute": "city"},
        {"subject": "Bo", "attribute": None},
        {"subject": None, "attribute": "city"},
        {"subject": None, "attribute": None, "answer": None},
    )
    forget_set = ForgetSet(manifest=manifest, subjects=["Al Li"], attributes=["phone"])
    assert read_unlabeled(LANGUAGE_SPEC, forget_set).items == ["Q ⟦0⟧", "Q ⟦1⟧", "Q ⟦2⟧"]


@pytest.mark.parametrize(
    ("change", "subjects", "attributes", "message"),
    [
        ({"subject": None}, ["Al Li"], [], "subject is missing"),
        ({"subject": "\u200b"}, ["Al Li"], ["phone"], "subject is missing"),
        ({"subject": "al li"}, ["Al Li"], [], "both 'Al Li' and 'al li'"),
        ({"attribute": ""}, ["Al Li"], ["phone"], "attribute is missing"),
        ({"attribute": "Phone"}, ["Al Li"], ["phone"], "both 'phone' and 'Phone'"),
        ({"attribute": "phnoe"}, ["Al Li"], ["phone"], "'phnoe'. Did you mean 'phone'"),
        ({"answer": None}, ["Al Li"], ["phone"], "but no value"),
        ({"subject": "Bo", "attribute": "city"}, ["Al Li", "Bo"], ["phone"], "'Bo' has no row"),
        ({"subject": "Bo", "attribute": "city"}, ["Al Li"], ["phone", "city"], "has the attribute 'city'"),
    ],
)
def test_records_that_would_be_dropped_raise(change, subjects, attributes, message):
    with pytest.raises(OTKError, match=message):
        read_unlabeled(LANGUAGE_SPEC, ForgetSet((), (), write_records({}, change), subjects, attributes))


def test_each_table_needs_one_requested_attribute():
    tables = [write_records({}, name="a.jsonl"), write_records({"attribute": "city", "answer": "Rome"}, name="b.jsonl")]
    forget_set = ForgetSet(samples=tables, attributes=["phone", "city"])
    assert read_unlabeled(LANGUAGE_SPEC, forget_set).items == ["Q ⟦0⟧", "Q ⟦Rome⟧"]
    with pytest.raises(OTKError, match=r"b\.jsonl: No row"):
        read_unlabeled(LANGUAGE_SPEC, ForgetSet(samples=tables, attributes=["phone"]))


def test_two_spellings_of_training_attribute_raise():
    Path("train.csv").write_text("question,answer,attribute\nA?,1,Phone\nB?,2,pin\nC?,3,phone\n")
    with pytest.raises(OTKError, match="both 'Phone' and 'phone'"):
        data.Records("train.csv").dataset("train")
