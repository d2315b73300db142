"""Implements each Triton kernel in plain PyTorch. `ops.py` states their contracts."""

import platform
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from quantgate.kernels.minifloats import Minifloat

WORD_BITS = 32
# Weights are widened this many at a time, so that a large layer never exists whole in fp32.
SLAB_WEIGHTS = 1 << 23
# With few rows the widening is most of the work, and is quicker on a slab that stays in a CPU's cache.
FEW_ROWS, CACHED_SLAB_WEIGHTS = 64, 1 << 19
DEQUANTIZED_AT_ONCE = 1 << 21
# This many inputs in a row always share a group.
RUN = 32


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, WORD_BITS, bits, dtype=torch.int32, device=device)[:, None]


def pack(codes: Tensor, bits: int) -> Tensor:
    if WORD_BITS % bits:
        return _pack_straddling(codes, bits)
    per_word = WORD_BITS // bits
    padded = torch.nn.functional.pad(codes, (0, 0, 0, -codes.shape[0] % per_word))
    fields = padded.to(torch.int32).reshape(-1, per_word, codes.shape[1]) << _shifts(bits, codes.device)
    # The fields share no bit, so their sum is their union.
    return fields.sum(1, dtype=torch.int32)


def _pack_straddling(codes: Tensor, bits: int) -> Tensor:
    """A run of codes fills `bits` words, and each place in it has its own word and shift."""
    runs = torch.nn.functional.pad(codes, (0, 0, 0, -len(codes) % RUN)).unflatten(0, (-1, RUN))
    words = codes.new_zeros((len(runs), bits, codes.shape[1]), dtype=torch.int32)
    for place in range(RUN):
        (word, shift), code = divmod(place * bits, WORD_BITS), runs[:, place].int()
        words[:, word] |= code << shift
        if shift + bits > WORD_BITS:
            words[:, word + 1] |= code >> (WORD_BITS - shift)
    return words.flatten(0, 1)[: -(-len(codes) * bits // WORD_BITS)]


def _unpack_straddling(words: Tensor, bits: int, rows: int) -> Tensor:
    runs = torch.nn.functional.pad(words, (0, 0, 0, -len(words) % bits)).unflatten(0, (-1, bits))
    codes = words.new_empty((len(runs), RUN, words.shape[1]), dtype=torch.uint8)
    for place in range(RUN):
        word, shift = divmod(place * bits, WORD_BITS)
        low = min(bits, WORD_BITS - shift)
        code = (runs[:, word] >> shift) & ((1 << low) - 1)
        codes[:, place] = code if low == bits else code | (runs[:, word + 1] & ((1 << (bits - low)) - 1)) << low
    return codes.flatten(0, 1)[:rows]


def _fields(words: Tensor, bits: int, rows: int) -> Tensor:
    fields = (words[:, None, :] >> _shifts(bits, words.device)).bitwise_and_((1 << bits) - 1)
    return fields.flatten(0, 1)[:rows]


def unpack(words: Tensor, bits: int, rows: int) -> Tensor:
    return _unpack_straddling(words, bits, rows) if WORD_BITS % bits else _fields(words, bits, rows).to(torch.uint8)


def _slabs(words: Tensor, bits: int, inputs: int) -> Iterator[tuple[slice, Tensor]]:
    """Runs of inputs, with their codes."""
    step = max(1, DEQUANTIZED_AT_ONCE // max(1, words.shape[1] * RUN)) * RUN
    for start in range(0, inputs, step):
        slab = words[start * bits // WORD_BITS : (start + step) * bits // WORD_BITS]
        yield slice(start, start + step), _fields(slab, bits, inputs - start)


def dequantize(words: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    weight = words.new_empty((len(groups), words.shape[1]), dtype=dtype)
    for rows, codes in _slabs(words, bits, len(groups)):
        levels = codes.float().sub_(zeros.index_select(0, groups[rows]))
        weight[rows] = levels.mul_(scales.index_select(0, groups[rows]).to(dtype))
    return weight


def unpack_floats(words: Tensor, scales: Tensor, groups: Tensor, floats: Minifloat, dtype: torch.dtype) -> Tensor:
    weight = words.new_empty((len(groups), words.shape[1]), dtype=dtype)
    for rows, codes in _slabs(words, floats.bits, len(groups)):
        weight[rows] = floats.decode(codes).mul_(scales.index_select(0, groups[rows]))
    return weight


def arrange(weight: Tensor, many_rows: bool) -> Tensor:
    has_onednn = weight.is_cpu and torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
    if not (has_onednn and weight.numel()) or (many_rows and not prefers_onednn()):
        return weight.float()
    # Such a CPU multiplies bf16 exactly and sums in fp32, at twice the rate and from half the bytes.
    keeps_dtype = weight.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported() and prefers_onednn()
    return torch.ops.mkldnn._reorder_linear_weight((weight if keeps_dtype else weight.float()).T.contiguous(), FEW_ROWS)


def _wants_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, what: str, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        context.what = what
        return function(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError(f"{context.what} has no gradient")


def without_gradient(what: str, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return `function(x)`. A backward pass through it raises, where torch would only warn and give zeros."""
    return _NoGradient.apply(what, function, x) if _wants_gradient(x) else function(x)


def _onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    if weight.is_mkldnn:
        product = partial(_onednn_linear, weight=weight)
        return without_gradient("A product by an arranged weight", product, x.to(weight.dtype)).to(x.dtype)
    if x.is_cuda and x.dtype == weight.dtype and torch.cuda.get_device_capability(x.device) >= (8, 0):
        # An fp32 result keeps cuBLAS from adding its split-K parts in 16 bits.
        return x @ weight if x.dtype == torch.float32 else torch.mm(x, weight, torch.float32).to(x.dtype)
    if weight.dtype == torch.float32:
        return _fp32_matmul(x.float(), weight).to(x.dtype)
    wide = x.float()
    slabs = weight.split(max(1, SLAB_WEIGHTS // weight.shape[0]), dim=1)
    return torch.cat([_fp32_matmul(wide, slab.float()) for slab in slabs], dim=1).to(x.dtype)


@cache
def prefers_onednn() -> bool:
    """torch.mm goes to MKL, which leaves AVX-512 unused on AMD processors. With AVX2 alone, MKL is the faster."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _fp32_matmul(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_cpu and x.numel() and prefers_onednn() and not _wants_gradient(x, weight):
        # oneDNN is fast only on a weight without gaps, in either order.
        weight = weight if weight.T.is_contiguous() else weight.contiguous()
        return _onednn_linear(x, weight.T)
    return x @ weight


def dequant_matmul(x: Tensor, words: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, group: int) -> Tensor:
    wide, (rows, inputs), outputs = x.float(), x.shape, words.shape[1]
    slab = CACHED_SLAB_WEIGHTS if x.is_cpu and rows <= FEW_ROWS else SLAB_WEIGHTS
    step, total = max(1, slab // (outputs * RUN)) * RUN, wide.new_zeros(rows, outputs)
    for start in range(0, inputs, step):
        stop = min(start + step, inputs)
        groups = torch.arange(start, stop, RUN, device=x.device) // group
        weight = _fields(words[start * bits // WORD_BITS : stop * bits // WORD_BITS], bits, stop - start).float()
        by_run = weight.unflatten(0, (-1, RUN))
        by_run -= 1 << (bits - 1) if zeros is None else zeros[groups, None].float()
        by_run *= scales[groups, None].to(x.dtype).float()
        total += _fp32_matmul(wide[:, start:stop], weight.copy_(weight.to(x.dtype)))
    return total.to(x.dtype)


def round_panel(
    targets: Tensor,
    errors: Tensor,
    feedback: Tensor,
    importance: Tensor,
    top_code: int,
    floats: Minifloat | None = None,
) -> tuple[Tensor, Tensor]:
    if targets.ndim == 3 and len(targets) == 1:
        codes, costs = round_panel(targets[0], errors[0], feedback[0], importance[0], top_code, floats)
        return codes[None], costs[None]
    levels = torch.empty_like(targets)
    by_row = zip(*(part.unbind(-2) for part in (targets, errors, levels)), strict=True)
    for row, (target, error, level) in enumerate(by_row):
        if targets.ndim == 2:
            target.addmv_(errors[:row].T, feedback[row, :row])
        else:
            target += torch.bmm(feedback[:, row, None, :row], errors[:, :row])[:, 0]
        error.sub_(level.copy_(floats.round(target)) if floats else torch.round(target, out=level).clamp_(0, top_code))
    codes, missed = floats.encode(targets) if floats else levels.to(torch.uint8), targets.sub_(levels).square_()
    return codes, importance @ missed if targets.ndim == 2 else (importance[:, None] @ missed)[:, 0]
