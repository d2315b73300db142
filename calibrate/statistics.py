"""What solvers know about a linear's inputs. Every sum is fp32."""

import torch
from torch import Tensor

from quantgate.errors import RunFailed
from quantgate.kernels import ops

GRAM_PANELS = 4


class InputStatistics:
    def __init__(self, module: str, inputs: int, device: torch.device) -> None:
        self.module, self.tokens = module, 0
        self._upper = torch.zeros(inputs, inputs, device=device)
        # Sum of |x| for each input.
        self.magnitude = torch.zeros(inputs, device=device)
        # Xᵀ·shortfall, for whatever the caller measures as the shortfall from the source model.
        self.cross: Tensor | None = None

    def add(self, x: Tensor, shortfall: Tensor | None = None, token_weights: Tensor | None = None) -> None:
        """`x` is [tokens, inputs], `shortfall` [tokens, any] and `token_weights` [tokens, 1]."""
        require_finite(x, f"the input of {self.module}")
        self.tokens += len(x)
        weighted = (x if token_weights is None else x * token_weights).T.contiguous()
        self.magnitude += weighted.abs().sum(1)
        # XᵀX is symmetric, so the panels below the diagonal are left out.
        step = -(-x.shape[1] // GRAM_PANELS)
        for start in range(0, x.shape[1], step):
            stop = start + step
            self._upper[:stop, start:stop] += ops.matmul(weighted[:stop], x[:, start:stop])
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
    if not values.abs().amax().isfinite():
        raise RunFailed(f"Calibration stopped: {what} is not finite, even in fp32.")


def token_weights(residual: Tensor) -> Tensor:
    """Weigh each token's error against the size of its residual stream, as the next norm will.

    Otherwise a first token with a huge residual owns the Hessian. No token outweighs the median one.
    """
    power = residual.square().mean(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    return (power.median() / power).clamp(max=1)
