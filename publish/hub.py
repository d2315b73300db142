"""One atomic commit to the Hub: upload, commit, and read the hashes back."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile
from huggingface_hub.errors import HfHubHTTPError, LocalTokenNotFoundError

from quantgate.checkpoint.files import SIDE_FILES, WEIGHT_SUFFIXES
from quantgate.errors import BadInput, RunFailed
from quantgate.progress import Progress
from quantgate.publish.settings import PushSettings

# Left beside new weights, any of these could change what an engine loads.
STALE_PATTERNS = (
    *(f"*{suffix}" for suffix in WEIGHT_SUFFIXES),
    *(pattern for pattern in SIDE_FILES if not pattern.startswith(("LICENSE", "NOTICE"))),
    "*.index.json", "quant*_config.json", "adapter_config.json", "quantgate_repairs.json",
)  # fmt: skip
# A file up to this size is read once, so that what is hashed is what is sent.
SMALL_BYTES = 16 << 20
RETRY_SECONDS = (1, 4, 15, 60, 180)
LONGEST_WAIT = 600
Answer = TypeVar("Answer")


class Upload(NamedTuple):
    content: Path | bytes
    sha256: str


class Commit(NamedTuple):
    id: str
    url: str
    deleted: list[str]


class FileChanged(Exception):
    """Holds the name of a file that no longer has the hash that was cleared."""


class Hub:
    def __init__(self, settings: PushSettings, progress: Progress) -> None:
        self.settings, self.repo, self.progress = settings, str(settings.repo), progress
        self.api = HfApi(library_name="quantgate")

    def check_login(self) -> None:
        self._patiently(self.api.whoami)

    def card_metadata(self, repo: str, revision: str | None) -> dict[str, object]:
        """Empty if the model is not there to be read."""
        try:
            card = self._patiently(lambda: self.api.model_info(repo, revision=revision)).card_data
        except BadInput:
            return {}
        return card.to_dict() if card else {}

    def commit(self, uploads: Mapping[str, Upload], message: str) -> Commit:
        settings, api = self.settings, self.api
        self._patiently(lambda: api.create_repo(self.repo, private=settings.private, exist_ok=True))
        if settings.branch != "main":
            self._patiently(lambda: api.create_branch(self.repo, branch=settings.branch, exist_ok=True))
        parent = self._head()
        stale = [name for name in self._tree(parent) if name not in uploads and _is_stale(name)]
        sizes = {name: _size(upload.content) for name, upload in uploads.items()}
        additions = []
        with self.progress.stage("Uploading", sum(sizes.values())) as advance:
            for name, upload in uploads.items():
                additions.append(self._patiently(partial(self._upload, name, upload)))
                advance(sizes[name])

        def attempt() -> tuple[str, str]:
            # An earlier attempt may have been made, and only its answer lost.
            if not self._differences(head := self._head(), uploads):
                return head, f"{api.endpoint}/{self.repo}/commit/{head}"
            made = api.create_commit(
                self.repo,
                [*additions, *(CommitOperationDelete(name, is_folder=False) for name in stale)],
                commit_message=message,
                revision=settings.branch,
                create_pr=settings.pull_request,
                parent_commit=parent,
            )
            return made.oid, made.pr_url or made.commit_url

        commit, url = self._patiently(attempt)
        if wrong := self._differences(commit, uploads):
            raise RunFailed(f"Commit {commit} of {self.repo} does not hold {wrong[0]} as it was sent. Do not serve it.")
        return Commit(commit, url, stale)

    def _upload(self, name: str, upload: Upload) -> CommitOperationAdd:
        """The Hub keeps a large file until a commit names it, and does not ask for it again."""
        content = upload.content
        small = content.read_bytes() if isinstance(content, Path) and _size(content) <= SMALL_BYTES else content
        addition = CommitOperationAdd(name, small)
        settings = self.settings
        self.api.preupload_lfs_files(self.repo, [addition], revision=settings.branch, create_pr=settings.pull_request)
        if addition.upload_info.sha256.hex() != upload.sha256:
            raise FileChanged(name)
        return addition

    def _head(self) -> str:
        return str(self._patiently(lambda: self.api.model_info(self.repo, revision=self.settings.branch)).sha)

    def _tree(self, commit: str) -> dict[str, RepoFile]:
        entries = self._patiently(lambda: list(self.api.list_repo_tree(self.repo, revision=commit, recursive=True)))
        return {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}

    def _differences(self, commit: str, uploads: Mapping[str, Upload]) -> list[str]:
        tree = self._tree(commit)
        wrong = [name for name, upload in uploads.items() if name not in tree or not _holds(tree[name], upload)]
        return wrong + [name for name in tree if name not in uploads and _is_stale(name)]

    def _patiently(self, request: Callable[[], Answer]) -> Answer:
        """Errors are put in our own words, because the client's can quote a token or a signed address."""
        for pause in (*RETRY_SECONDS, None):
            try:
                with _client_silenced():
                    return request()
            except Exception as error:
                if (trouble := _passing_trouble(error, self.repo)) is None:
                    raise
                if pause is None:
                    raise RunFailed(
                        f"The push stopped, since {trouble[0]}. The same command goes on with what is left."
                    ) from None
                pause = min(max(pause, trouble[1]), LONGEST_WAIT)
                self.progress.note(f"Trying again in {pause} s, since {trouble[0]}.")
                time.sleep(pause)
        raise AssertionError("unreachable")


