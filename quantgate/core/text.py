"""Reads the paths, text and YAML that users write, and shows any text safely."""

import bz2
import codecs
import errno
import gzip
import io
import lzma
import os
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any, TextIO
from zipfile import ZipFile

import yaml

from quantgate.core.errors import QUOTE, BadInput, first_line
from quantgate.core.secrets import without_keys

MAX_TEXT_BYTES = 1 << 30
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BIDI_CONTROLS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")
MAX_YAML_BYTES = 1 << 20
MAX_ALIASES = 16
TAG = "tag:yaml.org,2002:"


def user_path(name: str | Path) -> Path:
    """Expand `~`, and refuse a path that no file can have. It need not exist."""
    try:
        path = Path(name).expanduser()
    except RuntimeError as error:
        raise BadInput(f"{name!s:.200} starts with the home folder of a user who does not exist.") from error
    try:
        path.stat()
    except ValueError as error:
        raise BadInput(f"{name!s:.200} cannot be a file's name: {error}.") from error
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            raise BadInput(f"{name!s:.200} cannot be used: {error.strerror}.") from error
    return path


def _unzip(file: IO[bytes]) -> IO[bytes]:
    archive = ZipFile(file)
    # macOS adds a folder of its own.
    names = [name for name in archive.namelist() if not (name.endswith("/") or name.startswith("__MACOSX/"))]
    if len(names) != 1:
        raise ValueError(f"it holds {len(names)} files, where one belongs")
    return archive.open(names[0])


def _unzstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


COMPRESSIONS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _unzstd, ".zip": _unzip,
}  # fmt: skip


def printable(text: str) -> str:
    """Spell out control characters, so that no text can steer a terminal, or start a line that is not a quote.

    API keys are hidden.
    """

    def spelt_out(char: str) -> str:
        is_control = unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") or char in _BIDI_CONTROLS
        return ascii(char)[1:-1] if is_control else char

    return QUOTE.join("".join(map(spelt_out, line)) for line in without_keys(text).split(QUOTE))


def write_out(stream: TextIO, text: str) -> None:
    """Write to standard output or error. A reader that has gone, as `head` does, ends the output and not the run."""
    try:
        stream.write(text)
        stream.flush()
    except BrokenPipeError:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def content_suffix(path: Path) -> str:
    """Return a file's ending without that of its compression: `.jsonl` for `train.JSONL.gz`."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


class _Content(io.RawIOBase):
    """Reads a file's bytes up to a limit, and decompresses them if its ending names a compression."""

    def __init__(self, path: Path, file: IO[bytes], max_bytes: int) -> None:
        self._path, self._file, self._max_bytes, self._count = path, file, max_bytes, 0
        self._decompress = COMPRESSIONS.get(path.suffix.lower())
        self._require_within(path.stat().st_size)

    def _require_within(self, size: int) -> None:
        if size > self._max_bytes:
            raise BadInput(f"{self._path} is larger than the limit of {self._max_bytes >> 20} MiB.")

    @cached_property
    def _stream(self) -> Any:
        return self._decompress(self._file) if self._decompress else self._file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            piece = self._stream.read(len(buffer))
        except Exception as error:  # Each codec has errors of its own.
            action = "decompressed" if self._decompress else "read"
            raise BadInput(f"{self._path} cannot be {action}: {first_line(error)}.") from error
        self._count += len(piece)
        self._require_within(self._count)
        buffer[: len(piece)] = piece
        return len(piece)


@contextmanager
def opened(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> Iterator["io.BufferedReader[Any]"]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from error
    with file, io.BufferedReader(_Content(path, file, max_bytes), 1 << 20) as content:
        yield content


def read_lines(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> Iterator[str]:
    """Read UTF-8, or any Unicode encoding with a byte order mark, with any line endings. Each line keeps a newline."""
    with opened(path, max_bytes) as content:
        encoding = next((name for bom, name in _BOMS if content.peek(4).startswith(bom)), "utf-8-sig")
        number = 1
        try:
            # Bytes that are no text come through as surrogates, so that the line which holds them can be named.
            for line in io.TextIOWrapper(content, encoding, errors="surrogateescape"):
                if b"\0" in line.encode():
                    raise BadInput(f"{path} is not UTF-8 text: it holds NUL bytes. Save the file as UTF-8.")
                yield line
                number += 1
        except UnicodeError as error:
            raise BadInput(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.") from error


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    lines = read_lines(path, max_bytes)
    # Joined in batches, since a list of all lines of a large file would take many times its size.
    return "".join(iter(lambda: "".join(islice(lines, 1 << 14)), ""))


def read_yaml(path: Path, is_text: Callable[[str], bool]) -> str:
    """Return the file's YAML, with quotes round the values of each dotted, lower-case key that `is_text`.

    Without them, YAML reads the revision 0123456 as the octal number 42798.
    """
    text = read_text(path, MAX_YAML_BYTES)
    # Aliases multiply: a few lines of them can expand to more than memory holds.
    if sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)) > MAX_ALIASES:
        raise BadInput(f"{path} has more than {MAX_ALIASES} YAML aliases.")

    def quoted(node: yaml.Node, key: str, lines: dict[str, int]) -> yaml.Node:
        if isinstance(node, yaml.SequenceNode):
            return yaml.SequenceNode(node.tag, [quoted(item, key, {}) for item in node.value])
        if isinstance(node, yaml.MappingNode):
            return yaml.MappingNode(node.tag, [(name, entry(name, value, key, lines)) for name, value in node.value])
        return (
            yaml.ScalarNode(f"{TAG}str", node.value, style='"') if is_text(key) and node.tag != f"{TAG}null" else node
        )

    def entry(name: yaml.Node, value: yaml.Node, section: str, lines: dict[str, int]) -> yaml.Node:
        if name.tag == f"{TAG}merge":
            return quoted(value, section, {})
        key, line = f"{section}.{str(name.value).strip().lower()}".removeprefix("."), name.start_mark.line + 1
        if key in lines:
            raise BadInput(
                f"{path}, line {line}: duplicate key {key:.100}, which line {lines[key]} has set. "
                "Remove one, or in a list start the new entry with a dash."
            )
        lines[key] = line
        return quoted(value, key, lines)

    root = yaml.compose(text, yaml.SafeLoader)
    return yaml.serialize(quoted(root, "", {})) if root else ""
