"""Plants every fault in real SmolLM2-135M, and checks the gate's cause and place.

Arguments pick faults by name, or are validate.* overrides.
"""

import sys
import tempfile
import time
from pathlib import Path

from quantgate import api

from testing.faults import FAULTS
from testing.float_faults import FLOAT_FAULTS
from testing.planting import Healthy, explaining_finding, plant
from testing.real_models import download


def margins(report):
    """The worst value in the report of each figure that has a limit."""
    figures = {}
    for key, value in (item for cell in report.cells for item in cell.metrics.items()):
        if value is not None and not key.startswith(("top1", "perplexity_")):
            figures[key] = (min if key.endswith("kept") else max)(value, figures.get(key, value))
    figures |= {f"saturation_{key}": value for key, value in report.checkpoint.get("saturation_kl", {}).items()}
    if modules := report.modules:
        figures["module_error"] = max(module["error"] / module["predicted"] for module in modules)
        figures["channel_error"] = max(module["worst_channel"] for module in modules)
        figures["empty_channel"] = max(module["worst_empty_channel"] for module in modules)
        figures["channel_gain"] = max(module["worst_gain"] for module in modules)
        figures["weight_error"] = max(module["worst_weight"] for module in modules)
        figures["gain_error"] = max(abs(module["gain"] - 1) for module in modules)
        figures["offset"] = max(abs(module["offset"]) for module in modules)
    return " ".join(f"{key}={value:.3g}" for key, value in figures.items())


def settings_and_names(arguments):
    return [word for word in arguments if "=" in word], [word for word in arguments if "=" not in word]


def chosen(faults, words):
    picked = [case for case in faults if not words or any(word in case.name for word in words)]
    return picked or sys.exit(f"No fault is named {' or '.join(words)}.")


def main(arguments):
    settings, words = settings_and_names(arguments)
    healthy, faults, missed = Healthy(download()), chosen(FAULTS + FLOAT_FAULTS, words), 0
    for case in faults:
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as work:
            checkpoint, overrides, module = plant(case, healthy, Path(work))
            result = api.validate(
                checkpoint, [*overrides, *settings, f"output=outputs/zoo/{case.name.replace(' ', '-')}"]
            )
        try:
            outcome = f"caught  {case.check}: {explaining_finding(case, module, result.report).message}"
        except AssertionError as error:
            outcome, missed = f"MISSED  {error}", missed + 1
        needs = "needs a source" if case.needs_source else "no source"
        print(
            f"{case.name} ({needs}, {time.monotonic() - started:.0f} s)\n  {outcome}\n  {margins(result.report)}",
            flush=True,
        )
    print(f"{len(faults) - missed} of {len(faults)} faults rejected with the right cause and place")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
