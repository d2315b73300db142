"""Runs a recipe and keeps what the stand-in for CUDA counted in each stage. Import it only under the stand-in."""

import json
import threading
from collections import Counter
from contextlib import contextmanager
from math import prod
from pathlib import Path
from unittest.mock import patch

from quantgate.checkpoint import files, tensors
from quantgate.commands.quantize import run_quantize
from quantgate.config.compose import load_recipe
from quantgate.core.device import choose_device
from quantgate.core.distributed import DistContext
from quantgate.core.progress import Progress
from quantgate.model.run.residency import Spill

from testing.fake_cuda.card import card, settings


class Counted(Progress):
    """`stages` has each stage's counts, `steps` their running totals at each block, and `peaks` the card's bytes."""

    def __init__(self):
        super().__init__(visible=False)
        card.counts.clear()
        card.sites.clear()
        self.stages, self.steps, self.peaks = card.counts, {}, {}

    @contextmanager
    def stage(self, label, total):
        card.stage, self.steps[label] = label, []
        earlier_peak, card.peak = card.peak, card.live
        yield lambda amount: amount == 1 and self.steps[label].append(card.counts[label].copy())
        self.peaks[label] = card.peak
        card.stage, card.peak = "other", max(card.peak, earlier_peak)
        for path in Path(settings.rank_counts).glob("rank*.json") if settings.rank_counts else ():
            card.counts[label] += Counter(json.loads(path.read_text()))
            path.unlink()

    def block(self, label, index):
        """The counts of one block after the first."""
        return self.steps[label][index] - self.steps[label][index - 1]


def counted_run(recipe, overrides):
    """The run's result and its counts, to which the gate's ranks add theirs."""
    counted, lock, sha256, save_file = Counted(), threading.Lock(), files._sha256, tensors.save_file

    def hash_counted(path):
        with lock:
            card.counts[card.stage]["hashed"] += path.stat().st_size
        return sha256(path)

    def save_counted(content, path, metadata):
        card.counts[card.stage]["written"] += sum(tensor.nbytes for tensor in content.values())
        save_file(content, path, metadata)

    def spill_counted(spill, shape, dtype, allocate=Spill.allocate):
        card.counts[card.stage]["written"] += prod(shape) * dtype.itemsize
        return allocate(spill, shape, dtype)

    with (
        patch.object(files, "_sha256", hash_counted),
        patch.object(tensors, "save_file", save_counted),
        patch.object(Spill, "allocate", spill_counted),
    ):
        return run_quantize(load_recipe(recipe, overrides), counted, DistContext(choose_device("cuda"))), counted
