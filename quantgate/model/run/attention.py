"""Computes attention for transformers' blocks, without ever holding a full matrix of scores.

Sequences may lie end to end in one batch, as serving engines lay them. Each then has its KV cache here. Which keys a
query sees is always the model's own mask function, applied to one sequence at a time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from quantgate.kernels import ops
from quantgate.kernels.reference import prefers_onednn
from quantgate.model.run.residency import Spill, Spilled

IMPLEMENTATION = "quantgate"
SCORED_QUERIES_AT_ONCE = 128
SHORT_SPAN = 1024
# Sequences of up to so many tokens come in batches, which one call of torch's attention serves well.
BATCHED_KEYS = 512
# cuDNN builds a plan for each new length, so for each decoded token, and the math kernel holds all scores.
FUSED_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
# On a GPU, they take only heads whose size is a multiple of this.
HEAD_ALIGNMENT = 8
# Arguments that blocks pass on, and that change nothing here. The mask has the window.
IDLE_ARGUMENTS = {
    "position_ids", "position_embeddings", "cache_position", "use_cache", "cache", "past_key_values", "return_dict",
    "sliding_window", "logits_to_keep", "is_causal",
}  # fmt: skip


@dataclass(eq=False)
class KvCache:
    """Holds what one sequence has cached."""

    capacity: int
    # Tokens at the start that later ones must not see, as in a left-padded batch.
    padding: int = 0
    spill: Spill | None = None
    # Where sequences lie end to end: keys and values, by block and by the call within it.
    entries: dict[tuple[int, int], Tensor | Spilled] = field(default_factory=dict)
    # Otherwise, transformers' own cache.
    state: Any = None
    parent: "KvCache | None" = None

    def fork(self) -> "KvCache":
        """Return a cache for one of several continuations.

        They share `entries`, so each must run whole before the next.
        """
        return replace(self, parent=self)

    def write(self, key: tuple[int, int], start: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if key not in self.entries:
            shape = (2, *keys.shape[:2], self.capacity, keys.shape[3])
            self.entries[key] = self.spill.allocate(shape, keys.dtype) if self.spill else keys.new_empty(shape)
        held = self.entries[key]
        all_keys, all_values = (held.open() if isinstance(held, Spilled) else held).narrow(3, 0, start + keys.shape[2])
        all_keys[:, :, start:] = keys
        all_values[:, :, start:] = values
        return all_keys, all_values


@dataclass(frozen=True)
class Span:
    """Marks consecutive tokens of one sequence. Only a whole sequence can do without a cache."""

    length: int
    start: int = 0
    cache: KvCache | None = None

    @property
    def padding(self) -> int:
        return self.cache.padding if self.cache else 0

    @property
    def end(self) -> int:
        return self.start + self.length

    def positions(self) -> Tensor:
        return (torch.arange(self.start, self.end) - self.padding).clamp(min=0)


# Gets the attention module, and its queries and keys as [batch, heads, tokens, head_dim].
OnRotated = Callable[[nn.Module, Tensor, Tensor], None]
# Gets queries, keys and values, in that shape too, and gives what a KV cache would hold of the last two.
OnCached = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def intercept_cache(attention: nn.Module, on_cached: OnCached) -> None:
    vars(attention)["on_cached"] = on_cached


def cache_interceptor(attention: nn.Module) -> OnCached | None:
    return vars(attention).get("on_cached")


@dataclass
class BlockRun:
    """Holds what `attend` must know of the block that is running. Not every model passes arguments down to it."""

    block: int
    spans: list[Span]
    packed: bool
    on_rotated: OnRotated | None
    calls: int = 0


_RUNNING: ContextVar[BlockRun] = ContextVar("running")


@contextmanager
def running(run: BlockRun) -> Iterator[None]:
    token = _RUNNING.set(run)
    try:
        yield
    finally:
        _RUNNING.reset(token)


class Mask:
    """Keeps transformers' rule for a mask until a span needs its part."""

    def __init__(
        self,
        *,
        mask_function: Callable[..., Tensor],
        local_size: int | None = None,
        allow_is_causal_skip: bool = True,
        use_vmap: bool = False,
        **whole_batch: Any,
    ) -> None:
        self._function, self._window, self._use_vmap = mask_function, local_size, use_vmap
        self._is_causal = allow_is_causal_skip

    def __getitem__(self, parts: tuple[slice, ...]) -> "Mask":
        if any(part not in (slice(None), slice(0, None)) for part in parts):
            raise NotImplementedError("the model takes a part of its mask")
        return self

    def is_causal(self, span: Span) -> bool:
        """Say whether each query sees just the keys up to its own."""
        return self._is_causal and (self._window is None or span.end <= self._window) and not span.padding

    def visible(self, span: Span, first_key: int, shift: int, device: torch.device) -> Tensor:
        """Return which keys each query sees, as [queries, keys]. The model's function counts positions from `shift`."""
        from transformers.masking_utils import sdpa_mask

        allowed = sdpa_mask(
            batch_size=1,
            q_length=span.length,
            kv_length=span.end - first_key,
            q_offset=span.start - shift,
            kv_offset=first_key - shift,
            mask_function=self._function,
            allow_is_causal_skip=False,
            use_vmap=self._use_vmap,
            device=device,
        )[0, 0]
        if not span.padding:
            return allowed
        query, key = (torch.arange(first, span.end, device=device) for first in (span.start, first_key))
        return (allowed & (key >= span.padding)) | (key == query[:, None])


