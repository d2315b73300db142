"""What a server answered to one probe."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from quantgate.model.tokenizer import Tokenizer
from quantgate.validate.probes import Probe
from quantgate.validate.run.teacher_forcing import Answer

MALFORMED = (ValueError, KeyError, IndexError, TypeError, AttributeError, RecursionError)
# What vLLM writes for minus infinity. The token that greedy decoding chose is never that unlikely.
LEAST_LOGPROB = -9999


@dataclass
class Reply:
    probe: Probe
    mode: str
    text: str = ""
    finish_reason: str | None = None
    # Of each token written, where the server tells them.
    logprobs: list[float] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    # The ids or the number of the tokens that it made of the prompt, where it tells them.
    prompt_ids: tuple[int, ...] | None = None
    prompt_length: int | None = None
    error: str | None = None

    @property
    def is_finite(self) -> bool:
        return all(LEAST_LOGPROB < value < math.inf for value in self.logprobs)

    @property
    def has_other_prompt(self) -> bool:
        tokens = self.probe.tokens
        return self.prompt_ids not in (None, tokens) or self.prompt_length not in (None, len(tokens))

    def answer(self, tokenizer: Tokenizer, vocabulary: int) -> Answer:
        tokens = self.token_ids or self._tokenized(tokenizer)
        return tuple(token for token in tokens if 0 <= token < vocabulary)[: self.probe.answer_tokens]

    def _tokenized(self, tokenizer: Tokenizer) -> list[int]:
        """After the prompt's last words, since a tokenizer may treat the start of a text apart."""
        lead = tokenizer.decode(self.probe.tokens[-2:])
        before, together = tokenizer.encode(lead, False), tokenizer.encode(lead + self.text, False)
        tokens = together[len(before) :] if together[: len(before)] == before else tokenizer.encode(self.text, False)
        return tokens + (sorted(tokenizer.stop_tokens)[:1] if self.finish_reason == "stop" else [])


def refuses_nan(text: str) -> bool:
    """vLLM answers 400 when it cannot put a NaN logprob into JSON."""
    return "out of range float" in text.lower()


def read_reply(reply: Reply, status: int, text: str) -> Reply:
    if status != 200:
        _note_error(reply, f"it answers {status}", text)
        return reply
    try:
        for event in _events(text) if reply.mode == "streamed" else [json.loads(text)]:
            if "error" in event:
                _note_error(reply, "it sends an error", json.dumps(event["error"]))
                return reply
            _read(reply, event)
    except MALFORMED:
        reply.error = f"its answer is malformed: {text[-200:]!r}"
    if reply.finish_reason not in ("stop", "length") and not reply.error:
        reply.error = f"its answer breaks off, with finish_reason {reply.finish_reason!r:.40}"
    return reply


def _note_error(reply: Reply, what: str, text: str) -> None:
    if refuses_nan(text):
        reply.logprobs.append(math.nan)
    else:
        reply.error = f"{what}: {text:.200}"


def _events(stream: str) -> list[Any]:
    payloads = [line.removeprefix("data:").strip() for line in stream.split("\n") if line.startswith("data:")]
    return [json.loads(payload) for payload in payloads if payload != "[DONE]"]


def _read(reply: Reply, event: Any) -> None:
    reply.prompt_length = (event.get("usage") or {}).get("prompt_tokens") or reply.prompt_length
    for choice in event["choices"][:1]:
        if ids := choice.get("prompt_token_ids") or event.get("prompt_token_ids"):
            reply.prompt_ids = tuple(map(int, ids))
        message = choice.get("message") or choice.get("delta") or {}
        # A server may split off the model's reasoning, which came first.
        reasoning = message.get("reasoning") or message.get("reasoning_content") or ""
        reply.text += (
            (reasoning + (choice.get("text") or message.get("content") or "")).encode(errors="replace").decode()
        )
        reply.finish_reason = choice.get("finish_reason") or reply.finish_reason
        reply.token_ids += map(int, choice.get("token_ids") or ())
        logprobs = choice.get("logprobs") or {}
        values = logprobs.get("token_logprobs") or [entry["logprob"] for entry in logprobs.get("content") or []]
        # JSON has no NaN, so servers send null in its place.
        reply.logprobs += [math.nan if value is None else float(value) for value in values]
