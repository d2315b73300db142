"""Projects `qwen72b-g32` on one GPU, from what the stand-in for CUDA counts at the true widths and from stated rates.

It runs the whole recipe on one and on two hollow blocks, extends the counts to 80, and charges each count at its
rate, one after another. Only reading ahead overlaps, with the products. This is arithmetic, not a measurement.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import fake_cuda

RECIPE, BLOCKS, TOKENS, WIDTH = "qwen72b-g32", 80, 256 * 2048, 8192
QUANTIZING, LIMIT_MINUTES = "Quantizing with GPTQ", 60
# Of each count, per second, on one H100. gpu_check.py measures them under these names.
RATES = {
    "flops tf32": 325e12,
    "flops fp32": 50e12,
    "flops 16-bit": 600e12,
    "flops attention fp32": 25e12,
    "flops attention 16-bit": 150e12,
    "card bytes": 2.5e12,
    "launches": 1e5,
    "syncs": 2e4,
    "uploaded": 25e9,
    "downloaded": 25e9,
    # These come on top, for the bytes that are not pinned.
    "pageable up": 10e9,
    "pageable down": 10e9,
    "fresh pages": 2.5e9,
    # All that the host computes is charged as if it were read from the disk.
    "host bytes": 1.5e9,
    "hashed": 1.5e9,
    "written": 1e9,
    # Summed over the ranks.
    "gloo bytes": 0.75e9,
    "gloo calls": 1e3,
    "waits for a rank": 1e3,
}
# For Triton to compile and tune, and for ranks to start.
START_SECONDS = {QUANTIZING: 60, "Running fp16 and bf16 at TP=1": 120, "Running fp16 and bf16 at TP=2": 120}


@contextmanager
def worst_search():
    """Hollow weights would be proved, and the tokenizer is tiny. Here no bound fits, and all of the vocabulary runs."""
    from synthetic import QWEN_72B

    bounds = property(lambda self: dict.fromkeys(self.channels, 1e6))
    prompts = [(token,) for token in range(QWEN_72B["vocab_size"])]
    with (
        patch("quantgate.validate.proof.prover.Bounds.peaks", bounds),
        patch("quantgate.validate.proof.search.searched_prompts", return_value=prompts),
    ):
        yield


def count(work):
    """Under the stand-in. Returns the counts and peaks of each stage, extended to all blocks."""
    from counting import counted_run
    from synthetic import QWEN_72B, save_model

    runs = []
    for depth in (1, 2):
        overrides = save_model(work / f"model{depth}", QWEN_72B | {"num_hidden_layers": depth}, TOKENS, zeros=True)
        # The recipe asks for disk for its activations, which this run never saves.
        with patch("quantgate.commands.plan.Needs.shortages", return_value=[]), worst_search():
            keys = [f"output={work}/run{depth}", "save_minutes=1000", "repair.prove=false"]
            result, counted = counted_run(RECIPE, [*overrides, *keys])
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


def seconds(counts, rates):
    costs = {key: counts.get(key, 0) / rate for key, rate in rates.items()}
    products = sum(cost for key, cost in costs.items() if key.startswith("flops"))
    return sum(costs.values()) + max(0, counts.get("background host bytes", 0) / rates["host bytes"] - products)


def measured_rates(folder):
    stages = [json.loads(line) for line in (folder / "stages.jsonl").read_text().splitlines()]
    found = [
        record["rates"]
        for record in stages
        if record["stage"] == "rates" and record["status"] == "ok" and not record["small"]
    ]
    return found[-1] if found else sys.exit(f"{folder} holds no rates that were measured on a GPU.")


def report(counts, rates):
    from quantgate.config.schema import Recipe

    block = counts.pop("one block")
    print(f"One block: {block['launches']:,} launches, {block['syncs']} syncs, {block['uploaded'] / 1e9:.2f} GB up")
    print(f"  and {block['downloaded'] / 1e9:.2f} GB down; {seconds(block, rates):.1f} s")
    times = {stage: seconds(totals, rates) + START_SECONDS.get(stage, 0) for stage, totals in counts.items()}
    saved = times[QUANTIZING] // (60 * Recipe.save_minutes) * 2 * 4 * TOKENS * WIDTH
    times["Saving activations"] = seconds({"downloaded": saved, "written": saved}, rates)
    print("| Stage | Minutes | GiB on the card | Largest costs, in minutes |\n|---|---|---|---|")
    for stage, time in times.items():
        totals = counts.get(stage, {})
        costs = Counter({key: totals.get(key, 0) / rate / 60 for key, rate in rates.items()}).most_common(3)
        peak = totals.get("peak", 0) + totals.get("peak of the ranks", 0)
        largest = ", ".join(f"{key} {cost:.1f}" for key, cost in costs if cost)
        print(f"| {stage} | {time / 60:.1f} | {peak / 2**30:.0f} | {largest} |")
    minutes = sum(times.values()) / 60
    print(f"Projected, not measured: {minutes:.0f} minutes (limit {LIMIT_MINUTES})")
    return int(minutes > LIMIT_MINUTES)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checked", nargs="?", type=Path, help="the output of gpu_check.py, for its measured rates")
    parser.add_argument("--count", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.count:
        (arguments.count / "counts.json").write_text(json.dumps(count(arguments.count)))
        return 0
    rates = RATES | (measured_rates(arguments.checked) if arguments.checked else {})
    Path("outputs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="outputs") as work:
        environment = fake_cuda.environment(hollow=True, rank_counts=work)
        subprocess.run([sys.executable, __file__, "--count", work], env=environment, check=True)
        return report(json.loads(Path(work, "counts.json").read_text()), rates)


if __name__ == "__main__":
    sys.exit(main())
