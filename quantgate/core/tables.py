"""Reads the rows of a CSV or TSV file one at a time, under a header that may have a title above it."""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from quantgate.core.documents import no_column, wanted_fields
from quantgate.core.errors import BadInput
from quantgate.core.text import MAX_TEXT_BYTES, content_suffix, read_lines

# A header is looked for in so many lines, and so many characters of each.
HEADER_LINES, HEADER_CHARACTERS = 20, 1 << 16
# What a cell of data looks like, and a column's name does not: a number, a sentence, or many words.
DATA_CELL = re.compile(r"[-+]?[\d.,]+|.*[.?!。？！]|(\S+\s+){5}.*", re.DOTALL)
# How a line above the header starts that is surely no data.
REMARKS = ("sep=", "#", "```")
# Each with the number of its last line.
Rows = Iterator[tuple[int, list[str]]]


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
