"""The standard job: each method on WikiText-2, scored by transformers' own reader and model code.

Usage: accuracy.py FOLDER [NAME ...], where FOLDER holds wikitext2-valid.txt and wikitext2-test.txt.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from quantgate import api

from zoo import MODEL

JOBS = {
    "rtn": ["method=rtn"],
    "gptq-fast": ["effort=fast"],
    "gptq": [],
    "awq": ["method=awq"],
    "rtn-asymmetric": ["method=rtn", "sym=false"],
    "awq-asymmetric": ["method=awq", "sym=false"],
}
WINDOWS, LENGTH = 16, 512


@torch.no_grad()
def compare(source, model, windows):
    totals = torch.zeros(3, dtype=torch.float64)
    for tokens in windows:
        wanted, got = (own(tokens[None]).logits[0].log_softmax(-1) for own in (source, model))
        divergence = (wanted.exp() * (wanted - got)).sum(-1).mean()
        surprise = -got[:-1].gather(1, tokens[1:, None]).mean()
        totals += torch.stack([divergence, surprise, (wanted.argmax(-1) == got.argmax(-1)).float().mean()])
    divergence, surprise, agreement = totals / len(windows)
    return f"KL {divergence:.3f}  perplexity {surprise.exp():.2f}  top-1 {agreement:.1%}"


def main(data, names):
    text = (data / "wikitext2-test.txt").read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids
    windows = torch.tensor(tokens[: WINDOWS * LENGTH]).view(WINDOWS, LENGTH)
    source = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    fixed = [f"calibration.data={data / 'wikitext2-valid.txt'}", "validate.enabled=false", "format=compressed-tensors"]
    for name in names:
        with tempfile.TemporaryDirectory() as output:
            started = time.monotonic()
            weights = api.quantize("smollm2-135m-g32", [*fixed, *JOBS[name], f"output={output}"]).weights
            seconds = time.monotonic() - started
            model = AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32)
            print(f"{name:16}{compare(source, model, windows)}  {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2 or not (Path(sys.argv[1]) / "wikitext2-test.txt").exists() or set(sys.argv[2:]) - set(JOBS):
        sys.exit(f"{__doc__}Names: {', '.join(JOBS)}")
    main(Path(sys.argv[1]), sys.argv[2:] or list(JOBS))
