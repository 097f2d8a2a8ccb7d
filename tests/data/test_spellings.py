"""Matching requested subjects against their spellings in a manifest."""

import re

import pytest
from file_writers import write_images, write_table

from otk import OTKError
from otk.data.manifests import read_subjects


def write_manifest(*subjects):
    files = write_images(*(f"{index}.png" for index in range(len(subjects))))
    return write_table(
        "file,subject\n" + "".join(f"{file},{subject}\n" for file, subject in zip(files, subjects, strict=True))
    )


def read_indices(manifest, *subjects):
    return [int(path.stem) for path in read_subjects(manifest, subjects)]


@pytest.mark.parametrize(
    "spelling",
    [
        "Zoë  Li",
        "Zoë\xa0Li",
        "Zoë\tLi",
        "Zoë\u3000Li",
        "Zoë \u200bLi",
        "\ufeffZo\xadë Li\u200e",
        "Zoe\u200d\u0308 Li\ufe0f",
    ],
)
def test_whitespace_and_invisible_characters_do_not_split_a_subject(spelling):
    manifest = write_manifest("Zoë Li", "Zoe Li", spelling)
    assert read_indices(manifest, "Zoë Li") == read_indices(manifest, spelling) == [0, 2]


@pytest.mark.parametrize(
    "spelling", ["ALI O'NEIL", "ALİ O'NEİL", "Ali\u200bO'Neil", "Ａli O'Neil", "Ali O’Neil", "ali  o'neil"]
)
def test_ambiguous_spelling_raises_unless_requested(spelling):
    manifest = write_manifest("Ali O'Neil", "Bo", spelling)
    with pytest.raises(OTKError, match=re.escape(f'both "Ali O\'Neil" and {spelling!r}')):
        read_indices(manifest, "Ali O'Neil")
    assert read_indices(manifest, "Ali O'Neil", spelling) == [0, 2]
    assert read_indices(manifest, "Bo") == [1]


def test_distinct_subjects_are_not_merged():
    subjects = ["007", "7", "-7", "1-23", "12-3"]
    manifest = write_manifest(*subjects)
    assert [read_indices(manifest, subject) for subject in subjects] == [[0], [1], [2], [3], [4]]
    with pytest.raises(OTKError, match="Unknown subject '07'"):
        read_indices(manifest, "7", "07")
