"""Chooses the settings of a run that has no recipe, and leaves them as one."""

import hashlib
from collections.abc import Callable
from functools import reduce
from math import ceil
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from quantgate.checkpoint.files import write_atomically
from quantgate.config.compose import SHIPPED, literal
from quantgate.config.schema import Recipe, dotted, recorded, typed_value
from quantgate.core.progress import Progress
from quantgate.model.structure.spec import ModelSpec
from quantgate.quantize.settings import GROUPED_SCHEME, ModuleSettings
from quantgate.report.schema import FitRecord

RECIPE_FILE = "recipe.yaml"
# By the most parameters. Smaller models lose more to rounding, and their scales cost little in all.
SMALL_GROUPS = {10**9: 32, 4 * 10**9: 64}
# A larger model may not fit a card, and would then be read from disk for each token that it writes.
MOST_PARAMETERS_TO_WRITE = 4 * 10**9
# Calibration tokens for each input of the widest layer.
TOKENS_PER_INPUT, LEAST_SAMPLES, MOST_SAMPLES = 8, 32, 512
LARGE_MODEL_TIMEOUT = 600.0
# What decides the weights and is worth seeing, whoever set it.
SHOWN_KEYS = ("method", "effort", "scheme", "bits", "group_size", "sym", "format")
# They say how to run a recipe once, and are no part of it.
PASSING_KEYS = ("overwrite", "resume")
HEADING = "# quantgate chose these settings, and replaces this file only as long as nobody edits it. Checksum: "


def choose_settings(recipe: Recipe, spec: ModelSpec, has_chat_template: Callable[[], bool]) -> None:
    """Fill in the keys that the user left open, if the run has no recipe."""
    if not recipe.is_chosen:
        return
    chosen: dict[str, Any] = {}
    is_large = spec.parameter_count > MOST_PARAMETERS_TO_WRITE
    if recipe.bits == 4 and {"scheme", "group_size"}.isdisjoint(recipe.given):
        sizes = (size for most, size in SMALL_GROUPS.items() if spec.parameter_count <= most)
        recipe.group_size = next(sizes, recipe.group_size)
    if recipe.calibrates:
        if is_large and "calibration.data" not in recipe.given and has_chat_template():
            chosen |= dotted({"calibration": yaml.safe_load((SHIPPED / "calibration" / "ultrachat.yaml").read_bytes())})
        length = recipe.calibration.length
        if "calibration.length" not in recipe.given:
            length = chosen["calibration.length"] = min(chosen.get("calibration.length", length), spec.context)
        samples = ceil(TOKENS_PER_INPUT * spec.widest_input * spec.sparsity / length)
        chosen.setdefault("calibration.data", recipe.calibration.data)
        chosen.setdefault("calibration.samples", min(max(samples, LEAST_SAMPLES), MOST_SAMPLES))
    chosen |= {"validate.timeout": LARGE_MODEL_TIMEOUT} if is_large else {}
    for key in (key for key in chosen if key not in recipe.given):
        *sections, name = key.split(".")
        setattr(reduce(getattr, sections, recipe), name, chosen[key])
        recipe.given.append(key)


def chosen_keys(recipe: Recipe) -> dict[str, Any]:
    """Return the keys that make this run again, by their dotted names."""
    keys = dotted(recorded(recipe))
    unused = ("bits", "sym", *["group_size"] * (recipe.scheme != GROUPED_SCHEME)) if recipe.scheme else ("scheme",)
    names = ["model", "output", *SHOWN_KEYS, *recipe.given, *["modules.skip"] * bool(recipe.modules.skip)]
    return {name: keys[name] for name in names if name not in (*unused, *PASSING_KEYS)}


def as_typed(recipe: Recipe) -> list[str]:
    # With `fit.*`, those three are only what its exceptions start from.
    hidden = ("model", *["bits", "group_size", "sym"] * bool(recipe.fit))
    return [f"{key}={typed_value(value)}" for key, value in chosen_keys(recipe).items() if key not in hidden]


def _fitted_keys(recipe: Recipe, fit: FitRecord) -> dict[str, Any]:
    """Return the keys that make the same weights with no `fit.*`, from its choice as plain exceptions."""
    keys = {key: value for key, value in chosen_keys(recipe).items() if not key.startswith("fit.")}
    keys |= (
        {"validate.hardware": recipe.validate.hardware, "validate.tp": recipe.validate.tp} if recipe.fit.card else {}
    )
    exceptions = recipe.modules.after(ModuleSettings(**fit["exceptions"]))
    return keys | {f"modules.{key}": entries for key, entries in vars(exceptions).items() if entries}


def leave_recipe(recipe: Recipe, fit: FitRecord | None, folder: Path, progress: Progress) -> None:
    def signed(body: str) -> str:
        return f"{HEADING}{hashlib.sha256(body.encode(errors='replace')).hexdigest()[:12]}\n{body}"

    path, nested = folder / RECIPE_FILE, OmegaConf.create()
    if path.exists() and (old := path.read_text("utf-8", "replace")) != signed(old.partition("\n")[2]):
        progress.note(f"{path} has been written or edited by hand, so it stays as it is.")
        return
    for key, value in (_fitted_keys(recipe, fit) if fit else chosen_keys(recipe)).items():
        OmegaConf.update(nested, key, literal(value) if isinstance(value, str) else value)
    write_atomically(path, signed(OmegaConf.to_yaml(nested)))
    progress.note(f"The settings are in {path}, which you can edit and run as a recipe.")
