"""Defines tensors that stand for every value they can take. transformers' own code runs on them, and so bounds.

An operation that has no rule here raises `Unbounded`, so a model never gets a bound that its code does not bear out.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantgate.validate.proof.inequalities import products

# Twice what one rounding to fp16 can add: relative to a normal number, and to a subnormal one.
RELATIVE_SLACK, ABSOLUTE_SLACK = 2.0**-10, 2.0**-24
QUERIES = {"__get__", "__len__", "size", "dim", "numel", "is_floating_point"}
SAME_VALUES = {"to", "float", "type", "type_as", "contiguous", "clone"}
MOVES = {
    "view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute", "expand",
    "repeat", "repeat_interleave", "__getitem__", "chunk", "split", "unbind", "cat", "stack",
}  # fmt: skip
# None of these gives more than it gets.
ACTIVATIONS = {"silu", "gelu", "relu"}
SQUASHES = {"sigmoid", "tanh"}


class Unbounded(Exception):
    """Says what the model does that there is no rule for."""


def rounded(bound: Tensor, times: int = 1) -> Tensor:
    return (bound + times * ABSOLUTE_SLACK) * (1 + RELATIVE_SLACK) ** times


@dataclass(frozen=True, eq=False)
class Normalized:
    """The value is `gains * x`, give or take `offset`, for some x of length at most 1."""

    gains: Tensor
    offset: Tensor


@dataclass(frozen=True, eq=False)
class Projected:
    """The value is `x @ matrix`, give or take `offset`, for the x of `source`."""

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
    """The value is no larger than `gate` times `up` without their offsets, plus `rest`, before two roundings."""

    gate: Channels
    up: Channels
    rest: Tensor


@dataclass(frozen=True, eq=False)
class Averaged:
    """The value is attention's result, in which each head has its own x."""

    values: Channels
    heads: int


Form = Normalized | Projected | Activated | Product | Averaged


class Bounded(Tensor):
    """Holds the most that each element can be in size, and the forms that say how elements depend on each other."""

    magnitude: Tensor
    # For each element: the `id` of its form, or 0, and its place in that form.
    owners: Tensor
    places: Tensor
    forms: dict[int, Form]
    # The largest value on the way here since the last one that was reported.
    unreported: float

    @classmethod
    def of(cls, magnitude: Tensor, parents: Iterable[Any] = (), form: Form | None = None) -> "Bounded":
        magnitude = magnitude.float().nan_to_num(torch.inf, torch.inf)
        owners = torch.full(magnitude.shape, id(form) if form else 0)
        places = torch.arange(magnitude.numel()).view(magnitude.shape)
        unreported = max([float(magnitude.max()), *(parent.unreported for parent in _bounded(parents))])
        return cls._made(magnitude, owners, places, {id(form): form} if form else {}, unreported)

    @classmethod
    def _made(
        cls, magnitude: Tensor, owners: Tensor, places: Tensor, forms: dict[int, Form], unreported: float
    ) -> "Bounded":
        value = magnitude.as_subclass(cls)
        vars(value).update(magnitude=magnitude, owners=owners, places=places, forms=forms, unreported=unreported)
        return value

    @property
    def _form(self) -> Form | None:
        first = self.owners.flatten()[0]
        return self.forms.get(int(first)) if (self.owners == first).all() else None

    @property
    def whole(self) -> Form | None:
        """Return the form, if these are its first elements in their order."""
        return self._form if torch.equal(self.places.flatten(), torch.arange(self.places.numel())) else None

    @property
    def channels(self) -> Channels | None:
        return Channels(form, self.places.flatten()) if isinstance(form := self._form, Projected) else None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in SAME_VALUES and isinstance(args[0], Bounded):
            return args[0]
        if name in QUERIES | SAME_VALUES:
            result = func(*_fields(args, "magnitude"), **kwargs)
            if name in SAME_VALUES or not isinstance(result, Tensor):
                return result
        elif name in MOVES:
            return _moved(func, args, kwargs)
        elif name == "embedding":
            return Bounded.of(args[1].magnitude.amax(0).expand(*args[0].shape, -1))
        elif name == "dropout" and not kwargs.get("training", True):
            return args[0]
        elif not kwargs.get("inplace") and (result := _computed(name, args, kwargs)) is not None:
            return result
        raise Unbounded(f"it uses {name.strip('_')}")


