"""Picks what the world may know of a report. A field that is not named here stays on this machine.

Messages are left out, because they quote prompts, answers, paths and addresses.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from quantgate.report.schema import Report
from quantgate.report.summary import tightest_range

SUMMARY_FILE = "quantgate_summary.json"
SUMMARY_VERSION = 1
SOLVER_KEYS = ("method", "effort", "bits", "group_size", "sym", "damp", "desc_act", "static_groups", "signed_scales")
# With a scheme, the other keys of a recipe say nothing of the numbers.
SCHEME_KEYS = ("method", "effort", "scheme", "damp", "desc_act")
# Nor do they where `fit.*` has chosen.
FITTED_KEYS, FIT_KEYS = (
    ("method", "effort", "damp", "desc_act", "signed_scales"),
    ("gib", "card", "cards", "context", "sequences"),
)
GATE_KEYS = (
    "dtypes", "tp", "engines", "hardware", "lengths", "min_headroom", "max_kl", "max_perplexity", "require_proof",
    "search", "min_recovery",
)  # fmt: skip
# What the gate leaves unchecked, in the wordings that hold nothing of the user's.
UNCHECKED = re.compile(
    r"not run on (vLLM|SGLang|transformers)|fidelity to the source model|fp16|bf16|chat prompts|tool calls"
    r"|sequences over [\d,]+ tokens|FP8 KV caches and RoPE extension|left-padded prompts|the ranges inside attention"
    r"|fp16 on prompts other than the probes( and those searched)?|fp16 sums inside the kernels of experts"
    r"|repair, padding, and splitting heads across ranks|16-bit runs of [\d,]+ experts that no probe chose"
    r"|LongRoPE's (short|long) factors|the insides of vLLM's kernels for an H100"
    r"|RoPE extension, and FP8 queries|FP8 weights that a server rounds again"
    r"|files on the Hub that were not downloaded|the MTP layers|recall of an early fact|stopping"
    r"|[a-z_.]*(vis(ual|ion)|audio|projector|connector)[a-z_.]*"
)


def _only(mapping: Mapping[str, Any] | None, keys: Iterable[str]) -> dict[str, Any]:
    return {key: mapping[key] for key in keys if mapping and key in mapping}


def _solver(report: Report) -> dict[str, Any]:
    if "fit" in (report.quantization or {}):
        sizes = {f"fit.{key}": value for key, value in _only(report.recipe["fit"], FIT_KEYS).items() if value}
        return _only(report.recipe, FITTED_KEYS) | sizes
    return _only(report.recipe, SCHEME_KEYS if report.recipe.get("scheme") else SOLVER_KEYS)


def public_summary(report: Report) -> dict[str, Any]:
    calibration = (report.quantization or {}).get("calibration")
    is_self = report.recipe.get("calibration", {}).get("data") == "self"
    unchecked = (
        entry["what"] if UNCHECKED.fullmatch(entry["what"]) else "a check on a server" for entry in report.unchecked
    )
    return {
        "version": SUMMARY_VERSION,
        **_only(vars(report), ("verdict", "created", "versions", "device", "kernels", "files")),
        **_only(report.checkpoint, ("model_type", "schemes", "kv_cache", "bytes", "source_bytes")),
        "source_commit": report.source and report.source["commit"],
        "solver": _solver(report),
        "calibration": calibration and _only(calibration, ("samples", "tokens")) | {"self": is_self},
        "gate": _only(report.recipe["validate"], GATE_KEYS),
        "cells": [
            _only(vars(cell), ("dtype", "tp", "prompts", "weight_only", "passed", "metrics"))
            | {"served": bool(cell.server)}
            for cell in report.cells
        ],
        "warnings": sorted({finding.check for finding in report.warnings}),
        "unchecked": list(dict.fromkeys(unchecked)),
        "headroom": _only(tightest_range(report), ("module", "place", "headroom")),
        "proof": _only(report.proof, ("status", "bound", "module", "why")),
        "quality": _only(report.quality, ("tokens", "kl_source", "top1_source", "perplexity", "perplexity_source"))
        | {"held_out": bool(report.recipe["validate"].get("text"))},
        "tasks": [
            _only(row, ("documents", "score", "source_score", "recovery", "chat"))
            | {key: re.sub(r"[^\w.,-]+", " ", row[key]) for key in ("task", "metric")}
            for row in report.tasks
        ],
        "repairs": [
            _only(rewrite, ("description", "headroom_before", "headroom_after"))
            for rewrite in (report.repair or {}).get("rewrites", [])
        ],
        "engines": [_only(row, ("engine", "version", "tp", "loads", "basis")) for row in report.engines],
    }
