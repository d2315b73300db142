"""A model with made-up weights, for tracing and the self-check. It needs only the config, and almost no memory."""

import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from quantgate.core.transfers import CPU
from quantgate.model.experts import RoutedCall, experts_form
from quantgate.model.forward import Batching, Forward, ResultForms
from quantgate.model.linear import linear_size
from quantgate.model.skeleton import RUN_DTYPE, Skeleton, leaf_of, rebuilt

EMBEDDING_ROWS = 64


class MockLinear(nn.Module):
    """Each output is a mix of two inputs."""

    def __init__(self, picks: Tensor, factors: Tensor, inputs: int) -> None:
        super().__init__()
        self.picks, self.factors, self.inputs, self.outputs = picks, factors, inputs, picks.shape[1]
        self.weight, self.bias = torch.empty(0), None
        # While set, it is the result, whatever comes in.
        self.fixed: Tensor | None = None
        self.called = False

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.inputs:
            raise NotImplementedError(f"a linear of {self.inputs} inputs gets {x.shape[-1]}")
        self.called = True
        if self.fixed is not None:
            return self.fixed.clone()
        first, second = (x.reshape(-1, self.inputs).index_select(1, picks) for picks in self.picks)
        return first.mul_(self.factors[0]).addcmul_(second, self.factors[1]).view(*x.shape[:-1], self.outputs)


class MockExperts(MockLinear):
    """It ignores the routing, in which a near tie could tell two exact runs apart."""

    def forward(self, x: Tensor, *routing: Tensor) -> Tensor:
        return super().forward(x)


class MockModel:
    """Linears that the model never calls, but reads the weights of, stay as they are."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton = skeleton
        self._made: dict[tuple[str, tuple[int, ...]], Tensor] = {}
        self.result_forms: ResultForms = {}
        self.outer_linears: dict[str, nn.Module] = {}
        self.blocks: list[nn.Module] = []
        # Paths in the whole model. None until a first run has shown them.
        self.uncalled: set[str] | None = None
        self.linears: dict[str, MockLinear] = {}

    def build(self) -> None:
        skeleton, self.linears = self.skeleton, {}
        outer = (item for item in skeleton.outer_modules.items() if item[0] != skeleton.head_path)
        self.outer_linears = self._replacements(outer, "")
        self.blocks = [
            rebuilt(block, self._replacements(block.named_modules(), f"{skeleton.block_path(index)}."), self._load)
            for index, block in enumerate(skeleton.blocks)
        ]

    def forward(self, batching: Batching) -> Forward:
        return Forward(
            self.skeleton,
            batching,
            self.result_forms,
            {},
            torch.float32,
            CPU,
            self._load,
            self._rows,
            self.outer_linears,
        )

    def _replacements(self, modules: Iterator[tuple[str, nn.Module]], prefix: str) -> dict[str, nn.Module]:
        replacements: dict[str, nn.Module] = {}
        for path, module in modules:
            if (size := linear_size(module)) and prefix + path not in (self.uncalled or ()):
                replacements[path] = self.linears[prefix + path] = linear = self._linear(MockLinear, path, *size)
                if self.uncalled is None:
                    for name, tensor in module.named_parameters():
                        setattr(linear, name, torch.zeros(()).expand(tensor.shape))
            elif form := experts_form(module):
                experts = self._linear(MockExperts, path, form.up.inputs, form.down.outputs)
                replacements[path] = RoutedCall(experts, module, form.count)
        return replacements

    def _linear(self, kind: type[MockLinear], path: str, inputs: int, outputs: int) -> MockLinear:
        key = (f"{path} picks", (inputs, outputs))
        if key not in self._made:
            self._made[key] = torch.randint(inputs, (2, outputs), generator=_generator(key))
        return kind(self._made[key], self.random(path, (2, outputs)), inputs)

    def random(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """From -1 to 1, and the same for the same name and shape."""
        if (key := (name, shape)) not in self._made:
            self._made[key] = torch.rand(shape, generator=_generator(key)).mul_(2).sub_(1)
        return self._made[key]

    def _load(self, path: str, template: Tensor) -> Tensor:
        dtype = torch.float32 if template.dtype == RUN_DTYPE else template.dtype
        if not template.is_meta:
            return template.to(dtype)
        self.skeleton.require_holdable(path, template)
        if (key := (path, tuple(template.shape))) not in self._made:
            values = torch.rand(template.shape, generator=_generator(key))
            values = (values - 0.5) * 2 / template.shape[-1] ** 0.5 if template.ndim > 1 else 0.5 + values / 2
            self._made[key] = values.to(dtype)
        return self._made[key]

    def _rows(self, path: str, tokens: Tensor) -> Tensor:
        size = self.skeleton.model.get_submodule(path).embedding_dim
        return self.random(leaf_of(path), (EMBEDDING_ROWS, size))[tokens % EMBEDDING_ROWS]


def _generator(key: Any) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
