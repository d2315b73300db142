"""Arithmetic inside engines' kernels that overflows although every module's output fits.

Nothing here runs those kernels. Their sums are emulated from the checkpoint's codes and activations.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from quantgate.checkpoint.packed import PackedWeight
from quantgate.model.layout import ROTATED_KEYS, ROTATED_QUERIES, Site
from quantgate.model.stored import StoredModel
from quantgate.model.tokenizer import Tokenizer
from quantgate.report.schema import WARN_HEADROOM, Finding
from quantgate.validate import limits
from quantgate.validate.checks.ranges import MAX_FINDINGS, Peak, describe_token
from quantgate.validate.checks.unscaled_sums import Kernel, KernelChoice, largest_sums, suited_kernels
from quantgate.validate.probes import Probe
from quantgate.validate.run.teacher_forcing import Row
from quantgate.validate.settings import GateSettings

VALUES_AT_ONCE = 1 << 24


class KernelOverflow:
    """An observer of an fp32 pass over `rows`. It keeps the sums that leave less than `headroom`.

    With `only_reached`, it leaves out the kernels that the settings do not reach.
    """

    def __init__(
        self,
        model: StoredModel,
        rows: Sequence[Row],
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
        for name, linear in model.architecture.linears():
            # Routed experts have kernels of their own.
            if linear.expert is None and (suited := suited_kernels(model.schemes.get(name))):
                reached = choice.reached(name)
                self._reached |= {name} if reached and "fp16" in settings.dtypes else set()
                if reached or not only_reached:
                    self._kernels[name] = reached or suited[0]
                    self._fed[linear.input_site.within(name[: -len(linear.name) - 1])].append(name)

    def __call__(self, site: Site, values: Tensor, rows: Tensor) -> None:
        if site.place in (ROTATED_QUERIES, ROTATED_KEYS):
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
        """By module, the largest sum that each input enters in a kernel that may serve it."""
        peaks = ((module, peak) for module, peak in self.kernel_peaks.items() if module in self._reached)
        return {module: torch.full((self.model.places[module].shape[-1],), peak.value) for module, peak in peaks}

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
        return [peak.entry(self._kernels[module].site(module), 1) for module, peak in self.kernel_peaks.items()]

    def findings(self, tokenizer: Tokenizer) -> Iterator[Finding]:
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

        found, settings = [], self._settings
        for module, peak in sorted(self.kernel_peaks.items(), key=lambda item: -item[1].value):
            reached = module in self._reached
            fatal = reached and peak.headroom < settings.min_headroom
            if fatal or peak.headroom < (WARN_HEADROOM if reached else 1):
                what = f"where the {self._kernels[module].name} kernel serves weights with one scale for each output"
                advice = "Use bf16, or quantize again with groups, such as group_size=128." if fatal else None
                found.append(finding(module, peak, f"{what}, it rounds the unscaled sum to fp16", fatal, advice))
        yield from sorted(found, key=lambda entry: entry.severity)[:MAX_FINDINGS]
        is_default = self.model.architecture.skeleton.defaults_to_eager
        fatal = is_default and "transformers" in settings.engines and "fp16" in settings.dtypes
        for module, peak in list(self.score_peaks.items())[:MAX_FINDINGS]:
            what = f"transformers' eager attention{', the default of this type,' * is_default} keeps q·k in fp16"
            cure = "Use bf16." if is_default else "Use bf16, or sdpa or flash attention."
            yield finding(module, peak, what, fatal, f"No rewrite can shrink scores. {cure}")
