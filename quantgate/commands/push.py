"""The `push` command."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.repocard import metadata_load

from quantgate.checkpoint.files import write_atomically
from quantgate.commands.results import Push
from quantgate.commands.run_folder import RunFolder
from quantgate.config.schema import Recipe
from quantgate.core.errors import BadInput
from quantgate.core.progress import Progress
from quantgate.core.stored_files import reading, require_ours
from quantgate.publish.card import CARD_FILE, LICENCE_KEYS, render_card
from quantgate.publish.hub import Hub, Refused, Upload
from quantgate.publish.model_files import model_files
from quantgate.publish.public_summary import SUMMARY_FILE, public_summary
from quantgate.publish.push_checks import objection, source_objection, source_repositories
from quantgate.publish.settings import HUB_ID, PushSettings
from quantgate.report.schema import Report

# How every release has begun the copies that it leaves in the report folder.
SIGNATURES = {CARD_FILE: r"---\n.*, accepted by quantgate ", SUMMARY_FILE: r'\{\s*"version": \d+,\s*"verdict"'}


def check_push(recipe: Recipe, progress: Progress) -> None:
    """For a recipe that ends in a push: what would stop it should not surface hours later."""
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
    settings, source = hub.settings, report.source or {}
    with reading(run.report_file, "Validate the weights again."):
        weights = Path(report.checkpoint.get("folder", run.path / "checkpoint"))
        # `repair` names its input there, and `validate` leaves no weights.
        weights = run.path / "checkpoint" if "repair" in report.recipe and run.weight_folders() else weights
        sources = source_repositories([source.get("name"), source.get("folder"), settings.base_model])
        if refusal := source_objection(hub.repo, sources) or objection(report, weights):
            raise Refused(refusal)
        # So that damage shows before any request.
        render_card(public_summary(report), hub.repo, settings.branch, None, {})
    for name, signature in SIGNATURES.items():
        require_ours(run.report_file.with_name(name), signature)
    files = {name: report.files[name] for name in model_files(weights, list(report.files))}
    uploads = {name: Upload(weights / name, sha256) for name, sha256 in files.items()}
    for name, text in _card_and_summary(report, files, settings, hub).items():
        write_atomically(run.report_file.with_name(name), text)
        uploads[name] = Upload(text.encode(), hashlib.sha256(text.encode()).hexdigest())
    # The Hub keeps .gitattributes itself, and the summary is made anew.
    left_out = sorted(report.files.keys() - files.keys() - {".gitattributes", SUMMARY_FILE})
    pushed = Push(repo=hub.repo, files=sorted(uploads), left_out=left_out)
    if settings.dry_run:
        return pushed
    hub.require_other_than([name for name in sources if source.get("commit") or name != source.get("name")])
    commit = hub.commit(uploads, f"Upload a checkpoint that quantgate accepted on {report.created[:10]}")
    return replace(pushed, deleted=commit.deleted, commit=commit.id, url=commit.url)


def _without_a_report(run: RunFolder, repo: str) -> Push:
    if run.path.name == "checkpoint" and RunFolder(run.path.parent).report_file.exists():
        raise BadInput(f"Give the run folder, {run.path.parent}, which also holds the report.")
    if run.weight_folders() or (run.path / "config.json").exists():
        return Push(repo=repo, refusal="there is no report. Run `quantgate validate` on it, and push that run's folder")
    raise BadInput(f"{run.path} is no run folder: it has no report/report.json.")


def _card_and_summary(report: Report, files: dict[str, str], settings: PushSettings, hub: Hub) -> dict[str, str]:
    source = report.source or {}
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
    summary = public_summary(report) | {"files": files}
    return {
        CARD_FILE: render_card(summary, str(settings.repo), settings.branch, base_model, licence),
        SUMMARY_FILE: json.dumps(summary, indent=1) + "\n",
    }


def _local_metadata(folder: str | None) -> dict[str, Any]:
    try:
        return (folder and metadata_load(Path(folder) / CARD_FILE)) or {}
    except (OSError, ValueError, yaml.YAMLError):
        return {}
