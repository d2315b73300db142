"""Counts what a card must hold to serve a model: its share of the weights, the caches, and the engine's own needs."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from quantgate.core.cards import Card
from quantgate.model.structure.layout import BlockLayout
from quantgate.model.structure.skeleton import leaf_of
from quantgate.model.structure.spec import ModelSpec
from quantgate.model.structure.tracing import Heads

# The share of a card that vLLM leaves alone where it does not measure, and what it needs for activations and graphs.
UNUSED_SHARE, WORKING_BYTES = 0.08, 3 << 29
# A sliding window's cache also holds the tokens that are being prefilled.
PREFILLED_TOKENS = 8192
# By the type of a layer, the key of the config that has its window.
WINDOW_KEYS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
# The keys for the size of a recurrent layer's state, for each of its channels.
STATE_KEYS = ("linear_key_head_dim", "mamba_d_state", "ssm_state_size", "state_size", "head_dim")


class BlockCache(NamedTuple):
    """Holds the bytes that one card keeps of one block: for each token within the window, and for each sequence."""

    per_token: int
    window: int | None
    per_sequence: int


@dataclass(frozen=True)
class ServedModel:
    """Describes how a model is served. With several `cards`, they split it by tensor parallelism."""

    spec: ModelSpec
    has_fp8_cache: bool
    cards: int = 1
    sequences: int = 1

    def _setting(self, *keys: str) -> Any:
        return next(filter(None, (getattr(self.spec.text_config, key, None) for key in keys)), None)

    @cached_property
    def _blocks(self) -> list[BlockCache]:
        kinds = self._setting("layer_types") or ["sliding_attention"] * self.spec.num_layers
        # The last blocks of Gemma 3n and 4 read the keys and values of earlier ones.
        first_shared = self.spec.num_layers - (self._setting("num_kv_shared_layers") or 0)
        return [
            BlockCache(
                self._token_bytes(layout, kind) * (index < first_shared),
                self._setting(WINDOW_KEYS[kind]) if kind in WINDOW_KEYS else None,
                sum(self._state_bytes(layout, kind)) // self.cards,
            )
            for index, (layout, kind) in enumerate(zip(self.spec.layouts, kinds, strict=False))
        ]

    def _token_bytes(self, layout: BlockLayout, kind: str) -> int:
        heads, size = [heads for _, heads in layout.attentions.values()], 1 if self.has_fp8_cache else 2
        if not self.spec.attentions and kind != "linear_attention" and any("att" in name for name in layout.linears):
            # The model's own attention was not traced, so its config must tell.
            query = self._setting("num_attention_heads")
            kv = 1 if self._setting("multi_query") else self._setting("num_key_value_heads") or query
            heads = [Heads(query, kv, self._setting("head_dim") or self.spec.hidden_size // query)]
        if heads and (latent := self._setting("kv_lora_rank")):
            # Every card keeps the whole latent. An indexer's key is in FP8, with one scale.
            indexed = self._setting("index_head_dim")
            return size * (latent + self._setting("qk_rope_head_dim")) + (indexed + 4 if indexed else 0)
        return sum(2 * size * one.size * -(-one.kv // self.cards) for one in heads)

    def _state_bytes(self, layout: BlockLayout, kind: str) -> Iterator[int]:
        """Yield those of a convolution's last inputs, and of a recurrence's state, which is counted in fp32."""
        convolutions = [held.shape for name, held in layout.tensors.items() if "conv" in name and len(held.shape) == 3]
        yield from (2 * channels * (taps - 1) for channels, _, taps in convolutions)
        if any(leaf_of(name) == "A_log" for name in layout.tensors) or (
            kind == "linear_attention" and not convolutions
        ):
            inputs = {leaf_of(name): linear.inputs for name, linear in layout.linears.items()}
            channels = inputs.get("out_proj") or inputs.get("o_proj") or self.spec.hidden_size
            yield 4 * channels * (self._setting(*STATE_KEYS) or channels // self._setting("num_attention_heads"))

    def cache_bytes(self, context: int) -> int:
        """Return what each card keeps for all sequences, when each has so many tokens."""

        def tokens(window: int | None) -> int:
            whole = self.sequences * context
            return min(whole, self.sequences * window + PREFILLED_TOKENS) if window else whole

        return sum(
            block.per_token * tokens(block.window) + block.per_sequence * self.sequences for block in self._blocks
        )

    def room_for_weights(self, card: Card, context: int) -> int:
        """Return what all cards together have left."""
        return self.cards * ((card.gib << 30) - allowance(card) - self.cache_bytes(context))

    def longest_context(self, card: Card, weight_bytes: int) -> int:
        """Return the most tokens that fit beside the weights, up to the model's own limit."""
        contexts = range(1, self.spec.context + 1)
        return bisect_right(contexts, False, key=lambda context: self.room_for_weights(card, context) < weight_bytes)


def allowance(card: Card) -> int:
    """Return what the engine is left on each card, besides weights and caches."""
    return int(UNUSED_SHARE * (card.gib << 30)) + WORKING_BYTES
