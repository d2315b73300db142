"""Plans the smallest rewrites that give the wanted headroom, from the ranges that the gate saw."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from quantgate.checkpoint.packed import PackedWeight
from quantgate.core.device import HOST
from quantgate.model.run.attention import Span
from quantgate.model.run.runner import Runner
from quantgate.model.structure.layout import (
    INPUT,
    OUTPUT,
    PARTIAL_SUM,
    RESIDUAL_SUM,
    ROTATED_KEYS,
    ROTATED_QUERIES,
    BlockLayout,
    Fold,
    Site,
)
from quantgate.model.structure.rescaling import (
    StreamRoles,
    can_rescale_stream,
    epsilon_of,
    is_projector,
    keeps_epsilon,
    score_traders,
    stream_roles,
)
from quantgate.model.structure.skeleton import is_within, parent_of
from quantgate.repair.rewrites import Change, Rewrite, Scaling, cache_scale_changes, underflow_error
from quantgate.validate.checks.ranges import RangeProfile
from quantgate.validate.limits import FP16_MAX
from quantgate.validate.settings import GateSettings

# About one rounding of fp16. More than this, and headroom is being paid for with accuracy.
MAX_UNDERFLOW_ERROR = 1e-3
# The least headroom to settle for leaves room for 16-bit runs, whose peaks differ a little from fp32's.
LEAST_HEADROOM = 1.1
# Rescaled weights round a little differently, which moves their bound.
PROOF_HEADROOM = 1.02


class OutOfReach(Exception):
    """No rewrite reaches some bound, or the factor that it calls for would cost the weights too much accuracy."""


class ProofTarget(NamedTuple):
    bounds: RangeProfile
    # What a rewrite may cost, in place of MAX_UNDERFLOW_ERROR.
    underflow_error: float


# From the peaks to make room for, and the headroom to leave over them.
Maker = Callable[[RangeProfile, float], Rewrite | None]


def shrink(peaks: Tensor | float, headroom: float) -> Tensor:
    """Return, for each peak, the largest power of two, up to 1, that leaves `headroom`."""
    return (FP16_MAX / headroom / torch.as_tensor(peaks, dtype=torch.float32)).log2().floor().clamp(max=0).exp2()


def beyond_repair(profile: RangeProfile, rewrites: list[Rewrite]) -> list[Site]:
    """Return sites that overflow and that no rewrite reaches, such as SiLU's input or the logits."""
    reached = {site for rewrite in rewrites for site in rewrite.sites}
    return [site for site, peak in profile.peaks.items() if peak > FP16_MAX and site not in reached]


