"""Splits a JSON, JSONL, YAML, CSV, TSV or Parquet file into records. All but JSON and YAML are read as needed."""

import io
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from quantgate.core.documents import Document, as_document, folded, parse_json, wanted_fields
from quantgate.core.errors import BadInput, first_line, one_line
from quantgate.core.tables import table_records
from quantgate.core.text import COMPRESSIONS, MAX_TEXT_BYTES, content_suffix, opened, read_lines, read_text
from quantgate.core.yaml_files import read_yaml

# Each with its place in the file.
Records = Iterator[tuple[str, Any]]
# The fields of a record in YAML whose numbers and booleans are meant as such.
TYPED_FIELDS = {"input_ids", "attention_mask", "tools", "functions", "tool_calls"}


def holds_records(path: Path) -> bool:
    return content_suffix(path) in READERS


def read_documents(path: Path, column: str | None = None, max_bytes: int = MAX_TEXT_BYTES) -> Iterator[Document]:
    for place, record in READERS[content_suffix(path)](path, column, max_bytes):
        yield as_document(record, column, f"{path}, {place}")


def _json_records(path: Path, column: str | None, max_bytes: int) -> Records:
    """One JSON document or one on each line, whatever the file's ending says."""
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
