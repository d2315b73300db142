"""Writes the repaired copy, shard by shard. What does not change is copied as it is."""

import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

from safetensors import safe_open

from quantgate.checkpoint.files import CONFIG, FACTORS_FILE, INDEX, WEIGHT_SUFFIXES, judged_files, read_json, write_json
from quantgate.checkpoint.tensors import save_shard
from quantgate.core.errors import BadInput
from quantgate.core.progress import Advance
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.config import with_text_settings
from quantgate.repair.padding import Padding, Sizes
from quantgate.repair.rewrites import Change, Rewrite, all_changes, changed

FACTORS_VERSION = 1


def write_repaired(
    model: StoredModel, rewrites: list[Rewrite], sizes: Sizes, config: dict[str, Any], folder: Path, advance: Advance
) -> None:
    """Write the repaired copy. `config` is the old one, with any new dtype, and `advance` gets 1 for each shard."""
    changes: dict[str, list[Change]] = defaultdict(list)
    for change in (change for rewrite in rewrites for change in all_changes(model, rewrite)):
        changes[change.name].append(change)
    settings = {key: value for rewrite in rewrites for key, value in rewrite.config.items()}
    # A wrapper has this key beside its text model's.
    untied = {key: value for key, value in settings.items() if key == "tie_word_embeddings"}
    config = with_text_settings(config, settings | sizes) | untied
    padding, spec = Padding(model, sizes), model.spec
    embedding, head = f"{spec.embedding}.weight", f"{spec.head}.weight"
    needs_head = bool(untied) and head not in model.tensors
    keys = {name: header.key for name, header in model.tensors.headers.items()}
    growth = 0
    for file in model.tensors.files:
        names = [name for name, header in model.tensors.headers.items() if header.file == file]
        if any(changes[name] or padding.changes(name) or (needs_head and name == embedding) for name in names):
            # These tensors are views of the mapped file, so only the changed ones take memory.
            with safe_open(model.folder / file, "pt") as shard:
                tensors = {keys[name]: shard.get_tensor(keys[name]) for name in names}
                growth -= sum(tensor.nbytes for tensor in tensors.values())
                if needs_head and embedding in names:
                    tensors[head] = changed(tensors[keys[embedding]].clone(), changes[head])
                for name in names:
                    stored, first_row = tensors[keys[name]], model.tensors.headers[name].every_other_row
                    if first_row is None:
                        tensors[keys[name]] = padding.apply(name, changed(stored, changes[name]))
                    elif changes[name]:
                        tensors[keys[name]] = joined = stored.clone()
                        joined[first_row::2] = changed(stored[first_row::2], changes[name])
                growth += sum(tensor.nbytes for tensor in tensors.values())
                save_shard(tensors, folder / file)
        else:
            shutil.copyfile(model.folder / file, folder / file)
        advance(1)
    _copy_other_files(model.folder, folder)
    if config != model.spec.stored_config:
        # What was read from ModelOpt's own file stays there.
        moved = model.spec.stored_config.keys() - read_json(model.folder / CONFIG).keys()
        write_json(folder / CONFIG, {key: value for key, value in config.items() if key not in moved})
    if growth and (folder / INDEX).exists():
        index = read_json(folder / INDEX)
        index["weight_map"] |= {head: index["weight_map"][keys[embedding]]} if needs_head else {}
        if isinstance(index.get("metadata"), dict) and isinstance(index["metadata"].get("total_size"), int):
            index["metadata"]["total_size"] += growth
        write_json(folder / INDEX, index)
    if rewrites or sizes:
        record_factors(model, rewrites, sizes, folder)


def _copy_other_files(source: Path, target: Path) -> None:
    for path in judged_files(source):
        # Other copies of the weights would stay unrepaired beside the repaired ones.
        if path.suffix not in WEIGHT_SUFFIXES and not path.name.endswith(".bin.index.json"):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def record_factors(model: StoredModel, rewrites: list[Rewrite], sizes: Sizes, folder: Path) -> None:
    """Store the factors beside the new weights, since an adapter for the old ones needs them too."""
    path = folder / FACTORS_FILE
    record: dict[str, Any] = read_json(path) if path.exists() else {"version": FACTORS_VERSION, "repairs": []}
    if record.get("version") != FACTORS_VERSION or not isinstance(record.get("repairs"), list):
        raise BadInput(f"{FACTORS_FILE} is not of version {FACTORS_VERSION}, so this quantgate cannot add to it.")
    scalings = [scaling.to_json() for rewrite in rewrites for scaling in rewrite.scalings]
    record["repairs"].append(
        {"scalings": scalings, "padding": {key: [model.spec.size(key), size] for key, size in sizes.items()}}
    )
    write_json(path, record)
