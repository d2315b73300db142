"""Checks on the files that quantgate keeps: that they are its own, and that they are whole."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from jinja2 import UndefinedError

from quantgate.core.errors import BadInput, DamagedCheckpoint, first_line

_hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)
_NULLABLE: dict[Any, Any] = {float: float | None, dict[str, float]: dict[str, float | None]}
SIGNATURE_BYTES = 1 << 16
WRONG_SHAPE = (
    DamagedCheckpoint, LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError,
    StopIteration, UndefinedError, re.error,
)  # fmt: skip


def not_ours(path: Path) -> BadInput:
    return BadInput(f"{path} is in the way, and quantgate did not write it. Move it, or choose another output.")


def require_ours(path: Path, signature: str) -> None:
    """Refuse to replace a file unless it is absent, or starts as every release has written it."""
    if path.is_file():
        with path.open("rb") as file:
            if re.match(signature, file.read(SIGNATURE_BYTES).decode(errors="replace"), re.DOTALL):
                return
    if path.exists():
        raise not_ours(path)


@contextmanager
def reading(path: Path, cure: str) -> Iterator[None]:
    """Blame the file for the errors that content of the wrong shape causes."""
    try:
        yield
    except WRONG_SHAPE as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error).removesuffix(".")
        raise BadInput(f"{path} is damaged, or quantgate did not write it: {reason}. {cure}") from error


def from_json(kind: Any, value: Any, name: str = "it") -> Any:
    """Check and convert `value` to the annotation `kind`. A dataclass passes over keys that a later release added."""
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if is_dataclass(kind) and isinstance(value, dict):
        hints, names = _hints(kind), [entry.name for entry in fields(kind) if entry.name in value]
        return kind(**{key: from_json(hints[key], value[key], key) for key in names})  # type: ignore[operator]
    if is_typeddict(kind) and isinstance(value, dict):
        # A record keeps keys that it does not know, and JSON holds an infinite figure as null.
        hints = {key: _NULLABLE.get(hint, hint) for key, hint in _hints(kind).items()}
        return {key: from_json(hints.get(key, Any), item, f"{name}.{key}") for key, item in value.items()}
    if origin in (UnionType, Union):
        return None if value is None and type(None) in arguments else from_json(arguments[0], value, name)
    if origin is list and isinstance(value, list):
        return [from_json(arguments[0], item, name) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: from_json(arguments[1], item, f"{name}.{key}") for key, item in value.items()}
    is_number = kind is float and type(value) is int
    if kind is Any or type(value) is kind or is_number or (origin is Literal and value in arguments):
        return value
    raise TypeError(f"{name:.100} is {value!r:.60}")
