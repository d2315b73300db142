"""Linear layers on dense or packed weights, rounding where serving engines round."""

import os
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn

from quantgate.checkpoint.packed import PackedWeight
from quantgate.kernels import ops

SECONDS_AWAKE = 0.005


class Linear(nn.Module):
    """`weight` is [inputs, outputs], the transpose of what torch's own layer holds."""

    def __init__(self, weight: Tensor | PackedWeight, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        packed = self.weight
        product = packed.multiply(rows) if isinstance(packed, PackedWeight) else ops.matmul(rows, packed)
        return (product if self.bias is None else product + self.bias).reshape(*x.shape[:-1], -1)

    def dense(self) -> Tensor:
        return self.weight.dequantize() if isinstance(self.weight, PackedWeight) else self.weight.float()


class Joined(nn.Module):
    """Several linears in the place of one whose outputs lie side by side."""

    def __init__(self, members: list[Linear]) -> None:
        super().__init__()
        self.members = members

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([member(x) for member in self.members], dim=-1)


class SummedOverRanks(nn.Module):
    """A writer under tensor parallelism. Each rank's partial sum is rounded before they are added."""

    def __init__(self, partial: nn.Module) -> None:
        super().__init__()
        self.partial = partial

    def forward(self, x: Tensor) -> Tensor:
        # An all-reduce in the order of the ranks. gloo's own fixes no order, and is slower on small rows.
        return torch.stack(gather_from_ranks(self.partial(x))).sum(0).to(x.device, x.dtype)


def gather_from_ranks(own: Tensor) -> list[Tensor]:
    """Each rank's tensor, in fp32."""
    own = own.to(collective_device(own.device), torch.float32).contiguous()
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    work = dist.all_gather(parts, own, async_op=True)
    assert work
    # Decoding waits thousands of times for a moment, and a core that has gone to sleep takes longer to wake.
    awake_until = time.monotonic() + SECONDS_AWAKE
    while own.is_cpu and not work.is_completed() and time.monotonic() < awake_until:
        os.sched_yield()
    work.wait()
    return parts


def collective_device(device: torch.device) -> torch.device:
    """Ranks that share a GPU talk through gloo, by way of the host."""
    return device if dist.get_backend() == "nccl" else torch.device("cpu")
