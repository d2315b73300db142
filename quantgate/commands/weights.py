"""Provides the weights of a `quantize` run: new ones, resumed ones, or those of an earlier run."""

import hashlib
import json
import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

from quantgate.calibrate.data import KeptSamples, Samples, load_samples
from quantgate.calibrate.self_generated import sample_from_model
from quantgate.calibrate.settings import SELF
from quantgate.checkpoint.files import CONFIG, hash_files, json_text, read_json, write_json
from quantgate.checkpoint.remote_headers import without_weights
from quantgate.commands.choosing import as_typed, choose_settings
from quantgate.commands.fitting import KeptPredictions, checked_outlook, fitted_plan, measured_choice, with_options
from quantgate.commands.plan import Needs, announce
from quantgate.commands.preflight import Outlook, check_gate_inputs, check_recipe, refuse_inherited, settle_format
from quantgate.commands.provenance import Provenance, deciding_inputs, fingerprint_of, reusable_weights
from quantgate.commands.run_folder import RunFolder
from quantgate.config.schema import Recipe
from quantgate.core.device import gpu_peak, release_memory, reset_gpu_peak
from quantgate.core.distributed import DistContext
from quantgate.core.errors import BadInput, QuantgateError
from quantgate.core.progress import Progress
from quantgate.core.stored_files import reading
from quantgate.core.text import user_path
from quantgate.model.cost import Machine
from quantgate.model.storage.adapted import locate_source
from quantgate.model.storage.source import open_source, source_spec
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer, require_known
from quantgate.model.structure.spec import ModelSpec
from quantgate.quantize.loop import quantize_model, require_finite_weights
from quantgate.quantize.output_hessians import HessianFiles
from quantgate.quantize.plan import SchemePlan
from quantgate.quantize.prediction import Predictor
from quantgate.quantize.resume import State, left_undone
from quantgate.quantize.sensitivity import gradient_sequences, measure_sensitivity
from quantgate.repair.attempt import describe_padding
from quantgate.repair.mending import mend_config, mend_tokenizer, mend_warning, portable, source_mends, write_side_files
from quantgate.repair.padding import Sizes, padded_view
from quantgate.repair.writing import record_factors
from quantgate.report.html import render_html
from quantgate.report.next_steps import describe_fit
from quantgate.report.schema import DAMAGED_REPORT, FitRecord, QuantizationRecord, Report
from quantgate.validate.server.sessions import check_servers
from quantgate.validate.static.metadata import audit_processors


class Fingerprints(NamedTuple):
    """Holds those of the finished weights, of the work on them, and of what `fit` measures, which no size changes."""

    weights: str
    job: str
    measurement: str


