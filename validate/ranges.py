"""The range pass: every point's peak in fp32, where an fp16 run stops telling after its first NaN."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantgate.kernels import ops
from quantgate.model.sharding import Rank, slice_of
from quantgate.model.stored import StoredModel
from quantgate.model.taps import INNER, PARTIAL_SUM, RESIDUAL_SUM, Point
from quantgate.model.tokenizer import Tokenizer
from quantgate.transfers import download, upload
from quantgate.validate import limits
from quantgate.validate.probes import Probe
from quantgate.validate.report import Finding
from quantgate.validate.script import Row
from quantgate.validate.settings import GateSettings

MAX_FINDINGS = 4


class Peak(NamedTuple):
    value: float
    row: Row

    @property
    def headroom(self) -> float:
        return limits.FP16_MAX / self.value if self.value else torch.inf

    def entry(self, point: Point, tp: int) -> dict[str, Any]:
        where = {"probe": self.row.probe.name, "token": self.row.position}
        return {**point._asdict(), "tp": tp, "peak": self.value, "headroom": self.headroom, **where}


def describe_token(tokenizer: Tokenizer, probe: Probe, position: int, token: int) -> str:
    phase = "padding" if position < probe.padding else "prefill" if position < len(probe.tokens) else "decoding"
    return f"token {position} ({tokenizer.decode([token])!r}) of {probe.name!r}, in {phase}"


class Ranges:
    """An observer of a pass over `rows`. For each TP it also works out the ranks' partial sums.

    What it sees stays on the device, and shows in `peaks` and `channels` only after `collect`.
    """

    def __init__(self, model: StoredModel, rows: Sequence[Row], tps: Sequence[int]) -> None:
        self.model, self.rows = model, rows
        # By point and TP, in order of execution. The TP is 1 for all but partial sums.
        self.peaks: dict[tuple[Point, int], Peak] = {}
        # For a repair: each channel's peak, and the root mean square of the smallest embedding used.
        self.channels: dict[Point, Tensor] = {}
        self.quietest_embedding = torch.inf
        self.idle_experts: list[str] = []
        self._tps = [tp for tp in tps if tp > 1]
        self._shapes = dict(model.architecture.linears())
        self._writers: dict[str, tuple[Tensor, Tensor | None]] = {}
        self._row_peaks: list[tuple[Point, int, Tensor, Tensor]] = []
        self._channel_peaks: dict[Point, Tensor] = {}

    def __call__(self, point: Point, values: Tensor, rows: Tensor) -> None:
        sizes = values.abs()
        self._row_peaks.append((point, 1, sizes.amax(-1), rows))
        by_channel = sizes.amax(0)
        self._channel_peaks[point] = by_channel.maximum(self._channel_peaks.get(point, by_channel))
        if point.module == self.model.architecture.family.embedding:
            powers = sizes.square().mean(-1)
            self.quietest_embedding = min(
                self.quietest_embedding, float(powers.where(powers > 0, torch.inf).min().sqrt())
            )
        for tp in self._tps if point.place in INNER.values() else ():
            weight, bias = self._writer(point.module, values.device)
            peaks = []
            for index in range(tp):
                part = slice_of(self.model.architecture, self._shapes[point.module], Rank(index, tp))
                partial = ops.matmul(values[:, part], weight[part])
                peaks.append((partial if bias is None or index else partial + bias).abs().amax(-1))
            self._row_peaks.append((Point(point.module, PARTIAL_SUM), tp, torch.stack(peaks).amax(0), rows))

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
        for (point, tp, _, rows), peaks in zip(seen, arrived, strict=False):
            value, row = peaks.nan_to_num(torch.inf, torch.inf).max(0)
            self.add(point, Peak(float(value), self.rows[int(rows[row])]), tp)
        for point, peaks in zip(channels, arrived[len(seen) :], strict=True):
            # A new tensor, which lets the pinned one go.
            self.channels[point] = peaks.maximum(self.channels.get(point, torch.zeros(())))

    def add(self, point: Point, peak: Peak, tp: int = 1) -> None:
        if (point, tp) not in self.peaks or peak.value > self.peaks[point, tp].value:
            self.peaks[point, tp] = peak

    def peak_of(self, points: Collection[Point]) -> float:
        return max((peak.value for (point, _), peak in self.peaks.items() if point in points), default=0.0)

    def overflows(self, point: Point) -> bool:
        return any(own == point and peak.headroom < 1 for (own, _), peak in self.peaks.items())

    def table(self) -> list[dict[str, Any]]:
        return [peak.entry(point, tp) for (point, tp), peak in self.peaks.items()]

    def findings(self, source: "Ranges | None", settings: GateSettings, tokenizer: Tokenizer) -> Iterator[Finding]:
        """Where headroom first runs out. The table has every point that follows from those."""
        tight = list(self._hot_spots(settings.min_headroom))
        # With fp16 not asked for, only values that fp32 itself cannot hold are fatal.
        fatal = "fp16" in settings.dtypes
        spots = tight or list(self._hot_spots(limits.WARN_HEADROOM))
        for point, tp, peak in spots[:MAX_FINDINGS]:
            row, place = peak.row, f"{point.place} at TP={tp}" if tp > 1 else point.place
            inherited = peak.headroom < 1 and source and source.overflows(point)
            idle = point.module.rpartition(".")[0] in self.idle_experts
            yield Finding(
                check="range",
                severity="reject" if tight and (fatal or peak.value == torch.inf) else "warn",
                message=f"The {place} of {point.module} reaches {peak.value:,.0f}, which leaves fp16 "
                f"{peak.headroom:.2f}× headroom, at {describe_token(tokenizer, row.probe, row.position, row.token)}."
                + (" No probe chose this expert; that token came near." if idle else "")
                + (" The source model overflows there too." if inherited else ""),
                module=point.module,
                dtype="fp16",
                tp=tp if tp > 1 else None,
                probe=row.probe.name,
                token=row.position,
            )

    def _hot_spots(self, headroom: float) -> Iterator[tuple[Point, int, Peak]]:
        hot = {key: peak for key, peak in self.peaks.items() if not peak.headroom >= headroom}
        stream_is_hot = False
        for (point, tp), peak in hot.items():
            total_is_hot = (Point(point.module, "output"), 1) in hot
            if point.place == RESIDUAL_SUM:
                # Once the stream is hot, every later sum is.
                if not stream_is_hot and not total_is_hot:
                    yield point, tp, peak
                stream_is_hot = True
            elif point.place != PARTIAL_SUM or not total_is_hot:
                yield point, tp, peak
            if peak.value == torch.inf:
                return
