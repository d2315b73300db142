"""Measures what quantized activations and an FP8 KV cache clip, or flush to zero. No NaN shows either.

A pass in fp32 does both and rounds nothing, so its KL from the plain pass is their doing alone.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from math import sqrt

import torch
from torch import Tensor

from quantgate.checkpoint.numbers import TINY
from quantgate.evaluate.scoring import FP32
from quantgate.evaluate.teacher_forcing import Row, teacher_force
from quantgate.model.run.attention import cache_interceptor, intercept_cache
from quantgate.model.run.block import Block
from quantgate.model.run.hooks import IDLE_EXPERT_TOKENS, Hooks, Peaks
from quantgate.model.run.quantizers import FP8_PRODUCTS, KV_CACHE, CacheQuantizer, Quantizer
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.model.structure.layout import Site
from quantgate.report.schema import Finding, SaturationEntry
from quantgate.validate import limits
from quantgate.validate.checks.cell import drift
from quantgate.validate.checks.ranges import MAX_FINDINGS, Peak, describe_token
from quantgate.validate.probes import Probe
from quantgate.validate.run.references import References

CLIPPED, FLUSHED = "clipped", "flushed to zero"
ADVICE = {
    CLIPPED: "Calibrate again, on data like the prompts that it will get, or use a scheme with dynamic scales.",
    FLUSHED: "Check that the scales were calibrated. If they were, leave this module out, or use scheme=FP8_DYNAMIC.",
}


def activation_error(model: StoredModel, quantizes: frozenset[str]) -> float:
    """Return the relative error that is predicted for linears' inputs, as a root mean square over all their weights."""
    squares = limits.ACTIVATION_ERRORS[KV_CACHE] ** 2 * (KV_CACHE in quantizes)
    for name, linear in model.spec.linears():
        inputs = model.schemes[name].activations if name in model.schemes else None
        if inputs and inputs.number in quantizes:
            share = linear.inputs * linear.outputs / model.spec.weight_count
            # W4AFP8 also rounds its scales, and then their products with the codes.
            roundings = 3 if model.schemes[name].has_fp8_products else 1
            squares += share * roundings * limits.ACTIVATION_ERRORS[inputs.number] ** 2
    return sqrt(squares)


class _Saturating(Hooks):
    """Its observer gets, for each token, the share of a linear's output, or of a key or value, that is lost."""

    def attach(self, block: Block) -> None:
        self.follow_routing(block)
        for name, linear in block.linears.items():
            if isinstance(linear.quantize, Quantizer):
                module = f"{block.prefix}.{name}"
                linear.quantize = partial(self._saturate, module, "inputs", linear.quantize, linear.multiply)
        for path, (name, _) in block.layout.attentions.items():
            if isinstance(quantizer := cache_interceptor(block.find(path)), CacheQuantizer):
                intercept_cache(block.find(path), partial(self._cache, f"{block.prefix}.{name}", quantizer))

    def _saturate(
        self, module: str, what: str, quantizer: Quantizer, read: Callable[[Tensor], Tensor], x: Tensor
    ) -> Tensor:
        (clipped, flushed), sizes = quantizer.saturate(x), read(x).norm(dim=-1, keepdim=True).clamp(min=TINY)
        losses = {FLUSHED: clipped - flushed} | ({CLIPPED: x - clipped} if quantizer.activations.static else {})
        for how, lost in losses.items():
            self.report(Site(module, f"{what} {how}"), read(lost).norm(dim=-1, keepdim=True) / sizes, is_linear=True)
        return flushed

    def _cache(
        self, module: str, quantizer: CacheQuantizer, queries: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor]:
        def by_token(heads: Tensor) -> Tensor:
            return heads.transpose(1, 2).flatten(2)

        return (
            self._saturate(module, "cached keys", quantizer.keys, by_token, keys),
            self._saturate(module, "cached values", quantizer.values, by_token, values),
        )