def register(name: str, function: Callable[..., Any], make_mask: Callable[..., Any] = Mask) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(name, function)
    # Without this, transformers would make no mask, and say nothing.
    AttentionMaskInterface.register(name, make_mask)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attend, from [batch, heads, tokens, head_dim] to [batch, tokens, heads, head_dim]. `s_aux` holds sinks."""
    for name, option in options.items():
        if name not in IDLE_ARGUMENTS and (isinstance(option, Tensor) or option):
            raise NotImplementedError(f"attention takes {name}")
    run = _RUNNING.get()
    run.calls += 1
    if run.on_rotated:
        run.on_rotated(module, query, key)
    dtype, value_size = query.dtype, value.shape[3]
    scaling = query.shape[3] ** -0.5 if scaling is None else scaling
    if query.is_cpu:
        # Faster than the CPU's 16-bit kernels, and the fp32 sums that a GPU's kernels make.
        query, key, value = query.float(), key.float(), value.float()
    if on_cached := cache_interceptor(module):
        key, value = (part.to(query.dtype) for part in on_cached(query, key, value))
    if value_size != (size := query.shape[3]):
        # The fused kernels take one size of head.
        query, key, value = (pad(part, (0, max(size, value_size) - part.shape[3])) for part in (query, key, value))
    lengths = [span.length for span in run.spans]
    parts = [part.split(lengths, 2) if run.packed else [part] for part in (query, key, value)]
    outputs = []
    with sdpa_kernel(FUSED_KERNELS):
        for span, q, k, v in zip(run.spans, *parts, strict=True):
            if run.packed and span.cache:
                k, v = span.cache.write((run.block, run.calls), span.start, k, v)
            first_key, shift = span.end - k.shape[2], span.padding if run.packed else 0
            if softcap or s_aux is not None:
                pieces = _pieces(span, first_key, shift, attention_mask, q.device)
                outputs.append(_attend_by_scores(q, k, v, pieces, scaling, softcap, s_aux))
            elif _is_quicker_by_products(q, k) and attention_mask.is_causal(span):
                outputs.append(_attend_by_products(q, k, v, scaling))
            elif attention_mask.is_causal(span) and span.length in (1, k.shape[2]):
                outputs.append(_attend_fused(q, k, v, None, scaling))
            else:
                outputs.append(
                    _attend_fused(q, k, v, attention_mask.visible(span, first_key, shift, q.device), scaling)
                )
    return torch.cat(outputs, dim=2)[..., :value_size].transpose(1, 2).to(dtype).contiguous(), None


def _pieces(span: Span, first_key: int, shift: int, mask: Mask, device: torch.device) -> Iterator[Tensor]:
    for offset in range(0, span.length, SCORED_QUERIES_AT_ONCE):
        piece = Span(min(SCORED_QUERIES_AT_ONCE, span.length - offset), span.start + offset, span.cache)
        yield mask.visible(piece, first_key, shift, device)


def _attend_by_scores(
    q: Tensor, k: Tensor, v: Tensor, masks: Iterator[Tensor], scaling: float, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """Attend through explicit scores, since torch's own attention has neither a cap on them nor sinks."""
    keys, values, results = k.float()[:, :, None], v.float()[:, :, None], []
    for queries, visible in zip(q.split(SCORED_QUERIES_AT_ONCE, dim=2), masks, strict=True):
        seen = visible.shape[1]
        scores = queries.float().unflatten(1, (k.shape[1], -1)) @ keys[..., :seen, :].mT
        scores = scores.mul_(scaling / cap).tanh_() * cap if cap else scores.mul_(scaling)
        scores.masked_fill_(~visible, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().view(k.shape[1], -1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
        results.append(scores.softmax(-1)[..., :seen] @ values[..., :seen, :])
    return torch.cat(results, dim=3).flatten(1, 2).to(q.dtype)


def _attend_fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scaling: float) -> Tensor:
    if q.is_cuda and (spare := -q.shape[3] % HEAD_ALIGNMENT):
        q, k, v = (pad(part, (0, spare)) for part in (q, k, v))
        return _attend_fused(q, k, v, mask, scaling)[..., :-spare]
    if q.is_cuda and q.dtype == torch.bfloat16 and torch.cuda.get_device_capability(q.device) < (8, 0):
        # These cards have no fused kernel for bf16.
        return _attend_fused(q.float(), k.float(), v.float(), mask, scaling).to(q.dtype)
    if q.shape[2] == 1:
        # The heads that share a KV head become its queries, so the cache is read once.
        shared = q.reshape(*k.shape[:2], -1, q.shape[3])
        return scaled_dot_product_attention(shared, k, v, mask, scale=scaling).reshape(q.shape)
    if q.is_cpu and mask is None and SCORED_QUERIES_AT_ONCE < q.shape[2] <= SHORT_SPAN:
        return _attend_in_steps(q, k, v, scaling)
    if q.is_cpu:
        return scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scaling, enable_gqa=True)
    # With enable_gqa, CUDA has no fused kernel for fp32 or for masks.
    k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for part in (k, v))
    return scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scaling)


