"""What solvers know about a linear's inputs. Every sum is fp32, and on a GPU every product is TF32."""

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
    """XᵀX, and with an `aim` Xᵀ·shortfall: what the linear's inputs or its `outputs` lack of the source model's."""

    def __init__(
        self,
        module: str,
        inputs: int,
        device: torch.device,
        aim: Literal["inputs", "outputs"] | None = None,
        outputs: int = 0,
    ) -> None:
        self.module, self.aim, self.tokens = module, aim, 0
        self._upper = torch.zeros(inputs, inputs, device=device)
        self._cross = torch.zeros(inputs, inputs if aim == "inputs" else outputs, device=device) if aim else None
        self._panel = max(GRAM_PANEL, -(-inputs // MAX_GRAM_PANELS))

    def add(self, x: Tensor, shortfall: Tensor | None = None, token_weights: Tensor | None = None) -> None:
        """`x` is [tokens, inputs], `shortfall` [tokens, any] and `token_weights` [tokens, 1]."""
        self.tokens += len(x)
        weighted = (x if token_weights is None else x * token_weights).T
        # XᵀX is symmetric, so the panels below the diagonal are left out.
        for start in range(0, x.shape[1], self._panel):
            stop = start + self._panel
            self._upper[start:stop, start:] += ops.matmul_tf32(weighted[start:stop], x[:, start:])
        if self._cross is not None and shortfall is not None:
            self._cross += ops.matmul_tf32(weighted, shortfall)

    def finish(self, world: DistContext = SINGLE_PROCESS) -> tuple[Tensor, Tensor | None]:
        """Hand over both sums, of all ranks. No copy is made, since a 72B model's Hessian takes 3.3 GiB."""
        hessian, cross, self.tokens = self._upper, self._cross, sum(world.exchange(self.tokens))
        del self._upper, self._cross
        for total in (total for total in (hessian, cross) if total is not None):
            require_finite(float(absmax(world.sum_(total))), f"the second moment of the input of {self.module}")
        for start in range(0, len(hessian), self._panel):
            stop = start + self._panel
            corner = hessian[start:stop, start:stop]
            corner.copy_(corner.triu() + corner.triu(1).T)
            hessian[stop:, start:stop] = hessian[start:stop, stop:].T.clone()
        return hessian, cross


def absmax(values: Tensor) -> Tensor:
    """The largest magnitude, without a copy of the values. A NaN stays a NaN."""
    return torch.maximum(values.amax(), -values.amin())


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
    """For attention's inputs. Every later token attends to the first, so an error there reaches them all."""
    weights = torch.ones(sum(lengths), 1)
    for sequence in weights.split(lengths):
        sequence[0] += SINK_WEIGHT * len(sequence)
    return weights


def token_power(values: Tensor) -> Tensor:
    """[tokens, features] to each token's squared length, [tokens, 1]."""
    return torch.linalg.vector_norm(values, dim=-1, keepdim=True).square()
