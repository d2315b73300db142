"""Defines what every format provides, and the helpers they share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import regex
import torch
from torch import Tensor

from quantgate.checkpoint.packed import PackedWeight
from quantgate.checkpoint.scheme import PER_CHANNEL, Scheme
from quantgate.checkpoint.tensors import Header
from quantgate.core.errors import BadInput, DamagedCheckpoint, Unsupported
from quantgate.kernels import ops
from quantgate.kernels.layout import FIELD_WIDTHS

FLOATS = ("F16", "BF16", "F32")
WORDS = ("I32",)
INDICES = ("I32", "I64")


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtypes: tuple[str, ...] = FLOATS  # As safetensors names them.
    required: bool = True
    # One that loaders take too.
    other_shape: tuple[int, ...] | None = None
    # Whether engines load it as fp32, whatever they serve in.
    is_fp32_scale: bool = False

    def fits(self, shape: tuple[int, ...]) -> bool:
        return shape in (self.shape, self.other_shape)

    def describes(self, header: Header) -> bool:
        return self.fits(header.shape) and header.dtype in self.dtypes


class TensorSuffixes(NamedTuple):
    """Holds the last parts of the names of a module's tensors."""

    codes: str
    scales: str
    global_scale: str | None = None
    input_scale: str | None = None
    # Whether those two divide what they scale.
    globals_divide: bool = False
    # Whether the scales are [outputs, groups] rather than [groups, outputs].
    scales_by_output: bool = True


class CacheSuffixes(NamedTuple):
    """Names an FP8 KV cache's scales within an attention module. One that is not `required` is 1 if it is absent."""

    keys: str = "k_scale"
    values: str = "v_scale"
    others: tuple[str, ...] = ("q_scale",)
    required: bool = True


class Codec(ABC):
    cache_names = CacheSuffixes()

    def names(self, scheme: Scheme) -> TensorSuffixes:
        return TensorSuffixes("qweight", "scales", scales_by_output=False)

    def scale_shape(self, scheme: Scheme, rows: int, groups: int) -> tuple[int, ...]:
        """Return the stored shape of the scales, for so many outputs or blocks of them, and so many groups."""
        return (rows, groups) if self.names(scheme).scales_by_output else (groups, rows)

    def idle_names(self, scheme: Scheme) -> tuple[str, ...]:
        """Return scalars that a writer may leave with a module, and that engines ignore."""
        return ()

    @abstractmethod
    def scheme_of(self, config: Mapping[str, Any], module: str, packed: bool) -> Scheme | None:
        """Return what `config` says of a module. `packed` decides where the format leaves it to the tensors."""

    def embedding_scheme(self, config: Mapping[str, Any], module: str) -> Scheme | None:
        """Return the scheme of an embedding that is stored packed."""
        raise unsupported("A packed embedding in this format")

    def kv_cache(self, config: Mapping[str, Any]) -> str | None:
        """Return how an FP8 KV cache is scaled, if the config asks for one."""
        return None

    @abstractmethod
    def specs(self, scheme: Scheme, inputs: int, outputs: int) -> dict[str, TensorSpec]:
        """Return the tensors of one module, by the last part of their names."""

    @abstractmethod
    def decode(self, tensors: Mapping[str, Tensor], scheme: Scheme, inputs: int, outputs: int) -> PackedWeight:
        """Build a weight from tensors that fit `specs`."""


class Writer(Codec):
    @abstractmethod
    def describe(
        self, scheme: Scheme, exceptions: Mapping[str, Scheme | None], untouched: Mapping[str, str]
    ) -> dict[str, Any]:
        """Return the `quantization_config` of a checkpoint whose blocks use `scheme`, with `exceptions` by module.

        `untouched` has the paths of whole towers, each with the part that any engine's name for it has.
        """

    @abstractmethod
    def encode(self, weight: PackedWeight, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return the tensors that `decode` reads, for a model whose other tensors have `dtype`."""


def unsupported(what: str) -> Unsupported:
    return Unsupported(f"{what} is not supported. docs/reference/ lists the formats that are.")


def setting(config: Mapping[str, Any], key: str, kind: type, default: Any = None) -> Any:
    value = default if config.get(key) is None else config[key]
    if type(value) is not kind:
        raise DamagedCheckpoint(f"quantization_config.{key} is {value!r:.60}, where a {kind.__name__} belongs.")
    return value


def checked(scheme: Scheme) -> Scheme:
    if not 2 <= scheme.bits <= 8:
        error = BadInput if scheme.bits == 1 else DamagedCheckpoint
        raise error(f"The config says {scheme.bits} bits; quantgate reads 2 to 8.")
    if scheme.group_size < 1 and scheme.group_size != PER_CHANNEL:
        raise DamagedCheckpoint(f"The config's group size, {scheme.group_size}, is impossible.")
    return scheme


def matches(pattern: str, module: str, anywhere: bool = False) -> bool:
    """Match as `re.match` or `re.search` does, with a time limit because the pattern comes from a stranger."""
    try:
        re.compile(pattern)
        return (regex.search if anywhere else regex.match)(pattern, module, timeout=1) is not None
    except (re.error, regex.error, TimeoutError, OverflowError, RecursionError) as error:
        raise DamagedCheckpoint(f"quantization_config has an unusable pattern: {pattern!r:.80}.") from error


def any_module_within(part: str) -> str:
    """Return a pattern for the modules that have these dotted parts in their names."""
    return rf"(.*\.)?{re.escape(part)}(\..*)?$"


def from_stream(words: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int) -> PackedWeight:
    """Build a weight from words that are packed along K."""
    scales, zeros = scales.contiguous(), zeros.contiguous()
    if ((groups < 0) | (groups >= len(scales))).any():
        raise DamagedCheckpoint(f"its g_idx names groups outside the {len(scales)} that have scales")
    if bits in FIELD_WIDTHS:
        return PackedWeight(words.contiguous(), scales, zeros, groups.to(torch.int32), bits)
    return PackedWeight.from_codes(ops.unpack(words, bits, len(groups)), scales, zeros, groups, bits)
