"""Estimates what a recipe will need from the config alone, for `plan` and before `quantize` starts."""

import shutil
from dataclasses import replace

import torch

from quantgate.checkpoint.locate import Location
from quantgate.commands.choosing import as_typed, choose_settings
from quantgate.commands.estimates import RUNTIME_BYTES, Footprint, Workload
from quantgate.commands.fitting import serving_of, with_options
from quantgate.commands.preflight import Outlook, check_gate_inputs, check_recipe, settle_format, whole_table
from quantgate.commands.results import Plan, ServedMemory
from quantgate.commands.run_folder import RunFolder
from quantgate.config.schema import Recipe
from quantgate.core import cards
from quantgate.core.device import HOST, choose_device
from quantgate.core.errors import BadInput
from quantgate.core.progress import Progress
from quantgate.core.text import user_path
from quantgate.core.wording import rough_duration
from quantgate.engines.memory import allowance
from quantgate.kernels import ops
from quantgate.kernels.layout import field_width
from quantgate.model.cost import DISK_COUNTS, Machine, total
from quantgate.model.storage.adapted import locate_source
from quantgate.model.storage.source import source_spec
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.model.structure.spec import ModelSpec
from quantgate.quantize.sizes import FileSizes
from quantgate.validate.server.sessions import check_servers

# RAM is an estimate, so a run is refused only if it is short by more than this.
DOUBT = 1.25
# Of a value that is not quantized.
VALUE_BYTES = 2
# A longer run on a CPU is more likely to be on the wrong machine than wanted.
LONGEST_UNASKED_CPU_SECONDS = 86_400


@ops.fp32_precision("ieee")
def run_plan(recipe: Recipe, progress: Progress) -> Plan:
    card = cards.CARDS.get(recipe.device)
    machine = Machine.with_card(card) if card else Machine.here(choose_device(recipe.device))
    location = locate_source(recipe.model, progress, recipe.revision, recipe.base)
    source, gate = source_spec(location.folder), recipe.validate
    has_tokenizer = any(location.folder.glob("tokenizer*"))
    choose_settings(recipe, source, lambda: has_tokenizer and Tokenizer(location.folder).has_chat_template)
    check_recipe(recipe, source)
    outlook = settle_format(recipe, source, location.folder, progress)
    outlook = with_options(outlook, recipe, source, location.folder, progress)
    needs = Needs(recipe, location, source, outlook, machine)
    warnings = needs.warnings()
    if gate.enabled and machine.is_here:
        check_servers(gate)
    if not has_tokenizer:
        warnings.append("There is no tokenizer, which `quantize` needs. Prompts and text were not checked.")
    elif gate.enabled:
        check_gate_inputs(gate, source, Tokenizer(location.folder))
    ram, gpu = needs.footprint.peaks()
    stages, traffic = needs.workload.stage_seconds(), total(*needs.workload.making.values())
    return Plan(
        model=location.name,
        settings=as_typed(recipe) if recipe.is_chosen else [],
        device=machine.title,
        kernels=needs.kernels,
        source_bytes=needs.source_bytes,
        output_bytes=needs.output_bytes,
        disk_bytes=needs.download_bytes + needs.run_bytes,
        ram_bytes=ram,
        gpu_bytes=gpu,
        transfer_bytes=int(traffic["uploaded"] + traffic["downloaded"]) if machine.card else 0,
        disk_traffic_bytes=int(sum(traffic.get(key, 0) for key in DISK_COUNTS)),
        seconds=sum(stages.values()),
        stage_seconds=stages,
        basis=machine.basis,
        padding=outlook.padding,
        served=_served_memory(
            recipe, needs.spec, needs.output_bytes, cards.CARDS.get(recipe.fit.card or "", machine.card)
        ),
        engines=[row.to_json() for row in whole_table(recipe, outlook)],
        shortages=[*filter(None, [outlook.refusal]), *needs.shortages(), *needs.too_slow(sum(stages.values()))],
        warnings=warnings,
    )


def _served_memory(recipe: Recipe, spec: ModelSpec, weight_bytes: int, card: cards.Card | None) -> ServedMemory:
    serving, context = serving_of(recipe, spec), recipe.fit.context or spec.context
    return ServedMemory(
        cards=serving.cards,
        sequences=serving.sequences,
        context=context,
        weight_bytes=weight_bytes // serving.cards,
        cache_bytes=serving.cache_bytes(context),
        card=card.title if card else None,
        allowance_bytes=allowance(card) if card else 0,
        longest_context=serving.longest_context(card, weight_bytes) if card else None,
    )


