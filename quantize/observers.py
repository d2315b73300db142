"""Watches the calibration tokens pass a block: for overflows, and for the static scales of activations and caches."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantgate.calibrate.statistics import require_finite
from quantgate.checkpoint.formats import WRITERS
from quantgate.checkpoint.numbers import exact_in_16_bits
from quantgate.checkpoint.scheme import Scheme
from quantgate.core.distributed import DistContext
from quantgate.kernels.minifloats import E2M1, E4M3
from quantgate.model.run.attention import intercept_cache
from quantgate.model.run.block import Block
from quantgate.model.run.hooks import Peaks, tap_block
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.layout import RESIDUAL_SUM, Site, Tap
from quantgate.quantize.settings import COMPRESSED
from quantgate.report.schema import Overflow

# Over the largest value that calibration saw. NVFP4's quiet groups pay for more, and FP8 has range to spare.
INPUT_HEADROOM, CACHE_HEADROOM = 2.0, 4.0
# For inputs that were always zero.
LEAST_PEAK = 1e-3


class OverflowWatch:
    """Keeps the largest magnitude at the sites of a block that overflow first."""

    def __init__(self, block: Block) -> None:
        self._peaks, self._largest = Peaks[Site](), dict[Site, float]()
        self.see = self._peaks.see

        def is_watched(tap: Tap) -> bool:
            if linear := block.layout.linears.get(tap.module):
                return linear.writes and (tap.is_input or linear.expert is None)
            return tap.site.kind != RESIDUAL_SUM

        tap_block(block, filter(is_watched, block.layout.taps), lambda site, values, _: self.see(site, values))

    def require_finite(self) -> None:
        """Wait for the peaks so far, and raise at the first that is not finite."""
        for site, peak in self._peaks.take_largest():
            require_finite(peak, site.describe())
            self._largest[site] = max(peak, self._largest.get(site, 0))

    def first_overflow(self) -> Overflow | None:
        self.require_finite()
        for site, peak in self._largest.items():
            if peak > torch.finfo(torch.float16).max:
                return {"module": site.module, "place": site.kind, "peak": peak}
        return None


class StaticScales:
    """Calibrates a block's static scales. Linears that engines fuse share one, and so do the block's experts."""

    def __init__(self, block: Block, schemes: Mapping[str, Scheme], has_kv_cache: bool) -> None:
        self._block, self._codec = block, WRITERS[COMPRESSED]
        self._peaks, self._settled = Peaks[str](), dict[str, float]()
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
        for key, peak in self._peaks.take_largest():
            require_finite(peak, f"what {self._block.prefix}.{key} is calibrated on")
            self._settled[key] = max(peak, self._settled.get(key, 0))

    def forget(self) -> None:
        """Drop the peaks since `settle`, for activations whose size smoothing has changed meanwhile."""
        self._peaks = Peaks()

    def _see_input(self, key: str, linear: nn.Module, args: Any) -> None:
        self._peaks.see(key, args[0])

    def _see_attention(self, scales: list[str], queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        for scale, heads in zip(scales, (queries, keys, values), strict=True):
            self._peaks.see(scale, heads)
        return keys, values

    def tensors(self, source: StoredModel, world: DistContext) -> dict[str, Tensor]:
        if not self.watches:
            return {}
        by_rank, prefix = world.exchange(self._settled), self._block.prefix

        def peak(key: str) -> float:
            return max(LEAST_PEAK, *(peaks.get(key, 0) for peaks in by_rank))

        largest, dtype = E4M3.largest * E2M1.largest, source.tensors.dtype_of(f"{source.spec.embedding}.weight")
        scales = {name: torch.tensor([largest / (INPUT_HEADROOM * peak(key))]) for name, key in self._inputs.items()}
        for name in self._cache:
            scales[name] = exact_in_16_bits(torch.tensor([CACHE_HEADROOM * peak(name) / E4M3.largest])).to(dtype)
        return {f"{prefix}.{name}": scale for name, scale in scales.items()}
