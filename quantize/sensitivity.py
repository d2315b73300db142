"""Measures, in one backward pass through the source, how much the model's KL depends on each linear's error."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quantgate.calibrate.data import Samples
from quantgate.calibrate.statistics import InputStatistics
from quantgate.core.device import release_memory, upload
from quantgate.core.distributed import DistContext
from quantgate.core.progress import Progress
from quantgate.model.run.block import Block
from quantgate.model.run.gradients import LOSS_TOKENS, backpropagate
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.spec import ModelSpec
from quantgate.quantize.output_hessians import HessianFiles, coupled_outputs, input_groups, output_count, output_hessian
from quantgate.quantize.plan import SchemePlan
from quantgate.quantize.prediction import Moments, Predictor
from quantgate.quantize.settings import QuantizeSettings


class FisherNoise:
    """Gives a loss whose gradient is noise, with the Hessian of KL by the logits as its covariance: diag(p) − p·pᵀ.

    That has lighter tails than the gradient for a sampled token. `numbers` gives each token its number among those of
    all ranks, so that it gets the same noise however many there are.
    """

    def __init__(self, numbers: Tensor, vocabulary: int, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)
        signs = 2 * torch.randint(2, (LOSS_TOKENS, vocabulary), generator=generator, dtype=torch.int8) - 1
        # Tokens that share a row of signs each turn it their own way, so that their noise is not correlated.
        turns = 2.0 * torch.randint(2, (int(numbers.max()) + 1 if len(numbers) else 0,), generator=generator) - 1
        self._signs, self._rows, self._turns = upload(signs, device), numbers % LOSS_TOKENS, turns[numbers, None]

    def __call__(self, rows: Tensor, logits: Tensor) -> Tensor:
        signs = self._signs[upload(self._rows[rows], logits.device), : logits.shape[1]]
        p = logits.detach().softmax(-1)
        noise = p.sqrt().mul_(signs).mul_(upload(self._turns[rows], logits.device))
        return torch.dot(logits.flatten(), noise.addcmul_(p, noise.sum(-1, keepdim=True), value=-1).flatten())


class _Taps:
    """Hands on the gradients at the outputs of some modules that share an input, side by side.

    An output that no gradient reaches, such as an indexer's, gets zeros. `widths` has the outputs of each module.
    """

    def __init__(
        self, modules: Sequence[nn.Module], widths: Sequence[int], on_gradient: Callable[[Tensor, Tensor], None]
    ) -> None:
        self._widths, self._on_gradient = widths, on_gradient
        self._arrived: dict[int, tuple[Tensor, Tensor]] = {}
        for number, module in enumerate(modules):
            module.register_forward_hook(partial(self._tap, number))

    def _tap(self, number: int, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        self.flush()
        if output.requires_grad:
            # A copy, since a hook on a view misses the gradient if the model changes that view in place.
            output = output.clone()
            output.register_hook(partial(self._arrive, number, args[0].detach()))
        return output

    def _arrive(self, number: int, x: Tensor, gradient: Tensor) -> None:
        self._arrived[number] = x.reshape(-1, x.shape[-1]), gradient.reshape(-1, gradient.shape[-1])
        if len(self._arrived) == len(self._widths):
            self.flush()

    def flush(self) -> None:
        if arrived := self._arrived:
            x, self._arrived = next(iter(arrived.values()))[0], {}
            parts = [
                arrived[at][1] if at in arrived else x.new_zeros(len(x), width) for at, width in enumerate(self._widths)
            ]
            self._on_gradient(x, parts[0] if len(parts) == 1 else torch.cat(parts, dim=1))


def _add_gradient(statistics: InputStatistics, x: Tensor, gradient: Tensor) -> None:
    statistics.add(gradient)


class _BlockSums:
    """Sums one block's output Hessians for the modules in `coupled`, and its `Moments` for those in `predicted`."""

    def __init__(self, block: Block, coupled: Container[str], predicted: Container[str], device: torch.device) -> None:
        self._block, self._taps, layout = block, list[_Taps](), block.layout
        self._outputs: dict[str, InputStatistics] = {}
        self.moments: dict[tuple[str, ...], Moments] = {}
        for key, names in coupled_outputs(layout).items():
            if any(f"{block.prefix}.{name}" in coupled for name in names):
                size = output_count(layout, key)
                self._outputs[key] = InputStatistics([f"the gradient at {block.prefix}.{key}"], size, device)
                add = partial(_add_gradient, self._outputs[key])
                self._taps.append(
                    _Taps([block.experts[key]], [size], add) if key in block.experts else self._tap(names, add)
                )
        for names in input_groups(layout):
            if any(f"{block.prefix}.{name}" in predicted for name in names):
                first, outputs = layout.linears[names[0]], sum(layout.linears[name].outputs for name in names)
                module, is_whole = f"{block.prefix}.{first.name}", first.expert is None
                self.moments[names] = Moments(module, first.inputs, outputs, device, is_whole)
                self._taps.append(self._tap(names, self.moments[names].add))

    def _tap(self, names: tuple[str, ...], on_gradient: Callable[[Tensor, Tensor], None]) -> _Taps:
        linears, shapes = self._block.linears, self._block.layout.linears
        return _Taps([linears[name] for name in names], [shapes[name].outputs for name in names], on_gradient)

    def finish(self, world: DistContext) -> dict[str, Tensor]:
        """Return the output Hessians, of all ranks."""
        for taps in self._taps:
            taps.flush()
        return {key: statistics.finish(world)[0][0] for key, statistics in self._outputs.items()}


