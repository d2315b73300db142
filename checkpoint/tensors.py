"""Lazy reading of a folder's safetensors files, and writing them shard by shard."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from quantgate.checkpoint.files import INDEX, SINGLE_FILE, read_json, write_json
from quantgate.errors import DamagedCheckpoint, first_line
from quantgate.transfers import download

Index = slice | Tensor | tuple[int | slice, ...]


@dataclass(frozen=True)
class Header:
    file: str
    dtype: str
    shape: tuple[int, ...]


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
        try:
            with safe_open(self.folder / file, "pt") as shard:
                for name in list(shard.keys()):
                    if name in self.headers:
                        raise DamagedCheckpoint(
                            f"{name} is in both {self.headers[name].file} and {file}.", module_of(name)
                        )
                    entry = shard.get_slice(name)
                    self.headers[name] = Header(file, entry.get_dtype(), tuple(entry.get_shape()))
        except SafetensorError as error:
            raise DamagedCheckpoint(f"{file} is cut short or corrupt: {first_line(error)}.") from error

    def __contains__(self, name: str) -> bool:
        return name in self.headers

    def load(self, name: str, rows: Index = slice(None)) -> Tensor:
        if name in self.pinned:
            return self.pinned[name][rows]
        return load_tensor(self.folder / self.headers[name].file, name, rows)

    def load_pinned(self, name: str) -> Tensor:
        with safe_open(self.folder / self.headers[name].file, "pt") as shard:
            return shard.get_tensor(name).pin_memory()


def load_tensor(path: Path, name: str, rows: Index = slice(None)) -> Tensor:
    # A copy lets the file be unmapped, so that what was read earlier stops counting as memory.
    with safe_open(path, "pt") as shard:
        return shard.get_tensor(name)[rows].clone()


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
    weight_map: dict[str, str] = {}
    total = 0
    for file in files:
        with safe_open(folder / file, "pt") as shard, (folder / file).open("rb") as raw:
            weight_map |= dict.fromkeys(shard.keys(), file)
            # The file is the header's length in 8 bytes, the header, and the tensors.
            total += (folder / file).stat().st_size - 8 - int.from_bytes(raw.read(8), "little")
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": dict(sorted(weight_map.items()))})
