"""What a recipe will need, from the config alone: the `plan` command, and the first check of `quantize`."""

import math
import shutil
import time
from pathlib import Path

import torch

from quantgate.checkpoint.files import CONFIG, read_json
from quantgate.checkpoint.formats import CODECS
from quantgate.checkpoint.locate import Location, locate
from quantgate.footprint import RUNTIME_BYTES, Footprint
from quantgate.kernels import ops
from quantgate.model.architecture import Architecture
from quantgate.model.device import default_device, describe, free_memory
from quantgate.model.engines import engine_table
from quantgate.model.padding import Sizes
from quantgate.model.storage import place_of
from quantgate.model.tokenizer import Tokenizer
from quantgate.preflight import check_recipe
from quantgate.quantize.schemes import module_schemes, quantization_config
from quantgate.results import Plan
from quantgate.run_folder import RunFolder
from quantgate.schema import Recipe

# Of the whole solver, over its matrix products alone, on SmolLM2-135M and a CPU.
TIME_OVERHEAD = 1.6
# Memory is an estimate, so a run is refused only if it is short by more than this.
DOUBT = 1.25
# Threads and clocks take a while to come up to speed.
PROBE_SECONDS = 1.0


def run_plan(recipe: Recipe) -> Plan:
    location = locate(recipe.model, recipe.revision)
    source = Architecture(read_json(location.folder / CONFIG))
    needs = Needs(recipe, location, source, check_recipe(recipe, source, Tokenizer(location.folder)))
    ram, gpu = needs.footprint.peaks()
    return Plan(
        model=location.name,
        device=describe(needs.device),
        source_bytes=needs.source_bytes,
        output_bytes=needs.output_bytes,
        disk_bytes=needs.download_bytes + needs.run_bytes,
        ram_bytes=ram,
        gpu_bytes=gpu,
        seconds=TIME_OVERHEAD * needs.footprint.operations() / _operations_per_second(needs.device),
        padding=needs.padding,
        engines=engine_table(needs.architecture, needs.schemes, recipe.validate.tp),
        shortages=needs.shortages(),
    )


class Needs:
    def __init__(self, recipe: Recipe, location: Location, source: Architecture, padding: Sizes) -> None:
        self.recipe, self.location, self.padding, self.device = recipe, location, padding, default_device()
        described = {"quantization_config": quantization_config(recipe, source)}
        self.architecture = Architecture({**source.stored_config, **padding, **described})
        self.schemes = module_schemes(recipe, self.architecture)
        self.value_bytes = 4 if source.stored_dtype == "float32" else 2
        self.source_bytes = self.value_bytes * _parameters(source)
        present = sum(path.stat().st_size for path in location.folder.glob("*.safetensors"))
        self.download_bytes = max(0, self.source_bytes - present) if location.commit else 0
        self.output_bytes = self._output_bytes()
        outer = self.value_bytes * (_parameters(self.architecture) - self.architecture.weight_count)
        self.footprint = Footprint(recipe, self.architecture, self.output_bytes - outer, self.device)
        # The activations after one block go when those after the next are safe, and old weights when a repair is.
        copy = self.output_bytes if recipe.repair.enabled else 0
        self.run_bytes = self.output_bytes + max(copy, 2 * self.footprint.stream_bytes)

    def _output_bytes(self) -> int:
        total, stored = self.value_bytes * _parameters(self.architecture), set()
        for name, linear in self.architecture.linears():
            if scheme := self.schemes.get(name):
                total -= self.value_bytes * linear.inputs * linear.outputs
                stored.add((*place_of(self.architecture, name, linear, True)[:2], scheme))
        for _, (outputs, inputs), scheme in stored:
            specs = CODECS[scheme.format].specs(scheme, inputs, outputs).values()
            total += sum(math.prod(spec.shape) * (2 if "F16" in spec.dtypes else 4) for spec in specs)
        return total

    def shortages(self) -> list[str]:
        found = []

        def check(what: str, needed: float, free: int, cure: str, doubt: float = 1) -> None:
            if needed > doubt * free:
                found.append(
                    f"It needs {needed / 2**30:,.1f} GiB of {what}, and {free / 2**30:,.1f} GiB are free. {cure}"
                )

        output = Path(str(self.recipe.output)).expanduser().resolve()
        begun = sum(path.stat().st_size for path in RunFolder(output).unfinished.folder.rglob("*") if path.is_file())
        output, cache = next(path for path in (output, *output.parents) if path.exists()), self.location.folder
        shared = self.download_bytes if output.stat().st_dev == cache.stat().st_dev else 0
        needed = self.run_bytes + shared - begun
        check(f"disk in {output}", needed, shutil.disk_usage(output).free, "Choose another output.")
        if not shared:
            check("disk for the download", self.download_bytes, shutil.disk_usage(cache).free, "Set HF_HOME.")
        ram, gpu = self.footprint.peaks(least=True)
        check("RAM", ram - RUNTIME_BYTES, free_memory(torch.device("cpu")), "Use a larger machine.", DOUBT)
        if gpu:
            check("GPU memory", gpu, free_memory(self.device), "Use a larger GPU.", DOUBT)
        return found


def _parameters(model: Architecture) -> int:
    shapes = model.outer_tensors() | model.small_tensors()
    if model.config.tie_word_embeddings:
        del shapes[f"{model.family.head}.weight"]
    return model.weight_count + sum(map(math.prod, shapes.values()))


def _operations_per_second(device: torch.device) -> float:
    size = 4096 if device.type == "cuda" else 1024
    times: list[float] = []
    matrix = torch.ones(size, size, device=device)
    while sum(times) < PROBE_SECONDS or len(times) < 3:
        started = time.perf_counter()
        # Reading a value waits for the device.
        ops.matmul(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
