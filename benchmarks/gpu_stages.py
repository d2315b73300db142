"""The stages of gpu_check.py, which starts each as: gpu_stages.py STAGE FOLDER [--small]."""

import json
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from quantgate import api
from quantgate.checkpoint.files import write_atomically
from quantgate.commands.quantize import run_quantize
from quantgate.config.compose import load_recipe
from quantgate.core.device import choose_device, describe
from quantgate.core.distributed import DistContext
from quantgate.core.progress import Progress
from quantgate.kernels import ops
from quantgate.model.run.attention import Span
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.report.schema import installed_versions

import gpu_rates
import kernel_speed
from gpu_check import HERE, NO_GPU
from testing.editing import copy_model, scale_residual
from testing.synthetic import QWEN_72B, save_description, save_model
from testing.tiny_types import TINY

RECIPE, RECIPE_SAMPLES, WIDE_SAMPLES = "qwen72b-g32", 256, 64
NARROW = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 4, "num_key_value_heads": 2}
KERNEL_TESTS = "packing or column_loop or sums_are_fp32 or (known_answers and not variants) or (72b_rank and not 256)"
# One rounding to 11 bits is up to 1e-3.
MAX_TF32_ERROR = 1e-2


class Check:
    def __init__(self, work, small):
        self.work, self.small, self.device, self._figures = work, small, choose_device("auto"), {}
        self.on_gpu = self.device.type == "cuda"

    def note(self, **figures):
        """Saved at once, so that a stage which is killed still tells how far it came."""
        self._figures |= figures
        write_atomically(self.work / "figures.json", json.dumps(self._figures))

    def config(self, blocks):
        return QWEN_72B | {"num_hidden_layers": blocks} | (NARROW | {"vocab_size": 2048} if self.small else {})

    def require_triton(self):
        if reason := ops.fallback(self.device):
            raise RuntimeError(f"The GPU runs the reference kernels, since {reason}.")

    def require_accepted(self, report, cells):
        """A rank may have fallen to the reference kernels by itself."""
        faults = [*report.rejections, *(finding for finding in report.warnings if finding.check == "device")]
        if faults or report.verdict != "accepted" or len(report.cells) != cells:
            raise RuntimeError(f"{report.verdict} in {len(report.cells)} cells. {faults[0].message if faults else ''}")


def kernels(check):
    """The known answers, and those kernel tests that compile little. Without a GPU, in Triton's interpreter."""
    check.note(device=describe(check.device), versions=installed_versions(), backend=ops.backend(check.device))
    check.require_triton()
    files = [str(HERE.parent / "tests" / name) for name in ("test_kernels.py", "test_kernels_gpu.py")]
    if pytest.main(["--noconftest", "-q", "-p", "no:cacheprovider", "-k", KERNEL_TESTS, *files]):
        raise RuntimeError("Kernel tests failed; see stages.log.")


def rates(check):
    size = 256 if check.small else 8192
    check.note(rates=gpu_rates.measure(check.device, size, check.work))
    check.note(attention_ms_per_new_length=gpu_rates.decoding_attention(check.device))


def tiny(check):
    """The trained model through quantize and the gate, and an overflowing copy of it through a repair."""
    check.require_triton()
    short = ["calibration.samples=8", "calibration.length=64", "validate.lengths=[700]", "validate.answer_tokens=32"]
    report = api.quantize(
        "smollm2-135m-g32", [f"model={TINY}", f"output={check.work}/run", *short], progress=True
    ).report
    check.note(kernels=report.kernels, kl=report.quality.get("kl_source"), gate_seconds=report.seconds["gate"])
    check.require_accepted(report, 8)
    scale_residual(hot := copy_model(TINY, check.work / "hot"), 2**17)
    mended = [f"model={hot}", f"output={check.work}/mended", "repair.enabled=true", "validate.tp=[1]"]
    report = api.quantize("smollm2-135m-g32", [*mended, *short], progress=True).report
    check.require_accepted(report, 4)
    if not report.repair:
        raise RuntimeError("The gate accepted an overflowing model without a repair.")
    check.note(repair_kl=report.repair["kl"])


