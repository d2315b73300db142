"""Bounds a tiny model of each of transformers' causal types, and lists those without a bound by their reason.

Arguments name types; none means all. It exits with 1 if a random prompt passes a bound, or a type fails.
"""

import sys

import torch
from families import FAILED, TOKENS, save_tiny, sweep

from quantgate import api
from quantgate.model.run.attention import Span
from quantgate.model.run.hooks import Hooks
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel

from testing.helpers import bounds_of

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


def main(types):
    by_status = sweep(check, types)
    for status, names in sorted(by_status.items(), key=lambda item: -len(item[1])):
        print(f"{status} ({len(names)}): {', '.join(sorted(names))}")
    return int(PASSED in by_status or FAILED in by_status)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
