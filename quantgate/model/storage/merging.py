"""Merges a LoRA adapter into its base, one tensor at a time and only as each is read."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod

import torch
from torch import Tensor

from quantgate.checkpoint.tensors import FILE_DTYPES, Index, TensorFiles
from quantgate.core.errors import BadInput
from quantgate.model.storage.lora import Adapter, Update
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.skeleton import parent_of
from quantgate.model.structure.spec import ModelSpec

VALUES_AT_ONCE = 1 << 24


class MergedFiles(TensorFiles):
    """Gives the base's tensors with the adapter merged in. Each is worked out in fp32, and rounded once."""

    def __init__(self, base: StoredModel, adapter: Adapter) -> None:
        vars(self).update(vars(base.tensors))
        self._base, self.headers, spec = base.tensors, dict(base.tensors.headers), base.spec
        # Both by the key in a tensor's header, which renaming leaves alone.
        self._names = {header.key: name for name, header in self.headers.items()}
        self._merges: dict[str, _Merge] = {}
        updates, head = dict(adapter.updates), f"{spec.head}.weight"
        if adapter.stays_tied:
            updates.pop(adapter.head, None)
            self.headers.pop(head, None)
        elif spec.tied:
            self.headers[head], self._names[head] = replace(self.headers[spec.ties[head]], key=head), spec.ties[head]
        # A tensor that transformers joins or splits on loading is not the one that the adapter was trained on.
        names = {spec.names.loaded(name): name for name in self.headers if not _is_converted(spec, name)}
        for path, update in updates.items():
            if path not in names:
                raise BadInput(f"The adapter changes {update.module:.200}, which the base model does not store.")
            self._add(names[path], update, adapter.updates.get(f"{parent_of(path)}.weight"))

    def _add(self, name: str, update: Update, of_weight: Update | None) -> None:
        header = self.headers[name]
        start = update.replacement or partial(self._base._mapped, self._names[header.key])
        shape = tuple(update.replacement().shape) if update.replacement else header.shape
        _require_fit(update, shape)
        if "offset" in update.parts and not (of_weight and "a" in of_weight.parts):
            raise BadInput(f"The adapter's tensors for {update.module:.200} are incomplete.")
        rank = len(of_weight.parts["a"]()) if of_weight and "offset" in update.parts else 1
        dtype = FILE_DTYPES[header.dtype]
        self._merges[header.key] = _Merge(start, update, dtype, update.alpha / update.divisor(rank))
        self.headers[name] = replace(header, shape=shape, stop=header.start + dtype.itemsize * prod(shape))

    def _mapped(self, name: str) -> Tensor:
        key = self.headers[name].key
        return self._merges[key].whole() if key in self._merges else self._base._mapped(self._names[key])

    def load(self, name: str, rows: Index = slice(None)) -> Tensor:
        key = self.headers[name].key
        if name in self.pinned:
            return super().load(name, rows)
        if key not in self._merges:
            return self._base.load(self._names[key], rows)
        if isinstance(rows, Tensor):
            return self._merges[key].rows(rows)
        return self._merges[key].whole()[rows if self.headers[name].shape else ()].contiguous()


def _is_converted(spec: ModelSpec, name: str) -> bool:
    """Each expert's own linear is stacked on loading too, but adapters that name one were trained on it alone."""
    return bool(spec.names.converted(name)) and not re.search(r"experts\.\d+\.", name)


def _require_fit(update: Update, shape: tuple[int, ...]) -> None:
    shapes = {role: tuple(load().shape) for role, load in update.parts.items()}
    wanted = {"offset": shape, "rows": (len(update.tokens), *shape[1:])}
    if "a" in shapes:
        rank = max([1, *shapes["a"][:1]])
        outputs, inputs = (0, 0) if len(shape) != 2 else shape[::-1] if update.is_transposed else shape
        wanted |= {"a": (rank, inputs), "b": (outputs, rank), "magnitude": (outputs,)}
    fits = all(shapes[role] == wanted[role] for role in shapes.keys() & wanted.keys())
    if not (fits and all(0 <= token < shape[0] for token in update.tokens)):
        raise BadInput(
            f"The adapter's tensors for {update.module:.200} do not fit the base model's, of shape {list(shape)}. "
            "Was it trained on another base, or on added tokens whose embedding was not saved?"
        )


@dataclass
class _Merge:
    start: Callable[[], Tensor]
    update: Update
    dtype: torch.dtype
    offset_scale: float

    def whole(self) -> Tensor:
        start, parts = self.start(), self.update.parts
        if "offset" in parts:
            return (start.float() + parts["offset"]().float() * self.offset_scale).to(self.dtype)
        if "a" not in parts and "rows" not in parts:
            return start.to(self.dtype, copy=True)
        merged = torch.empty(start.shape, dtype=self.dtype)
        for rows in self._slabs(start):
            merged[rows] = self.rows(rows, start)
        return merged

    def rows(self, rows: Tensor, start: Tensor | None = None) -> Tensor:
        summed = self._summed(self.start() if start is None else start, rows)
        if (gains := self._gains) is not None:
            summed *= gains if self.update.is_transposed else gains[rows, None]
        return summed.to(self.dtype)

    def _slabs(self, start: Tensor) -> tuple[Tensor, ...]:
        return torch.arange(len(start)).split(max(1, VALUES_AT_ONCE // start.shape[1]))

    def _summed(self, start: Tensor, rows: Tensor) -> Tensor:
        update, values = self.update, start[rows].float()
        if update.tokens:
            places, trained = (rows[:, None] == torch.tensor(update.tokens)).nonzero(as_tuple=True)
            values[places] = update.parts["rows"]()[trained].float()
        factors = update.factors()
        return values.addmm_(factors[0][rows], factors[1]) if factors else values

    @cached_property
    def _gains(self) -> Tensor | None:
        """DoRA gives each output's weights a length that was trained."""
        if "magnitude" not in self.update.parts:
            return None
        start, across = self.start(), 0 if self.update.is_transposed else 1
        squares = [self._summed(start, rows).square().sum(across) for rows in self._slabs(start)]
        lengths = (torch.cat(squares) if across else torch.stack(squares).sum(0)).sqrt()
        return self.update.parts["magnitude"]().float() / lengths
