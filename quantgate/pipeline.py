"""Joins the stages into the commands."""

import hashlib
import json
import shutil
import time
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch

from quantgate.calibrate.samples import Samples, load_samples
from quantgate.calibrate.sampling import sample_from_model
from quantgate.calibrate.settings import SELF
from quantgate.checkpoint.files import CONFIG, INDEX, hash_files, read_json, side_files, write_json
from quantgate.checkpoint.formats import CODECS
from quantgate.checkpoint.locate import Location, locate
from quantgate.errors import BadInput, RunFailed
from quantgate.model.architecture import CONFIG_DTYPES, Architecture
from quantgate.model.device import default_device, release_memory
from quantgate.model.stored import StoredModel, open_source
from quantgate.model.tokenizer import Tokenizer
from quantgate.preflight import check_recipe
from quantgate.progress import Progress
from quantgate.quantize.loop import quantize_model, require_finite_weights
from quantgate.quantize.settings import QuantizeSettings
from quantgate.run_folder import FOLDER_BY_VERDICT, RunFolder
from quantgate.schema import Recipe, Validation
from quantgate.validate.gate import new_report, run_gate
from quantgate.validate.report import Finding, Report


@torch.no_grad()
def run_quantize(recipe: Recipe, progress: Progress) -> tuple[RunFolder, Path, Report]:
    location = locate(recipe.model, recipe.revision)
    architecture, tokenizer = Architecture(read_json(location.folder / CONFIG)), Tokenizer(location.folder)
    check_recipe(recipe, architecture, tokenizer)
    other_source = recipe.validate.source not in (None, recipe.model)
    reference = locate(str(recipe.validate.source)) if other_source else location
    recipe.validate.source = reference.name
    samples = None
    if recipe.method != "rtn" and recipe.calibration.data != SELF:
        samples = load_samples(recipe.calibration, tokenizer)
        if (highest := max(map(max, samples.sequences))) >= architecture.vocabulary:
            raise BadInput(f"The calibration data holds token {highest}, which the embedding has no row for.")
    run = RunFolder(Path(str(recipe.output)))
    if any(own.folder.is_relative_to(old) for own in (location, reference) for old in run.weight_folders()):
        raise BadInput(f"The source model lies in {run.path}, where this run would replace it. Choose another output.")
    with run.locked():
        for own in {location, reference}:
            own.fetch_weights()
        source = open_source(location.folder)
        config = _checkpoint_config(recipe, architecture)
        fingerprint = _fingerprint(recipe, location, source, samples)

        def describe(report: Report, record: dict[str, Any]) -> Report:
            report.recipe, report.quantization = asdict(recipe), record
            report.source = {"name": location.name, "commit": location.commit}
            report.findings += _solver_findings(record, recipe)
            return report

        def unvalidated(folder: Path, record: dict[str, Any]) -> Report:
            report = describe(new_report(), record)
            report.files = hash_files(folder)
            why = "the gate has not finished" if recipe.validate.enabled else "validate.enabled=false"
            report.leave_unchecked("everything", why)
            return report

        if reusable := _reusable(run, fingerprint, recipe.overwrite):
            weights, record = reusable
            progress.note(f"Reusing the weights in {weights}.")
            if read_json(weights / CONFIG) != config or not recipe.validate.enabled:
                weights = run.move(weights, "unvalidated")
                write_json(weights / CONFIG, config)
                run.write_report(report := unvalidated(weights, record))
        else:
            with run.staging() as staged:
                record = {"fingerprint": fingerprint, **_quantize(recipe, source, tokenizer, samples, staged, progress)}
                _copy_side_files(location.folder, staged)
                write_json(staged / CONFIG, config)
                weights = run.replace_weights(staged, report := unvalidated(staged, record))
        if not recipe.validate.enabled:
            return run, weights, report
        try:
            report = describe(
                run_gate(Location(str(weights), weights), reference.folder, recipe.validate, progress), record
            )
        except RunFailed as error:
            raise RunFailed(f"{error}\nThe weights are kept in {weights}; the same command reuses them.") from error
        return run, run.settle(weights, report), report


def _quantize(
    recipe: Recipe, source: StoredModel, tokenizer: Tokenizer, samples: Samples | None, folder: Path, progress: Progress
) -> dict[str, Any]:
    started, device = time.monotonic(), default_device()
    require_finite_weights(source)
    if samples is None and recipe.method != "rtn":
        samples = sample_from_model(source, tokenizer, recipe.calibration, device, progress)
    if samples:
        release_memory()
        progress.note(samples.summary(recipe.calibration.samples))
    log = quantize_model(source, samples.sequences if samples else [], recipe, folder, device, progress)
    return {
        "calibration": samples.account() if samples else None,
        "widest_input": max(linear.inputs for linear in source.architecture.block_linears),
        "raised_damping": log.raised_damping,
        "seconds": time.monotonic() - started,
    }


