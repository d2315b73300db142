"""Holds what the proof finds: a bound for each site, or the obstacle that ended it."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.layout import Site
from quantgate.validate.checks.kernel_overflow import Kernel
from quantgate.validate.checks.ranges import RangeProfile
from quantgate.validate.limits import FP16_MAX

# The kinds of site that only bounds have.
SCORES, LATENT_QUERIES = "product of queries and keys", "query in the latent space"
STATE, INDEXED = "recurrent state", "input to the scores"
BEFORE = "value before the "


@dataclass
class Bounds:
    # Each channel's, by site in order of execution. A linear's holds for any part of its sum, unless that has a site.
    channels: dict[Site, Tensor] = field(default_factory=dict)
    # By kernel and module, for the sums that each input enters.
    kernel_sums: dict[tuple[Kernel, str], Tensor] = field(default_factory=dict)
    # Where bounding stopped, and why.
    obstacle: tuple[str, str] | None = None

    def add(self, site: Site, bounds: Tensor) -> None:
        """Keep a copy. A module that is called twice has the channels of both calls."""
        self.channels[site] = torch.cat([self.channels.get(site, torch.empty(0)), bounds])

    @property
    def proved(self) -> bool:
        return not self.obstacle and all(bound <= FP16_MAX for bound in self.peaks.values())

    def profile(self, model: StoredModel) -> RangeProfile:
        """Return the bounds for a repair to plan from. A value on the way to a site counts as that site's."""
        sums: dict[str, Tensor] = {}
        for (_, module), bounds in self.kernel_sums.items():
            sums[module] = bounds.maximum(sums.get(module, bounds))
        peaks: dict[Site, float] = {}
        for (module, kind), bounds in self.channels.items():
            site = Site(module, kind.removeprefix(BEFORE))
            peaks[site] = max(float(bounds.max()), peaks.get(site, 0.0))
        return RangeProfile(model, peaks, self.channels, sums, torch.inf)

    @cached_property
    def peaks(self) -> dict[Site, float]:
        sums = {kernel.site(module): sums for (kernel, module), sums in self.kernel_sums.items()}
        return {site: float(bounds.max()) for site, bounds in (self.channels | sums).items()}
