"""The load rules for `validate.hardware=cpu`. `make test-engine` holds them against a real vLLM."""

from functools import partial

from quantgate.checkpoint.scheme import BLOCK, FP8, MXFP4, NVFP4
from quantgate.engines.shard import Rule
from quantgate.engines.versions import CPU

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
        lambda s: s.scheme.in_words and s.scheme.bits != 4,
        "on a CPU it has no kernel for {bits}-bit weights with 16-bit activations",
        "use bits=4 or scheme=W8A8",
    ),
    _vllm(
        lambda s: s.scheme.in_words and not s.routed and (s.inputs % 32 != 0 or s.fused_outputs % 32 != 0),
        "on a CPU it needs multiples of 32 inputs and outputs, and a rank has {inputs:,} and {fused_outputs:,}",
        "choose another validate.tp",
        about_shape=True,
    ),
    _vllm(lambda s: s.scheme.number == NVFP4, "on a CPU it has no kernel for NVFP4", "use bits=4"),
    _vllm(lambda s: s.scheme.number == MXFP4, "on a CPU it may have no kernel for MXFP4", "use bits=4", verified=False),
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
