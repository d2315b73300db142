"""What solvers know about a linear's inputs. Every sum is fp32."""

import torch
from torch import Tensor

from quantgate.errors import RunFailed
from quantgate.kernels import ops

GRAM_PANEL = 192
MAX_GRAM_PANELS = 16
# Of a sequence's length.
SINK_WEIGHT = 0.25


class InputStatistics:
    def __init__(self, module: str, inputs: int, device: torch.device) -> None:
        self.module, self.inputs, self.tokens = module, inputs, 0
        self._upper = torch.zeros(inputs, inputs, device=device)
        # Xᵀ·shortfall, for whatever the caller measures as the shortfall from the source model.
        self.cross: Tensor | None = None

    def add(self, x: Tensor, shortfall: Tensor | None = None, token_weights: Tensor | None = None) -> None:
        """`x` is [tokens, inputs], `shortfall` [tokens, any] and `token_weights` [tokens, 1]."""
        require_finite(x, f"the input of {self.module}")
        self.tokens += len(x)
        weighted = (x if token_weights is None else x * token_weights).T
        # XᵀX is symmetric, so the panels below the diagonal are left out.
        step = max(GRAM_PANEL, -(-x.shape[1] // MAX_GRAM_PANELS))
        for start in range(0, x.shape[1], step):
            stop = start + step
            self._upper[start:stop, start:] += ops.matmul(weighted[start:stop], x[:, start:])
        if shortfall is not None:
            cross = ops.matmul(weighted, shortfall)
            self.cross = cross if self.cross is None else self.cross.add_(cross)

    def hessian(self) -> Tensor:
        """XᵀX."""
        for total in (self._upper, self.cross):
            if total is not None:
                require_finite(total, f"the second moment of the input of {self.module}")
        return self._upper.triu().add_(self._upper.triu(1).T)


def require_finite(values: Tensor, what: str) -> None:
    if not (values.amax().isfinite() and values.amin().isfinite()):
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
