"""The gate's time beside another program's. Arguments pick the cases, or are overrides for today's gate."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from testing.editing import copy_model, edit_json, edit_tensors
from testing.real_models import MODEL, download

ROOT = Path(__file__).parents[1]
RELEASE = "53572b1"
LARGER_MODEL = "ibm-granite/granite-4.0-350m"
PLAIN_TRANSFORMERS = """
import sys, torch, transformers as t
model = t.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float16)
with torch.no_grad():
    prompt = t.AutoTokenizer.from_pretrained(sys.argv[1])("Hello", return_tensors="pt")
    assert not model(**prompt).logits.isfinite().all()
"""
# Exit codes.
VERDICTS = {0: "accepted", 1: "rejected"}


def quantgate(tree, *arguments):
    """Run the copy of quantgate that is in `tree`, and return its exit code."""
    command = [sys.executable, "-m", "quantgate", *map(str, arguments)]
    ended = subprocess.run(command, cwd=tree, capture_output=True, text=True, check=False)
    if ended.returncode not in VERDICTS:
        sys.exit(ended.stderr[-3000:])
    return ended.returncode


def rounded(tree, source, work):
    keys = [f"model={source}", "method=rtn", "validate.enabled=false", f"output={work}"]
    quantgate(tree, "quantize", "smollm2-135m-g32", *keys)
    return work / "unvalidated"


def gate_seconds(label, tree, checkpoint, source, *overrides):
    with tempfile.TemporaryDirectory() as output:
        started = time.monotonic()
        code = quantgate(tree, "validate", checkpoint, f"validate.source={source}", f"output={output}", *overrides)
        seconds = time.monotonic() - started
    print(f"{label}: {VERDICTS[code]} in {seconds:.0f} s", flush=True)
    return seconds


def against_unlimited_cache(work, overrides):
    source = download(LARGER_MODEL)
    job = (ROOT, rounded(ROOT, source, work), source, *overrides)
    return gate_seconds("Default cache", *job) / gate_seconds("Unlimited cache", *job, "cache_gib=1000")


def against_release(work, overrides):
    source, tree = download(MODEL), work / "tree"
    tree.mkdir()
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x"], cwd=tree, input=archive, check=True)
    job = (rounded(tree, source, work / "run"), source)
    return gate_seconds("Today", ROOT, *job, *overrides) / gate_seconds(RELEASE, tree, *job)


def overflowing(work):
    """The model with a residual stream four times as large, which is the same function in fp32."""
    folder = copy_model(download(MODEL), work / "overflowing")
    with edit_json(folder) as config, edit_tensors(folder) as tensors:
        config["rms_norm_eps"] *= 16
        # The head is tied to the embedding.
        tensors["model.norm.weight"] /= 4
        for name in (
            name for name in tensors if name.endswith(("embed_tokens.weight", "o_proj.weight", "down_proj.weight"))
        ):
            tensors[name] *= 4
    return folder


def cpu_seconds(label, arguments, until=None):
    """Run Python to its end, or to the first line that has `until` in it."""
    before = os.times()
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        lines = []
        for line in process.stdout:
            lines.append(line)
            if until and until in line:
                process.kill()
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    print(f"{label}: {seconds:.1f} s of CPU time", flush=True)
    return seconds, "".join(lines), process.returncode


def against_plain_transformers(work, overrides):
    folder = overflowing(work)
    validate = ["-m", "quantgate", "validate", folder, f"output={work / 'out'}", *overrides]
    plain, output, code = cpu_seconds("Plain transformers", ["-c", PLAIN_TRANSFORMERS, folder])
    assert code == 0, output
    quick, output, code = cpu_seconds("Quick mode", [*validate, "validate.quick=true"])
    assert code == 1 and "FAIL overflow" in output, output
    first, output, _ = cpu_seconds("The default gate's first rejection", validate, until="FAIL")
    assert "FAIL overflow" in output, output
    return max(quick, first) / plain


# Each with the highest ratio that meets its target.
CASES = {
    "first": (against_plain_transformers, 3.0),
    "release": (against_release, 0.6),
    "cache": (against_unlimited_cache, 1.15),
}


def main(arguments):
    overrides, names = [word for word in arguments if "=" in word], [word for word in arguments if "=" not in word]
    if unknown := set(names) - set(CASES):
        sys.exit(f"There is no case {unknown.pop()}. The cases are {', '.join(CASES)}.")
    misses = 0
    for name in names or CASES:
        measure, target = CASES[name]
        with tempfile.TemporaryDirectory() as work:
            ratio = measure(Path(work), overrides)
        print(f"{name}: {ratio:.2f} times as long (target {target})", flush=True)
        misses += ratio > target
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
