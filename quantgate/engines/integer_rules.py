"""The load rules for integer weights with 16-bit activations."""

from quantgate.checkpoint.scheme import PER_CHANNEL
from quantgate.engines.shard import SERVERS, Rule, Shard

KERNEL_GROUP_SIZES = (PER_CHANNEL, 32, 64, 128)


def _has_odd_bits(shard: Shard) -> bool:
    return shard.scheme.bits not in (4, 8)


def _straddles(shard: Shard) -> bool:
    return shard.grouped and shard.inputs % shard.scheme.group_size != 0


def _halves_groups(shard: Shard) -> bool:
    """For GPTQ and AWQ experts, vLLM halves the group down to 32 and repeats the scales."""
    return shard.routed and not shard.stored_as("compressed-tensors") and shard.inputs % 32 == 0


def _has_marlin_tile(shard: Shard) -> bool:
    return shard.inputs % 128 == 0 or (shard.inputs % 64 == 0 and -(-shard.fused_outputs // 64) % 2 == 0)


def _needs_marlin(shard: Shard) -> bool:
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
