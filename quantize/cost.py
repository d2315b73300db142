"""Estimates the solver's memory and arithmetic, from a model's shapes alone."""

from collections import Counter
from typing import NamedTuple

import torch

from quantgate.checkpoint.numbers import SLAB_WEIGHTS
from quantgate.kernels.ops import PANEL
from quantgate.model.run.replay import CHUNK_TOKENS
from quantgate.model.structure.spec import ModelSpec
from quantgate.quantize.gptq import LONGEST_TRIED_GROUP
from quantgate.quantize.hessian import solve_batch_size
from quantgate.quantize.output_hessians import coupled_outputs, output_count
from quantgate.quantize.settings import QuantizeSettings

# Of the products in XᵀX, those on or above the diagonal's panels.
GRAM_SHARE = 0.55
# For each weight, in trying scales and rounding.
ROUNDING_FLOPS = 200
# In fp32, and as a code that waits to be packed.
BLOCK_BYTES_PER_WEIGHT = 5


class SolveShape(NamedTuple):
    inputs: int
    outputs: int
    # Of all tokens, those that it sees.
    share: float
    is_writer: bool
    # How many like it could be solved together.
    peers: int


def _block_solves(model: ModelSpec, index: int) -> list[SolveShape]:
    outputs: Counter[tuple[str, bool, int, float, int]] = Counter()
    experts = max((stack.form.count for stack in model.layouts[index].experts), default=1)
    for linear in (linear for linear in model.layouts[index].linears.values() if not linear.stays_dense):
        share, peers = (1, 1) if linear.expert is None else (1 / model.sparsity, experts)
        outputs[linear.group, linear.writes, linear.inputs, share, peers] += linear.outputs
    return [
        SolveShape(inputs, count, share, writes, peers) for (_, writes, inputs, share, peers), count in outputs.items()
    ]


class SolverCost:
    def __init__(self, model: ModelSpec, tokens: int, settings: QuantizeSettings, device: torch.device) -> None:
        self.model, self.tokens, self.device = model, tokens, device
        self.streams = 1 if settings.effort == "fast" else 2
        scheme = settings.main_scheme
        is_tried = settings.method == "gptq" and 0 < scheme.group_size <= LONGEST_TRIED_GROUP
        # Beside the residuals, the inputs of one block's experts are kept.
        self.kinds = self.streams + any(layout.experts for layout in model.layouts)
        self._tried_rows = scheme.group_size * len(scheme.numbers.scale_factors(settings.effort)) if is_tried else 0
        self._solves = [solve for index in range(model.num_layers) for solve in _block_solves(model, index)]
        self._widest = max(solve.outputs for solve in self._solves)
        head = SolveShape(model.hidden_size, model.vocabulary, 1, False, 1)
        self._solves += [head] * (settings.may_pack_head and not model.tied)
        self._fits, self.gradient_tokens = bool(settings.fit), min(tokens, settings.gradient_tokens(model.hidden_size))
        # The sizes of the output Hessians, by block.
        self._coupled = [
            [output_count(layout, key) for key in coupled_outputs(layout)] if settings.effort == "max" else []
            for layout in model.layouts
        ]

    @property
    def hessian_bytes(self) -> int:
        """Return the size of the output Hessians on disk."""
        return sum(2 * outputs**2 for block in self._coupled for outputs in block)

    @property
    def spilled_bytes(self) -> int:
        """Return that of the blocks' inputs, which wait for the backward pass."""
        return 4 * self.gradient_tokens * self.model.hidden_features * self.model.num_layers

    @property
    def gradient_peak_bytes(self) -> int:
        """Count a block in fp32, its Hessians and a copy of one, a chunk's graph, and what all tokens keep."""
        model, inputs = self.model, [solve.inputs for solve in _block_solves(self.model, 0) if solve.peers == 1]
        squares = [size**2 for size in (*max(self._coupled, key=sum), *inputs * self._fits)]
        head = 3 * model.vocabulary * model.hidden_size // (1 if self._fits and not model.tied else 3)
        values = max(model.weight_count // model.num_layers + sum(squares) + max(squares, default=0), head)
        tokens = self.gradient_tokens
        return 4 * (values + 3 * tokens * model.hidden_features) + 2 * self.chunk_bytes(tokens) if tokens else 0

    def gradient_flops(self) -> dict[str, float]:
        """Count the backward pass's sums and factorizations, besides its three passes through the blocks."""
        sizes = [outputs for block in self._coupled for outputs in block]
        sizes += [solve.inputs for solve in self._solves if solve.peers == 1] * self._fits
        head = 4 * self.gradient_tokens * self.model.vocabulary * self.model.hidden_size
        return {
            "flops tf32": 2 * GRAM_SHARE * self.gradient_tokens * sum(size**2 for size in sizes),
            "flops fp32": head + self._fits * sum(size**3 / 3 for size in sizes),
        }

    def chunk_bytes(self, tokens: int) -> int:
        """Return what a chunk holds on its way through a block."""
        return 4 * 3 * min(tokens, CHUNK_TOKENS[self.device.type]) * self._widest

    @property
    def peak_bytes(self) -> int:
        """Count a block in fp32, the largest solve, a chunk, and the keys and values that blocks share.

        A solve holds a stack's weights, two Hessians, its target, and copies of a slab with its trials.
        """
        solving = max(
            min(peers, solve_batch_size(inputs, outputs, self.device))
            * (
                (2 * inputs**2 + self.streams * inputs * outputs if self.tokens else 0)
                + inputs * outputs
                + 4 * (inputs + self._tried_rows) * min(outputs, SLAB_WEIGHTS // inputs)
            )
            for inputs, outputs, *_, peers in self._solves
        )
        shared = self.streams * self.tokens * self.model.shared.features
        block = BLOCK_BYTES_PER_WEIGHT * self.model.weight_count // self.model.num_layers
        return block + 4 * (solving + shared) + self.chunk_bytes(self.tokens)

    def calibration_flops(self, kept_share: float) -> float:
        """Count those of passes and statistics.

        A writer's inputs are worked out twice, but for the share that is kept.
        """
        follows, total = self.streams - 1, 0.0
        for inputs, outputs, share, is_writer, _ in self._solves:
            passes = self.streams + (0 if is_writer else 1 - kept_share)
            cross = follows * inputs * (outputs if is_writer else inputs)
            total += share * (passes * inputs * outputs + GRAM_SHARE * inputs**2 + cross)
        return 2 * self.tokens * total

    def solving_flops(self) -> float:
        total = 0.0
        for inputs, outputs, *_ in self._solves:
            total += ROUNDING_FLOPS * inputs * outputs
            total += inputs**3 / 3 + (4 * self.streams - 3) * inputs**2 * outputs if self.tokens else 0
        # Each output Hessian is factorized, and carries the errors of about as many inputs across.
        return total + sum(3 * outputs**3 for block in self._coupled for outputs in block)

    def attention_flops(self, length: int) -> float:
        """Count those over samples of `length` tokens."""
        query_features = sum(heads.query * heads.size for heads in self.model.attentions.values())
        return (self.streams + 1) * self.tokens * 2 * length * query_features

    @property
    def panels(self) -> float:
        """Count the turns of the column loop. A batch of experts takes them together."""
        return sum(
            inputs / PANEL / min(peers, solve_batch_size(inputs, outputs, self.device))
            for inputs, outputs, *_, peers in self._solves
        )
