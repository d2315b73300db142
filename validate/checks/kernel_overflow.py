"""Arithmetic inside engines' kernels that overflows although every module's output fits.

Nothing here runs those kernels. Their sums are emulated from the checkpoint's codes and activations.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from quantgate.checkpoint.packed import PackedWeight
from quantgate.checkpoint.scheme import PER_CHANNEL, Scheme
from quantgate.core.transfers import upload
from quantgate.engines.integer_rules import KERNEL_GROUP_SIZES
from quantgate.engines.versions import CPU
from quantgate.kernels import ops
from quantgate.model.layout import ROTATED_KEYS, ROTATED_QUERIES, Site
from quantgate.model.stored import StoredModel
from quantgate.model.tokenizer import Tokenizer
from quantgate.report.schema import WARN_HEADROOM, Finding
from quantgate.validate import limits
from quantgate.validate.checks.ranges import MAX_FINDINGS, Peak, describe_token
from quantgate.validate.probes import Probe
from quantgate.validate.run.teacher_forcing import Row
from quantgate.validate.settings import GateSettings

LARGEST_4_BIT_CODE = 15
VALUES_AT_ONCE = 1 << 24


def _unscaled_codes(weight: PackedWeight) -> Tensor:
    return weight.codes().float() - weight.zeros.float()[weight.groups]


class Sums(NamedTuple):
    """The largest sum that each row leads to, and the largest that each input enters."""

    by_row: Tensor
    by_input: Tensor


def _lanes(x: Tensor, weight: PackedWeight) -> tuple[Tensor, Tensor]:
    """Inputs as [rows, lanes, 4] and codes as [lanes, 4, outputs]. The kernel first sorts its inputs by group."""
    order, spare = weight.groups.argsort(stable=True), -x.shape[1] % 8
    lanes = torch.nn.functional.pad(x[:, order], (0, spare)).unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1, 2)
    codes = torch.nn.functional.pad(_unscaled_codes(weight)[order], (0, 0, 0, spare))
    return lanes, codes.unflatten(0, (-1, 4, 2)).transpose(1, 2).flatten(0, 1)


def _by_input(by_lane: Tensor, weight: PackedWeight) -> Tensor:
    return by_lane.view(-1, 1, 2).expand(-1, 4, -1).flatten()[weight.groups.argsort(stable=True).argsort()]


def exllama_bounds(x: Tensor, weight: PackedWeight) -> Tensor:
    lanes, codes = _lanes(x[None], weight)
    return _by_input((lanes[0] * codes.abs().amax(-1)).sum(-1), weight)


def exllama_sums(x: Tensor, weight: PackedWeight, notable: float) -> Sums:
    """Of each 8 inputs, the even and the odd ones each make a running fp16 sum of input × code.

    Sums that provably stay below `notable` are not worked out, and count as zero.
    """
    lanes, codes = _lanes(x, weight)
    suspects = ((lanes.abs() * codes.abs().amax(-1)).sum(-1) > notable).nonzero()
    peaks = x.new_zeros(lanes.shape[:2])
    for batch in suspects.split(max(1, VALUES_AT_ONCE // (4 * codes.shape[-1]))) if len(suspects) else ():
        row, lane = batch.T
        peaks[row, lane] = (lanes[row, lane, :, None] * codes[lane]).cumsum(1).abs().amax((1, 2))
    return Sums(peaks.amax(1), _by_input(peaks.amax(0), weight))


def marlin_bounds(x: Tensor, weight: PackedWeight) -> Tensor:
    return (x @ _unscaled_codes(weight).abs_()).max().expand(len(x))


def marlin_sums(x: Tensor, weight: PackedWeight, notable: float) -> Sums:
    """With one group per output, the whole sum of input × code is rounded before it is scaled."""
    by_row = ops.matmul(x, _unscaled_codes(weight)).abs().amax(-1)
    return Sums(by_row, by_row.max().expand(x.shape[1]))


@dataclass(frozen=True, kw_only=True)
class Kernel:
    name: str
    arithmetic: str
    sums: Callable[[Tensor, PackedWeight, float], Sums]
    # From the most that each input can be, the most that any sum which it enters can be.
    bounds: Callable[[Tensor, PackedWeight], Tensor]
    # The most that a sum can be, over the largest input.
    gain: float = torch.inf
    # The weights that it is emulated for. Then whether an engine, on some hardware, would really give it those.
    suits: Callable[[Scheme], bool]
    takes: Callable[[Scheme, str, str], bool]
    max_rows: int | None = None
    way_out: str

    def site(self, module: str) -> Site:
        return Site(module, f"{self.name} sum (emulated)")

    def is_reached(self, scheme: Scheme, settings: GateSettings) -> bool:
        return "fp16" in settings.dtypes and self in reached_kernels(scheme, settings)


def _exllama_takes(scheme: Scheme, engine: str, hardware: str) -> bool:
    """It gets the groups that the kernels before it refuse. vLLM allows such groups only in compressed-tensors."""
    others_take = (*KERNEL_GROUP_SIZES, *((16, 256) if hardware == "rocm" else ()))
    is_left = scheme.sym and scheme.format == "compressed-tensors" and scheme.group_size not in others_take
    return engine == "vllm" and hardware not in ("sm70", "sm90", CPU) and is_left


def _marlin_takes(scheme: Scheme, engine: str, hardware: str) -> bool:
    """On an H100, vLLM prefers Machete and Humming."""
    lacking = {"vllm": ("rocm", "sm70", "sm90"), "sglang": ("rocm", "sm70", "sm75")}
    return engine in lacking and hardware not in (*lacking[engine], CPU)


KERNELS = (
    Kernel(
        name="Exllama",
        arithmetic="sums input × unscaled code in fp16, on batches of up to 50 tokens",
        sums=exllama_sums,
        bounds=exllama_bounds,
        gain=4 * LARGEST_4_BIT_CODE,
        suits=lambda scheme: scheme.in_words and scheme.bits == 4,
        takes=_exllama_takes,
        max_rows=50,
        way_out="With a group_size of 32, 64 or 128, vLLM takes another kernel.",
    ),
    Kernel(
        name="Marlin",
        arithmetic="rounds the unscaled sum to fp16 when group_size is -1",
        sums=marlin_sums,
        bounds=marlin_bounds,
        suits=lambda scheme: scheme.in_words and scheme.bits == 4 and scheme.group_size == PER_CHANNEL,
        takes=_marlin_takes,
        way_out="Quantize again with groups, such as group_size=128.",
    ),
)


def reached_kernels(scheme: Scheme | None, settings: GateSettings) -> list[Kernel]:
    """Those that may serve a linear in fp16, on the engines and hardware of the settings."""
    served = list(product(settings.engines, settings.cards))
    return [
        kernel
        for kernel in KERNELS
        if scheme and kernel.suits(scheme) and any(kernel.takes(scheme, *on) for on in served)
    ]


class KernelOverflow:
    """An observer of an fp32 pass over `rows`. It keeps the sums that leave less than `headroom`.

    With `only_under`, it leaves out the kernels that those settings do not reach.
    """

    def __init__(
        self, model: StoredModel, rows: Sequence[Row], headroom: float, only_under: GateSettings | None = None
    ) -> None:
        self.model, self.rows, self._notable = model, rows, limits.FP16_MAX / headroom
        self._by_input: dict[tuple[Kernel, str], Tensor] = {}
        self.kernel_peaks: dict[tuple[Kernel, str], Peak] = {}
        self.score_peaks: dict[str, Peak] = {}
        # Until the block ends: the inputs that a kernel would get, and their rows.
        self._inputs: dict[tuple[Kernel, Site], list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._rotated: dict[Site, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        # A decoded token can be alone in its batch, and any prompt's first tokens are a prompt too.
        self._smallest_batch = torch.tensor([1 if row.decoded else row.position + 1 for row in rows])
        # By kernel and site, the linears that read it.
        self._fed: dict[tuple[Kernel, Site], list[str]] = defaultdict(list)
        for name, linear in model.architecture.linears():
            # Routed experts have kernels of their own.
            if (scheme := model.schemes.get(name)) and linear.expert is None:
                for kernel in reached_kernels(scheme, only_under) if only_under else KERNELS:
                    if kernel.suits(scheme):
                        self._fed[kernel, linear.input_site.within(name[: -len(linear.name) - 1])].append(name)

    def __call__(self, site: Site, values: Tensor, rows: Tensor) -> None:
        if site.place in (ROTATED_QUERIES, ROTATED_KEYS):
            self._rotated[site].append((values, rows))
        for kernel in (kernel for kernel in KERNELS if (kernel, site) in self._fed):
            batches = self._smallest_batch[rows]
            if len(taken := (batches <= (kernel.max_rows or batches.max())).nonzero()[:, 0]):
                self._inputs[kernel, site].append((values[upload(taken, values.device)], rows[taken]))

    def _kernel_sums(self) -> None:
        inputs, self._inputs = self._inputs, defaultdict(list)
        peaks = [x.abs().amax() for chunks in inputs.values() for x, _ in chunks]
        in_turn = iter(torch.stack(peaks).tolist() if peaks else ())
        for (kernel, site), chunks in inputs.items():
            suspects = [chunk for chunk in chunks if not next(in_turn) * kernel.gain <= self._notable]
            for module in self._fed[kernel, site] if suspects else ():
                weight = self.model.weight(module, suspects[0][0].device)
                assert isinstance(weight, PackedWeight)
                for x, rows in suspects:
                    self._note_sums((kernel, module), kernel.sums(x, weight, self._notable), rows)

    def _note_sums(self, key: tuple[Kernel, str], sums: Sums, rows: Tensor) -> None:
        value, row = sums.by_row.nan_to_num(0.0).max(0)
        if value > self._notable:
            self._by_input[key] = sums.by_input.cpu().maximum(self._by_input.get(key, torch.zeros(())))
            if key not in self.kernel_peaks or value > self.kernel_peaks[key].value:
                self.kernel_peaks[key] = Peak(float(value), self.rows[int(rows[int(row)])])

    def input_peaks(self, settings: GateSettings) -> dict[str, Tensor]:
        """By module, the largest sum that each input enters in a kernel that may serve it."""
        peaks: dict[str, Tensor] = {}
        for (kernel, module), sums in self._by_input.items():
            if kernel.is_reached(self.model.schemes[module], settings):
                peaks[module] = sums.maximum(peaks.get(module, sums))
        return peaks

    def finish_block(self) -> None:
        self._kernel_sums()
        rotated, self._rotated = self._rotated, defaultdict(list)
        for module in dict.fromkeys(site.module for site in rotated):
            (queries, rows), (keys, _) = (
                map(torch.cat, zip(*rotated[Site(module, place)], strict=True))
                for place in (ROTATED_QUERIES, ROTATED_KEYS)
            )
            self._attention_scores(module, queries, keys, rows)

    def _attention_scores(self, module: str, queries: Tensor, keys: Tensor, numbers: Tensor) -> None:
        """The largest |q·k| within any probe. Eager attention rounds it before it scales or masks it."""
        heads = self.model.architecture.attentions[module]
        shape = (heads.kv, -1, heads.size)
        queries, keys = queries.unflatten(1, shape), keys.unflatten(1, shape)[:, :, 0]
        bounds = (queries.norm(dim=-1).amax(-1) * keys.norm(dim=-1).amax(0)).amax(-1)
        suspects = (bounds > limits.FP16_MAX).nonzero()[:, 0].tolist()
        rows = [self.rows[number] for number in numbers.tolist()] if suspects else []
        members, wanted = defaultdict[Probe, list[int]](list), set(suspects)
        for index, row in enumerate(rows):
            members[row.probe].append(index)
        for indices in (indices for indices in members.values() if not wanted.isdisjoint(indices)):
            probe_keys, probe_suspects = keys[indices], torch.tensor([index for index in indices if index in wanted])
            for batch in probe_suspects.split(max(1, VALUES_AT_ONCE // (len(probe_keys) * heads.query))):
                value, at = torch.einsum("qhgd,khd->qhgk", queries[batch], probe_keys).abs().amax((1, 2, 3)).max(0)
                if value > (self.score_peaks[module].value if module in self.score_peaks else limits.FP16_MAX):
                    self.score_peaks[module] = Peak(float(value), rows[int(batch[int(at)])])

    def table(self) -> list[dict[str, object]]:
        return [peak.entry(kernel.site(module), 1) for (kernel, module), peak in self.kernel_peaks.items()]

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
            reached = kernel.is_reached(self.model.schemes[module], settings)
            fatal = reached and peak.headroom < settings.min_headroom
            if fatal or peak.headroom < (WARN_HEADROOM if reached else 1):
                what = f"vLLM's {kernel.name} kernel {kernel.arithmetic}"
                found.append(finding(module, peak, what, fatal, kernel.way_out if fatal else None))
        yield from sorted(found, key=lambda entry: entry.severity)[:MAX_FINDINGS]
        is_default = self.model.architecture.skeleton.defaults_to_eager
        fatal = is_default and "transformers" in settings.engines and "fp16" in settings.dtypes
        for module, peak in list(self.score_peaks.items())[:MAX_FINDINGS]:
            what = f"transformers' eager attention{', the default of this type,' * is_default} keeps q·k in fp16"
            cure = "Use bf16." if is_default else "Use bf16, or sdpa or flash attention."
            yield finding(module, peak, what, fatal, f"No rewrite can shrink scores. {cure}")
