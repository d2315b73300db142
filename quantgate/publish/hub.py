"""Makes one atomic commit to the Hub: it uploads, commits, and reads the hashes back."""

import hashlib
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile
from huggingface_hub.errors import HfHubHTTPError, LocalTokenNotFoundError

from quantgate.checkpoint.files import CONFIG, FACTORS_FILE, TOKENIZER_FILES, WEIGHT_SUFFIXES
from quantgate.core.errors import BadInput, RunFailed
from quantgate.core.hub_requests import Response, Trouble, busy_hub, causes, lost_connection, with_retries
from quantgate.core.progress import Progress
from quantgate.publish.card import CARD_FILE, Published
from quantgate.publish.public_summary import SUMMARY_FILE
from quantgate.publish.push_checks import matches, source_objection
from quantgate.publish.settings import PushSettings

# Left beside new weights, any of these could change what an engine loads.
STALE_PATTERNS = (
    *(f"*{suffix}" for suffix in WEIGHT_SUFFIXES),
    *TOKENIZER_FILES,
    "*.index.json", "quant*_config.json", "adapter_config.json", FACTORS_FILE,
)  # fmt: skip
# A file up to this size is read once, so that what is hashed is what is sent.
SMALL_BYTES = 16 << 20
PAGES = (CARD_FILE, SUMMARY_FILE)


class Upload(NamedTuple):
    content: Path | bytes
    sha256: str

    @classmethod
    def of(cls, content: bytes) -> "Upload":
        return cls(content, hashlib.sha256(content).hexdigest())


class Commit(NamedTuple):
    id: str
    url: str
    deleted: list[str]


class Refused(Exception):
    """Holds the reason why nothing may be committed."""


class NotThere(BadInput):
    """The Hub has no such repository or branch, or does not show it to this token."""


class Hub:
    def __init__(self, settings: PushSettings, progress: Progress) -> None:
        self.settings, self.repo, self.progress = settings, str(settings.repo), progress
        self.api = HfApi(library_name="quantgate")

    def check_login(self) -> None:
        if not _may_write(self._patiently(self.api.whoami).get("auth", {}).get("accessToken", {}), self.repo):
            raise BadInput(
                f"The Hub token may not write to {self.repo}. Make one with write access there, and run "
                "`hf auth login` or set HF_TOKEN."
            )

    def card_metadata(self, repo: str, revision: str | None) -> dict[str, object]:
        """Return the metadata of a model's card, which is empty if the model cannot be read."""
        try:
            card = self._patiently(lambda: self.api.model_info(repo, revision=revision)).card_data
        except BadInput:
            return {}
        return card.to_dict() if card else {}

    def require_other_than(self, sources: list[str]) -> None:
        """Refuse a repository that is one of these. One that has been renamed or moved answers to its old name too."""

        def present_name(repo: str) -> str:
            with suppress(BadInput):
                return str(self._patiently(lambda: self.api.model_info(repo)).id)
            return repo

        if sources and (refusal := source_objection(present_name(self.repo), list(map(present_name, sources)))):
            raise Refused(refusal)

    def look_ahead(self, uploads: Mapping[str, Upload]) -> None:
        """Refuse what a commit would refuse, before anything is created. A new branch would start from main."""
        for branch in dict.fromkeys((self.settings.branch, "main")):
            with suppress(NotThere):
                self._checked_head(branch, uploads)
                return

    def _checked_head(self, branch: str, uploads: Mapping[str, Upload]) -> tuple[str, Published]:
        """Return the branch's commit and what was last published there, if `uploads` may go on top of it."""
        info = self._patiently(lambda: self.api.model_info(self.repo, revision=branch))
        if self.settings.private and info.private is False:
            raise Refused("the repository is public, and private=true. To publish there, set private=false")
        tree = self._tree(commit := str(info.sha))
        last = Published.from_bytes(*(self._read(name, commit) if name in tree else b"" for name in PAGES))
        if not self.settings.overwrite:
            self._require_replaceable(uploads, commit, tree, last)
        return commit, last

    def _require_replaceable(
        self, uploads: Mapping[str, Upload], commit: str, tree: dict[str, RepoFile], last: Published
    ) -> None:
        """Refuse to undo what anyone but quantgate has done. Before the weights are made, there are no `uploads`."""

        def sha256(name: str) -> str:
            return lfs.sha256 if (lfs := tree[name].lfs) else hashlib.sha256(self._read(name, commit)).hexdigest()

        going = [
            name
            for name, remote in tree.items()
            if (not _holds(remote, uploads[name]) if name in uploads else _is_stale(name) or name == CONFIG)
        ]
        pushed = last.part("files")
        foreign = [name for name in going if name not in pushed or pushed[name] != sha256(name)]
        if any(name.endswith(WEIGHT_SUFFIXES) for name in foreign):
            raise Refused(
                f"it holds weights that quantgate did not push. These files would go: {', '.join(going)}. "
                "Choose another repo, or replace them with push.overwrite=true"
            )
        deleted = [name for name in uploads if name in pushed and name not in tree]
        if undone := [*foreign, *deleted, *[f"quantgate's section of {CARD_FILE}"] * last.section_is_edited]:
            raise Refused(
                f"the push would undo what was done on the Hub to {', '.join(undone)}. Make the same change to the "
                "checkpoint and validate it, or undo it with push.overwrite=true"
            )

    def _read(self, name: str, commit: str) -> bytes:
        with tempfile.TemporaryDirectory() as cache:
            fetch = partial(self.api.hf_hub_download, self.repo, name, revision=commit, cache_dir=cache)
            return Path(str(self._patiently(fetch))).read_bytes()

    def commit(
        self, files: Mapping[str, Upload], pages: Callable[[Published], Mapping[str, str]], message: str
    ) -> Commit:
        """Commit the model's `files`, and the `pages` that are made from those which the branch has now."""
        settings, api = self.settings, self.api
        self.look_ahead(files)
        self._patiently(lambda: api.create_repo(self.repo, private=settings.private, exist_ok=True))
        if settings.branch != "main":
            self._patiently(lambda: api.create_branch(self.repo, branch=settings.branch, exist_ok=True))
        # Again, since the commit is made only if the branch is still at this one.
        parent, last = self._checked_head(settings.branch, files)
        uploads = {**files, **{name: Upload.of(text.encode()) for name, text in pages(last).items()}}
        stale = [name for name in self._tree(parent) if name not in uploads and _is_stale(name)]
        sizes = {name: _size(upload.content) for name, upload in uploads.items()}
        additions = []
        with self.progress.stage("Uploading", sum(sizes.values())) as advance:
            for name, upload in uploads.items():
                additions.append(self._patiently(partial(self._upload, name, upload)))
                advance(sizes[name])

        def attempt() -> tuple[str, str]:
            # An earlier attempt may have been made, and only its answer lost.
            if not self._differences(head := self._head(settings.branch), uploads):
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
        """Upload the large files. The Hub keeps each until a commit names it, and does not ask for it again."""
        content = upload.content
        small = content.read_bytes() if isinstance(content, Path) and _size(content) <= SMALL_BYTES else content
        addition = CommitOperationAdd(name, small)
        settings = self.settings
        self.api.preupload_lfs_files(self.repo, [addition], revision=settings.branch, create_pr=settings.pull_request)
        if addition.upload_info.sha256.hex() != upload.sha256:
            raise Refused(f"{name} was edited during the push")
        return addition

    def _head(self, branch: str) -> str:
        return str(self._patiently(lambda: self.api.model_info(self.repo, revision=branch)).sha)

    def _tree(self, commit: str) -> dict[str, RepoFile]:
        entries = self._patiently(lambda: list(self.api.list_repo_tree(self.repo, revision=commit, recursive=True)))
        return {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}

    def _differences(self, commit: str, uploads: Mapping[str, Upload]) -> list[str]:
        tree = self._tree(commit)
        wrong = [name for name, upload in uploads.items() if name not in tree or not _holds(tree[name], upload)]
        return wrong + [name for name in tree if name not in uploads and _is_stale(name)]

    def _patiently(self, request: Callable[[], Response]) -> Response:
        return with_retries(request, partial(_passing_trouble, repo=self.repo), "push", self.progress)