class WeightMaker:
    """Provides a run's weights. Its constructor refuses all that can be refused without reading one."""

    def __init__(self, recipe: Recipe, progress: Progress, world: DistContext, command: Sequence[str]) -> None:
        self.recipe, self.progress, self.world = recipe, progress, world
        self.location = locate_source(recipe.model, progress, recipe.revision, recipe.base)
        spec = source_spec(self.location.folder)
        self.tokenizer = Tokenizer(self.location.folder)
        self.run = RunFolder(Path(str(recipe.output)), progress.note)
        choose_settings(recipe, spec, lambda: self.tokenizer.has_chat_template)
        check_recipe(recipe, spec)
        if recipe.validate.enabled:
            check_servers(recipe.validate)
            check_gate_inputs(recipe.validate, spec, self.tokenizer)
        outlook = self._settle_format(spec) if world.is_main else None
        settled = outlook and (recipe.format, recipe.group_size, recipe.modules.skip, outlook.plan, outlook.padding)
        recipe.format, recipe.group_size, recipe.modules.skip, self.plan, self.padding = cast(
            tuple[str, int, list[str], SchemePlan, Sizes], world.exchange(settled)[0]
        )
        if recipe.is_chosen:
            progress.note(f"Settings: {shlex.join(as_typed(recipe))}")
        other_source = recipe.validate.source not in (None, recipe.model)
        self.reference = locate_source(str(recipe.validate.source), progress) if other_source else self.location
        recipe.validate.source = self.reference.name
        self.provenance = Provenance(recipe, self.location, world.device, self.run.command_to_repeat(command))
        data = user_path(recipe.calibration.data)
        models = [part.folder for given in (self.location, self.reference) for part in given.parts]
        self.run.require_outside([*models, data, *recipe.validate.files])
        if outlook:
            needs = Needs(recipe, self.location, spec, outlook, Machine.here(world.device))
            announce(needs, bool(self.run.weight_folders()) and not recipe.overwrite, progress)
        if recipe.validate.enabled:
            refuse_inherited(audit_processors(spec, self.location.folder, None, recipe.validate))
        self.mends = source_mends(spec, self.tokenizer)
        for mend in self.mends:
            progress.note(mend_warning(mend).message)
        self._kept_samples = KeptSamples(self.run.cells, recipe.calibration, self.location.folder)
        self.samples = world.exchange(self._read_samples(spec) if world.is_main else None)[0]

    def _settle_format(self, spec: ModelSpec) -> Outlook:
        recipe = self.recipe
        last = self.run.last_report() if self.run.weight_folders() and not recipe.overwrite else None
        earlier = last.recipe.get("format") if last else None
        outlook = settle_format(recipe, spec, self.location.folder, self.progress, earlier)
        if outlook.refusal:
            raise BadInput(outlook.refusal)
        return with_options(outlook, recipe, spec, self.location.folder, self.progress)

    def _read_samples(self, spec: ModelSpec) -> Samples | None:
        recipe = self.recipe
        if not recipe.calibrates or recipe.calibration.data == SELF:
            return None
        kept = self._kept_samples.load() if recipe.resume else None
        samples = kept or load_samples(recipe.calibration, self.tokenizer, self.progress)
        for tokens in samples.sequences:
            require_known(tokens, spec.vocabulary, "The calibration data")
        return samples

    def _open_source(self) -> tuple[StoredModel, Fingerprints]:
        self.location.fetch_weights(self.progress)
        source = open_source(self.location.folder).serving(self.recipe.calibration.length)
        inputs = deciding_inputs(self.recipe, self.location, source, self.samples)
        any_size = inputs | {"solver": inputs["solver"] | {"fit": None}, "padding": self.padding}
        weights = fingerprint_of(inputs)
        return source, Fingerprints(
            weights, f"{weights} {json.dumps(self.padding, sort_keys=True)}", fingerprint_of(any_size)
        )

    def assist(self) -> None:
        source, fingerprints = self._open_source()
        if state := self.world.exchange(cast(State | None, None))[0]:
            if state.job != fingerprints.job:
                raise BadInput(f"Rank {self.world.rank} has another source or other settings than rank 0.")
            self._quantize(source, state, fingerprints)
            # On a node with a disk of its own, the folder held only this rank's streams.
            with suppress(OSError):
                self.run.unfinished.folder.rmdir()

    def provide_weights(self) -> tuple[Path, Report]:
        """Return new weights or those of an earlier run, with the report that describes them."""
        recipe, run = self.recipe, self.run
        run.cells.mkdir(exist_ok=True)
        if self.samples:
            self._kept_samples.save(self.samples)
        if self.location.parts[-1].files_to_download():
            with without_weights(self.location, self.progress) as stand_in:
                open_source(stand_in)
        self.reference.fetch_weights(self.progress)
        source, fingerprints = self._open_source()
        fingerprint = fingerprints.weights
        # With overwrite=true too, a run that stopped in the gate goes on with the weights that it made.
        marker = run.cells / f"{fingerprint}.made"
        is_made = marker.exists() and not run.unfinished.weights.exists()
        if reusable := reusable_weights(run, fingerprint, self.plan, recipe, is_made):
            if not run.unfinished.weights.exists():
                run.unfinished.discard()
            self.world.exchange(None)
            return self._reuse(*reusable)
        self.world.exchange(state := run.unfinished.open(fingerprints.job, self.plan, recipe.overwrite))
        try:
            padded, record = self._quantize(source, state, fingerprints)
        except QuantgateError:
            # The same job would stop at the same place, so there is nothing to resume.
            run.unfinished.discard()
            raise
        staged = run.unfinished.weights
        made = Report(quantization={"fingerprint": fingerprint, "mended": self.mends, **record})
        write_side_files(self.tokenizer, padded, staged)
        write_json(
            staged / CONFIG,
            portable(self._config(padded)) | {"quantization_config": self.plan.quantization_config(padded)},
        )
        if self.padding:
            record_factors(source, [], self.padding, staged)
            made.repair = {"rewrites": [describe_padding(self.padding)]}
        report = self.provenance.unvalidated(hash_files(staged), made)
        marker.touch()
        weights = run.add_weights(staged, report)
        run.unfinished.discard()
        return weights, report

    def _reuse(self, weights: Path, report: Report) -> tuple[Path, Report]:
        with reading(RunFolder(weights.parent).report_file, DAMAGED_REPORT):
            # What the end of the run needs of it, so that damage shows before the gate.
            render_html(self.provenance.unvalidated(report.files, report))
        self.progress.note(f"Reusing the weights in {weights}.")
        spec = ModelSpec(read_json(weights / CONFIG))
        config, files = self._config(spec), mend_tokenizer(Tokenizer(weights), spec.vocabulary).files
        if config == spec.stored_config and not files and self.recipe.validate.enabled:
            return weights, report
        texts = {name: json_text(content) for name, content in (files | {CONFIG: config}).items()}
        hashes = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items()}
        report.quantization = {**(report.quantization or {}), "mended": self.mends}
        report = self.provenance.unvalidated(report.files | hashes, report)
        return self.run.reopen(weights, report, config, files), report

    def _quantize(
        self, source: StoredModel, state: State, fingerprints: Fingerprints
    ) -> tuple[ModelSpec, QuantizationRecord]:
        recipe, samples, world, progress = self.recipe, self.samples, self.world, self.progress
        started, earlier = time.monotonic(), state.seconds
        reset_gpu_peak(world.device)
        if not state.shards:
            require_finite_weights(source, world.device, progress)
        source = padded_view(source, self.padding) if self.padding else source
        spec = source.spec
        if samples is None and recipe.calibrates:
            state.sequences = (
                state.sequences
                or sample_from_model(
                    source, self.tokenizer, recipe.calibration, recipe.cache_gib, world, progress
                ).sequences
            )
            for tokens in state.sequences:
                require_known(tokens, spec.vocabulary, str(self.run.unfinished.file))
            samples = Samples(state.sequences)
        if samples:
            samples = samples.thinned(recipe.token_budget(spec.widest_input, spec.sparsity))
            release_memory()
            progress.note(samples.summary(recipe.calibration.samples))
        sequences = samples.sequences if samples else []
        work, measured = self.run.unfinished, gradient_sequences(sequences, recipe, spec)
        hessians = HessianFiles(work.hessians, sum(map(len, measured)), world) if recipe.effort == "max" else None
        if recipe.fit:
            state.fit = state.fit or self._fit(source, measured, hessians, KeptPredictions(fingerprints.measurement))
            self.plan = fitted_plan(recipe, spec, self.plan, state.fit)
            state.plan = self.plan.to_json()
            progress.note(f"Fit: {describe_fit(state.fit)}.")
        log = quantize_model(
            source, sequences, self.plan, recipe, recipe.save_minutes, work, state, world, progress, hessians
        )
        record: QuantizationRecord = {
            "plan": self.plan.to_json(),
            "calibration": samples.account() if samples else None,
            "widest_input": spec.widest_input,
            "left_undone": left_undone(spec, recipe, self.plan),
            "raised_damping": log.raised_damping,
            "starved_experts": log.starved_experts,
            "overflow": log.overflow,
            "ranking": log.ranking(),
            "ranks": world.size,
            "seconds": earlier + time.monotonic() - started,
            "peak_gpu_bytes": gpu_peak(world.device),
        }
        return spec, record | {"fit": state.fit} if state.fit else record

    def _fit(
        self, source: StoredModel, sequences: list[list[int]], hessians: HessianFiles | None, kept: KeptPredictions
    ) -> FitRecord:
        recipe, world, progress, spec = self.recipe, self.world, self.progress, source.spec
        predictions = world.exchange(kept.load(spec, self.plan) if world.is_main and recipe.resume else None)[0]
        if predictions is None:
            predictor = Predictor(spec, self.plan, recipe, sum(map(len, sequences)), world)
            folder = self.run.unfinished.folder
            measure_sensitivity(source, sequences, self.plan, hessians, predictor, folder, world, progress)
            predictions = world.exchange(predictor.finish())[0]
            if world.is_main:
                kept.save(predictions)
        else:
            progress.note("Reusing an earlier run's measurement of each module's KL.")
        fit = measured_choice(recipe, source, self.plan, predictions)
        if world.is_main:
            plan = fitted_plan(recipe, spec, self.plan, fit)
            checked_outlook(plan, {}, recipe, spec, self.location.folder, progress)
        return fit

    def _config(self, spec: ModelSpec) -> dict[str, Any]:
        spec = ModelSpec(mend_config(spec).config)
        if self.recipe.validate.enabled or spec.stored_dtype in (None, "float32"):
            return spec.config_naming(self.recipe.validate.dtypes)
        return dict(spec.stored_config)
