"""Bounds every site of a model for every prompt, by running its own forward on one bounded token."""

import sys
from functools import partial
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
from quantgate.model.structure.skeleton import join, leaf_of, parent_of
from quantgate.validate.checks.kernel_overflow import Kernel, KernelChoice, sum_bounds
from quantgate.validate.proof.bounds import BEFORE, INDEXED, LATENT_QUERIES, SCORES, STATE, Bounds
from quantgate.validate.proof.choices import Indexing, Routing, any_scores, bound_experts, bound_one_of_all, within
from quantgate.validate.proof.forms import Unbounded, rounded
from quantgate.validate.proof.modules import (
    QUANTIZED_GROWTH,
    BoundedLinear,
    bound_attention,
    bound_latent_queries,
    bound_norm,
    bound_scores,
    is_norm_module,
)
from quantgate.validate.proof.positions import AnyPast, any_position, bound_rotation
from quantgate.validate.proof.recurrent import replacing_loops
from quantgate.validate.proof.values import Bounded
from quantgate.validate.settings import GateSettings

BOUNDING_ATTENTION = "quantgate_bounds"
ROTARY_ARGUMENT = "position_embeddings"
INDEXER, LATENT_EXPANSION = "indexer", "kv_b_proj"


def _replace_forward(module: nn.Module, forward: Any) -> None:
    """Replace a module's forward, and leave its hooks in place."""
    vars(module)["forward"] = forward


def _bound_norms(model: nn.Module) -> None:
    for module in filter(is_norm_module, model.modules()):
        _replace_forward(module, partial(bound_norm, module, module.forward))


class Prover:
    """Bounds each site of a model. The bounds are on the host, and the weights on `device`."""

    def __init__(self, model: StoredModel, settings: GateSettings, device: torch.device, advance: Advance) -> None:
        self.model, self.settings, self.device, self.advance = model, settings, device, advance
        self.spec, self.bounds = model.spec, Bounds()
        self._module, self._kernels = self.spec.embedding, KernelChoice(model, settings)
        self._running: Block | None = None

    def run(self) -> Bounds:
        def on_state(state: Tensor) -> None:
            self._report(Site(self._module, STATE), state)

        code = sys.modules[type(self.spec.skeleton.blocks[0]).__module__]
        try:
            with replacing_loops(code, self.spec.context, on_state):
                self._run()
        except Unbounded as reason:
            self.bounds.obstacle = self._module, str(reason)
        finally:
            # transformers' registry would keep this prover alive, and a block with it.
            attention.register(BOUNDING_ATTENTION, attention.attend)
        return self.bounds

    def _run(self) -> None:
        from transformers.masking_utils import eager_mask

        spec = self.spec
        is_own = spec.batching.attention != attention.IMPLEMENTATION
        # Sparse attention cannot run through our function, but any choice of keys has the same bound.
        if is_own and not (spec.family and spec.skeleton.has_attention_interface):
            raise Unbounded("it has no attention, or one of its own")
        # One token stands for all only if the code does not look at the length, which packing tests.
        if not (spec.family or spec.batching.packed):
            raise Unbounded("its blocks may depend on the length of the prompt")
        attention.register(BOUNDING_ATTENTION, self._attend, eager_mask if is_own else attention.Mask)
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
            # The model runs once more, on no token.
            for linear in linears.values():
                _replace_forward(linear, lambda x, outputs=linear.stored.shape[1]: x.new_zeros(*x.shape[:-1], outputs))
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
        if values.unreported > values.magnitude.max():
            self.bounds.add(Site(site.module, BEFORE + site.kind), torch.tensor([values.unreported]))
        self.bounds.add(site, values.magnitude.flatten())
        values.unreported = 0

    def _pass_block(self, chunk: Chunk, index: int, block: Block) -> Tensor:
        if index == 0:
            self._report(Site(self.spec.embedding, OUTPUT), chunk.hidden)
        arguments = chunk.calls[index].kwargs
        if arguments.get(ROTARY_ARGUMENT) is not None:
            arguments[ROTARY_ARGUMENT] = bound_rotation(arguments[ROTARY_ARGUMENT])
        if (positions := arguments.get("position_ids")) is not None:
            arguments["position_ids"] = any_position(positions, self.spec.context)
        self._running = block
        output = chunk.call(index, block.module, chunk.hidden)
        self._running = None
        self.advance(1)
        return output

    def _attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any) -> Any:
        assert self._running
        block, rounds_cache = self._running, bool(self.model.kv_cache)
        name = self._name(block, next(path for path, other in block.module.named_modules() if other is module))
        key = key * QUANTIZED_GROWTH if rounds_cache else key
        self._report(Site(name, ROTATED_QUERIES), query)
        self._report(Site(name, ROTATED_KEYS), key)
        if self.spec.skeleton.defaults_to_eager:
            self.bounds.add(Site(name, SCORES), bound_scores(query, key, options.get("scaling") or 1))
        if isinstance(expansion := getattr(module, LATENT_EXPANSION, None), BoundedLinear):
            self.bounds.add(Site(name, LATENT_QUERIES), bound_latent_queries(query, expansion, value.shape[-1]))
        return bound_attention(query, key, value, rounds_cache), None

    def _name(self, block: Block, path: str) -> str:
        return self.spec.names.saved_module(join(self.spec.skeleton.block_path(block.index), path))

    def _block(self, index: int) -> Block:
        self._module = self.spec.block_name(index)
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
        for path, module in block.module.named_modules():
            if leaf_of(path) == INDEXER:
                indexing = Indexing(partial(self._report, Site(self._name(block, path), INDEXED)))
                _replace_forward(module, partial(within, indexing, module.forward))
            elif path in block.layout.attentions and not self.spec.batching.packed:
                module.register_forward_pre_hook(AnyPast(self.spec.context).hand_to, with_kwargs=True)
        return block

    def _report_parts(self, name: str, linear: Any, *unused: Any) -> None:
        if linear.any_part is not None:
            self.bounds.add(Site(name, PARTIAL_SUM), linear.any_part)

    def _watch_kernels(self, name: str, linear: Any) -> None:
        def bound_sums(kernel: Kernel, module: nn.Module, args: tuple[Any, ...]) -> None:
            if isinstance(args[0], Bounded) and isinstance(linear.stored, PackedWeight):
                sums = sum_bounds(upload(args[0].magnitude.flatten(), self.device), linear.stored)
                self.bounds.kernel_sums[kernel, name] = rounded(sums.cpu(), 8)

        if kernel := self._kernels.reached(name):
            linear.register_forward_pre_hook(partial(bound_sums, kernel))

    def _bound_experts(self, block: Block, shape: ExpertsShape) -> None:
        if not shape.scores:
            raise Unbounded("it has experts, and no router that can be told from the rest")
        router, experts, call = block.find(shape.scores.module), block.experts[shape.name], block.find(shape.path)
        report, route = partial(self._report, shape.scores.site.within(block.prefix)), router.forward
        if isinstance(router, BoundedLinear):
            _replace_forward(router, lambda x: any_scores(report, route(x)))
        else:
            _replace_forward(router, partial(within, Routing(report, self.device), route))
        _replace_forward(experts, partial(bound_experts, experts))
        if shape.form.takes_all_tokens:
            _replace_forward(call, partial(bound_one_of_all, experts))


def prove(model: StoredModel, settings: GateSettings, device: torch.device, progress: Progress) -> Bounds:
    with progress.stage("Bounding every prompt", model.spec.num_layers) as advance:
        bounds = Prover(model, settings, device, advance).run()
    release_memory()
    return bounds