def _solver_findings(record: dict[str, Any], recipe: Recipe) -> list[Finding]:
    findings = [
        Finding(
            check="damping",
            severity="warn",
            message=f"The Hessian of {module} could not be factorized at damp={recipe.damp:g}; it took {damp:g}.",
            module=module,
        )
        for module, damp in record["raised_damping"].items()
    ]
    used = record["calibration"]
    if used and (used["tokens"] < record["widest_input"] or used["samples"] < recipe.calibration.samples):
        message = (
            f"Calibration had {used['tokens']:,} tokens in {used['samples']:,} of the {recipe.calibration.samples:,} "
            f"samples asked for. It should have well over the {record['widest_input']:,} inputs of the widest layer."
        )
        findings.append(Finding(check="calibration", severity="warn", message=message))
    return findings


def _checkpoint_config(recipe: Recipe, architecture: Architecture) -> dict[str, Any]:
    """The source's, plus the quantization. Engines serve in the dtype it names, so that must be a validated one."""
    config, dtype = dict(architecture.stored_config), architecture.stored_dtype
    validated = sorted(CONFIG_DTYPES[name] for name in recipe.validate.dtypes)
    if dtype is None or (recipe.validate.enabled and dtype not in validated):
        dtype = validated[0]
    # Older readers know only the second name.
    config |= {"dtype": dtype, "torch_dtype": dtype}
    return config | {"quantization_config": CODECS[recipe.scheme.format].describe(recipe.scheme)}


def _copy_side_files(source: Path, target: Path) -> None:
    for path in side_files(source):
        copy = target / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)


def _fingerprint(recipe: Recipe, location: Location, source: StoredModel, samples: Samples | None) -> str:
    """Changes with anything that changes the weights."""
    own_files = [location.folder / name for name in (CONFIG, INDEX, *source.tensors.files)]
    present = [path for path in own_files + side_files(location.folder) if path.exists()]
    calibration = recipe.calibration
    inputs = {
        "source": location.commit or hash_files(location.folder, present),
        "solver": {entry.name: getattr(recipe, entry.name) for entry in fields(QuantizeSettings)},
        "calibration": None
        if recipe.method == "rtn"
        else samples.sequences
        if samples
        else [calibration.samples, calibration.length, calibration.seed],
    }
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


def _reusable(run: RunFolder, fingerprint: str, overwrite: bool) -> tuple[Path, dict[str, Any]] | None:
    """The weights of an earlier run of this recipe, if untouched. Refuses to replace others unasked."""
    folders, last = run.weight_folders(), run.last_report()
    if not folders or overwrite:
        return None
    if len(folders) == 1 and last and last.quantization:
        same_recipe = last.quantization.get("fingerprint") == fingerprint
        if same_recipe and _without_config(hash_files(folders[0])) == _without_config(last.files):
            return folders[0], last.quantization
        if folders[0].name == FOLDER_BY_VERDICT["rejected"]:
            return None
        reason = (
            "has been changed since it was made" if same_recipe else "was made from another source, data or settings"
        )
    else:
        reason = "has no report of quantgate's that accounts for it"
    raise BadInput(f"{folders[0]} {reason}. Choose another output, or replace it with overwrite=true.")


def _without_config(files: dict[str, str]) -> dict[str, str | None]:
    """The config follows `validate.dtypes`, so it is written anew rather than compared."""
    return {name: None if name == CONFIG else digest for name, digest in files.items()}


def run_validate(checkpoint: str, settings: Validation, progress: Progress) -> tuple[RunFolder, Path, Report]:
    location = locate(checkpoint, settings.revision)
    source = locate(settings.validate.source) if settings.validate.source else None
    settings.output = settings.output or f"outputs/{_default_name(location)}"
    run = RunFolder(Path(settings.output))
    for own in filter(None, (location, source)):
        if run.report_file.is_relative_to(own.folder):
            raise BadInput(
                f"The report would be written into {own.name}, which must not change. Choose another output."
            )
    if run.weight_folders():
        raise BadInput(
            f"{run.path} is the folder of a `quantize` run, whose report must go on describing its weights. "
            "Choose another output, or run `quantize` again with other validate.* keys."
        )
    with run.locked():
        # Should this run fail, an earlier verdict must not pass for its own.
        for stale in (run.report_file, run.report_file.with_suffix(".html")):
            stale.unlink(missing_ok=True)
        for own in filter(None, (location, source)):
            own.fetch_weights()
        report = run_gate(location, source.folder if source else None, settings.validate, progress)
        report.recipe = asdict(settings)
        report.checkpoint |= {"name": location.name, "commit": location.commit, "folder": str(location.folder)}
        report.source = {"name": source.name, "commit": source.commit} if source else None
        run.write_report(report)
    return run, location.folder, report


def _default_name(location: Location) -> str:
    name = location.name.rpartition("/")[2] if location.commit else location.folder.name
    # outputs/<name> may be the checkpoint itself, or the run that made it.
    taken = RunFolder(Path("outputs", name))
    return f"{name}-validation" if taken.weight_folders() or taken.path == location.folder else name
