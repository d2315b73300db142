"""The codecs, by the `quant_method` that a config names."""

from quantgate.checkpoint.formats.awq import Awq
from quantgate.checkpoint.formats.codec import Codec
from quantgate.checkpoint.formats.compressed import CompressedTensors
from quantgate.checkpoint.formats.gptq import Gptq

CODECS: dict[str, Codec] = {"gptq": Gptq(), "awq": Awq(), "compressed-tensors": CompressedTensors()}