def announce(needs: "Needs", reuses_weights: bool, progress: Progress) -> None:
    """Say where `quantize` runs and for how long, or refuse a run that does not suit this machine."""
    seconds, machine = sum(needs.workload.stage_seconds(reuses_weights).values()), needs.machine
    progress.note(f"Device: {machine.title}. Kernels: {needs.kernels}.")
    progress.note(f"Time: about {rough_duration(seconds)} after any download, from {machine.basis}.")
    for line in needs.warnings():
        progress.note(line)
    # Weights that are reused take neither the disk nor the solver's memory.
    if shortages := needs.too_slow(seconds) + ([] if reuses_weights else needs.shortages()):
        raise BadInput(f"The run does not fit this machine. {' '.join(shortages)}")


class Needs:
    def __init__(
        self, recipe: Recipe, location: Location, source: ModelSpec, outlook: Outlook, machine: Machine
    ) -> None:
        self.recipe, self.machine = recipe, machine
        self.location = location = location.parts[-1]
        self.kernels = ops.backend(machine.device) if machine.is_here else "triton"
        self.spec, self.schemes = outlook.load.spec, outlook.plan.schemes
        self.source_bytes = (4 if source.stored_dtype == "float32" else VALUE_BYTES) * source.parameter_count
        present = sum(path.stat().st_size for path in location.folder.glob("*.safetensors"))
        self.download_bytes = max(0, self.source_bytes - present) if location.commit else 0
        sizes, outer = FileSizes(self.spec, outlook.plan), (self.spec.head, self.spec.embedding)
        self.output_bytes = sizes.total(self.schemes)
        # In memory, codes take the next width that does not straddle words.
        loaded = {
            name: replace(one, bits=field_width(one.bits)) for name, one in self.schemes.items() if name not in outer
        }
        packed_bytes = sizes.total(loaded) - VALUE_BYTES * (self.spec.parameter_count - self.spec.weight_count)
        self.footprint = Footprint(recipe, self.spec, packed_bytes, machine)
        self.workload = Workload(self.footprint, self.source_bytes, self.output_bytes, not location.commit)
        # The old weights go only when a repair is safe.
        copy = self.output_bytes if recipe.repair.enabled else 0
        self.run_bytes = self.output_bytes + max(copy, self.footprint.scratch_bytes)

    def warnings(self) -> list[str]:
        reason = self.machine.is_here and ops.fallback(self.machine.device)
        slow = [f"The GPU runs PyTorch's kernels, which take longer than estimated, since {reason}."] if reason else []
        return slow + self.workload.warnings()

    def too_slow(self, seconds: float) -> list[str]:
        if self.machine.card or self.recipe.device == cards.CPU or seconds <= LONGEST_UNASKED_CPU_SECONDS:
            return []
        return [
            f"It would take about {rough_duration(seconds)} on the CPU, and torch {torch.__version__} finds no GPU. "
            "Use a machine with one, or set device=cpu to run here all the same."
        ]

    def shortages(self) -> list[str]:
        found = []

        def check(what: str, needed: float, free: int, cure: str, doubt: float = 1) -> None:
            if needed > doubt * free:
                found.append(
                    f"It needs {needed / 2**30:,.1f} GiB of {what}, and {free / 2**30:,.1f} GiB are free. {cure}"
                )

        ram, gpu = self.footprint.peaks(least=True)
        if self.machine.is_here:
            output = user_path(str(self.recipe.output)).resolve()
            begun = sum(
                path.stat().st_size for path in RunFolder(output).unfinished.folder.rglob("*") if path.is_file()
            )
            output, cache = next(path for path in (output, *output.parents) if path.exists()), self.location.folder
            shared = self.download_bytes if output.stat().st_dev == cache.stat().st_dev else 0
            needed = self.run_bytes + shared - begun
            check(f"disk in {output}", needed, shutil.disk_usage(output).free, "Choose another output.")
            if not shared:
                check("disk for the download", self.download_bytes, shutil.disk_usage(cache).free, "Set HF_HOME.")
            check("RAM", ram - RUNTIME_BYTES, self.machine.free_memory(HOST), "Use a larger machine.", DOUBT)
        if gpu:
            # A GPU cannot swap, so there the doubt would cost hours.
            check("GPU memory", gpu, self.machine.free_memory(self.machine.device), "Use a larger GPU.")
        return found
