"""What a recipe will need, from the config alone: the `plan` command, and the first check of `quantize`."""

import math
import shutil
import time
from collections import Counter
from pathlib import Path

import torch

from quantgate.calibrate.settings import SELF
from quantgate.checkpoint.files import CONFIG, read_json
from quantgate.checkpoint.formats import CODECS
from quantgate.checkpoint.locate import Location, locate
from quantgate.kernels import ops
from quantgate.model.architecture import Architecture
from quantgate.model.decoder import CHUNK_TOKENS
from quantgate.model.device import default_device, describe, free_memory
from quantgate.model.engines import engine_table
from quantgate.model.padding import Sizes
from quantgate.model.tokenizer import Tokenizer
from quantgate.preflight import check_recipe
from quantgate.quantize.schemes import module_schemes, quantization_config
from quantgate.results import Plan
from quantgate.schema import Recipe

# Python with torch and transformers loaded.
RUNTIME_BYTES = 600 << 20
# Of the whole solver, over its matrix products alone, on SmolLM2-135M and a CPU.
TIME_OVERHEAD = 1.6
# Memory is an estimate, so a run is refused only if it is short by more than this.
DOUBT = 1.25


def run_plan(recipe: Recipe) -> Plan:
    location = locate(recipe.model, recipe.revision)
    source = Architecture(read_json(location.folder / CONFIG))
    needs = Needs(recipe, location, source, check_recipe(recipe, source, Tokenizer(location.folder)))
    return Plan(
        model=location.name,
        device=describe(needs.device),
        source_bytes=needs.source_bytes,
        output_bytes=needs.output_bytes,
        disk_bytes=needs.download_bytes + needs.run_bytes,
        ram_bytes=needs.ram_bytes,
        gpu_bytes=needs.gpu_bytes,
        seconds=TIME_OVERHEAD * needs.operations() / _operations_per_second(needs.device),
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
        offered = 0 if recipe.method == "rtn" else recipe.calibration.samples * recipe.calibration.length
        self.tokens = min(offered, recipe.token_budget(self.architecture.widest_input) or offered)
        self.streams = 2 if recipe.effort == "full" else 1
        self.value_bytes = 4 if source.stored_dtype == "float32" else 2
        self.source_bytes = self.value_bytes * _parameters(source)
        present = sum(path.stat().st_size for path in location.folder.glob("*.safetensors"))
        self.download_bytes = max(0, self.source_bytes - present) if location.commit else 0
        self.output_bytes = self._output_bytes()
        # A repair writes its copy before the old weights go.
        self.run_bytes = self.output_bytes * (2 if recipe.repair.enabled else 1)
        working = max(self._solver_bytes(), self._gate_bytes() if recipe.validate.enabled else 0)
        self.gpu_bytes = working if self.device.type == "cuda" else 0
        waiting = source.width * (4 * self.tokens * self.streams + self.value_bytes * source.vocabulary)
        self.ram_bytes = RUNTIME_BYTES + waiting + working - self.gpu_bytes

    def _output_bytes(self) -> int:
        total = self.value_bytes * _parameters(self.architecture)
        for name, linear in self.architecture.linears():
            if scheme := self.schemes.get(name):
                specs = CODECS[scheme.format].specs(scheme, linear.inputs, linear.outputs).values()
                total += sum(math.prod(spec.shape) * (2 if "F16" in spec.dtypes else 4) for spec in specs)
                total -= self.value_bytes * linear.inputs * linear.outputs
        return total

    def _solves(self) -> list[tuple[int, int]]:
        """The inputs and outputs of each solve in a block."""
        outputs: Counter[tuple[str, bool, int]] = Counter()
        for linear in self.architecture.distinct_linears:
            outputs[linear.branch.mixer, linear.is_writer, linear.inputs] += linear.outputs
        return [(key[-1], count) for key, count in outputs.items()]

    def _solver_bytes(self) -> int:
        """A block in fp32, the copies of one weight and its Hessian, and a chunk's activations."""
        solves = self._solves()
        hessians = 5 if self.tokens else 0
        solve = max(hessians * inputs**2 + 5 * inputs * outputs for inputs, outputs in solves)
        activations = min(self.tokens, CHUNK_TOKENS[self.device.type]) * 2 * max(outputs for _, outputs in solves)
        return 4 * (sum(map(math.prod, solves)) + solve + activations)

    def _gate_bytes(self) -> int:
        """The least: it keeps more blocks loaded when there is room."""
        model, tokens = (
            self.architecture,
            sum(min(own, self.architecture.context) for own in self.recipe.validate.lengths),
        )
        cache = 2 * 2 * model.depth * model.kv_heads * model.head_dim * tokens
        return cache + 4 * (model.weight_count // model.depth + model.width * (2 * model.vocabulary + tokens))

    def operations(self) -> float:
        """In the matrix products of calibrating and solving."""
        model, total = self.architecture, 0.0
        for inputs, outputs in self._solves():
            total += self.tokens * (2.25 * self.streams * inputs * outputs + 1.1 * inputs**2) + 200 * inputs * outputs
            total += inputs**3 / 3 + (2 * self.streams - 1) * inputs**2 * outputs if self.tokens else 0
        attention = 2 * self.streams * self.tokens * self.recipe.calibration.length * model.heads * model.head_dim
        sampling = 4 * self.tokens * _parameters(model) if self.recipe.calibration.data == SELF else 0
        return model.depth * (total + attention) + sampling

    def shortages(self) -> list[str]:
        found = []

        def check(what: str, needed: float, free: int, cure: str, doubt: float = 1) -> None:
            if needed > doubt * free:
                found.append(
                    f"It needs {needed / 2**30:,.1f} GiB of {what}, and {free / 2**30:,.1f} GiB are free. {cure}"
                )

        output = Path(str(self.recipe.output)).expanduser().resolve()
        output, cache = next(path for path in (output, *output.parents) if path.exists()), self.location.folder
        shared = self.download_bytes if output.stat().st_dev == cache.stat().st_dev else 0
        check(f"disk in {output}", self.run_bytes + shared, shutil.disk_usage(output).free, "Choose another output.")
        if not shared:
            check("disk for the download", self.download_bytes, shutil.disk_usage(cache).free, "Set HF_HOME.")
        cure = "Fewer calibration.samples, or effort=fast, take less."
        check("RAM", self.ram_bytes - RUNTIME_BYTES, free_memory(torch.device("cpu")), cure, DOUBT)
        if self.gpu_bytes:
            check("GPU memory", self.gpu_bytes, free_memory(self.device), "Use a larger GPU.", DOUBT)
        return found


def _parameters(model: Architecture) -> int:
    shapes = model.outer_tensors() | model.small_tensors()
    if model.config.tie_word_embeddings:
        del shapes[f"{model.family.head}.weight"]
    return model.weight_count + sum(map(math.prod, shapes.values()))


def _operations_per_second(device: torch.device) -> float:
    size, times = 4096 if device.type == "cuda" else 1024, []
    matrix = torch.ones(size, size, device=device)
    for _ in range(8):
        started = time.perf_counter()
        # Reading a value waits for the device.
        ops.matmul(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
