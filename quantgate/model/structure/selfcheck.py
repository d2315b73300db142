"""Checks our way of running a model against its own plain forward, on made-up weights of its true shapes."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantgate.core.device import HOST
from quantgate.core.errors import one_line
from quantgate.model.run.attention import IMPLEMENTATION, KvCache, Span
from quantgate.model.run.experts import RoutedCall, experts_form
from quantgate.model.run.linear import linear_size
from quantgate.model.run.replay import Batching, BlockReplay, Chunk, Earlier, ResultForms, RunBlocks
from quantgate.model.run.stream import BlockStream
from quantgate.model.structure.skeleton import RUN_DTYPE, Skeleton, leaf_of, rebuilt

EMBEDDING_ROWS = 64
# A prime that is no model's number of heads, so that the tokens' axis can be told from any other.
SAMPLE_TOKENS = 23
OTHER_TOKENS, CHUNK_TOKENS, DECODED_TOKENS = 7, 13, 2
TOLERANCE = 1e-4
PLAIN = Batching(packed=False, attention="eager", gives_positions=False)
PACKED = Batching(packed=True, attention=IMPLEMENTATION)


class MockLinear(nn.Module):
    """Stands in for a linear. Each output is a mix of two inputs."""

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
    """Stands in for experts. It ignores the routing, in which a near tie could tell two exact runs apart."""

    def forward(self, x: Tensor, *routing: Tensor) -> Tensor:
        return super().forward(x)


class MockModel:
    """Has made-up weights, and takes almost no memory.

    Linears that the model reads but never calls stay as they are.
    """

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

    @property
    def stream(self) -> BlockStream[nn.Module]:
        return BlockStream(len(self.blocks), self.blocks.__getitem__)

    def replay(self, batching: Batching) -> BlockReplay:
        return BlockReplay(
            self.skeleton,
            batching,
            self.result_forms,
            {},
            torch.float32,
            HOST,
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
        """Return values from -1 to 1, which are the same for the same name and shape."""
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


class Mismatch(Exception):
    pass


class PlainRun(NamedTuple):
    tokens: Tensor
    # Before the first block, after each, and at the head. Each is [1, tokens, ...].
    hidden: list[Tensor]


def sample(count: int, vocabulary: int) -> Tensor:
    """Return random tokens, clear of the low and high ids, which often mean padding or an image."""
    return vocabulary // 4 + torch.randint(vocabulary // 4, (1, count), generator=torch.Generator().manual_seed(count))


def is_close(found: Tensor, wanted: Tensor) -> bool:
    return found.shape == wanted.shape and bool((found - wanted).norm() <= TOLERANCE * wanted.norm())


def exact_batching(mock: MockModel) -> Batching:
    """Return the quickest way that gives what the plain forward gives, in prefill by chunks and in decoding."""
    skeleton = mock.skeleton
    mock.build()
    _plain_run(mock, OTHER_TOKENS)
    mock.uncalled = {path for path, linear in mock.linears.items() if not linear.called}
    mock.build()
    _note_results_read_later(mock)
    runs = [_plain_run(mock, count) for count in (SAMPLE_TOKENS, OTHER_TOKENS)]
    if not all(hidden.isfinite().all() for run in runs for hidden in run.hidden):
        raise Mismatch("it uses its weights other than through their modules")
    attentions = [IMPLEMENTATION] * skeleton.has_attention_interface + [PLAIN.attention]
    mismatches = []
    for chunked, attention, gives_positions in product((True, False), attentions, (True, False)):
        batching = Batching(False, attention, gives_positions, chunked)
        try:
            caches_only_keys = _compare(mock, batching, runs)
        except Mismatch as mismatch:
            mismatches.append(mismatch)
            continue
        # It fails where a model takes positions from the shape of its input, say.
        with suppress(Mismatch):
            if caches_only_keys and batching == PACKED._replace(packed=False) and _compare(mock, PACKED, runs):
                return PACKED
        return batching
    raise mismatches[-1]


def takes_padding(mock: MockModel, batching: Batching) -> bool:
    """Say whether a left-padded prompt can be decoded. Some recurrent models take no mask that covers the past."""
    replay, cache = mock.replay(batching), KvCache(OTHER_TOKENS, padding=2)
    tokens = sample(OTHER_TOKENS, mock.skeleton.vocabulary)
    run_blocks = mock.stream.passing(Chunk.through)
    with suppress(RuntimeError, ValueError):
        spans = (Span(OTHER_TOKENS - 1, 0, cache), Span(1, OTHER_TOKENS - 1, cache))
        return all(len(replay([span], tokens[:, span.start : span.end], run_blocks)) == span.length for span in spans)
    return False


def _plain_run(mock: MockModel, count: int) -> PlainRun:
    run, forms = PlainRun(sample(count, mock.skeleton.vocabulary), []), {}

    def step(chunk: Chunk, index: int, block: nn.Module) -> Tensor:
        if index == 0:
            run.hidden.append(chunk.hidden.clone())
        run.hidden.append((output := chunk.through(index, block)).clone())
        extras = chunk.extras[index]
        forms[index] = None if extras is None else tuple(extra is not None for extra in extras)
        return output

    run.hidden.append(mock.replay(PLAIN)([Span(count)], run.tokens, mock.stream.passing(step))[None])
    if any(hidden.shape[:2] != (1, count) for hidden in run.hidden):
        raise Mismatch("its hidden states are not laid out by batch and token")
    mock.result_forms = mock.result_forms or forms
    return run


def _note_results_read_later(mock: MockModel) -> None:
    """Note which of the blocks' extra results a later block reads. The others may be whole matrices of scores."""
    chunk = mock.replay(PLAIN).record_sequences(sample(OTHER_TOKENS, mock.skeleton.vocabulary).tolist())
    read = {value for call in chunk.calls.values() for value in call.values() if isinstance(value, Earlier)}
    mock.result_forms = {
        index: form and tuple((index, position) in read for position in range(len(form)))
        for index, form in mock.result_forms.items()
    }


