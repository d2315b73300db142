"""Splits a JSON, JSONL, CSV, TSV or Parquet file into records."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantgate.core.documents import Document, as_document, folded, no_column, parse_json, wanted_fields
from quantgate.core.errors import BadInput, first_line
from quantgate.core.text import COMPRESSIONS, MAX_TEXT_BYTES, content_suffix, read_bytes, read_text

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
# Each with its place in the file.
Records = Iterator[tuple[str, Any]]


def holds_records(path: Path) -> bool:
    return content_suffix(path) in RECORD_SUFFIXES


def read_documents(path: Path, column: str | None = None, max_bytes: int = MAX_TEXT_BYTES) -> Iterator[Document]:
    suffix = content_suffix(path)
    if suffix == ".parquet":
        records = _parquet_records(path, max_bytes)
    else:
        records = (_csv_records if suffix in (".csv", ".tsv") else _json_records)(
            path, read_text(path, max_bytes), column
        )
    for place, record in records:
        yield as_document(record, column, f"{path}, {place}")


def lines_of(text: str) -> Iterator[str]:
    """One at a time, each with its newline. `str.splitlines` also splits at characters that JSON and CSV keep."""
    return (line[0] for line in re.finditer(r"[^\n]*\n|[^\n]+", text))


def _json_records(path: Path, text: str, column: str | None) -> Records:
    """One JSON document or one on each line, whatever the file's ending says."""
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        if content_suffix(path) == ".json" and not str(error).startswith("Extra data"):
            raise BadInput(f"{path}: not valid JSON ({first_line(error)}).") from error
        for number, line in enumerate(lines_of(text), 1):
            if line.strip():
                yield f"line {number}", parse_json(line, f"{path}, line {number}")
        return
    if isinstance(whole, dict) and not folded(whole).keys() & set(wanted_fields(column)):
        # As in {"data": [...]}.
        lists = [value for value in whole.values() if isinstance(value, list)]
        whole = (
            lists[0] if len(lists) == 1 and (not column or all(isinstance(item, dict) for item in lists[0])) else whole
        )
    first = whole[0] if isinstance(whole, list) and whole else {}
    is_one_record = type(first) is int or (isinstance(first, dict) and folded(first).keys() >= {"role", "content"})
    for number, record in enumerate(whole if isinstance(whole, list) and not is_one_record else [whole], 1):
        yield f"record {number}", record


def _csv_records(path: Path, text: str, column: str | None) -> Records:
    delimiter, skipped = _csv_header(path, text, column)
    lines, previous_limit = list(lines_of(text))[skipped:], csv.field_size_limit(MAX_TEXT_BYTES)
    try:
        (_, header), *rows = _tsv_rows(lines) if delimiter == "\t" else _quoted_rows(lines, delimiter)
    except csv.Error as error:
        raise BadInput(f"{path}, line {error.args[0] + skipped}: not valid CSV ({error.args[1]}).") from error
    finally:
        csv.field_size_limit(previous_limit)
    for name, count in Counter(cell.strip().lower() for cell in header if cell.strip()).items():
        if count > 1 and name in wanted_fields(column):
            raise BadInput(f"{path}: {count} columns are named {name}. Rename all but one.")
    for number, row in rows:
        if any(cell.strip() for cell in row[len(header) :]):
            raise BadInput(f"{path}, line {number + skipped}: more cells than the header has. Put the text in quotes.")
        if any(cell.strip() for cell in row):
            yield f"line {number + skipped}", dict(zip(header, row + [""] * len(header), strict=False))


def _quoted_rows(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """Each row with the number of its last line."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return [(reader.line_num, row) for row in reader]
    except csv.Error as error:
        raise csv.Error(reader.line_num, str(error)) from error


def _tsv_rows(lines: list[str]) -> list[tuple[int, list[str]]]:
    """Spreadsheets quote the cells of a TSV, and most other programs leave a quotation mark as it is."""
    if {line.count("\t") for line in lines if line.strip()} != {lines[0].count("\t") or None}:
        # Some lines are not whole rows, so quoted cells may span them.
        with suppress(csv.Error):
            return _quoted_rows(lines, "\t")
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows.append((number, _quoted_rows([line], "\t")[0][1]))
        except csv.Error:
            rows.append((number, line.removesuffix("\n").split("\t")))
    return rows


def _csv_header(path: Path, text: str, column: str | None) -> tuple[str, int]:
    """Return the delimiter, and how many lines (a title, blanks) stand above the header."""
    lines = text[: 1 << 16].split("\n")[:20]
    for number, line in enumerate(lines):
        for delimiter in "\t,;|" if content_suffix(path) == ".tsv" else ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if {cell.strip().lower() for cell in cells} & set(wanted_fields(column)):
                return delimiter, number
    raise no_column(str(path), column, [next((line for line in lines if line.strip()), "an empty file")])


def _parquet_records(path: Path, max_bytes: int) -> Records:
    import pyarrow
    from pyarrow import parquet

    source = io.BytesIO(read_bytes(path, max_bytes)) if path.suffix.lower() in COMPRESSIONS else path
    try:
        batches = parquet.ParquetFile(source).iter_batches(batch_size=256)
        for number, record in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"row {number}", record
    except (OSError, pyarrow.ArrowException) as error:
        raise BadInput(f"{path}: not a readable Parquet file ({first_line(error)}).") from error
