"""Turns a folder name or a Hub id into files on this machine."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, constants, snapshot_download
from huggingface_hub import errors as hub_errors

from quantgate.checkpoint.files import (
    CARRIED_FILES,
    CONFIG,
    INDEX,
    SINGLE_FILE,
    TOOL_FILES,
    WEIGHT_SUFFIXES,
    read_json,
)
from quantgate.core.errors import BadInput, RunFailed, first_line
from quantgate.core.hub_requests import Trouble, busy_hub, causes, lost_connection, with_retries
from quantgate.core.progress import Progress
from quantgate.core.text import user_path

ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Location:
    name: str
    folder: Path
    commit: str | None = None  # Only on the Hub.

    def files_on_the_hub(self) -> list[str] | None:
        """Return the names of all the repository's files, downloaded or not.

        None means that the Hub cannot be asked.
        """
        try:
            return HfApi().list_repo_files(self.name, revision=self.commit) if self.commit else []
        except Exception:  # The Hub's client has no one error type for being offline.
            return None

    @property
    def weights(self) -> "Location":
        """Return where its safetensors files come from."""
        return self

    def _weight_files(self) -> list[str]:
        shards = read_json(self.folder / INDEX).get("weight_map") if (self.folder / INDEX).exists() else None
        return sorted({SINGLE_FILE, *map(str, shards.values() if isinstance(shards, dict) else ())})

    def files_to_download(self) -> list[str]:
        """Return the files of tensors that the Hub has and this machine lacks."""
        remote = self.files_on_the_hub() or ()
        wanted = (name for name in remote if "/" not in name and not (self.folder / name).exists())
        return sorted(set(wanted).intersection(self._weight_files())) if remote else []

    def fetch_weights(self, progress: Progress) -> None:
        """Download the tensors. `locate` leaves them, so that a bad recipe is refused first."""
        if self.commit is None:
            return
        wanted = self._weight_files()
        # Files that have arrived stay in the cache, so each try goes on with the rest.
        with_retries(
            partial(snapshot_download, self.name, revision=self.commit, allow_patterns=wanted),
            partial(download_trouble, repo=self.name),
            f"download of {self.name}",
            progress,
            count_done=lambda: sum((self.folder / name).exists() for name in wanted),
        )

    def fetch_other_files(self, progress: Progress) -> None:
        """Download all that is no weight, such as the README, for a copy that is to lose nothing."""
        if self.commit is not None:
            weights = [f"*{suffix}" for suffix in (*WEIGHT_SUFFIXES, ".onnx_data")]
            fetch = partial(snapshot_download, self.name, revision=self.commit, ignore_patterns=weights)
            with_retries(fetch, partial(download_trouble, repo=self.name), f"download of {self.name}", progress)


def locate(name: str, progress: Progress, revision: str | None = None) -> Location:
    path = user_path(name)
    if path.is_dir():
        if revision is not None:
            raise BadInput(f"revision={revision} pins a Hub model, but {name} is a folder.")
        location = Location(name, path.resolve())
    elif path.exists():
        raise BadInput(f"{name} is a file. Give the folder that holds config.json and the safetensors files.")
    elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise BadInput(f"There is no folder {name}.")
    else:
        side_files = [ADAPTER_CONFIG, *TOOL_FILES, *CARRIED_FILES, "*.py"]
        fetch = partial(snapshot_download, name, revision=revision, allow_patterns=[CONFIG, INDEX, *side_files])
        diagnose = partial(_lookup_trouble, repo=name, revision=revision)
        folder = Path(str(with_retries(fetch, diagnose, f"download of {name}", progress)))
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


def _lookup_trouble(error: Exception, repo: str, revision: str | None) -> Trouble:
    """Wait only for a busy Hub. Without a network, the name is more likely a misspelt folder."""
    if isinstance(error, hub_errors.RevisionNotFoundError):
        raise BadInput(f"{repo} has no revision {revision}.") from error
    if isinstance(error, hub_errors.LocalEntryNotFoundError) and not _http_error(error):
        raise BadInput(f"{repo} is not a folder, and the Hub cannot be reached to look for it.") from error
    return download_trouble(error, repo)


def download_trouble(error: Exception, repo: str) -> Trouble:
    """Say what went wrong, or raise for an error that will not pass."""
    if isinstance(error, hub_errors.GatedRepoError):
        raise BadInput(f"{repo} is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
    if trouble := next(filter(None, map(busy_hub, causes(error))), None):
        return trouble
    if isinstance(error, hub_errors.RepositoryNotFoundError | hub_errors.HFValidationError):
        raise BadInput(
            f"{repo} is neither a folder nor a model on the Hub. Check the spelling; "
            "for a private model, run `hf auth login`."
        ) from error
    if answer := _http_error(error):
        kind = BadInput if (status := answer.response.status_code) in (401, 403, 404) else RunFailed
        raise kind(f"{repo} is not a folder, and the Hub answered {status}: {first_line(error)}") from error
    if constants.HF_HUB_OFFLINE:
        raise BadInput(f"The weights of {repo} are not all in the cache, and HF_HUB_OFFLINE is set.") from error
    if trouble := next(filter(None, map(lost_connection, causes(error))), None):
        return trouble
    if isinstance(error, OSError) and error.errno:
        raise RunFailed(f"The download of {repo} cannot be stored: {error.strerror}. Set HF_HOME.") from error
    # Xet has many errors for a transfer that broke, and a file that was cut short is a plain OSError.
    return Trouble(f"the Hub's client raised {type(error).__name__}")


def _http_error(error: Exception) -> hub_errors.HfHubHTTPError | None:
    return next((cause for cause in causes(error) if isinstance(cause, hub_errors.HfHubHTTPError)), None)
