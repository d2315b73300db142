"""Reports the value at each site of a block, which is wherever an engine rounds to 16 bits."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from quantgate.model.run.block import Block, result_at
from quantgate.model.run.experts import Experts, nearest_tokens
from quantgate.model.structure.layout import PARTIAL_SUM, ROTATED_KEYS, ROTATED_QUERIES, Site, Tap

IDLE_EXPERT_TOKENS = 32
# Gets, in the order of execution: a site, its values as [tokens, features], and each token's number in the pass.
Observer = Callable[[Site, Tensor, Tensor], None]
# Gets a site, its values, and whether they are a linear's.
OnSite = Callable[[Site, Tensor, bool], None]
Key = TypeVar("Key")


class Peaks(Generic[Key]):
    """Collects the largest magnitudes of many tensors on the device, so that a pass waits for it only once.

    A NaN stays a NaN.
    """

    def __init__(self) -> None:
        self._seen: list[tuple[Key, Tensor, Tensor]] = []
        self._extremes: list[tuple[Key, tuple[Tensor, Tensor]]] = []

    def see(self, key: Key, values: Tensor) -> None:
        """Note the largest magnitude of all the values for `take_largest`, without a copy of them."""
        self._extremes.append((key, values.aminmax()))

    def see_rows(self, key: Key, values: Tensor, rows: Tensor) -> None:
        """Note the largest magnitude of each token for `take`. This is an `Observer`."""
        self.add(key, values.abs().amax(-1), rows)

    def add(self, key: Key, sizes: Tensor, rows: Tensor) -> None:
        self._seen.append((key, sizes, rows))

    def take(self) -> list[tuple[Key, Tensor, Tensor]]:
        """Return all since the last call, in order and on the host: each key, its peaks, and their tokens' numbers."""
        seen, self._seen = self._seen, []
        if not seen:
            return []
        keys, sizes, rows = zip(*seen, strict=True)
        arrived = torch.cat(sizes).cpu().split([len(part) for part in sizes])
        return list(zip(keys, arrived, rows, strict=True))

    def take_largest(self) -> list[tuple[Key, float]]:
        seen, self._extremes = self._extremes, []
        ends = [end for _, pair in seen for end in pair]
        peaks = torch.stack(ends).view(-1, 2).abs().amax(1).tolist() if ends else []
        return [(key, peak) for (key, _), peak in zip(seen, peaks, strict=True)]


def tap_block(block: Block, taps: Iterable[Tap], report: OnSite) -> None:
    def on_input(site: Site, is_linear: bool, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        report(site, args[0] if args else next(iter(kwargs.values())), is_linear)

    def on_output(site: Site, is_linear: bool, position: int, module: nn.Module, args: Any, result: Any) -> None:
        report(site, result_at(result, position), is_linear)

    for tap in taps:
        module, site, is_linear = block.find(tap.module), tap.site.within(block.prefix), tap.module in block.linears
        if tap.is_input:
            module.register_forward_pre_hook(partial(on_input, site, is_linear), with_kwargs=True)
            continue
        if module in block.partial:
            hook = partial(on_output, site._replace(kind=PARTIAL_SUM), is_linear, tap.position)
            module.register_forward_hook(hook, prepend=True)
        if module in block.reduced or module not in block.partial:
            module.register_forward_hook(partial(on_output, site, is_linear, tap.position))


class Hooks:
    def __init__(self, observer: Observer, visits_idle_experts: bool = False) -> None:
        self.observer, self._visits = observer, visits_idle_experts
        # The numbers of the tokens that are now on their way through a block.
        self.rows = torch.zeros(0, dtype=torch.long)
        self._routed: Tensor | None = None
        # By the experts' name, until their block ends: their inputs, the router's chances, and the rows.
        self._offered: dict[str, list[tuple[Tensor, Tensor, Tensor]]] = {}
        self._chosen: set[str] = set()
        self._visited: dict[str, None] = {}

    @property
    def idle_experts(self) -> list[str]:
        return [expert for expert in self._visited if expert not in self._chosen]

    def report(self, site: Site, values: Tensor, is_linear: bool = False) -> None:
        rows = self.rows if self._routed is None else self._routed
        if not is_linear and values.numel() % len(rows) == 0:
            return self.observer(site, values.reshape(len(rows), -1), rows)
        # A linear may also get cached tokens, or fewer. The last of its rows are the latest tokens.
        values = values.reshape(-1, values.shape[-1])
        if len(values) != len(rows):
            rows = rows[(torch.arange(-len(values), 0) + len(rows)).clamp(min=0)]
        return self.observer(site, values, rows) if len(values) else None

    def on_rotated(self, block: Block, attention: nn.Module, queries: Tensor, keys: Tensor) -> None:
        for kind, values in ((ROTATED_QUERIES, queries), (ROTATED_KEYS, keys[:, :, -queries.shape[2] :])):
            self.report(Site(block.attention_name(attention), kind), values.transpose(1, 2))

    def attach(self, block: Block) -> None:
        tap_block(block, block.layout.taps, self.report)
        self.follow_routing(block)

    def follow_routing(self, block: Block) -> None:
        for name, experts in block.experts.items():
            self._follow_routing(f"{block.prefix}.{name}", experts)

    def _follow_routing(self, name: str, experts: Experts) -> None:
        def enter(number: int, expert: nn.Module, args: Any) -> None:
            self._routed = self.rows[args[1].cpu()]
            if self._visits and name in self._offered:
                self._chosen.add(f"{name}.{number}")

        def leave(*unused: Any) -> None:
            self._routed = None

        def offer(module: Any, args: Any) -> None:
            self._offered.setdefault(name, []).append((args[0], module.probabilities(len(args[0])), self.rows))

        for number, expert in enumerate(experts.experts):
            expert.register_forward_pre_hook(partial(enter, number))
            expert.register_forward_hook(leave)
        if self._visits:
            experts.register_forward_pre_hook(offer)

    def finish(self, block: Block) -> None:
        """Give each expert that no token chose the tokens that came nearest, so that its sites are seen too."""
        offered, self._offered = self._offered, {}
        for name, batches in offered.items():
            x, probabilities, self.rows = (torch.cat(parts) for parts in zip(*batches, strict=True))
            for number, expert in enumerate(block.experts[name.removeprefix(f"{block.prefix}.")].experts):
                if f"{name}.{number}" not in self._chosen:
                    self._visited[f"{name}.{number}"] = None
                    expert(x, nearest_tokens(probabilities, number, IDLE_EXPERT_TOKENS))
