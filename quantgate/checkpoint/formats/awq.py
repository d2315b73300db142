"""Reads and writes AWQ's GEMM layout, whose 4-bit codes are interleaved and packed along the outputs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantgate.checkpoint.formats.codec import WORDS, TensorSpec, Writer, checked, setting
from quantgate.checkpoint.packed import PackedWeight, consecutive_groups
from quantgate.checkpoint.scheme import Scheme
from quantgate.core.errors import Unsupported
from quantgate.kernels import ops

COLUMN_IN_NIBBLE = [0, 2, 4, 6, 1, 3, 5, 7]
NIBBLE_OF_COLUMN = [COLUMN_IN_NIBBLE.index(column) for column in range(8)]


def _pack_outputs(codes: Tensor) -> Tensor:
    return ops.pack(codes.unflatten(1, (-1, 8))[..., COLUMN_IN_NIBBLE].flatten(1).T, 4).T


def _unpack_outputs(words: Tensor, outputs: int) -> Tensor:
    nibbles = ops.unpack(words.T, 4, words.shape[1] * 8).T
    return nibbles.unflatten(1, (-1, 8))[..., NIBBLE_OF_COLUMN].flatten(1)[:, :outputs]


class Awq(Writer):
    def describe(
        self, scheme: Scheme, exceptions: Mapping[str, Scheme | None], untouched: Mapping[str, str]
    ) -> dict[str, Any]:
        return {
            "quant_method": "awq",
            "version": "gemm",
            "bits": scheme.bits,
            "group_size": scheme.group_size,
            # Engines load AWQ only with zero points. Symmetric weights store the middle code.
            "zero_point": True,
            "modules_to_not_convert": list(dict.fromkeys([*exceptions, *untouched, *untouched.values()])) or None,
        }

    def scheme_of(self, config: Mapping[str, Any], module: str, packed: bool) -> Scheme | None:
        version = setting(config, "version", str, config.get("format") or "gemm").lower()
        # The defaults are transformers'. The engines' rules know who needs a key.
        bits = setting(config, "w_bit" if "w_bit" in config else "bits", int, 4)
        if version != "gemm" or bits != 4:
            raise Unsupported(f"Only 4-bit AWQ in the gemm layout is supported, not {bits}-bit {version!r:.40}.")
        skipped = setting(config, "modules_to_not_convert", list, [])
        if module == "lm_head" and not config.get("lm_head"):
            return None
        if any(str(part) in module for part in skipped) or not (packed or skipped):
            return None
        return checked(
            Scheme(
                format="awq",
                bits=bits,
                group_size=setting(config, "q_group_size" if "q_group_size" in config else "group_size", int, 128),
                sym=not setting(config, "zero_point", bool, True),
            )
        )

    def specs(self, scheme: Scheme, inputs: int, outputs: int) -> dict[str, TensorSpec]:
        groups, words = scheme.group_count(inputs), scheme.word_count(outputs)
        return {
            "qweight": TensorSpec((inputs, words), WORDS),
            "qzeros": TensorSpec((groups, words), WORDS),
            "scales": TensorSpec((groups, outputs)),
        }

    def encode(self, weight: PackedWeight, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        return {
            "qweight": _pack_outputs(weight.codes()),
            "qzeros": _pack_outputs(weight.zeros),
            "scales": weight.scales.half(),
        }

    def decode(self, tensors: Mapping[str, Tensor], scheme: Scheme, inputs: int, outputs: int) -> PackedWeight:
        codes, zeros = (_unpack_outputs(tensors[name], outputs) for name in ("qweight", "qzeros"))
        groups = consecutive_groups(inputs, scheme.group_length(inputs), codes.device)
        return PackedWeight.from_codes(codes, tensors["scales"], zeros, groups, scheme.bits)
