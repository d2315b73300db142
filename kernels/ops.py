"""The kernels' front door: each operation's contract, and the choice of Triton or its twin.

K counts inputs, N outputs, G groups and M rows of activations. A word holds 32 / bits codes that
follow each other along K, the first in the lowest bits.

This folder has no `__init__.py` on purpose. transformers imports another package named `kernels`,
which a regular package in the working directory would shadow.
"""

import os
from functools import cache

import torch
from torch import Tensor

from quantgate.kernels import twins

FIELD_WIDTHS = (2, 4, 8)
PANEL = 32


@cache
def _triton_supports(device: torch.device) -> bool:
    # Below sm_80, which Triton no longer supports, tl.dot has returned zeros without an error.
    return torch.version.hip is not None or torch.cuda.get_device_capability(device) >= (8, 0)


def backend(device: torch.device) -> str:
    """Name what runs the packed operations on `device`."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "triton-interpreter"
    return "triton" if device.type == "cuda" and _triton_supports(device) else "pytorch"


def _check_words(words: Tensor, bits: int, rows: int) -> None:
    if bits not in FIELD_WIDTHS or words.dtype != torch.int32 or words.shape[0] != -(-rows * bits // 32):
        raise ValueError(f"{words.dtype} {tuple(words.shape)} does not hold {rows} rows of {bits}-bit codes")


def pack(codes: Tensor, bits: int) -> Tensor:
    """uint8 [K, N], each below 2**bits, to int32 [ceil(K * bits / 32), N]. Spare fields are zero."""
    if bits not in FIELD_WIDTHS or codes.dtype != torch.uint8:
        raise ValueError(f"cannot pack {codes.dtype} into {bits}-bit fields")
    if backend(codes.device) == "pytorch":
        return twins.pack(codes, bits)
    from quantgate.kernels import triton_packing

    return triton_packing.pack(codes, bits)


def unpack(words: Tensor, bits: int, rows: int) -> Tensor:
    """The inverse of `pack`, where K is `rows`."""
    _check_words(words, bits, rows)
    if backend(words.device) == "pytorch":
        return twins.unpack(words, bits, rows)
    from quantgate.kernels import triton_packing

    return triton_packing.unpack(words, bits, rows)


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """[M, K] times [K, N], summed in fp32 and rounded once to the dtype of `x`, as tensor cores do."""
    return twins.matmul(x, weight)


def dequant_matmul(
    x: Tensor, words: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int, run_length: int = 1
) -> Tensor:
    """`matmul` by the weight `(code[k, n] - zeros[groups[k], n]) * scales[groups[k], n]`.

    `scales` are floats [G, N], `zeros` uint8 [G, N] and `groups` int32 [K], each below G. Scales and
    then weights are rounded to the dtype of `x`, as serving engines round them. `run_length` promises
    that `groups` changes only at its multiples, which lets a tile load one row of scales.
    """
    _check_words(words, bits, x.shape[1])
    if len(groups) != x.shape[1] or scales.shape != zeros.shape or scales.shape[1] != words.shape[1]:
        raise ValueError("the groups, scales and zeros do not belong to these words")
    if backend(x.device) == "pytorch":
        return twins.dequant_matmul(x, words, scales, zeros, groups, bits)
    from quantgate.kernels import triton_gemm

    return triton_gemm.dequant_matmul(x, words, scales, zeros, groups, bits, run_length)


def round_panel(
    targets: Tensor, errors: Tensor, feedback: Tensor, importance: Tensor, top_code: int
) -> tuple[Tensor, Tensor]:
    """GPTQ's column loop over at most PANEL inputs, in fp32 and in units of codes.

    `targets` and `errors` are [K, N], and both are overwritten. Row by row, the code is the integer from 0 to
    `top_code` nearest to `targets[k] + feedback[k, :k] @ errors[:k]`, and is then taken off `errors[k]`.
    Returns the uint8 codes, and for each column the sum of `importance[k]` times what that rounding missed, squared.
    """
    return twins.round_panel(targets, errors, feedback, importance, top_code)
