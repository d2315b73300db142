"""Says which modules take part when the residual stream is rescaled, or when queries and keys trade a factor."""

import re
from typing import NamedTuple

from quantgate.model.structure.layout import BlockLayout
from quantgate.model.structure.skeleton import join, leaf_of, parent_of
from quantgate.model.structure.spec import ModelSpec


class StreamRoles(NamedTuple):
    """Names within one block."""

    # Their outputs follow the stream's factor: the linears that write to it, and the norms after those.
    writers: list[str]
    # So do these linears' outputs, which feed other norms with the same epsilon.
    feeders: list[str]
    # These linears read the stream without a norm, so their weights take the inverse.
    readers: list[str]
    # These linears get smaller inputs from the writers, and pass the factor on as they are.
    followers: list[str]
    # The norms that the feeders feed.
    fed_norms: list[str]


def can_rescale_stream(spec: ModelSpec) -> bool:
    """Say whether all that writes to the residual stream is known, including the last layers of any towers."""
    return bool(spec.family and (spec.projectors or not spec.skeleton.towers))


def epsilon_of(spec: ModelSpec) -> tuple[str, float]:
    """Return the config's key for the epsilon of the stream's norms, and its value."""
    assert spec.family
    return spec.family.epsilon_key, getattr(spec.text_config, spec.family.epsilon_key)


def keeps_epsilon(spec: ModelSpec) -> bool:
    """Say whether some norm shares the stream's epsilon, and has an input that no factor reaches."""
    rigid = spec.family.rigid_norms if spec.family else ()
    return any(leaf_of(norm) in rigid for layout in set(spec.layouts) for norm in layout.norm_offsets)


def stream_roles(spec: ModelSpec, layout: BlockLayout) -> StreamRoles:
    family, linears = spec.family, layout.linears
    if not family:
        return StreamRoles([], [], [], [], [])
    post_norms = [norm for norm in layout.norm_offsets if norm in family.post_norms]
    fed = [] if keeps_epsilon(spec) else [norm for norm in _possible_norms(layout) if leaf_of(norm) in family.fed_norms]
    feeders = [join(parent_of(norm), leaf) for norm in fed for leaf in family.fed_norms[leaf_of(norm)]]
    writers = [name for name, linear in linears.items() if linear.writes]
    exits = [name for name in writers if leaf_of(name) == family.experts_exit]
    # The factor must reach the experts' result once. Their own outputs shrink too, unless a bias after them forbids it.
    followers = [name for name in exits if not linears[name].location.bias]
    unscaled = followers or [name for name in writers if exits and linears[name].expert is not None]
    return StreamRoles(
        [*(name for name in writers if name not in unscaled), *post_norms],
        [name for name in feeders if name in linears],
        [name for name in linears if name in family.stream_readers],
        followers,
        fed,
    )


def _possible_norms(layout: BlockLayout) -> list[str]:
    """Return the norms with a weight, and the modules with a site, among which are the norms without one."""
    return list(dict.fromkeys([*layout.norm_offsets, *(tap.site.module for tap in layout.taps)]))


def is_projector(spec: ModelSpec, tensor: str) -> bool:
    """Say whether a tower's tensor writes to the stream."""
    return bool(spec.projectors and re.search(spec.projectors, tensor))


def score_traders(spec: ModelSpec, layout: BlockLayout) -> dict[str, tuple[str, str]]:
    """Return, by attention, the last modules that scale its queries and its keys."""
    traders: dict[str, tuple[str, str]] = {}
    for attention, _ in layout.attentions.values() if spec.family and spec.family.trades_scores else ():
        # Llama 4's norm has no weight that could take a factor.
        if f"{attention}.qk_norm" in _possible_norms(layout):
            continue
        for queries, keys in (("q_norm", "k_norm"), ("q_proj", "k_proj")):
            pair = f"{attention}.{queries}", f"{attention}.{keys}"
            if all(name in layout.norm_offsets or name in layout.linears for name in pair):
                traders.setdefault(attention, pair)
    return traders


def norm_offset(spec: ModelSpec, module: str) -> float | None:
    """Return what a norm adds to its weight, or None for any other module."""
    if module == spec.final_norm:
        return spec.final_norm_offset
    blocks = ((prefix, layout) for prefix, layout in spec.blocks() if module.startswith(f"{prefix}."))
    return next((layout.norm_offsets.get(module.removeprefix(f"{prefix}.")) for prefix, layout in blocks), None)
