"""Turns a user's document into tokens as the model expects them, and finds what its chat template leaves out."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from quantgate.core.documents import REASONING_FIELDS, Document, Messages
from quantgate.core.errors import BadInput
from quantgate.model.tokenizer import Tokenizer

MAX_NAMED = 8


@dataclass
class Unused:
    """What did not reach the model, each with the number of records that had it."""

    unread_fields: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)

    def add(self, document: Document, left_out: list[str]) -> None:
        self.unread_fields.update(dict.fromkeys(document.unread_fields, 1))
        self.left_out.update(dict.fromkeys([*document.left_out, *left_out], 1))

    def account(self) -> dict[str, dict[str, int]]:
        return {kind: dict(counts) for kind, counts in vars(self).items() if counts}

    def phrases(self) -> list[str]:
        titles = {"unread_fields": "fields not read", "left_out": "left out"}
        return [f"{titles[kind]}: {describe_counts(counts)}" for kind, counts in self.account().items()]


def describe_counts(counts: dict[str, int]) -> str:
    named = [f"{name:.60} ({count:,} {'record' if count == 1 else 'records'})" for name, count in counts.items()]
    return ", ".join(named[:MAX_NAMED] + [f"and {len(named) - MAX_NAMED:,} more"] * (len(named) > MAX_NAMED))


def is_chat(document: Document, tokenizer: Tokenizer) -> bool:
    """A question and its answer stay text without a chat template, and when one has been applied to them already."""
    if document.question is None:
        return bool(document.messages)
    is_templated = any(token in document.question for token in tokenizer.backend.all_special_tokens)
    return bool(document.messages) and tokenizer.has_chat_template and not is_templated


def render(document: Document, tokenizer: Tokenizer, unused: Unused, open_answer: bool = False) -> str:
    """The text of a document that is not tokens. Only a chat's holds special tokens of our making."""
    if not is_chat(document, tokenizer):
        unused.add(document, ["tools"] * bool(document.tools))
        return document.text
    rendered = tokenizer.render_chat(document.messages, open_answer, document.tools or None)
    unused.add(document, list(_missing(document, rendered, tokenizer, open_answer)))
    return rendered


def _missing(document: Document, rendered: str, tokenizer: Tokenizer, open_answer: bool) -> Iterator[str]:
    def changes_nothing(messages: Messages, tools: list[object]) -> bool:
        try:
            return tokenizer.render_chat(messages, open_answer, tools or None) == rendered
        except BadInput:
            return False

    for message in document.messages:
        if not _shows(message["content"], rendered):
            yield f"text of {message['role']:.40} messages"
        if not _shows(message.get(REASONING_FIELDS[0], ""), rendered):
            yield "reasoning"
    if document.tools and changes_nothing(document.messages, []):
        yield "tools"
    plain = [{key: value for key, value in turn.items() if key != "tool_calls"} for turn in document.messages]
    if plain != document.messages and changes_nothing(plain, document.tools):
        yield "tool calls"


def _shows(text: str, rendered: str) -> bool:
    """Templates trim text, move reasoning out of its tags, and write the results of tools as JSON."""
    position = 0
    for line in filter(None, map(str.strip, re.split(r"\n|</?think>", text))):
        if (found := rendered.find(line, position)) < 0:
            return json.dumps(text.strip(), ensure_ascii=False)[1:-1] in rendered
        position = found
    return True


def encode_document(document: Document, tokenizer: Tokenizer, limit: int, unused: Unused) -> tuple[list[int], int]:
    """Its first `limit` tokens, with the one BOS that the model expects, and how many it has in all.

    For a very long text, that number is worked out from the share of it that was tokenized.
    """
    if document.tokens:
        unused.add(document, [])
        tokens, share = tokenizer.with_bos(document.tokens), 1.0
    else:
        # A server adds no BOS to what a chat template renders.
        text, is_raw = render(document, tokenizer, unused), not is_chat(document, tokenizer)
        tokens, share = tokenizer.encode_prefix(text, limit, special_tokens=is_raw)
        tokens = tokenizer.with_bos(tokens, add=is_raw)
    return tokens[:limit], round(len(tokens) / share)


def require_known(tokens: list[int], vocabulary: int, what: str) -> None:
    if unknown := [token for token in (min(tokens), max(tokens)) if not 0 <= token < vocabulary]:
        raise BadInput(f"{what} holds token {unknown[0]}, which the embedding has no row for.")
