"""Read file lists and manifests in plain text, CSV, JSON Lines or Parquet."""

__lazy_modules__ = ["bs4"]

import csv
import io
import json
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from bs4 import UnicodeDammit

from otk.data.images import IMAGE_SUFFIXES, find_images, find_requested_images
from otk.data.spellings import match_spellings, normalize_name
from otk.errors import OTKError, create_unknown_name_error

Columns = Mapping[str, Sequence[str]]
"""Column names, each with its accepted headers."""
Row = dict[str, str]

_FILE_COLUMN = {"file": ("file", "path", "filename", "file_name", "filepath", "file_path", "image", "image_path")}
TEXT_COLUMN = {"text": ("text", "sentence", "content")}
SUBJECT_COLUMN = {"subject": ("subject", "subject_id", "person", "person_id", "user", "user_id")}
ID_COLUMN = {"id": ("id", "sample_id")}
MAX_CELL_LENGTH = 2**26
_SINGLE_LINE_COLUMNS = ("file", "id", "subject", "attribute", "label", "class", "superclass")


class _Record(NamedTuple):
    """One CSV row. A quoted value may span several source lines."""

    line_number: int
    source_lines: list[str]
    cells: list[str]


def read_text(path: Path) -> str:
    """Read a file in the encoding of its byte order mark, or else in UTF-8, or else in Windows-1252."""
    if not path.is_file():
        raise OTKError(f"There is no file at {path}.")
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup
    if text is None or "\0" in text:
        raise OTKError(f"{path} is not text. Save it as text or CSV, in UTF-8.")
    return text


def read_table(path: Path, columns: Columns, optional_columns: Columns | None = None) -> list[Row]:
    """Return `columns` and `optional_columns` of each non-empty row. A single-column table needs no header."""
    all_columns = {**columns, **(optional_columns or {})}
    if path.suffix.lower() == ".parquet":
        rows = _parse_parquet(path, all_columns)
    elif (text := read_text(path)).lstrip().startswith("{") or path.suffix.lower() in (".json", ".jsonl"):
        rows = _parse_json_lines(path, text, all_columns)
    else:
        rows = _parse_csv(path, text, columns, all_columns)
    if not rows:
        raise OTKError(f"{path} is empty: it has no rows.")
    for line, row in rows:
        for name in columns:
            if not row.get(name) or (name == "subject" and not normalize_name(row[name])):
                raise OTKError(f"{path}, line {line}: the {name} is missing.")
    return [row for _, row in rows]


def read_samples(paths: Sequence[Path], is_request: bool = True) -> list[Path]:
    """Expand images, directories and lists of files into images. Other files are skipped unless `is_request`."""
    files: list[Path] = []
    for path in paths:
        if path.is_dir():
            images = find_requested_images(path) if is_request else find_images(path)
            if is_request and not images:
                raise OTKError(f"Empty directories hold no samples: remove {path} from the request, or correct it.")
            files += images
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            files.append(path)
        else:
            files += [_resolve_listed_file(row["file"], path) for row in read_table(path, _FILE_COLUMN)]
    return files


def read_texts(paths: Sequence[Path]) -> list[str]:
    """Read the texts of tables with a column text, or of files with one text per line."""
    return [row["text"] for path in paths for row in read_table(path, TEXT_COLUMN)]


def read_subjects(manifest: Path, subjects: Sequence[str], is_text: bool = False) -> list[Any]:
    """Return the files, or with `is_text` the texts, that `manifest` lists for `subjects`."""
    columns = (TEXT_COLUMN if is_text else _FILE_COLUMN) | SUBJECT_COLUMN
    rows = select_subject_rows(read_table(manifest, columns), subjects)
    return [row["text"] if is_text else _resolve_listed_file(row["file"], manifest) for row in rows]


