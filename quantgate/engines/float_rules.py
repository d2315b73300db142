"""The load rules for FP8, FP4 and W8A8."""

from quantgate.checkpoint.scheme import BLOCK, INT, MXFP4, NVFP4
from quantgate.engines.modes import BLACKWELL
from quantgate.engines.shard import Rule, Shard


def _cuts_blocks(shard: Shard) -> bool:
    """For experts in the fp8 format, vLLM pads or makes a finer grid of scales."""
    is_mended = shard.routed and shard.stored_as("fp8")
    is_cut = (shard.inputs_adjoin and shard.inputs % BLOCK) or (shard.outputs_adjoin and shard.outputs % BLOCK)
    return shard.scheme.block_outputs == BLOCK and bool(is_cut) and not is_mended


def _has_ragged_group(shard: Shard) -> bool:
    return shard.grouped and shard.inputs % shard.scheme.group_size != 0


FLOAT_RULES = (
    Rule(
        ("sglang",),
        lambda s: True,
        "quantgate has no rules for how it loads {name}",
        "serve it with vLLM, or try it with validate.serve",
        verified=False,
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
    Rule(
        ("vllm",),
        _cuts_blocks,
        "a rank's share of a linear, {inputs:,} × {outputs:,}, ends inside a block of 128 × 128",
        "use scheme=FP8_DYNAMIC, or another validate.tp",
        about_shape=True,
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
        hardware=("any", *BLACKWELL),
    ),
)
