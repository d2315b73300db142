"""Reads and writes a model folder's files other than its tensors, and hashes them all."""

import errno
import hashlib
import json
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from quantgate.core.errors import DamagedCheckpoint, first_line

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
MAX_JSON_BYTES = 64 << 20
MAX_CONFIG_BYTES = 16 << 20
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack")
# What travels unchanged from a source to its checkpoint. No code does.
TOKENIZER_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
LICENCE_FILES = ("LICEN[SC]E*", "licen[sc]e*", "NOTICE*", "notice*", "COPYING*", "USE_POLICY*", "use_policy*")
PROCESSOR_FILES = ("*preprocessor_config.json", "processor_config.json")
# Where quantizers keep a second copy of their settings.
QUANTIZATION_FILES, MODELOPT_CONFIG = ("quantize_config.json", "quant_config.json"), "hf_quant_config.json"
# What repairs have done to the weights.
FACTORS_FILE = "quantgate_repairs.json"
# All that quantizers and our repairs write beside the weights.
TOOL_FILES = (*QUANTIZATION_FILES, MODELOPT_CONFIG, "quantization_config.json", FACTORS_FILE)
CARRIED_FILES = (*TOKENIZER_FILES, *LICENCE_FILES, *PROCESSOR_FILES)
# transformers stores the arguments of `from_pretrained` with a tokenizer, and trainers add theirs to the config.
SECRET_KEYS = ("token", "use_auth_token", "hub_token", "hf_token", "api_key", "proxies")
PLACE_KEYS = re.compile(r".*(name_or_path|_file|_path|_dir|_folder)|path|dataset|base_model")
LOCAL_PATH = re.compile(r"[/~\\]|\.\.?[/\\]|[A-Za-z]:[/\\]")
# Under any key: a Hub token, or a path in someone's home folder.
PRIVATE_VALUE = re.compile(r"hf_[A-Za-z0-9]{30,}|(/home/|/Users/|/root/|[A-Za-z]:\\Users\\).*")


def read_json(path: Path, limit: int | None = MAX_JSON_BYTES) -> dict[str, Any]:
    limit = MAX_CONFIG_BYTES if path.name == CONFIG else limit
    try:
        if limit and path.stat().st_size > limit:
            raise DamagedCheckpoint(f"{path.name} is larger than the limit of {limit >> 20} MiB.")
        content = json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise DamagedCheckpoint(f"{path.name} is missing.") from error
    except (ValueError, RecursionError) as error:
        raise DamagedCheckpoint(f"{path.name} is not valid JSON: {first_line(error)}.") from error
    if not isinstance(content, dict):
        raise DamagedCheckpoint(f"{path.name} does not hold a JSON object.")
    return content


def read_config(folder: Path) -> dict[str, Any]:
    """Read config.json, and add the quantization that ModelOpt's older exports describe only in a file of their own."""
    config = read_json(folder / CONFIG)
    if not config.get("quantization_config") and (folder / MODELOPT_CONFIG).exists():
        config["quantization_config"] = read_json(folder / MODELOPT_CONFIG) | {"quant_method": "modelopt"}
    # MLX describes its weights under a key of its own, and names no method.
    is_mlx = isinstance(mlx := config.get("quantization"), dict) and {"bits", "group_size"} <= mlx.keys()
    if is_mlx and config.get("quantization_config") in (None, mlx):
        config["quantization_config"] = {"quant_method": "MLX"}
    return config


def write_atomically(path: Path, text: str) -> None:
    """Replace the file in one step, so that a kill leaves the old text or the new."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8", errors="backslashreplace")
    flush(partial)
    partial.replace(path)
    flush(path.parent)


def flush(path: Path) -> None:
    """Make a file, or a folder's list of names, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot flush a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def json_text(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=2) + "\n"


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json_text(content))


def side_files(folder: Path, patterns: Iterable[str] = CARRIED_FILES) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def judged_files(folder: Path) -> list[Path]:
    """Return every file but those of git and the download cache."""
    tops = [path for path in folder.iterdir() if path.name not in (".git", ".cache")]
    return [path for top in tops for path in (top, *top.rglob("*")) if path.is_file()]


def link_files(folder: Path, target: Path, paths: Iterable[Path] | None = None) -> None:
    """Make a folder's files, or `paths` among them, appear in `target` too. What is there already stays."""
    for path in judged_files(folder) if paths is None else paths:
        if not (link := target / path.relative_to(folder)).exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.absolute())


def hash_files(folder: Path, paths: Iterable[Path] | None = None) -> dict[str, str]:
    """Return the SHA-256 of each file, by its relative name."""
    names = sorted(path.relative_to(folder).as_posix() for path in (judged_files(folder) if paths is None else paths))
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(names, pool.map(_sha256, (folder / name for name in names)), strict=True))


def _is_private(key: str, value: Any) -> bool:
    if key in SECRET_KEYS:
        return bool(value) and isinstance(value, str | dict)
    if not isinstance(value, str):
        return False
    return bool(PRIVATE_VALUE.fullmatch(value) or (PLACE_KEYS.fullmatch(key) and LOCAL_PATH.match(value)))


def without_private_keys(content: dict[str, Any]) -> dict[str, Any]:
    """Drop saved credentials and local paths. No loader on another machine has a use for either."""
    kept = {key: value for key, value in content.items() if not _is_private(str(key), value)}
    return {key: without_private_keys(value) if isinstance(value, dict) else value for key, value in kept.items()}