def read_subject_manifest(manifest: Path, data_directory: Path) -> dict[Path, str]:
    """Map each file to its subject. Paths may also be relative to `data_directory`."""
    subjects: dict[Path, str] = {}
    for row in read_table(manifest, _FILE_COLUMN | SUBJECT_COLUMN):
        path, subject = _resolve_listed_file(row["file"], manifest, data_directory), normalize_name(row["subject"])
        if subjects.setdefault(path.resolve(), subject) != subject:
            raise OTKError(
                f"{manifest} gives {row['file']!r} two subjects. Pass such a table with each request instead."
            )
    return subjects


def select_subject_rows(rows: Sequence[Row], subjects: Sequence[str]) -> list[Row]:
    """Return the rows of `subjects`. A missing subject or an ambiguous spelling raises an OTKError."""
    spellings = {row["subject"] for row in rows}
    matches = match_spellings("subject", subjects, spellings)
    if missing := set(map(normalize_name, subjects)) - set(map(normalize_name, matches)):
        raise create_unknown_name_error("subject", min(missing), spellings)
    return [row for row in rows if row["subject"] in matches]


def _normalize_header(header: str) -> str:
    return normalize_name(header).lower().replace(" ", "_")


def extract_row(headers: Sequence[str], values: Sequence[object], columns: Columns) -> Row:
    """Return the `values` of `columns` as strings. A list becomes JSON."""
    cells = dict(zip(map(_normalize_header, headers), values, strict=False))
    row = {name: next((cells[key] for key in aliases if key in cells), None) for name, aliases in columns.items()}
    if nested := [row[name] for name in ("subject", "attribute") if isinstance(row.get(name), list | dict)]:
        raise ValueError(f"a row has one subject and one attribute, not {nested[0]}")
    texts = {
        name: json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)
        for name, value in row.items()
        if value is not None
    }
    return {name: unicodedata.normalize("NFC", text.strip()) for name, text in texts.items()}


def _parse_json_lines(path: Path, text: str, columns: Columns) -> list[tuple[int, Row]]:
    rows = []
    for line, content in enumerate(io.StringIO(text, newline=None), start=1):
        if content.strip():
            try:
                record = json.loads(content)
                rows.append((line, extract_row(list(record), list(record.values()), columns)))
            except (ValueError, AttributeError, TypeError) as error:
                raise OTKError(f"{path}, line {line}: expected one JSON object per line ({error}).") from error
    return rows


def _parse_parquet(path: Path, columns: Columns) -> list[tuple[int, Row]]:
    """Labels get the names that Hugging Face datasets stores with them."""
    import pyarrow.parquet  # optional, so not at the top: before Python 3.15 that import would be eager

    try:
        table = pyarrow.parquet.read_table(path)
        features = (
            json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        )
        values = {name: table[name].to_pylist() for name in table.column_names if extract_row([name], [""], columns)}
        for name in values:
            if class_names := isinstance(features.get(name), dict) and features[name].get("names"):
                values[name] = list(map(dict(enumerate(class_names)).get, values[name]))
        return [
            (n, extract_row(list(values), row, columns)) for n, row in enumerate(zip(*values.values(), strict=True), 1)
        ]
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise OTKError(f"Cannot read {path} as Parquet: {error}") from error


def _parse_csv(path: Path, text: str, columns: Columns, all_columns: Columns) -> list[tuple[int, Row]]:
    # In a plain list, a later line that looks like a header is an entry, and the lines above it are no title.
    is_plain_list = len(all_columns) == 1 and path.suffix.lower() not in (".csv", ".tsv")
    source_lines = io.StringIO(text, newline=None).readlines()
    for delimiter in ",;\t|":
        records, titles = _parse_records(path, source_lines, delimiter), list[_Record]()
        for record in records:
            if len(extract_row(record.cells, record.cells, columns)) == len(columns):
                return _read_body(path, titles, record, list(records), delimiter, all_columns)
            if is_plain_list:
                break
            titles.append(record)
    if len(all_columns) > 1:
        raise OTKError(f"{path} needs a header row with the columns {', '.join(columns)}.")
    (name,) = columns
    lines = enumerate((line.strip().strip('"') for line in text.splitlines()), start=1)
    return [(number, {name: line}) for number, line in lines if line]


