"""Quantizes and gates a tiny model of each of transformers' causal types. Arguments name types; none means all."""

import io
import multiprocessing
import sys
import tempfile
import traceback
from collections import defaultdict
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from quantgate import api
from quantgate.model.run.attention import KvCache, Span
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel

from testing.shrinking import tiny_model
from testing.tiny_types import CURRENT_TYPES, auto_class, save, save_current_type

LEAST_SHARE, TOLERANCE, FINE_TOLERANCE = 0.85, 1e-3, 0.05
TOKENS, PREFILLED, CHUNK = torch.randint(3, 1024, (1, 48), generator=torch.Generator().manual_seed(0)), 44, 24
JOB = (
    "format=compressed-tensors", "calibration.samples=4", "calibration.length=32", "validate.language=false",
    "validate.lengths=[64]", "validate.answer_tokens=32", "validate.dtypes=[fp16]", "validate.engines=[]",
)  # fmt: skip
WORKS, REFUSED, NOT_BUILT, NOT_CAUSAL, FAILED = "works", "refused", "not built", "not causal", "FAILED"


def our_logits(folder):
    """Prefilled in chunks, and then decoded."""
    runner, cache = Runner(StoredModel(folder), torch.float32, torch.device("cpu")), KvCache(TOKENS.shape[1])
    runner.replay.chunk_tokens = CHUNK
    spans = [Span(PREFILLED, 0, cache), *(Span(1, at, cache) for at in range(PREFILLED, TOKENS.shape[1]))]
    return runner.logits(torch.cat([runner.forward([span], TOKENS[:, span.start : span.end]) for span in spans]))


def load(folder):
    """Plain transformers' model, and the keys that it found missing."""
    kind = auto_class(AutoConfig.from_pretrained(folder))
    model, loading = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    return model, loading["missing_keys"]


def error_of(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


def quantize(source, output, *overrides):
    return api.quantize("smollm2-135m-g32", [f"model={source}", f"output={output}", *JOB, *overrides])


def error_at_8_bits(source, work, wanted, method):
    """The median leaves out the few tokens that rounding sends to another expert."""
    found = our_logits(quantize(source, work / method, f"method={method}", "bits=8", "validate.enabled=false").weights)
    return float(((found - wanted).norm(dim=1) / wanted.norm(dim=1)).median())


def save_tiny(model_type, folder):
    """None if the type cannot be built."""
    if model_type in CURRENT_TYPES:
        return save_current_type(folder, model_type, max_position_embeddings=96)
    return save(model, folder) if (model := tiny_model(model_type)) else None


def check(model_type, work):
    if not (source := save_tiny(model_type, work / "source")):
        return NOT_BUILT, ""
    model, missing = load(source)
    if missing:
        return NOT_BUILT, "transformers does not load what it saved"
    wanted = model(input_ids=TOKENS).logits[0]
    if error_of(model(input_ids=TOKENS[:, :CHUNK]).logits[0], wanted[:CHUNK]) > TOLERANCE:
        return NOT_CAUSAL, ""
    try:
        if not (error := error_of(our_logits(source), wanted)) <= TOLERANCE:
            return FAILED, f"the logits are off by {error:.2g}"
        # At 8 bits, a solver that is given the wrong activations stands out from rounding.
        # Plain rounding shows how much a model magnifies, as one with unscaled attention does.
        error = error_at_8_bits(source, work, wanted, "gptq")
        if not (error <= FINE_TOLERANCE or error <= 2 * error_at_8_bits(source, work, wanted, "rtn")):
            return FAILED, f"at 8 bits, the logits are off by {error:.2g}"
        result = quantize(source, work / "run")
    except api.BadInput as refusal:
        return REFUSED, str(refusal)
    if not result.accepted:
        return FAILED, result.report.rejections[0].message
    (row,) = (row for row in result.report.engines if (row["engine"], row["tp"]) == ("transformers", 1))
    if row["loads"] != "yes":
        return WORKS, f"transformers loads it: {row['loads']}"
    model, missing = load(result.weights)
    # It expands experts in the dtype of their scales, bf16.
    if missing or not (error := error_of(model(input_ids=TOKENS).logits[0], our_logits(result.weights))) <= 0.1:
        return (
            FAILED,
            f"transformers misses {sorted(missing)[:2]}" if missing else f"transformers is off by {error:.2g}",
        )
    return WORKS, ""


@torch.no_grad()
def outcome(check, model_type):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    try:
        # compressed-tensors draws bars whatever it is told.
        with tempfile.TemporaryDirectory() as work, redirect_stderr(io.StringIO()):
            return model_type, *check(model_type, Path(work))
    except Exception:
        return model_type, FAILED, traceback.format_exc(limit=-4)


def sweep(check, types):
    """The types by the status that `check` gives them. No types means all."""
    types, by_status = types or sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *CURRENT_TYPES}), defaultdict(list)
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=8) as pool:
        for model_type, status, detail in pool.imap_unordered(partial(outcome, check), types):
            print(f"{model_type}: {status}" + (f". {detail}" if detail else ""), flush=True)
            by_status[status].append(model_type)
    print(f"\ntransformers {transformers.__version__}")
    return by_status


def main(types):
    by_status = sweep(check, types)
    for status in (REFUSED, NOT_BUILT, NOT_CAUSAL, FAILED):
        print(f"{status} ({len(by_status[status])}): {', '.join(sorted(by_status[status]))}")
    built = sum(len(by_status[status]) for status in (WORKS, REFUSED, FAILED))
    print(
        f"{len(by_status[WORKS])} of {built} causal decoders work; at least {LEAST_SHARE:.0%} must, and none may fail"
    )
    return int(bool(by_status[FAILED]) or len(by_status[WORKS]) < LEAST_SHARE * built)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
