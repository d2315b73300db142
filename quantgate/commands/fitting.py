"""Turns `fit.*` into a plan: it finds the size and what the engines load, and later settles on a measured choice."""

from contextlib import suppress
from dataclasses import replace
from decimal import ROUND_CEILING, Context
from functools import partial
from itertools import product
from math import inf
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path

from quantgate.checkpoint.files import read_json, write_json
from quantgate.checkpoint.scheme import Scheme
from quantgate.commands.preflight import Outlook, outlook_of, validated_tps
from quantgate.config.schema import Recipe
from quantgate.core.cards import CARDS, CPU
from quantgate.core.errors import BadInput
from quantgate.core.progress import Progress
from quantgate.core.stored_files import WRONG_SHAPE
from quantgate.engines.loader.asking import asker
from quantgate.engines.memory import ServedModel
from quantgate.engines.rules import Load, loadable
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.spec import ModelSpec
from quantgate.quantize.fit import MOST_PREDICTED_KL, Fitter, guessed_predictions
from quantgate.quantize.plan import SchemePlan, fused_modules, outer_refusal, plan_schemes, select, stated_settings
from quantgate.quantize.prediction import Predictions
from quantgate.quantize.settings import BITS, EMBEDDING, HEAD, ModuleSettings
from quantgate.quantize.sizes import FileSizes
from quantgate.repair.padding import Sizes
from quantgate.report.schema import FitRecord

# Those that engines have quick kernels for. The recipe's own size is tried too.
GROUP_SIZES = (32, 64, 128)
# Raise it with any change to what is predicted, so that no kept measurement is reused.
MEASUREMENT_VERSION = 1


def serving_of(recipe: Recipe, spec: ModelSpec) -> ServedModel:
    return ServedModel(spec, bool(recipe.kv_cache), recipe.fit.cards, recipe.fit.sequences)


def budget_bytes(recipe: Recipe, spec: ModelSpec) -> int:
    """Return the most that the weights' files may take."""
    fit, limits = recipe.fit, []
    if fit.gib is not None:
        limits.append(int(fit.gib * 2**30))
    if fit.card and fit.context:
        limits.append(serving_of(recipe, spec).room_for_weights(CARDS[fit.card], fit.context))
    return min(limits)


def with_options(outlook: Outlook, recipe: Recipe, source: ModelSpec, folder: Path, progress: Progress) -> Outlook:
    """Return the outlook of a guess at what `fit` will choose, whose plan has each module's options.

    A size that no choice can work at is refused here, before any download.
    """
    if not recipe.fit:
        return outlook
    spec, options = outlook.load.spec, _options(recipe, outlook)
    plan = replace(outlook.plan, options=options)
    sizes = FileSizes(spec, plan)
    fitter = Fitter(plan, sizes, guessed_predictions(plan, sizes))
    _require_room(recipe, spec, fitter.least_bytes, "fewer bits do not work, or do not load")
    guess = fitted_plan(recipe, source, plan, fitter.choose(budget_bytes(recipe, spec)))
    return checked_outlook(replace(guess, options=options), outlook.padding, recipe, source, folder, progress)


def checked_outlook(
    plan: SchemePlan, padding: Sizes, recipe: Recipe, source: ModelSpec, folder: Path, progress: Progress
) -> Outlook:
    gate = recipe.validate
    with asker(gate.loader, gate.hardware, gate.engines, progress) as vllm:
        return outlook_of(plan, padding, recipe, source, folder, vllm)


def measured_choice(recipe: Recipe, source: StoredModel, plan: SchemePlan, predictions: Predictions) -> FitRecord:
    fitter = Fitter(plan, FileSizes(source.spec, plan, source), predictions)
    why = f"below that, this model's predicted KL passes {MOST_PREDICTED_KL}, or too few bits are left"
    _require_room(recipe, source.spec, fitter.bytes_for(MOST_PREDICTED_KL), why)
    return fitter.choose(budget_bytes(recipe, source.spec))


def fitted_plan(recipe: Recipe, spec: ModelSpec, plan: SchemePlan, fit: FitRecord) -> SchemePlan:
    return replace(plan_schemes(recipe, spec, ModuleSettings(**fit["exceptions"])), served_dtype=plan.served_dtype)


