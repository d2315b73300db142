"""Measures what a rewrite costs once the weights are served in 16 bits, which their KL in fp32 cannot show."""

from collections.abc import Iterator
from math import isfinite
from typing import Any

import torch
from torch import Tensor, nn

from quantgate.checkpoint.tensors import Index, TensorFiles
from quantgate.core.progress import Progress
from quantgate.evaluate.teacher_forcing import TeacherForcedBatch, teacher_force
from quantgate.model.run.block import Block
from quantgate.model.run.hooks import Hooks
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.spec import DTYPES
from quantgate.repair.rewrites import Rewrite, all_changes, flushed
from quantgate.report.schema import RepairRecord
from quantgate.validate.gate import RepairInputs
from quantgate.validate.settings import GateSettings

# Two 16-bit runs round differently, so their KLs differ by chance. This is by how much, as a share of the old one's.
SERVED_NOISE = 0.5


class _LoadedFiles(TensorFiles):
    """Gives each tensor in its stored dtype, with the values that loading it in `dtype` leaves."""

    def __init__(self, model: StoredModel, dtype: torch.dtype, flushes: bool) -> None:
        vars(self).update(vars(model.tensors))
        self._dtype, self._in_fp32 = dtype, {name for name, spec in model.tensor_specs.items() if spec.is_fp32_scale}
        matrices = {name for name, header in self.headers.items() if len(header.shape) > 1 and flushes}
        # Rows that are only looked up pass no matrix unit.
        self._flushed = matrices if model.spec.tied else matrices - {f"{model.spec.embedding}.weight"}

    def load(self, name: str, rows: Index = slice(None)) -> Tensor:
        tensor = super().load(name, rows)
        if not tensor.is_floating_point() or tensor.itemsize == 1 or name in self._in_fp32:
            return tensor
        loaded = tensor.to(self._dtype).to(tensor.dtype)
        # A value past fp16's range is for the gate to find. Here it would hide the rounding of all others.
        loaded = loaded.where(loaded.isfinite(), tensor)
        return flushed(loaded) if name in self._flushed else loaded


class _FlushedInputs(Hooks):
    def __init__(self) -> None:
        super().__init__(lambda site, values, rows: None)

    def attach(self, block: Block) -> None:
        def flush(linear: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor]:
            return (flushed(args[0]),)

        for linear in block.linears.values():
            linear.register_forward_pre_hook(flush)


class Comparison:
    """Runs the old and the new weights on the probes, and takes each KL from the old weights in fp32."""

    def __init__(self, before: RepairInputs, new: StoredModel, rewrites: list[Rewrite], progress: Progress) -> None:
        self._models, self._references, self._progress = (before.profile.model, new), before.references, progress
        self._changes = [change for rewrite in rewrites for change in all_changes(before.profile.model, rewrite)]

    def record(self, dtypes: list[str], is_for_proof: bool) -> RepairRecord:
        # bf16 has the range of fp32, so a power of two changes its rounding only where 1 is added to what is stored.
        affected = [dtype for dtype in dtypes if any(dtype == "fp16" or change.offset for change in self._changes)]
        record: RepairRecord = {
            "loaded_kl": dict.fromkeys(dtypes, 0.0) | {dtype: self._added(dtype) for dtype in affected}
        }
        if "fp16" in affected:
            record["flushed_kl"] = self._added("fp16", flushes=True)
        if is_for_proof:
            record["served_kl"] = {dtype: self._served(dtype) for dtype in affected}
        return record

    def _added(self, dtype: str, flushes: bool = False) -> float:
        """Return what the new weights add if both are rounded to `dtype`. They run in fp32, to stay finite."""
        files = ((model, _LoadedFiles(model, DTYPES[dtype], flushes)) for model in self._models)
        loaded = [StoredModel(model.folder, model.spec, tensors) for model, tensors in files]
        how = "without subnormals" if flushes else f"as {dtype} holds them"
        old, new = self._divergences(loaded, torch.float32, how, flushes, only_short=flushes)
        return max(new - old, 0.0)

    def _served(self, dtype: str) -> dict[str, float | None]:
        found = self._divergences(list(self._models), DTYPES[dtype], f"in {dtype}", False, only_short=True)
        return {side: kl if isfinite(kl) else None for side, kl in zip(("old", "new"), found, strict=True)}

    def _divergences(
        self, models: list[StoredModel], dtype: torch.dtype, how: str, flushes: bool, only_short: bool
    ) -> list[float]:
        references = self._references
        probes = (probe for probe in references.forced.sequences if probe.kind == "short" or not only_short)
        forced = TeacherForcedBatch([probe for probe in probes if not probe.searched], {})
        runners = (
            Runner(model, dtype, references.device, hooks=_FlushedInputs() if flushes else None) for model in models
        )
        with self._progress.stage(f"Running the old and new weights {how}", 2 * models[0].spec.num_layers) as advance:
            return [references.kl_of(teacher_force(runner, forced, advance)) for runner in runners]


def costs(record: RepairRecord, settings: GateSettings) -> Iterator[tuple[str, float | None]]:
    """Yield each KL that `repair.max_kl` limits, with what it is. None stands for one that could not be measured."""
    yield "the KL from the old weights in fp32", record["kl"]
    for dtype, added in record.get("loaded_kl", {}).items():
        yield f"the KL that it adds to the weights as {dtype} holds them", added
    for dtype, served in record.get("served_kl", {}).items():
        what, old, new = f"the KL that it adds in {dtype}", served["old"], served["new"]
        if new is None:
            yield what, None
        # Old weights that overflow in it give nothing to compare with.
        elif old is not None:
            yield what, new - (1 + SERVED_NOISE) * old
    if settings.flushes_subnormals and "flushed_kl" in record:
        yield "the KL that it adds where subnormals are taken as zero, as on an MI200,", record["flushed_kl"]
