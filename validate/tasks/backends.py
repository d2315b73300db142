"""Answers what a task asks of a model, by running it here or by asking a server."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple, Protocol

import torch

from quantgate.core.errors import RunFailed
from quantgate.core.progress import Advance
from quantgate.evaluate.decoding import generate
from quantgate.evaluate.scoring import SUBJECT, score
from quantgate.evaluate.teacher_forcing import Answer, TeacherForcedBatch, TokenSequence, teacher_force
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.validate.server.client import COMPLETIONS, MALFORMED, MAX_CONCURRENT, TOKEN_IDS, Endpoint

# Each batch reads the whole model once for each token that it writes, unless the weights stay loaded.
BATCH_TOKENS = {"cpu": 1 << 14, "cuda": 1 << 15}


class Continuation(NamedTuple):
    tokens: tuple[int, ...]
    # How many of them, at the end, are scored.
    scored: int


class Question(NamedTuple):
    tokens: tuple[int, ...]
    answer_tokens: int
    stop_texts: tuple[str, ...]


class _Prompt(TokenSequence):
    """Holds a task's prompt, of which only what follows is scored."""

    @property
    def scored(self) -> list[int]:
        return [len(self.tokens) - 1]


class Backend(Protocol):
    """Answers a task's requests. `advance` gets 1 for each that is done."""

    def likelihoods(self, requests: Sequence[Continuation], advance: Advance) -> list[tuple[float, bool]]:
        """Return each continuation's logprob, and whether greedy decoding writes it."""

    def answers(self, requests: Sequence[Question], advance: Advance) -> list[str]:
        """Return greedy answers, which may go on past a stop text."""


def _batches(sizes: Sequence[int], device: torch.device) -> Iterator[slice]:
    first = total = 0
    for index, size in enumerate(sizes):
        if total and total + size > BATCH_TOKENS[device.type]:
            yield slice(first, index)
            first, total = index, 0
        total += size
    if sizes:
        yield slice(first, len(sizes))


@dataclass(frozen=True)
class Streamed:
    model: StoredModel
    tokenizer: Tokenizer
    dtype: torch.dtype
    device: torch.device
    keep_bytes: int
    quantizes: frozenset[str] = frozenset()

    def likelihoods(self, requests: Sequence[Continuation], advance: Advance) -> list[tuple[float, bool]]:
        runner = Runner(self.model, self.dtype, self.device, keep_bytes=self.keep_bytes, quantizes=self.quantizes)
        # The choices of one question share the pass over it.
        choices: dict[Answer, dict[Answer, int]] = defaultdict(Counter)
        for tokens, scored in requests:
            choices[tokens[:-scored]][tokens[-scored:]] += 1
        prompts = [_Prompt(name=str(number), tokens=tokens) for number, tokens in enumerate(choices)]
        sizes, found = [len(tokens) + sum(map(len, answers)) for tokens, answers in choices.items()], {}
        for part in _batches(sizes, self.device):
            batch = TeacherForcedBatch(prompts[part], {one.name: choices[one.tokens] for one in prompts[part]})
            run = teacher_force(runner, batch, lambda share: None)
            for prompt in batch.sequences:
                answers = choices[prompt.tokens]
                for result in score(prompt, [(answer, None) for answer in answers], {"itself": run}):
                    logprob, choice = result.readings[SUBJECT].logprob, result.readings[SUBJECT].choice
                    request = Continuation(prompt.tokens + result.answer, len(result.answer))
                    found[request] = (
                        float(logprob.sum().nan_to_num(-torch.inf)),
                        tuple(choice.tolist()) == result.answer,
                    )
                    advance(answers[result.answer])
        return [found[request] for request in requests]

    def answers(self, requests: Sequence[Question], advance: Advance) -> list[str]:
        sizes = [len(request.tokens) + request.answer_tokens for request in requests]
        return [text for part in _batches(sizes, self.device) for text in self._answer_batch(requests[part], advance)]

    def _answer_batch(self, requests: Sequence[Question], advance: Advance) -> list[str]:
        def text(answer: list[int]) -> str:
            said = takewhile(lambda token: token not in self.tokenizer.stop_tokens, answer)
            return self.tokenizer.decode(list(said), special_tokens=False)

        def is_finished(number: int, answer: list[int]) -> bool:
            written = text(answer)
            return any(stop in written for stop in requests[number].stop_texts)

        prompts = [_Prompt(name="task", tokens=tokens, answer_tokens=count) for tokens, count, _ in requests]
        outcomes = generate(
            self.model,
            prompts,
            self.tokenizer.stop_tokens,
            self.dtype,
            self.device,
            self.keep_bytes,
            advance=lambda share: advance(share * len(prompts)),
            quantizes=self.quantizes,
            is_finished=is_finished,
        )
        return [text(outcome.answer) for outcome in outcomes]


@dataclass(frozen=True)
class Served:
    """Asks a server, which must take token ids."""

    endpoint: Endpoint

    def _complete(self, tokens: Sequence[int], count: int, **options: Any) -> Any:
        body = self.endpoint.body(COMPLETIONS, TOKEN_IDS, list(tokens), count) | options
        status, text = self.endpoint.call(COMPLETIONS, body)
        if status != 200:
            raise RunFailed(f"The server answers {status} to a task's request: {text.strip():.300}")
        return json.loads(text)["choices"][0]

    def _likelihood(self, request: Continuation) -> tuple[float, bool]:
        echoed, end = self._complete(request.tokens, 1, echo=True)["logprobs"], len(request.tokens)
        if len(echoed["token_logprobs"]) < end:
            raise ValueError("it does not echo the prompt's logprobs")
        logprobs, best = (echoed[key][end - request.scored : end] for key in ("token_logprobs", "top_logprobs"))
        return sum(logprobs), all(value >= max(top.values()) for value, top in zip(logprobs, best, strict=True))

    def _answer(self, request: Question) -> str:
        # OpenAI's API takes four.
        stops = list(request.stop_texts[:4])
        return str(self._complete(request.tokens, request.answer_tokens, stop=stops, logprobs=None)["text"])

    def _each(self, ask: Any, requests: Sequence[Any], advance: Advance) -> list[Any]:
        found = []
        with ThreadPoolExecutor(MAX_CONCURRENT) as pool:
            try:
                for result in pool.map(ask, requests):
                    found.append(result)
                    advance(1)
            except MALFORMED as error:
                raise RunFailed(f"The server's answer to a task's request is malformed: {error!s:.200}.") from error
        return found

    def likelihoods(self, requests: Sequence[Continuation], advance: Advance) -> list[tuple[float, bool]]:
        return self._each(self._likelihood, requests, advance)

    def answers(self, requests: Sequence[Question], advance: Advance) -> list[str]:
        return self._each(self._answer, requests, advance)
