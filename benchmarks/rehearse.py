"""The qwen72b-g32 recipe on one random block of Qwen2.5-72B's true widths, with short data.

Arguments are overrides, and `--half`, which halves the widths for a machine with less memory.
"""

import sys
import tempfile
from pathlib import Path

from quantgate import api

from testing.synthetic import QWEN_72B, VOCABULARY, measured, save_description, save_model

RECIPE = "qwen72b-g32"
# The context shortens every probe and answer.
ONE_BLOCK = QWEN_72B | {"num_hidden_layers": 1, "vocab_size": VOCABULARY, "max_position_embeddings": 96}
HALF = {key: QWEN_72B[key] // 2 for key in QWEN_72B if key.endswith(("hidden_size", "intermediate_size", "heads"))}
SHORT_DATA = ["calibration.samples=16", "calibration.length=64"]
LIMIT_GIB = 20


def main(arguments):
    half, overrides = "--half" in arguments, [word for word in arguments if word != "--half"]
    Path("outputs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="outputs") as name:
        work = Path(name).resolve()
        short = [*save_model(work / "model", ONE_BLOCK | HALF if half else ONE_BLOCK), *SHORT_DATA, *overrides]
        planned = api.plan(RECIPE, short)
        whole = api.plan(RECIPE, [f"model={save_description(work / 'whole', QWEN_72B)}", *overrides])
        report, used = measured(["quantize", RECIPE, *short], work / "run")
    solving, gating = report.quantization["seconds"], report.seconds["gate"]
    widths = "half" if half else "the true"
    print(f"Measured at {widths} widths on {report.device}: {report.verdict}, {len(report.cells)} cells")
    print(f"  {used['time']:,.0f} s ({used['cpu']:,.0f} of CPU): quantizing {solving:,.0f}, gate {gating:,.0f}")
    print(f"  peak {used['memory']:.1f} GiB (limit {LIMIT_GIB})")
    print(f"  plan said {planned.ram_bytes / 2**30:.1f} GiB, and {planned.seconds:,.0f} s")
    print("Projected to 80 blocks of the true widths on this device, not measured:")
    if not half:
        print(f"  quantizing with this short data: {80 * solving / 3600:,.1f} h")
    print(f"  the whole recipe, by plan's estimate: {whole.seconds / 3600:,.0f} h")
    print(f"  {whole.ram_bytes / 2**30:.0f} GiB of RAM, {whole.disk_bytes / 2**30:.0f} GiB of disk besides the source")
    return int(used["memory"] > LIMIT_GIB)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
