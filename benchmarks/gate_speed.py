"""The default gate's wall time beside another's. Arguments pick the cases, or are overrides for today's gate."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from testing.real_models import MODEL, download

ROOT = Path(__file__).parents[1]
FIRST_RELEASE = "8886243"
LARGER_MODEL = "ibm-granite/granite-4.0-350m"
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


def against_first_release(work, overrides):
    source, tree = download(MODEL), work / "tree"
    tree.mkdir()
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x"], cwd=tree, input=archive, check=True)
    job = (rounded(tree, source, work / "run"), source)
    return gate_seconds("Today", ROOT, *job, *overrides) / gate_seconds(FIRST_RELEASE, tree, *job)


# Each with the highest ratio that meets its target.
CASES = {"cache": (against_unlimited_cache, 1.15), "release": (against_first_release, 1.0)}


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
