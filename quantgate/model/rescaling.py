"""Which modules take part when the residual stream is rescaled, or when queries and keys trade a factor."""

import re
from typing import NamedTuple

from quantgate.model.architecture import Architecture
from quantgate.model.layout import BlockLayout
from quantgate.model.skeleton import join, leaf_of, parent_of


class StreamRoles(NamedTuple):
    """Names within one block."""

    # Their outputs follow the stream's factor: the linears that write to it, and the norms after those.
    writers: list[str]
    # So do these linears' outputs, which feed other norms with the same epsilon.
    feeders: list[str]
    # These linears read the stream without a norm, so their weights take the inverse.
    readers: list[str]


def can_rescale_stream(architecture: Architecture) -> bool:
    """Towers write to the stream too, so their last layers must be known."""
    return bool(architecture.family and (architecture.projectors or not architecture.skeleton.towers))


def keeps_epsilon(architecture: Architecture) -> bool:
    """Whether some norm shares the stream's epsilon, and has an input that no factor reaches."""
    rigid = architecture.family.rigid_norms if architecture.family else ()
    return any(leaf_of(norm) in rigid for layout in set(architecture.layouts) for norm in layout.norm_offsets)


def stream_roles(architecture: Architecture, layout: BlockLayout) -> StreamRoles:
    family, linears = architecture.family, layout.linears
    if not family:
        return StreamRoles([], [], [])
    post_norms = [norm for norm in layout.norm_offsets if norm in family.post_norms]
    fed = () if keeps_epsilon(architecture) else layout.norm_offsets
    feeders = [join(parent_of(norm), leaf) for norm in fed for leaf in family.fed_norms.get(leaf_of(norm), ())]
    return StreamRoles(
        [*(name for name, linear in linears.items() if linear.writes), *post_norms],
        [name for name in feeders if name in linears],
        [name for name in linears if name in family.stream_readers],
    )


def is_projector(architecture: Architecture, tensor: str) -> bool:
    """Whether a tower's tensor writes to the stream."""
    return bool(architecture.projectors and re.search(architecture.projectors, tensor))


def score_traders(architecture: Architecture, layout: BlockLayout) -> dict[str, tuple[str, str]]:
    """By attention, the last modules that scale its queries and its keys."""
    traders: dict[str, tuple[str, str]] = {}
    for attention, _ in layout.attentions.values() if architecture.family and architecture.family.trades_scores else ():
        for queries, keys in (("q_norm", "k_norm"), ("q_proj", "k_proj")):
            pair = f"{attention}.{queries}", f"{attention}.{keys}"
            if all(name in layout.norm_offsets or name in layout.linears for name in pair):
                traders.setdefault(attention, pair)
    return traders


def norm_offset(architecture: Architecture, module: str) -> float | None:
    """What a norm adds to its weight. None for any other module."""
    if module == architecture.analysis.final_norm:
        return architecture.analysis.final_norm_offset
    blocks = ((prefix, layout) for prefix, layout in architecture.blocks() if module.startswith(f"{prefix}."))
    return next((layout.norm_offsets.get(module.removeprefix(f"{prefix}.")) for prefix, layout in blocks), None)