def _attend_in_steps(q: Tensor, k: Tensor, v: Tensor, scaling: float) -> Tensor:
    """Attend causally in steps. The CPU's kernel scores 512 keys at a time, so in a short span half would be masked."""
    hidden, results = q.new_full((q.shape[2], q.shape[2]), -torch.inf).triu_(1), []
    for start in range(0, q.shape[2], SCORED_QUERIES_AT_ONCE):
        stop = start + SCORED_QUERIES_AT_ONCE
        results.append(
            _attend_fused(q[:, :, start:stop], k[:, :, :stop], v[:, :, :stop], hidden[start:stop, :stop], scaling)
        )
    return torch.cat(results, dim=2)


def _is_quicker_by_products(q: Tensor, k: Tensor) -> bool:
    """torch's own attention multiplies with MKL, which takes twice as long where oneDNN is preferred."""
    return q.is_cpu and q.shape[2] > 1 and k.shape[2] > BATCHED_KEYS and prefers_onednn()


def _attend_by_products(q: Tensor, k: Tensor, v: Tensor, scaling: float) -> Tensor:
    """Attend causally, for one KV head and a few queries at a time. The queries are the last of the keys' tokens."""
    step, earlier = SCORED_QUERIES_AT_ONCE, k.shape[2] - q.shape[2]
    hidden, results = q.new_full((step, step), -torch.inf).triu_(1), []
    by_kv_head = (q * scaling).unflatten(1, (k.shape[1], -1)).flatten(0, 1)
    for queries, keys, values in zip(by_kv_head, k.flatten(0, 1), v.flatten(0, 1), strict=True):
        keys, values, seen, parts = keys.contiguous(), values.contiguous(), earlier, []
        for some in queries.split(step, dim=1):
            seen += (count := some.shape[1])
            scores = ops.matmul(some.flatten(0, 1), keys[:seen].T)
            scores.view(-1, count, seen)[..., -count:] += hidden[:count, :count]
            parts.append(ops.matmul(scores.softmax(-1), values[:seen]).view(some.shape))
        results.append(torch.cat(parts, dim=1))
    return torch.stack(results).view(q.shape)
