"""The range pass: every site's peak in fp32, where an fp16 run stops telling after its first NaN."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantgate.core.transfers import download, upload
from quantgate.kernels import ops
from quantgate.model.layout import PARTIAL_SUM, RESIDUAL_SUM, Site
from quantgate.model.sharding import Rank, slice_of
from quantgate.model.stored import StoredModel
from quantgate.model.tokenizer import Tokenizer
from quantgate.report.schema import WARN_HEADROOM, Finding
from quantgate.validate import limits
from quantgate.validate.probes import Probe
from quantgate.validate.run.teacher_forcing import Row
from quantgate.validate.settings import GateSettings

MAX_FINDINGS = 4


class Peak(NamedTuple):
    value: float
    row: Row

    @property
    def headroom(self) -> float:
        return limits.FP16_MAX / self.value if self.value else torch.inf

    def entry(self, site: Site, tp: int) -> dict[str, Any]:
        where = {"probe": self.row.probe.name, "token": self.row.position}
        return {**site._asdict(), "tp": tp, "peak": self.value, "headroom": self.headroom, **where}


class RangeProfile(NamedTuple):
    """What a repair plans from."""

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


def describe_token(tokenizer: Tokenizer, probe: Probe, position: int, token: int) -> str:
    phase = "padding" if position < probe.padding else "prefill" if position < len(probe.tokens) else "decoding"
    return f"token {position} ({tokenizer.decode([token])!r}) of {probe.name!r}, in {phase}"


class Ranges:
    """An observer of a pass over `rows`. For each TP it also works out the ranks' partial sums.

    What it sees stays on the device, and shows in `peaks` and `channels` only after `collect`.
    """

    def __init__(self, model: StoredModel, rows: Sequence[Row], tps: Sequence[int]) -> None:
        self.model, self.rows = model, rows
        # By site and TP, in order of execution. The TP is 1 for all but partial sums.
        self.peaks: dict[tuple[Site, int], Peak] = {}
        # For a repair: each channel's peak, and the root mean square of the smallest embedding used.
        self.channels: dict[Site, Tensor] = {}
        self.quietest_embedding = torch.inf
        self.idle_experts: list[str] = []
        self._tps = [tp for tp in tps if tp > 1]
        self._rowwise = {
            Site(name, linear.input_site.place): linear
            for name, linear in model.architecture.linears()
            if linear.split == "rowwise"
        }
        self._writers: dict[str, tuple[Tensor, Tensor | None]] = {}
        self._row_peaks: list[tuple[Site, int, Tensor, Tensor]] = []
        self._channel_peaks: dict[Site, Tensor] = {}

    def __call__(self, site: Site, values: Tensor, rows: Tensor) -> None:
        sizes = values.abs()
        self._row_peaks.append((site, 1, sizes.amax(-1), rows))
        if self.model.architecture.family:
            by_channel = sizes.amax(0)
            self._channel_peaks[site] = by_channel.maximum(self._channel_peaks.get(site, by_channel))
        if site.module == self.model.architecture.embedding:
            powers = sizes.square().mean(-1)
            self.quietest_embedding = min(
                self.quietest_embedding, float(powers.where(powers > 0, torch.inf).min().sqrt())
            )
        for tp in self._tps if site in self._rowwise else ():
            weight, bias = self._writer(site.module, values.device)
            peaks = []
            for index in range(tp):
                part = slice_of(self._rowwise[site], Rank(index, tp))
                partial = ops.matmul(values[:, part], weight[part])
                peaks.append((partial if bias is None or index else partial + bias).abs().amax(-1))
            self._row_peaks.append((Site(site.module, PARTIAL_SUM), tp, torch.stack(peaks).amax(0), rows))

    def _writer(self, module: str, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """Those of one block are kept, since each chunk of tokens needs them again."""
        if module not in self._writers:
            bias = self.model.bias(module)
            self._writers[module] = self.model.dense(module, device), None if bias is None else upload(bias, device)
        return self._writers[module]

    def collect(self) -> None:
        """Call it after each block, and after the pass."""
        seen, channels = self._row_peaks, self._channel_peaks
        self._row_peaks, self._channel_peaks, self._writers = [], {}, {}
        arrived = download([*(peaks for _, _, peaks, _ in seen), *channels.values()])
        for (site, tp, _, rows), peaks in zip(seen, arrived, strict=False):
            value, row = peaks.nan_to_num(torch.inf, torch.inf).max(0)
            self.add(site, Peak(float(value), self.rows[int(rows[row])]), tp)
        for site, peaks in zip(channels, arrived[len(seen) :], strict=True):
            # A new tensor, which lets the pinned one go.
            self.channels[site] = peaks.maximum(self.channels.get(site, torch.zeros(())))

    def add(self, site: Site, peak: Peak, tp: int = 1) -> None:
        if (site, tp) not in self.peaks or peak.value > self.peaks[site, tp].value:
            self.peaks[site, tp] = peak

    def overflows(self, site: Site) -> bool:
        return any(other == site and peak.headroom < 1 for (other, _), peak in self.peaks.items())

    def table(self) -> list[dict[str, Any]]:
        return [peak.entry(site, tp) for (site, tp), peak in self.peaks.items()]

    def findings(self, source: "Ranges | None", settings: GateSettings, tokenizer: Tokenizer) -> Iterator[Finding]:
        """Where headroom first runs out. The table has every site that follows from those."""
        tight = list(self._hot_spots(settings.min_headroom))
        # With fp16 not asked for, only values that fp32 itself cannot hold are fatal.
        fatal = "fp16" in settings.dtypes
        spots = tight or list(self._hot_spots(WARN_HEADROOM))
        for site, tp, peak in spots[:MAX_FINDINGS]:
            row, place = peak.row, f"{site.place} at TP={tp}" if tp > 1 else site.place
            inherited = peak.headroom < 1 and source and source.overflows(site)
            idle = site.module.rpartition(".")[0] in self.idle_experts
            yield Finding(
                check="range",
                severity="reject" if tight and (fatal or peak.value == torch.inf) else "warn",
                message=f"The {place} of {site.module} reaches {peak.value:,.0f}, which leaves fp16 "
                f"{peak.headroom:.2f}× headroom, at {describe_token(tokenizer, row.probe, row.position, row.token)}."
                + (" No probe chose this expert; that token came near." if idle else "")
                + (" The source model overflows there too." if inherited else ""),
                module=site.module,
                dtype="fp16",
                tp=tp if tp > 1 else None,
                probe=row.probe.name,
                token=row.position,
            )

    def _hot_spots(self, headroom: float) -> Iterator[tuple[Site, int, Peak]]:
        hot = {key: peak for key, peak in self.peaks.items() if not peak.headroom >= headroom}
        stream_is_hot = False
        for (site, tp), peak in hot.items():
            total_is_hot = (Site(site.module, "output"), 1) in hot
            if site.place == RESIDUAL_SUM:
                # Once the stream is hot, every later sum is.
                if not stream_is_hot and not total_is_hot:
                    yield site, tp, peak
                stream_is_hot = True
            elif site.place != PARTIAL_SUM or not total_is_hot:
                yield site, tp, peak
            if peak.value == torch.inf:
                return
