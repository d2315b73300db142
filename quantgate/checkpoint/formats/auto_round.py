"""Reads auto-round's integer exports, which have GPTQ's or AWQ's tensors under a config of their own."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from quantgate.checkpoint.formats.awq import Awq
from quantgate.checkpoint.formats.codec import Codec, TensorSpec, checked, matches, setting, unsupported
from quantgate.checkpoint.formats.gptq import Gptq
from quantgate.checkpoint.packed import PackedWeight
from quantgate.checkpoint.scheme import Scheme

# By packing_format, the layout and what is taken off each stored zero point.
PACKINGS = {
    "auto_round:auto_gptq": ("gptq", 1),
    "auto_round:auto_awq": ("awq", 0),
    "auto_round:gptqmodel": ("gptq", 0),
    "auto_round": ("gptq", 0),
}
LAYOUTS = {"gptq": Gptq(), "awq": Awq()}
PATTERN_SIGNS = frozenset("*+?^$()[]{}|\\")


def _exception(config: Mapping[str, Any], module: str) -> Mapping[str, Any]:
    """Find a module's own settings: by its name, else by the end of its name, else by a pattern."""
    extra = setting(config, "extra_config", dict, {})
    names = (name for name in extra if module.endswith(f".{name}"))
    patterns = (key for key in extra if not PATTERN_SIGNS.isdisjoint(key) and matches(key, module, anywhere=True))
    return setting(extra, module if module in extra else next(names, None) or next(patterns, ""), dict, {})


def is_in_quantized_block(config: Mapping[str, Any], module: str) -> bool:
    blocks = config.get("block_name_to_quantize") or config.get("to_quant_block_names") or [""]
    prefixes = tuple(str(block).strip() for block in (blocks if isinstance(blocks, list) else str(blocks).split(",")))
    return module.startswith(prefixes) or module in setting(config, "extra_config", dict, {})


class AutoRound(Codec):
    def scheme_of(self, config: Mapping[str, Any], module: str, packed: bool) -> Scheme | None:
        settings = {**config, **_exception(config, module)}
        packing = setting(config, "packing_format", str, "auto_round:auto_gptq")
        if packing not in PACKINGS:
            raise unsupported(f"auto-round's packing format {packing!r:.60}")
        if not packed or setting(settings, "bits", int) >= 16:
            return None
        (layout, zero_offset), number = PACKINGS[packing], setting(settings, "data_type", str, "int")
        if number != "int" or setting(settings, "act_bits", int, 16) < 16:
            raise unsupported(
                f"auto-round's {number!r:.40} weights with {settings.get('act_bits', 16)}-bit activations"
            )
        if layout == "awq" and settings["bits"] != 4:
            raise unsupported(f"auto-round's AWQ layout at {settings['bits']} bits")
        return checked(
            Scheme(
                format=layout,
                bits=settings["bits"],
                group_size=setting(settings, "group_size", int, 128),
                sym=setting(settings, "sym", bool, True),
                zero_offset=zero_offset,
            )
        )

    def specs(self, scheme: Scheme, inputs: int, outputs: int) -> dict[str, TensorSpec]:
        return LAYOUTS[scheme.format].specs(scheme, inputs, outputs)

    def decode(self, tensors: Mapping[str, Tensor], scheme: Scheme, inputs: int, outputs: int) -> PackedWeight:
        return LAYOUTS[scheme.format].decode(tensors, scheme, inputs, outputs)
