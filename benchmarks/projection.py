"""Projects a 72B recipe on one GPU, from what the stand-in for CUDA counts at the true widths and from stated rates.

It runs the whole recipe on one and on two hollow blocks, extends the counts to 80, and charges them as `plan`
charges its own estimates of them. This is arithmetic, not a measurement.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from quantgate import api
from quantgate.commands.estimates import saves_in
from quantgate.commands.fitting import KeptPredictions, with_options
from quantgate.commands.preflight import check_recipe, settle_format
from quantgate.config.compose import load_recipe
from quantgate.config.schema import Recipe
from quantgate.core.cards import CARDS
from quantgate.core.progress import Progress
from quantgate.model.cost import CELLS_START, QUANTIZING_START, card_rates, seconds
from quantgate.model.structure.spec import ModelSpec
from quantgate.quantize.plan import fused_modules
from quantgate.quantize.prediction import Predictor

from testing import fake_cuda
from testing.synthetic import QWEN_72B, save_description, save_model

LIMIT_MINUTES = {"qwen72b-g32": 60, "qwen72b-48gb": 80}
BLOCKS, TOKENS, WIDTH = 80, 256 * 2048, 8192
QUANTIZING = "Quantizing with GPTQ"
CARD = "h100"
START = {QUANTIZING: QUANTIZING_START} | {f"Running fp16 and bf16 at TP={tp}": CELLS_START for tp in (1, 2)}
MOST_PLAN_ERROR = 0.15


@contextmanager
def worst_search():
    """Hollow weights would be proved, and the tokenizer is tiny. Here no bound fits, and all of the vocabulary runs."""
    bounds = property(lambda self: dict.fromkeys(self.channels, 1e6))
    prompts = [(token,) for token in range(QWEN_72B["vocab_size"])]
    with (
        patch("quantgate.validate.proof.prover.Bounds.peaks", bounds),
        patch("quantgate.validate.proof.search.searched_prompts", return_value=prompts),
    ):
        yield


@contextmanager
def guessed_choice(recipe, work):
    """Hollow weights have no gradient to choose by, so each block gets what `plan` guesses for the middle one of 80.

    The measurement runs all the same. The head and the embedding get their guesses too.
    """
    whole = save_description(work / "guessed", QWEN_72B)
    settings, spec = load_recipe(recipe, [f"model={whole}", "validate.loader=none"]), ModelSpec(QWEN_72B)
    if not settings.fit:
        yield
        return
    check_recipe(settings, spec)
    quiet = Progress(visible=False)
    guess = with_options(settle_format(settings, spec, whole, quiet), settings, spec, whole, quiet).plan.schemes

    def finish(predictor):
        members = fused_modules(predictor.spec)
        wanted = {name: guess[re.sub(r"\.\d+\.", f".{BLOCKS // 2}.", members[name][0])] for name in members}
        options = predictor.plan.options
        return {name: {one: (one != wanted[name]) * 1e-3 for one in options[members[name][0]]} for name in members}

    with patch.object(Predictor, "finish", finish), patch.object(KeptPredictions, "save"):
        yield


def count(recipe, work):
    """Under the stand-in. Returns the counts and peaks of each stage, extended to all blocks."""
    from testing.counting import counted_run

    runs = []
    for depth in (1, 2):
        overrides = save_model(work / f"model{depth}", QWEN_72B | {"num_hidden_layers": depth}, TOKENS, zeros=True)
        # The recipe asks for disk for its activations, which this run never saves.
        has_disk = patch("quantgate.commands.plan.Needs.shortages", return_value=[])
        # Any sum over a hollow tensor is zero, and so is each module's size beside the source's.
        with has_disk, patch("quantgate.validate.limits.GAIN_ERROR", 1), worst_search():
            keys = [f"output={work}/run{depth}", "save_minutes=1000", "repair.prove=false", "resume=false"]
            result, counted = counted_run(recipe, [*overrides, *keys])
        shutil.rmtree(result.folder)
        assert result.accepted and result.report.quantization["calibration"]["tokens"] == TOKENS
        runs.append(
            {stage: Counter(totals, peak=counted.peaks.get(stage, 0)) for stage, totals in counted.stages.items()}
        )
    one, two = runs
    return {
        stage: {key: count + (BLOCKS - 2) * (count - one[stage][key]) for key, count in counts.items()}
        for stage, counts in two.items()
    } | {"one block": counted.block(QUANTIZING, 1)}


def measured_rates(folder):
    stages = [json.loads(line) for line in (folder / "stages.jsonl").read_text().splitlines()]
    found = [
        record["rates"]
        for record in stages
        if record["stage"] == "rates" and record["status"] == "ok" and not record["small"]
    ]
    return found[-1] if found else sys.exit(f"{folder} holds no rates that were measured on a GPU.")


def report(counts, rates, limit):
    block = counts.pop("one block")
    print(f"One block: {block['launches']:,} launches, {block['syncs']} syncs, {block['uploaded'] / 1e9:.2f} GB up")
    print(f"  and {block['downloaded'] / 1e9:.2f} GB down; {seconds(block, rates):.1f} s")
    times = {stage: seconds(totals | START.get(stage, {}), rates) for stage, totals in counts.items()}
    saved = saves_in(times[QUANTIZING], Recipe.save_minutes, BLOCKS) * 2 * 4 * TOKENS * WIDTH
    times["Saving activations"] = seconds({"downloaded": saved, "written": saved}, rates)
    print("| Stage | Minutes | GiB on the card | Largest costs, in minutes |\n|---|---|---|---|")
    for stage, time in times.items():
        totals = counts.get(stage, {})
        costs = Counter({key: totals.get(key, 0) / rate / 60 for key, rate in rates.items()}).most_common(3)
        peak = totals.get("peak", 0) + totals.get("peak of the ranks", 0)
        largest = ", ".join(f"{key} {cost:.1f}" for key, cost in costs if cost)
        print(f"| {stage} | {time / 60:.1f} | {peak / 2**30:.0f} | {largest} |")
    minutes = sum(times.values()) / 60
    print(f"Projected, not measured: {minutes:.0f} minutes (limit {limit})")
    return minutes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checked", nargs="?", type=Path, help="the output of gpu_check.py, for its measured rates")
    parser.add_argument("--recipe", choices=LIMIT_MINUTES, default="qwen72b-g32")
    parser.add_argument("--count", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    recipe, limit = arguments.recipe, LIMIT_MINUTES[arguments.recipe]
    if arguments.count:
        with guessed_choice(recipe, arguments.count):
            (arguments.count / "counts.json").write_text(json.dumps(count(recipe, arguments.count)))
        return 0
    rates = card_rates(CARDS[CARD]) | (measured_rates(arguments.checked) if arguments.checked else {})
    Path("outputs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="outputs") as work:
        environment = fake_cuda.environment(hollow=True, rank_counts=work)
        subprocess.run([sys.executable, __file__, "--recipe", recipe, "--count", work], env=environment, check=True)
        minutes = report(json.loads(Path(work, "counts.json").read_text()), rates, limit)
        whole = save_description(Path(work, "whole"), QWEN_72B)
        planned = api.plan(recipe, [f"model={whole}", f"device={CARD}"]).seconds / 60
    print(f"`plan device={CARD}` says {planned:.0f} minutes, at the assumed rates")
    return int(minutes > limit or (not arguments.checked and abs(planned / minutes - 1) > MOST_PLAN_ERROR))


if __name__ == "__main__":
    sys.exit(main())
