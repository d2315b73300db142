"""Splits a JSON, JSONL, YAML, CSV, TSV or Parquet file into records. All but JSON and YAML are read as needed."""

import csv
import io
import json
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from quantgate.core.documents import Document, as_document, folded, no_column, parse_json, wanted_fields
from quantgate.core.errors import BadInput, first_line, one_line
from quantgate.core.text import COMPRESSIONS, MAX_TEXT_BYTES, content_suffix, opened, read_lines, read_text, read_yaml

# A header is looked for in so many lines, and so many characters of each.
HEADER_LINES, HEADER_CHARACTERS = 20, 1 << 16
# What a cell of data looks like, and a column's name does not: a number, a sentence, or many words.
DATA_CELL = re.compile(r"[-+]?[\d.,]+|.*[.?!。？！]|(\S+\s+){5}.*", re.DOTALL)
# How a line above the header starts that is surely no data.
REMARKS = ("sep=", "#", "```")
# Each with the number of its last line.
Rows = Iterator[tuple[int, list[str]]]
# Each with its place in the file.
Records = Iterator[tuple[str, Any]]
# The fields of a record in YAML whose numbers and booleans are meant as such.
TYPED_FIELDS = {"input_ids", "attention_mask", "tools", "functions", "tool_calls"}


def table_records(path: Path, column: str | None, max_bytes: int) -> Iterator[tuple[str, dict[str, str]]]:
    delimiter, skipped = _find_header(path, column, max_bytes)

    def lines() -> Iterator[str]:
        return islice(read_lines(path, max_bytes), skipped, None)

    rows = _tsv_rows(lines) if delimiter == "\t" else _quoted_rows(lines(), delimiter)
    try:
        _, header = next(rows)
        for name, count in Counter(cell.strip().lower() for cell in header if cell.strip()).items():
            if count > 1 and name in wanted_fields(column):
                raise BadInput(f"{path}: {count} columns are named {name}. Rename all but one.")
        for number, row in rows:
            if _filled(row[len(header) :]):
                raise BadInput(
                    f"{path}, line {number + skipped}: more cells than the header has. Put the text in quotes."
                )
            if _filled(row):
                yield f"line {number + skipped}", dict(zip(header, row + [""] * len(header), strict=False))
    except csv.Error as error:
        raise BadInput(f"{path}, line {error.args[0] + skipped}: not valid CSV ({error.args[1]}).") from error


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells if cell.strip()]


def _quoted_rows(lines: Iterable[str], delimiter: str) -> Rows:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        # The limit is the whole program's, so it is raised only while a row is read.
        previous_limit = csv.field_size_limit(MAX_TEXT_BYTES)
        try:
            row = next(reader, None)
        except csv.Error as error:
            raise csv.Error(reader.line_num, str(error)) from error
        finally:
            csv.field_size_limit(previous_limit)
        if row is None:
            return
        yield reader.line_num, row


def _tsv_rows(lines: Callable[[], Iterator[str]]) -> Rows:
    """Spreadsheets quote the cells of a TSV, and most other programs leave a quotation mark as it is."""
    tabs = next(lines()).count("\t")
    # Where some lines are not whole rows, quoted cells may span them.
    if not tabs or any(line.count("\t") != tabs for line in lines() if line.strip()):
        with suppress(csv.Error):
            deque(_quoted_rows(lines(), "\t"), maxlen=0)
            yield from _quoted_rows(lines(), "\t")
            return
    for number, line in enumerate(lines(), 1):
        try:
            _, row = next(_quoted_rows([line], "\t"))
        except csv.Error:
            row = line.removesuffix("\n").split("\t")
        yield number, row


def _find_header(path: Path, column: str | None, max_bytes: int) -> tuple[str, int]:
    """Return the delimiter, and how many lines (a title, blanks) stand above the header."""
    lines = [line[:HEADER_CHARACTERS].removesuffix("\n") for line in islice(read_lines(path, max_bytes), HEADER_LINES)]
    by_delimiter = {
        delimiter: [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in lines]
        for delimiter in ("\t,;|" if content_suffix(path) == ".tsv" else ",;\t|")
    }
    for number in range(len(lines)):
        for delimiter, rows in by_delimiter.items():
            if not (names := [cell for cell in _filled(rows[number]) if cell in wanted_fields(column)]):
                continue
            if not _is_header(rows, number, names[0], is_named=bool(column)):
                raise BadInput(
                    f"{path}, line {number + 1}: this has a cell {names[0]!r}, but looks like data and not like a "
                    "header. Start the file with a line that names the columns, with `text` over the text. If this is "
                    "the header, remove the lines above it, and name its other columns with a word each."
                )
            return delimiter, number
    raise no_column(str(path), column, [next((line for line in lines if line.strip()), "an empty file")])