def measure_sensitivity(
    source: StoredModel,
    sequences: list[list[int]],
    plan: SchemePlan,
    hessians: HessianFiles | None,
    predictor: Predictor | None,
    folder: Path,
    world: DistContext,
    progress: Progress,
) -> None:
    """Fill `hessians` for effort=max, and `predictor` for `fit`. Ranks share the sequences, and scratch in `folder`."""
    spec, device, tokens = source.spec, world.device, sum(map(len, sequences))
    runner = Runner(source, torch.float32, device, editable=True, tf32=True)
    folder.mkdir(parents=True, exist_ok=True)
    numbers = torch.arange(tokens).split(list(map(len, sequences)))[world.rank :: world.size]
    noise = FisherNoise(torch.cat([torch.arange(0), *numbers]), spec.skeleton.vocabulary, device)
    head = None
    if predictor and spec.head in plan.options:
        inputs, outputs = runner.head.dense().shape
        head = Moments(spec.head, inputs, outputs, device, is_whole=True)
        _Taps([runner.head], [outputs], head.add)

    @contextmanager
    def watch(block: Block) -> Iterator[None]:
        sums = _BlockSums(block, plan.schemes if hessians else (), plan.options if predictor else (), device)
        yield
        found = sums.finish(world)
        if hessians:
            hessians.save(block.index, found)
        if predictor:
            coupled = {name: output_hessian(block, name, matrix, tokens) for name, matrix in found.items()}
            predictor.add_block(block, sums.moments, coupled)
        advance(1)

    with progress.stage("Measuring the gradients", spec.num_layers) as advance:
        backward = backpropagate(runner, sequences[world.rank :: world.size], noise, watch, folder)
        if predictor and head:
            predictor.add_head(source.dense(spec.head, device), head)
        if predictor and spec.embedding in plan.options:
            predictor.add_embedding(backward.embedded, backward.gradients)
    release_memory()


def gradient_sequences(sequences: list[list[int]], settings: QuantizeSettings, spec: ModelSpec) -> list[list[int]]:
    """Return those of the calibration sequences that the backward pass takes."""
    return Samples(sequences).thinned(settings.gradient_tokens(spec.hidden_size)).sequences if sequences else []
