"""Reads and writes the GPTQ format, in both its conventions for zero points."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantgate.checkpoint.formats.codec import (
    INDICES,
    WORDS,
    TensorSpec,
    Writer,
    any_module_within,
    checked,
    from_stream,
    matches,
    setting,
)
from quantgate.checkpoint.packed import PackedWeight, consecutive_groups
from quantgate.checkpoint.scheme import Scheme
from quantgate.core.errors import Unsupported
from quantgate.kernels import ops
from quantgate.kernels.layout import FIELD_WIDTHS

ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}


class Gptq(Writer):
    def describe(
        self, scheme: Scheme, exceptions: Mapping[str, Scheme | None], untouched: Mapping[str, str]
    ) -> dict[str, Any]:
        dynamic: dict[str, Any] = {
            f"{'+' if exception else '-'}:{re.escape(module)}$": (
                {"bits": exception.bits, "group_size": exception.group_size, "desc_act": exception.act_order}
                if exception
                else {}
            )
            for module, exception in exceptions.items()
        } | {f"-:{any_module_within(part)}": {} for part in untouched.values()}
        return {
            "quant_method": "gptq",
            "checkpoint_format": "gptq" if scheme.zero_offset else "gptq_v2",
            "bits": scheme.bits,
            "group_size": scheme.group_size,
            "desc_act": scheme.act_order,
            "sym": scheme.sym,
            "lm_head": False,
        } | ({"dynamic": dynamic} if dynamic else {})

    def scheme_of(self, config: Mapping[str, Any], module: str, packed: bool) -> Scheme | None:
        variant = setting(config, "checkpoint_format", str, config.get("format") or "gptq").lower()
        if variant not in ZERO_OFFSETS:
            raise Unsupported(f"The GPTQ layout {variant!r:.40} is not supported; gptq and gptq_v2 are.")
        if module == "lm_head" and not config.get("lm_head"):
            return None
        rules = setting(config, "dynamic", dict, {})
        rule = next((rule for rule in rules if matches(rule.removeprefix("+:").removeprefix("-:"), module)), "")
        # A list of lists of names within a block. Without it, the tensors tell what is quantized.
        listed = setting(config, "modules_in_block_to_quantize", list, [])
        names = [str(name) for entry in listed for name in (entry if isinstance(entry, list) else [entry])]
        quantized = any(map(module.endswith, names)) if names and module != "lm_head" else packed
        if rule.startswith("-:") or not quantized:
            return None
        config = {**config, **setting(rules, rule, dict, {})}
        # The defaults are transformers'. The engines' rules know who needs a key.
        return checked(
            Scheme(
                format="gptq",
                bits=setting(config, "bits", int),
                group_size=setting(config, "group_size", int, 128),
                sym=setting(config, "sym", bool, True),
                act_order=setting(config, "desc_act", bool, False),
                zero_offset=ZERO_OFFSETS[variant],
            )
        )

    def specs(self, scheme: Scheme, inputs: int, outputs: int) -> dict[str, TensorSpec]:
        groups = scheme.group_count(inputs)
        return {
            "qweight": TensorSpec((scheme.word_count(inputs), outputs), WORDS),
            "qzeros": TensorSpec((groups, scheme.word_count(outputs)), WORDS),
            "scales": TensorSpec((groups, outputs)),
            "g_idx": TensorSpec((inputs,), INDICES, required=scheme.act_order),
        }

    def encode(self, weight: PackedWeight, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        return {
            "qweight": weight.words,
            "qzeros": ops.pack((weight.zeros - scheme.zero_offset).T, scheme.bits).T,
            "scales": weight.scales.half(),
            "g_idx": weight.groups.clone(),
        }

    def decode(self, tensors: Mapping[str, Tensor], scheme: Scheme, inputs: int, outputs: int) -> PackedWeight:
        stored = tensors["qzeros"]
        if scheme.zero_offset and scheme.bits in FIELD_WIDTHS:
            # gptqmodel takes the ones off the whole word, so a zero point of 0 borrows from its neighbour.
            stored = stored + sum(1 << shift for shift in range(0, 32, scheme.bits))
        zeros = ops.unpack(stored.T, scheme.bits, outputs).T
        if scheme.bits not in FIELD_WIDTHS:
            zeros = (zeros + scheme.zero_offset) & scheme.top_code
        in_order = consecutive_groups(inputs, scheme.group_length(inputs), stored.device)
        groups = tensors.get("g_idx", in_order)
        return from_stream(tensors["qweight"], tensors["scales"], zeros, groups, scheme.bits)