def _flat(values: Iterable[Any]) -> list[Any]:
    return [item for value in values for item in (_flat(value) if isinstance(value, list | tuple) else [value])]


def _bounded(values: Iterable[Any]) -> list[Bounded]:
    return [value for value in _flat(values) if isinstance(value, Bounded)]


def _fields(value: Any, field: str) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_fields(item, field) for item in value)
    return getattr(value, field) if isinstance(value, Bounded) else value


def _moved(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    parents = _bounded(args)
    if sum(isinstance(value, Tensor) for value in _flat([*args, *kwargs.values()])) > len(parents):
        raise Unbounded(f"it uses {func.__name__.strip('_')} with a tensor that may depend on the prompt")
    forms = {key: form for parent in parents for key, form in parent.forms.items()}
    unreported = max(parent.unreported for parent in parents)
    results = [func(*_fields(args, field), **kwargs) for field in ("magnitude", "owners", "places")]
    if isinstance(results[0], Tensor):
        return Bounded._made(results[0], results[1], results[2], forms, unreported)
    return tuple(Bounded._made(*fields, forms, unreported) for fields in zip(*results, strict=True))  # type: ignore[call-arg]


def _magnitude(value: Any) -> Tensor:
    """A plain tensor with more axes than a weight per channel has one for the tokens, and so may change with them."""
    if isinstance(value, Bounded):
        return value.magnitude
    if isinstance(value, Tensor) and value.ndim > 1:
        raise Unbounded("it computes with a tensor that may depend on the prompt")
    return torch.as_tensor(value, dtype=torch.float32).abs()


def _computed(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Bounded | None:
    first, form = args[0], None
    if name in ACTIVATIONS:
        bound, form = first.magnitude, first.channels and Activated(first.channels)
    elif name in SQUASHES:
        bound = torch.ones_like(first.magnitude)
    elif name == "clamp" and len(args) == 1:
        low, high = (abs(limit) if (limit := kwargs.get(key)) is not None else torch.inf for key in ("min", "max"))
        # A limit on the far side of zero can make a value larger.
        floor = max(kwargs.get("min") or 0, -(kwargs.get("max") or 0), 0)
        bound = first.magnitude.clamp(floor, max(low, high))
    elif kwargs:
        return None
    elif name == "neg":
        bound = first.magnitude
    elif name == "square" or (name == "pow" and isinstance(args[1], int | float) and args[1] in (2, 3)):
        bound = first.magnitude ** (2 if name == "square" else args[1])
    elif name in ("add", "sub", "__rsub__"):
        bound = _magnitude(first) + _magnitude(args[1])
    elif name == "mul":
        return _product(first, args[1]) if _is_gated(first, args[1]) else _product(args[1], first)
    elif name == "div" and not isinstance(args[1], Bounded):
        bound = first.magnitude / _magnitude(args[1])
    else:
        return None
    return Bounded.of(rounded(bound), args, form)


def _is_gated(activated: Any, up: Any) -> bool:
    if not (isinstance(activated, Bounded) and isinstance(up, Bounded) and activated.shape == up.shape):
        return False
    form = activated.whole
    return bool(isinstance(form, Activated) and up.channels and form.channels.of.source is up.channels.of.source)


def _product(activated: Any, other: Any) -> Bounded:
    if not _is_gated(activated, other):
        return Bounded.of(rounded(_magnitude(activated) * _magnitude(other)), (activated, other))
    up = other.channels
    gate = Channels(activated.whole.channels.of, activated.whole.channels.numbers[: len(up.numbers)])
    offset = gate.offset + ABSOLUTE_SLACK
    rest = offset * (up.lengths + up.offset) + gate.lengths * up.offset
    bound = rounded(products(gate.matrix(), up.matrix()).cpu() + rest, 2)
    return Bounded.of(bound.view(other.shape), (activated, other), Product(gate, up, rest))
