"""Chooses one option for each item, for the least total loss within a total size."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple


class Option(NamedTuple):
    size: int
    loss: float


class Step(NamedTuple):
    """Takes an item to its next option that is worth its size. `slope` is the change of loss for each unit of size."""

    slope: float
    item: int
    old: Option
    new: Option


def _slope(old: Option, new: Option) -> float:
    return (new.loss - old.loss) / (new.size - old.size)


def _hull(options: Sequence[Option]) -> list[Option]:
    """Return the options on the lower convex hull, the smallest first."""
    hull: list[Option] = []
    for option in sorted(options):
        if not hull or option.loss < hull[-1].loss:
            while len(hull) > 1 and _slope(hull[-2], hull[-1]) >= _slope(hull[-1], option):
                hull.pop()
            hull.append(option)
    return hull


def _steps(items: Sequence[Sequence[Option]]) -> list[Step]:
    """Return all steps, the most worthwhile first."""
    return sorted(
        Step(_slope(*pair), item, *pair) for item, options in enumerate(items) for pair in pairwise(_hull(options))
    )


def frontier(items: Sequence[Sequence[Option]]) -> list[Option]:
    """Return totals from the least size up. No choice has a lower loss than one of these at its size."""
    least = list(map(min, items))
    totals = [Option(sum(option.size for option in least), sum(option.loss for option in least))]
    for _, _, old, new in _steps(items):
        totals.append(Option(totals[-1].size + new.size - old.size, max(0, totals[-1].loss + new.loss - old.loss)))
    return totals


def choose_options(items: Sequence[Sequence[Option]], size: int) -> list[Option]:
    """Follow the frontier as far as `size` allows, which must hold the smallest options, and then fill what is left."""
    chosen = list(map(min, items))
    room = size - sum(option.size for option in chosen)
    for _, item, old, new in _steps(items):
        if chosen[item] == old and new.size - old.size <= room:
            chosen[item], room = new, room - new.size + old.size
    while gains := [
        (new.loss - old.loss, item, new)
        for item, old in enumerate(chosen)
        for new in items[item]
        if new.loss < old.loss and new.size - old.size <= room
    ]:
        _, item, new = min(gains)
        chosen[item], room = new, room - new.size + chosen[item].size
    return chosen
