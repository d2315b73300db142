"""The load rules for FP8, FP4 and W8A8."""

from functools import partial
from math import gcd

from quantgate.checkpoint.scheme import BLOCK, INT, MXFP4, NVFP4
from quantgate.engines.modes import BLACKWELL, WITHOUT_FP8
from quantgate.engines.shard import Rule, Shard


def _cuts_blocks(shard: Shard) -> bool:
    adjoined = [shard.inputs] * shard.inputs_adjoin + list(shard.parts if shard.outputs_adjoin else shard.parts[:-1])
    return shard.scheme.block_outputs == BLOCK and any(size % BLOCK for size in adjoined)


def _gets_finer_blocks(shard: Shard) -> bool:
    """On a card with FP8, vLLM repeats the scales of experts in the fp8 format, for blocks of down to 32."""
    return shard.routed and shard.stored_as("fp8") and gcd(*shard.hidden_and_inner) % 32 == 0


def _misses_marlins_tiles(shard: Shard) -> bool:
    hidden, inner = shard.hidden_and_inner
    return shard.routed and shard.scheme.number == NVFP4 and bool(hidden % 128 or inner % 64)


def _is_read_for_sglang(shard: Shard) -> bool:
    is_known = shard.scheme.name in ("FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "NVFP4A16", "W8A8")
    return shard.stored_as("compressed-tensors") and (is_known or (shard.scheme.number == MXFP4 and not shard.routed))


def _has_ragged_group(shard: Shard) -> bool:
    return shard.grouped and shard.inputs % shard.scheme.group_size != 0


_CUT_BLOCK = (
    "a rank's share of a linear, {inputs:,} × {outputs:,}, or a part of that, ends inside a block of 128 × 128",
    "use scheme=FP8_DYNAMIC, or another validate.tp",
)
_MISSED_TILES = (
    "weight-only NVFP4 experts need multiples of 128 and 64 for the hidden size and a rank's width, and a rank has "
    "{inputs:,} × {outputs:,}",
    "choose another validate.tp",
)
_sglang = partial(Rule, ("sglang",))
FLOAT_RULES = (
    _sglang(
        lambda s: not _is_read_for_sglang(s),
        "quantgate has no rules for how it loads {name} in {method}",
        "serve it with vLLM, or try it with validate.serve",
        verified=False,
    ),
    _sglang(
        _is_read_for_sglang,
        "its kernels for {name} need a card of capability 8.0",
        "name other validate.hardware",
        hardware=("sm70", "sm75"),
    ),
    _sglang(
        lambda s: _is_read_for_sglang(s) and s.scheme.block_outputs == BLOCK,
        "it refuses FP8 in blocks on a card before capability 8.9",
        "use scheme=FP8_DYNAMIC",
        hardware=("sm80", "sm86"),
    ),
    _sglang(lambda s: _is_read_for_sglang(s) and _cuts_blocks(s), *_CUT_BLOCK, about_shape=True),
    _sglang(
        lambda s: _is_read_for_sglang(s) and _misses_marlins_tiles(s) and not s.scheme.activations,
        *_MISSED_TILES,
        about_shape=True,
    ),
    _sglang(
        lambda s: _is_read_for_sglang(s) and _misses_marlins_tiles(s) and bool(s.scheme.activations),
        *_MISSED_TILES,
        about_shape=True,
        hardware=("sm80", "sm86", "sm89", "sm90"),
    ),
    _sglang(
        lambda s: s.routed and s.scheme.number == INT,
        "it refuses W8A8 experts",
        "use scheme=FP8_DYNAMIC or integer weights for the experts",
    ),
    _sglang(
        lambda s: _is_read_for_sglang(s) and s.scheme.number == MXFP4,
        "it runs MXFP4 only in bf16",
        "use validate.dtypes=[bf16]",
        dtype="fp16",
    ),
    Rule(
        ("transformers",),
        lambda s: s.stored_as("modelopt"),
        "it has no reader of ModelOpt's exports",
        "write compressed-tensors",
    ),
    Rule(
        ("transformers",),
        lambda s: s.stored_as("fp8") and s.scheme.block_outputs != BLOCK,
        "it looks for the fp8 format's scalar scales under other names",
        "write compressed-tensors",
    ),
    Rule(
        ("transformers",),
        lambda s: s.stored_as("compressed-tensors") and s.routed and s.scheme.number == NVFP4,
        "it leaves out the global scales of NVFP4 experts, and says nothing",
        "use scheme=FP8_DYNAMIC or integer weights for the experts",
    ),
    Rule(
        ("transformers",),
        lambda s: s.routed and s.scheme.number == INT,
        "it cannot read W8A8 experts",
        "use scheme=FP8_DYNAMIC or integer weights for the experts",
    ),
    Rule(
        ("transformers",),
        lambda s: s.stored_as("compressed-tensors") and s.scheme.bits == 4 and not s.routed,
        "it unpacks FP4 only to bf16, and so fails in fp16",
        "use validate.dtypes=[bf16]",
        dtype="fp16",
    ),
    Rule(("vllm",), lambda s: _cuts_blocks(s) and not _gets_finer_blocks(s), *_CUT_BLOCK, about_shape=True),
    Rule(
        ("vllm",),
        lambda s: _cuts_blocks(s) and _gets_finer_blocks(s),
        *_CUT_BLOCK,
        about_shape=True,
        hardware=WITHOUT_FP8,
    ),
    Rule(
        ("vllm",),
        lambda s: s.scheme.bits == 4 and _has_ragged_group(s),
        "a rank's {inputs:,} inputs are no whole number of groups of {group_size}",
        "choose another validate.tp",
        about_shape=True,
    ),
    Rule(
        ("vllm",),
        lambda s: s.scheme.bits == 8 and _has_ragged_group(s) and not s.inputs_adjoin,
        "its FP8 kernels may not take {inputs:,} inputs, which are no whole number of blocks",
        "use scheme=FP8_DYNAMIC",
        verified=False,
        past_loading=True,
    ),
    Rule(
        ("transformers",),
        lambda s: (
            s.stored_as("compressed-tensors")
            and bool(s.scheme.activations)
            and _has_ragged_group(s)
            and not s.inputs_adjoin
        ),
        "compressed-tensors cannot quantize {inputs:,} inputs in groups of {group_size}",
        "use scheme=FP8_DYNAMIC",
        about_shape=True,
    ),
    Rule(
        ("vllm",),
        lambda s: s.scheme.number == INT,
        "its INT8 kernel raises an error on Blackwell",
        "use scheme=FP8_DYNAMIC",
        past_loading=True,
        hardware=BLACKWELL,
    ),
    Rule(
        ("vllm",),
        lambda s: s.scheme.number == MXFP4,
        "MXFP4 needs a card of capability 8.0",
        "use scheme=NVFP4A16",
        hardware=("sm75",),
    ),
    Rule(
        ("vllm",),
        lambda s: s.scheme.number == MXFP4 and not (s.scheme.activations or s.routed),
        "on Blackwell it quantizes MXFP4A16's activations unasked, which the gate does not emulate",
        "use scheme=NVFP4A16",
        verified=False,
        past_loading=True,
        hardware=("any", *BLACKWELL),
    ),
)
