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
from quantgate.checkpoint.files import (
    CONFIG,
    POLICY_FILES,
    SIDE_FILES,
    hash_files,
    json_text,
    read_json,
    side_files,
    write_json,
)
from quantgate.checkpoint.locate import Location, locate
from quantgate.errors import BadInput, QuantgateError, RunFailed
from quantgate.kernels import ops
from quantgate.model.architecture import Architecture
from quantgate.model.device import gpu_peak, release_memory, reset_gpu_peak
from quantgate.model.encoding import describe_counts, require_known
from quantgate.model.padding import padded_view
from quantgate.model.stored import StoredModel, open_source
from quantgate.model.tokenizer import Tokenizer
from quantgate.planning import Needs
from quantgate.preflight import check_recipe
from quantgate.progress import Progress
from quantgate.quantize.log import describe_overflow
from quantgate.quantize.loop import quantize_model, require_finite_weights
from quantgate.quantize.resume import State
from quantgate.quantize.schemes import quantization_config
from quantgate.repair.attempt import attempt_repair, describe_padding, repair_warnings
from quantgate.repair.writing import record_factors
from quantgate.results import Result
from quantgate.reuse import fingerprint_of, reusable_weights
from quantgate.run_folder import RunFolder
from quantgate.schema import Recipe
from quantgate.stored_files import reading
from quantgate.validate.gate import Judgement, new_report, run_gate
from quantgate.validate.html import render_html
from quantgate.validate.matrix import Means
from quantgate.validate.report import DAMAGED_REPORT, Finding, Report


@torch.no_grad()
@ops.fp32_precision("ieee")
def run_quantize(recipe: Recipe, progress: Progress, team: Team = ALONE) -> Result:
    """The gate starts ranks of its own, so all but the team's leader return when the weights are made."""
    job = Job(recipe, progress, team)
    if not team.leads:
        job.assist()
        return Result(Report(), job.run.path, job.run.path)
    with job.run.locked(recipe.resume):
        job.run.claim()
        if not recipe.resume:
            job.run.unfinished.discard()
        weights, report = job.provide_weights()
        team.disband()
        release_memory()
        if recipe.validate.enabled:
            try:
                weights, report = job.gate(weights, report)
            except RunFailed as error:
                raise RunFailed(
                    f"The weights are kept in {weights}, and the same command reuses them. {error}"
                ) from error
    return Result(report, weights.parent, weights)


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
            for tokens in self.samples.sequences:
                require_known(tokens, architecture.vocabulary, "The calibration data")
        self.run = RunFolder(Path(str(recipe.output)), progress.note)
        data = Path(recipe.calibration.data).expanduser()
        self.run.require_outside([self.location.folder, self.reference.folder, data, *recipe.validate.files])
        # Weights that are there may be reused, which takes neither the disk nor the solver's memory.
        if team.leads and (recipe.overwrite or not self.run.weight_folders()):
            for shortage in Needs(recipe, self.location, architecture, self.padding).shortages():
                raise BadInput(f"The run does not fit this machine. {shortage}")

    def _open_source(self) -> tuple[StoredModel, str, str]:
        """The source, the fingerprint of its finished weights, and that of the work on them."""
        self.location.fetch_weights()
        source = open_source(self.location.folder)
        fingerprint = fingerprint_of(self.recipe, self.location, source, self.samples)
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
        if reusable := reusable_weights(run, fingerprint, recipe, is_made):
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
        weights = run.add_weights(staged, report)
        run.unfinished.discard()
        return weights, report

    def _reuse(self, weights: Path, report: Report) -> tuple[Path, Report]:
        with reading(RunFolder(weights.parent).report_file, DAMAGED_REPORT):
            # What the end of the run needs of it, so that damage shows before the gate.
            render_html(self._unvalidated(report.files, report))
        self.progress.note(f"Reusing the weights in {weights}.")
        architecture = Architecture(read_json(weights / CONFIG))
        config = self._config(architecture)
        if config == architecture.stored_config and self.recipe.validate.enabled:
            return weights, report
        report = self._unvalidated(
            report.files | {CONFIG: hashlib.sha256(json_text(config).encode()).hexdigest()}, report
        )
        return self.run.reopen(weights, report, config), report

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
            for tokens in state.sequences:
                require_known(tokens, architecture.vocabulary, str(self.run.unfinished.file))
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
                    return run.settle(run.add_weights(staged, report), report), report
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
    if used and used.get("left_out"):
        message = f"Parts of the calibration data did not reach the model: {describe_counts(used['left_out'])}."
        advice = "Its chat template leaves them out, or they are not text."
        findings.append(Finding(check="calibration", severity="warn", message=message, advice=advice))
    found = used and used["samples"] + used["spared_samples"]
    if used and (used["tokens"] < record["widest_input"] or found < recipe.calibration.samples):
        message = (
            f"Calibration had {used['tokens']:,} tokens in {used['samples']:,} of the {recipe.calibration.samples:,} "
            f"samples asked for. It should have well over the {record['widest_input']:,} inputs of the widest layer."
        )
        findings.append(Finding(check="calibration", severity="warn", message=message))
    return findings


def _copy_side_files(source: Path, target: Path) -> None:
    for path in side_files(source, (*SIDE_FILES, *POLICY_FILES)):
        copy = target / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
