"""Sends the probes to an OpenAI-compatible server, one by one, all at once and streamed, and reads its replies."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from http.client import HTTPException
from typing import Any
from urllib import request
from urllib.error import HTTPError
from urllib.parse import urlsplit
from uuid import uuid4

from quantgate.core.errors import BadInput, RunFailed
from quantgate.core.secrets import HIDDEN, KEY_VARIABLE, hide
from quantgate.evaluate.teacher_forcing import Answer
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.validate.probes import Probe

MALFORMED = (ValueError, KeyError, IndexError, TypeError, AttributeError, RecursionError)
# What vLLM writes for minus infinity. The token that greedy decoding chose is never that unlikely.
LEAST_LOGPROB = -9999
MODES = ("alone", "concurrently", "streamed")
MAX_REPLY_BYTES = 32 << 20
MAX_CONCURRENT = 16
LOOPBACK = ("127.0.0.1", "localhost", "::1")
COMPLETIONS, CHATS = "/v1/completions", "/v1/chat/completions"
# What a server may take beyond a plain request, from the most to the least.
TOKEN_IDS, LOGPROBS, PLAIN = DIALECTS = ("token ids", "logprobs", "plain")
# Any vocabulary has these.
SOME_TOKENS = [10, 11, 12]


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
        """Tokenize an answer after the prompt's last words, since a tokenizer may treat the start of a text apart."""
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


class NoAnswer(RunFailed):
    pass


