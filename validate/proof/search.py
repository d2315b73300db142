"""Runs every token as a prompt's first, and every special token in a chat, to find the prompts that come nearest to
overflowing fp16. It judges nothing: those prompts become probes.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor, nn

from quantgate.core.device import free_memory, upload
from quantgate.core.errors import BadInput, DamagedCheckpoint
from quantgate.core.progress import Advance, Progress
from quantgate.evaluate.scoring import MIN_ROWS_AT_ONCE
from quantgate.evaluate.teacher_forcing import Row
from quantgate.kernels import ops
from quantgate.model.run.block import Block
from quantgate.model.run.hooks import Hooks, Observer
from quantgate.model.run.replay import CHUNK_TOKENS, Chunk
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.model.structure.layout import OUTPUT, PARTIAL_SUM, ROTATED_KEYS, ROTATED_QUERIES, Site
from quantgate.model.structure.selfcheck import is_close
from quantgate.model.structure.skeleton import is_within, leaf_of
from quantgate.model.structure.spec import ModelSpec
from quantgate.model.structure.tracing import Heads
from quantgate.validate import limits
from quantgate.validate.checks.kernel_overflow import KernelOverflow
from quantgate.validate.checks.ranges import RangeProfile, Ranges, rows_that_may_reach
from quantgate.validate.probes import USER_TEXT_MARK, Probe
from quantgate.validate.proof.bounds import SCORES, Bounds
from quantgate.validate.settings import GateSettings

PROBES, ANSWER_TOKENS = 4, 3
# Of the worst prompts, this many are tried for one that can be typed.
TYPED_CANDIDATES = 1024
# Of the hidden states that pass the blocks together. Each further pass reads the model again.
CPU_PASS_BYTES, GPU_PASS_SHARE = 256 << 20, 1 / 8
# A recurrent layer holds a state for each sequence, so its batches are this many times smaller.
RECURRENT_SHRINK = 16
VALUES, RESULT = "v_proj", "o_proj"


def searched_prompts(tokenizer: Tokenizer, vocabulary: int, context: int) -> list[tuple[int, ...]]:
    tokens = range(min(len(tokenizer.backend), vocabulary))
    prompts: list[tuple[int, ...]] = [(token,) for token in tokens]
    prompts += [(*tokenizer.bos, token) for token in tokens if tokenizer.bos]
    if tokenizer.has_chat_template:
        before, after = min(_chats(tokenizer), key=lambda parts: sum(map(len, parts)))
        specials = sorted({*tokenizer.backend.get_added_vocab().values(), *tokenizer.backend.all_special_ids})
        prompts += [(*before, token, *after)[ANSWER_TOKENS - context :] for token in specials if token in tokens]
    return prompts


def _chats(tokenizer: Tokenizer) -> Iterator[list[list[int]]]:
    """Return the tokens before and after a user's text. A system message of ours may replace a template's long one."""
    request = {"role": "user", "content": USER_TEXT_MARK}
    rendered = [tokenizer.render_chat([request], True)]
    with suppress(BadInput):
        rendered.append(tokenizer.render_chat([{"role": "system", "content": "Help."}, request], True))
    if USER_TEXT_MARK not in rendered[0]:
        raise DamagedCheckpoint("The chat template leaves out what the user wrote.")
    for text in (text for text in rendered if USER_TEXT_MARK in text):
        yield [tokenizer.encode(part, False) for part in text.split(USER_TEXT_MARK, 1)]


class Search:
    """Runs the search. It watches only the sites that `bounds` does not keep `headroom` times below fp16's limit."""

    def __init__(
        self, model: StoredModel, tokenizer: Tokenizer, bounds: Bounds, settings: GateSettings, headroom: float
    ) -> None:
        self.model, self.tokenizer, spec = model, tokenizer, model.spec
        self.prompts = searched_prompts(tokenizer, spec.vocabulary, spec.context)
        probes = (
            Probe(name="", kind="short", tokens=tokens, answer_tokens=ANSWER_TOKENS, searched=True)
            for tokens in self.prompts
        )
        self._rows = [Row(probe, position, token) for probe in probes for position, token in enumerate(probe.tokens)]
        self._is_eager = spec.skeleton.defaults_to_eager
        self._notable = limits.FP16_MAX / headroom
        self.ranges = Ranges(model, self._rows, settings.tp, self._notable)
        self.kernel_overflow = KernelOverflow(model, self._rows, settings, headroom, only_reached=True)
        self._cool = {site for site, bound in bounds.peaks.items() if bound <= self._notable}
        self._hooks = Shortcuts(self._observe, without_hot_scores(spec, bounds, self._cool))
        for name, linear in spec.linears():
            # Partial sums are worked out from the input.
            parts = Site(name, PARTIAL_SUM if Site(name, PARTIAL_SUM) in bounds.peaks else OUTPUT)
            if linear.split == "rowwise" and parts not in self._cool and max(settings.tp) > 1:
                self._cool.discard(Site(name, linear.input_site.kind))

    def run(self, device: torch.device, progress: Progress) -> None:
        spec, first_row = self.model.spec, 0
        runner = Runner(self.model, torch.float32, device, hooks=self._hooks, tf32=True)
        with progress.stage(f"Searching {len(self.prompts):,} prompts", spec.num_layers) as advance:
            for batches in self._passes(device):
                self._run_pass(runner, batches, first_row, advance)
                first_row += sum(batch.numel() for batch in batches)

    def _passes(self, device: torch.device) -> Iterator[list[Tensor]]:
        spec = self.model.spec
        at_once = CHUNK_TOKENS[device.type] // (1 if spec.batching.packed else RECURRENT_SHRINK)
        batches = [
            batch
            for length, alike in groupby(self.prompts, len)
            for batch in torch.tensor(list(alike)).split(max(1, at_once // length))
        ]
        room = CPU_PASS_BYTES if device.type == "cpu" else GPU_PASS_SHARE * free_memory(device)
        step = max(1, int(room / (4 * spec.hidden_features * max(1, at_once))))
        return (batches[start : start + step] for start in range(0, len(batches), step))

    def _run_pass(self, runner: Runner, batches: list[Tensor], first_row: int, advance: Advance) -> None:
        def finish_block(chunks: list[Chunk]) -> None:
            self.ranges.collect()
            advance(sum(batch.numel() for batch in batches) / len(self._rows))

        head = Site(self.model.spec.head, OUTPUT)
        finals = runner.forward_batches(batches, first_row, finish_block)
        dense_head = None if head in self._cool else self.ranges.dense(head.module, runner.device)
        for rows, final in finals:
            if dense_head:
                self._observe_head(head, final, rows, *dense_head)
        self.ranges.collect()

    def _observe_head(
        self, head: Site, final: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None, longest_column: Tensor
    ) -> None:
        suspects = rows_that_may_reach(self._notable, final, longest_column, bias)
        for start in range(0, len(suspects), MIN_ROWS_AT_ONCE):
            some = suspects[start : start + MIN_ROWS_AT_ONCE]
            logits = ops.matmul_tf32(final[upload(some, final.device)], weight)
            self.ranges.add_rows(head, (logits if bias is None else logits + bias).abs().amax(-1), rows[some])

    def _observe(self, site: Site, values: Tensor, rows: Tensor) -> None:
        if site not in self._cool:
            self.ranges(site, values, rows)
        if site.kind not in (ROTATED_QUERIES, ROTATED_KEYS) or self._watches_scores(site.module):
            self.kernel_overflow(site, values, rows)
            # The keys come next, and the scores need both.
            if site.kind != ROTATED_QUERIES:
                self.kernel_overflow.finish_block()

    def _watches_scores(self, attention: str) -> bool:
        return self._is_eager and Site(attention, SCORES) not in self._cool

    def profile(self) -> RangeProfile:
        return self.ranges.profile(self.kernel_overflow.input_peaks())

    def probes(self) -> list[Probe]:
        """Return the worst prompt that can be typed, then those at which the hottest sites and kernels peak."""
        worst = self.ranges.row_peaks.topk(min(TYPED_CANDIDATES, len(self._rows))).indices.tolist()
        typed = (
            probe for row in worst if self.tokenizer.text_of((probe := self._rows[row].sequence).tokens) is not None
        )
        chosen = dict.fromkeys(islice(typed, 1))
        for peaks in (self.ranges.peaks, self.kernel_overflow.kernel_peaks, self.kernel_overflow.score_peaks):
            hottest = sorted(peaks.values(), key=lambda peak: -peak.value)
            chosen |= dict.fromkeys(islice(dict.fromkeys(peak.row.sequence for peak in hottest), PROBES - 1))
        return [replace(probe, name=f"searched {number}") for number, probe in enumerate(chosen, 1)]


def without_hot_scores(spec: ModelSpec, bounds: Bounds, cool: set[Site]) -> set[str]:
    """Return the attentions in which nothing needs watching but the values and the output."""
    bounded = {site.module for site in bounds.peaks if site.kind == ROTATED_KEYS}
    hot = [site for site in bounds.peaks if site not in cool and leaf_of(site.module) not in (VALUES, RESULT)]
    hot = [site for site in hot if site.kind != OUTPUT or site.module not in bounded]
    return {name for name in bounded if not any(is_within(site.module, name) for site in hot)}


class Shortcuts(Hooks):
    def __init__(self, observer: Observer, attentions: set[str]) -> None:
        super().__init__(observer)
        self._attentions = attentions

    def attach(self, block: Block) -> None:
        super().attach(block)
        for module in (module for module in block.module.modules() if "chunk_size" in vars(module)):
            # Mamba pads each sequence to a whole chunk of its scan.
            vars(module)["chunk_size"] = 2
        for path, (name, heads) in block.layout.attentions.items():
            linears = [block.linears.get(f"{name}.{leaf}") for leaf in (VALUES, RESULT)]
            if f"{block.prefix}.{name}" in self._attentions and linears[0] and linears[1]:
                attention = block.find(path)
                vars(attention)["forward"] = _LoneAttention(attention.forward, linears[0], linears[1], heads)


class _LoneAttention:
    """A lone token gets its own value, whatever its query and key. Its first batch shows whether that is all."""

    def __init__(self, forward: Callable[..., Any], values: nn.Module, result: nn.Module, heads: Heads) -> None:
        self._forward, self._values, self._result, self._heads = forward, values, result, heads
        self._is_exact: bool | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x, heads = args[0] if args else kwargs["hidden_states"], self._heads
        if x.shape[1] > 1 or self._is_exact is False:
            return self._forward(*args, **kwargs)
        by_head = self._values(x).unflatten(-1, (heads.kv, -1)).repeat_interleave(heads.query // heads.kv, dim=-2)
        if self._is_exact:
            return self._result(by_head.flatten(-2)), None
        whole = self._forward(*args, **kwargs)
        # Without its hooks, which must not see what may be wrong.
        self._is_exact = len(whole) == 2 and is_close(self._result.forward(by_head.flatten(-2)), whole[0])
        return whole
