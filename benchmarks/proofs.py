"""Takes trained models to "proved" with repair.prove=true, and says how far each got.

Arguments pick cases by name, or are overrides.
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from quantgate import api

from healthy import SHORT_CALIBRATION
from testing.editing import copy_model, scale_residual
from testing.real_models import download
from zoo import settings_and_names

# The probes leave this model 1.08× headroom, so only the search finds that it overflows.
HOT, HOT_FACTOR = "hot", 2.25
SMALL = "smollm2-135m-g32"
ONE_SHORT_RUN = ("validate.dtypes=[fp16]", "validate.tp=[1]", "validate.lengths=[512]", "validate.answer_tokens=32")
RECIPES = {
    "gptq": (SMALL, SHORT_CALIBRATION),
    "awq": (SMALL, [*SHORT_CALIBRATION, "sym=false", "format=awq"]),
    "compressed-tensors": (SMALL, [*SHORT_CALIBRATION, "format=compressed-tensors"]),
    "granite": (SMALL, ["model=ibm-granite/granite-4.0-350m"]),
    "granite-moe": ("granite-1b-moe", []),
    "1.7b": (SMALL, ["model=HuggingFaceTB/SmolLM2-1.7B-Instruct", "method=rtn", *ONE_SHORT_RUN]),
}


def overflows_in_transformers(folder, text):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16).requires_grad_(False)
    return not model(**AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")).logits.isfinite().all()


def repair_hot_model(work, overrides):
    scale_residual(folder := copy_model(download(), work / HOT), HOT_FACTOR)
    report = api.validate(folder, [*overrides, f"output=outputs/proofs/{HOT}-before"]).report
    text, seconds = report.proof["searched"]["text"], report.seconds
    print(f"{HOT}, before: {report.verdict}; proof {seconds['proof']:.0f} s, search {seconds['search']:.0f} s")
    assert any(repr(text) in finding.message for finding in report.rejections), "no rejection quotes the prompt"
    assert overflows_in_transformers(folder, text), f"{text!r} is finite in plain transformers"
    print(f"  {text!r} overflows in plain transformers", flush=True)
    repaired = api.repair(folder, [*overrides, "repair.prove=true", f"output=outputs/proofs/{HOT}"])
    assert not overflows_in_transformers(repaired.weights, text), f"{text!r} still overflows"
    return repaired.report


def main(arguments):
    settings, names = settings_and_names(arguments)
    rejected = 0
    for name in names or [HOT, *RECIPES]:
        if name == HOT:
            with tempfile.TemporaryDirectory() as work:
                report = repair_hot_model(Path(work), settings)
        else:
            recipe, overrides = RECIPES[name]
            keys = [*overrides, *settings, "repair.prove=true", f"output=outputs/proofs/{name}"]
            report = api.quantize(recipe, keys).report
        rejected += report.verdict != "accepted"
        print(f"{name}: {report.verdict}, {report.proof['status']}\n  {report.proof['why']}")
        if report.repair:
            print(f"  {len(report.repair['rewrites'])} rewrites, KL {report.repair['kl']:.1e} from the old weights")
            print(f"  as served: {report.repair.get('served_kl')}; flushed: {report.repair.get('flushed_kl')}")
        sys.stdout.flush()
    return int(rejected > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