class _NoRedirect(request.HTTPRedirectHandler):
    """Prompts and the key go to the address that the user gave, and nowhere else."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


class Endpoint:
    def __init__(
        self, url: str, timeout: float, model: str | None = None, key: str = "", key_variable: str = KEY_VARIABLE
    ) -> None:
        """`key` is the one that a server was started with. Without it, that in `key_variable` is sent."""
        self._key_variable = key_variable
        self.root, self.timeout, self.model = url.rstrip("/").removesuffix("/v1"), timeout, model
        # Who the list of models says owns them. vLLM and SGLang give their own names.
        self.owners: set[str] = set()
        proxies = request.ProxyHandler({} if urlsplit(url).hostname in LOOPBACK else None)
        self._opener = request.build_opener(_NoRedirect, proxies)
        self._key, self._salt = key or os.environ.get(key_variable, "").strip(), uuid4().hex
        if not (self._key.isascii() and self._key.isprintable()):
            raise BadInput(
                f"The API key holds a line break or another character that no header can. Check {key_variable}."
            )

    def call(self, path: str, body: dict[str, Any] | None = None, in_flight: int = 1) -> tuple[int, str]:
        """A slow server may answer the requests in flight one after another, so each adds to the time allowed."""
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        call = request.Request(self.root + path, json.dumps(body).encode() if body else None, headers)
        try:
            try:
                response = self._opener.open(call, timeout=self.timeout * in_flight)
            except HTTPError as refusal:
                response = refusal
            with response:
                status, text = response.status, response.read(MAX_REPLY_BYTES).decode(errors="replace")
        except TimeoutError as error:
            raise NoAnswer(f"The server at {self.root} does not answer within validate.timeout.") from error
        except (OSError, HTTPException) as error:
            cause = hide(str(error), self._key).strip().partition("\n")[0] or type(error).__name__
            raise NoAnswer(f"The server at {self.root} does not answer: {cause:.300}.") from None
        if status in (401, 403):
            raise BadInput(f"The server at {self.root} answered {status}. Put its API key in {self._key_variable}.")
        # An error is only quoted, so even a key that is too short to hide elsewhere can go from it.
        return status, hide(text.replace(self._key, HIDDEN) if self._key and status != 200 else text, self._key)

    def is_up(self) -> bool:
        try:
            return self.call("/v1/models")[0] == 200
        except NoAnswer:
            return False

    def version(self) -> str | None:
        """Ask the server for its version. vLLM tells it on the first route, and SGLang on one of the others."""
        for path in ("/version", "/server_info", "/get_server_info"):
            try:
                return str(json.loads(self.call(path)[1])["version"])[:40]
            except MALFORMED:
                continue
        return None

    def choose_model(self, names: list[str]) -> None:
        """Take the first of the checkpoint's `names` that the server lists, or else the only model it has."""
        status, text = self.call("/v1/models")
        try:
            owners = {str(entry["id"]): str(entry.get("owned_by")) for entry in json.loads(text)["data"]}
        except MALFORMED as error:
            raise BadInput(f"{self.root}/v1/models answered {status}, with no list of models.") from error
        known = [name for name in names if name in owners] or (list(owners) if len(owners) == 1 else [])
        self.model, self.owners = self.model or (known or names)[0], set(owners.values())

    def body(self, path: str, dialect: str, prompt: Any, tokens: int, mode: str = MODES[0]) -> dict[str, Any]:
        """Build a greedy request, whatever the defaults: a temperature adds faults, and a penalty hides loops."""
        body = {"model": self.model, "messages" if path == CHATS else "prompt": prompt, "max_tokens": tokens}
        body |= {"temperature": 0, "stream": mode == "streamed"}
        if dialect != PLAIN:
            body["logprobs"] = True if path == CHATS else 1
        if dialect == TOKEN_IDS:
            # With a salt for each mode, none takes its prefill from the cache that another has filled.
            body |= {"return_token_ids": True, "repetition_penalty": 1.0, "cache_salt": f"{self._salt} {mode}"}
        return body

    def _takes(self, path: str, dialect: str) -> bool:
        sends_ids = (path, dialect) == (COMPLETIONS, TOKEN_IDS)
        prompt = [{"role": "user", "content": "Hi"}] if path == CHATS else SOME_TOKENS if sends_ids else "Hi"
        status, text = self.call(path, self.body(path, dialect, prompt, 1))
        if status != 200 or not sends_ids:
            return status == 200 or refuses_nan(text)
        try:
            return json.loads(text)["usage"]["prompt_tokens"] == len(SOME_TOKENS)
        except MALFORMED:
            return False

    def _dialect(self, path: str) -> str:
        return next((dialect for dialect in DIALECTS[:-1] if self._takes(path, dialect)), PLAIN)

    @cached_property
    def completion_dialect(self) -> str:
        return self._dialect(COMPLETIONS)

    @cached_property
    def chat_dialect(self) -> str:
        return self._dialect(CHATS)

    def askable(self, probes: Sequence[Probe]) -> list[Probe]:
        takes_ids = self.completion_dialect == TOKEN_IDS
        return [probe for probe in probes if not probe.padding and (takes_ids or probe.request is not None)]

    def ask_all(self, probes: Sequence[Probe], modes: Sequence[str] = MODES) -> Iterator[Reply]:
        """Yield each probe in each mode."""
        for mode in modes:
            in_flight = MAX_CONCURRENT if mode == "concurrently" else 1
            with ThreadPoolExecutor(in_flight) as pool:
                yield from pool.map(partial(self._ask, mode=mode, in_flight=in_flight), probes)

    def _ask(self, probe: Probe, mode: str, in_flight: int) -> Reply:
        takes_ids = self.completion_dialect == TOKEN_IDS
        # The short chats try the server's template. A long one may not become the same tokens again.
        if isinstance(probe.request, list) and not (takes_ids and probe.kind == "long"):
            path, body = CHATS, self.body(CHATS, self.chat_dialect, probe.request, probe.answer_tokens, mode)
            # Without this choice, vLLM needs a parser for the calls.
            body |= {"tools": list(probe.tools), "tool_choice": "none"} if probe.tools else {}
        else:
            prompt = list(probe.tokens) if takes_ids else probe.request
            path, body = COMPLETIONS, self.body(COMPLETIONS, self.completion_dialect, prompt, probe.answer_tokens, mode)
        status, text = self.call(path, body, in_flight)
        if status != 200 and status < 500 and not refuses_nan(text):
            raise (RunFailed if status == 429 else BadInput)(
                f"The server refuses the probe {probe.name!r} with {status}: {text.strip():.300} "
                "validate.endpoint_model names its model, and validate.lengths sets the longest prompt."
            )
        return read_reply(Reply(probe, mode), status, text)
