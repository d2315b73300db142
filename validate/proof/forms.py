"""Describes what is known of a value beyond its size, and what rounding can add to a bound."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

# Twice what one rounding to fp16 can add: relative to a normal number, and to a subnormal one.
RELATIVE_SLACK, ABSOLUTE_SLACK = 2.0**-10, 2.0**-24
# For each term of a sum, as a share of all terms' sizes. A kernel sums in fp32, and so do we.
TERM_SLACK = 2 * 2.0**-24
# Of gate's and up's sums and biases, the activation and the product.
PRODUCT_ROUNDINGS = 6


class Unbounded(Exception):
    """Says what the model does that there is no rule for."""


def rounded(bound: Tensor, times: int = 1) -> Tensor:
    return (bound + times * ABSOLUTE_SLACK) * (1 + RELATIVE_SLACK) ** times


def sum_error(terms: int, ranks: int) -> float:
    """Return how far a linear's sum can be off, as a share of its terms' sizes.

    Kernels round a weight once more or not at all, and each rank rounds its part.
    """
    return ranks * RELATIVE_SLACK + terms * TERM_SLACK


@dataclass(frozen=True, eq=False)
class Normalized:
    """The value is `gains * x`, give or take `offset`. Each row of x has a length of at most 1."""

    gains: Tensor
    offset: Tensor

    def times(self, factors: Tensor) -> "Normalized":
        """Return the form once each element is multiplied by anything up to its factor, which keeps x within 1."""
        return Normalized(rounded(self.gains.abs() * factors, 2), rounded(self.offset * factors, 2))


@dataclass(frozen=True, eq=False)
class Projected:
    """Before two roundings, the value is `x @ matrix`, give or take `offset`, for the x of `source`."""

    source: Normalized
    # Makes some columns of the matrix anew, since a block's would take too much memory.
    columns: Callable[[Tensor], Tensor]
    lengths: Tensor
    offset: Tensor


class Channels(NamedTuple):
    """Names some outputs of one linear."""

    of: Projected
    numbers: Tensor

    def matrix(self) -> Tensor:
        return self.of.columns(self.numbers)

    @property
    def lengths(self) -> Tensor:
        return self.of.lengths[self.numbers]

    @property
    def offset(self) -> Tensor:
        return self.of.offset[self.numbers]


@dataclass(frozen=True, eq=False)
class Activated:
    """The value is no larger than `channels`."""

    channels: Channels


@dataclass(frozen=True, eq=False)
class Product:
    """Before `PRODUCT_ROUNDINGS`, the value is no larger than `gate` times `up`."""

    gate: Channels
    up: Channels


@dataclass(frozen=True, eq=False)
class Averaged:
    """The value is attention's result, in which each head has its own x."""

    values: Channels
    heads: int


@dataclass(frozen=True, eq=False)
class Capped:
    """The value is at most `ceiling`, though it may lie far below zero."""

    ceiling: float


@dataclass(frozen=True, eq=False)
class Sloped:
    """The value is `source` times a positive `slope`, or the sigmoid of that."""

    source: Capped
    slope: float
    is_sigmoid: bool = False


Form = Normalized | Projected | Activated | Product | Averaged | Capped | Sloped
