"""Finds the faults that the tensors alone give away, before anything runs."""

import re
from collections.abc import Iterator
from statistics import median

import torch

from quantgate.checkpoint.files import MODELOPT_CONFIG
from quantgate.checkpoint.formats.codec import FLOATS
from quantgate.checkpoint.packed import PackedWeight, consecutive_groups
from quantgate.checkpoint.scheme import MXFP4, MXFP8, Scheme
from quantgate.checkpoint.tensors import module_of
from quantgate.core.errors import DamagedCheckpoint
from quantgate.model.storage.inventory import UNUSED
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.model.structure.skeleton import leaf_of
from quantgate.report.schema import Finding
from quantgate.validate import limits, probe_text
from quantgate.validate.settings import GateSettings
from quantgate.validate.static.weight_error import live_outputs

DAMAGE = "files"
MISLABEL = "labels"
BYTE_FLOATS = ("F8_E4M3", "F8_E8M0")
# Vocabularies reserve tokens under such names, without always marking them as special.
RESERVED_TOKEN = re.compile(r"<.+>|\[.+\]")


def damage(error: DamagedCheckpoint) -> Finding:
    """Return a finding which says that the checkpoint cannot be run."""
    advice = "Download or copy the checkpoint again; if it is still damaged, make it again."
    return Finding(check=DAMAGE, message=str(error), module=error.module, advice=advice)


def audit_headers(model: StoredModel) -> Iterator[Finding]:
    if defects := list(model.defects()):
        yield from map(damage, defects)
    elif model.quantization and not (model.schemes or model.kv_cache):
        message = f"The checkpoint has a quantization_config or {MODELOPT_CONFIG}, but no module is stored quantized."
        yield Finding(check=MISLABEL, message=message, advice="Remove that.")


def audit_tensors(model: StoredModel, settings: GateSettings, device: torch.device) -> Iterator[Finding]:
    yield from _values(model, settings)
    yield from _tied_head(model)
    offsets = {}
    for module, scheme in (item for item in model.schemes.items() if item[1].is_packed_int):
        try:
            weight = model.weight(module, device)
        except DamagedCheckpoint as error:
            yield damage(error)
            continue
        assert isinstance(weight, PackedWeight)
        yield from _packed(module, weight, scheme)
        if not scheme.sym and scheme.bits <= 4:
            offsets[module] = float(weight.codes().float().mean() - weight.zeros.float().mean())
    # Trained weights average next to nothing, so a whole step is a mistake in the zero points.
    if offsets and abs(offset := median(offsets.values())) > limits.ZERO_POINT_BIAS:
        yield Finding(
            check=MISLABEL,
            message=f"The codes lie {offset:+.2f} steps from their zero points on average, so the zero points "
            "are not stored in the convention that the config names.",
            advice="For GPTQ, check checkpoint_format: gptq stores each zero point minus one, gptq_v2 as it is.",
            module=next(iter(offsets)),
        )


def _values(model: StoredModel, settings: GateSettings) -> Iterator[Finding]:
    untouched = model.inventory.untouched
    for name, header in model.tensors.headers.items():
        is_used = name in model.tensor_specs or (name in untouched and untouched[name].part != UNUSED)
        if is_used and header.dtype in (*FLOATS, *BYTE_FLOATS) and header.stop > header.start:
            tensor = model.tensors.load(name)
            tensor = tensor.bfloat16() if header.dtype in BYTE_FLOATS else tensor
            peak = torch.maximum(tensor.amax(), -tensor.amin())
            if not peak.isfinite():
                yield damage(DamagedCheckpoint(f"{name} holds NaN or infinity.", module_of(name)))
            elif peak.half().isinf() and not _is_fp32_scale(model, name):
                yield Finding(
                    check="range",
                    severity="reject" if "fp16" in settings.dtypes else "warn",
                    message=f"{name} holds {float(peak):,.0f}, which becomes infinite when loaded as fp16.",
                    module=module_of(name),
                    dtype="fp16",
                )


def _is_fp32_scale(model: StoredModel, name: str) -> bool:
    return model.tensor_specs[name].is_fp32_scale if name in model.tensor_specs else "scale" in leaf_of(name)


def _tied_head(model: StoredModel) -> Iterator[Finding]:
    spec = model.spec
    head, embedding = f"{spec.head}.weight", f"{spec.embedding}.weight"
    if spec.tied and head in model.tensors and spec.head not in model.schemes:
        stored = model.tensors.load(head)
        if not torch.equal(stored, model.tensors.load(embedding).to(stored.dtype)):
            message = f"The config ties {head} to the embedding, but they differ. Engines disagree on which counts."
            yield Finding(check=MISLABEL, message=message, module=spec.head)


