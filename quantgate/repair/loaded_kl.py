"""What a rewrite costs once an engine has loaded the weights in 16 bits, which a KL in fp32 cannot show."""

import torch
from torch import Tensor

from quantgate.checkpoint.tensors import Index, TensorFiles
from quantgate.core.progress import Progress
from quantgate.model.architecture import DTYPES
from quantgate.model.stored import StoredModel
from quantgate.repair.rewrites import Rewrite, all_changes
from quantgate.validate.gate import Survey
from quantgate.validate.run.teacher_forcing import TeacherForcedBatch, run_teacher_forced


class _LoadedFiles(TensorFiles):
    """Gives each tensor in its stored dtype, with the values that loading it in `dtype` leaves."""

    def __init__(self, model: StoredModel, dtype: torch.dtype) -> None:
        vars(self).update(vars(model.tensors))
        self._dtype, self._in_fp32 = dtype, {name for name, spec in model.specs.items() if spec.is_fp32_scale}

    def load(self, name: str, rows: Index = slice(None)) -> Tensor:
        tensor = super().load(name, rows)
        if not tensor.is_floating_point() or tensor.itemsize == 1 or name in self._in_fp32:
            return tensor
        loaded = tensor.to(self._dtype).to(tensor.dtype)
        # A value past fp16's range is for the gate to find. Here it would hide the rounding of all others.
        return loaded.where(loaded.isfinite(), tensor)


def loaded_kl(
    before: Survey, new: StoredModel, rewrites: list[Rewrite], dtypes: list[str], progress: Progress
) -> dict[str, float]:
    """By dtype, how much further from the old weights in fp32 the new ones are when loaded than the old ones were."""
    old, references = before.profile.model, before.references
    changes = [change for rewrite in rewrites for change in all_changes(old, rewrite)]
    # bf16 has the range of fp32, so a power of two changes its rounding only where 1 is added to what is stored.
    affected = [dtype for dtype in dtypes if any(dtype == "fp16" or change.offset for change in changes)]
    forced = TeacherForcedBatch([probe for probe in references.forced.probes if not probe.searched], {})

    def divergence(model: StoredModel, dtype: str) -> float:
        loaded = StoredModel(model.folder, model.architecture, _LoadedFiles(model, DTYPES[dtype]))
        return references.kl_of(run_teacher_forced(loaded, forced, references.device, None, advance), forced)

    added = dict.fromkeys(dtypes, 0.0)
    for dtype in affected:
        with progress.stage(f"Loading the old and new weights in {dtype}", 2 * old.architecture.num_layers) as advance:
            added[dtype] = max(divergence(new, dtype) - divergence(old, dtype), 0.0)
    return added
