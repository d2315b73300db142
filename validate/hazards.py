"""Arithmetic inside engines' kernels that overflows although every module's output fits.

Nothing here runs those kernels. Their sums are emulated from the checkpoint's codes and activations.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantgate.checkpoint.packed import PackedWeight
from quantgate.checkpoint.scheme import PER_OUTPUT, Scheme
from quantgate.kernels import ops
from quantgate.model.stored import StoredModel
from quantgate.model.taps import INNER, ROTATED_KEYS, ROTATED_QUERIES, Point
from quantgate.model.tokenizer import Tokenizer
from quantgate.validate import limits
from quantgate.validate.ranges import MAX_FINDINGS, Peak, describe_token
from quantgate.validate.report import Finding
from quantgate.validate.script import Row
from quantgate.validate.settings import HARDWARE, GateSettings

# Sums that provably stay below this are not worked out.
NOTABLE = limits.FP16_MAX / limits.WARN_HEADROOM
LARGEST_4_BIT_CODE = 15
VALUES_AT_ONCE = 1 << 24


def _unscaled_codes(weight: PackedWeight) -> Tensor:
    return weight.codes().float() - weight.zeros.float()[weight.groups]


def exllama_peaks(x: Tensor, load: Callable[[], PackedWeight]) -> Tensor:
    """Of each 8 inputs, the even and the odd ones each make a running fp16 sum of input × code."""
    peaks = x.new_zeros(len(x))
    if x.abs().amax() * 4 * LARGEST_4_BIT_CODE <= NOTABLE:
        return peaks
    weight = load()
    # Under activation order, the kernel first sorts its inputs by group.
    order, spare = weight.groups.argsort(stable=True), -x.shape[1] % 8
    lanes = torch.nn.functional.pad(x[:, order], (0, spare)).unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1, 2)
    codes = torch.nn.functional.pad(_unscaled_codes(weight)[order], (0, 0, 0, spare))
    codes = codes.unflatten(0, (-1, 4, 2)).transpose(1, 2).flatten(0, 1)
    suspects = ((lanes.abs() * codes.abs().amax(-1)).sum(-1) > NOTABLE).nonzero()
    for batch in suspects.split(max(1, VALUES_AT_ONCE // (4 * codes.shape[-1]))) if len(suspects) else ():
        row, lane = batch.T
        sums = (lanes[row, lane, :, None] * codes[lane]).cumsum(1)
        peaks.scatter_reduce_(0, row, sums.abs().amax((1, 2)), "amax")
    return peaks


def marlin_peaks(x: Tensor, load: Callable[[], PackedWeight]) -> Tensor:
    """With one group per output, the whole sum of input × code is rounded before it is scaled."""
    return ops.matmul(x, _unscaled_codes(load())).abs().amax(-1)


@dataclass(frozen=True, kw_only=True)
class Kernel:
    name: str
    arithmetic: str
    peaks: Callable[[Tensor, Callable[[], PackedWeight]], Tensor]
    # The weights that it is emulated for, and those of them that an engine would really give it.
    suits: Callable[[Scheme], bool]
    takes: Callable[[Scheme], bool]
    engines: tuple[str, ...]
    hardware: tuple[str, ...]
    max_rows: int | None = None
    way_out: str


KERNELS = (
    Kernel(
        name="Exllama",
        arithmetic="sums input × unscaled code in fp16, on batches of up to 50 tokens",
        peaks=exllama_peaks,
        suits=lambda scheme: scheme.bits == 4,
        takes=lambda scheme: scheme.sym and scheme.format != "awq",
        engines=("vllm",),
        hardware=("any", "rocm", "sm70"),
        max_rows=50,
        way_out="If it will be served only on NVIDIA cards from sm75 on, name one: validate.hardware=sm80.",
    ),
    Kernel(
        name="Marlin",
        arithmetic="rounds the unscaled sum to fp16 when group_size is -1",
        peaks=marlin_peaks,
        suits=lambda scheme: scheme.bits == 4 and scheme.group_size == PER_OUTPUT,
        takes=lambda scheme: True,
        engines=("vllm", "sglang"),
        hardware=tuple(name for name in HARDWARE if name not in ("rocm", "sm70")),
        way_out="Quantize again with groups, such as group_size=128.",
    ),
)


class Hazards:
    """An observer of an fp32 pass over `rows`."""

    def __init__(self, model: StoredModel, rows: Sequence[Row]) -> None:
        self.model, self.rows = model, rows
        self.kernel_peaks: dict[tuple[Kernel, str], Peak] = {}
        self.score_peaks: dict[str, Peak] = {}
        self._seen: dict[Point, int] = defaultdict(int)
        self._rotated: dict[Point, list[Tensor]] = defaultdict(list)
        # A decoded token can be alone in its batch, and any prompt's first tokens are a prompt too.
        self._smallest_batch = torch.tensor([1 if row.decoded else row.position + 1 for row in rows])
        self._consumers: dict[Point, list[str]] = defaultdict(list)
        for name, linear in model.architecture.linears():
            norm = name.removesuffix(linear.name) + linear.branch.norm
            feed = Point(name, INNER[linear.branch.kind]) if linear.is_writer else Point(norm, "output")
            self._consumers[feed] += [name] if name in model.schemes else []

    def __call__(self, point: Point, values: Tensor) -> None:
        first = self._seen[point]
        self._seen[point] += values.shape[1]
        if point.place in (ROTATED_QUERIES, ROTATED_KEYS):
            self._rotated[point].append(values[0])
        for module in self._consumers.get(point, ()):
            for kernel in (kernel for kernel in KERNELS if kernel.suits(self.model.schemes[module])):
                batches = self._smallest_batch[first : self._seen[point]]
                rows = (batches <= (kernel.max_rows or batches.max())).nonzero()[:, 0]
                if len(rows):
                    self._emulate(kernel, module, values[0, rows], first + rows)

    def _emulate(self, kernel: Kernel, module: str, x: Tensor, rows: Tensor) -> None:
        def load() -> PackedWeight:
            weight = self.model.weight(module)
            assert isinstance(weight, PackedWeight)
            return weight.to(x.device)

        value, row = kernel.peaks(x, load).nan_to_num(0.0).max(0)
        known = self.kernel_peaks.get((kernel, module))
        if value > (known.value if known else NOTABLE):
            self.kernel_peaks[kernel, module] = Peak(float(value), self.rows[int(rows[int(row)])])

    def finish_block(self) -> None:
        rotated, self._rotated = self._rotated, defaultdict(list)
        for module in {point.module for point in rotated}:
            queries, keys = (torch.cat(rotated[Point(module, place)]) for place in (ROTATED_QUERIES, ROTATED_KEYS))
            self._attention_scores(module, queries, keys)

    def _attention_scores(self, module: str, queries: Tensor, keys: Tensor) -> None:
        """The largest |q·k| within any probe. Eager attention rounds it before it scales or masks it."""
        shape = (self.model.architecture.kv_heads, -1, self.model.architecture.head_dim)
        queries, keys = queries.unflatten(1, shape), keys.unflatten(1, shape)[:, :, 0]
        bounds = (queries.norm(dim=-1).amax(-1) * keys.norm(dim=-1).amax(0)).amax(-1)
        suspects = (bounds > limits.FP16_MAX).nonzero()[:, 0].tolist()
        for name in dict.fromkeys(self.rows[row].probe.name for row in suspects):
            own_keys = keys[[index for index, row in enumerate(self.rows) if row.probe.name == name]]
            own = torch.tensor([row for row in suspects if self.rows[row].probe.name == name])
            for batch in own.split(max(1, VALUES_AT_ONCE // (len(own_keys) * self.model.architecture.heads))):
                value, row = torch.einsum("qhgd,khd->qhgk", queries[batch], own_keys).abs().amax((1, 2, 3)).max(0)
                if value > (self.score_peaks[module].value if module in self.score_peaks else limits.FP16_MAX):
                    self.score_peaks[module] = Peak(float(value), self.rows[int(batch[int(row)])])

    def table(self) -> list[dict[str, object]]:
        return [
            peak.entry(Point(module, f"{kernel.name} sum (emulated)"), 1)
            for (kernel, module), peak in self.kernel_peaks.items()
        ]

    def findings(self, settings: GateSettings, tokenizer: Tokenizer) -> Iterator[Finding]:
        def finding(module: str, peak: Peak, what: str, fatal: bool, advice: str | None) -> Finding:
            row = peak.row
            return Finding(
                check="kernel",
                severity="reject" if fatal else "warn",
                message=f"Emulated: {what}. In {module} that reaches {peak.value:,.0f} ({peak.headroom:.2f}× "
                f"headroom), at {describe_token(tokenizer, row.probe, row.position, row.token)}.",
                advice=advice,
                module=module,
                dtype="fp16",
                probe=row.probe.name,
                token=row.position,
                emulated=True,
            )

        found = []
        for (kernel, module), peak in sorted(self.kernel_peaks.items(), key=lambda item: -item[1].value):
            reached = (
                "fp16" in settings.dtypes
                and kernel.takes(self.model.schemes[module])
                and settings.hardware in kernel.hardware
                and not set(settings.engines).isdisjoint(kernel.engines)
            )
            fatal = reached and peak.headroom < settings.min_headroom
            if reached or peak.headroom < 1:
                what = f"vLLM's {kernel.name} kernel {kernel.arithmetic}"
                found.append(finding(module, peak, what, fatal, kernel.way_out if fatal else None))
        yield from sorted(found, key=lambda own: own.severity)[:MAX_FINDINGS]
        for module, peak in list(self.score_peaks.items())[:MAX_FINDINGS]:
            what = "transformers' eager attention keeps q·k in fp16"
            yield finding(module, peak, what, False, "Use sdpa or flash attention, which keep it in fp32.")
