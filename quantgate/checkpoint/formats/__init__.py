"""The codecs, by the `quant_method` that a config names."""

from quantgate.checkpoint.formats.awq import Awq
from quantgate.checkpoint.formats.codec import Codec
from quantgate.checkpoint.formats.compressed import CompressedTensors
from quantgate.checkpoint.formats.gptq import Gptq

CODECS: dict[str, Codec] = {"gptq": Gptq(), "awq": Awq(), "compressed-tensors": CompressedTensors()}
# The last parts of the names of a packed module's tensors.
PACKED_SUFFIXES = frozenset(
    (
        "qweight",
        "qzeros",
        "scales",
        "g_idx",
        *(f"weight_{part}" for part in ("packed", "scale", "shape", "zero_point", "g_idx")),
    )
)
