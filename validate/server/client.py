"""Sends the probes to an OpenAI-compatible server: one by one, all at once, and streamed."""

import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Any
from urllib import request
from urllib.error import HTTPError
from urllib.parse import urlsplit

from quantgate.core.errors import BadInput, RunFailed, first_line
from quantgate.validate.probes import Probe

MODES = ("alone", "concurrently", "streamed")
KEY_VARIABLE = "QUANTGATE_ENDPOINT_KEY"
MAX_REPLY_BYTES = 32 << 20
MAX_CONCURRENT = 16
LOOPBACK = ("127.0.0.1", "localhost", "::1")
MALFORMED = (ValueError, KeyError, IndexError, TypeError, AttributeError, RecursionError)


@dataclass
class Reply:
    probe: Probe
    mode: str
    text: str = ""
    finish_reason: str | None = None
    # Of each token written. JSON has no NaN, so servers send None in its place.
    logprobs: list[float | None] = field(default_factory=list)
    error: str | None = None


class _NoRedirect(request.HTTPRedirectHandler):
    """Prompts and the key go to the address that the user gave, and nowhere else."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


class Endpoint:
    def __init__(self, url: str, timeout: float, model: str | None = None) -> None:
        self.root, self.timeout, self.model = url.rstrip("/").removesuffix("/v1"), timeout, model
        proxies = request.ProxyHandler({} if urlsplit(url).hostname in LOOPBACK else None)
        self._opener = request.build_opener(_NoRedirect, proxies)
        self._key = os.environ.get(KEY_VARIABLE, "").strip()

    def _call(self, path: str, body: dict[str, Any] | None = None) -> tuple[int, str]:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        call = request.Request(self.root + path, json.dumps(body).encode() if body else None, headers)
        try:
            try:
                response = self._opener.open(call, timeout=self.timeout)
            except HTTPError as refusal:
                response = refusal
            with response:
                status, text = response.status, response.read(MAX_REPLY_BYTES).decode(errors="replace")
        except (OSError, HTTPException) as error:
            raise RunFailed(f"The server at {self.root} does not answer: {first_line(error)}.") from error
        if status in (401, 403):
            raise BadInput(f"The server at {self.root} answered {status}. Put its API key in {KEY_VARIABLE}.")
        return status, text.replace(self._key, "<key>") if self._key and status != 200 else text

    def is_up(self) -> bool:
        try:
            return self._call("/v1/models")[0] == 200
        except RunFailed:
            return False

    def version(self) -> str | None:
        """vLLM and SGLang each tell theirs on a route of their own."""
        for path in ("/version", "/get_server_info"):
            try:
                return str(json.loads(self._call(path)[1])["version"])[:40]
            except MALFORMED:
                continue
        return None

    def choose_model(self, names: list[str]) -> None:
        """Take the first of the checkpoint's `names` that the server lists, or else the only model it has."""
        status, text = self._call("/v1/models")
        try:
            listed = [str(entry["id"]) for entry in json.loads(text)["data"]]
        except MALFORMED as error:
            raise BadInput(f"{self.root}/v1/models answered {status}, with no list of models.") from error
        known = [name for name in names if name in listed] or (listed if len(listed) == 1 else [])
        self.model = self.model or (known or names)[0]

    def ask_all(self, probes: list[Probe], advance: Callable[[float], None]) -> list[Reply]:
        """`advance` gets shares that add up to 1."""
        replies = []
        for mode in MODES:
            with ThreadPoolExecutor(MAX_CONCURRENT if mode == "concurrently" else 1) as pool:
                for reply in pool.map(self._ask, probes, [mode] * len(probes)):
                    replies.append(reply)
                    advance(1 / len(probes) / len(MODES))
        return replies

    def _ask(self, probe: Probe, mode: str) -> Reply:
        chat = not isinstance(probe.request, str)
        path = "/v1/chat/completions" if chat else "/v1/completions"
        # Greedy, whatever the checkpoint's own default: what a high temperature does is not its fault.
        body: dict[str, Any] = {"model": self.model, "messages" if chat else "prompt": probe.request}
        body |= {"tools": list(probe.tools)} if probe.tools else {}
        body |= {"max_tokens": probe.answer_tokens, "temperature": 0, "stream": mode == "streamed"}
        status, text = self._call(path, body | {"logprobs": True if chat else 1})
        # vLLM answers 400 when it cannot put a NaN logprob into JSON. That is a fault, not a missing feature.
        not_finite = "out of range float" in text.lower()
        if status in (400, 422, 501) and not not_finite:
            status, text = self._call(path, body)
        if status != 200 and status < 500 and not not_finite:
            raise (RunFailed if status == 429 else BadInput)(
                f"The server refuses the probe {probe.name!r} with {status}: {text.strip():.300} "
                "validate.endpoint_model names its model, and validate.lengths sets the longest prompt."
            )
        reply = Reply(probe, mode)
        if status != 200:
            reply.error = f"it answers {status}: {text:.200}"
            return reply
        try:
            _read(reply, _events(text) if mode == "streamed" else [json.loads(text)])
        except MALFORMED:
            reply.error = f"its answer is malformed: {text[-200:]!r}"
        if reply.finish_reason not in ("stop", "length") and not reply.error:
            reply.error = f"its answer breaks off, with finish_reason {reply.finish_reason!r:.40}"
        return reply


def _events(stream: str) -> list[Any]:
    payloads = [line.removeprefix("data:").strip() for line in stream.split("\n") if line.startswith("data:")]
    return [json.loads(payload) for payload in payloads if payload != "[DONE]"]


def _read(reply: Reply, events: list[Any]) -> None:
    for choice in (choice for event in events for choice in event["choices"][:1]):
        message = choice.get("message") or choice.get("delta") or {}
        # A server may split off the model's reasoning, which came first.
        reply.text += message.get("reasoning") or message.get("reasoning_content") or ""
        reply.text += choice.get("text") or message.get("content") or ""
        reply.finish_reason = choice.get("finish_reason") or reply.finish_reason
        logprobs = choice.get("logprobs") or {}
        values = logprobs.get("token_logprobs") or [entry["logprob"] for entry in logprobs.get("content") or []]
        reply.logprobs += [None if value is None else float(value) for value in values]
    reply.text = reply.text.encode(errors="replace").decode()
