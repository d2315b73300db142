"""Looks for false alarms: healthy SmolLM2-135M checkpoints go through the default gate, with the source.

Arguments are validate.* overrides, checkpoints' names, or folders that other tools made from the same model.
"""

import sys
import tempfile
from pathlib import Path

from quantgate import api

from testing.real_models import MODEL, download
from zoo import margins, settings_and_names

RECIPES = {
    "rtn-gptq": ["method=rtn"],
    "rtn-awq": ["method=rtn", "sym=false", "format=awq"],
    "rtn-ct": ["method=rtn", "sym=false"],
    "rtn-8-bits": ["method=rtn", "bits=8"],
    "gptq-gptq": [],
    "gptq-awq": ["sym=false", "format=awq"],
    "gptq-ct": ["format=compressed-tensors"],
    "awq-gptq": ["method=awq", "format=gptq"],
    "awq-awq": ["method=awq", "sym=false"],
    "awq-ct": ["method=awq", "sym=false", "format=compressed-tensors"],
}
# Little calibration makes the harder case: solvers then move the weights further.
SHORT_CALIBRATION = ["calibration.samples=16", "calibration.length=128"]


def make(name, work):
    if name == "source":
        return download()
    if name in RECIPES:
        overrides = [*RECIPES[name], *SHORT_CALIBRATION, "validate.enabled=false", f"output={work}"]
        return api.quantize("smollm2-135m-g32", overrides).weights
    return Path(name)


def main(arguments):
    settings, names = settings_and_names(arguments)
    names, alarms = names or ["source", *RECIPES], 0
    for name in names:
        with tempfile.TemporaryDirectory() as work:
            folder = make(name, Path(work))
            output = f"output=outputs/healthy/{Path(name).name}"
            report = api.validate(folder, [*settings, f"validate.source={MODEL}", output]).report
        alarms += report.verdict != "accepted"
        print(f"{name}: {report.verdict}\n  {margins(report)}", flush=True)
        for message in dict.fromkeys(finding.message for finding in report.rejections):
            print(f"  {message}")
    print(f"{alarms} false alarms in {len(names)} checkpoints")
    return int(alarms > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
