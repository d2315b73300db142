"""Memory and time at two depths, beside what `plan` said. Arguments are overrides."""

import sys
import tempfile
from pathlib import Path

from quantgate import api

from testing.synthetic import QWEN_72B, VOCABULARY, measured, save_model

RECIPE = "qwen72b-g32"
NARROW = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_key_value_heads": 2}
SHORT = ["calibration.samples=16", "calibration.length=256", "validate.lengths=[512]", "validate.answer_tokens=40"]
# What a run needs, without what it keeps only to save time.
SHORT += ["cache_gib=0"]
DEPTHS = (2, 20)
MEMORY_GROWTH, PLAN_ERROR = 1.2, 0.25


def main(overrides):
    peaks, errors = [], []
    for depth in DEPTHS:
        with tempfile.TemporaryDirectory() as name:
            config = QWEN_72B | NARROW | {"num_hidden_layers": depth, "vocab_size": VOCABULARY}
            job = [*save_model(Path(name, "model"), config), *SHORT, *overrides]
            planned = api.plan(RECIPE, job).ram_bytes / 2**30
            report, used = measured(["quantize", RECIPE, *job], Path(name, "run"))
        peaks.append(used["memory"])
        errors.append(abs(planned / used["memory"] - 1))
        times = f"quantizing {report.quantization['seconds']:.1f} s, gate {report.seconds.get('gate', 0):.1f} s"
        print(f"{depth} blocks: {used['memory']:.2f} GiB (plan {planned:.2f}); {times}", flush=True)
    print(f"Memory grew {peaks[1] / peaks[0]:.2f}× (limit {MEMORY_GROWTH}); plan is off by up to {max(errors):.0%}")
    return int(peaks[1] > MEMORY_GROWTH * peaks[0] or max(errors) > PLAN_ERROR)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
