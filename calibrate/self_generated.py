"""Has the source model write its own calibration text, for `calibration.data=self`."""

import random
from itertools import chain

import torch
from torch import Tensor

from quantgate.calibrate.data import Samples
from quantgate.calibrate.settings import CalibrationSettings
from quantgate.core.distributed import DistContext
from quantgate.core.errors import RunFailed
from quantgate.core.progress import Advance, Progress
from quantgate.evaluate.decoding import Step, decode
from quantgate.evaluate.teacher_forcing import TokenSequence
from quantgate.model.run.attention import Span
from quantgate.model.run.hooks import Hooks
from quantgate.model.run.residency import cache_bytes
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.model.structure.layout import OUTPUT, Site

SEQUENCES_AT_ONCE = 64
SHORTEST_TEXT = 256
# A few words to start from, so that the samples spread over subjects and kinds of text.
OPENINGS = (
    "The", "In 1874, the", "Once upon a time", "import", "Researchers at", "The album was", "How to",
    "Dear", "The city of", "Chapter 3", "Theorem 1.", "Last week", "The species", "# Installation",
    "During the war", "She was born in", "Ingredients:", "The court ruled", "function", "I think",
    "The season began", "Patients with", "Shares of", "La historia de",
)  # fmt: skip
REQUESTS = (
    "Tell me about an event that changed history.",
    "Write a Python function that parses a date, and explain it.",
    "Help me plan a week of travel on a small budget.",
    "A train covers 180 km in 2.5 hours. Work out its speed, step by step.",
    "Write a short story about a musician.",
    "Explain how vaccines work.",
    "Draft an email that asks for a later deadline.",
    "Compare two programming languages.",
)


def pieces_of_a_sample(settings: CalibrationSettings) -> int:
    """Return how many texts a sample joins. Many short texts are much quicker to write than a few long ones."""
    return max(1, min(SEQUENCES_AT_ONCE // settings.samples, settings.length // SHORTEST_TEXT))


def sample_from_model(
    model: StoredModel,
    tokenizer: Tokenizer,
    settings: CalibrationSettings,
    cache_gib: float | None,
    world: DistContext,
    progress: Progress,
) -> Samples:
    runner = Runner(model, torch.float32, world.device, keep_bytes=cache_bytes(world.device, cache_gib), tf32=True)
    pieces = pieces_of_a_sample(settings)
    count, length = settings.samples * pieces, -(-settings.length // pieces)
    share, generator = world.share(count), torch.Generator().manual_seed(settings.seed)
    beginnings = _beginnings(tokenizer, count, settings.seed)[share]
    # Inverting the distribution takes one random number a token; multinomial takes one a word.
    draws, sequences = torch.rand(length, count, 1, generator=generator)[:, share], []
    with progress.stage("Sampling calibration text", len(beginnings) * (length - 1)) as advance:
        for first in range(0, len(beginnings), SEQUENCES_AT_ONCE):
            part = slice(first, first + SEQUENCES_AT_ONCE)
            sequences += _continued(runner, beginnings[part], draws[:, part], advance)
    texts = [tokens[:length] for of_rank in world.exchange(sequences) for tokens in of_rank]
    return Samples([[*chain(*texts[first : first + pieces])][: settings.length] for first in range(0, count, pieces)])


def _continued(runner: Runner, beginnings: list[list[int]], draws: Tensor, advance: Advance) -> list[list[int]]:
    """Sample until each text has as many tokens as `draws` has rows."""

    def draw(step: Step) -> list[int]:
        position, cumulative = step.spans[0].start, step.logits.cpu().softmax(-1).cumsum(-1)
        if not cumulative[:, -1].isfinite().all():
            raise _name_the_fault(runner.model, [tokens[: position + 1] for tokens in step.texts], runner.device)
        advance(len(beginnings))
        return torch.searchsorted(cumulative, draws[position] * cumulative[:, -1:])[:, 0].tolist()

    prompts = [TokenSequence(name="", tokens=tuple(one), answer_tokens=len(draws) - len(one)) for one in beginnings]
    answers = decode(runner, prompts, draw, in_step=True)
    return [beginning + answer for beginning, answer in zip(beginnings, answers, strict=True)]


def _beginnings(tokenizer: Tokenizer, count: int, seed: int) -> list[list[int]]:
    starts = [tokenizer.encode(text) for text in OPENINGS]
    if tokenizer.has_chat_template:
        starts += [tokenizer.encode_chat([{"role": "user", "content": text}], True) for text in REQUESTS]
    random.Random(seed).shuffle(starts)
    return [list(starts[index % len(starts)]) for index in range(count)]


def _name_the_fault(model: StoredModel, sequences: list[list[int]], device: torch.device) -> RunFailed:
    """Run the tokens again under watch, which is too slow to do on every step."""
    faulty = []

    def observe(site: Site, values: torch.Tensor, rows: torch.Tensor) -> None:
        if not values.isfinite().all():
            faulty.append(site)

    runner = Runner(model, torch.float32, device, hooks=Hooks(observe))
    runner.forward([Span(len(tokens)) for tokens in sequences], [t for tokens in sequences for t in tokens])
    site = faulty[0] if faulty else Site(model.spec.head, OUTPUT)
    return RunFailed(f"The source model is not finite in fp32, at {site.describe()}.")
