"""Lists the schemes and shapes that engines' kernels refuse, for integers, for floats and on a CPU."""

from functools import partial
from math import gcd

from quantgate.checkpoint.scheme import BLOCK, FP8, INT, MXFP4, MXFP8, NVFP4, PER_CHANNEL
from quantgate.core.cards import CPU
from quantgate.engines.serving import BLACKWELL, SERVERS, WITHOUT_FP8, RankLinear, Rule

KERNEL_GROUP_SIZES = (PER_CHANNEL, 32, 64, 128)
_vllm = partial(Rule, ("vllm",), hardware=(CPU,))
CPU_RULES = (
    Rule(
        ("sglang",),
        lambda s: True,
        "quantgate has no rules for it on a CPU",
        "try it with validate.serve",
        verified=False,
        hardware=(CPU,),
    ),
    _vllm(
        lambda s: s.scheme.is_packed_int and s.scheme.bits != 4,
        "on a CPU it has no kernel for {bits}-bit weights with 16-bit activations",
        "use bits=4 or scheme=W8A8",
    ),
    _vllm(
        lambda s: s.scheme.is_packed_int and not s.routed and (s.inputs % 32 != 0 or s.fused_outputs % 32 != 0),
        "on a CPU it needs multiples of 32 inputs and outputs, and a rank has {inputs:,} and {fused_outputs:,}",
        "choose another validate.tp",
        about_shape=True,
    ),
    _vllm(lambda s: s.scheme.number == NVFP4, "on a CPU it has no kernel for NVFP4", "use bits=4"),
    _vllm(
        lambda s: s.scheme.number in (MXFP4, MXFP8),
        "on a CPU it may have no kernel for {name}",
        "use bits=4",
        verified=False,
    ),
    _vllm(
        lambda s: s.scheme.block_outputs == BLOCK,
        "on a CPU it runs FP8 in blocks only with AMX",
        "use scheme=FP8_DYNAMIC",
        verified=False,
    ),
    _vllm(
        lambda s: s.scheme.number == FP8 and s.scheme.block_outputs not in (1, BLOCK),
        "on a CPU it may fail to join FP8 weights that have one scale each",
        "use scheme=FP8_DYNAMIC",
        verified=False,
    ),
    _vllm(
        lambda s: s.routed,
        "on an x86 CPU it may run quantized experts only with AMX",
        "use modules.skip=[experts]",
        verified=False,
    ),
)


def _has_odd_bits(shard: RankLinear) -> bool:
    return shard.scheme.bits not in (4, 8)


def _straddles(shard: RankLinear) -> bool:
    return shard.grouped and shard.inputs % shard.scheme.group_size != 0


def _halves_groups(shard: RankLinear) -> bool:
    """For GPTQ and AWQ experts, vLLM halves the group down to 32 and repeats the scales."""
    return shard.routed and not shard.stored_as("compressed-tensors") and shard.inputs % 32 == 0


