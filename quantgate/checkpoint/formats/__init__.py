"""Defines the codecs, by the `quant_method` that a config names."""

from collections.abc import Mapping
from typing import Any

from quantgate.checkpoint.formats.auto_round import AutoRound
from quantgate.checkpoint.formats.awq import Awq
from quantgate.checkpoint.formats.byte_codes import Fp8, ModelOpt
from quantgate.checkpoint.formats.codec import Codec, Writer
from quantgate.checkpoint.formats.compressed import CompressedTensors
from quantgate.checkpoint.formats.gptq import Gptq
from quantgate.core.errors import DamagedCheckpoint, Unsupported

WRITERS: dict[str, Writer] = {"gptq": Gptq(), "awq": Awq(), "compressed-tensors": CompressedTensors()}
CODECS: dict[str, Codec] = {**WRITERS, "fp8": Fp8(), "modelopt": ModelOpt(), "auto-round": AutoRound()}
# The last parts of the names of a packed module's tensors, and of a KV cache's scales.
PACKED_SUFFIXES = frozenset(
    (
        *("qweight", "qzeros", "scales", "g_idx", "input_scale", "input_global_scale"),
        *(f"weight_{part}" for part in ("packed", "shape", "zero_point", "g_idx")),
        *(f"weight_{part}" for part in ("scale", "scale_2", "scale_inv", "global_scale")),
    )
)
CACHE_SUFFIXES = ("k_scale", "v_scale", "q_scale")


def method_of(quantization: Mapping[str, Any]) -> str:
    method = quantization.get("quant_method")
    if not isinstance(method, str):
        raise DamagedCheckpoint("config.json: quantization_config has no quant_method.")
    if method.lower() not in CODECS:
        raise Unsupported(f"The format {method!r:.40} is not supported. Supported: {', '.join(CODECS)}.")
    return method.lower()