def _parse_records(path: Path, source_lines: list[str], delimiter: str) -> Iterator[_Record]:
    """Yield the non-empty records."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_LENGTH))
    reader, start = csv.reader(source_lines, delimiter=delimiter, skipinitialspace=True), 0
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield _Record(start + 1, source_lines[start : reader.line_num], cells)
            start = reader.line_num
    except csv.Error as error:
        raise OTKError(f"{path}, line {start + 1}: {error}. Check for a quote that is not closed.") from error


def _read_body(
    path: Path, titles: list[_Record], header: _Record, body: list[_Record], delimiter: str, columns: Columns
) -> list[tuple[int, Row]]:
    """Return the rows of `body`, or raise an OTKError if the layout would lose a row or a column."""
    names = [_normalize_header(name) for name in header.cells]
    for name in names:
        if names.count(name) > 1 and any(name in aliases for aliases in columns.values()):
            raise OTKError(f"{path}, line {header.line_number}: the column {name!r} occurs twice. Keep one.")
    body = [record for record in body if record.cells != header.cells]
    rows = [(record.line_number, extract_row(names, record.cells, columns)) for record in body]
    subjects = {normalize_name(row.get("subject", "")) for _, row in rows} - {""}
    labels = {row.get("label") for _, row in rows} - {None, ""}

    def is_data_row(cells: Sequence[str]) -> bool:
        cells = [cell.strip().strip('"') for cell in cells]
        row, row_from_end = (extract_row(names, part, columns) for part in (cells, cells[-len(names) :]))
        if len(cells) >= len(names) and labels & {row.get("label"), row_from_end.get("label")}:
            return True
        has_image = Path(row.get("file", "")).suffix.lower() in IMAGE_SUFFIXES
        return has_image or normalize_name(row.get("subject", "")) in subjects

    for record in (*titles, header, *body):
        if len(record.source_lines) > 1:
            row = extract_row(names, record.cells, columns)
            row_count = sum(is_data_row(line.split(delimiter)) for line in record.source_lines)
            if (
                row_count > (record.line_number > header.line_number)
                or any("\n" in row.get(name, "") for name in _SINGLE_LINE_COLUMNS)
                or not _has_paired_quotes(record.source_lines, delimiter)
            ):
                raise OTKError(
                    f"{path}, line {record.line_number}: a quote merges {len(record.source_lines)} lines into one row. "
                    'Remove it, or quote the whole value and write its own quotes as "".'
                )
    for record in titles:
        if is_data_row(record.cells) or ("text" in columns and len(list(filter(None, record.cells))) >= len(names)):
            raise OTKError(f"{path}, line {record.line_number}: a row precedes the header. Move the header to line 1.")
    for record in body:
        if "".join(record.cells[len(names) :]).strip():
            raise OTKError(f"{path}, line {record.line_number}: more cells than headers. Quote values with {delimiter}")
    return rows


def _has_paired_quotes(source_lines: list[str], delimiter: str) -> bool:
    with suppress(csv.Error):
        list(csv.reader(source_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
        return True
    return False


def _resolve_listed_file(name: str, table: Path, *directories: Path) -> Path:
    """Resolve `name` relative to the directory of `table`, or else to the working directory. It may be deleted."""
    windows_path = PureWindowsPath(name)
    candidates = [Path(name.replace("\\", "/"))]
    if windows_path.drive:  # from another machine: use the longest existing suffix of at least two parts
        candidates += [Path(*windows_path.parts[start:]) for start in range(1, len(windows_path.parts) - 1)]
    for candidate, base in product(candidates, (table.parent, Path(), *directories)):
        if (base / candidate).is_file():
            return base / candidate
    return table.parent / candidates[0]
