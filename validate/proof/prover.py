"""Bounds every site of a model for every prompt, by running its own forward on one bounded token."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from quantgate.checkpoint.packed import PackedWeight
from quantgate.core.device import HOST, release_memory, upload
from quantgate.core.progress import Advance, Progress
from quantgate.model.run import attention
from quantgate.model.run.attention import Span
from quantgate.model.run.block import Block, load_block
from quantgate.model.run.hooks import tap_block
from quantgate.model.run.quantizers import Quantizer, input_quantizer
from quantgate.model.run.replay import BlockReplay, Chunk
from quantgate.model.run.runner import load_tensor
from quantgate.model.run.stream import BlockStream
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.layout import OUTPUT, PARTIAL_SUM, ROTATED_KEYS, ROTATED_QUERIES, ExpertsShape, Site
from quantgate.model.structure.sharding import ONLY_RANK
from quantgate.model.structure.skeleton import leaf_of, parent_of
from quantgate.validate.checks.kernel_overflow import Kernel, KernelChoice, sum_bounds
from quantgate.validate.checks.ranges import RangeProfile
from quantgate.validate.limits import FP16_MAX
from quantgate.validate.proof.modules import (
    QUANTIZED_GROWTH,
    BoundedLinear,
    bound_attention,
    bound_experts,
    bound_norm,
    bound_scores,
    is_norm_module,
)
from quantgate.validate.proof.values import Bounded, Unbounded, rounded
from quantgate.validate.settings import GateSettings

BOUNDING_ATTENTION = "quantgate_bounds"
ROTARY_ARGUMENT = "position_embeddings"
SCORES = "product of queries and keys"


@dataclass
class Bounds:
    # Each channel's, by site in order of execution. A linear's holds for any part of its sum, unless that has a site.
    channels: dict[Site, Tensor] = field(default_factory=dict)
    # By kernel and module, for the sums that each input enters.
    kernel_sums: dict[tuple[Kernel, str], Tensor] = field(default_factory=dict)
    # Where bounding stopped, and why.
    obstacle: tuple[str, str] | None = None

    @property
    def proved(self) -> bool:
        return not self.obstacle and all(bound <= FP16_MAX for bound in self.peaks.values())

    def profile(self, model: StoredModel) -> RangeProfile:
        sums: dict[str, Tensor] = {}
        for (_, module), bounds in self.kernel_sums.items():
            sums[module] = bounds.maximum(sums.get(module, bounds))
        return RangeProfile(model, self.peaks, self.channels, sums, torch.inf)

    @cached_property
    def peaks(self) -> dict[Site, float]:
        sums = {kernel.site(module): sums for (kernel, module), sums in self.kernel_sums.items()}
        return {site: float(bounds.max()) for site, bounds in (self.channels | sums).items()}


def _attend(
    rounds_cache: bool, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any
) -> Any:
    attention.report_rotated(module, query, key * QUANTIZED_GROWTH if rounds_cache else key)
    return bound_attention(query, key, value, rounds_cache), None


def _replace_forward(module: nn.Module, forward: Any) -> None:
    """Replace a module's forward, and leave its hooks in place."""
    vars(module)["forward"] = forward


def _bound_norms(model: nn.Module) -> None:
    for module in filter(is_norm_module, model.modules()):
        _replace_forward(module, partial(bound_norm, module.forward, getattr(module, "weight", None)))


def _bound_rotation(tables: Any) -> tuple[Tensor, Tensor]:
    """At position 0, the cosines show the factor that both tables have at every position."""
    if not (isinstance(tables, tuple) and len(tables) == 2 and not tables[1].any()):
        raise Unbounded("its position embeddings are no plain rotation")
    bound = Bounded.of(rounded(tables[0].abs().max(), 2).expand(tables[0].shape).contiguous())
    bound.unreported = 0
    return bound, bound