def _is_header(rows: list[list[str]], number: int, name: str, is_named: bool) -> bool:
    """Tell a header from a row of a file without one, in which a label happens to be a column's name."""
    above = [_filled(row) for row in rows[:number] if not "".join(row).startswith(REMARKS)]
    cells = _filled(rows[number])
    is_set_apart = not (above and above[-1]) or all(len(row) < len(cells) for row in above)
    if is_named or not is_set_apart:
        return is_set_apart
    place = [cell.strip().lower() for cell in rows[number]].index(name)
    recurs = any(_filled(row[place : place + 1]) == [name] and _filled(row) != cells for row in rows[number + 1 :])
    return not (recurs or any(DATA_CELL.fullmatch(cell) for cell in cells))


def holds_records(path: Path) -> bool:
    return content_suffix(path) in READERS


def read_documents(path: Path, column: str | None = None, max_bytes: int = MAX_TEXT_BYTES) -> Iterator[Document]:
    for place, record in READERS[content_suffix(path)](path, column, max_bytes):
        yield as_document(record, column, f"{path}, {place}")


def _json_records(path: Path, column: str | None, max_bytes: int) -> Records:
    """Read one JSON document, or one on each line, whatever the file's ending says."""
    if not _starts_with_a_record(path, max_bytes):
        try:
            whole = json.loads(read_text(path, max_bytes))
        except (ValueError, RecursionError) as error:
            if content_suffix(path) == ".json":
                raise BadInput(f"{path}: not valid JSON ({first_line(error)}).") from error
        else:
            yield from _records_in(whole, column)
            return
    for number, line in enumerate(read_lines(path, max_bytes), 1):
        if line.strip():
            yield f"line {number}", parse_json(line, f"{path}, line {number}")


def _starts_with_a_record(path: Path, max_bytes: int) -> bool:
    """Say whether the first line is whole JSON, and another follows it."""
    lines = list(islice(filter(str.strip, read_lines(path, max_bytes)), 2))
    if len(lines) == 2:
        with suppress(ValueError, RecursionError):
            json.loads(lines[0])
            return True
    return False


def _yaml_records(path: Path, column: str | None, max_bytes: int) -> Records:
    try:
        whole = yaml.safe_load(read_yaml(path, lambda key: TYPED_FIELDS.isdisjoint(key.split("."))))
    except (yaml.YAMLError, RecursionError) as error:
        raise BadInput(f"{path}: not valid YAML ({one_line(error)}).") from error
    if isinstance(whole, str):
        raise BadInput(f"{path} holds no YAML list. Start each entry with a dash, or name the file .txt.")
    return _records_in([] if whole is None else whole, column)


def _records_in(whole: Any, column: str | None) -> Records:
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


def _parquet_records(path: Path, column: str | None, max_bytes: int) -> Records:
    import pyarrow
    from pyarrow import parquet

    source: Path | io.BytesIO = path
    if path.suffix.lower() in COMPRESSIONS:
        with opened(path, max_bytes) as content:
            source = io.BytesIO(content.read())
    try:
        batches = parquet.ParquetFile(source).iter_batches(batch_size=256)
        for number, record in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"row {number}", record
    except (OSError, pyarrow.ArrowException) as error:
        raise BadInput(f"{path}: not a readable Parquet file ({first_line(error)}).") from error


READERS: dict[str, Callable[[Path, str | None, int], Records]] = {
    **dict.fromkeys((".jsonl", ".jsonlines", ".ndjson", ".ldjson", ".jl", ".json"), _json_records),
    **dict.fromkeys((".yaml", ".yml"), _yaml_records),
    **dict.fromkeys((".csv", ".tsv"), table_records),
    ".parquet": _parquet_records,
}
