"""Bounds the factors that a block works out in fp32, from a token's position or from a router's scores.

The model's own code runs on a sample, and each rule here says within what limits the result lies for any other. An
operation without a rule gives no limits, which is enough for whatever only chooses an expert or a key.
"""

from collections.abc import Sequence
from math import inf, isnan
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from quantgate.validate.proof.forms import Unbounded

# With these, the sample would steer the code.
READS = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "nonzero", "equal"}
CASTS = {"to", "float", "type", "type_as", "contiguous", "clone"}
MOVES = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "expand", "transpose", "__getitem__"}
RISING = {"sigmoid", "softplus", "sqrt", "floor", "log", "log1p"}


class Limits(NamedTuple):
    low: float = -inf
    high: float = inf
    # Of the sizes along the last axis.
    total: float = inf
    # Set if the value is at least the sum, along the last axis, of the value with these very limits.
    sum_of: "Limits | None" = None
    # Whether it holds indices that differ along the last axis.
    is_distinct: bool = False

    @property
    def size(self) -> float:
        return max(-self.low, self.high)


class Ranged(Tensor):
    """Holds a sample of a value that depends on the prompt, and limits that hold for every prompt."""

    sample: Tensor
    _limits: Limits
    _sample_version: int

    @classmethod
    def of(cls, sample: Tensor, limits: Limits | None = None) -> "Ranged":
        value = sample.as_subclass(cls)
        limits = limits if limits and not any(map(isnan, limits[:3])) else Limits()
        limits = limits._replace(total=min(limits.total, limits.size * (sample.shape[-1] if sample.ndim else 1)))
        vars(value).update(sample=sample, _limits=limits, _sample_version=sample._version)
        return value

    @property
    def limits(self) -> Limits:
        """Return no limits once an operation in place has changed the value, here or through a view."""
        return self._limits if self.sample._version == self._sample_version else Limits()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if not {*types} <= {cls, Tensor}:
            return NotImplemented
        name, kwargs = func.__name__, kwargs or {}
        if name in READS:
            raise Unbounded("its code takes another way for some positions or scores")
        # Before the call, which may work in place.
        limits = _limits_of(func, args, kwargs)
        targets = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is Tensor and leaf.is_floating_point()]
        versions = [target._version for target in targets]
        samples, options = tree_map_only(cls, lambda value: value.sample, (args, kwargs))
        result = func(*samples, **options)
        if versions != [target._version for target in targets]:
            raise Unbounded(f"it uses {name.strip('_')} to keep positions or scores in another tensor")
        if name == "topk":
            return type(result)((cls.of(result[0], limits), cls.of(result[1], Limits(is_distinct=True))))
        if not isinstance(result, Tensor):
            return tree_map_only(Tensor, cls.of, result)
        if name in CASTS and not result.is_floating_point():
            # Cutting off a fraction can pass a limit.
            limits = Limits(is_distinct=limits.is_distinct)
        if name in MOVES and not _is_same_row(name, args[0], result):
            limits = Limits(limits.low, limits.high)
        return cls.of(result, limits)


def _is_same_row(name: str, value: Tensor, result: Tensor) -> bool:
    return name in ("view", "reshape", "flatten", "squeeze", "unsqueeze") and value.shape[-1:] == result.shape[-1:]


def _operand(value: Any) -> Limits:
    if isinstance(value, Ranged):
        return value.limits
    is_number = isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
    return Limits(float(value), float(value)) if is_number else Limits()


def _is_last_axis(
    value: Tensor, args: Sequence[Any], kwargs: dict[str, Any], position: int, default: Any = None
) -> bool:
    return kwargs.get("dim", args[position] if len(args) > position else default) in (-1, value.ndim - 1)


def _limits_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Limits:
    name, value = func.__name__, args[0] if args else None
    if not isinstance(value, Tensor):
        return Limits()
    own = _operand(value)
    if name == "__getitem__" and not isinstance(value, Ranged):
        return Limits(float(value.min()), float(value.max()))
    if name in CASTS | MOVES:
        return own
    if name in RISING and len(args) == 1 and not kwargs:
        return Limits(*func(torch.tensor([own.low, own.high], dtype=torch.float64)).tolist())
    if name == "softmax":
        return Limits(0, 1, 1 if _is_last_axis(value, args, kwargs, 1) else inf)
    if name == "topk":
        return Limits(*own[:3]) if _is_last_axis(value, args, kwargs, 2, -1) else Limits(own.low, own.high)
    if name == "gather":
        is_subset = _operand(kwargs.get("index", args[-1])).is_distinct and _is_last_axis(value, args, kwargs, 1)
        return Limits(own.low, own.high, own.total if is_subset else inf)
    if name == "sum" and own.low >= 0 and kwargs.get("keepdim") and _is_last_axis(value, args, kwargs, 1):
        return Limits(0, own.total, sum_of=own)
    if name == "clamp" and kwargs.keys() == {"min"} and isinstance(least := kwargs["min"], int | float):
        return Limits(max(own.low, least), max(own.high, least), sum_of=own.sum_of)
    return _combined(name.removesuffix("_"), *args) if len(args) == 2 and not kwargs else Limits()


def _combined(name: str, first: Any, second: Any) -> Limits:
    one, other = _operand(first), _operand(second)
    if name == "add":
        return Limits(one.low + other.low, one.high + other.high, sum_of=one.sum_of if other.low >= 0 else None)
    if name == "div" and other.sum_of is one:
        return Limits(0, 1, 1)
    if name == "div" and other.low > 0:
        name, other = "mul", Limits(1 / other.high, 1 / other.low)
    if name != "mul":
        return Limits()
    corners = torch.tensor(one[:2], dtype=torch.float64).outer(torch.tensor(other[:2], dtype=torch.float64))
    # A row that is broadcast has a larger total than its own.
    keeps_row = not isinstance(second, Tensor) or second.shape[-1:] <= first.shape[-1:]
    return Limits(float(corners.min()), float(corners.max()), one.total * other.size if keeps_row else inf)
