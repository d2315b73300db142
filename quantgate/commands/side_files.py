"""The config and the other small files of new weights: the source's, with faults mended that have one right cure."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quantgate.checkpoint.files import CARRIED_FILES, CONFIG, read_json, side_files, write_json
from quantgate.checkpoint.private_keys import without_private_keys
from quantgate.model.architecture import Architecture
from quantgate.model.config import TEXT_CONFIG
from quantgate.model.tokenizer import Tokenizer
from quantgate.repair.mending import mend_config, mend_tokenizer


def source_mends(model: Architecture, tokenizer: Tokenizer) -> list[str]:
    """Say how a checkpoint's files will differ from those of this source, which `tokenizer` was read from."""
    was_flat = TEXT_CONFIG in model.stored_config.keys() - read_json(tokenizer.folder / CONFIG).keys()
    nested = [f"config.json has the text model's keys in `{TEXT_CONFIG}`, where transformers looks for them"]
    return nested * was_flat + mend_config(model).changes + mend_tokenizer(tokenizer, model.vocabulary).changes


def portable(config: dict[str, Any]) -> dict[str, Any]:
    """Drop what is private, and `auto_map`, whose code stays behind: transformers' own classes are what is run."""
    parts = {key: value for key, value in without_private_keys(config).items() if key != "auto_map"}
    return {key: portable(value) if isinstance(value, dict) else value for key, value in parts.items()}


def write_side_files(tokenizer: Tokenizer, model: Architecture, target: Path) -> None:
    """Write all but config.json, from the folder that `tokenizer` was read from."""
    for path in side_files(tokenizer.folder, CARRIED_FILES):
        copy = target / path.relative_to(tokenizer.folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    for name, content in mend_tokenizer(tokenizer, model.vocabulary).files.items():
        write_json(target / name, content)
    for path in side_files(target, ["*_config.json"]):
        if portable(content := read_json(path)) != content:
            write_json(path, portable(content))


@contextmanager
def as_written(tokenizer: Tokenizer, model: Architecture) -> Iterator[Tokenizer]:
    """Give the tokenizer that a checkpoint of this source will have."""
    if not mend_tokenizer(tokenizer, model.vocabulary).files:
        yield tokenizer
        return
    with tempfile.TemporaryDirectory(prefix="quantgate-") as name:
        write_side_files(tokenizer, model, folder := Path(name))
        write_json(folder / CONFIG, dict(model.stored_config))
        yield Tokenizer(folder)
