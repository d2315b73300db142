"""From a folder name or a Hub id to files on this machine."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub import errors as hub_errors

from quantgate.checkpoint.files import (
    CARRIED_FILES,
    CONFIG,
    INDEX,
    MODELOPT_CONFIG,
    QUANTIZATION_FILES,
    SINGLE_FILE,
    read_json,
)
from quantgate.core.errors import BadInput, RunFailed, first_line

ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Location:
    name: str
    folder: Path
    commit: str | None = None  # Only on the Hub.

    def describe(self) -> dict[str, str | None]:
        return {"name": self.name, "commit": self.commit, "folder": str(self.folder)}

    def files_on_the_hub(self) -> list[str] | None:
        """Not all of them are downloaded. None if the Hub cannot be asked."""
        try:
            return HfApi().list_repo_files(self.name, revision=self.commit) if self.commit else []
        except Exception:  # The Hub's client has no one error type for being offline.
            return None

    def fetch_weights(self) -> None:
        """Download the tensors. `locate` leaves them, so that a bad recipe is refused first."""
        if self.commit is None:
            return
        wanted = [SINGLE_FILE]
        if (self.folder / INDEX).exists():
            shards = read_json(self.folder / INDEX).get("weight_map")
            wanted += sorted({str(name) for name in shards.values()}) if isinstance(shards, dict) else []
        _download(self.name, self.commit, wanted)


def locate(name: str, revision: str | None = None) -> Location:
    path = Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise BadInput(f"revision={revision} pins a Hub model, but {name} is a folder.")
        location = Location(name, path.resolve())
    elif path.exists():
        raise BadInput(f"{name} is a file. Give the folder that holds config.json and the safetensors files.")
    elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise BadInput(f"There is no folder {name}.")
    else:
        side_files = [ADAPTER_CONFIG, MODELOPT_CONFIG, *QUANTIZATION_FILES, *CARRIED_FILES]
        folder = _download(name, revision, [CONFIG, INDEX, *side_files])
        location = Location(name, folder, commit=folder.name)
    _require_model(location)
    return location


def _require_model(location: Location) -> None:
    folder = location.folder
    has_weights = (folder / INDEX).exists() or any(folder.glob("model*.safetensors"))
    if (folder / ADAPTER_CONFIG).exists() and not (has_weights and (folder / CONFIG).exists()):
        raise BadInput(
            f"{location.name} is a LoRA adapter, not a whole model. Merge it into its base model first "
            "(peft's merge_and_unload, then save_pretrained), and use the merged folder."
        )
    if not has_weights and any(folder.glob("*.bin")):
        raise BadInput(
            f"{location.name} has only pickled weights (.bin), which can run code when loaded. "
            "Convert them to safetensors."
        )
    if not has_weights and not (folder / CONFIG).exists():
        raise BadInput(f"{location.name} holds no model: it has neither {CONFIG} nor safetensors files.")


def _download(repo: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns))
    except hub_errors.GatedRepoError as error:
        raise BadInput(f"{repo} is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
    except hub_errors.RevisionNotFoundError as error:
        raise BadInput(f"{repo} has no revision {revision}.") from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise BadInput(
            f"{repo} is neither a folder nor a model on the Hub. Check the spelling; "
            "for a private model, run `hf auth login`."
        ) from error
    except (hub_errors.LocalEntryNotFoundError, hub_errors.HfHubHTTPError) as error:
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        status = getattr(getattr(error, "response", None), "status_code", status)
        if status is None:
            raise BadInput(f"{repo} is not a folder, and the Hub cannot be reached to look for it.") from error
        kind = BadInput if status in (401, 403, 404) else RunFailed
        raise kind(f"{repo} is not a folder, and the Hub answered {status}: {first_line(error)}") from error
