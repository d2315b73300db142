"""The `quantize` command: calibrate and quantize, or reuse earlier weights; then gate, and repair if asked."""

import hashlib
import json
import shutil
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import torch

from quantgate.calibrate.samples import Samples, load_samples
from quantgate.calibrate.sampling import sample_from_model
from quantgate.calibrate.settings import SELF
from quantgate.calibrate.team import ALONE, Team
from quantgate.checkpoint.files import CONFIG, INDEX, hash_files, json_text, read_json, side_files, write_json
from quantgate.checkpoint.locate import Location, locate
from quantgate.errors import BadInput, QuantgateError, RunFailed
from quantgate.kernels import ops
from quantgate.model.architecture import Architecture
from quantgate.model.device import gpu_peak, release_memory, reset_gpu_peak
from quantgate.model.padding import padded_view
from quantgate.model.stored import StoredModel, open_source
from quantgate.model.tokenizer import Tokenizer
from quantgate.planning import Needs
from quantgate.preflight import check_recipe
from quantgate.progress import Progress
from quantgate.quantize.loop import describe_overflow, quantize_model, require_finite_weights
from quantgate.quantize.resume import State
from quantgate.quantize.schemes import quantization_config
from quantgate.repair.attempt import attempt_repair, describe_padding, repair_warnings
from quantgate.repair.writing import record_factors
from quantgate.results import Result
from quantgate.run_folder import FOLDER_BY_VERDICT, RunFolder
from quantgate.schema import Recipe
from quantgate.validate.gate import Judgement, new_report, run_gate
from quantgate.validate.matrix import Means
from quantgate.validate.report import Finding, Report

FINGERPRINTED_KEYS = (
    "method", "effort", "bits", "group_size", "sym", "damp", "desc_act", "static_groups", "signed_scales", "format",
    "modules",
)  # fmt: skip


@torch.no_grad()
@ops.fp32_precision("ieee")
def run_quantize(recipe: Recipe, progress: Progress, team: Team = ALONE) -> Result:
    """The gate starts ranks of its own, so all but the team's leader return when the weights are made."""
    job = Job(recipe, progress, team)
    if not team.leads:
        job.assist()
        return Result(Report(), job.run.path, job.run.path)
    with job.run.locked(recipe.resume):
        if not recipe.resume:
            job.run.unfinished.discard()
        weights, report = job.provide_weights()
        team.disband()
        release_memory()
        if recipe.validate.enabled:
            try:
                weights, report = job.gate(weights, report)
            except RunFailed as error:
                raise RunFailed(f"{error}\nThe weights are kept in {weights}; the same command reuses them.") from error
    return Result(report, job.run.path, weights)