def _has_marlin_tile(shard: RankLinear) -> bool:
    return shard.inputs % 128 == 0 or (shard.inputs % 64 == 0 and -(-shard.fused_outputs // 64) % 2 == 0)


def _needs_marlin(shard: RankLinear) -> bool:
    return shard.routed and shard.stored_as("compressed-tensors") and not shard.grouped


_USE_GROUPS = "use a group_size of 32, 64 or 128"
_NO_MARLIN = (
    "only Marlin takes experts with one scale for each output, and these would go to another kernel",
    _USE_GROUPS,
)
_STRADDLING = (
    "a rank's {inputs:,} inputs are no whole number of groups of {group_size}, so it stops or reads the wrong scales",
    "use a group_size that divides {inputs:,}, or another validate.tp",
)
INTEGER_RULES = (
    Rule(
        ("sglang",),
        lambda s: not s.stored_as("awq"),
        "its kernels for this format need a card of capability 8.0",
        "name other validate.hardware",
        hardware=("sm70", "sm75"),
    ),
    Rule(
        SERVERS,
        lambda s: s.stored_as("gptq") and not s.scheme.sym,
        "it refuses asymmetric weights in the GPTQ format",
        "use format=compressed-tensors or sym=true",
    ),
    Rule(SERVERS, lambda s: s.method == "gptq" and _has_odd_bits(s), "it refuses {bits}-bit GPTQ", "use bits=4"),
    Rule(
        ("vllm",),
        lambda s: s.method == "auto-round" and s.stored_as("gptq") and not s.scheme.zero_offset,
        "it refuses this packing_format of auto-round's",
        "export it as auto_round:auto_gptq or auto_round:auto_awq",
    ),
    Rule(
        SERVERS,
        lambda s: s.stored_as("gptq") and s.scheme.group_size not in KERNEL_GROUP_SIZES,
        "it refuses GPTQ groups of {group_size}",
        "use a group_size of 32, 64, 128 or -1",
    ),
    Rule(
        ("sglang",),
        lambda s: not s.stored_as("gptq") and s.scheme.group_size not in KERNEL_GROUP_SIZES,
        "its fast kernels take no groups of {group_size}",
        "use a group_size of 32, 64, 128 or -1",
        verified=False,
    ),
    Rule(
        ("vllm",),
        lambda s: s.scheme.act_order and s.grouped,
        "it refuses groups in activation order (desc_act with a g_idx)",
        "use static_groups=true",
    ),
    Rule(
        ("transformers",),
        lambda s: s.stored_as("compressed-tensors") and s.scheme.act_order,
        "compressed-tensors 0.21 refuses actorder: group",
        "use static_groups=true",
    ),
    Rule(
        ("sglang",),
        lambda s: s.stored_as("compressed-tensors") and _has_odd_bits(s),
        "it refuses {bits}-bit compressed-tensors",
        "use bits=4",
    ),
    Rule(
        ("sglang",),
        lambda s: s.method == "auto-round",
        "quantgate applies its rules for GPTQ and AWQ to auto-round",
        "export it as GPTQ or AWQ",
        verified=False,
    ),
    Rule(
        ("sglang",),
        lambda s: s.stored_as("compressed-tensors") and s.scheme.bits == 8 and not s.scheme.sym,
        "few of its kernels take asymmetric 8-bit weights",
        "use sym=true",
        verified=False,
    ),
    Rule(
        ("vllm",),
        lambda s: (
            _has_odd_bits(s)
            or s.scheme.group_size not in KERNEL_GROUP_SIZES
            or (s.scheme.bits == 8 and not s.scheme.sym)
        ),
        "such weights go to the Humming kernel on NVIDIA's cards, and there may be none for them on ROCm",
        "use bits=4 with a group_size of 32, 64 or 128",
        verified=False,
        hardware=("rocm",),
    ),
    Rule(("vllm",), lambda s: _straddles(s) and not _halves_groups(s), *_STRADDLING, about_shape=True),
    Rule(
        ("vllm",),
        lambda s: s.stored_as("awq") and not s.grouped and (s.inputs_adjoin or s.routed),
        "it reads AWQ with one scale for each output neither in experts nor where ranks split the inputs",
        _USE_GROUPS,
    ),
    Rule(("vllm",), lambda s: _needs_marlin(s) and (_has_odd_bits(s) or s.hidden_and_inner[0] % 128 != 0), *_NO_MARLIN),
    Rule(("vllm",), _needs_marlin, *_NO_MARLIN, hardware=("any", "sm90", "rocm")),
    Rule(
        ("vllm",),
        lambda s: s.routed and s.stored_as("compressed-tensors") and s.scheme.bits == 8 and not s.scheme.sym,
        "it has no kernel for asymmetric 8-bit experts",
        "use sym=true",
    ),
    Rule(
        ("vllm",),
        lambda s: (
            s.model_type == "granitemoehybrid"
            and s.method == "auto-round"
            and s.routed
            and s.hidden_and_inner[1] % 64 != 0
        ),
        "it reads this type's experts from auto-round only if a rank's width is a multiple of 64",
        "choose another validate.tp",
    ),
    Rule(
        ("vllm",),
        lambda s: s.stored_as("compressed-tensors") and not s.scheme.sym and s.vocabulary * s.scheme.bits % 32 != 0,
        "the zero points of a head with {vocabulary:,} outputs do not fill whole 32-bit words",
        "use modules.sym=[lm_head:true]",
    ),
    Rule(("sglang",), _straddles, *_STRADDLING, about_shape=True),
    Rule(
        SERVERS,
        lambda s: (not s.stored_as("compressed-tensors") or not s.scheme.sym) and s.outputs * s.scheme.bits % 32 != 0,
        "a rank's {outputs:,} outputs do not fill whole 32-bit words",
        "use format=compressed-tensors with sym=true, or another validate.tp",
        about_shape=True,
    ),
    Rule(
        ("sglang",),
        lambda s: s.stored_as("gptq") and not s.routed and (s.inputs % 128 != 0 or s.outputs % 64 != 0),
        "its GPTQ kernel needs multiples of 128 inputs and 64 outputs, and a rank has {inputs:,} and {outputs:,}",
        "choose another validate.tp",
        about_shape=True,
    ),
    Rule(
        ("sglang",),
        lambda s: s.stored_as("compressed-tensors") and not s.routed and not _has_marlin_tile(s),
        "its compressed-tensors kernel needs a multiple of 128 inputs, or of 64 inputs and 128 outputs, and a rank has "
        "{inputs:,} and {fused_outputs:,}",
        "choose another validate.tp",
        about_shape=True,
    ),
    Rule(
        ("sglang",),
        lambda s: s.routed and not s.scheme.sym and s.stored_as("compressed-tensors"),
        "on ROCm, its kernels for compressed-tensors experts take only symmetric weights",
        "use sym=true or format=awq",
        hardware=("rocm",),
    ),
)


def _takes_fp8(shard: RankLinear) -> bool:
    return shard.scheme.has_fp8_products


def _misses_cutlass_tiles(shard: RankLinear) -> bool:
    return (
        any(size % 256 for size in shard.hidden_and_inner)
        if shard.routed
        else bool((shard.inputs | shard.fused_outputs) % 128)
    )


# For W4A8 and W4AFP8, on top of those for their weights.
ROUNDED_INPUT_RULES = (
    Rule(
        ("sglang",),
        lambda s: True,
        "quantgate has no rules for how it loads {name}",
        "serve it with vLLM, or try it with validate.serve",
        verified=False,
    ),
    Rule(
        ("vllm",),
        _takes_fp8,
        "it runs {name} only on a card of capability 9.0",
        "use scheme=W4A16",
        hardware=("sm75", "sm80", "sm86", "sm89", *BLACKWELL, "rocm", CPU),
    ),
    Rule(
        ("vllm",),
        lambda s: _takes_fp8(s) and not (s.scheme.bits == 4 and s.scheme.sym and s.scheme.group_size == 128),
        "beside FP8 activations it takes only symmetric 4-bit weights in groups of 128",
        "use scheme=W4AFP8",
    ),
    Rule(
        ("vllm",),
        _takes_fp8,
        "it runs {name} only in bf16",
        "use validate.dtypes=[bf16]",
        past_loading=True,
        dtype="fp16",
    ),
    Rule(
        ("vllm",),
        lambda s: _takes_fp8(s) and _misses_cutlass_tiles(s),
        "its kernel for {name} needs multiples of 128 inputs and outputs, or of 256 in experts, and a rank has "
        "{inputs:,} and {fused_outputs:,}",
        "choose another validate.tp",
        about_shape=True,
    ),
    Rule(
        ("vllm",),
        lambda s: s.routed and not _takes_fp8(s),
        "it reads experts in {name} only unpacked, for a CPU",
        "use modules.scheme=[experts:W4A16]",
    ),
)


def _cuts_blocks(shard: RankLinear) -> bool:
    adjoined = [shard.inputs] * shard.inputs_adjoin + list(shard.parts if shard.outputs_adjoin else shard.parts[:-1])
    return shard.scheme.block_outputs == BLOCK and any(size % BLOCK for size in adjoined)


def _gets_finer_blocks(shard: RankLinear) -> bool:
    """On a card with FP8, vLLM repeats the scales of experts in the fp8 format, for blocks of down to 32."""
    return shard.routed and shard.stored_as("fp8") and gcd(*shard.hidden_and_inner) % 32 == 0


def _misses_marlins_tiles(shard: RankLinear) -> bool:
    hidden, inner = shard.hidden_and_inner
    return shard.routed and shard.scheme.number == NVFP4 and bool(hidden % 128 or inner % 64)


def _is_read_for_sglang(shard: RankLinear) -> bool:
    is_known = shard.scheme.name in ("FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "NVFP4A16", "W8A8")
    return shard.stored_as("compressed-tensors") and (is_known or (shard.scheme.number == MXFP4 and not shard.routed))


def _has_ragged_group(shard: RankLinear) -> bool:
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
        lambda s: s.scheme.number != FP8 and _has_ragged_group(s),
        "a rank's {inputs:,} inputs are no whole number of groups of {group_size}",
        "choose another validate.tp",
        about_shape=True,
    ),
    Rule(
        ("vllm",),
        lambda s: s.scheme.number == FP8 and _has_ragged_group(s) and not s.inputs_adjoin,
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
