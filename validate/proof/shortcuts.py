"""Work that the search can leave out, since it changes no result on short prompts."""

from collections.abc import Callable
from typing import Any

from torch import nn

from quantgate.model.architecture import Architecture
from quantgate.model.block import Block
from quantgate.model.hooks import Hooks, Observer
from quantgate.model.layout import OUTPUT, ROTATED_KEYS, Site
from quantgate.model.selfcheck import is_close
from quantgate.model.skeleton import is_within, leaf_of
from quantgate.model.tracing import Heads
from quantgate.validate.proof.prover import Bounds

VALUES, RESULT = "v_proj", "o_proj"


def without_hot_scores(architecture: Architecture, bounds: Bounds, cool: set[Site]) -> set[str]:
    """The attentions in which nothing needs watching but the values and the output."""
    bounded = {site.module for site in bounds.peaks if site.place == ROTATED_KEYS}
    hot = [site for site in bounds.peaks if site not in cool and leaf_of(site.module) not in (VALUES, RESULT)]
    hot = [site for site in hot if site.place != OUTPUT or site.module not in bounded]
    return {name for name in bounded if not any(is_within(site.module, name) for site in hot)}


class Shortcuts(Hooks):
    def __init__(self, observer: Observer, attentions: set[str]) -> None:
        super().__init__(observer)
        self._attentions = attentions

    def attach(self, block: Block) -> None:
        super().attach(block)
        for module in (module for module in block.module.modules() if "chunk_size" in vars(module)):
            # Mamba pads each sequence to a whole chunk of its scan.
            vars(module)["chunk_size"] = 2
        for path, (name, heads) in block.layout.attentions.items():
            linears = [block.linears.get(f"{name}.{leaf}") for leaf in (VALUES, RESULT)]
            if f"{block.prefix}.{name}" in self._attentions and linears[0] and linears[1]:
                attention = block.find(path)
                vars(attention)["forward"] = _LoneAttention(attention.forward, linears[0], linears[1], heads)


class _LoneAttention:
    """A lone token gets its own value, whatever its query and key. Its first batch shows whether that is all."""

    def __init__(self, forward: Callable[..., Any], values: nn.Module, result: nn.Module, heads: Heads) -> None:
        self._forward, self._values, self._result, self._heads = forward, values, result, heads
        self._is_exact: bool | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x, heads = args[0] if args else kwargs["hidden_states"], self._heads
        if x.shape[1] > 1 or self._is_exact is False:
            return self._forward(*args, **kwargs)
        by_head = self._values(x).unflatten(-1, (heads.kv, -1)).repeat_interleave(heads.query // heads.kv, dim=-2)
        if self._is_exact:
            return self._result(by_head.flatten(-2)), None
        whole = self._forward(*args, **kwargs)
        # Without its hooks, which must not see what may be wrong.
        self._is_exact = len(whole) == 2 and is_close(self._result.forward(by_head.flatten(-2)), whole[0])
        return whole