def _require_room(recipe: Recipe, spec: ModelSpec, least: int, why: str) -> None:
    fit, budget = recipe.fit, budget_bytes(recipe, spec)
    if budget >= least:
        return
    # Rounded up to four digits, so that the figure can be typed back.
    gib = Context(prec=4, rounding=ROUND_CEILING).divide(least, 2**30)
    needs = f"The weights need at least {gib:f} GiB: {why}."
    if not fit.card or (fit.gib is not None and fit.gib * 2**30 < least):
        raise BadInput(f"fit.gib={fit.gib:g} is too small. {needs} Nearest: fit.gib={gib:f}.")
    longest = serving_of(recipe, spec).longest_context(CARDS[fit.card], least)
    cures = [f"fit.context={longest}"] * bool(longest) + ["more fit.cards"]
    cures += ["kv_cache=fp8"] * (bool(longest) and not recipe.kv_cache and spec.caches_keys_and_values)
    raise BadInput(
        f"Beside the cache for fit.context={fit.context} and the engine's own needs, {fit.cards} x "
        f"{CARDS[fit.card].title} has {max(0, budget) / 2**30:,.1f} GiB left. {needs} Nearest: {', or '.join(cures)}."
    )


def _options(recipe: Recipe, outlook: Outlook) -> dict[str, tuple[Scheme, ...]]:
    """Return, by module, the schemes that `modules.*` leaves open and that the engines load."""
    spec, modules, options = outlook.load.spec, recipe.modules, dict[str, tuple[Scheme, ...]]()
    fused, stated, linears = fused_modules(spec), stated_settings(modules, spec), dict(spec.linears())
    patterns = [*modules.skip, *(pattern for pattern, _ in modules.schemes())]
    fixed = {name for pattern in patterns for name in select("modules", pattern, fused)}
    # Also with the gate off, so that the same weights can pass it later.
    tps, known = recipe.repair.padded_tps(recipe.validate.tp), dict[object, list[Scheme]]()
    for name, members in (item for item in fused.items() if item[1][0] not in fixed):
        first, planned = members[0], outlook.plan.modules[members[0]]
        if name in (HEAD, EMBEDDING):
            found = _outer_options(recipe, outlook.load, first, stated.get(first, {}), tps)
        else:
            assert planned
            candidates = _candidates(planned, [linears[member].inputs for member in members], stated.get(first, {}))
            # Blocks of one kind share their linears' shapes, and so the answer.
            if (key := (id(linears[first]), *candidates)) not in known:
                ask = partial(loadable, outlook.load, members, candidates, recipe.validate.engines)
                known[key] = ask(tps) or ask(validated_tps(recipe))
            found = known[key]
        options |= dict.fromkeys(members if found else (), tuple(found))
    return options


def _candidates(planned: Scheme, inputs: list[int], stated: dict[str, Any]) -> list[Scheme]:
    sizes = (size for size in dict.fromkeys((*GROUP_SIZES, planned.group_size)) if all(n % size == 0 for n in inputs))
    shapes = product(BITS, sizes, (True, False))
    schemes = (replace(planned, bits=bits, group_size=size, sym=sym) for bits, size, sym in shapes)
    return [scheme for scheme in schemes if all(getattr(scheme, key) == stated[key] for key in stated)]


def _outer_options(recipe: Recipe, load: Load, name: str, stated: dict[str, Any], tps: list[int]) -> list[Scheme]:
    spec, engines = load.spec, recipe.validate.engines
    width = spec.embedding_location.shape[1] if name == spec.embedding else spec.outer_linears[name][1].shape[1]
    if "vllm" in engines and not spec.vllm_layer(name):
        return []
    # Only vLLM reads a packed embedding, with a kernel for GPUs. It is measured at the first block's input.
    if name == spec.embedding and not (
        {*engines} <= {"vllm"} and load.hardware != CPU and spec.hidden_shape == (width,)
    ):
        return []
    candidates = _candidates(replace(recipe.main_scheme, act_order=False, **stated), [width], stated)
    candidates = [scheme for scheme in candidates if not outer_refusal(name, scheme, spec)]
    return loadable(load, [name], candidates, engines, tps) if candidates else []


class KeptPredictions:
    """Keeps a measurement in the user's cache, so that a run for another size need not repeat it."""

    def __init__(self, fingerprint: str) -> None:
        self._name = f"{MEASUREMENT_VERSION}-{fingerprint}.json"

    @property
    def _file(self) -> Path:
        return cached_assets_path("quantgate", "fit") / self._name

    @staticmethod
    def _key(scheme: Scheme) -> str:
        return f"{scheme.bits} {scheme.group_size} {scheme.sym}"

    def load(self, spec: ModelSpec, plan: SchemePlan) -> Predictions | None:
        """Return it only if it is whole, and has all the options of this plan."""
        wanted = {name: plan.options.get(members[0], ()) for name, members in fused_modules(spec).items()}
        with suppress(*WRONG_SHAPE):
            kept = read_json(self._file, limit=None)
            found = {
                name: {one: float(kept[name][self._key(one)]) for one in wanted[name]}
                for name in wanted
                if wanted[name]
            }
            return found if all(0 <= loss < inf for losses in found.values() for loss in losses.values()) else None
        return None

    def save(self, predictions: Predictions) -> None:
        write_json(
            self._file, {name: {self._key(one): losses[one] for one in losses} for name, losses in predictions.items()}
        )
