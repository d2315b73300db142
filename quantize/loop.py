"""The one loop: read a block, quantize it on the output of those before it, write it, forget it."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from quantgate.calibrate.statistics import InputStatistics, token_weights
from quantgate.checkpoint.formats import CODECS
from quantgate.checkpoint.packed import PackedWeight
from quantgate.checkpoint.tensors import ShardWriter
from quantgate.errors import BadInput, RunFailed
from quantgate.kernels import ops
from quantgate.model.decoder import Decoder
from quantgate.model.device import free_memory
from quantgate.model.stored import StoredModel
from quantgate.progress import Progress
from quantgate.quantize.awq import clip_and_round
from quantgate.quantize.folding import fold_awq_factors
from quantgate.quantize.gptq import solve_gptq
from quantgate.quantize.grid import Solution, round_to_nearest, rounding_error
from quantgate.quantize.hessian import factorize, refit
from quantgate.quantize.settings import QuantizeSettings
from quantgate.quantize.streams import OpenBranch, Stream, start_streams

# In rounding errors. Unbounded, a quiet module would be rewritten to cancel the errors of loud ones.
REFIT_REACH = 3.0


@dataclass
class SolverLog:
    """Where the solver departed from the recipe: the damping that it needed, by module."""

    raised_damping: dict[str, float] = field(default_factory=dict)


def require_finite_weights(source: StoredModel) -> None:
    """One pass over the files now, rather than a surprise in the last block."""
    for name in source.specs:
        if name in source.tensors and not source.tensors.load(name).abs().amax().isfinite():
            raise BadInput(f"The source model is damaged: {name} holds NaN or infinity.")


def quantize_model(
    source: StoredModel,
    sequences: list[list[int]],
    settings: QuantizeSettings,
    folder: Path,
    device: torch.device,
    progress: Progress,
) -> SolverLog:
    """Write the quantized tensors and their index into `folder`."""
    architecture = source.architecture
    follow_source = settings.effort == "full"
    streams = list(start_streams(Decoder(source, torch.float32, device), sequences, follow_source))
    solver = BlockSolver(Decoder(source, torch.float32, device), streams, settings)
    writer = ShardWriter(folder, architecture.depth + 1)
    with progress.stage(f"Quantizing with {settings.method.upper()}", architecture.depth) as advance:
        for index in range(architecture.depth):
            writer.write(solver.quantize_block(index))
            advance(1)
    outer = [name for name in architecture.outer_tensors() if name in source.tensors]
    writer.write({name: source.tensors.load(name) for name in outer})
    writer.write_index()
    return solver.log


class BlockSolver:
    def __init__(self, decoder: Decoder, streams: list[Stream], settings: QuantizeSettings) -> None:
        self.decoder, self.source, self.device = decoder, decoder.model, decoder.device
        self.streams, self.settings, self.scheme = streams, settings, settings.scheme
        self.log = SolverLog()

    def quantize_block(self, index: int) -> dict[str, Tensor]:
        """Return the block's tensors as they are to be stored, and move the streams past it."""
        architecture = self.source.architecture
        block, prefix = self.decoder.block(index), architecture.block_name(index)
        tensors: dict[str, Tensor] = {}
        for branch in architecture.family.branches:
            opened = OpenBranch(block, prefix, branch, self.device)
            dtype = self.source.tensors.load(f"{prefix}.{branch.norm}.weight").dtype
            if self.settings.method == "awq":
                fold_awq_factors(opened, self.streams, architecture, self.scheme, dtype)
            for name, packed in (self._quantize_readers(opened) | self._quantize_writer(opened)).items():
                encoded = CODECS[self.scheme.format].encode(packed, self.scheme, dtype)
                if (bias := opened.linears[name].bias) is not None:
                    encoded["bias"] = bias.to(dtype)
                tensors |= {f"{prefix}.{name}.{suffix}": tensor for suffix, tensor in encoded.items()}
        for name, tensor in block.state_dict().items():
            tensors[f"{prefix}.{name}"] = tensor.to(self.source.tensors.load(f"{prefix}.{name}").dtype)
        return tensors

    def _quantize_readers(self, opened: OpenBranch) -> dict[str, PackedWeight]:
        """They share an input, and so one Hessian and one solve."""
        names = opened.branch.readers
        weight = torch.cat([opened.linears[name].dense() for name in names], dim=1)
        statistics = self._statistics(opened, names[0], len(weight))
        for stream in self.streams:
            normed, shortfall = opened.read(stream.chunk.hidden), None
            if stream.source is not None:
                # The source stream passes the whole branch now, while its weights are the source's.
                source_normed = opened.read(stream.source)
                shortfall = source_normed - normed
                stream.source = opened.write(stream.source, opened.mix(source_normed, stream.chunk)).cpu()
            if statistics:
                statistics.add(normed, shortfall)
        if statistics and statistics.cross is not None:
            statistics.cross = ops.matmul(statistics.cross, weight)
        return self._install(opened, names, self._solve(weight, statistics))

    def _quantize_writer(self, opened: OpenBranch) -> dict[str, PackedWeight]:
        """Aim at the source's residual stream, so that the writer also makes up for earlier errors."""
        name, weight = opened.branch.writer, opened.writer.dense()
        statistics = self._statistics(opened, name, len(weight))
        kept: dict[int, Tensor] = {}
        room = free_memory(self.device) // 8
        for number, stream in enumerate(self.streams):
            inner = opened.mix(opened.read(stream.chunk.hidden), stream.chunk)
            reached = opened.write(stream.chunk.hidden, inner)[0]
            target = reached if stream.source is None else stream.source[0].to(self.device)
            if statistics:
                statistics.add(inner, None if stream.source is None else target - reached, token_weights(target))
            if (room := room - inner.nbytes) > 0:
                kept[number] = inner
        packed = self._install(opened, (name,), self._solve(weight, statistics))
        for number, stream in enumerate(self.streams):
            chunk = stream.chunk
            inner = kept.pop(number) if number in kept else opened.mix(opened.read(chunk.hidden), chunk)
            chunk.hidden = opened.write(chunk.hidden, inner).cpu()
        return packed

    def _statistics(self, opened: OpenBranch, name: str, inputs: int) -> InputStatistics | None:
        return InputStatistics(f"{opened.prefix}.{name}", inputs, self.device) if self.streams else None

    def _solve(self, weight: Tensor, statistics: InputStatistics | None) -> Solution:
        settings = self.settings
        if settings.method == "rtn" or statistics is None:
            return round_to_nearest(weight, self.scheme)
        hessian = statistics.hessian()
        if settings.method == "awq" and statistics.cross is None:
            return clip_and_round(weight, hessian, self.scheme)
        try:
            factor = factorize(hessian, settings.damp, settings.desc_act)
        except RunFailed as error:
            raise RunFailed(f"{statistics.module}: {error}.") from error
        if factor.damp != settings.damp:
            self.log.raised_damping[statistics.module] = factor.damp
        if statistics.cross is not None:
            weight = refit(weight, factor, statistics.cross, REFIT_REACH * rounding_error(weight, self.scheme))
        if settings.method == "awq":
            return clip_and_round(weight, hessian, self.scheme)
        return solve_gptq(weight, factor, self.scheme, settings.static_groups)

    def _install(self, opened: OpenBranch, names: tuple[str, ...], solution: Solution) -> dict[str, PackedWeight]:
        """Pack each linear's share of the solution, and run on the rounded weights from here on."""
        packed, start = {}, 0
        for name in names:
            linear = opened.linears[name]
            own = solution.outputs(slice(start, start := start + linear.weight.shape[1]))
            if not own.scales.half().isfinite().all():
                raise BadInput(f"{opened.prefix}.{name}.weight is too large for its scales to fit in fp16.")
            packed[name] = PackedWeight.from_codes(*own, self.scheme.bits)
            linear.weight = packed[name].dequantize()
        return packed
