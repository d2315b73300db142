"""Gathers what solvers need to know about a linear's inputs. Sums are fp32, and on a GPU products are TF32."""

from collections.abc import Sequence
from math import isfinite
from typing import Literal

import torch
from torch import Tensor

from quantgate.core.distributed import SINGLE_PROCESS, DistContext
from quantgate.core.errors import RunFailed
from quantgate.kernels import ops

GRAM_PANEL = 192
MAX_GRAM_PANELS = 16
# Of a sequence's length.
SINK_WEIGHT = 0.25


class InputStatistics:
    """Sums XᵀX, and with a `target` also Xᵀ·residual: what the linear's inputs or outputs lack of the source's.

    The sums of several `modules` of one shape are kept as a stack, [modules, inputs, ...].
    """

    def __init__(
        self,
        modules: Sequence[str],
        inputs: int,
        device: torch.device,
        target: Literal["inputs", "outputs"] | None = None,
        outputs: int = 0,
    ) -> None:
        self.modules, self.target, self.tokens = modules, target, [0] * len(modules)
        rows = (len(modules), inputs)
        self._upper = torch.zeros(*rows, inputs, device=device)
        self._cross = torch.zeros(*rows, inputs if target == "inputs" else outputs, device=device) if target else None
        self._panel = max(GRAM_PANEL, -(-inputs // MAX_GRAM_PANELS))

    def add(
        self, x: Tensor, residual: Tensor | None = None, token_weights: Tensor | None = None, member: int = 0
    ) -> None:
        """Add some tokens. `x` is [tokens, inputs], `residual` [tokens, any] and `token_weights` [tokens, 1]."""
        self.tokens[member] += len(x)
        weighted = (x if token_weights is None else x * token_weights).T
        # XᵀX is symmetric, so the panels below the diagonal are left out.
        for start in range(0, x.shape[1], self._panel):
            stop = start + self._panel
            self._upper[member, start:stop, start:].add_(ops.matmul_tf32(weighted[start:stop], x[:, start:]))
        if self._cross is not None and residual is not None:
            self._cross[member].add_(ops.matmul_tf32(weighted, residual))

    def finish(self, world: DistContext = SINGLE_PROCESS) -> tuple[Tensor, Tensor | None]:
        """Hand over both sums, of all ranks. No copy is made, since a 72B model's Hessian takes 3.3 GiB."""
        hessian, cross = self._upper, self._cross
        self.tokens = list(map(sum, zip(*world.exchange(self.tokens), strict=True)))
        del self._upper, self._cross
        for total in (total for total in (hessian, cross) if total is not None):
            for module, peak in zip(self.modules, absmax(world.sum_(total), (1, 2)).tolist(), strict=True):
                require_finite(peak, f"the second moment of the input of {module}")
        for start in range(0, hessian.shape[1], self._panel):
            stop = start + self._panel
            corner = hessian[:, start:stop, start:stop]
            corner.copy_(corner.triu() + corner.triu(1).mT)
            hessian[:, stop:, start:stop] = hessian[:, start:stop, stop:].mT.clone()
        return hessian, cross


def absmax(values: Tensor, dims: tuple[int, ...] = ()) -> Tensor:
    """Return the largest magnitude, without a copy of the values. A NaN stays a NaN."""
    return torch.maximum(values.amax(dims), -values.amin(dims))


def require_finite(peak: float, what: str) -> None:
    if not isfinite(peak):
        raise RunFailed(f"Calibration stopped: {what} is not finite, even in fp32.")


def token_weights(power: Tensor) -> Tensor:
    """Weigh each token's error against the `power` of its residual stream, as the next norm will.

    Otherwise a first token with a huge residual owns the Hessian. No token outweighs the median one.
    """
    power = power.clamp(min=torch.finfo(torch.float32).tiny)
    return (power.median() / power).clamp(max=1)


def sink_weights(lengths: list[int]) -> Tensor:
    """Weigh each sequence's first token more. Every later token attends to it, so its error reaches them all."""
    weights = torch.ones(sum(lengths), 1)
    for sequence in weights.split(lengths):
        sequence[0] += SINK_WEIGHT * len(sequence)
    return weights


def token_power(values: Tensor) -> Tensor:
    """Return each token's squared length, as [tokens, 1]."""
    return torch.linalg.vector_norm(values, dim=-1, keepdim=True).square()