def _passing_trouble(error: Exception, repo: str) -> Trouble:
    """Say what went wrong, or raise for an answer that will not change."""
    if isinstance(error, Refused | BadInput | RunFailed):
        raise error
    for cause in causes(error):
        if trouble := busy_hub(cause) or lost_connection(cause):
            return trouble
        if isinstance(cause, LocalTokenNotFoundError):
            raise BadInput("There is no Hub token. Run `hf auth login`, or set HF_TOKEN.") from None
        if isinstance(cause, HfHubHTTPError):
            raise _refusal(cause.response.status_code, repo) from None
        if type(cause).__name__ == "XetAuthenticationError":
            raise BadInput(f"The Hub's storage refuses the token. It needs write access to {repo}.") from None
        if isinstance(cause, OSError) and cause.filename:
            raise RunFailed(f"The push stopped, since {cause.filename} cannot be used: {cause.strerror}.") from None
    raise RunFailed(
        f"The push stopped, since the Hub's client raised {type(error).__name__}. "
        "The same command goes on with what is left."
    ) from None


def _may_write(token: Mapping[str, Any], repo: str) -> bool:
    """Say whether the token, as the Hub describes it, has any right to write to the repository or its owner's."""
    if token.get("role") != "fineGrained":
        return token.get("role") != "read"
    rights, names = token["fineGrained"], (repo.lower(), repo.lower().partition("/")[0])
    scopes = [scope for scope in rights["scoped"] if scope["entity"].get("name", repo).lower() in names]
    granted = [*rights.get("global", ()), *(right for scope in scopes for right in scope["permissions"])]
    return any(right.startswith(("repo.", "discussion.")) and right.endswith(".write") for right in granted)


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
    kind = NotThere if status in advice else RunFailed
    return kind(f"The Hub answered {status}: {advice.get(status, 'it refuses the request')}.")


def _size(content: Path | bytes) -> int:
    return content.stat().st_size if isinstance(content, Path) else len(content)


def _is_stale(name: str) -> bool:
    """Other folders may hold other models, which no engine loads unasked."""
    return matches(name, STALE_PATTERNS)


def _holds(remote: RepoFile, upload: Upload) -> bool:
    if remote.lfs:
        return remote.lfs.sha256 == upload.sha256
    if remote.size != _size(upload.content):
        return False
    content = upload.content.read_bytes() if isinstance(upload.content, Path) else upload.content
    # A git repository names its objects by SHA-1 or by SHA-256.
    digest = hashlib.sha256 if len(remote.blob_id) == 64 else hashlib.sha1
    return remote.blob_id == digest(b"blob %d\0%s" % (len(content), content), usedforsecurity=False).hexdigest()