def _passing_trouble(error: BaseException, repo: str) -> tuple[str, int] | None:
    """What went wrong and how long the Hub asks us to wait. Raises for an answer that will not change."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, BadInput | RunFailed):
        if isinstance(cause, LocalTokenNotFoundError):
            raise BadInput("There is no Hub token. Run `hf auth login`, or set HF_TOKEN.") from None
        if isinstance(cause, HfHubHTTPError):
            status, wait = cause.response.status_code, cause.response.headers.get("Retry-After", "")
            if status == 429 or status >= 500:
                return f"the Hub answered {status}", int(wait) if wait.isdecimal() else 0
            raise _refusal(status, repo) from None
        # By name, since the client's HTTP library differs between its versions.
        if isinstance(cause, ConnectionError) or any(own.__name__ == "TransportError" for own in type(cause).__mro__):
            return "the connection to the Hub failed", 0
        cause = cause.__cause__
    return None


def _refusal(status: int, repo: str) -> Exception:
    if status in (409, 412):
        return RunFailed(
            f"Someone else committed to {repo} during the push, so nothing of ours was committed. "
            "Look at their change; the same command then commits on top of it."
        )
    advice = {
        401: "the token is missing, wrong or expired. Run `hf auth login`, or set HF_TOKEN",
        403: f"the token may not write to {repo}. It needs write access there, and the account room for the files; "
        "without access, try pull_request=true",
        404: f"{repo} or the branch does not exist, or the token cannot see it",
    }
    kind = BadInput if status in advice else RunFailed
    return kind(f"The Hub answered {status}: {advice.get(status, 'it refuses the request')}.")


@contextmanager
def _client_silenced() -> Iterator[None]:
    """The client's own notes on retries hold signed addresses."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def _size(content: Path | bytes) -> int:
    return content.stat().st_size if isinstance(content, Path) else len(content)


def _is_stale(name: str) -> bool:
    """Other folders may hold other models, which no engine loads unasked."""
    return any(fnmatch(name, pattern) and name.count("/") == pattern.count("/") for pattern in STALE_PATTERNS)


def _holds(remote: RepoFile, upload: Upload) -> bool:
    if remote.lfs:
        return remote.lfs.sha256 == upload.sha256
    if remote.size != _size(upload.content):
        return False
    content = upload.content.read_bytes() if isinstance(upload.content, Path) else upload.content
    return remote.blob_id == hashlib.sha1(b"blob %d\0%s" % (len(content), content), usedforsecurity=False).hexdigest()
