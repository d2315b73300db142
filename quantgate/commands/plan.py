"""What a recipe will need, from the config alone: the `plan` command, and the first check of `quantize`."""

import math
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import torch

from quantgate.checkpoint.formats import CODECS
from quantgate.checkpoint.locate import Location, locate
from quantgate.checkpoint.tensors import DTYPES
from quantgate.commands.footprint import RUNTIME_BYTES, Footprint
from quantgate.commands.preflight import check_recipe
from quantgate.commands.results import Plan
from quantgate.commands.run_folder import RunFolder
from quantgate.config.schema import Recipe
from quantgate.core.device import default_device, describe, free_memory
from quantgate.core.transfers import upload
from quantgate.engines.rules import Load, engine_table
from quantgate.kernels import ops
from quantgate.model.architecture import Architecture
from quantgate.model.config import with_text_settings
from quantgate.model.source import source_architecture
from quantgate.model.tokenizer import Tokenizer
from quantgate.quantize.schemes import module_schemes, quantization_config
from quantgate.quantize.stores import DeviceStore, DiskStore
from quantgate.repair.padding import Sizes

# Of the whole solver, over its matrix products alone: measured on SmolLM2-135M and a CPU, and projected for 72B.
TIME_OVERHEAD = 1.6
# Assumed, since a probe would have to write gigabytes to get past the caches.
DISK_BYTES_PER_SECOND = 1e9
# Memory is an estimate, so a run is refused only if it is short by more than this.
DOUBT = 1.25
# Threads and clocks take a while to come up to speed.
PROBE_SECONDS = 1.0
PROBE_SIZE = {"cuda": 8192, "cpu": 1024}


@ops.fp32_precision("ieee")
def run_plan(recipe: Recipe) -> Plan:
    location = locate(recipe.model, recipe.revision)
    source = source_architecture(location.folder)
    needs = Needs(recipe, location, source, check_recipe(recipe, source, Tokenizer(location.folder)))
    ram, gpu = needs.footprint.peaks()
    seconds = _device_seconds(needs)
    disk_traffic = needs.disk_traffic_bytes(seconds)
    return Plan(
        model=location.name,
        device=describe(needs.device),
        source_bytes=needs.source_bytes,
        output_bytes=needs.output_bytes,
        disk_bytes=needs.download_bytes + needs.run_bytes,
        ram_bytes=ram,
        gpu_bytes=gpu,
        transfer_bytes=needs.transfer_bytes,
        disk_traffic_bytes=disk_traffic,
        seconds=seconds + disk_traffic / DISK_BYTES_PER_SECOND,
        padding=needs.padding,
        engines=engine_table(
            Load(needs.architecture, needs.schemes, hardware=recipe.validate.hardware, dtypes=recipe.validate.dtypes),
            recipe.validate.tp,
        ),
        shortages=needs.shortages(),
    )


class Needs:
    def __init__(self, recipe: Recipe, location: Location, source: Architecture, padding: Sizes) -> None:
        self.recipe, self.location, self.padding, self.device = recipe, location, padding, default_device()
        described = {"quantization_config": quantization_config(recipe, source)}
        self.architecture = Architecture(with_text_settings(source.stored_config, padding) | described)
        self.schemes = module_schemes(recipe, self.architecture)
        self.value_bytes = 4 if source.stored_dtype == "float32" else 2
        self.source_bytes = self.value_bytes * source.parameter_count
        present = sum(path.stat().st_size for path in location.folder.glob("*.safetensors"))
        self.download_bytes = max(0, self.source_bytes - present) if location.commit else 0
        self.output_bytes = self._output_bytes()
        outer = self.value_bytes * (self.architecture.parameter_count - self.architecture.weight_count)
        self.footprint = Footprint(recipe, self.architecture, self.output_bytes - outer, self.device)
        # The activations of one save go when those of the next are safe, and old weights when a repair is.
        copy = self.output_bytes if recipe.repair.enabled else 0
        self.run_bytes = self.output_bytes + max(copy, 2 * self.footprint.stream_bytes)

    def _output_bytes(self) -> int:
        total, stored = self.value_bytes * self.architecture.parameter_count, set()
        for name, linear in self.architecture.linears():
            if scheme := self.schemes.get(name):
                total -= self.value_bytes * linear.inputs * linear.outputs
                stored.add((name.removesuffix(linear.name) + linear.place.module, linear.place.shape, scheme))
        for _, (outputs, inputs), scheme in stored:
            specs = CODECS[scheme.format].specs(scheme, inputs, outputs).values()
            total += sum(math.prod(spec.shape) * DTYPES[spec.dtypes[0]].itemsize for spec in specs)
        return total

    @property
    def transfer_bytes(self) -> int:
        """Between the host and a GPU while quantizing. The source goes up twice: to look for NaN, and to solve."""
        if self.device.type != "cuda":
            return 0
        activations = 0 if self.footprint.store is DeviceStore else self.footprint.moved_bytes
        blocks = self.value_bytes * self.architecture.weight_count
        return self.source_bytes + blocks + self.footprint.packed_bytes + activations

    def disk_traffic_bytes(self, seconds: float) -> int:
        """Read and written while quantizing for so long. A source in a folder is read once more, for its hash."""
        footprint, blocks = self.footprint, self.architecture.num_layers
        saves = min(blocks - 1, int(seconds / max(60 * self.recipe.save_minutes, seconds / blocks)))
        activations = footprint.moved_bytes if footprint.store is DiskStore else saves * footprint.stream_bytes
        return (2 if self.location.commit else 3) * self.source_bytes + 3 * self.output_bytes + activations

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


def _device_seconds(needs: Needs) -> float:
    """For the products and transfers of quantizing, from a short probe of each."""
    device, (tf32_flops, fp32_flops) = needs.device, needs.footprint.flops()
    size = PROBE_SIZE[device.type]
    matrix = torch.ones(size, size, device=device)
    fp32_rate = 2 * size**3 / _shortest_time(lambda: ops.matmul(matrix, matrix))
    if device.type != "cuda":
        return TIME_OVERHEAD * (tf32_flops + fp32_flops) / fp32_rate
    tf32_rate = 2 * size**3 / _shortest_time(lambda: ops.matmul_tf32(matrix, matrix))
    pinned = torch.empty(size, size, pin_memory=True)
    transfer_rate = pinned.nbytes / _shortest_time(lambda: upload(pinned, device))
    return TIME_OVERHEAD * (tf32_flops / tf32_rate + fp32_flops / fp32_rate) + needs.transfer_bytes / transfer_rate


def _shortest_time(make_matrix: Callable[[], torch.Tensor]) -> float:
    times: list[float] = []
    while sum(times) < PROBE_SECONDS or len(times) < 3:
        started = time.perf_counter()
        # Reading a value waits for the device.
        make_matrix()[0, 0].item()
        times.append(time.perf_counter() - started)
    return min(times)
