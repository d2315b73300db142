"""Runs the source once and each checkpoint once on the same windows, and ranks them by their KL."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from math import comb, inf, isfinite
from pathlib import Path
from typing import NamedTuple

import torch
import yaml
from torch import Tensor

from quantgate.compare.result import CONFIDENCE, Difference, Standing
from quantgate.core.device import release_memory
from quantgate.core.documents import Document
from quantgate.core.progress import Progress
from quantgate.engines.serving import serving_modes
from quantgate.evaluate.scoring import SOURCE, SUBJECT, Scored, mean_and_margin, perplexity, score
from quantgate.evaluate.teacher_forcing import Run, TeacherForcedBatch, TokenSequence, teacher_force
from quantgate.model.run.hooks import Hooks
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer, Unused, encode_document
from quantgate.validate.checks.ranges import Ranges
from quantgate.validate.limits import FP16_MAX
from quantgate.validate.probes import TEXT_WINDOW

# Two runs of the same weights on a GPU may differ by so much KL.
ROUNDING_KL = 1e-6


def built_in_windows(tokenizer: Tokenizer, context: int) -> dict[TokenSequence, str]:
    """Return the built-in texts, each with its kind. Without a chat template, chats are read as plain text."""
    windows: dict[TokenSequence, str] = {}
    for kind, entries in yaml.safe_load(Path(__file__).with_name("texts.yaml").read_bytes()).items():
        for entry in entries:
            turns = [entry] if isinstance(entry, str) else entry
            messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(turns)]
            is_chat = len(turns) > 1 and tokenizer.has_chat_template
            document = Document(messages=messages) if is_chat else Document("\n\n".join(turns))
            tokens = tuple(encode_document(document, tokenizer, min(TEXT_WINDOW, context), Unused())[0])
            name, prose = f"{kind} {len(windows)}", range(1, len(tokens))
            windows[TokenSequence(name=name, tokens=tokens, prose=prose)] = kind
    return windows


class Measured(NamedTuple):
    standing: Standing
    # The sum of the KL in each window.
    sums: Tensor


class Scorer:
    """Scores checkpoints against one source. `windows` has each window's kind of text, or None."""

    def __init__(
        self, source: StoredModel, windows: Mapping[TokenSequence, str | None], device: torch.device, progress: Progress
    ) -> None:
        self._windows, self._device, self._progress = windows, device, progress
        self._forced = TeacherForcedBatch(list(windows), {})
        self.counts = torch.tensor([len(window.tokens) for window in windows], dtype=torch.float64)
        with progress.stage("Source model", source.spec.num_layers) as advance:
            self._source = teacher_force(Runner(source, torch.float32, device), self._forced, advance)
        self.source_perplexity = inf

    def _score(self, run: Run, window: TokenSequence) -> Scored:
        (scored,) = score(window, [((), run.view(window))], {SOURCE: self._source})
        release_memory()
        return scored

    def measure(self, name: str, model: StoredModel) -> Measured:
        """Score a checkpoint in fp32, with all that it quantizes as it runs."""
        ranges, quantizes = Ranges(model, self._forced.rows, [1]), serving_modes(model, [], ["any"])[0].quantizes
        runner = Runner(model, torch.float32, self._device, hooks=Hooks(ranges), quantizes=quantizes)
        with self._progress.stage(name, model.spec.num_layers + 1) as advance:
            run = teacher_force(runner, self._forced, advance, ranges.collect)
            ranges.collect()
            scored = [self._score(run, window) for window in self._windows]
        self.source_perplexity = perplexity(scored, SOURCE) or inf
        kls = [result.readings[SOURCE].kl.double().nan_to_num(inf, inf) for result in scored]
        sums, all_kls = torch.stack([kl.sum() for kl in kls]), torch.cat(kls)
        kl, margin = mean_and_margin(sums, self.counts, CONFIDENCE)
        agreed = torch.cat([result.readings[SUBJECT].choice == result.readings[SOURCE].choice for result in scored])
        head_peak = torch.cat([result.readings[SUBJECT].peak for result in scored]).nan_to_num(inf, inf).max()
        standing = Standing(
            name=name,
            folder=str(model.folder),
            bytes=sum((model.folder / file).stat().st_size for file in model.tensors.files),
            kl=kl,
            kl_margin=margin,
            kl_p99=float(all_kls.quantile(0.99, interpolation="higher")),
            kl_by_kind=dict(self._by_kind(sums)),
            top1=float(agreed.double().mean()),
            perplexity=perplexity(scored, SUBJECT) or inf,
            headroom=FP16_MAX / max(float(head_peak), *ranges.site_peaks().values()),
        )
        return Measured(standing, sums)

    def _by_kind(self, sums: Tensor) -> Iterator[tuple[str, float]]:
        for kind in dict.fromkeys(filter(None, self._windows.values())):
            members = torch.tensor([other == kind for other in self._windows.values()])
            yield kind, float(sums[members].sum() / self.counts[members].sum())


def differences(ranked: list[Measured], counts: Tensor) -> Iterator[Difference]:
    """Yield the difference of every pair. Among many, some would differ by chance, so the intervals widen."""
    confidence = 1 - (1 - CONFIDENCE) / max(1, comb(len(ranked), 2))
    for better, worse in combinations(ranked, 2):
        kl, margin = mean_and_margin(worse.sums - better.sums, counts, confidence)
        is_real = kl > max(margin, ROUNDING_KL) if isfinite(kl) else isfinite(better.standing.kl)
        yield Difference(worse=worse.standing.name, better=better.standing.name, kl=kl, margin=margin, is_real=is_real)
