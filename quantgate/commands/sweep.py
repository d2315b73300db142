"""Runs `--multirun`, which starts one job for each combination of the values given."""

import re
import shlex
from collections.abc import Sequence
from itertools import product
from math import prod
from pathlib import Path

from quantgate.commands.compare import run_compare
from quantgate.commands.jobs import Job, JobResult, run_jobs
from quantgate.commands.run_folder import RunFolder
from quantgate.compare.result import Comparison
from quantgate.config.compose import split_hydra_overrides, split_override, swept_values
from quantgate.config.schema import Comparing
from quantgate.core.errors import BadInput
from quantgate.core.progress import Progress
from quantgate.core.secrets import without_keys
from quantgate.core.text import user_path

MAX_JOBS = 256


def run_sweep(command: str, target: str, overrides: Sequence[str], progress: Progress) -> list[tuple[Job, JobResult]]:
    hydra_overrides, keys = split_hydra_overrides(overrides)
    written = {key.lower(): value for key, value in map(split_override, keys)}
    if "push.repo" in written:
        raise BadInput("A sweep publishes nothing. Run `quantgate push` on the job that you choose.")
    name = Path(target).name.removesuffix(".yaml")
    folder = user_path(written.pop("output", f"outputs/{name}-sweep")).resolve()
    choices = {key: swept_values(key, value, MAX_JOBS + 1) for key, value in written.items()}
    if prod(map(len, choices.values())) > MAX_JOBS:
        raise BadInput(f"The sweep has more than the limit of {MAX_JOBS} jobs.")
    fixed = ["push.repo=null"] if command == "quantize" else []
    jobs: dict[str, Job] = {}
    for values in product(*choices.values()):
        chosen = {key: f"{key}={value}" for key, value in zip(choices, values, strict=True)}
        label = ",".join(without_keys(chosen[key]) for key in choices if len(choices[key]) > 1) or name
        # Named by its values, so that a wider sweep reuses the jobs of an earlier one.
        subfolder = re.sub(r"[^\w.,=-]+", "_", label)[:200]
        subfolder += f"-{len(jobs)}" if subfolder in jobs else ""
        jobs[subfolder] = Job(label, (command, "--", target, *chosen.values(), *fixed), folder / subfolder)
    return list(zip(jobs.values(), run_jobs(list(jobs.values()), hydra_overrides, folder, progress), strict=True))


def compare_sweep(ran: list[tuple[Job, JobResult]], overrides: Sequence[str], progress: Progress) -> Comparison | None:
    """Compare the jobs that made weights, if there are several. A failure here leaves the sweep's exit code alone."""
    weights, texts = {}, set()
    for job, result in ran:
        # New weights that did not replace accepted ones are their candidate.
        run = RunFolder(job.folder)
        if result.report and (folders := run.candidate.weight_folders() or run.weight_folders()):
            weights[job.name] = str(folders[0])
            texts.add(tuple(result.report.recipe["validate"][key] for key in ("text", "text_tokens")))
    if len(weights) < 2:
        return None
    settings = Comparing(output=str(ran[0][0].folder.parent))
    if len(texts) == 1:
        settings.text, settings.tokens = texts.pop()
    if split_hydra_overrides(overrides)[0]:
        # This may be a cluster's login node.
        progress.note(f"To rank them, run: {shlex.join(['quantgate', 'compare', *weights.values()])}")
        return None
    try:
        return run_compare(weights, settings, progress)
    except BadInput as error:
        progress.note(f"The jobs are not compared. {error}")
        return None
