"""From the range pass to the smallest rewrites that give the wanted headroom."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial

import torch
from torch import Tensor

from quantgate.checkpoint.packed import PackedWeight
from quantgate.model.families import ProjectionGroup, Sublayer
from quantgate.model.hooks import INNER, PARTIAL_SUM, RESIDUAL_SUM, ROTATED_KEYS, ROTATED_QUERIES, Site
from quantgate.repair.rewrites import Rewrite, Scaling, underflow_error
from quantgate.validate.limits import FP16_MAX
from quantgate.validate.run.references import References
from quantgate.validate.settings import GateSettings

# About one rounding of fp16. More than this, and headroom is being paid for with accuracy.
MAX_UNDERFLOW_ERROR = 1e-3
# The least headroom to settle for leaves room for 16-bit runs, whose peaks differ a little from fp32's.
LEAST_HEADROOM = 1.1


def shrink(peaks: Tensor | float, headroom: float) -> Tensor:
    """For each peak, the largest power of two, up to 1, that leaves `headroom`."""
    return (FP16_MAX / headroom / torch.as_tensor(peaks, dtype=torch.float32)).log2().floor().clamp(max=0).exp2()


class Planner:
    def __init__(self, references: References, gate: GateSettings) -> None:
        self.ranges, self.model = references.ranges, references.ranges.model
        self.architecture, self.family = self.model.architecture, self.model.architecture.family
        self.kernel_sums = references.kernel_overflow.input_peaks(gate)
        self.least = LEAST_HEADROOM * max(1.0, gate.min_headroom)

    def plan(self, headroom: float) -> list[Rewrite]:
        headroom = max(headroom, self.least)
        residual = self._settle(self._residual, headroom)
        factor = float(residual.scalings[0].factors) if residual else 1.0
        makers: list[Callable[[float], Rewrite | None]] = [partial(self._head, factor)]
        for prefix, branch in self.architecture.all_branches():
            makers += [partial(make, prefix, branch) for make in (self._norm, self._scores)]
            makers += [partial(self._inner, prefix, branch, unit) for unit in branch.units]
        return [rewrite for rewrite in (residual, *(self._settle(make, headroom) for make in makers)) if rewrite]

    def beyond_repair(self, rewrites: list[Rewrite]) -> list[Site]:
        """Points that overflow and that no rewrite reaches, such as SiLU's input or the logits."""
        reached = {site for rewrite in rewrites for site in rewrite.sites}
        return [site for (site, _), peak in self.ranges.peaks.items() if peak.headroom < 1 and site not in reached]

    def _settle(self, make: Callable[[float], Rewrite | None], wanted: float) -> Rewrite | None:
        """Halve the headroom for as long as it costs accuracy, but keep what is needed to fit at all."""
        headroom = wanted
        while (rewrite := make(headroom)) and headroom > self.least:
            if underflow_error(self.model, rewrite) <= MAX_UNDERFLOW_ERROR:
                break
            headroom = max(headroom / 2, self.least)
        if rewrite:
            rewrite.settled = headroom < wanted
        return rewrite

    def _residual(self, headroom: float) -> Rewrite | None:
        """Everything that writes to the stream shrinks alike, and the norms' epsilon with it.

        All norms share that epsilon, so what feeds the other norms shrinks too.
        """
        modules, outputs = [self.family.embedding], []
        for prefix, branch in self.architecture.all_branches():
            names = [
                *(unit.out_proj for unit in branch.units),
                *branch.in_projs[: len(branch.head_norms)],
                branch.post_norm,
            ]
            modules += [f"{prefix}.{name}" for name in names if name]
            outputs.append(f"{prefix}.{branch.output}")
        places = ("output", PARTIAL_SUM, RESIDUAL_SUM)
        sites = [Site(name, place) for name in dict.fromkeys(modules + outputs) for place in places]
        # The embedding's whole table counts, not only the rows that the probes used.
        factor = shrink(max(self.ranges.peak_of(set(sites)), self._embedding_peak), headroom)
        if factor == 1:
            return None
        return Rewrite(
            kind="residual",
            description=f"the residual stream is scaled by 1/{1 / float(factor):.0f}",
            scalings=[Scaling(name, "outputs", factor) for name in modules],
            config={"rms_norm_eps": self.architecture.config.rms_norm_eps * float(factor) ** 2},
            sites=sites,
            quietest=self.ranges.quietest_embedding * float(factor),
        )

    @cached_property
    def _embedding_peak(self) -> float:
        low, high = self.model.tensors.load(f"{self.family.embedding}.weight").aminmax()
        return max(-float(low), float(high)) * max(1, self.family.embedding_factor(self.architecture.config))

    def _head(self, residual_factor: float, headroom: float) -> Rewrite | None:
        """A tied head shrinks with the embedding, and the final norm makes up for it while it has room."""
        norm, head = self.family.final_norm, self.family.head
        site = Site(norm, "output")
        peaks = self.ranges.channels[site]
        if self.model.tied and (shrink(peaks / residual_factor, headroom) == 1).all():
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
        if self.model.tied:
            rewrite = rewrite or Rewrite(kind="head", description=f"{norm} has no room to grow", sites=[site])
            rewrite.config = {"tie_word_embeddings": False}
            rewrite.description += f"; {head} is untied from the embedding"
        return rewrite

    def _norm(self, prefix: str, branch: Sublayer, headroom: float) -> Rewrite | None:
        norm, in_projs = f"{prefix}.{branch.norm}", [f"{prefix}.{name}" for name in (*branch.in_projs, *branch.routers)]
        site = Site(norm, "output")
        return self._move("norm", norm, in_projs, shrink(self._feed(site, in_projs), headroom), [site])

    def _inner(self, prefix: str, branch: Sublayer, unit: ProjectionGroup, headroom: float) -> Rewrite | None:
        carrier, writer = f"{prefix}.{unit.smooth_layer}", f"{prefix}.{unit.out_proj}"
        sites = [Site(carrier, "output"), Site(writer, INNER[branch.kind])]
        # Which of the carrier's outputs each of the writer's inputs comes from.
        origin = torch.arange(len(self.ranges.channels[sites[0]]))
        if branch.kind == "attention":
            by_head = origin.view(self.architecture.kv_heads, 1, -1)
            origin = by_head.expand(-1, self.architecture.heads // self.architecture.kv_heads, -1).flatten()
        peaks = torch.maximum(self._feed(sites[1], [writer]), self.ranges.channels[sites[0]][origin])
        return self._move("inner", carrier, [writer], shrink(peaks, headroom), sites, origin)

    def _scores(self, prefix: str, branch: Sublayer, headroom: float) -> Rewrite | None:
        """Scores are products of queries and keys, so whichever has room can take a factor from the other."""
        if branch.kind != "attention":
            return None
        modules = [f"{prefix}.{name}" for name in branch.head_norms or branch.in_projs[:2]]
        sites = [
            [Site(module, "output"), Site(f"{prefix}.{branch.mixer}", place)]
            for module, place in zip(modules, (ROTATED_QUERIES, ROTATED_KEYS), strict=True)
        ]
        sides = zip(map(self.ranges.peak_of, sites), modules, strict=True)
        (cool_peak, cool), (hot_peak, hot) = sorted(sides)
        factor = shrink(hot_peak, headroom)
        while factor < 1 and cool_peak / factor > hot_peak * factor * 2:
            factor = factor * 2
        if factor == 1 or max(cool_peak / factor, hot_peak * factor) >= FP16_MAX:
            return None
        return Rewrite(
            kind="scores",
            description=f"a factor of {1 / float(factor):.0f} moves from {hot} to {cool}",
            scalings=[Scaling(hot, "outputs", factor), Scaling(cool, "outputs", 1 / factor)],
            sites=sites[0] + sites[1],
        )

    def _feed(self, site: Site, consumers: list[str]) -> Tensor:
        """Each channel's peak, or the peak of a kernel's sum that it enters."""
        sums = [self.kernel_sums[module] for module in consumers if module in self.kernel_sums]
        return torch.stack([self.ranges.channels[site], *sums]).amax(0)

    def _move(
        self,
        kind: str,
        producer: str,
        consumers: list[str],
        factors: Tensor,
        sites: list[Site],
        origin: Tensor | None = None,
    ) -> Rewrite | None:
        """Shrink the producer's outputs, and enlarge the consumers' weights. `factors` is by consumers' input."""
        if (factors == 1).all():
            return None
        origin = torch.arange(len(factors)) if origin is None else origin
        ties, before = [origin, *torch.stack([origin, *self._groupings(consumers)]).unique(dim=0)], None
        # Inputs of one group share a scale, and inputs from one output share that. Either can spread a factor.
        while before is None or not torch.equal(before, factors):
            before = factors
            for tie in ties:
                factors = _least_of_each(factors, tie)[tie]
        produced = _least_of_each(factors, origin)
        return Rewrite(
            kind=kind,
            description=f"a factor of up to {1 / float(factors.min()):.0f} moves from {int((produced < 1).sum()):,} "
            f"of the {len(produced):,} channels of {producer} to the weights that read them",
            scalings=[
                Scaling(producer, "outputs", produced),
                *(Scaling(name, "inputs", 1 / factors) for name in consumers),
            ],
            sites=sites,
        )

    def _groupings(self, modules: list[str]) -> Iterator[Tensor]:
        for module in (module for module in modules if module in self.model.schemes):
            weight = self.model.weight(module)
            assert isinstance(weight, PackedWeight)
            yield weight.groups.long()


def _least_of_each(factors: Tensor, classes: Tensor) -> Tensor:
    return torch.ones(int(classes.max()) + 1).scatter_reduce_(0, classes, factors, "amin")
