"""`--multirun`: one job for each combination of the values given."""

import re
from collections.abc import Sequence
from itertools import product
from math import prod
from pathlib import Path

from quantgate.commands.jobs import Job, JobResult, run_jobs
from quantgate.config.compose import split_hydra_overrides, split_override, swept_values
from quantgate.core.errors import BadInput
from quantgate.core.progress import Progress

MAX_JOBS = 256


def run_sweep(command: str, target: str, overrides: Sequence[str], progress: Progress) -> list[tuple[Job, JobResult]]:
    hydra_overrides, keys = split_hydra_overrides(overrides)
    written = {key.lower(): value for key, value in map(split_override, keys)}
    if "push.repo" in written:
        raise BadInput("A sweep publishes nothing. Run `quantgate push` on the job that you choose.")
    name = Path(target).name.removesuffix(".yaml")
    folder = Path(written.pop("output", f"outputs/{name}-sweep")).expanduser().resolve()
    choices = {key: swept_values(key, value, MAX_JOBS + 1) for key, value in written.items()}
    if prod(map(len, choices.values())) > MAX_JOBS:
        raise BadInput(f"The sweep has more than the limit of {MAX_JOBS} jobs.")
    fixed = ["push.repo=null"] if command == "quantize" else []
    jobs: dict[str, Job] = {}
    for values in product(*choices.values()):
        chosen = {key: f"{key}={value}" for key, value in zip(choices, values, strict=True)}
        label = ",".join(chosen[key] for key in choices if len(choices[key]) > 1) or name
        # Named by its values, so that a wider sweep reuses the jobs of an earlier one.
        subfolder = re.sub(r"[^\w.,=-]+", "_", label)[:200]
        subfolder += f"-{len(jobs)}" if subfolder in jobs else ""
        jobs[subfolder] = Job(label, (command, "--", target, *chosen.values(), *fixed), folder / subfolder)
    return list(zip(jobs.values(), run_jobs(list(jobs.values()), hydra_overrides, folder, progress), strict=True))