def _compare(mock: MockModel, batching: Batching, runs: list[PlainRun]) -> bool:
    """Raise on a difference. Return whether the blocks used the cache for nothing but keys and values."""
    replay, caches, asked = mock.replay(batching), [KvCache(run.tokens.shape[1]) for run in runs], set[str]()
    replay.chunk_tokens = CHUNK_TOKENS
    prefill = [Span(cache.capacity - DECODED_TOKENS, 0, cache) for cache in caches]
    decoding = ([Span(1, span.length + step, span.cache) for span in prefill] for step in range(DECODED_TOKENS))
    for spans in (prefill, *decoding):

        def wanted(pick: Callable[[PlainRun], Tensor], spans: list[Span] = spans) -> Tensor:
            return torch.cat([pick(run)[:, span.start : span.end] for run, span in zip(runs, spans, strict=True)], 1)

        hidden = [wanted(lambda run, at=at: run.hidden[at]) for at in range(len(runs[0].hidden))]  # type: ignore[misc]
        try:
            final = replay(spans, wanted(lambda run: run.tokens), _checked_blocks(mock, hidden, asked))
        except (Mismatch, MemoryError):
            raise
        except Exception as error:
            raise Mismatch(f"it cannot decode with a cache ({one_line(error)})") from error
        if not is_close(final[None], hidden[-1]):
            raise Mismatch("what follows its last block cannot be run apart")
    kinds = {type(layer).__name__ for cache in caches for layer in getattr(cache.state, "layers", ())}
    return not asked and kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"}


def _checked_blocks(mock: MockModel, wanted: list[Tensor], asked: set[str]) -> RunBlocks:
    """Each block starts from the plain run's hidden state, so that rounding does not grow with depth."""

    def checked(chunk: Chunk, hidden: Tensor, at: int) -> Tensor:
        if not is_close(hidden, right := wanted[at][:, chunk.rows]):
            where = f"after block {at - 1}" if at else "before its first block"
            raise Mismatch(f"with a cache, it differs from its own plain forward {where}")
        return right

    def step(chunk: Chunk, index: int, block: nn.Module) -> Tensor:
        hidden = chunk.hidden if index else checked(chunk, chunk.hidden, 0)
        caches = [value for value in chunk.calls[index].values() if hasattr(value, "get_seq_length")]
        for cache in caches:
            _note_questions(cache, asked)
        output = chunk.call(index, block, hidden)
        for cache in caches:
            del cache.get_seq_length
        return checked(chunk, output, index + 1)

    return mock.stream.passing(step)


def _note_questions(cache: Any, asked: set[str]) -> None:
    """A block that asks its cache for the position may act on it only in contexts longer than any sample."""
    answer = cache.get_seq_length

    def get_seq_length(*args: Any, **kwargs: Any) -> int:
        asked.add("position")
        return answer(*args, **kwargs)

    cache.get_seq_length = get_seq_length
