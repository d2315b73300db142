"""Repairs each of the zoo's faults that has an exact rewrite, in real SmolLM2-135M and in every format."""

import sys
import tempfile
from itertools import product
from pathlib import Path

from quantgate import api

from testing.faults import FAULTS
from testing.float_faults import FLOAT_FAULTS
from testing.planting import Healthy, plant
from testing.real_models import download
from zoo import chosen

FORMATS = ("gptq", "awq", "compressed-tensors")


def shorter_gate(case):
    """Each case goes through the gate twice, so only the fault that needs a long prompt gets one."""
    return [f"validate.lengths=[{1024 if 'long' in case.name else 64}]", "validate.answer_tokens=32"]


def main(words):
    healthy, cases, failures = (
        Healthy(download()),
        chosen([case for case in FAULTS + FLOAT_FAULTS if case.repairable], words),
        0,
    )
    for turn, (number, case) in product(range(len(FORMATS)), enumerate(cases)):
        if turn and not case.format:
            continue
        format = FORMATS[(turn + number) % len(FORMATS)] if case.format else "its own"
        with tempfile.TemporaryDirectory() as work:
            checkpoint, overrides, _ = plant(case, healthy, Path(work), format)
            report = api.repair(checkpoint, [*overrides, *shorter_gate(case), f"output={work}/repaired"]).report
        if report.verdict != "accepted":
            outcome, failures = f"FAILED  {report.rejections[0].message}", failures + 1
        elif report.repair is None:
            outcome = "no fault in this format"
        else:
            rewrites = report.repair["rewrites"]
            headrooms = [rewrite["headroom_after"] for rewrite in rewrites if "headroom_after" in rewrite]
            outcome = (
                f"repaired  KL {report.repair['kl']:.1e}  {'+'.join(sorted({rewrite['kind'] for rewrite in rewrites}))}"
            )
            outcome += f"  headroom {min(headrooms):.1f}" if headrooms else ""
        print(f"{case.name:34}{format:20}{outcome}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