class Prover:
    """Bounds each site of a model. The bounds are on the host, and the weights on `device`."""

    def __init__(self, model: StoredModel, settings: GateSettings, device: torch.device, advance: Advance) -> None:
        self.model, self.settings, self.device, self.advance = model, settings, device, advance
        self.spec, self.bounds = model.spec, Bounds()
        self._module, self._kernels = self.spec.embedding, KernelChoice(model, settings)

    def run(self) -> Bounds:
        try:
            self._run()
        except Unbounded as reason:
            self.bounds.obstacle = self._module, str(reason)
        return self.bounds

    def _run(self) -> None:
        spec = self.spec
        if spec.batching.attention != attention.IMPLEMENTATION:
            raise Unbounded("it has no attention, or one of its own")
        # One token stands for all only if the code does not look at the length, which packing tests.
        if not (spec.family or spec.batching.packed):
            raise Unbounded("its blocks may depend on the length of the prompt")
        attention.register(BOUNDING_ATTENTION, partial(_attend, bool(self.model.kv_cache)))
        names = {path: name for name, (path, _) in spec.outer_linears.items()}
        linears = {path: self._linear(name) for path, name in names.items() if name != spec.head}
        batching = spec.batching._replace(attention=BOUNDING_ATTENTION)
        replay = BlockReplay(
            spec.skeleton, batching, spec.result_forms, {}, torch.float32, HOST, self._load, self._rows, linears
        )
        _bound_norms(replay.outer_model)
        stream = BlockStream(spec.num_layers, self._block, partial(self.model.prefetching, self.device))
        final = replay([Span(1)], torch.zeros(1, 1, dtype=torch.long), stream.passing(self._pass_block))
        self._report(spec.final_site, final)
        self._module = spec.head
        logits = self._linear(spec.head)(final)
        self._report(Site(spec.head, OUTPUT), logits)
        if spec.finishes_logits:
            self._report(Site(spec.head, OUTPUT), replay.finish_logits(logits))

    def _linear(self, name: str) -> BoundedLinear:
        linear = self._make(name, self.model.weight(name, self.device), self.model.bias(name))
        self._watch_kernels(name, linear)
        return linear

    def _make(self, name: str, weight: Tensor | PackedWeight, bias: Tensor | None) -> BoundedLinear:
        return BoundedLinear(weight, bias, bool(input_quantizer(self.model, name)))

    def _require_shared_rounding(self, block: Block) -> None:
        """The bound on gate times up takes both to read the same vector."""
        by_group: dict[str, Quantizer | None] = {}
        for name, shape in block.layout.linears.items():
            quantizer = input_quantizer(self.model, f"{block.prefix}.{name}")
            if not shape.is_router and by_group.setdefault(shape.group, quantizer) != quantizer:
                raise Unbounded("linears that share an input quantize it differently")

    def _load(self, path: str, template: Tensor) -> Tensor:
        tensor = load_tensor(self.model, torch.float32, HOST, path, template)
        owner = self.spec.skeleton.model.get_submodule(parent_of(path))
        is_table = isinstance(owner, nn.Embedding) and leaf_of(path) == "weight"
        return Bounded.of(rounded(tensor.abs())) if is_table else tensor

    def _rows(self, path: str, tokens: Tensor) -> Tensor:
        table = self.model.tensor(self.spec.names.saved(f"{path}.weight"))
        return Bounded.of(rounded(torch.maximum(table.amax(0), -table.amin(0)).float())[None])

    def _report(self, site: Site, values: Tensor, is_linear: bool = False) -> None:
        if not isinstance(values, Bounded):
            raise Unbounded(f"{site.describe()} comes from elsewhere")
        channels, bounds = self.bounds.channels, values.magnitude.flatten()
        if values.unreported > bounds.max():
            channels[Site(site.module, f"value before the {site.kind}")] = torch.tensor([values.unreported])
        channels[site] = torch.cat([channels[site], bounds]) if site in channels else bounds
        values.unreported = 0

    def _pass_block(self, chunk: Chunk, index: int, block: Block) -> Tensor:
        if index == 0:
            self._report(Site(self.spec.embedding, OUTPUT), chunk.hidden)
        arguments = chunk.calls[index].kwargs
        if arguments.get(ROTARY_ARGUMENT) is not None:
            arguments[ROTARY_ARGUMENT] = _bound_rotation(arguments[ROTARY_ARGUMENT])
        output = chunk.call(index, block.module, chunk.hidden, partial(self._on_rotated, block))
        self.advance(1)
        return output

    def _on_rotated(self, block: Block, module: nn.Module, queries: Tensor, keys: Tensor) -> None:
        for kind, values in ((ROTATED_QUERIES, queries), (ROTATED_KEYS, keys)):
            self._report(Site(block.attention_name(module), kind), values)
        if self.spec.skeleton.defaults_to_eager:
            self.bounds.channels[Site(block.attention_name(module), SCORES)] = bound_scores(queries, keys)

    def _block(self, index: int) -> Block:
        self._module = self.spec.block_name(index)
        if index in self.spec.dependent_blocks:
            raise Unbounded("it reads more of earlier blocks than the residual stream")
        block = load_block(self.model, index, ONLY_RANK, self.device, self._make, self._load)
        self._require_shared_rounding(block)
        _bound_norms(block.module)
        for name, linear in block.linears.items():
            shape = block.layout.linears[name]
            if shape.split == "rowwise":
                vars(linear)["ranks"] = max(self.settings.tp)
            linear.register_forward_hook(partial(self._report_parts, f"{block.prefix}.{name}"))
            if shape.expert is None:
                self._watch_kernels(f"{block.prefix}.{name}", linear)
        scores = [experts.scores for experts in block.layout.experts]
        tap_block(block, [tap for tap in block.layout.taps if tap not in scores], self._report)
        for experts in block.layout.experts:
            self._bound_experts(block, experts)
        return block

    def _report_parts(self, name: str, linear: Any, *unused: Any) -> None:
        if linear.any_part is not None:
            self.bounds.channels[Site(name, PARTIAL_SUM)] = linear.any_part

    def _watch_kernels(self, name: str, linear: Any) -> None:
        def bound_sums(kernel: Kernel, module: nn.Module, args: tuple[Any, ...]) -> None:
            if isinstance(args[0], Bounded) and isinstance(linear.stored, PackedWeight):
                sums = sum_bounds(upload(args[0].magnitude.flatten(), self.device), linear.stored)
                self.bounds.kernel_sums[kernel, name] = rounded(sums.cpu(), 8)

        if kernel := self._kernels.reached(name):
            linear.register_forward_pre_hook(partial(bound_sums, kernel))

    def _bound_experts(self, block: Block, shape: ExpertsShape) -> None:
        """The router runs on zeros, since the bound holds for any choice."""
        family, scores = self.spec.family, shape.scores
        if not (family and family.routing_total and scores):
            raise Unbounded("no entry says what its routing weights add up to")
        router, experts = block.find(scores.module), block.experts[shape.name]
        total = family.routing_total(self.spec.text_config)
        _replace_forward(experts, partial(bound_experts, experts, total))
        if isinstance(router, BoundedLinear):
            logits, route = router.forward, lambda x: torch.zeros(*x.shape[:-1], shape.form.count)
        else:
            weight, bias = (f"{scores.site.module}.{part}" for part in ("weight", "bias"))
            offsets = block.tensor(bias) if bias in block.layout.tensors else None
            logits, route = BoundedLinear(upload(block.tensor(weight), self.device).T, offsets), router.forward

        def forward(x: Tensor) -> Any:
            self._report(scores.site.within(block.prefix), logits(x))
            return route(torch.zeros(x.shape))

        _replace_forward(router, forward)


def prove(model: StoredModel, settings: GateSettings, device: torch.device, progress: Progress) -> Bounds:
    with progress.stage("Bounding every prompt", model.spec.num_layers) as advance:
        bounds = Prover(model, settings, device, advance).run()
    release_memory()
    return bounds
