"""Calibrates the scales that an engine quantizes activations and the KV cache with."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantgate.calibrate.statistics import absmax, require_finite
from quantgate.checkpoint.formats import WRITERS
from quantgate.checkpoint.scheme import Scheme
from quantgate.core.distributed import DistContext
from quantgate.kernels.minifloats import E2M1, E4M3
from quantgate.model.run.attention import intercept_cache
from quantgate.model.run.block import Block
from quantgate.model.storage.stored import StoredModel
from quantgate.quantize.grid import exact_in_16_bits
from quantgate.quantize.settings import COMPRESSED

# Over the largest value that calibration saw. NVFP4's quiet groups pay for more, and FP8 has range to spare.
INPUT_HEADROOM, CACHE_HEADROOM = 2.0, 4.0
# For inputs that were always zero.
LEAST_PEAK = 1e-3


class StaticScales:
    """Making one starts to watch the block. Linears that engines fuse share a scale, and so do a block's experts."""

    def __init__(self, block: Block, schemes: Mapping[str, Scheme], has_kv_cache: bool) -> None:
        self._block, self._codec = block, WRITERS[COMPRESSED]
        self._peaks: dict[str, Tensor] = {}
        self._settled: dict[str, Tensor] = {}
        # By the name of each scale, that of the peak which it follows.
        self._inputs: dict[str, str] = {}
        self._cache: list[str] = []
        for name, shape in block.layout.linears.items():
            if (scheme := schemes.get(f"{block.prefix}.{name}")) and scheme.has_input_scale:
                key = f"{shape.fused or name}{' output' * shape.writes}"
                self._inputs[f"{shape.location.module}.{self._codec.names(scheme).input_scale}"] = key
                block.linears[name].register_forward_pre_hook(partial(self._see_input, key))
        for path, (name, _) in block.layout.attentions.items() if has_kv_cache else ():
            # vLLM rounds the queries to FP8 as well. Without a scale of their own, they would clip at 448.
            cached = self._codec.cache_names
            self._cache += (scales := [f"{name}.{suffix}" for suffix in (*cached.others, cached.keys, cached.values)])
            intercept_cache(block.find(path), partial(self._see_attention, scales))

    @property
    def watches(self) -> bool:
        return bool(self._inputs or self._cache)

    def settle(self) -> None:
        """Keep the peaks so far, whatever is forgotten later."""
        self._settled = dict(self._peaks)

    def forget(self) -> None:
        """Drop the peaks since `settle`, for activations whose size AWQ has changed meanwhile."""
        self._peaks = dict(self._settled)

    def _see(self, key: str, values: Tensor) -> None:
        peak = absmax(values)
        self._peaks[key] = peak.maximum(self._peaks.get(key, peak))

    def _see_input(self, key: str, linear: nn.Module, args: Any) -> None:
        self._see(key, args[0])

    def _see_attention(self, scales: list[str], queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        for scale, heads in zip(scales, (queries, keys, values), strict=True):
            self._see(scale, heads)
        return keys, values

    def tensors(self, source: StoredModel, world: DistContext) -> dict[str, Tensor]:
        if not self.watches:
            return {}
        own = (
            dict(zip(self._peaks, torch.stack(list(self._peaks.values())).tolist(), strict=True)) if self._peaks else {}
        )
        by_rank, prefix = world.exchange(own), self._block.prefix

        def peak(key: str) -> float:
            for peaks in by_rank:
                require_finite(peaks.get(key, 0), f"what {prefix}.{key} is calibrated on")
            return max(LEAST_PEAK, *(peaks.get(key, 0) for peaks in by_rank))

        reach, dtype = E4M3.largest * E2M1.largest, source.tensors.dtype_of(f"{source.spec.embedding}.weight")
        scales = {name: torch.tensor([reach / (INPUT_HEADROOM * peak(key))]) for name, key in self._inputs.items()}
        for name in self._cache:
            scales[name] = exact_in_16_bits(torch.tensor([CACHE_HEADROOM * peak(name) / E4M3.largest])).to(dtype)
        return {f"{prefix}.{name}": scale for name, scale in scales.items()}
