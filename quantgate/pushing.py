"""The `push` command."""

import hashlib
import json
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.repocard import metadata_load

from quantgate.errors import BadInput
from quantgate.progress import Progress
from quantgate.publish.card import CARD_FILE, LICENCE_KEYS, render_card
from quantgate.publish.clearance import objection
from quantgate.publish.hub import FileChanged, Hub, Upload
from quantgate.publish.public_summary import SUMMARY_FILE, public_summary
from quantgate.publish.settings import HUB_ID, PushSettings
from quantgate.results import Push
from quantgate.run_folder import RunFolder
from quantgate.validate.report import Report


def check_login(settings: PushSettings, progress: Progress) -> None:
    """For a recipe that ends in a push: a missing token should not surface hours later."""
    if settings.repo and not settings.dry_run:
        Hub(settings, progress).check_login()


def run_push(folder: Path, settings: PushSettings, progress: Progress) -> Push:
    if settings.repo is None:
        raise BadInput("Say where to push it: repo=org/name.")
    run = RunFolder(folder)
    if not run.report_file.exists():
        return _without_a_report(run, settings.repo)
    with run.locked():
        report = Report.load(run.report_file)
        weights = next(iter(run.weight_folders()), Path(report.checkpoint.get("folder", run.path / "checkpoint")))
        if refusal := objection(report, weights):
            return Push(repo=settings.repo, refusal=refusal)
        hub = Hub(settings, progress)
        # The Hub keeps .gitattributes itself.
        uploads = {name: Upload(weights / name, own) for name, own in report.files.items() if name != ".gitattributes"}
        for name, text in _card_and_summary(report, settings, hub).items():
            run.report_file.with_name(name).write_text(text, encoding="utf-8")
            uploads[name] = Upload(text.encode(), hashlib.sha256(text.encode()).hexdigest())
        if settings.dry_run:
            return Push(repo=settings.repo, files=sorted(uploads))
        try:
            commit = hub.commit(uploads, f"Upload a checkpoint that quantgate accepted on {report.created[:10]}")
        except FileChanged as change:
            return Push(repo=settings.repo, refusal=f"{change} was edited during the push")
    return Push(repo=settings.repo, files=sorted(uploads), deleted=commit.deleted, commit=commit.id, url=commit.url)


def _without_a_report(run: RunFolder, repo: str) -> Push:
    if run.path.name == "checkpoint" and RunFolder(run.path.parent).report_file.exists():
        raise BadInput(f"Give the run folder, {run.path.parent}, which also holds the report.")
    if run.weight_folders() or (run.path / "config.json").exists():
        return Push(repo=repo, refusal="there is no report. Run `quantgate validate` on it, and push that run's folder")
    raise BadInput(f"{run.path} is no run folder: it has no report/report.json.")


def _card_and_summary(report: Report, settings: PushSettings, hub: Hub) -> dict[str, str]:
    source = report.source or {}
    on_the_hub = source.get("commit") and HUB_ID.fullmatch(source["name"])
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
    summary = public_summary(report)
    summary["files"] = {name: own for name, own in report.files.items() if name not in (CARD_FILE, SUMMARY_FILE)}
    return {
        CARD_FILE: render_card(summary, str(settings.repo), settings.branch, base_model, licence),
        SUMMARY_FILE: json.dumps(summary, indent=1) + "\n",
    }


def _local_metadata(folder: str | None) -> dict[str, Any]:
    try:
        return (folder and metadata_load(Path(folder) / CARD_FILE)) or {}
    except (OSError, ValueError, yaml.YAMLError):
        return {}
