"""Records every site's peak in fp32, since an fp16 run tells nothing after its first NaN."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from quantgate.core.device import upload
from quantgate.core.wording import capitalized
from quantgate.evaluate.teacher_forcing import Row
from quantgate.kernels import ops
from quantgate.model.run.hooks import Peaks
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.model.structure.layout import PARTIAL_SUM, RESIDUAL_SUM, Site
from quantgate.model.structure.sharding import Rank, slice_of
from quantgate.report.schema import WARN_HEADROOM, Finding, RangeEntry, Sighting
from quantgate.validate import limits
from quantgate.validate.probes import Probe
from quantgate.validate.settings import GateSettings

MAX_FINDINGS = 4
Key = TypeVar("Key")
Size = TypeVar("Size")


class Peak(NamedTuple):
    value: float
    row: Row[Probe]

    @property
    def headroom(self) -> float:
        return limits.FP16_MAX / self.value if self.value else torch.inf

    def sighting(self, site: Site) -> Sighting:
        return {"module": site.module, "place": site.kind, "probe": self.row.sequence.name, "token": self.row.position}

    def entry(self, site: Site, tp: int) -> RangeEntry:
        return {**self.sighting(site), "tp": tp, "peak": self.value, "headroom": self.headroom}


class RangeProfile(NamedTuple):
    """Holds what a repair plans from."""

    model: StoredModel
    # In order of execution.
    peaks: dict[Site, float]
    channel_peaks: dict[Site, Tensor]
    # By module, the largest sum that each input enters in a kernel that may serve it.
    kernel_sums: dict[str, Tensor]
    # The root mean square of the smallest embedding used.
    quietest_embedding: float

    def peak_of(self, sites: Iterable[Site]) -> float:
        return max((self.peaks.get(site, 0.0) for site in sites), default=0.0)

    def times(self, factor: float) -> "RangeProfile":
        return self._replace(
            peaks={site: peak * factor for site, peak in self.peaks.items()},
            channel_peaks={site: peaks * factor for site, peaks in self.channel_peaks.items()},
            kernel_sums={module: sums * factor for module, sums in self.kernel_sums.items()},
        )

    def raised_by(self, other: "RangeProfile") -> "RangeProfile":
        return self._replace(
            peaks=_larger(self.peaks, other.peaks, max),
            channel_peaks=_larger(self.channel_peaks, other.channel_peaks, torch.maximum),
            kernel_sums=_larger(self.kernel_sums, other.kernel_sums, torch.maximum),
        )


def _larger(one: Mapping[Key, Size], other: Mapping[Key, Size], pick: Callable[[Size, Size], Size]) -> dict[Key, Size]:
    return {**one, **{key: pick(size, one.get(key, size)) for key, size in other.items()}}


def rows_that_may_reach(size: float, x: Tensor, longest_column: Tensor, bias: Tensor | None) -> Tensor:
    """Return, on the host, the rows of `x` whose product with a weight, or any part of that sum, can be so large."""
    bounds = x.norm(dim=1) * longest_column + (0 if bias is None else bias.abs().max())
    return (~(bounds <= size)).nonzero()[:, 0].cpu()


def quoted_prompt(tokenizer: Tokenizer, tokens: Sequence[int]) -> str:
    """Quote a prompt as a request's JSON would hold it."""
    text = tokenizer.text_of(tokens)
    return f"the token ids {list(tokens)}" if text is None else f"the prompt {json.dumps(text, ensure_ascii=False)}"


def describe_token(tokenizer: Tokenizer, probe: Probe, position: int, token: int) -> str:
    phase = "padding" if position < probe.padding else "prefill" if position < len(probe.tokens) else "decoding"
    prompt = quoted_prompt(tokenizer, probe.tokens) if probe.searched else repr(probe.name)
    return f"token {position} ({tokenizer.decode([token])!r}) of {prompt}, in {phase}"


