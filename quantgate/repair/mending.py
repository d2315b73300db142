"""Faults of a model's config and tokenizer files that have one right cure. No weight changes for them."""

from typing import Any, NamedTuple

from quantgate.model.architecture import Architecture
from quantgate.model.served_config import vllm_needs
from quantgate.model.tokenizer import GENERATION_CONFIG, TOKENIZER_FILE, Tokenizer
from quantgate.report.schema import Finding


class MendedConfig(NamedTuple):
    config: dict[str, Any]
    # A clause on each change.
    changes: list[str]


class MendedFiles(NamedTuple):
    # By name, the new content of the JSON files that need it.
    files: dict[str, dict[str, Any]]
    changes: list[str]


def mend_config(model: Architecture) -> MendedConfig:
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
