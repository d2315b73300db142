"""Copies between the host and a GPU that do not make either wait for the other more than it must."""

from collections.abc import Sequence

import torch
from torch import Tensor

CPU = torch.device("cpu")


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue a copy of a host tensor. It keeps its dtype, since torch would convert it on the host."""
    return tensor.to(device, non_blocking=True)


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Contiguous copies on the host, through pinned memory, with one wait for all."""
    copies = [tensor.contiguous().to(CPU, non_blocking=True) for tensor in tensors]
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return copies
