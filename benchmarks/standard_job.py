"""The standard job for quantgate and its peers, one after another, on the same tokens and threads."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer

from quantgate.model.storage.stored import StoredModel

from scoring import Scorer, tokenized
from testing import fake_cuda
from testing.real_models import MODEL, download

ROOT = Path(__file__).parents[1]
CALIBRATION_WINDOWS = 32
SCHEMES = ("FP8_DYNAMIC", "NVFP4A16", "NVFP4", "W8A8")
# For each weight of the blocks, with its share of all else. The standard job's GPTQ file has 4.68.
FITTED_BITS = (3.5, 4.68, 6)
OURS = {
    "rtn": ["method=rtn"],
    "full": [],
    "fast": ["effort=fast"],
    "max": ["effort=max"],
    "self": ["calibration.data=self"],
    "signed": ["signed_scales=true"],
    "awq": ["method=awq", "sym=false"],
    **{scheme: [f"scheme={scheme}"] for scheme in SCHEMES},
    "W8A8-unsmoothed": ["scheme=W8A8", "smooth=false"],
    "W4A8": ["scheme=W4A8"],
    **{f"fit-{bits}": ["effort=max"] for bits in FITTED_BITS},
    "cuda-fp32": [],
    "cuda-tf32": [],
}
# These run on the stand-in for CUDA, so their times mean nothing.
STAND_IN = {"cuda-fp32": {"emulates_tf32": False}, "cuda-tf32": {"emulates_tf32": True}}
# By the environment that each runs in.
PEERS = {
    "llmcompressor": "llmcompressor",
    "llmcompressor-mse": "llmcompressor",
    **{f"llmcompressor-{scheme}{solver}": "llmcompressor" for scheme in SCHEMES for solver in ("", "-gptq")},
    "gptqmodel": "gptqmodel",
    "gptqmodel-mse-gptaq": "gptqmodel",
    "auto-round": "auto-round",
    "auto-scheme": "auto-round",
    "auto-round-export": "auto-round",
}
HEADINGS = ("Job", "KL", "Perplexity", "Top-1", "KL, code", "KL, chat", "CPU s", "Wall s", "Peak GiB", "MiB")


def fitted_gib(source, bits):
    spec = StoredModel(source).spec
    return (2 * (spec.parameter_count - spec.weight_count) + bits / 8 * spec.weight_count) / 2**30


def command(job, source, calibration, work):
    """The command line, and the folder in which it leaves the checkpoint."""
    if job in OURS:
        fixed = [f"model={source}", f"calibration.data={calibration}", "validate.enabled=false", f"output={work}"]
        program = [sys.executable, "-m", "quantgate", "quantize", "smollm2-135m-g32"]
        sizes = [f"fit.gib={fitted_gib(source, float(job[4:]))}"] if job.startswith("fit-") else []
        # Without resume, no earlier job's measurement shortens this one.
        return [*program, *fixed, *OURS[job], *sizes, "resume=false"], work / "unvalidated"
    tokens = tokenized(AutoTokenizer.from_pretrained(source), calibration, CALIBRATION_WINDOWS)
    (work / "tokens.json").write_text(json.dumps(tokens.tolist()))
    program = [ROOT / f".venv-{PEERS[job]}/bin/python", ROOT / "benchmarks/peers/run_peer.py"]
    return [*program, job, source, work / "tokens.json", work / job], work / job


def measured(words, work, threads, environment):
    """CPU seconds, wall seconds and peak GiB, from the start of the process to the saved checkpoint."""
    environment = environment | {key: str(threads) for key in ("OMP_NUM_THREADS", "MKL_NUM_THREADS")}
    # GNU time starts the job from a small process. A child of this one would inherit its peak memory.
    timed = [shutil.which("time") or sys.exit("GNU time is not installed."), "-f", "%U %S %M", "-o", "usage", *words]
    started = time.monotonic()
    with (work / "log").open("w") as log:
        subprocess.run(timed, cwd=work, env=environment, stdout=log, stderr=log, check=True)
    user, system, peak = map(float, (work / "usage").read_text().split())
    return user + system, time.monotonic() - started, peak / 2**20


def row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with wikitext2-valid.txt and wikitext2-test.txt")
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join([*OURS, *PEERS])}; by default all")
    parser.add_argument("--model", default=MODEL, help="on the Hub, with a chat template")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_intermixed_args()
    calibration, test = (arguments.data.resolve() / f"wikitext2-{split}.txt" for split in ("valid", "test"))
    if unknown := set(arguments.jobs) - {*OURS, *PEERS}:
        parser.error(f"there is no job {unknown.pop()}")
    if not (calibration.exists() and test.exists()):
        parser.error(f"{calibration} or {test} is missing")
    torch.set_num_threads(arguments.threads)
    source, failures = download(arguments.model), 0
    scorer = Scorer(source, test)
    row(HEADINGS)
    row(["---"] * len(HEADINGS))
    for job in arguments.jobs or [*OURS, *PEERS]:
        work = ROOT / "outputs/bench" / arguments.model.rpartition("/")[2] / job
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir(parents=True)
        words, folder = command(job, source, calibration, work)
        try:
            environment = fake_cuda.environment(**STAND_IN[job]) if job in STAND_IN else os.environ
            cpu, wall, peak = measured(words, work, arguments.threads, environment)
        except subprocess.CalledProcessError:
            row([job, f"failed: see {work / 'log'}"])
            failures += 1
            continue
        wiki, code, chat = scorer.score(folder).values()
        quality = [f"{wiki['kl']:.4f}", f"{wiki['perplexity']:.2f}", f"{wiki['top1']:.1%}"]
        usage = [f"{cpu:.0f}", f"{wall:.0f}", f"{peak:.1f}", f"{StoredModel(folder).tensors.nbytes / 2**20:.2f}"]
        row([job, *quality, f"{code['kl']:.3f}", f"{chat['kl']:.3f}", *usage])
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
