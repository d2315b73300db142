"""Gives fused NVFP4 linears one global scale, by moving the difference into their groups' scales."""

import math

import torch

from quantgate.model.static_scales import fused_global_scales
from quantgate.model.stored import StoredModel
from quantgate.repair.rewrites import Change, Rewrite, scaled


class Inexact(Exception):
    pass


def equalize_global_scales(model: StoredModel) -> list[Rewrite]:
    """E4M3 takes only a power of two exactly, and the smallest global scale leaves no group's scale too large."""
    rewrites = []
    for scales in fused_global_scales(model):
        for member, scale in scales.items():
            if (ratio := min(scales.values()) / scale) != 1:
                description = (
                    f"a factor of {1 / ratio:.0f} moves from the global scale of {member} to its groups' scales"
                )
                rewrites.append(Rewrite(kind="fused", description=description, changes=_move(model, member, ratio)))
    return rewrites


def _move(model: StoredModel, module: str, ratio: float) -> list[Change]:
    names, factor = model.codec.names(model.schemes[module]), torch.tensor(2.0 ** round(math.log2(ratio)))
    stored = model.tensors.load(f"{module}.{names.scales}")
    if not math.isclose(ratio, factor, rel_tol=1e-6):
        raise Inexact(f"the global scale of {module} is {1 / ratio:.3g} times its partner's, which is no power of two")
    if not torch.equal(scaled(stored, factor).float(), stored.float() * factor):
        raise Inexact(f"under its partner's global scale, E4M3 cannot hold the scales of {module}")
    return [
        Change(f"{module}.{names.scales}", factor),
        Change(f"{module}.{names.global_scale}", factor if names.globals_divide else 1 / factor),
    ]
