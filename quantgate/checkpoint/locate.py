"""Turns a folder name or a Hub id into files on this machine."""

import shlex
from dataclasses import dataclass
from fnmatch import fnmatchcase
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
from quantgate.core.errors import BadInput, RunFailed, first_line, quoted
from quantgate.core.hub_requests import Trouble, busy_hub, causes, lost_connection, with_retries
from quantgate.core.model_names import TRAINER_CHECKPOINT, hub_id_and_revision, short_name
from quantgate.core.progress import Progress
from quantgate.core.text import user_path

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# A Trainer also leaves training_args.bin, which holds no weights.
PICKLED = "*model*.bin"
GGUF = "in GGUF, llama.cpp's format, which quantgate does not read. Use the safetensors model that it was made from."
CONVERT_MODEL = (
    "import sys, transformers as t; "
    "[kind.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2]) "
    "for kind in (t.AutoModelForCausalLM, t.AutoTokenizer)]"
)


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

    def file_names(self) -> list[str]:
        return [*(path.name for path in self.folder.iterdir()), *(self.files_on_the_hub() or ())]

    @property
    def has_weights(self) -> bool:
        """Say whether a whole model's safetensors files, or their index, are on this machine."""
        return (self.folder / INDEX).exists() or any(self.folder.glob("model*.safetensors"))

    @property
    def is_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).exists() and not (self.has_weights and (self.folder / CONFIG).exists())

    @property
    def parts(self) -> "list[Location]":
        """Return the folders or repositories that it is made of. The last has the safetensors files of the model."""
        return [self]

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
        if self.commit:
            self.fetch(self._weight_files(), progress)

    def fetch(self, wanted: list[str], progress: Progress) -> None:
        if self.commit is None:
            return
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
    """Find a whole model, and download all of it but its weights."""
    return require_model(look_up(name, progress, revision))


def look_up(name: str, progress: Progress, revision: str | None = None) -> Location:
    """Find a folder or a repository, whatever it holds."""
    name, revision = hub_id_and_revision(name, revision)
    path = user_path(name)
    if path.is_dir():
        if revision is not None:
            raise BadInput(f"revision={revision} pins a Hub model, but {name} is a folder.")
        return _last_checkpoint(Location(name, path.resolve()), progress)
    if path.exists():
        kind = (
            GGUF
            if path.suffix.lower() == ".gguf"
            else "a file. Give the folder that holds config.json and the weights."
        )
        raise BadInput(f"{name} is {kind}")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise BadInput(f"There is no folder {name}.")
    side_files = [ADAPTER_CONFIG, *TOOL_FILES, *CARRIED_FILES, "*.py"]
    fetch = partial(snapshot_download, name, revision=revision, allow_patterns=[CONFIG, INDEX, *side_files])
    diagnose = partial(_lookup_trouble, repo=name, revision=revision)
    folder = Path(str(with_retries(fetch, diagnose, f"download of {name}", progress)))
    return Location(name, folder, commit=folder.name)


def _last_checkpoint(location: Location, progress: Progress) -> Location:
    """A Trainer's output folder stands for its last checkpoint, unless a model was saved into it too."""
    folder = location.folder
    steps = {
        int(found[1]): path.name for path in folder.iterdir() if (found := TRAINER_CHECKPOINT.fullmatch(path.name))
    }
    if not steps or any(path.suffix == ".safetensors" or fnmatchcase(path.name, PICKLED) for path in folder.iterdir()):
        return location
    progress.note(f"Taking {(last := steps[max(steps)])}, the last checkpoint in {location.name}.")
    return Location(str(Path(location.name, last)), (folder / last).resolve())


def require_model(location: Location) -> Location:
    """Refuse what is no whole model in safetensors files, and say what it is."""
    name, folder = location.name, location.folder
    if location.is_adapter:
        raise BadInput(
            f"{name} is a LoRA adapter, not a whole model. `quantgate quantize` merges it into its base, "
            "and it can be a validate.source."
        )
    if location.has_weights:
        return location
    files = location.file_names()
    if any(fnmatchcase(file, "model*.safetensors") for file in files):
        return location
    if any(file.lower().endswith(".gguf") for file in files):
        raise BadInput(f"{name} is {GGUF}")
    if any(fnmatchcase(file, PICKLED) for file in files):
        raise pickled(location, CONVERT_MODEL)
    if not (folder / CONFIG).exists():
        raise BadInput(f"{name} holds no model: it has neither {CONFIG} nor safetensors files.")
    return location


def pickled(location: Location, program: str) -> BadInput:
    """Return the error for `.bin` files. `program` is Python that converts its first argument into its second."""
    source = location.name if location.commit else str(location.folder)
    command = shlex.join(["python", "-c", program, source, f"{short_name(source)}-safetensors"])
    return BadInput(
        f"{location.name} has only pickled weights (.bin), which can run code when loaded. "
        f"If you trust them, this converts them to safetensors:{quoted(command)}"
    )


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
