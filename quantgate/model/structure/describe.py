"""Makes a block's layout from its trace, transformers' names for the files, and the family's entry if there is one."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from quantgate.model.run.experts import ExpertsForm, Stack, activation_of, experts_form
from quantgate.model.run.linear import is_conv1d
from quantgate.model.structure import families
from quantgate.model.structure.families import Family
from quantgate.model.structure.layout import (
    ATTENTION_RESULT,
    INPUT,
    MLP_INNER,
    OUTPUT,
    RESIDUAL_SUM,
    BlockLayout,
    ExpertsShape,
    Fold,
    HeldTensor,
    LinearShape,
    Site,
    Tap,
    WeightLocation,
)
from quantgate.model.structure.selfcheck import SAMPLE_TOKENS, MockExperts, MockLinear
from quantgate.model.structure.skeleton import (
    KeyMapping,
    Skeleton,
    is_within,
    join,
    leaf_of,
    parent_of,
    stored_tensors_of,
)
from quantgate.model.structure.tracing import BlockGraph, Heads, ModuleCall, Value, is_norm, norm_offset, unit_path
from quantgate.model.structure.vllm_types import fused_leaf

# A linear with fewer inputs or outputs saves nothing by being packed, and fills no kernel's tile.
SMALLEST_PACKED = 16
# An activation is tried on so many values, to see whether a factor passes through it.
TRIAL_VALUES = 16


def _features(value: Value) -> int | None:
    """Return a value's features for each token, or None unless it is floats with the tokens on its first axis."""
    shape = value.tensor.squeeze().shape or (1,)
    by_token = shape[0] == SAMPLE_TOKENS or (value.tensor.ndim == 2 and shape[0] % SAMPLE_TOKENS == 0)
    return value.tensor.numel() // SAMPLE_TOKENS if by_token and value.tensor.is_floating_point() else None


