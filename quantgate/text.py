"""Readers of the files that users write, and the way their text is shown."""

import codecs
import csv
import io
import json
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from quantgate.errors import BadInput, first_line

Messages = list[dict[str, Any]]
Document = str | Messages

MAX_TEXT_BYTES = 1 << 30
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
DOCUMENT_COLUMNS = ("messages", "conversations", "conversation", "text", "content", "prompt")
ROLE_ALIASES = {"human": "user", "gpt": "assistant"}
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BIDI_CONTROLS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: str) -> str:
    """Spell out control characters, so that no text can steer the terminal that shows it."""
    return "".join(
        ascii(char)[1:-1]
        if char != "\n" and (unicodedata.category(char) in ("Cc", "Cs") or char in _BIDI_CONTROLS)
        else char
        for char in text
    )


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read UTF-8, or any Unicode encoding with a byte order mark, with any line endings."""
    try:
        if path.stat().st_size > max_bytes:
            raise BadInput(f"{path} is larger than the limit of {max_bytes >> 20} MiB.")
        data = path.read_bytes()
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from error
    encoding = next((name for bom, name in _BOMS if data.startswith(bom)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error
    if "\0" in text:
        raise BadInput(f"{path} is not UTF-8 text: it holds NUL bytes. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def holds_records(path: Path) -> bool:
    return path.suffix.lower() in RECORD_SUFFIXES


def read_documents(path: Path, column: str | None = None) -> Iterator[Document]:
    """Yield one document for each record of a JSONL, JSON, CSV or Parquet file. An empty one is ""."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        records = _parquet_records(path)
    elif suffix in (".csv", ".tsv"):
        records = _csv_records(path, column)
    else:
        records = _json_records(path)
    for place, record in records:
        yield as_document(record, column, f"{path}, {place}")


def as_document(record: Any, column: str | None, where: str) -> Document:
    """Find the text or the chat messages in one record."""
    if isinstance(record, Mapping):
        fields = _folded(record)
        present = [name for name in _wanted_columns(column) if name in fields]
        if not present:
            raise _no_column(where, column, [str(name) for name in record])
        name = next((name for name in present if fields[name]), present[0])
        record = fields[name]
        if name in DOCUMENT_COLUMNS[:3] and isinstance(record, str) and record.lstrip().startswith("["):
            record = _parse_json(record, where)
    if record is None or record == []:
        return ""
    if isinstance(record, str):
        return _encodable(record, where)
    if isinstance(record, list):
        return [_message(entry, where) for entry in record]
    raise BadInput(f"{where}: expected text or a list of chat messages, but found {record!r:.60}.")


def _folded(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name).strip().lower(): value for name, value in record.items()}


def _wanted_columns(column: str | None) -> tuple[str, ...]:
    return (column.strip().lower(),) if column else DOCUMENT_COLUMNS


def _no_column(where: str, column: str | None, found: list[str]) -> BadInput:
    return BadInput(
        f"{where}: no column named {' or '.join(_wanted_columns(column))}. Found: {', '.join(found):.200}. "
        "Rename the column that holds the text; for calibration data, calibration.column names another."
    )


def _encodable(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadInput(f"{where}: the text holds half of a surrogate pair, which is no character.") from error
    return text


def _message(entry: Any, where: str) -> dict[str, Any]:
    fields = _folded(entry) if isinstance(entry, Mapping) else {}
    role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    calls = {"tool_calls": fields["tool_calls"]} if fields.get("tool_calls") else {}
    if calls and content is None:
        content = ""
    if not isinstance(role, str) or not isinstance(content, str):
        raise BadInput(f"{where}: a chat message needs a role and a text content, but found {entry!r:.80}.")
    role = role.strip().lower()
    return {"role": ROLE_ALIASES.get(role, role), "content": _encodable(content, where), **calls}


def _parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{where}: not valid JSON ({first_line(error)}).") from error


def _json_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Read one JSON document or one per line, whatever the file's ending says."""
    text = read_text(path)
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        if path.suffix.lower() == ".json" and not str(error).startswith("Extra data"):
            raise BadInput(f"{path}: not valid JSON ({first_line(error)}).") from error
        for number, line in enumerate(io.StringIO(text), 1):
            if line.strip():
                yield f"line {number}", _parse_json(line, f"{path}, line {number}")
        return
    if isinstance(whole, dict) and not _folded(whole).keys() & set(DOCUMENT_COLUMNS):
        lists = [value for value in whole.values() if isinstance(value, list)]
        whole = lists[0] if len(lists) == 1 else whole  # As in {"data": [...]}.
    is_one_chat = isinstance(whole, list) and any(
        isinstance(entry, dict) and _folded(entry).keys() >= {"role", "content"} for entry in whole[:1]
    )
    for number, record in enumerate(whole if isinstance(whole, list) and not is_one_chat else [whole], 1):
        yield f"record {number}", record


def _csv_records(path: Path, column: str | None) -> Iterator[tuple[str, Any]]:
    text = read_text(path)
    delimiter, skipped = _csv_header(path, text, column)
    stream = io.StringIO(text)
    for _ in range(skipped):
        stream.readline()
    rows = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=delimiter != "\t")
    previous_limit = csv.field_size_limit(MAX_TEXT_BYTES)
    try:
        header = next(rows)
        for row in rows:
            place = f"line {rows.line_num + skipped}"
            if any(cell.strip() for cell in row[len(header) :]):
                raise BadInput(f"{path}, {place}: more cells than the header has. Put the text in quotes.")
            if any(cell.strip() for cell in row):
                yield place, dict(zip(header, row + [""] * len(header), strict=False))
    except csv.Error as error:
        raise BadInput(f"{path}, line {rows.line_num + skipped}: not valid CSV ({error}).") from error
    finally:
        csv.field_size_limit(previous_limit)


def _csv_header(path: Path, text: str, column: str | None) -> tuple[str, int]:
    """Return the delimiter, and how many lines (a title, blanks) stand above the header."""
    lines = text[: 1 << 16].split("\n")[:20]
    for number, line in enumerate(lines):
        for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if {cell.strip().lower() for cell in cells} & set(_wanted_columns(column)):
                return delimiter, number
    raise _no_column(str(path), column, [next((line for line in lines if line.strip()), "an empty file")])


def _parquet_records(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    from pyarrow import parquet

    try:
        batches = parquet.ParquetFile(path).iter_batches(batch_size=256)
        for number, record in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"row {number}", record
    except (OSError, pyarrow.ArrowException) as error:
        raise BadInput(f"{path}: not a readable Parquet file ({first_line(error)}).") from error
