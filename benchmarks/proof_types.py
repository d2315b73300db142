"""Bounds a tiny model of each of transformers' causal types, and lists those without a bound by their reason.

Arguments name types; none means all. It exits with 1 if a random prompt passes a bound.
"""

import multiprocessing
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from families import TOKENS, save_tiny
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from quantgate import api
from quantgate.model.run.attention import Span
from quantgate.model.run.hooks import Hooks
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel

from testing.helpers import bounds_of
from testing.tiny_types import CURRENT_TYPES

BOUNDED, SKIPPED, PASSED = "bounded", "not built, or refused", "PASSED"


def check(model_type, folder):
    try:
        if not save_tiny(model_type, folder):
            return SKIPPED, ""
        model = StoredModel(folder).checked()
    except api.BadInput:
        return SKIPPED, ""
    if (bounds := bounds_of(folder)).obstacle:
        return bounds.obstacle[1], ""
    passed = []

    def compare(site, values, rows):
        if len(values) and not values.abs().max() <= bounds.peaks.get(site, 0):
            passed.append(site.describe())

    Runner(model, torch.float32, torch.device("cpu"), hooks=Hooks(compare)).forward([Span(TOKENS.shape[1])], TOKENS)
    return (PASSED, passed[0]) if passed else (BOUNDED, f"{max(bounds.peaks.values()):,.0f}")


@torch.no_grad()
def outcome(model_type):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as work:
        return model_type, *check(model_type, Path(work) / "source")


def main(types):
    types, by_status = types or sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *CURRENT_TYPES}), defaultdict(list)
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=8) as pool:
        for model_type, status, detail in pool.imap_unordered(outcome, types):
            print(f"{model_type}: {status}" + (f". {detail}" if detail else ""), flush=True)
            by_status[status].append(model_type)
    print(f"\ntransformers {transformers.__version__}")
    for status, names in sorted(by_status.items(), key=lambda item: -len(item[1])):
        print(f"{status} ({len(names)}): {', '.join(sorted(names))}")
    return int(PASSED in by_status)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
