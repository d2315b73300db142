"""Reads a folder's safetensors files lazily, and writes them shard by shard."""

import json
import mmap
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from quantgate.checkpoint.files import INDEX, SINGLE_FILE, read_json, write_json
from quantgate.core.device import download, upload
from quantgate.core.errors import DamagedCheckpoint, Unsupported, first_line

Index = slice | Tensor | tuple[int | slice, ...]
FILE_DTYPES = {
    "F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64, "BOOL": torch.bool,
    "U8": torch.uint8, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu,
}  # fmt: skip


@dataclass(frozen=True)
class Header:
    file: str
    # As the file spells it.
    key: str
    dtype: str
    shape: tuple[int, ...]
    # Of its bytes in the file.
    start: int
    stop: int
    # If it is only the even rows (0) or the odd rows (1) of what is stored there.
    every_other_row: int | None = None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape if self.every_other_row is None else (2 * self.shape[0], *self.shape[1:])


class TensorFiles:
    """Reads headers when made, and a tensor only when asked for it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.headers: dict[str, Header] = {}
        # Read ahead for a GPU, which `load` serves from.
        self.pinned: dict[str, Tensor] = {}
        listed = _weight_map(folder)
        self.files = sorted(set(listed.values())) or [SINGLE_FILE]
        for file in self.files:
            self._read_headers(file)
        for name, file in listed.items():
            if name not in self.headers or self.headers[name].file != file:
                raise DamagedCheckpoint(f"{name} is not in {file}, as the index says.", module_of(name))
        if listed and (unlisted := sorted(self.headers.keys() - listed.keys())):
            # Some loaders go by the index and some by the files, so they would load different models.
            raise DamagedCheckpoint(f"{unlisted[0]} is not in the index.", module_of(unlisted[0]))

    def _read_headers(self, file: str) -> None:
        if not (self.folder / file).is_file():
            raise DamagedCheckpoint(f"{file} is missing.")
        for name, header in read_headers(self.folder / file).items():
            if name in self.headers:
                raise DamagedCheckpoint(f"{name} is in both {self.headers[name].file} and {file}.", module_of(name))
            self.headers[name] = header

    def __contains__(self, name: str) -> bool:
        return name in self.headers

    @property
    def nbytes(self) -> int:
        """Return the size of the files."""
        return sum((self.folder / file).stat().st_size for file in self.files)

    def rename(self, name: str, new_name: str) -> None:
        """Give a tensor another name in this object. The files stay as they are."""
        self.headers[new_name] = self.headers.pop(name)

    def load(self, name: str, rows: Index = slice(None)) -> Tensor:
        part = rows if self.headers[name].shape else ()
        if name in self.pinned:
            return self.pinned[name][part]
        # A copy lets the file be unmapped, so that what was read earlier stops counting as memory.
        return self._mapped(name)[part].clone()

    def load_on(self, device: torch.device, name: str, rows: Index = slice(None)) -> Tensor:
        return upload(self.load(name, rows).contiguous(), device)

    def dtype_of(self, name: str) -> torch.dtype:
        return FILE_DTYPES[self.headers[name].dtype]

    def load_pinned(self, name: str) -> Tensor:
        return self._mapped(name).pin_memory()

    def _mapped(self, name: str) -> Tensor:
        return map_tensor(self.folder, name, self.headers[name])


def read_headers(path: Path) -> dict[str, Header]:
    """Read a file's headers with their offsets, since safetensors would have to open the file anew for each tensor."""
    with path.open("rb") as file:
        try:
            # It checks the sizes and offsets.
            safe_open(path, "pt")
        except SafetensorError as error:
            raise DamagedCheckpoint(f"{path.name} is cut short or corrupt: {first_line(error)}.") from error
        # The file is the header's length in 8 bytes, the header, and the tensors.
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    return {
        name: Header(
            path.name, name, entry["dtype"], tuple(entry["shape"]), *(start + at for at in entry["data_offsets"])
        )
        for name, entry in sorted(entries.items())
        if name != "__metadata__"
    }


def map_tensor(folder: Path, name: str, header: Header) -> Tensor:
    if header.dtype not in FILE_DTYPES:
        raise Unsupported(f"{name} is stored as {header.dtype}, which is not supported.")
    if header.start == header.stop:
        return torch.empty(header.shape, dtype=FILE_DTYPES[header.dtype])
    lead = header.start % mmap.ALLOCATIONGRANULARITY
    with (folder / header.file).open("rb") as file:
        size = lead + header.stop - header.start
        pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=header.start - lead)
    stored = torch.frombuffer(pages, dtype=FILE_DTYPES[header.dtype], offset=lead).view(header.stored_shape)
    return stored if header.every_other_row is None else stored[header.every_other_row :: 2].contiguous()


def load_tensor(path: Path, name: str, rows: Index = slice(None)) -> Tensor:
    """Load one tensor from a file that holds only a few."""
    return map_tensor(path.parent, name, read_headers(path)[name])[rows].clone()


def module_of(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0] or tensor_name


def _weight_map(folder: Path) -> dict[str, str]:
    if not (folder / INDEX).exists():
        if not (folder / SINGLE_FILE).exists() and any(folder.glob("model-*.safetensors")):
            raise DamagedCheckpoint(f"{INDEX} is missing.")
        return {}
    listed = read_json(folder / INDEX).get("weight_map")
    if not isinstance(listed, dict) or not listed:
        raise DamagedCheckpoint(f"{INDEX} has no weight_map.")
    for file in listed.values():
        if not isinstance(file, str) or Path(file).name != file or not file.endswith(".safetensors"):
            raise DamagedCheckpoint(f"{INDEX} names {file!r:.80}, which is no safetensors file beside it.")
    if (folder / SINGLE_FILE).exists() and SINGLE_FILE not in listed.values():
        raise DamagedCheckpoint(
            f"There are two sets of weights: transformers would load {SINGLE_FILE}, and vLLM the shards "
            "in the index. Delete the stale set."
        )
    return listed


def save_shard(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    try:
        save_file(dict(zip(tensors, download(list(tensors.values())), strict=True)), path, metadata or {"format": "pt"})
    except SafetensorError as error:
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error
        raise
    # safetensors writes for the owner alone, which a server under another account cannot read.
    path.chmod(path.parent.stat().st_mode & 0o666)


def shard_name(number: int, count: int) -> str:
    return f"model-{number:05d}-of-{count:05d}.safetensors"


def write_index(folder: Path, files: list[str]) -> None:
    headers = {name: header for file in files for name, header in read_headers(folder / file).items()}
    weight_map = {name: header.file for name, header in headers.items()}
    total = sum(header.stop - header.start for header in headers.values())
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": dict(sorted(weight_map.items()))})