class Ranges:
    """Watches a pass over `rows`, and keeps each site's peak. For each TP it also works out the ranks' partial sums.

    With `notable`, it leaves out the partial sums that cannot be so large.
    What it sees stays on the device, and shows in `peaks` and `channels` only after `collect`.
    """

    def __init__(self, model: StoredModel, rows: Sequence[Row], tps: Sequence[int], notable: float = 0) -> None:
        self.model, self.rows, self._notable = model, rows, notable
        # Each token's, over all sites.
        self.row_peaks = torch.zeros(len(rows))
        # By site and TP, in order of execution. The TP is 1 for all but partial sums.
        self.peaks: dict[tuple[Site, int], Peak] = {}
        # For a repair: each channel's peak, and the root mean square of the smallest embedding used.
        self.channels: dict[Site, Tensor] = {}
        self.quietest_embedding = torch.inf
        self.idle_experts: list[str] = []
        self._tps = [tp for tp in tps if tp > 1]
        self._rowwise = {
            Site(name, linear.input_site.kind): linear
            for name, linear in model.spec.linears()
            if linear.split == "rowwise"
        }
        spec = model.spec
        folded = (
            site.within(prefix)
            for prefix, layout in spec.blocks()
            for fold in layout.folds
            for site in layout.sites_of(fold)
        )
        self._folded = {spec.final_site, *folded} if spec.family else set()
        self._writers: dict[str, tuple[Tensor, Tensor | None, Tensor]] = {}
        self._row_peaks = Peaks[tuple[Site, int | None]]()
        self._channel_peaks: dict[Site, Tensor] = {}

    def __call__(self, site: Site, values: Tensor, rows: Tensor) -> None:
        sizes = values.abs()
        self.add_rows(site, sizes.amax(-1), rows)
        if site in self._folded:
            by_channel = sizes.amax(0)
            self._channel_peaks[site] = by_channel.maximum(self._channel_peaks.get(site, by_channel))
        if site.module == self.model.spec.embedding:
            powers = sizes.square().mean(-1)
            self.quietest_embedding = min(
                self.quietest_embedding, float(powers.where(powers > 0, torch.inf).min().sqrt())
            )
        if self._tps and site in self._rowwise:
            self._partial_sums(site, values, rows)

    def _partial_sums(self, site: Site, values: Tensor, rows: Tensor) -> None:
        if site.module not in self._writers:
            # Those of one block are kept, since each chunk of tokens needs them again.
            self._writers[site.module] = self.dense(site.module, values.device)
        weight, bias, longest_column = self._writers[site.module]
        if self._notable:
            suspects = rows_that_may_reach(self._notable, values, longest_column, bias)
            values, rows = values[upload(suspects, values.device)], rows[suspects]
        for tp in self._tps if len(rows) else ():
            peaks = []
            for index in range(tp):
                part = slice_of(self._rowwise[site], Rank(index, tp))
                partial = ops.matmul(values[:, part], weight[part])
                peaks.append((partial if bias is None or index else partial + bias).abs().amax(-1))
            self.add_rows(Site(site.module, PARTIAL_SUM), torch.stack(peaks).amax(0), rows, tp)

    def dense(self, module: str, device: torch.device) -> tuple[Tensor, Tensor | None, Tensor]:
        """Return a linear's weight, its bias, and the length of the weight's longest column."""
        weight, bias = self.model.dense(module, device), self.model.bias(module)
        return weight, None if bias is None else upload(bias, device), weight.norm(dim=0).max()

    def add_rows(self, site: Site, peaks: Tensor, rows: Tensor, tp: int = 1) -> None:
        self._row_peaks.add((site, tp), peaks, rows)

    def collect(self) -> None:
        """Call it after each block, and after the pass."""
        for site, peaks in self._channel_peaks.items():
            # They come down with the tokens' peaks, so that the block waits for the device once.
            self._row_peaks.add((site, None), peaks, torch.empty(0))
        self._channel_peaks, self._writers = {}, {}
        for (site, tp), peaks, rows in self._row_peaks.take():
            if tp is None:
                self.channels[site] = peaks.maximum(self.channels.get(site, torch.zeros(())))
                continue
            peaks = peaks.nan_to_num(torch.inf, torch.inf)
            self.row_peaks.scatter_reduce_(0, rows, peaks, "amax")
            value, row = peaks.max(0)
            self.add(site, Peak(float(value), self.rows[int(rows[row])]), tp)

    def add(self, site: Site, peak: Peak, tp: int = 1) -> None:
        if (site, tp) not in self.peaks or peak.value > self.peaks[site, tp].value:
            self.peaks[site, tp] = peak

    def site_peaks(self) -> dict[Site, float]:
        """Return each site's highest peak at any TP."""
        peaks: dict[Site, float] = {}
        for (site, _), peak in self.peaks.items():
            peaks[site] = max(peak.value, peaks.get(site, 0))
        return peaks

    def profile(self, kernel_sums: dict[str, Tensor]) -> RangeProfile:
        return RangeProfile(self.model, self.site_peaks(), self.channels, kernel_sums, self.quietest_embedding)

    def overflows(self, site: Site) -> bool:
        return any(other == site and peak.headroom < 1 for (other, _), peak in self.peaks.items())

    def table(self) -> list[RangeEntry]:
        return [peak.entry(site, tp) for (site, tp), peak in self.peaks.items()]

    def findings(self, source: "Ranges | None", settings: GateSettings, tokenizer: Tokenizer) -> Iterator[Finding]:
        """Yield findings on where headroom first runs out. The table has every site that follows from those."""
        tight = list(self._hot_spots(settings.min_headroom))
        # With fp16 not asked for, only values that fp32 itself cannot hold are fatal.
        fatal = "fp16" in settings.dtypes
        spots = tight or list(self._hot_spots(WARN_HEADROOM))
        # The search for hot spots ends at the first that is infinite, which must not be cut off.
        shown = spots[:MAX_FINDINGS] + [spot for spot in spots[MAX_FINDINGS:] if spot[2].value == torch.inf]
        for site, tp, peak in shown:
            row, value = peak.row, capitalized(site.describe()) + f" at TP={tp}" * (tp > 1)
            inherited = peak.headroom < 1 and source and source.overflows(site)
            idle = site.module.rpartition(".")[0] in self.idle_experts
            yield Finding(
                check="range",
                severity="reject" if tight and (fatal or peak.value == torch.inf) else "warn",
                message=f"{value} reaches {peak.value:,.0f}, which leaves fp16 "
                f"{peak.headroom:.2f}× headroom, at {describe_token(tokenizer, row.sequence, row.position, row.token)}."
                + (" No probe chose this expert; that token came near." if idle else "")
                + (" The source model overflows there too." if inherited else ""),
                module=site.module,
                dtype="fp16",
                tp=tp if tp > 1 else None,
                probe=row.sequence.name,
                token=row.position,
            )

    def _hot_spots(self, headroom: float) -> Iterator[tuple[Site, int, Peak]]:
        hot = {key: peak for key, peak in self.peaks.items() if not peak.headroom >= headroom}
        stream_is_hot = False
        for (site, tp), peak in hot.items():
            if peak.value == torch.inf:
                yield site, tp, peak
                return
            total_is_hot = (Site(site.module, "output"), 1) in hot
            if site.kind == RESIDUAL_SUM:
                # Once the stream is hot, every later sum is.
                if not stream_is_hot and not total_is_hot:
                    yield site, tp, peak
                stream_is_hot = True
            elif site.kind != PARTIAL_SUM or not total_is_hot:
                yield site, tp, peak
