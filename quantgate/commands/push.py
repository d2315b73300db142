"""Runs the `push` command."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.repocard import metadata_load

from quantgate.checkpoint.files import FACTORS_FILE, json_text, read_json, without_private_keys, write_atomically
from quantgate.commands.results import Push
from quantgate.commands.run_folder import RunFolder
from quantgate.config.schema import Recipe
from quantgate.core.errors import BadInput
from quantgate.core.progress import Progress
from quantgate.core.stored_files import reading, require_ours
from quantgate.publish.card import CARD_FILE, LICENCE_KEYS, Pages, Published, card_section, listed_repairs
from quantgate.publish.hub import PAGES, Hub, Refused, Upload
from quantgate.publish.public_summary import SUMMARY_FILE, public_summary
from quantgate.publish.push_checks import model_files, objection, source_objection, source_repositories
from quantgate.publish.settings import HUB_ID, PushSettings
from quantgate.report.schema import Report

# How every release has begun the copies that it leaves in the report folder.
SIGNATURES = {
    CARD_FILE: r"---\n.*(, accepted by quantgate |\n- quantgate\n)",
    SUMMARY_FILE: r'\{\s*"version": \d+,\s*"verdict"',
}


def check_push(recipe: Recipe, progress: Progress) -> None:
    """Refuse now what would stop a recipe's push, so that it does not surface hours later."""
    if (repo := (settings := recipe.push).repo) is None:
        return
    sources = source_repositories([recipe.model, recipe.validate.source, settings.base_model])
    try:
        if refusal := source_objection(repo, sources):
            raise Refused(refusal)
        if not settings.dry_run:
            (hub := Hub(settings, progress)).check_login()
            hub.require_other_than([name for name in sources if not Path(name).exists()])
            hub.look_ahead({})
    except Refused as refused:
        raise BadInput(f"Nothing can be pushed to {repo}, since {refused}.") from None


def run_push(folder: Path, settings: PushSettings, progress: Progress) -> Push:
    if settings.repo is None:
        raise BadInput("Say where to push it: repo=org/name.")
    run = RunFolder(folder)
    if not run.report_file.exists():
        return _without_a_report(run, settings.repo)
    with run.locked():
        try:
            return _push(run, Report.load(run.report_file), Hub(settings, progress))
        except Refused as refused:
            return Push(repo=settings.repo, refusal=str(refused))


def _push(run: RunFolder, report: Report, hub: Hub) -> Push:
    settings = hub.settings
    source: Mapping[str, Any] = report.source or {}
    with reading(run.report_file, "Validate the weights again."):
        weights = Path(report.checkpoint.get("folder", run.path / "checkpoint"))
        # `repair` names its input there, and `validate` leaves no weights.
        weights = run.path / "checkpoint" if "repair" in report.recipe and run.weight_folders() else weights
        sources = source_repositories(
            [source.get("name"), source.get("folder"), source.get("base"), settings.base_model]
        )
        if refusal := source_objection(hub.repo, sources) or objection(report, weights):
            raise Refused(refusal)
        # So that damage shows before any request.
        card_section(public_summary(report), hub.repo, settings.branch, None)
    for name, signature in SIGNATURES.items():
        require_ours(run.report_file.with_name(name), signature)
    uploads = {name: _upload(weights / name, report.files[name]) for name in model_files(weights, list(report.files))}
    pages = _pages(report, weights, run.report_file.parent, uploads, hub)
    for name, text in pages.over(Published("", {})).items():
        write_atomically(run.report_file.with_name(name), text)
    # The Hub keeps .gitattributes itself.
    left_out = sorted(report.files.keys() - uploads.keys() - {".gitattributes", *PAGES})
    pushed = Push(repo=hub.repo, files=sorted([*uploads, *PAGES]), left_out=left_out)
    if settings.dry_run:
        return pushed
    hub.require_other_than([name for name in sources if source.get("commit") or name != source.get("name")])
    commit = hub.commit(uploads, pages.over, f"Upload a checkpoint that quantgate accepted on {report.created[:10]}")
    return replace(pushed, deleted=commit.deleted, commit=commit.id, url=commit.url)


def _without_a_report(run: RunFolder, repo: str) -> Push:
    if run.path.name == "checkpoint" and RunFolder(run.path.parent).report_file.exists():
        raise BadInput(f"Give the run folder, {run.path.parent}, which also holds the report.")
    if run.weight_folders() or (run.path / "config.json").exists():
        return Push(repo=repo, refusal="there is no report. Run `quantgate validate` on it, and push that run's folder")
    raise BadInput(f"{run.path} is no run folder: it has no report/report.json.")


def _upload(path: Path, sha256: str) -> Upload:
    """Give the file as it was judged, or a config without the credentials and local paths that were saved in it."""
    if not path.name.endswith("config.json"):
        return Upload(path, sha256)
    if (whole := Upload.of(path.read_bytes())).sha256 != sha256:
        raise Refused(f"{path.name} was edited during the push")
    public = without_private_keys(stored := read_json(path))
    return whole if public == stored else Upload.of(json_text(public).encode())


def _published_in(folder: Path) -> Published:
    return Published.from_bytes(*(path.read_bytes() if (path := folder / name).is_file() else b"" for name in PAGES))


def _pages(report: Report, weights: Path, report_folder: Path, uploads: dict[str, Upload], hub: Hub) -> Pages:
    settings = hub.settings
    source: Mapping[str, Any] = report.source or {}
    on_the_hub = source.get("commit") and HUB_ID.fullmatch(source.get("name") or "")
    base_model = settings.base_model or (source["name"] if on_the_hub else None)
    if settings.license:
        stated: dict[str, Any] = {"license": settings.license}
    elif base_model and not settings.dry_run:
        stated = hub.card_metadata(base_model, None if settings.base_model else source["commit"])
    else:
        stated = _local_metadata(source.get("folder")) or _local_metadata(report.checkpoint.get("folder"))
    licence = {key: stated[key] for key in LICENCE_KEYS if isinstance(stated.get(key), str)}
    if not licence and not (base_model and settings.dry_run):
        hub.progress.note("The source's licence is unknown, so the card names none. Give it with license=.")
    summary: dict[str, Any] = public_summary(report) | {
        "files": {name: upload.sha256 for name, upload in uploads.items()}
    }
    # A copy of a checkpoint on the Hub has the summary that tells of its earlier repairs.
    own = _published_in(weights)
    summary["repairs"] = listed_repairs(own) * (FACTORS_FILE in uploads) + summary["repairs"]
    # Whoever has no README of their own may have written into the one that an earlier push or dry run left.
    local = (own if own.card else _published_in(report_folder)).owners_part(hub.repo, settings.branch)
    return Pages(settings, summary, base_model, licence, local)


def _local_metadata(folder: str | None) -> dict[str, Any]:
    try:
        return (folder and metadata_load(Path(folder) / CARD_FILE)) or {}
    except (OSError, ValueError, yaml.YAMLError):
        return {}