def measure_saturation(model: StoredModel, references: References, quantizes: frozenset[str]) -> "Saturation":
    """Run a pass that clips and flushes, over the same tokens as the references."""
    saturation = Saturation(model, references.forced.rows)
    hooks = _Saturating(saturation.observe, visits_idle_experts=True)
    runner = Runner(model, torch.float32, references.device, hooks=hooks, quantizes=quantizes - {FP8_PRODUCTS})
    with references.progress.stage("Clipping and flushing", model.spec.num_layers) as advance:
        run = teacher_force(runner, references.forced, advance, saturation.collect)
    if isinstance(quantizer := runner.head.quantize, Quantizer):
        runner.head.quantize = lambda x: quantizer.saturate(x).flushed
    saturation.mean_kl, saturation.window_kl, *_ = drift(references.score_run(run), FP32)
    return saturation


class Saturation:
    """Records what each site loses in a pass over `rows`, and judges it."""

    def __init__(self, model: StoredModel, rows: list[Row[Probe]]) -> None:
        self._rows, self.mean_kl, self.window_kl = rows, 0.0, 0.0
        # By site: the token that loses most, and how many lose a notable share.
        self._worst: dict[Site, Peak] = {}
        self._counts: dict[Site, int] = {}
        # Of the sites in experts with few tokens, those where most tokens lose too much.
        self._broken: list[Site] = []
        self._in_experts = {name for name, linear in model.spec.linears() if linear.expert is not None}
        self._seen = Peaks[Site]()

    def observe(self, site: Site, shares: Tensor, rows: Tensor) -> None:
        # The runner also reports its own sites, such as the embedding.
        if site.kind.endswith((CLIPPED, FLUSHED)):
            self._seen.add(site, shares[:, 0], rows)

    def collect(self) -> None:
        of_experts: dict[Site, list[Tensor]] = defaultdict(list)
        for site, shares, rows in self._seen.take():
            share, row = shares.nan_to_num(0, 0).max(0)
            self._counts[site] = self._counts.get(site, 0) + int((shares > limits.SATURATED_SHARE).sum())
            if share > (self._worst[site].value if site in self._worst else 0.01):
                self._worst[site] = Peak(float(share), self._rows[int(rows[row])])
            if site.module in self._in_experts:
                of_experts[site].append(shares)
        for site, parts in of_experts.items():
            if len(shares := torch.cat(parts)) <= IDLE_EXPERT_TOKENS and shares.median() > limits.RARE_EXPERT_SHARE:
                self._broken.append(site)

    def figures(self) -> dict[str, float]:
        return {"mean": self.mean_kl, "window": self.window_kl}

    def table(self) -> list[SaturationEntry]:
        worst = self._worst.items()
        return [{**peak.sighting(site), "share": peak.value, "tokens": self._counts[site]} for site, peak in worst]

    def findings(self, tokenizer: Tokenizer) -> Iterator[Finding]:
        mean, window = self.mean_kl, self.window_kl
        is_harmless = mean <= limits.SATURATION_KL and window <= limits.SATURATION_WINDOW_KL
        effect = (
            f"All clipping and flushing together cause a KL of {mean:.3g} on average (limit {limits.SATURATION_KL:g}), "
            f"and {window:.3g} at worst (limit {limits.SATURATION_WINDOW_KL:g})."
        )
        # Of the sites that lose about as much as any, the first to run is the likeliest cause.
        most = max((min(1.0, peak.value) for peak in self._worst.values()), default=0)
        least = max(most / 2, limits.SATURATED_SHARE if is_harmless else 0)
        sites = [site for site, peak in self._worst.items() if peak.value >= least]
        if is_harmless and self._broken:
            is_harmless, sites = False, self._broken
            effect = (
                "Few probes choose this expert, but it loses most of its result on most of the tokens nearest to it."
            )
        for site in sites[: 1 if is_harmless else MAX_FINDINGS]:
            share, row = self._worst[site]
            how = CLIPPED if site.kind.endswith(CLIPPED) else FLUSHED
            yield Finding(
                check="saturation",
                severity="warn" if is_harmless else "reject",
                message=f"The {site.kind.removesuffix(how)}of {site.module} are {how}, which changes its result by "
                f"{share:.0%} at {describe_token(tokenizer, row.sequence, row.position, row.token)}. {effect}",
                advice=None if is_harmless else ADVICE[how],
                module=site.module,
                probe=row.sequence.name,
                token=row.position,
                emulated=True,
            )
        if not (sites or is_harmless):
            yield Finding(check="saturation", message=effect, advice=ADVICE[CLIPPED], emulated=True)
