"""Finds arithmetic inside engines' kernels that overflows although every module's output fits.

Some kernels round a whole sum of input × code to fp16, and only then apply the output's one scale. With groups, they
scale each weight first and sum in fp32. Nothing here runs them: their sums are emulated, after their sources.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from quantgate.checkpoint.packed import PackedWeight
from quantgate.checkpoint.scheme import FP8, PER_CHANNEL, Scheme
from quantgate.engines.serving import WITHOUT_FP8, rank_linears
from quantgate.evaluate.teacher_forcing import Row
from quantgate.kernels import ops
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.model.structure.layout import ROTATED_KEYS, ROTATED_QUERIES, Site
from quantgate.model.structure.skeleton import leaf_of
from quantgate.report.schema import WARN_HEADROOM, Finding, RangeEntry
from quantgate.validate import limits
from quantgate.validate.checks.ranges import MAX_FINDINGS, Peak, describe_token
from quantgate.validate.probes import Probe
from quantgate.validate.settings import GateSettings

NVIDIA = ("sm75", "sm80", "sm86", "sm89", "sm90", "sm100", "sm120")
# Machete takes a rank's share only in whole tiles of so many inputs and outputs.
MACHETE_TILE = (64, 128)
VALUES_AT_ONCE = 1 << 24


def _unscaled_codes(weight: PackedWeight) -> Tensor:
    if weight.floats:
        return weight.floats.decode(weight.codes()).float()
    return weight.codes().float() - weight.zeros.float()[weight.groups]


def largest_sums(x: Tensor, weight: PackedWeight) -> Tensor:
    """Return the largest sum that each row of `x` leads to."""
    return ops.matmul(x, _unscaled_codes(weight)).abs().amax(-1)


def sum_bounds(magnitudes: Tensor, weight: PackedWeight) -> Tensor:
    """Bound the sums that each input enters, given the most that each input can be."""
    return (magnitudes @ _unscaled_codes(weight).abs_()).max().expand(len(magnitudes))


class Deployment(NamedTuple):
    engine: str
    card: str
    # Whether validate.hardware names the card, and whether the linear has Machete's shapes at every TP.
    is_named: bool
    fits_machete: bool


@dataclass(frozen=True, kw_only=True)
class Kernel:
    name: str
    # The weights that it sums so. Then whether an engine would really give it those.
    suits: Callable[[Scheme], bool]
    takes: Callable[[Scheme, Deployment], bool]

    def site(self, module: str) -> Site:
        return Site(module, f"{self.name} sum (emulated)")


def _marlin_takes(scheme: Scheme, on: Deployment) -> bool:
    lacking = {"vllm": "sm90", "sglang": "sm75"}
    return on.engine in lacking and on.card in NVIDIA and on.card != lacking[on.engine]


def _humming_takes(scheme: Scheme, on: Deployment) -> bool:
    """Humming gets what Machete refuses on an H100, what Marlin refuses elsewhere, and FP8 that runs weight-only."""
    if on.engine != "vllm" or on.card not in NVIDIA:
        return False
    if scheme.number == FP8:
        # Most FP8 models would overflow there, which no card has confirmed. So `any` only warns of it.
        return on.is_named and (on.card in WITHOUT_FP8 or not scheme.activations)
    if on.card == "sm90":
        return scheme.bits not in (4, 8) or not on.fits_machete
    return scheme.bits != 4 and not (scheme.bits == 8 and scheme.sym)


KERNELS = (
    Kernel(name="Marlin", suits=lambda scheme: scheme.is_packed_int and scheme.bits == 4, takes=_marlin_takes),
    Kernel(name="Humming", suits=lambda scheme: scheme.is_packed_int or scheme.number == FP8, takes=_humming_takes),
)


def suited_kernels(scheme: Scheme | None) -> list[Kernel]:
    has_one_scale_each = scheme and scheme.group_size == PER_CHANNEL and scheme.block_outputs == 1
    return [kernel for kernel in KERNELS if scheme and has_one_scale_each and kernel.suits(scheme)]


class KernelChoice:
    """Tells which of the kernels may serve a linear, on the engines and hardware of the settings."""

    def __init__(self, model: StoredModel, settings: GateSettings) -> None:
        self._model, self._settings = model, settings

    def reached(self, module: str) -> Kernel | None:
        scheme, settings = self._model.schemes.get(module), self._settings
        for kernel, engine, card in product(suited_kernels(scheme), settings.engines, settings.cards):
            on = Deployment(engine, card, card == settings.hardware, leaf_of(module) not in self._unfit_for_machete)
            if scheme and kernel.takes(scheme, on):
                return kernel
        return None

    @cached_property
    def _unfit_for_machete(self) -> set[str]:
        model, (inputs, outputs) = self._model, MACHETE_TILE
        linears = (own for tp in self._settings.tp for own in rank_linears(model.spec, model.schemes, "vllm", tp))
        return {linear.leaf for linear in linears if linear.inputs % inputs or linear.fused_outputs % outputs}


class KernelOverflow:
    """Watches an fp32 pass over `rows`, and keeps the kernels' sums that leave less than `headroom`.

    With `only_reached`, it leaves out the kernels that the settings do not reach.
    """

    def __init__(
        self,
        model: StoredModel,
        rows: Sequence[Row[Probe]],
        settings: GateSettings,
        headroom: float,
        only_reached: bool = False,
    ) -> None:
        self.model, self.rows, self._settings, self._notable = model, rows, settings, limits.FP16_MAX / headroom
        self.kernel_peaks: dict[str, Peak] = {}
        self.score_peaks: dict[str, Peak] = {}
        # Until the block ends: the inputs that a kernel would get, and their rows.
        self._inputs: dict[Site, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._rotated: dict[Site, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._kernels: dict[str, Kernel] = {}
        self._reached: set[str] = set()
        # By site, the linears that read it.
        self._fed: dict[Site, list[str]] = defaultdict(list)
        choice = KernelChoice(model, settings)
        for name, linear in model.spec.linears():
            # Routed experts have kernels of their own.
            if linear.expert is None and (suited := suited_kernels(model.schemes.get(name))):
                reached = choice.reached(name)
                self._reached |= {name} if reached and "fp16" in settings.dtypes else set()
                if reached or not only_reached:
                    self._kernels[name] = reached or suited[0]
                    self._fed[linear.input_site.within(name[: -len(linear.name) - 1])].append(name)

    def __call__(self, site: Site, values: Tensor, rows: Tensor) -> None:
        if site.kind in (ROTATED_QUERIES, ROTATED_KEYS):
            self._rotated[site].append((values, rows))
        if site in self._fed and len(rows):
            self._inputs[site].append((values, rows))

    def _kernel_sums(self) -> None:
        inputs, self._inputs = self._inputs, defaultdict(list)
        for site, chunks in inputs.items():
            rows = torch.cat([rows for _, rows in chunks])
            for module in self._fed[site]:
                weight = self.model.weight(module, chunks[0][0].device)
                assert isinstance(weight, PackedWeight)
                value, row = torch.cat([largest_sums(x, weight) for x, _ in chunks]).nan_to_num(0.0).max(0)
                if value > (self.kernel_peaks[module].value if module in self.kernel_peaks else self._notable):
                    self.kernel_peaks[module] = Peak(float(value), self.rows[int(rows[int(row)])])

    def input_peaks(self) -> dict[str, Tensor]:
        """Return, by module, the largest sum that each input enters in a kernel that may serve it."""
        peaks = ((module, peak) for module, peak in self.kernel_peaks.items() if module in self._reached)
        return {module: torch.full((self.model.locations[module].shape[-1],), peak.value) for module, peak in peaks}

    def finish_block(self) -> None:
        self._kernel_sums()
        rotated, self._rotated = self._rotated, defaultdict(list)
        for module in dict.fromkeys(site.module for site in rotated):
            (queries, rows), (keys, _) = (
                map(torch.cat, zip(*rotated[Site(module, kind)], strict=True))
                for kind in (ROTATED_QUERIES, ROTATED_KEYS)
            )
            self._attention_scores(module, queries, keys, rows)

    def _attention_scores(self, module: str, queries: Tensor, keys: Tensor, numbers: Tensor) -> None:
        """Return the largest |q·k| within any probe. Eager attention rounds it before it scales or masks it."""
        heads = self.model.spec.attentions[module]
        shape = (heads.kv, -1, heads.size)
        queries, keys = queries.unflatten(1, shape), keys.unflatten(1, shape)[:, :, 0]
        bounds = (queries.norm(dim=-1).amax(-1) * keys.norm(dim=-1).amax(0)).amax(-1)
        suspects = (bounds > limits.FP16_MAX).nonzero()[:, 0].tolist()
        rows = [self.rows[number] for number in numbers.tolist()] if suspects else []
        members, wanted = defaultdict[Probe, list[int]](list), set(suspects)
        for index, row in enumerate(rows):
            members[row.sequence].append(index)
        for indices in (indices for indices in members.values() if not wanted.isdisjoint(indices)):
            probe_keys, probe_suspects = keys[indices], torch.tensor([index for index in indices if index in wanted])
            for batch in probe_suspects.split(max(1, VALUES_AT_ONCE // (len(probe_keys) * heads.query))):
                value, at = torch.einsum("qhgd,khd->qhgk", queries[batch], probe_keys).abs().amax((1, 2, 3)).max(0)
                if value > (self.score_peaks[module].value if module in self.score_peaks else limits.FP16_MAX):
                    self.score_peaks[module] = Peak(float(value), rows[int(batch[int(at)])])

    def table(self) -> list[RangeEntry]:
        return [peak.entry(self._kernels[module].site(module), 1) for module, peak in self.kernel_peaks.items()]

    def findings(self, tokenizer: Tokenizer) -> Iterator[Finding]:
        def finding(module: str, peak: Peak, what: str, fatal: bool, advice: str | None) -> Finding:
            row = peak.row
            return Finding(
                check="kernel",
                severity="reject" if fatal else "warn",
                message=f"Emulated: {what}. In {module} that reaches {peak.value:,.0f} ({peak.headroom:.2f}× "
                f"headroom), at {describe_token(tokenizer, row.sequence, row.position, row.token)}.",
                advice=advice,
                module=module,
                dtype="fp16",
                probe=row.sequence.name,
                token=row.position,
                emulated=True,
            )

        found, settings = [], self._settings
        for module, peak in sorted(self.kernel_peaks.items(), key=lambda item: -item[1].value):
            reached = module in self._reached
            fatal = reached and peak.headroom < settings.min_headroom
            if fatal or peak.headroom < (WARN_HEADROOM if reached else 1):
                what = f"where the {self._kernels[module].name} kernel serves weights with one scale for each output"
                advice = "Use bf16, or quantize again with groups, such as group_size=128." if fatal else None
                found.append(finding(module, peak, f"{what}, it rounds the unscaled sum to fp16", fatal, advice))
        yield from sorted(found, key=lambda entry: entry.severity)[:MAX_FINDINGS]
        is_default = self.model.spec.skeleton.defaults_to_eager
        fatal = is_default and "transformers" in settings.engines and "fp16" in settings.dtypes
        for module, peak in list(self.score_peaks.items())[:MAX_FINDINGS]:
            what = f"transformers' eager attention{', the default of this type,' * is_default} keeps q·k in fp16"
            cure = "Use bf16." if is_default else "Use bf16, or sdpa or flash attention."
            yield finding(module, peak, what, fatal, f"No rewrite can shrink scores. {cure}")