def _packed(module: str, weight: PackedWeight, scheme: Scheme) -> Iterator[Finding]:
    inputs = weight.shape[0]
    in_order = consecutive_groups(inputs, scheme.group_length(inputs), weight.groups.device)
    if not torch.equal(weight.groups.sort().values, in_order):
        message = f"The g_idx of {module} does not put {scheme.group_length(inputs)} inputs in each group."
        # To run it, every group would be padded to the largest.
        lopsided = weight.groups.bincount().max() > 2 * scheme.group_length(inputs)
        yield Finding(check=DAMAGE if lopsided else MISLABEL, message=message, module=module)
    elif not scheme.act_order and not torch.equal(weight.groups, in_order):
        yield Finding(
            check=MISLABEL,
            message=f"The g_idx of {module} is shuffled, but the config says desc_act: false. Engines then "
            "ignore g_idx, and use the wrong scales without an error.",
            advice="Quantize again with static_groups=true.",
            module=module,
        )
    if scheme.sym and (wrong := weight.zeros[weight.zeros != scheme.middle_code]).numel():
        yield Finding(
            check=MISLABEL,
            message=f"The config calls {module} symmetric, which means a zero point of {scheme.middle_code}, "
            f"but the stored ones read as {int(wrong[0])}. Engines disagree on which counts.",
            advice="Check sym and checkpoint_format: gptq stores each zero point minus one, gptq_v2 as it is.",
            module=module,
        )
    vanished = weight.scales.half() == 0
    if vanished.any() and (vanished[weight.groups] & (weight.codes() != weight.zeros[weight.groups])).any():
        message = f"{module} has {int(vanished.sum()):,} scales that are zero in fp16, so their weights are lost."
        yield Finding(check="scales", severity="warn", message=message, module=module)


def _finding(module: str, message: str) -> Finding:
    advice = "Make the checkpoint again. If the source model has these zeros too, name it in validate.source."
    return Finding(check="zeros", message=message, advice=advice, module=module)


def audit_zeros(model: StoredModel, tokenizer: Tokenizer, device: torch.device) -> Iterator[Finding]:
    spec = model.spec
    norms = {f"{prefix}.{name}": at for prefix, layout in spec.blocks() for name, at in layout.norm_offsets.items()}
    norms |= {spec.final_norm: spec.final_norm_offset} if spec.final_norm else {}
    for norm, offset in norms.items():
        if f"{norm}.weight" in model.tensors and not (model.tensor(f"{norm}.weight").float() + offset).any():
            yield _finding(norm, f"The gains of {norm} are all zero.")
    for name, scheme in (item for item in model.schemes.items() if item[1].number not in (MXFP4, MXFP8)):
        if not model.tensors.load(f"{model.locations[name].module}.{model.codec.names(scheme).scales}").float().any():
            weight = model.weight(name, device)
            assert isinstance(weight, PackedWeight)
            # A weight of zeros, as in a model that was made deeper, leaves one code throughout.
            if (codes := weight.codes()).min() != codes.max():
                yield _finding(name, f"The scales of {name} are all zero, though its codes are not.")
    for name in [spec.embedding] + [spec.head] * (not spec.tied):
        table = model.weight(name) if name == spec.head else model.tensor(f"{name}.weight").T
        if unwritten := _ordinary_without(set(live_outputs(table).tolist()), tokenizer, table.shape[1]):
            example = f"{unwritten[0]} ({tokenizer.decode(unwritten[:1])!r})"
            yield _finding(
                name, f"In {name}, {len(unwritten):,} ordinary tokens have a row of zeros, as {example} does."
            )


def _ordinary_without(live: set[int], tokenizer: Tokenizer, rows: int) -> list[int]:
    """Return the ordinary tokens with zero rows, unless they are so few and rare that training may have left them."""
    backend = tokenizer.backend
    count, special = min(len(backend), rows), {*backend.get_added_vocab().values(), *backend.all_special_ids}
    zero = [token for token in range(count) if token not in live and token not in special]
    zero = [token for token in zero if not RESERVED_TOKEN.fullmatch(backend.convert_ids_to_tokens(token) or "<none>")]
    common = set(tokenizer.encode(probe_text.PROSE + probe_text.CLOSING_PROSE, False)).intersection(zero)
    return zero if len(zero) > limits.ZERO_ROWS_SHARE * count or len(common) >= limits.ZERO_COMMON_ROWS else []
