"""Writes a checkpoint's config and tokenizer files, and mends those of their faults that have one right cure."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from quantgate.checkpoint.files import CONFIG, read_json, side_files, without_private_keys, write_json
from quantgate.model.storage.tokenizer import GENERATION_CONFIG, TOKENIZER_FILE, Tokenizer
from quantgate.model.structure.config import TEXT_CONFIG, vllm_needs
from quantgate.model.structure.spec import ModelSpec
from quantgate.report.schema import Finding


class MendedConfig(NamedTuple):
    config: dict[str, Any]
    # A clause on each change.
    changes: list[str]


class MendedFiles(NamedTuple):
    # By name, the new content of the JSON files that need it.
    files: dict[str, dict[str, Any]]
    changes: list[str]


def mend_config(model: ModelSpec) -> MendedConfig:
    """Add what servers need and transformers does without."""
    import transformers

    config, changes = dict(model.stored_config), []
    # Another of transformers' classes means another kind of model, such as a classifier. Others name custom code.
    if not model.names_its_class and {*map(str, config.get("architectures") or ())}.isdisjoint(dir(transformers)):
        config["architectures"] = [model.class_name]
        changes.append(f"config.json names {model.class_name} in `architectures`, by which servers pick its code")
    lacking = [need for need in vllm_needs(model.config) if need.stated is None]
    for part, key, wanted, _ in lacking:
        config |= {part: (config.get(part) or {}) | {key: wanted}} if part else {key: wanted}
    if lacking:
        keys = " and ".join(need.dotted for need in lacking)
        changes.append(f"config.json has {keys}, without which vLLM fails or computes another model")
    return MendedConfig(config, changes)


def mend_tokenizer(tokenizer: Tokenizer, vocabulary: int) -> MendedFiles:
    files, changes = {}, []
    if missing := sorted(tokenizer.missing_stops(vocabulary)):
        stops = [*sorted(tokenizer.generation_stops), *missing]
        files[GENERATION_CONFIG] = tokenizer.generation_config | {"eos_token_id": stops}
        changes.append(f"{GENERATION_CONFIG} stops at {tokenizer.decode(missing)!r:.80}, which ends an answer")
    if forced := tokenizer.forced_lengths():
        files[TOKENIZER_FILE] = tokenizer.stored | dict.fromkeys(forced)
        changes.append(f"{TOKENIZER_FILE} no longer {' or '.join(forced.values())}")
    return MendedFiles(files, changes)


def mend_warning(change: str) -> Finding:
    return Finding(check="mended", severity="warn", message=f"A fault is mended: in the new checkpoint, {change}.")


def source_mends(model: ModelSpec, tokenizer: Tokenizer) -> list[str]:
    """Say how a checkpoint's files will differ from those of this source, which `tokenizer` was read from."""
    was_flat = TEXT_CONFIG in model.stored_config.keys() - read_json(tokenizer.folder / CONFIG).keys()
    nested = [f"config.json has the text model's keys in `{TEXT_CONFIG}`, where transformers looks for them"]
    return nested * was_flat + mend_config(model).changes + mend_tokenizer(tokenizer, model.vocabulary).changes


def portable(config: dict[str, Any]) -> dict[str, Any]:
    """Drop what is private, and `auto_map`, whose code stays behind: transformers' own classes are what is run."""
    parts = {key: value for key, value in without_private_keys(config).items() if key != "auto_map"}
    return {key: portable(value) if isinstance(value, dict) else value for key, value in parts.items()}


def write_side_files(tokenizer: Tokenizer, model: ModelSpec, target: Path) -> None:
    """Write all but config.json, from the folder that `tokenizer` was read from."""
    for path in side_files(tokenizer.folder):
        copy = target / path.relative_to(tokenizer.folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    for name, content in mend_tokenizer(tokenizer, model.vocabulary).files.items():
        write_json(target / name, content)
    for path in side_files(target, ["*_config.json"]):
        if portable(content := read_json(path)) != content:
            write_json(path, portable(content))


@contextmanager
def as_written(tokenizer: Tokenizer, model: ModelSpec) -> Iterator[Tokenizer]:
    """Give the tokenizer that a checkpoint of this source will have."""
    if not mend_tokenizer(tokenizer, model.vocabulary).files:
        yield tokenizer
        return
    with tempfile.TemporaryDirectory(prefix="quantgate-") as name:
        write_side_files(tokenizer, model, folder := Path(name))
        write_json(folder / CONFIG, dict(model.stored_config))
        yield Tokenizer(folder)
