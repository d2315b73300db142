"""Reading the text files that users write, and showing any text safely."""

import bz2
import codecs
import gzip
import lzma
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

from quantgate.core.errors import QUOTE, BadInput, first_line

MAX_TEXT_BYTES = 1 << 30
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BIDI_CONTROLS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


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
    """Spell out control characters, so that no text can steer a terminal, or start a line that is not a quote."""

    def spelt_out(char: str) -> str:
        is_control = unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") or char in _BIDI_CONTROLS
        return ascii(char)[1:-1] if is_control else char

    return QUOTE.join("".join(map(spelt_out, line)) for line in text.split(QUOTE))


def content_suffix(path: Path) -> str:
    """`.jsonl` for `train.JSONL.gz`."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def read_bytes(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Decompressed, if the file's ending names a compression."""
    try:
        is_too_large = path.stat().st_size > max_bytes
        data = b"" if is_too_large else _decompressed(path, max_bytes + 1)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from error
    if is_too_large or len(data) > max_bytes:
        raise BadInput(f"{path} is larger than the limit of {max_bytes >> 20} MiB.")
    return data


def _decompressed(path: Path, count: int) -> bytes:
    if not (decompress := COMPRESSIONS.get(path.suffix.lower())):
        return path.read_bytes()
    with path.open("rb") as file:
        try:
            stream, data = decompress(file), bytearray()
            # In pieces, since a codec may allocate all that it is asked for.
            while len(data) < count and (piece := stream.read(1 << 24)):
                data += piece
        except Exception as error:  # Each codec has errors of its own.
            raise BadInput(f"{path} cannot be decompressed: {first_line(error)}.") from error
    return bytes(data)


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read UTF-8, or any Unicode encoding with a byte order mark, with any line endings."""
    data = read_bytes(path, max_bytes)
    encoding = next((name for bom, name in _BOMS if data.startswith(bom)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error
    if "\0" in text:
        raise BadInput(f"{path} is not UTF-8 text: it holds NUL bytes. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
