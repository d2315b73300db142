"""The one loop: read a block, quantize it on the output of those before it, write it, forget it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantgate.calibrate.statistics import InputStatistics, sink_weights, token_power, token_weights
from quantgate.checkpoint.formats import CODECS
from quantgate.checkpoint.packed import PackedWeight
from quantgate.checkpoint.scheme import Scheme
from quantgate.checkpoint.tensors import ShardWriter
from quantgate.errors import BadInput, RunFailed
from quantgate.kernels import ops
from quantgate.model.decoder import Decoder
from quantgate.model.device import free_memory
from quantgate.model.stored import StoredModel
from quantgate.progress import Progress
from quantgate.quantize.awq import clip_and_round
from quantgate.quantize.folding import fold_awq_factors
from quantgate.quantize.gptq import solve_gptq, solving_order
from quantgate.quantize.grid import SCALE_FACTORS, Solution, round_to_nearest, rounding_error
from quantgate.quantize.hessian import factorize, refit
from quantgate.quantize.schemes import module_schemes
from quantgate.quantize.settings import QuantizeSettings
from quantgate.quantize.streams import OpenBranch, Stream, first_tokens, start_streams

# In rounding errors. Unbounded, a quiet module would be rewritten to cancel the errors of loud ones.
REFIT_REACH = 3.0
# Times inputs per token, which is how much of the Hessian is chance.
SHRINKAGE = 2.5
RANKING_TOKENS = 256


@dataclass
class SolverLog:
    # Where the solver departed from the recipe: the damping that it needed, by module.
    raised_damping: dict[str, float] = field(default_factory=dict)
    added_errors: list[dict[str, Any]] = field(default_factory=list)

    def ranking(self) -> list[dict[str, Any]]:
        total = sum(entry["error"] for entry in self.added_errors) or 1.0
        ranked = sorted(self.added_errors, key=lambda entry: -entry["error"])
        return [entry | {"share": entry["error"] / total} for entry in ranked]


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
        self.streams, self.settings = streams, settings
        self.schemes = module_schemes(settings, self.source.architecture)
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
                fold_awq_factors(opened, self.streams, architecture, self.schemes, dtype)
            packed = self._quantize_readers(opened) | self._quantize_writer(opened)
            for name, linear in opened.linears.items():
                if scheme := self.schemes.get(f"{prefix}.{name}"):
                    encoded = CODECS[scheme.format].encode(packed[name], scheme, dtype)
                else:
                    encoded = {"weight": linear.dense().T.to(dtype)}
                if linear.bias is not None:
                    encoded["bias"] = linear.bias.to(dtype)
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
                lengths = [span.length for span in stream.chunk.spans]
                attends = opened.branch.kind == "attention"
                statistics.add(normed, shortfall, sink_weights(lengths).to(self.device) if attends else None)
        if statistics and statistics.cross is not None:
            statistics.cross = ops.matmul(statistics.cross, weight)
        return self._quantize(opened, names, weight, statistics)

    def _quantize_writer(self, opened: OpenBranch) -> dict[str, PackedWeight]:
        """Aim at the source's residual stream, so that the writer also makes up for earlier errors."""
        name, weight = opened.branch.writer, opened.writer.dense()
        statistics = self._statistics(opened, name, len(weight))
        kept: dict[int, Tensor] = {}
        room = free_memory(self.device) // 8
        for number, stream in enumerate(self.streams):
            inner = opened.mix(opened.read(stream.chunk.hidden), stream.chunk)
            if statistics and stream.source is None:
                statistics.add(inner, None, token_weights(opened.estimated_power(stream.chunk.hidden, inner)))
            elif statistics and stream.source is not None:
                target = stream.source[0].to(self.device)
                missing = target - stream.chunk.hidden[0].to(self.device)
                bias = opened.writer.bias
                statistics.add(inner, missing if bias is None else missing - bias, token_weights(token_power(target)))
            if (room := room - inner.nbytes) > 0:
                kept[number] = inner
        if statistics and statistics.cross is not None:
            # Less what the weights already deliver.
            statistics.cross -= ops.matmul(statistics.hessian(), weight)
        packed = self._quantize(opened, (name,), weight, statistics)
        for number, stream in enumerate(self.streams):
            chunk = stream.chunk
            inner = kept.pop(number) if number in kept else opened.mix(opened.read(chunk.hidden), chunk)
            chunk.hidden = opened.write(chunk.hidden, inner).cpu()
        return packed

    def _statistics(self, opened: OpenBranch, name: str, inputs: int) -> InputStatistics | None:
        module = f"{opened.prefix}.{name}"
        return InputStatistics(module, inputs, self.device) if self.streams and module in self.schemes else None

    def _quantize(
        self, opened: OpenBranch, names: tuple[str, ...], weight: Tensor, statistics: InputStatistics | None
    ) -> dict[str, PackedWeight]:
        """Pack each linear's share of one solve, and run on the rounded weights from here on."""
        scheme = self.schemes.get(f"{opened.prefix}.{names[0]}")
        if scheme is None:
            return {}
        if statistics is None:
            solution = round_to_nearest(weight, scheme, self.settings.signed_scales)
        else:
            weight, solution = self._solve(weight, statistics, scheme)
        packed = {}
        for name, part in opened.outputs(names).items():
            if not solution.scales[:, part].half().isfinite().all():
                raise BadInput(f"{opened.prefix}.{name}.weight is too large for its scales to fit in fp16.")
            packed[name] = PackedWeight.from_codes(*solution.outputs(part), scheme.bits)
        if statistics:
            self._install_and_measure(opened, names, weight, solution.values())
        return packed

    def _solve(self, weight: Tensor, statistics: InputStatistics, scheme: Scheme) -> tuple[Tensor, Solution]:
        """The weights that were rounded, and what became of them."""
        settings, hessian = self.settings, statistics.hessian()
        if settings.method == "awq" and statistics.cross is None:
            return weight, clip_and_round(weight, hessian, scheme, settings.signed_scales)
        energy = hessian.diagonal()
        order = solving_order(energy, scheme) if settings.desc_act else torch.arange(len(energy), device=self.device)
        try:
            factor = factorize(hessian, settings.damp, order, SHRINKAGE * len(weight) / statistics.tokens)
        except RunFailed as error:
            raise RunFailed(f"{statistics.module}: {error}.") from error
        if factor.damp != settings.damp:
            self.log.raised_damping[statistics.module] = factor.damp
        if statistics.cross is not None:
            weight = refit(weight, factor, statistics.cross, REFIT_REACH * rounding_error(weight, scheme))
        if settings.method == "awq":
            return weight, clip_and_round(weight, hessian, scheme, settings.signed_scales)
        return weight, solve_gptq(weight, factor, scheme, settings.signed_scales, SCALE_FACTORS[settings.effort])

    def _install_and_measure(self, opened: OpenBranch, names: tuple[str, ...], exact: Tensor, rounded: Tensor) -> None:
        """Log what the rounding adds to the residual stream, beside each token's own power."""
        sample, streams = first_tokens(self.streams[0].chunk, RANKING_TOKENS), []
        for weight in (exact, rounded):
            opened.install(names, weight)
            streams.append(opened.run(sample))
        error = (streams[1] - streams[0]).square().sum(-1) / streams[0].square().sum(-1).clamp(min=1e-30)
        modules = [f"{opened.prefix}.{name}" for name in names]
        self.log.added_errors.append({"modules": modules, "weights": exact.numel(), "error": float(error.mean())})
