"""Zeros that no working model has. They matter where there is no source to compare with."""

import re
from collections.abc import Iterator

import torch

from quantgate.checkpoint.packed import PackedWeight
from quantgate.checkpoint.scheme import MXFP4
from quantgate.model.stored import StoredModel
from quantgate.model.tokenizer import Tokenizer
from quantgate.report.schema import Finding
from quantgate.validate import limits, probe_text
from quantgate.validate.static.weight_error import live_outputs

# Vocabularies reserve tokens under such names, without always marking them as special.
RESERVED_TOKEN = re.compile(r"<.+>|\[.+\]")


def _finding(module: str, message: str) -> Finding:
    advice = "Make the checkpoint again. If the source model has these zeros too, name it in validate.source."
    return Finding(check="zeros", message=message, advice=advice, module=module)


def audit_zeros(model: StoredModel, tokenizer: Tokenizer, device: torch.device) -> Iterator[Finding]:
    architecture, analysis = model.architecture, model.architecture.analysis
    norms = {
        f"{prefix}.{name}": at for prefix, layout in architecture.blocks() for name, at in layout.norm_offsets.items()
    }
    norms |= {analysis.final_norm: analysis.final_norm_offset} if analysis.final_norm else {}
    for norm, offset in norms.items():
        if f"{norm}.weight" in model.tensors and not (model.tensor(f"{norm}.weight").float() + offset).any():
            yield _finding(norm, f"The gains of {norm} are all zero.")
    for name, scheme in (item for item in model.schemes.items() if item[1].number != MXFP4):
        if not model.tensors.load(f"{model.places[name].module}.{model.codec.names(scheme).scales}").float().any():
            weight = model.weight(name, device)
            assert isinstance(weight, PackedWeight)
            # A weight of zeros, as in a model that was made deeper, leaves one code throughout.
            if (codes := weight.codes()).min() != codes.max():
                yield _finding(name, f"The scales of {name} are all zero, though its codes are not.")
    for name in [architecture.embedding] + [architecture.head] * (not architecture.tied):
        table = model.weight(name) if name == architecture.head else model.tensor(f"{name}.weight").T
        if unwritten := _ordinary_without(set(live_outputs(table).tolist()), tokenizer, table.shape[1]):
            example = f"{unwritten[0]} ({tokenizer.decode(unwritten[:1])!r})"
            yield _finding(
                name, f"In {name}, {len(unwritten):,} ordinary tokens have a row of zeros, as {example} does."
            )


def _ordinary_without(live: set[int], tokenizer: Tokenizer, rows: int) -> list[int]:
    """None, if they are so few and so rare that training may have left them at zero."""
    backend = tokenizer.backend
    count, special = min(len(backend), rows), {*backend.get_added_vocab().values(), *backend.all_special_ids}
    zero = [token for token in range(count) if token not in live and token not in special]
    zero = [token for token in zero if not RESERVED_TOKEN.fullmatch(backend.convert_ids_to_tokens(token) or "<none>")]
    common = set(tokenizer.encode(probe_text.PROSE + probe_text.CLOSING_PROSE, False)).intersection(zero)
    return zero if len(zero) > limits.ZERO_ROWS_SHARE * count or len(common) >= limits.ZERO_COMMON_ROWS else []
