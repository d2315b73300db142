"""The sites in a block at which an engine rounds to 16 bits, and hooks that report their values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantgate.model.block import Block
from quantgate.model.experts import MoE, nearest_tokens
from quantgate.model.families import Sublayer
from quantgate.model.linear import SummedOverRanks

INNER = {"attention": "input (attention's result)", "mlp": "input (SiLU·up)"}
PARTIAL_SUM = "partial sum"
RESIDUAL_SUM = "residual sum"
ROTATED_QUERIES = "query after RoPE"
ROTATED_KEYS = "key after RoPE"
IDLE_EXPERT_TOKENS = 32


class Site(NamedTuple):
    module: str
    place: str


# Gets, in the order of execution: a site, its values as [tokens, features], and each token's number in the pass.
Observer = Callable[[Site, Tensor, Tensor], None]


class Hooks:
    def __init__(self, observer: Observer, visits_idle_experts: bool = False) -> None:
        self.observer, self._visits = observer, visits_idle_experts
        # The numbers of the tokens that are now on their way through a block.
        self.rows = torch.zeros(0, dtype=torch.long)
        self._routed: Tensor | None = None
        self._mixed: list[tuple[Tensor, Tensor]] = []
        self._reached: set[nn.Module] = set()
        self.idle_experts: list[str] = []

    def report(self, site: Site, values: Tensor) -> None:
        rows = self.rows if self._routed is None else self._routed
        self.observer(site, values.reshape(len(rows), -1), rows)

    def attach(self, block: Block) -> None:
        for branch, following in zip(block.branches, (*block.branches[1:], None), strict=True):
            self._attach_branch(block, branch)
            stream = Site(f"{block.prefix}.{branch.output}", RESIDUAL_SUM)
            if following:
                self._on_input(block.module.get_submodule(following.norm), stream)
            else:
                self._on_output(block.module, stream)

    def _attach_branch(self, block: Block, branch: Sublayer) -> None:
        prefix, mixer = block.prefix, block.module.get_submodule(branch.mixer)
        # The norms of queries and keys show in what RoPE makes of them.
        for name in filter(None, (branch.norm, branch.post_norm)):
            self._on_output(block.module.get_submodule(name), Site(f"{prefix}.{name}", "output"))
        for name in (*branch.routers, *branch.in_projs):
            self._on_output(block.linears[name], Site(f"{prefix}.{name}", "output"))
        if branch.kind == "attention":
            self._on_rotation(mixer, f"{prefix}.{branch.mixer}")
        last = mixer if branch.routers else block.module.get_submodule(branch.output)
        place = PARTIAL_SUM if isinstance(last, SummedOverRanks) else "output"
        for unit in branch.units:
            self._on_input(block.linears[unit.out_proj], Site(f"{prefix}.{unit.out_proj}", INNER[branch.kind]))
            self._on_output(block.linears[unit.out_proj], Site(f"{prefix}.{unit.out_proj}", place))
        if branch.routers and block.mixture:
            self._follow_routing(block.mixture)
            self._on_output(block.mixture, Site(f"{prefix}.{branch.output}", place))
        if place == PARTIAL_SUM:
            self._on_output(last, Site(f"{prefix}.{branch.output}", "output"))

    def _on_output(self, module: nn.Module, site: Site) -> None:
        module.register_forward_hook(lambda module, args, output: self.report(site, output))

    def _on_input(self, module: nn.Module, site: Site) -> None:
        module.register_forward_pre_hook(lambda module, args: self.report(site, args[0]))

    def _on_rotation(self, attention: nn.Module, name: str) -> None:
        def on_rotated(queries: Tensor, keys: Tensor) -> None:
            self.report(Site(name, ROTATED_QUERIES), queries.transpose(1, 2))
            self.report(Site(name, ROTATED_KEYS), keys.transpose(1, 2))

        def add_callback(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, {**kwargs, "on_rotated": on_rotated}

        attention.register_forward_pre_hook(add_callback, with_kwargs=True)

    def _follow_routing(self, mixture: MoE) -> None:
        def enter(expert: nn.Module, args: Any) -> None:
            self._routed = self.rows[args[1].cpu()]
            if self._visits:
                self._reached.add(expert)

        def leave(*unused: Any) -> None:
            self._routed = None

        for expert in mixture.experts:
            expert.register_forward_pre_hook(enter)
            expert.register_forward_hook(leave)
        if self._visits:
            mixture.register_forward_pre_hook(lambda module, args: self._mixed.append((args[0][0], self.rows)))

    def finish(self, block: Block) -> None:
        """Give each expert that no token chose the tokens that came nearest, so that its sites are seen too."""
        if block.mixture and self._mixed:
            x, self.rows = (torch.cat(parts) for parts in zip(*self._mixed, strict=True))
            chances = block.mixture.chances(x)
            for number, (unit, expert) in enumerate(zip(block.branches[-1].units, block.mixture.experts, strict=True)):
                if expert not in self._reached:
                    self.idle_experts.append(f"{block.prefix}.{unit.name}")
                    expert(x, nearest_tokens(chances, number, IDLE_EXPERT_TOKENS))
        self._mixed, self._reached = [], set()
