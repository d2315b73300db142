"""Whether the weights in a run folder are those that a recipe would make, and whether they may be replaced."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

from quantgate.calibrate.data import Samples
from quantgate.checkpoint.files import CONFIG, INDEX, hash_files, side_files
from quantgate.checkpoint.locate import Location
from quantgate.commands.run_folder import FOLDER_BY_VERDICT, RunFolder
from quantgate.config.schema import Recipe
from quantgate.core.errors import BadInput
from quantgate.model.stored import StoredModel
from quantgate.report.schema import Report

FINGERPRINTED_KEYS = (
    "method", "effort", "bits", "group_size", "sym", "damp", "desc_act", "static_groups", "signed_scales", "format",
    "modules",
)  # fmt: skip
LATER_KEYS = ("scheme", "kv_cache")


def fingerprint_of(recipe: Recipe, location: Location, source: StoredModel, samples: Samples | None) -> str:
    """Changes with anything that changes the weights."""
    model_files = [location.folder / name for name in (CONFIG, INDEX, *source.tensors.files)]
    present = [path for path in model_files + side_files(location.folder) if path.exists()]
    calibration = recipe.calibration
    sequences = samples and (samples.identity or samples.sequences)
    data: object = sequences or [calibration.samples, calibration.length, calibration.seed]
    settings = asdict(recipe)
    # Keys that came later count only once they are set, so that they do not disown the weights that users have.
    solver = {key: settings[key] for key in FINGERPRINTED_KEYS} | {
        key: settings[key] for key in LATER_KEYS if settings[key]
    }
    solver["modules"] = {key: entries for key, entries in solver["modules"].items() if entries or key not in LATER_KEYS}
    inputs = {
        "source": location.commit or hash_files(location.folder, present),
        "solver": solver,
        "calibration": data if recipe.calibrates else None,
    }
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


def _made_by(run: RunFolder, fingerprint: str) -> tuple[Path, Report] | None:
    """The weights of an earlier run of this recipe, if untouched."""
    last = run.last_report()
    if last and (last.quantization or {}).get("fingerprint") == fingerprint:
        return next(((folder, last) for folder in run.weight_folders() if hash_files(folder) == last.files), None)
    return None


def reusable_weights(run: RunFolder, fingerprint: str, recipe: Recipe, is_made: bool) -> tuple[Path, Report] | None:
    """Refuses to replace weights unasked, other than rejected ones that never passed and that nobody has touched.

    overwrite=true makes new ones, unless an earlier try has: one that stopped in the gate, or left a candidate.
    """
    holders = [run.candidate] if recipe.overwrite and recipe.resume and run.candidate.is_candidate else []
    holders += [run] if is_made or not recipe.overwrite else []
    for holder in holders:
        if found := _made_by(holder, fingerprint):
            return found
    folders, last = run.weight_folders(), run.last_report()
    if recipe.overwrite or not (folders and last):
        return None
    if not last.quantization:
        reason = "was made by a repair"
    elif last.quantization.get("fingerprint") == fingerprint or hash_files(folders[0]) != last.files:
        reason = "has been changed since it was made"
    elif last.quantization.get("was_accepted") and folders[0].name == FOLDER_BY_VERDICT["rejected"]:
        reason = "was accepted under other validate.* keys"
    elif folders[0].name == FOLDER_BY_VERDICT["rejected"]:
        return None
    else:
        reason = "was made from another source, data or settings"
    raise BadInput(f"{folders[0]} {reason}. Choose another output, or replace it with overwrite=true.")