class Planner:
    """Plans rewrites for a model whose type has an entry."""

    def __init__(self, profile: RangeProfile, gate: GateSettings, proof: ProofTarget | None = None) -> None:
        self.profile, self.model, self.spec = profile, profile.model, profile.model.spec
        self.proof, self._profiles = proof, dict[float, RangeProfile]()
        self.least = LEAST_HEADROOM * max(1.0, gate.min_headroom)
        self._flushes = gate.flushes_subnormals

    def plan(self, headroom: float) -> list[Rewrite]:
        headroom = max(headroom, self.least)
        residual = self._settle(self._residual, headroom) if can_rescale_stream(self.spec) else None
        factor = float(residual.scalings[0].factors) if residual else 1.0
        makers: list[Maker] = [partial(self._head, factor)]
        for prefix, layout in self.spec.blocks():
            makers += [partial(self._fold, prefix, layout, fold) for fold in layout.folds]
            makers += [partial(self._scores, prefix, *item) for item in score_traders(self.spec, layout).items()]
        rewrites = [rewrite for rewrite in (residual, *(self._settle(make, headroom) for make in makers)) if rewrite]
        if self.proof and beyond_repair(self.proof.bounds, rewrites):
            raise OutOfReach
        return rewrites

    def _settle(self, make: Maker, wanted: float) -> Rewrite | None:
        """Halve the headroom for as long as it costs accuracy, but keep what is needed to fit at all.

        The room for a proof's bounds is never halved, since part of it proves nothing.
        """
        headroom, tolerated = wanted, self.proof.underflow_error if self.proof else MAX_UNDERFLOW_ERROR
        while (rewrite := make(self._peaks_for(headroom), headroom)) and (headroom > self.least or self.proof):
            if underflow_error(self.model, rewrite, self._flushes) <= tolerated:
                break
            if headroom == self.least:
                raise OutOfReach
            headroom = max(headroom / 2, self.least)
        if rewrite:
            rewrite.settled = headroom != wanted
        return rewrite

    def _peaks_for(self, headroom: float) -> RangeProfile:
        """Return peaks over which this headroom also leaves a proof's bounds theirs."""
        if self.proof and headroom not in self._profiles:
            self._profiles[headroom] = self.profile.raised_by(self.proof.bounds.times(PROOF_HEADROOM / headroom))
        return self._profiles.get(headroom, self.profile)

    def _residual(self, profile: RangeProfile, headroom: float) -> Rewrite | None:
        """Everything that writes to the stream shrinks alike, and the norms' epsilon with it.

        All norms share that epsilon, so what feeds the other norms shrinks too. Where that cannot be done, the
        epsilon stays, and the repair's KL tells what that costs.
        """
        spec = self.spec
        modules, readers, sites = [spec.embedding], [], [Site(spec.embedding, OUTPUT)]
        for prefix, layout in spec.blocks():
            roles = stream_roles(spec, layout)
            modules += [f"{prefix}.{name}" for name in (*roles.writers, *roles.feeders)]
            readers += [f"{prefix}.{name}" for name in roles.readers]
            sites += [site.within(prefix) for site in _stream_sites(layout, roles)]
        # The embedding's whole table counts, not only the rows that the probes used.
        factor = shrink(max(profile.peak_of(sites), self._embedding_peak), headroom)
        if factor == 1:
            return None
        (key, epsilon), power = epsilon_of(spec), profile.quietest_embedding**2
        # An epsilon that stays weighs more against a smaller stream, so the first norm gives so much less.
        loss = 1 - ((power + epsilon) / (power + epsilon / float(factor) ** 2)) ** 0.5
        if self.proof and keeps_epsilon(spec) and loss > self.proof.underflow_error:
            raise OutOfReach
        modules += [name for name in self.model.inventory.untouched if is_projector(spec, name)]
        return Rewrite(
            kind="residual",
            description=f"the residual stream is scaled by 1/{1 / float(factor):.0f}",
            scalings=[
                *(Scaling(name, "outputs", factor) for name in modules),
                *(Scaling(name, "inputs", 1 / factor) for name in readers),
            ],
            config={} if keeps_epsilon(spec) else {key: epsilon * float(factor) ** 2},
            sites=sites,
            quietest=profile.quietest_embedding * float(factor),
        )

    @cached_property
    def _embedding_peak(self) -> float:
        """Return the table's largest value, or what the model makes of the token that has it."""
        table = self.model.tensor(f"{self.spec.embedding}.weight")
        peak, token = torch.maximum(table.amax(1), -table.amin(1)).max(0)
        replay = Runner(self.model, torch.float32, HOST).replay
        replay.record(chunk := replay.chunk([Span(1)], token.view(1, 1)))
        return max(float(peak), float(chunk.hidden.abs().max()))

    def _head(self, residual_factor: float, profile: RangeProfile, headroom: float) -> Rewrite | None:
        """A tied head shrinks with the embedding, and the final norm makes up for it while it has room."""
        site, head, tied = self.spec.final_site, self.spec.head, self.spec.tied
        norm, peaks = site.module, profile.channel_peaks[site]
        if tied and (shrink(peaks / residual_factor, headroom) == 1).all():
            if residual_factor == 1:
                return None
            factor = torch.tensor(residual_factor)
            stored_copy = [Scaling(head, "outputs", factor)] if f"{head}.weight" in self.model.tensors else []
            return Rewrite(
                kind="head",
                description=f"{norm} is scaled by {1 / residual_factor:.0f}, since the head is tied to the embedding",
                scalings=[Scaling(norm, "outputs", 1 / factor), *stored_copy],
                sites=[site],
            )
        rewrite = self._move("head", norm, [head], shrink(peaks, headroom), [site])
        if tied:
            rewrite = rewrite or Rewrite(kind="head", description=f"{norm} has no room to grow", sites=[site])
            rewrite.config = {"tie_word_embeddings": False}
            rewrite.description += f"; {head} is untied from the embedding"
        return rewrite

    def _fold(
        self, prefix: str, layout: BlockLayout, fold: Fold, profile: RangeProfile, headroom: float
    ) -> Rewrite | None:
        producer, consumers = f"{prefix}.{fold.smooth_layer}", [f"{prefix}.{name}" for name in fold.balance_layers]
        sites = [site.within(prefix) for site in layout.sites_of(fold)]
        sums = [profile.kernel_sums[module] for module in consumers if module in profile.kernel_sums]
        produced, read = (profile.channel_peaks[site] for site in sites)
        is_norm, origin = fold.smooth_layer in layout.norm_offsets, fold.origin()
        # What the producer's outputs take, of which the consumers get a power.
        for_readers = (shrink(torch.stack([read, *sums]).amax(0), headroom).log2() / fold.power).floor().exp2()
        factors = for_readers.minimum(shrink(produced if is_norm else produced[origin], headroom))
        return self._move("norm" if is_norm else "inner", producer, consumers, factors, sites, origin, fold.power)

    def _scores(
        self, prefix: str, attention: str, traders: tuple[str, str], profile: RangeProfile, headroom: float
    ) -> Rewrite | None:
        """Scores are products of queries and keys, so whichever has room can take a factor from the other."""
        modules = [f"{prefix}.{name}" for name in traders]
        sites = [
            [Site(module, OUTPUT), Site(f"{prefix}.{attention}", place)]
            for module, place in zip(modules, (ROTATED_QUERIES, ROTATED_KEYS), strict=True)
        ]
        (cool_peak, cool), (hot_peak, hot) = sorted(zip(map(profile.peak_of, sites), modules, strict=True))
        factor = shrink(hot_peak, headroom)
        while factor < 1 and cool_peak / factor > hot_peak * factor * 2:
            factor = factor * 2
        if factor == 1 or max(cool_peak / factor, hot_peak * factor) >= FP16_MAX:
            return None
        return Rewrite(
            kind="scores",
            description=f"a factor of {1 / float(factor):.0f} moves from {hot} to {cool}",
            scalings=[Scaling(hot, "outputs", factor), Scaling(cool, "outputs", 1 / factor)],
            changes=self._score_scales(f"{prefix}.{attention}", factor if hot == modules[1] else 1 / factor),
            sites=sites[0] + sites[1],
        )

    def _score_scales(self, attention: str, key_factor: Tensor) -> list[Change]:
        if not self.model.kv_cache:
            return []
        keys, _, queries, _ = self.model.codec.cache_names
        return [
            *cache_scale_changes(self.model, attention, [keys], key_factor),
            *cache_scale_changes(self.model, attention, queries, 1 / key_factor),
        ]

    def _move(
        self,
        kind: str,
        producer: str,
        consumers: list[str],
        factors: Tensor,
        sites: list[Site],
        origin: Tensor | None = None,
        power: int = 1,
    ) -> Rewrite | None:
        """Shrink the producer's outputs, and enlarge the consumers' weights. `factors` is by consumers' input."""
        if (factors == 1).all():
            return None
        origin = torch.arange(len(factors)) if origin is None else origin
        # Values are cached under one scale, which must follow them.
        is_cached = kind == "inner" and self.model.kv_cache and parent_of(producer) in self.spec.attentions
        scheme, channels = self.model.schemes.get(producer), int(origin.max()) + 1
        blocks = origin // (channels if is_cached else scheme.block_length(channels) if scheme else 1)
        ties, before = [origin, *torch.stack([blocks, *self._groupings(consumers)]).unique(dim=0)], None
        # Inputs of one group share a scale, and inputs from one output share that. Either can spread a factor.
        while before is None or not torch.equal(before, factors):
            before = factors
            for tie in ties:
                factors = _least_of_each(factors, tie)[tie]
        produced = _least_of_each(factors, origin)
        cached = [self.model.codec.cache_names.values] if is_cached else []
        return Rewrite(
            kind=kind,
            description=f"a factor of up to {1 / float(factors.min()):.0f} moves from {int((produced < 1).sum()):,} "
            f"of the {len(produced):,} channels of {producer} to the weights that read them",
            scalings=[
                Scaling(producer, "outputs", produced),
                *(Scaling(name, "inputs", 1 / factors**power) for name in consumers),
            ],
            changes=cache_scale_changes(self.model, parent_of(producer), cached, produced.min()),
            sites=sites,
        )

    def _groupings(self, modules: list[str]) -> Iterator[Tensor]:
        for module in (module for module in modules if module in self.model.schemes):
            weight = self.model.weight(module)
            assert isinstance(weight, PackedWeight)
            # A static scale of the inputs, or a global one, is shared by them all.
            is_whole = weight.global_scale is not None or self.model.schemes[module].has_input_scale
            yield weight.groups.long() * (not is_whole)


def _stream_sites(layout: BlockLayout, roles: StreamRoles) -> Iterator[Site]:
    """Yield the sites that shrink with the residual stream: its sums, and all outputs that are added to it."""
    post_norms = [name for name in roles.writers if name not in layout.linears]
    shrunk_inputs = (*post_norms, *roles.readers, *roles.followers, *roles.fed_norms)
    for site in (tap.site for tap in layout.taps):
        is_written = any(is_within(name, site.module) for name in (*roles.writers, *roles.feeders, *roles.followers))
        if site.kind == OUTPUT and is_written:
            yield from (site, Site(site.module, PARTIAL_SUM))
        elif site.kind == RESIDUAL_SUM or (site.kind == INPUT and site.module in shrunk_inputs):
            yield site
        elif site.kind == INPUT and site.module in layout.norm_offsets and "." not in site.module:
            # A norm of the block itself reads a sum within a sublayer.
            yield site


def _least_of_each(factors: Tensor, classes: Tensor) -> Tensor:
    return torch.ones(int(classes.max()) + 1).scatter_reduce_(0, classes, factors, "amin")
