"""What every format provides, and the helpers they share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import regex
import torch
from torch import Tensor

from quantgate.checkpoint.packed import PackedWeight
from quantgate.checkpoint.scheme import PER_CHANNEL, Scheme
from quantgate.core.errors import BadInput, DamagedCheckpoint
from quantgate.kernels import ops

FLOATS = ("F16", "BF16", "F32")
WORDS = ("I32",)
INDICES = ("I32", "I64")
READABLE_BITS = (2, 3, 4, 8)


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtypes: tuple[str, ...] = FLOATS  # As safetensors names them.
    required: bool = True


class Codec(ABC):
    # The tensor whose presence shows that a module is stored packed.
    codes_name: str
    # The scales, and whether they are stored [outputs, groups] rather than [groups, outputs].
    scales_name = "scales"
    scales_by_output = False

    @abstractmethod
    def describe(
        self, scheme: Scheme, exceptions: Mapping[str, Scheme | None], untouched: Mapping[str, str]
    ) -> dict[str, Any]:
        """The `quantization_config` of a checkpoint whose blocks use `scheme`, with `exceptions` by module.

        `untouched` has the paths of whole towers, each with the part that any engine's name for it has.
        """

    @abstractmethod
    def scheme_of(self, config: Mapping[str, Any], module: str, packed: bool) -> Scheme | None:
        """What `config` says of a module. `packed` decides where the format leaves it to the tensors."""

    @abstractmethod
    def specs(self, scheme: Scheme, inputs: int, outputs: int) -> dict[str, TensorSpec]:
        """The tensors of one module, by the last part of their names."""

    @abstractmethod
    def encode(self, weight: PackedWeight, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        """The tensors to store, in a model whose other tensors have `dtype`."""

    @abstractmethod
    def decode(self, tensors: Mapping[str, Tensor], scheme: Scheme, inputs: int, outputs: int) -> PackedWeight:
        """The inverse of `encode`, for tensors that fit `specs`."""


def setting(config: Mapping[str, Any], key: str, kind: type, default: Any = None) -> Any:
    value = default if config.get(key) is None else config[key]
    if type(value) is not kind:
        raise DamagedCheckpoint(f"quantization_config.{key} is {value!r:.60}, where a {kind.__name__} belongs.")
    return value


def checked(scheme: Scheme) -> Scheme:
    if scheme.bits not in READABLE_BITS:
        error = BadInput if 1 <= scheme.bits <= 8 else DamagedCheckpoint
        raise error(f"The config says {scheme.bits} bits; quantgate reads 2, 3, 4 and 8.")
    if scheme.group_size < 1 and scheme.group_size != PER_CHANNEL:
        raise DamagedCheckpoint(f"The config's group size, {scheme.group_size}, is impossible.")
    return scheme


def matches(pattern: str, module: str) -> bool:
    """`re.match`, with a time limit because the pattern comes from a stranger's config."""
    try:
        re.compile(pattern)
        return regex.match(pattern, module, timeout=1) is not None
    except (re.error, regex.error, TimeoutError, OverflowError, RecursionError) as error:
        raise DamagedCheckpoint(f"quantization_config has an unusable pattern: {pattern!r:.80}.") from error


def any_module_within(part: str) -> str:
    """A pattern for the modules that have these dotted parts in their names."""
    return rf"(.*\.)?{re.escape(part)}(\..*)?$"


def unpack_stream(words: Tensor, bits: int, rows: int) -> Tensor:
    """`ops.unpack`, and also 3 bits, where the words are one bit stream and a code may span two."""
    if bits in ops.FIELD_WIDTHS:
        return ops.unpack(words, bits, rows)
    first_bit = torch.arange(rows, device=words.device) * bits
    unsigned = torch.nn.functional.pad(words, (0, 0, 0, 1)).long() & 0xFFFFFFFF
    pairs = unsigned[:-1] | unsigned[1:] << 32
    return ((pairs[first_bit // 32] >> (first_bit % 32)[:, None]) & ((1 << bits) - 1)).to(torch.uint8)


def from_stream(words: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int) -> PackedWeight:
    """Build a weight from words that are packed along K."""
    scales, zeros = scales.contiguous(), zeros.contiguous()
    if ((groups < 0) | (groups >= len(scales))).any():
        raise DamagedCheckpoint(f"its g_idx names groups outside the {len(scales)} that have scales")
    if bits in ops.FIELD_WIDTHS:
        return PackedWeight(words.contiguous(), scales, zeros, groups.to(torch.int32), bits)
    return PackedWeight.from_codes(unpack_stream(words, bits, len(groups)), scales, zeros, groups, bits)
