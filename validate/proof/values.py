"""Defines tensors that stand for every value they can take. transformers' own code runs on them, and so bounds.

An operation that has no rule here raises `Unbounded`, so a model never gets a bound that its code does not bear out.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import log
from typing import Any

import torch
from torch import Tensor

from quantgate.validate.proof.factors import Ranged
from quantgate.validate.proof.forms import (
    PRODUCT_ROUNDINGS,
    Activated,
    Capped,
    Channels,
    Form,
    Normalized,
    Product,
    Projected,
    Sloped,
    Unbounded,
    rounded,
)
from quantgate.validate.proof.inequalities import products

QUERIES = {"__get__", "__len__", "size", "dim", "numel", "is_floating_point"}
SAME_VALUES = {"to", "float", "type", "type_as"}
MOVES = {
    "view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute", "expand",
    "repeat", "repeat_interleave", "__getitem__", "chunk", "split", "tensor_split", "unbind", "cat", "stack",
    "contiguous", "clone",
}  # fmt: skip
# None of these gives more than it gets.
ACTIVATIONS = {"silu", "gelu", "relu"}
SQUASHES = {"sigmoid", "tanh"}
# None of the activations gives less than minus this.
ACTIVATION_DIP = 0.28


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
        magnitude = magnitude.float().nan_to_num(torch.inf, torch.inf).contiguous()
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
        elif name == "where" and len(args) == 3:
            # A wrapper puts padding in the place of images, for a value that text never needs.
            shape = torch.broadcast_shapes(*(arg.shape for arg in args if isinstance(arg, Tensor)))
            return Bounded.of(torch.full(shape, torch.inf))
        elif name in ("new_empty", "new_zeros"):
            return Bounded.of(args[0].magnitude.new_zeros(*args[1:]))
        elif name in ("copy_", "add_", "mul_") and isinstance(args[0], Bounded) and not kwargs:
            return _in_place(name, *args)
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


def _in_place(name: str, target: Bounded, other: Any) -> Bounded:
    """Other names for the target's memory only ever grow, so a copy that is taken for a view does no harm."""
    result = other if name == "copy_" else _computed(name.removesuffix("_"), (target, other), {})
    # The tensor that the target is a view of would not learn of a larger value on the way.
    if not isinstance(result, Bounded) or (name == "copy_" and result.unreported > result.magnitude.max()):
        raise Unbounded(f"it uses {name.strip('_')} in place")
    target.magnitude.copy_(target.magnitude.maximum(result.magnitude))
    target.owners.zero_()
    target.unreported = max(target.unreported, result.unreported)
    return target if name == "copy_" else result


def size_of(value: Any) -> Tensor:
    """Return the most that each element of an operand can be in size."""
    if isinstance(value, Bounded):
        return value.magnitude
    if isinstance(value, Ranged) and value.limits.size < torch.inf:
        return rounded(torch.full(value.shape, value.limits.size))
    # A plain tensor with more axes than a weight per channel has one for the tokens, and so may change with them.
    if isinstance(value, Ranged) or (isinstance(value, Tensor) and value.ndim > 1):
        raise Unbounded("it computes with a tensor that may depend on the prompt")
    return torch.as_tensor(value, dtype=torch.float32).abs()