class BlockDescriber:
    def __init__(
        self, skeleton: Skeleton, names: KeyMapping, family: Family | None, index: int, prefix: str, graph: BlockGraph
    ) -> None:
        self.skeleton, self.names, self.family, self.graph = skeleton, names, family, graph
        self.template, self._path, self._prefix = skeleton.blocks[index], skeleton.block_path(index), f"{prefix}."
        self.linears: dict[str, LinearShape] = {}
        self.experts: list[ExpertsShape] = []
        self.taps: list[Tap] = []
        # The sites of the values seen so far: by identity, and by the memory that any view of one has.
        self._sites: dict[tuple[int, ...], Site] = {}
        self._groups: dict[tuple[int, ...], str] = {}
        self._scores: Tap | None = None
        self._last_written = ""

    def layout(self) -> BlockLayout:
        graph = self.graph
        for starts, call in graph.timeline:
            self._enter(call) if starts else self._leave(call)
        self._settle_splits()
        tensors = self._held_tensors()
        owners = {name.removesuffix(".weight"): held for name, held in tensors.items() if name.endswith(".weight")}
        raw = {name: parent_of(held.path) for name, held in owners.items() if len(held.shape) == 2}
        norms = {name: call for call in graph.calls if is_norm(call) and (name := self._name(call.path)) in owners}
        return BlockLayout(
            linears=self.linears,
            experts=tuple(self.experts),
            tensors=tensors,
            raw_linears=raw,
            norm_offsets={name: norm_offset(call) for name, call in norms.items()},
            attentions={path: (self._name(path), heads) for path, heads in graph.heads.items()},
            taps=tuple(self.taps),
            sublayers=tuple(graph.sublayers),
            residual_sites=tuple(tap.site for tap in self.taps if tap.site.kind == RESIDUAL_SUM),
            folds=(*self._norm_folds(norms, owners, raw), *self._inner_folds()) if self.family else (),
        )

    def _tensor_name(self, path: str) -> str:
        name = self.names.saved(f"{self._path}.{path}")
        if not name.startswith(self._prefix):
            raise NotImplementedError(f"the files keep {path} outside its block")
        return name.removeprefix(self._prefix)

    def _name(self, path: str) -> str:
        return self._tensor_name(f"{path}.weight").removesuffix(".weight")

    def _require_unconverted(self, path: str) -> None:
        if self.names.converter_of(f"{self._path}.{path}"):
            raise NotImplementedError(f"transformers builds {path} from other tensors when it loads")

    def _tap(self, tap: Tap, value: Value) -> Site:
        self.taps.append(tap)
        self._sites[value.identity] = self._sites[value.memory] = tap.site
        return tap.site

    def _enter(self, call: ModuleCall) -> None:
        if not call.input:
            return
        features = _features(call.input)
        if features and call.depth == 1 and any(part.following == call.path for part in self.graph.sublayers):
            self._tap(Tap(Site(self._last_written, RESIDUAL_SUM), call.path, True), call.input)
        if isinstance(call.module, MockExperts):
            self._add_experts(call, call.input)
        elif isinstance(call.module, MockLinear):
            self._add_linear(call.path, call.module, call.input)
        elif features and (call.depth == 0 or is_norm(call)) and call.input.memory not in self._sites:
            if call.depth == 0:
                # The block before has its site.
                self._sites[call.input.memory] = Site("", INPUT)
            else:
                self._tap(Tap(Site(self._name(call.path), INPUT), call.path, True), call.input)

    def _leave(self, call: ModuleCall) -> None:
        if 0 not in call.outputs:
            return
        output, path = call.outputs[0], unit_path(call)
        if call.depth == 0:
            self._tap(Tap(Site(self._last_written, RESIDUAL_SUM), "", False), output)
            return
        name, is_unit = self._name(path), isinstance(call.module, MockLinear)
        is_mixer = call.depth == 1 and any(is_within(unit, path) for unit in self.graph.writers)
        if is_unit and not isinstance(call.module, MockExperts):
            for linear in (linear for linear in self.linears.values() if linear.path == path):
                self._tap(Tap(Site(linear.name, OUTPUT), linear.name, False), output)
        elif (is_unit or is_mixer or is_norm(call)) and _features(output):
            if is_unit or output.memory not in self._sites:
                self._tap(Tap(Site(name, OUTPUT), call.path, False), output)
            else:
                return
        self._note_scores(call, name)
        if path in self.graph.writers or is_mixer:
            self._last_written = self.taps[-1].site.module

    def _note_scores(self, call: ModuleCall, name: str) -> None:
        """A router is the first module with a weight to give each token a number for each of the coming experts."""
        coming = [path for path, unit in self.graph.units.items() if isinstance(unit.module, MockExperts)]
        coming = coming[len(self.experts) :]
        is_linear = isinstance(call.module, MockLinear)
        if self._scores or not coming or not (call.path in self.graph.routers or stored_tensors_of(call.module)):
            return
        count = self._form(coming[0]).count
        for position, value in call.outputs.items():
            if _features(value) == count and not is_norm(call):
                self._scores = Tap(Site(name, OUTPUT), name if is_linear else call.path, False, position)
                self.taps += [] if is_linear else [self._scores]
                return

    def _form(self, path: str) -> ExpertsForm:
        form = experts_form(self.template.get_submodule(path))
        assert form
        return form

    def _add_linear(self, path: str, module: MockLinear, value: Value) -> None:
        self._require_unconverted(f"{path}.weight")
        family, template, name = self.family, self.template.get_submodule(path), self._name(path)
        writes = path in self.graph.writers and module.outputs == self.skeleton.hidden_size
        heads = self.graph.heads.get(parent_of(path))
        parts = family.parts.get(leaf_of(path)) if family else None
        names = [join(parent_of(name), part) for part in parts] if parts else [name]
        sizes = _part_sizes(module.outputs, len(names), heads)
        if writes or value.identity not in self._sites:
            is_mlp = family and family.inner_folds.get("up_proj") == leaf_of(path)
            kind = ATTENTION_RESULT if writes and heads else MLP_INNER if is_mlp else INPUT
            self._tap(Tap(Site(names[0], kind), names[0], True), value)
        whole = WeightLocation.alone(
            name, module.inputs, module.outputs, template.bias is not None, is_conv1d(template)
        )
        # What gives each token one number is the gate of a shared expert.
        is_router = path in self.graph.routers or module.outputs == 1
        is_small = min(module.inputs, module.outputs) < SMALLEST_PACKED
        is_replicated = family and leaf_of(path) in family.replicated
        for part, size, end in zip(names, sizes, accumulate(sizes), strict=True):
            fused = fused_leaf(self.skeleton.model_type, self._prefix + part)
            self.linears[part] = LinearShape(
                name=part,
                path=path,
                inputs=module.inputs,
                outputs=size,
                location=whole._replace(outputs=slice(end - size, end)),
                group=self._groups.setdefault(value.identity, part),
                input_site=self._sites[value.identity],
                writes=writes,
                split="rowwise" if writes and not is_replicated else None,
                heads=heads if writes and heads and module.inputs % heads.query == 0 else None,
                reduced_at=path if writes and not is_replicated else None,
                fused=name if parts else fused and join(parent_of(name), fused),
                is_router=is_router,
                stays_dense=is_router or is_small or bool(family and leaf_of(path) in family.dense),
            )

    def _add_experts(self, call: ModuleCall, value: Value) -> None:
        path = unit_path(call)
        form, name, members = self._form(path), self._name(path), []
        if value.identity not in self._sites:
            self._tap(Tap(Site(name, INPUT), call.path, True), value)
        chosen = call.arguments[1].shape[1]
        if chosen != getattr(self.skeleton.text_config, "num_experts_per_tok", chosen) and not hasattr(
            self.template.get_submodule(path), "has_gate"
        ):
            raise NotImplementedError("its tokens go to several experts, each with another input")
        saved = {stack: self._saved_projections(path, stack) for stack in (form.up, form.down)}
        apart = {stack: self._projection_stacks(path, stack) for stack in saved}
        # Each rank adds a shared expert's result to the routed ones' before the ranks' sums are added.
        block = parent_of(path)
        has_shared = block and any(is_within(unit, block) and unit != path for unit in self.graph.writers)
        has_exit = (
            self.family and self.family.experts_exit and join(block, self.family.experts_exit) in self.graph.units
        )
        reduced_at = block if self.family and has_shared and not has_exit else call.path
        for number in range(form.count):
            linears = [
                self._expert_linear(path, form, stack, turn, f"{name}.{number}.{projection}", number, apart[stack])
                for stack in saved
                for turn, projection in enumerate(saved[stack] or stack.projections)
            ]
            *in_projs, down = linears
            for linear in in_projs:
                site, group = self._sites[value.identity], in_projs[0].name
                self.linears[linear.name] = replace(linear, input_site=site, group=group, split="colwise")
            self.linears[down.name] = replace(
                down, writes=True, split="rowwise", input_is_split=True, reduced_at=reduced_at
            )
            self.taps.append(Tap(down.input_site, down.name, True))
            self.taps += [Tap(Site(linear.name, OUTPUT), linear.name, False) for linear in linears]
            members.append(tuple(linear.name for linear in linears))
        is_stacked = not saved[form.down]
        may_be_swapped = is_stacked and bool(self.names.converter_of(f"{self._path}.{path}.{form.down.name}"))
        self.experts.append(
            ExpertsShape(name, path, form, chosen, tuple(members), self._scores, is_stacked, may_be_swapped)
        )
        self._scores = None

    def _saved_projections(self, path: str, stack: Stack) -> tuple[str, ...]:
        """Return what the files call the parts of a stack, or nothing if they keep it whole."""
        target = f"{self._path}.{path}.{stack.name}"
        converter = self.names.converter_of(target)
        operations = {type(operation).__name__ for operation in converter.operations} if converter else set()
        if not converter or all(getattr(operation, "check_dims", False) for operation in converter.operations):
            return ()
        if self._projection_stacks(path, stack):
            return ()
        found = [re.search(r"\*\\?\.(\w+)\\?\.weight", pattern) for pattern in converter.source_patterns]
        projections = tuple(match[1] for match in found if match)
        name = f"{self._prefix}{self._name(path)}.0.{projections[0]}.weight" if projections else ""
        is_known = operations <= {"MergeModulelist", "Concatenate"} and len(projections) == len(stack.projections)
        if not is_known or self.names.converted(name) != target:
            raise NotImplementedError(f"the files keep {path} in a layout of their own")
        return projections

    def _projection_stacks(self, path: str, stack: Stack) -> list[str]:
        """Return the names in the files, if those keep a stack of its own for each of a stack's projections."""
        target = f"{self._path}.{path}.{stack.name}"
        if not (converter := self.names.converter_of(target)):
            return []
        operations = [(type(operation).__name__, getattr(operation, "dim", None)) for operation in converter.operations]
        names = [pattern.replace("\\", "") for pattern in converter.source_patterns]
        is_known = operations == [("Concatenate", 1)] and len(names) == len(stack.projections)
        return names if is_known and all(self.names.converted(self._prefix + name) == target for name in names) else []

    def _expert_linear(
        self, path: str, form: ExpertsForm, stack: Stack, turn: int, name: str, number: int, apart: list[str]
    ) -> LinearShape:
        count, size = len(stack.projections), stack.outputs
        weight = self._tensor_name(f"{path}.{stack.name}")
        bias = self._tensor_name(f"{path}.{stack.name}_bias") if stack.has_bias else None
        outputs = slice(turn, None, count) if form.interleaved else slice(turn * size, (turn + 1) * size)
        shape = (form.count, count * size, stack.inputs)
        if apart:
            weight, shape, outputs = apart[turn], (form.count, size, stack.inputs), slice(0, size)
        return LinearShape(
            name=name,
            path=path,
            inputs=stack.inputs,
            outputs=size,
            location=WeightLocation.alone(name, stack.inputs, size, stack.has_bias),
            group=name,
            input_site=Site(name, MLP_INNER),
            fused=parent_of(parent_of(name)),
            expert=number,
            stacked=WeightLocation(
                weight.removesuffix(".weight"), weight, bias, shape, outputs, (number,), form.transposed
            ),
            width_key=self.family.width_keys.get("experts") if self.family else None,
        )

    def _settle_splits(self) -> None:
        """With an entry, the linears that feed a rowwise one are split too, so a rank holds only its part of them."""
        reduced_at = {linear.reduced_at for linear in self.linears.values() if linear.expert is not None}
        dense = [linear for linear in self.linears.values() if linear.expert is None]
        for out_proj in (linear for linear in dense if linear.split and self.family):
            owner, heads = parent_of(out_proj.path), out_proj.heads
            leaves = (*families.BY_QUERY_HEADS, *families.BY_KV_HEADS) if heads else families.BY_CHANNELS
            feeding = [linear for linear in dense if parent_of(linear.path) == owner and leaf_of(linear.name) in leaves]
            feeding = [] if heads and self.family and not self.family.splits_heads else feeding
            width_key = self.family.width_keys.get(leaf_of(owner)) if self.family else None
            for linear in feeding:
                by_kv_heads = leaf_of(linear.name) in families.BY_KV_HEADS
                self.linears[linear.name] = replace(
                    linear, split="colwise", heads=heads, by_kv_heads=by_kv_heads, width_key=width_key
                )
            self.linears[out_proj.name] = replace(
                out_proj,
                input_is_split=bool(feeding),
                reduced_at=next((path for path in reduced_at if path and is_within(owner, path)), out_proj.path),
                width_key=width_key,
            )

    def _held_tensors(self) -> dict[str, HeldTensor]:
        tensors = {}
        for owner, module in self.template.named_modules():
            for leaf, tensor in stored_tensors_of(module).items() if owner not in self.graph.units else ():
                self._require_unconverted(path := join(owner, leaf))
                tensors[self._tensor_name(path)] = HeldTensor(path, tuple(tensor.shape), tensor.is_floating_point())
        return tensors

    def _norm_folds(
        self, norms: dict[str, ModuleCall], owners: dict[str, HeldTensor], raw: dict[str, str]
    ) -> Iterator[Fold]:
        for name, norm in norms.items():
            output = norm.outputs[0]
            paths = {
                unit_path(call) for call in self.graph.calls if call.input and call.input.identity == output.identity
            }
            # Llama 4's experts get what their router reads, times its scores.
            paths |= {
                experts.path
                for experts in self.experts
                if experts.form.takes_all_tokens and experts.scores and experts.scores.module in paths
            }
            readers = [
                linear.name
                for linear in self.linears.values()
                if linear.path in paths and not (linear.writes and linear.expert is not None)
            ]
            if readers:
                (channels,), routers = owners[name].shape, (key for key, path in raw.items() if path in paths)
                yield Fold(name, (*readers, *routers), channels, self.linears[readers[0]].inputs, channels)

    def _inner_folds(self) -> Iterator[Fold]:
        assert self.family
        for linear in (linear for linear in self.linears.values() if linear.expert is None):
            owner, leaf = parent_of(linear.name), leaf_of(linear.name)
            if not (out_proj := self.linears.get(join(owner, self.family.inner_folds.get(leaf, "")))):
                continue
            has_no_gate = leaf == "up_proj" and join(owner, "gate_proj") not in self.linears
            power = _power(self.template.get_submodule(join(parent_of(linear.path), "act_fn"))) if has_no_gate else 1
            # Sparse attention is the model's own, so the trace has not seen its heads.
            count = 1 if leaf == "up_proj" else self.skeleton.text_config.num_attention_heads
            heads = out_proj.heads or Heads(count, count, 0)
            size = linear.outputs // heads.kv
            skipped = size - out_proj.inputs // heads.query
            if power:
                yield Fold(linear.name, (out_proj.name,), linear.outputs, out_proj.inputs, size, skipped, power)
        for experts in self.experts:
            activation = activation_of(self.template.get_submodule(experts.path), experts.form)
            gate = [torch.ones(TRIAL_VALUES)] * (len(experts.form.up.projections) - 1)
            if power := _power(partial(activation, *gate)):
                for *_, up, down in experts.linears:
                    size = self.linears[down].inputs
                    yield Fold(up, (down,), size, size, size, power=power)


def _power(activation: Callable[[Tensor], Tensor]) -> int | None:
    """Return the power to which an activation passes on a factor, or None if it does not, as one with a clamp."""
    sizes = torch.logspace(-2, 5, TRIAL_VALUES) * torch.tensor([1, -1]).repeat(TRIAL_VALUES // 2)
    found, plain = activation(2 * sizes), activation(sizes)
    return next((power for power in (1, 2) if torch.allclose(found, 2**power * plain)), None)


def _part_sizes(outputs: int, parts: int, heads: Heads | None) -> list[int]:
    if parts == 3 and heads:
        return [count * heads.size for count in (heads.query, heads.kv, heads.kv)]
    return [outputs // parts] * parts
