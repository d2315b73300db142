"""The `fp8` format, in which DeepSeek and Qwen publish models. It is only read."""

import re
from collections.abc import Mapping
from typing import Any

from quantgate.checkpoint.formats.byte_codes import ByteCodec
from quantgate.checkpoint.formats.codec import Names, setting, unsupported
from quantgate.checkpoint.scheme import BLOCK, FP8, Activations, Scheme, preset

E4M3_SPELLING = re.compile(r"(torch\.)?((float|fp|f)8_?)?e4m3(fn)?")


def ignored_layers(config: Mapping[str, Any]) -> list[str]:
    return list(
        map(str, setting(config, "ignored_layers", list, []) or setting(config, "modules_to_not_convert", list, []))
    )


class Fp8(ByteCodec):
    def names(self, scheme: Scheme) -> Names:
        # Despite its name, weight_scale_inv multiplies.
        scales = "weight_scale_inv" if scheme.block_outputs > 1 else "weight_scale"
        return Names("weight", scales, input_scale="input_scale" if scheme.has_input_scale else None)

    def scheme_of(self, config: Mapping[str, Any], module: str, packed: bool) -> Scheme | None:
        activations, block = setting(config, "activation_scheme", str, "dynamic"), config.get("weight_block_size")
        if config.get("kv_cache_scheme"):
            raise unsupported("A KV cache scheme in the fp8 format")
        if not E4M3_SPELLING.fullmatch(str(config.get("fmt") or "e4m3").lower()):
            raise unsupported(f"FP8 in the form {config['fmt']!r:.40}")
        if activations not in (("dynamic",) if block else ("dynamic", "static")) or block not in (None, [BLOCK, BLOCK]):
            raise unsupported(f"FP8 with {activations!r:.40} activations and blocks of {block!r:.40}")
        if not packed or module in ignored_layers(config):
            return None
        if block:
            return preset("FP8_BLOCK", "fp8")
        return preset("FP8", "fp8", activations=Activations(FP8, static=activations == "static"))