def _computed(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Bounded | None:
    first = args[0]
    form: Form | None = None
    known = first.whole if isinstance(first, Bounded) else None
    if name in ACTIVATIONS and isinstance(known, Capped):
        bound = first.magnitude.clamp(max=max(known.ceiling, ACTIVATION_DIP))
    elif name in ACTIVATIONS:
        bound, form = first.magnitude, first.channels and Activated(first.channels)
    elif name in SQUASHES:
        bound = torch.ones_like(first.magnitude)
        if name == "sigmoid" and isinstance(known, Sloped) and not known.is_sigmoid:
            form = replace(known, is_sigmoid=True)
    elif name == "clamp" and len(args) == 1:
        low, high = (abs(limit) if (limit := kwargs.get(key)) is not None else torch.inf for key in ("min", "max"))
        # A limit on the far side of zero can make a value larger.
        floor = max(kwargs.get("min") or 0, -(kwargs.get("max") or 0), 0)
        bound, form = first.magnitude.clamp(floor, max(low, high)), Capped(high)
    elif name == "conv1d":
        bound = _convolved(*args, **kwargs)
    elif name == "sum" and kwargs.keys() == {"dim"}:
        bound = first.magnitude.sum(**kwargs)
    elif kwargs:
        return None
    elif name == "neg":
        bound = first.magnitude
    elif name == "softplus" and len(args) == 1:
        bound = first.magnitude + log(2)
    elif name == "square" and isinstance(known, Activated):
        return _gated(first, known.channels, first, known.channels)
    elif name == "square" or (name == "pow" and isinstance(args[1], int | float) and args[1] in (2, 3)):
        bound = first.magnitude ** (2 if name == "square" else args[1])
    elif name == "view_as_complex":
        bound = first.magnitude.norm(dim=-1)
    elif name == "view_as_real":
        bound = torch.stack([first.magnitude] * 2, dim=-1)
    elif name in ("add", "sub", "__rsub__"):
        bound = size_of(first) + size_of(args[1])
    elif name == "mul":
        return _product(*args)
    elif name == "div" and not isinstance(args[1], Bounded | Ranged):
        bound = first.magnitude / size_of(args[1])
    else:
        return None
    return Bounded.of(rounded(bound), args, form)


def _convolved(x: Any, weight: Tensor, bias: Tensor | None = None, *options: Any, **named: Any) -> Tensor:
    """Bound a convolution over tokens, in which every tap may meet a token at its bound."""
    if not isinstance(x, Bounded) or weight.shape[:2] != (x.shape[1], 1):
        raise Unbounded("it has a convolution that mixes channels")
    shape = torch.conv1d(x.magnitude, weight, bias, *options, **named).shape
    sums = rounded(weight.abs()).sum(-1) * x.magnitude.amax(-1, keepdim=True)
    return rounded(sums + (0 if bias is None else bias.abs()[:, None]), weight.shape[-1]).expand(shape)


def _product(one: Any, other: Any) -> Bounded:
    for value, factor in ((one, other), (other, one)):
        if isinstance(value, Bounded) and (product := _product_with_form(value, factor)) is not None:
            return product
    return Bounded.of(rounded(size_of(one) * size_of(other)), (one, other))


def _product_with_form(value: Bounded, factor: Any) -> Bounded | None:
    """Return the product, if the forms say more of it than the two sizes do."""
    form = value.whole
    if isinstance(factor, Bounded) and factor.shape == value.shape:
        up, gate = factor.channels, factor.whole
        if isinstance(form, Activated) and up and form.channels.of.source is up.of.source:
            return _gated(value, form.channels, factor, up)
        if isinstance(form, Capped) and isinstance(gate, Sloped) and gate.is_sigmoid and gate.source is form:
            # This is SiLU(slope × value) / slope.
            bound = value.magnitude.clamp(max=max(form.ceiling, ACTIVATION_DIP / gate.slope))
            return Bounded.of(rounded(bound, 2), (value, factor))
    elif isinstance(form, Capped) and isinstance(factor, int | float) and factor > 0:
        return Bounded.of(rounded(value.magnitude * factor), [value], Sloped(form, factor))
    elif isinstance(source := value._form, Normalized) and isinstance(factor, Ranged):
        scaled, sizes = source.times(size_of(factor).max()), size_of(factor)
        product = Bounded.of(rounded(value.magnitude * sizes), [value], scaled)
        product.places.copy_(value.places)
        return product
    return None


def _gated(activated: Bounded, gate: Channels, other: Bounded, up: Channels) -> Bounded:
    gate, up = (Channels(part.of, part.numbers[: other.numel()]) for part in (gate, up))
    rest = gate.offset * (up.lengths + up.offset) + gate.lengths * up.offset
    bound = rounded(products(gate.matrix(), up.matrix()).cpu() + rest, PRODUCT_ROUNDINGS)
    return Bounded.of(bound.view(other.shape), (activated, other), Product(gate, up))
