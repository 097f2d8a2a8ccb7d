"""Every row and file of a request is read, or an error names the cause."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from file_writers import write_file, write_images, write_table
from hypothesis import example, given
from hypothesis import strategies as st

from otk import OTKError, data
from otk.cli.resolvers import resolve_request
from otk.data.identities import SampleScanner
from otk.data.images import open_image
from otk.data.loader import BatchReader
from otk.data.manifests import read_samples, read_subjects, read_text, read_texts
from otk.tasks.request_samples import ForgetSet

FILES = [Path("set/é/a, b.png"), Path("set/c/d.png")]

MANIFESTS = {
    "clean": 'file,subject\n"é/a, b.png",Zoë\nc/d.png,Zoë\nc/e.png,Al\n'.encode(),
    "from Excel": "\r\n".join(
        ["Export;", ";", "Subject ID;File Name", "Zoë;é\\a, b.png", ";", " Zoë ;c\\d.png", "Al;c\\e.png"]
    ).encode("utf-8-sig"),
    "ANSI": "path;person\r\né/a, b.png;Zoë\r\nc/d.png;Zoë\r\nc/e.png;Al\r\n".encode("cp1252"),
    "Unicode text": "FILE\tSUBJECT\r\nD:\\my\\é\\a, b.png\tZoë\r\nD:\\my\\c\\d.png\tZoë\r\nc/e.png\tAl\r\n".encode(
        "utf-16"
    ),
    "JSON Lines": "\r\n\r\n".join(
        json.dumps({"File": f, "Subject": s})
        for f, s in (("é/a, b.png", "Zoe\u0308"), ("c/d.png", "Zoë"), ("c/e.png", "Al"))
    ).encode("utf-8-sig"),
}


@pytest.mark.parametrize("file_format", MANIFESTS)
def test_manifest_encodings_and_dialects_are_read(file_format):
    for path in (*FILES, Path("set/c/e.png")):
        write_images(path)
    write_file("set/manifest.csv", MANIFESTS[file_format])
    assert read_subjects(Path("set/manifest.csv"), ["Zoë"]) == FILES
    assert read_samples([Path("set/manifest.csv")]) == [*FILES, Path("set/c/e.png")]
    write_file("list.txt", '\ufeff"set\\é\\a, b.png"\r\n\r\nset/c/d.png \r\n')
    assert read_samples([Path("list.txt")]) == FILES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file,subject\na.png,Al\nb.png,\n", "line 3: the subject is missing"),
        ("file,subject\na.png,Al\nb.png,AL\n", "both 'Al' and 'AL'"),
        ("file,subject\na.png,Alf\n", "Did you mean 'Alf'"),
        ("file,subject\na,b.png,Al\n", "more cells than headers"),
        ("a.png,Al\n", "needs a header"),
        ('{"file": "a.png", "subject": "Al"}\n{"file"\n', "line 2"),
    ],
)
def test_invalid_manifest_raises(content, message):
    write_file("manifest.csv", content)
    with pytest.raises(OTKError, match=message):
        read_subjects(Path("manifest.csv"), ["Al"])


@given(st.text(st.characters(codec="utf-8", exclude_categories=["Cc", "Cf"]), min_size=1, max_size=8))
@example("扶埠敬酵")
def test_utf8_text_round_trips(class_name):
    Path("list.csv").write_bytes((text := f"class,superclass\n{class_name},animal\nbus,vehicle\n").encode())
    assert read_text(Path("list.csv")) == text


def test_plain_text_list_keeps_every_line():
    write_file("texts.txt", "first, one\ntext\n# last")
    assert read_texts([Path("texts.txt")]) == ["first, one", "text", "# last"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file,subject\na.png,Al\nb.png,\u200b\n", "line 3: the subject is missing"),
        ('file,subject\na.png,Al\nb.png,"Bo\nc.png,Al\n', "line 3: a quote merges 2 lines"),
        ('file,subject\na.png,Al\n"b.png,Al\nc.png",Bo\n', "line 3: a quote merges 2 lines"),
        ('file,subject,note\na.png,Al,\nb.png,Bo,"tall\nc.png,Al,\nd.png,Bo,6 ft 2"\n', "line 3: a quote merges 3"),
        ('file,subject,"note\nb.png,Al,x"\na.png,Al,\n', "line 1: a quote merges 2 lines"),
        ('file,subject\na.png,Al\nb.png,"Bo\n' + "c.png,Al\n" * 20_000, "line 3: a quote merges"),
        ("b.png,Al\nfile,subject\na.png,Al\n", "line 1: a row precedes the header"),
        ("file,file,subject\nb.png,a.png,Al\n", "'file' occurs twice"),
        ('{"file": "a.png", "subject": "Al"}\n{"file": "b.png", "subject": ["Al"]}', "line 2: .* one subject"),
    ],
    ids=range(9),
)
def test_manifest_that_would_drop_rows_raises(content, message):
    write_images("a.png", "b.png", "c.png", "d.png")
    with pytest.raises(OTKError, match=message):
        read_subjects(write_table(content), ["Al"])


def test_multiline_value_must_not_merge_rows():
    table = write_table('text,subject\n"Dear Bo,\nhello",Al\n"Hi" she said,Al\nbye,Bo\n')
    assert read_subjects(table, ["Al"], is_text=True) == ["Dear Bo,\nhello", "Hi she said"]
    with pytest.raises(OTKError, match="line 3: a quote merges"):
        read_subjects(write_table('text,subject\nhi,Al\n"so,Al\nyes",Bo\n'), ["Al"], is_text=True)
    with pytest.raises(OTKError, match="line 2: a quote merges"):
        read_texts([write_table('text\n"first\nsecond\n')])
    with pytest.raises(OTKError, match="line 1: a row precedes"):
        read_texts([write_table("first\ntext\nlast\n")])
    files = write_images("a.png", "b.png")
    assert read_samples([write_table('"a.png\nb.png\n', "list.txt")]) == files


def test_requested_directory_skips_only_system_files():
    images = write_images("in/.cache/a.png", "in/.b.png", "in/c.JPE", "in/d.jp2", "in/e.jpg/f.png")
    for name in (".DS_Store", "._c.JPE", "Thumbs.db", "e.jpg/desktop.ini"):
        Path("in", name).write_bytes(b"\0")
    assert sorted(read_samples([Path("in")])) == sorted(images)
    assert all(np.allclose(np.asarray(open_image(path)), (9, 99, 199), atol=3) for path in images)


@pytest.mark.parametrize("name", ["IMG_1.HEIC", "notes.txt", "no_suffix", ".hidden.heic"])
def test_unsupported_file_raises_only_in_requests(name):
    images = write_images("data/cat/a.png", "data/cat/b.jpg/c.jpe", "data/dog/a.png")
    Path("data/cat", name).write_bytes(b"\0")
    assert data.ImageFolder().dataset("train").items == read_samples([Path("data")], is_request=False) == images
    with pytest.raises(OTKError, match=f"{re.escape(name)}.*Convert"):
        read_samples([Path("data")])
    with pytest.raises(OTKError, match=re.escape(name)):
        data.ImageFolder(exclude_samples=["data/cat"]).dataset("train")


def test_empty_directory_or_group_in_request_raises():
    images = write_images("data/cat/a.png", "data/dog/a.png", "data/bus/a.png")
    Path("empty").mkdir()
    with pytest.raises(OTKError, match="remove empty from the request"):
        read_samples([images[0], Path("empty")])
    superclasses = write_table("class,superclass\ncat,animal\ndog,animal\nbus,vehicle\n")
    with pytest.raises(OTKError, match="group 'cat' has no training samples"):
        resolve_request(None, data.ImageFolder(exclude=["cat"], superclasses=superclasses), ForgetSet(["cat", "dog"]))


def test_text_table_gives_ids_and_subjects_as_requests_spell_them():
    write_file("train.csv", "ID;Text;Label;User ID\r\n7.0;one;a;42.0\r\n8;two;b;42\r\n9;three;b;\r\n")
    (scanner := SampleScanner(BatchReader(data.TextTable("train.csv").dataset("train")))).scan_once()
    assert (scanner.get_names("ids"), scanner.get_names("subjects")) == (["7", "8", "9"], ["42", "42", ""])


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_text_table_with_a_large_cell_or_a_stray_quote(delimiter):
    def read_texts(texts):
        write_file(
            "train.csv", "".join(f"{text}{delimiter}a\n" for text in texts).join([f"text{delimiter}label\n", ""])
        )
        return data.TextTable("train.csv").dataset("train").items

    assert read_texts(texts := ["x" * 150_000, 'a 5" nail', "b"]) == texts
    for texts in (['"one', "two", "three", 'four"', "five"], ["one", '"two', "three"]):
        with pytest.raises(OTKError, match="a quote merges"):
            read_texts(texts)
