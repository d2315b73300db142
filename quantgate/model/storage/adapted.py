"""Finds a source model, which may be a LoRA adapter with its base."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from quantgate.checkpoint.files import (
    CARRIED_FILES,
    CONFIG,
    INDEX,
    TOKENIZER_FILES,
    link_files,
    read_config,
    side_files,
    write_json,
)
from quantgate.checkpoint.locate import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    Location,
    locate,
    look_up,
    pickled,
    require_model,
)
from quantgate.core.errors import BadInput
from quantgate.core.progress import Progress
from quantgate.core.text import user_path
from quantgate.model.storage.lora import Adapter, adapter_config
from quantgate.model.storage.source import BASE_CONFIG, source_spec
from quantgate.model.storage.tokenizer import GENERATION_CONFIG

CONVERT_ADAPTER = (
    "import os, shutil, sys, torch, huggingface_hub as h, safetensors.torch as s; source, target = sys.argv[1:]; "
    "shutil.copytree(source if os.path.isdir(source) else h.snapshot_download(source), target); "
    's.save_file(torch.load(target + "/adapter_model.bin", "cpu"), target + "/adapter_model.safetensors")'
)
TEMPLATE_FILES = ("chat_template.*", "additional_chat_templates/*")


@dataclass(frozen=True, kw_only=True)
class Adapted(Location):
    """Its folder has the merged model's config, and links to the files of the adapter and of its base."""

    adapter: Location
    base: Location
    # Deletes the folder when this object goes.
    scratch: tempfile.TemporaryDirectory[str]

    @property
    def parts(self) -> list[Location]:
        return [self.adapter, self.base]

    def fetch_weights(self, progress: Progress) -> None:
        self.base.fetch_weights(progress)
        self.link_weights()

    def link_weights(self) -> None:
        link_files(self.base.folder, self.folder, side_files(self.base.folder, (INDEX, "*.safetensors")))


def locate_source(name: str, progress: Progress, revision: str | None = None, base: str | None = None) -> Location:
    """Find a source model. `base` takes the place of the model that an adapter's config names."""
    found = look_up(name, progress, revision)
    if not found.is_adapter:
        if base:
            raise BadInput(f"base={base} is for a LoRA adapter, and {found.name} is none.")
        return require_model(found)
    origin = _base_of(found, base, progress)
    found.fetch([ADAPTER_WEIGHTS], progress)
    if not (found.folder / ADAPTER_WEIGHTS).exists():
        is_pickled = "adapter_model.bin" in found.file_names()
        raise pickled(found, CONVERT_ADAPTER) if is_pickled else BadInput(f"{found.name} has no {ADAPTER_WEIGHTS}.")
    config = Adapter(found.folder, source_spec(origin.folder)).merged_config()
    folder = Path((scratch := tempfile.TemporaryDirectory(prefix="quantgate-")).name)
    write_json(folder / CONFIG, config)
    write_json(folder / BASE_CONFIG, read_config(origin.folder))
    link_files(found.folder, folder, side_files(found.folder, (ADAPTER_CONFIG, ADAPTER_WEIGHTS, *CARRIED_FILES)))
    link_files(origin.folder, folder, _inherited_files(found.folder, origin.folder))
    adapted = Adapted(found.name, folder, found.commit, adapter=found, base=origin, scratch=scratch)
    adapted.link_weights()
    progress.note(f"{found.name} is a LoRA adapter. It is merged into {origin.name} as the weights are read.")
    return adapted


def _base_of(adapter: Location, chosen: str | None, progress: Progress) -> Location:
    config = adapter_config(adapter.folder)
    name, revision = (chosen, None) if chosen else (config.get("base_model_name_or_path"), config.get("revision"))
    cure = "" if chosen else " Name the unquantized model to merge it into with base=<a Hub id or a folder>."
    if not (name and isinstance(name, str) and isinstance(revision, str | None)):
        raise BadInput(f"{ADAPTER_CONFIG} names no base model.{cure}")
    # Whoever published an adapter must not choose which of this machine's models is read, and perhaps pushed.
    if adapter.commit and not chosen and user_path(name).exists():
        raise BadInput(f"{adapter.name} is on the Hub, but names the folder {name:.200} as its base.{cure}")
    try:
        source_spec((base := locate(name, progress, None if user_path(name).exists() else revision)).folder)
    except BadInput as error:
        raise BadInput(f"The adapter's base, {name:.200}: {error}{cure}") from error
    return base


def _inherited_files(adapter: Path, base: Path) -> list[Path]:
    """Return the base's side files, less those that would hide or contradict a tokenizer saved with the adapter."""
    replaced = set(side_files(base, TEMPLATE_FILES)) if (adapter / "tokenizer_config.json").exists() else set()
    if (adapter / "tokenizer.json").exists():
        replaced |= set(side_files(base, TOKENIZER_FILES)) - {base / GENERATION_CONFIG}
    return [path for path in side_files(base) if path not in replaced]
