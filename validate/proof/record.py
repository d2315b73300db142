"""Writes what the report says of the proof and of the search."""

from collections.abc import Mapping
from typing import Any

from quantgate.core.wording import figure
from quantgate.model.structure.layout import Site
from quantgate.model.structure.spec import ModelSpec
from quantgate.report.schema import PROOF, PROVED, UNPROVED, Finding, ProofRecord
from quantgate.validate.limits import FP16_MAX
from quantgate.validate.proof.bounds import SCORES, Bounds
from quantgate.validate.proof.search import Search
from quantgate.validate.settings import GateSettings


def proof_record(bounds: Bounds, search: Search | None, spec: ModelSpec, settings: GateSettings) -> ProofRecord:
    searched = search.ranges.site_peaks() if search else {}
    by_block = [_by_block(peaks, spec) for peaks in (bounds.peaks, searched)]
    if bounds.obstacle:
        # That block's bound covers only a part of it.
        by_block[0].pop(bounds.obstacle[0], None)
    bound, module, why = _claim(bounds, spec, settings)
    return {
        "status": PROVED if bounds.proved else UNPROVED,
        "bound": bound,
        "module": module,
        "why": why,
        "limit": FP16_MAX,
        "searched": _searched(search) if search else None,
        "blocks": [
            {"module": name, "bound": by_block[0].get(name), "searched": by_block[1].get(name)}
            for name, _ in spec.blocks()
        ],
    }


def _claim(bounds: Bounds, spec: ModelSpec, settings: GateSettings) -> tuple[float | None, str, str]:
    """Return the highest bound, its module, and a sentence on what follows from it."""
    if bounds.obstacle:
        module, reason = bounds.obstacle
        return None, module, f"There is no bound for {module}, since {reason}."
    site, bound = max(bounds.peaks.items(), key=lambda item: item[1])
    if bounds.proved:
        why = (
            f"No prompt can overflow fp16: no value can pass {bound:,.0f}. This assumes text alone, up to "
            f"{spec.context:,} tokens, TP up to {max(settings.tp)}, and fp32 inside norms, attention, "
            "recurrences, routers and the sums of linears."
        )
        why += " The fp16 scores of eager attention are bounded too." * any(
            site.kind == SCORES for site in bounds.peaks
        )
        kernels = sorted({kernel.name for kernel, _ in bounds.kernel_sums})
        why += f" The fp16 sums of {' and '.join(kernels)} are bounded too." if kernels else ""
    else:
        first = next(other for other, peak in bounds.peaks.items() if not peak <= FP16_MAX)
        why = f"By the weights alone, {site.describe()} could reach {figure(bound)}, and fp16 ends at 65,504."
        why += f" The first value that could overflow is {first.describe()}." if first != site else ""
    return bound, site.module, why


def _searched(search: Search) -> dict[str, Any]:
    peaks = search.ranges.peaks.items()
    worst = max(peaks, key=lambda item: item[1].value, default=None)
    if worst is None:
        return {"prompts": len(search.prompts)}
    (site, _), peak = worst
    tokens = peak.row.sequence.tokens
    where = {
        "peak": peak.value,
        "module": site.module,
        "place": site.kind,
        "tokens": list(tokens),
        "text": search.tokenizer.text_of(tokens),
    }
    return {"prompts": len(search.prompts), **where}


def _by_block(peaks: Mapping[Site, float], spec: ModelSpec) -> dict[str, float]:
    parts = spec.block_name(0).count(".") + 1
    highest: dict[str, float] = {}
    for site, peak in peaks.items():
        block = ".".join(site.module.split(".")[:parts])
        highest[block] = max(peak, highest.get(block, 0.0))
    return highest


def proof_findings(record: ProofRecord, settings: GateSettings) -> list[Finding]:
    if record["status"] == PROVED or not settings.require_proof:
        return []
    advice = "repair.prove=true rescales it until the proof holds." if record["bound"] is not None else None
    message = f"validate.require_proof is set, and it is unproved. {record['why']}"
    return [Finding(check=PROOF, message=message, advice=advice, module=record["module"])]
