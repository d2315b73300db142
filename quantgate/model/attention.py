"""Attention over sequences that are laid end to end in one batch, as serving engines lay them.

transformers' blocks call `attend` in place of their own attention. The KV cache lives here, so
nothing depends on transformers' cache classes, and no full matrix of scores is ever held.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from quantgate.model.residency import Spill, Spilled

IMPLEMENTATION = "quantgate"
CAPPED_QUERIES_AT_ONCE = 128
# cuDNN builds a plan for each new length, so for each decoded token, and the math kernel holds all scores.
FUSED_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
# On a GPU, they take only heads whose size is a multiple of this.
HEAD_ALIGNMENT = 8


@dataclass(eq=False)
class KvCache:
    """Keys and values of one sequence, by block. Writing at a position discards all that followed it."""

    capacity: int
    # Tokens at the start that later ones must not see, as in a left-padded batch.
    padding: int = 0
    spill: Spill | None = None
    blocks: dict[int, Tensor | Spilled] = field(default_factory=dict)

    def write(self, block: int, start: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if block not in self.blocks:
            shape = (2, *keys.shape[:2], self.capacity, keys.shape[3])
            self.blocks[block] = self.spill.allocate(shape, keys.dtype) if self.spill else keys.new_empty(shape)
        held = self.blocks[block]
        all_keys, all_values = (held.open() if isinstance(held, Spilled) else held).narrow(3, 0, start + keys.shape[2])
        all_keys[:, :, start:] = keys
        all_values[:, :, start:] = values
        return all_keys, all_values


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one sequence. Only a whole sequence can do without a cache."""

    length: int
    start: int = 0
    cache: KvCache | None = None

    @property
    def padding(self) -> int:
        return self.cache.padding if self.cache else 0

    def positions(self) -> Tensor:
        return (torch.arange(self.start, self.start + self.length) - self.padding).clamp(min=0)


def register() -> str:
    from transformers import AttentionInterface

    AttentionInterface.register(IMPLEMENTATION, attend)
    return IMPLEMENTATION


def attend(
    module: nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: None,
    *,
    spans: list[Span],
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    on_rotated: Callable[[Tensor, Tensor], None] | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """[batch_size, heads, tokens, head_dim] in, [batch_size, tokens, heads, head_dim] out."""
    if on_rotated:
        on_rotated(queries, keys)
    dtype = queries.dtype
    if queries.is_cpu:
        # Faster than the CPU's 16-bit kernels, and the fp32 sums that a GPU's kernels make.
        queries, keys, values = queries.float(), keys.float(), values.float()
    lengths = [span.length for span in spans]
    outputs = []
    with sdpa_kernel(FUSED_KERNELS):
        for span, q, k, v in zip(spans, *(part.split(lengths, 2) for part in (queries, keys, values)), strict=True):
            if span.cache:
                k, v = span.cache.write(int(module.layer_idx), span.start, k, v)  # type: ignore[arg-type]
            if softcap:
                outputs.append(_attend_capped(q, k, v, span, sliding_window, scaling, softcap))
            else:
                outputs.append(_attend_span(q, k, v, _mask(span, sliding_window, q.device), scaling))
    return torch.cat(outputs, dim=2).transpose(1, 2).to(dtype), None


def _mask(span: Span, window: int | None, device: torch.device) -> Tensor | None:
    """Which keys each query sees, or None where causal attention needs no telling."""
    end = span.start + span.length
    if not span.padding and (window is None or end <= window) and (span.start == 0 or span.length == 1):
        return None
    return _visible(span, window, device)


def _visible(span: Span, window: int | None, device: torch.device) -> Tensor:
    end = span.start + span.length
    query, key = torch.arange(span.start, end, device=device)[:, None], torch.arange(end, device=device)
    visible = (key <= query) & (key > query - (window or end)) & (key >= span.padding)
    return visible | (key == query)


def _attend_capped(
    q: Tensor, k: Tensor, v: Tensor, span: Span, window: int | None, scaling: float, cap: float
) -> Tensor:
    """torch's own attention cannot cap scores."""
    keys, values, results = k.float()[:, :, None], v.float()[:, :, None], []
    for offset in range(0, span.length, CAPPED_QUERIES_AT_ONCE):
        queries = q[:, :, offset : offset + CAPPED_QUERIES_AT_ONCE].float().unflatten(1, (k.shape[1], -1))
        visible = _visible(Span(queries.shape[3], span.start + offset, span.cache), window, q.device)
        scores = (queries @ keys[..., : visible.shape[1], :].mT).mul_(scaling / cap).tanh_().mul_(cap)
        results.append(scores.masked_fill_(~visible, -torch.inf).softmax(-1) @ values[..., : visible.shape[1], :])
    return torch.cat(results, dim=3).flatten(1, 2).to(q.dtype)


def _attend_span(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scaling: float) -> Tensor:
    if q.is_cuda and (spare := -q.shape[3] % HEAD_ALIGNMENT):
        q, k, v = (pad(part, (0, spare)) for part in (q, k, v))
        return _attend_span(q, k, v, mask, scaling)[..., :-spare]
    if q.is_cuda and q.dtype == torch.bfloat16 and torch.cuda.get_device_capability(q.device) < (8, 0):
        # These cards have no fused kernel for bf16.
        return _attend_span(q.float(), k.float(), v.float(), mask, scaling).to(q.dtype)
    if q.shape[2] == 1:
        # The heads that share a KV head become its queries, so the cache is read once.
        shared = q.reshape(*k.shape[:2], -1, q.shape[3])
        return scaled_dot_product_attention(shared, k, v, mask, scale=scaling).reshape(q.shape)
    if q.is_cpu:
        return scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scaling, enable_gqa=True)
    # With enable_gqa, CUDA has no fused kernel for fp32 or for masks.
    k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for part in (k, v))
    return scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scaling)
