"""Describes one block once it is traced. Names are those in the files, and paths are transformers'."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from quantgate.core.wording import describe_site
from quantgate.model.run.experts import ExpertsForm
from quantgate.model.run.sublayer import Sublayer
from quantgate.model.structure.tracing import Heads

# The kinds of site. Reports store them.
OUTPUT, INPUT = "output", "input"
ATTENTION_RESULT, MLP_INNER = "input (attention's result)", "input (SiLU·up)"
PARTIAL_SUM, RESIDUAL_SUM = "partial sum", "residual sum"
ROTATED_QUERIES, ROTATED_KEYS = "query after RoPE", "key after RoPE"


class Site(NamedTuple):
    """Names a value that an engine rounds to 16 bits."""

    module: str
    kind: str

    def within(self, prefix: str) -> "Site":
        return Site(f"{prefix}.{self.module}" if self.module else prefix, self.kind)

    def describe(self) -> str:
        """Name the value for a sentence, as in "the output of model.layers.3.mlp.down_proj"."""
        return describe_site(self.module, self.kind)


class Tap(NamedTuple):
    """Says where a site's value can be read."""

    site: Site
    # The path of a module, or the name of a linear.
    module: str
    is_input: bool
    # Of the value, if the module returns a tuple.
    position: int = 0


class WeightLocation(NamedTuple):
    """Holds where the files keep a linear: alone, joined with others, or in a stack of experts."""

    # Its tensors, when it is packed, go by this module's name.
    module: str
    weight: str
    bias: str | None
    # Of the stored weight as [outputs, inputs], after the number of experts if it is a stack.
    shape: tuple[int, ...]
    outputs: slice
    expert: tuple[int, ...] = ()
    # Whether the file has the last two axes the other way round.
    transposed: bool = False

    @classmethod
    def alone(cls, name: str, inputs: int, outputs: int, has_bias: bool, transposed: bool = False) -> "WeightLocation":
        bias = f"{name}.bias" if has_bias else None
        return cls(name, f"{name}.weight", bias, (outputs, inputs), slice(0, outputs), transposed=transposed)

    def within(self, prefix: str) -> "WeightLocation":
        module, weight, bias = (name and f"{prefix}.{name}" for name in self[:3])
        return WeightLocation(str(module), str(weight), bias, *self[3:])

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], *self.shape[:-3:-1]) if self.transposed else self.shape

    @property
    def part(self) -> tuple[int | slice, ...]:
        """Return the index of the linear's part in an unquantized weight."""
        return (*self.expert, *[slice(None)] * self.transposed, self.outputs)

    @property
    def bias_part(self) -> tuple[int | slice, ...]:
        return (*self.expert, self.outputs)


@dataclass(frozen=True, kw_only=True)
class LinearShape:
    name: str
    # Of the linear, or of the joined linear or the experts that it is a part of.
    path: str
    inputs: int
    outputs: int
    location: WeightLocation
    # The name of the first linear that reads the same tensor, and that tensor's site.
    group: str
    input_site: Site
    # Whether its output is added to the residual stream.
    writes: bool = False
    # Under tensor parallelism, ranks hold parts of its outputs (colwise) or of its inputs (rowwise).
    split: Literal["colwise", "rowwise"] | None = None
    # If that goes by heads: the attention's, and whether by its KV heads.
    heads: Heads | None = None
    by_kv_heads: bool = False
    # If rowwise: whether colwise linears feed it, and the path of the module whose output the ranks sum.
    input_is_split: bool = False
    reduced_at: str | None = None
    # What engines call it once they have joined it with others.
    fused: str | None = None
    # If it is an expert's: that one's number, and its place while all are stacked.
    expert: int | None = None
    stacked: WeightLocation | None = None
    is_router: bool = False
    # Whether recipes leave it in 16 bits.
    stays_dense: bool = False
    # The config's key for the size that it is split along.
    width_key: str | None = None


class ExpertsShape(NamedTuple):
    name: str
    path: str
    form: ExpertsForm
    # For each token.
    chosen: int
    # The names of each expert's linears, in order of execution.
    linears: tuple[tuple[str, ...], ...]
    # Where the router's scores can be read.
    scores: Tap | None
    # Whether transformers saves them stacked, and reads them only so.
    saved_stacked: bool
    # Whether it also reads a stack whose last two axes are swapped.
    may_be_swapped: bool


class Fold(NamedTuple):
    """Says that a factor can move from each output of `smooth_layer` to the `balance_layers`, which alone read it."""

    smooth_layer: str
    balance_layers: tuple[str, ...]
    # Of the smooth layer's outputs, and of the balance layers' inputs.
    channels: int
    inputs: int
    # Channels come in heads, several inputs may read one head, and a head's first `skipped` channels go elsewhere.
    head_size: int
    skipped: int = 0
    # A factor on a channel reaches the balance layers to this power, which is 2 through ReLU².
    power: int = 1

    @property
    def layout(self) -> tuple[int, int, int]:
        """Return the shape of the inputs in which those along the middle axis read the same channel."""
        return self.channels // self.head_size, -1, self.head_size - self.skipped

    def origin(self) -> Tensor:
        """Return, for each input, the channel that it reads."""
        by_head = torch.arange(self.channels).view(-1, 1, self.head_size)[:, :, self.skipped :]
        return by_head.expand(-1, self.inputs // by_head.numel(), -1).flatten()


class HeldTensor(NamedTuple):
    """Describes a tensor that is never quantized, and stays in its module of transformers'."""

    path: str
    shape: tuple[int, ...]
    is_float: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class BlockLayout:
    # By name, in order of execution.
    linears: Mapping[str, LinearShape]
    experts: tuple[ExpertsShape, ...]
    tensors: Mapping[str, HeldTensor]
    # Routers and the like, which multiply by a weight without being a linear that is called. By name, their paths.
    raw_linears: Mapping[str, str]
    # The norms that have a weight, with what each adds to it.
    norm_offsets: Mapping[str, float]
    # By path: the attention module's name, and its heads.
    attentions: Mapping[str, tuple[str, Heads]]
    taps: tuple[Tap, ...]
    sublayers: tuple[Sublayer, ...]
    # The site after each sublayer.
    residual_sites: tuple[Site, ...]
    folds: tuple[Fold, ...]

    def sites_of(self, fold: Fold) -> tuple[Site, Site]:
        """Return the sites that a fold's factors reach: what the smooth layer gives, and what the others read."""
        return Site(fold.smooth_layer, OUTPUT), self.linears[fold.balance_layers[0]].input_site