class Timed(Progress):
    """Notes each stage's seconds, those of its last block, and the most that all processes had of the card."""

    def __init__(self, check):
        super().__init__(visible=True)
        self.check, self.stages = check, {}

    def _sample(self, used, done):
        while not done.wait(0.05):
            free, total = torch.cuda.mem_get_info(self.check.device)
            used.append(total - free)

    @contextmanager
    def stage(self, label, total):
        times, used, done = [time.monotonic()], [], threading.Event()
        if self.check.on_gpu:
            threading.Thread(target=self._sample, args=(used, done), daemon=True).start()
        with super().stage(label, total):
            yield lambda amount: times.append(time.monotonic())
        done.set()
        figures = {"seconds": time.monotonic() - times[0], "card_bytes": max(used, default=None)}
        if label.startswith(("Quantizing", "Ranges", "Source")):
            figures["block_seconds"] = times[-1] - times[-2]
        self.stages[label] = figures
        self.check.note(stages=self.stages)


def wide(check):
    """Two random blocks through the main recipe's solver and gate, on a quarter of its samples."""
    check.require_triton()
    length = 64 if check.small else 2048
    overrides = save_model(check.work / "model", check.config(2), WIDE_SAMPLES * length)
    overrides += [f"calibration.samples={WIDE_SAMPLES}", f"calibration.length={length}", f"output={check.work}/run"]
    overrides += ["validate.lengths=[1100]", "validate.answer_tokens=32"] if check.small else []
    report = run_quantize(load_recipe(RECIPE, overrides), timed := Timed(check), DistContext(check.device)).report
    check.note(peak_gpu_bytes={"quantize": report.quantization["peak_gpu_bytes"], "gate": report.peak_gpu_bytes})
    check.require_accepted(report, 8)
    blocks, most = QWEN_72B["num_hidden_layers"], {}
    for label, stage in timed.stages.items():
        # Upper bounds, since what happens only once, such as compiling or solving, is multiplied too.
        block = stage.get("block_seconds", stage["seconds"] / 2 * (label != "Judging"))
        samples = RECIPE_SAMPLES / WIDE_SAMPLES if label.startswith("Quantizing") else 1
        most[label] = samples * (stage["seconds"] + (blocks - 2) * block) / 60
    whole = save_description(check.work / "whole", check.config(blocks))
    plan = api.plan(RECIPE, [f"model={whole}", f"calibration.length={length}", f"output={check.work}/planned"])
    planned = {"minutes": plan.seconds / 60, "gpu_bytes": plan.gpu_bytes}
    check.note(projected_to_80_blocks={"minutes_at_most": most, "plan": planned})


def tf32(check):
    """One block's pass with and without tensor cores."""
    save_model(folder := check.work / "model", check.config(1) | {"vocab_size": 2048})
    hidden = torch.randn(4096 if check.on_gpu else 256, check.config(1)["hidden_size"], device=check.device)
    tokens, written, seconds = torch.zeros(1, len(hidden), dtype=torch.long), {}, {}
    for name in ("fp32", "tf32"):
        runner = Runner(StoredModel(folder), torch.float32, check.device, editable=True, tf32=name == "tf32")
        runner.replay.record(chunk := runner.replay.chunk([Span(len(hidden) // 2)] * 2, tokens))
        call = (0, runner.block(0).module, hidden[None])
        seconds[name] = gpu_rates.seconds(check.device, chunk.call, *call)
        written[name] = chunk.call(*call) - hidden
    error = float((written["tf32"] - written["fp32"]).norm() / written["fp32"].norm())
    check.note(pass_seconds=seconds, relative_error=error)
    if not error <= MAX_TF32_ERROR:
        raise RuntimeError(f"TF32 changes the block's output by {error:.2g}.")
    if check.on_gpu and torch.version.hip is None and error == 0:
        raise RuntimeError("TF32 changes nothing, so either both passes or neither ran on tensor cores.")


def speed(check):
    check.require_triton()
    shapes = {name: shape for name, shape in kernel_speed.SHAPES.items() if "72B" in name}
    found = []
    for row in kernel_speed.on_gpu(check.device, shapes, (1, 16, 1024)) if check.on_gpu else kernel_speed.on_cpu():
        check.note(group=kernel_speed.GROUP, speeds=(found := [*found, row]))


@torch.no_grad()
def main(stage, work, *options):
    check = Check(Path(work), "--small" in options)
    if not (check.small or check.on_gpu):
        check.note(error="There is no GPU. --small runs the stages on a CPU.")
        sys.exit(NO_GPU)
    try:
        {"kernels": kernels, "rates": rates, "tiny": tiny, "wide": wide, "tf32": tf32, "kernel_speed": speed}[stage](
            check
        )
    except Exception as error:
        check.note(error=f"{type(error).__name__}: {error!s:.1000}")
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