class Job:
    """Making one refuses all that can be refused without reading a weight."""

    def __init__(self, recipe: Recipe, progress: Progress, team: Team) -> None:
        self.recipe, self.progress, self.team = recipe, progress, team
        self.location = locate(recipe.model, recipe.revision)
        architecture = Architecture(read_json(self.location.folder / CONFIG))
        self.tokenizer = Tokenizer(self.location.folder)
        self.padding = check_recipe(recipe, architecture, self.tokenizer)
        other_source = recipe.validate.source not in (None, recipe.model)
        self.reference = locate(str(recipe.validate.source)) if other_source else self.location
        recipe.validate.source = self.reference.name
        self.samples = None
        if recipe.method != "rtn" and recipe.calibration.data != SELF:
            self.samples = load_samples(recipe.calibration, self.tokenizer)
            if (highest := max(map(max, self.samples.sequences))) >= architecture.vocabulary:
                raise BadInput(f"The calibration data holds token {highest}, which the embedding has no row for.")
        self.run = RunFolder(Path(str(recipe.output)))
        self.run.require_outside([self.location, self.reference])
        # Weights that are there may be reused, which takes neither the disk nor the solver's memory.
        if team.leads and (recipe.overwrite or not self.run.weight_folders()):
            for shortage in Needs(recipe, self.location, architecture, self.padding).shortages():
                raise BadInput(f"The run does not fit this machine. {shortage}")

    def _open_source(self) -> tuple[StoredModel, str, str]:
        """The source, the fingerprint of its finished weights, and that of the work on them."""
        self.location.fetch_weights()
        source = open_source(self.location.folder)
        fingerprint = _fingerprint(self.recipe, self.location, source, self.samples)
        return source, fingerprint, f"{fingerprint} {json.dumps(self.padding, sort_keys=True)}"

    def assist(self) -> None:
        source, _, job = self._open_source()
        if state := self.team.exchange(cast(State | None, None))[0]:
            if state.job != job:
                raise BadInput(f"Rank {self.team.rank} has another source, data or settings than rank 0.")
            self._quantize(source, state)
            # On a node with a disk of its own, the folder held only this rank's streams.
            with suppress(OSError):
                self.run.unfinished.folder.rmdir()

    def provide_weights(self) -> tuple[Path, Report]:
        """New weights or those of an earlier run, with the report that describes them."""
        recipe, run = self.recipe, self.run
        self.reference.fetch_weights()
        source, fingerprint, job = self._open_source()
        # With overwrite=true too, a run that stopped in the gate goes on with the weights that it made.
        run.cells.mkdir(exist_ok=True)
        marker = run.cells / f"{fingerprint}.made"
        is_made = marker.exists() and not run.unfinished.weights.exists()
        if reusable := _reusable(run, fingerprint, recipe.overwrite and not is_made):
            if not run.unfinished.weights.exists():
                run.unfinished.discard()
            self.team.exchange(None)
            return self._reuse(*reusable)
        self.team.exchange(state := run.unfinished.open(job, recipe.overwrite))
        try:
            padded, record = self._quantize(source, state)
        except QuantgateError:
            # The same job would stop at the same place, so there is nothing to resume.
            run.unfinished.discard()
            raise
        staged, made = run.unfinished.weights, Report(quantization={"fingerprint": fingerprint, **record})
        _copy_side_files(self.location.folder, staged)
        write_json(staged / CONFIG, self._config(padded) | {"quantization_config": quantization_config(recipe, padded)})
        if self.padding:
            record_factors(source, [], self.padding, staged)
            made.repair = {"rewrites": [describe_padding(self.padding)]}
        report = self._unvalidated(hash_files(staged), made)
        marker.touch()
        weights = run.replace_weights(staged, report)
        run.unfinished.discard()
        return weights, report

    def _reuse(self, weights: Path, report: Report) -> tuple[Path, Report]:
        self.progress.note(f"Reusing the weights in {weights}.")
        architecture = Architecture(read_json(weights / CONFIG))
        config = self._config(architecture)
        if config == architecture.stored_config and self.recipe.validate.enabled:
            return weights, report
        report = self._unvalidated(
            report.files | {CONFIG: hashlib.sha256(json_text(config).encode()).hexdigest()}, report
        )
        return self.run.replace_weights(weights, report, config), report

    def _quantize(self, source: StoredModel, state: State) -> tuple[Architecture, dict[str, Any]]:
        recipe, samples, team, progress = self.recipe, self.samples, self.team, self.progress
        started, earlier = time.monotonic(), state.seconds
        reset_gpu_peak(team.device)
        source = padded_view(source, self.padding) if self.padding else source
        architecture = source.architecture
        if not state.shards:
            require_finite_weights(source, team.device, progress)
        if samples is None and recipe.method != "rtn":
            state.sequences = (
                state.sequences
                or sample_from_model(
                    source, self.tokenizer, recipe.calibration, recipe.cache_gib, team, progress
                ).sequences
            )
            samples = Samples(state.sequences)
        if samples:
            samples = samples.thinned(recipe.token_budget(architecture.widest_input, architecture.sparsity))
            release_memory()
            progress.note(samples.summary(recipe.calibration.samples))
        sequences = samples.sequences if samples else []
        log = quantize_model(source, sequences, recipe, recipe.save_minutes, self.run.unfinished, state, team, progress)
        return architecture, {
            "calibration": samples.account() if samples else None,
            "widest_input": architecture.widest_input,
            "raised_damping": log.raised_damping,
            "starved_experts": log.starved_experts,
            "overflow": log.overflow,
            "ranking": log.ranking(),
            "ranks": team.size,
            "seconds": earlier + time.monotonic() - started,
            "peak_gpu_bytes": gpu_peak(team.device),
        }

    def gate(self, weights: Path, earlier: Report) -> tuple[Path, Report]:
        recipe, run = self.recipe, self.run
        judgement = self._judge(weights)
        if recipe.repair.enabled:
            with run.staging() as staged:
                after = attempt_repair(judgement, recipe.repair, recipe.validate, staged, self._judge, self.progress)
                if after and after.report.verdict == "accepted":
                    report = self._described(after.report, earlier)
                    return run.settle(run.replace_weights(staged, report), report), report
            if after:
                # The weights stay as they were made, for another try with other keys.
                message = f"The repaired copy was rejected too: {after.report.rejections[0].message}"
                judgement.report.reject(Finding(check="repair", message=message))
        report = self._described(judgement.report, earlier)
        return run.settle(weights, report), report

    def _judge(self, folder: Path) -> Judgement:
        reach = self.recipe.repair.wanted_headroom if self.recipe.repair.enabled else 0
        means = Means(self.progress, self.run.cells, self.recipe.cache_gib)
        return run_gate(Location(str(folder), folder), self.reference.folder, self.recipe.validate, means, reach)

    def _config(self, architecture: Architecture) -> dict[str, Any]:
        if self.recipe.validate.enabled or architecture.stored_dtype is None:
            return architecture.config_naming(self.recipe.validate.dtypes)
        return dict(architecture.stored_config)

    def _described(self, report: Report, earlier: Report) -> Report:
        """Add how the weights were made, which `earlier` knows."""
        assert earlier.quantization
        report.recipe, report.quantization = asdict(self.recipe), earlier.quantization
        report.source = self.location.describe()
        if earlier.repair:
            rewrites = earlier.repair["rewrites"] + (report.repair or {}).get("rewrites", [])
            report.repair = earlier.repair | (report.repair or {}) | {"rewrites": rewrites}
        report.findings += _solver_findings(earlier.quantization, self.recipe) + repair_warnings(report.repair)
        return report

    def _unvalidated(self, files: dict[str, str], earlier: Report) -> Report:
        report = self._described(new_report(), earlier)
        report.files = files
        if overflow := (earlier.quantization or {}).get("overflow"):
            message = describe_overflow(overflow)
            report.findings.append(Finding(check="range", severity="warn", message=message, module=overflow["module"]))
        why = "the gate has not finished" if self.recipe.validate.enabled else "validate.enabled=false"
        report.leave_unchecked("everything", why)
        return report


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
    if starved := record.get("starved_experts"):
        module = min(starved, key=starved.get)
        message = (
            f"{len(starved):,} experts were chosen by fewer calibration tokens than they have inputs, {module} by only "
            f"{starved[module]:,}. Each was also given the tokens that came nearest to choosing it."
        )
        advice = "More calibration.samples, or more varied data, reach them."
        findings.append(Finding(check="experts", severity="warn", message=message, advice=advice, module=module))
    used = record["calibration"]
    found = used and used["samples"] + used["spared_samples"]
    if used and (used["tokens"] < record["widest_input"] or found < recipe.calibration.samples):
        message = (
            f"Calibration had {used['tokens']:,} tokens in {used['samples']:,} of the {recipe.calibration.samples:,} "
            f"samples asked for. It should have well over the {record['widest_input']:,} inputs of the widest layer."
        )
        findings.append(Finding(check="calibration", severity="warn", message=message))
    return findings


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
    data = samples.sequences if samples else [calibration.samples, calibration.length, calibration.seed]
    inputs = {
        "source": location.commit or hash_files(location.folder, present),
        # Named one by one, so that a key added later does not disown the weights that users have.
        "solver": {key: value for key, value in asdict(recipe).items() if key in FINGERPRINTED_KEYS},
        "calibration": None if recipe.method == "rtn" else data,
    }
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


def _reusable(run: RunFolder, fingerprint: str, overwrite: bool) -> tuple[Path, Report] | None:
    """The weights of an earlier run of this recipe, if untouched. Refuses to replace others unasked."""
    folders, last = run.weight_folders(), run.last_report()
    if not folders or overwrite:
        return None
    if len(folders) == 1 and last and last.quantization:
        same_recipe = last.quantization.get("fingerprint") == fingerprint
        if same_recipe and hash_files(folders[0]) == last.files:
            return folders[0], last
        if folders[0].name == FOLDER_BY_VERDICT["rejected"]:
            return None
        reason = (
            "has been changed since it was made" if same_recipe else "was made from another source, data or settings"
        )
    else:
        reason = "has no report of quantgate's that accounts for it"
    raise BadInput(f"{folders[0]} {reason}. Choose another output, or replace it with overwrite=true.")
