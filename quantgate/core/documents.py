"""Finds the text, chat or tokens in one record of a user's data, and notes every part that it does not use."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from quantgate.core.errors import BadInput, first_line

Messages = list[dict[str, Any]]
# What a server can be sent.
Prompt = str | Messages

CHAT_FIELDS = ("messages", "conversations", "conversation")
TEXT_FIELDS = ("text", "content")
QUESTION_FIELDS = ("prompt", "instruction", "question", "input")
CONTEXT_FIELDS = ("input", "context")
ANSWER_FIELDS = ("completion", "response", "output", "answer", "chosen", "choices")
SYSTEM_FIELDS = ("system", "system_prompt", "instructions")
TOKEN_FIELD = "input_ids"
# In the order in which they are looked for.
CONTENT_FIELDS = (*CHAT_FIELDS, *TEXT_FIELDS, *QUESTION_FIELDS, TOKEN_FIELD)
# Logs and batch files of OpenAI's API wrap the request in these.
ENVELOPES = ("request", "body")
# Chat templates differ in which they read.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
ROLE_ALIASES = {"human": "user", "gpt": "assistant"}


@dataclass
class Document:
    """Holds one record as tokens, a chat or text. A question with its answer has both a chat and a text."""

    text: str = ""
    messages: Messages = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    # The text of a question without its answer.
    question: str | None = None
    unread_fields: list[str] = field(default_factory=list)
    # Parts of the content that cannot be used, such as "image parts".
    left_out: list[str] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.tokens or self.messages or self.text.strip())


def folded(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name).strip().lower(): value for name, value in record.items()}


def wanted_fields(column: str | None) -> tuple[str, ...]:
    return (column.strip().lower(),) if column else (*CONTENT_FIELDS, *ENVELOPES)


def no_column(where: str, column: str | None, found: list[str]) -> BadInput:
    return BadInput(
        f"{where}: no column named {column or ', '.join(CONTENT_FIELDS)}. Found: {', '.join(found):.200}. "
        "Rename the column that holds the text; for calibration data, calibration.column names another."
    )


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{where}: not valid JSON ({first_line(error)}).") from error


def as_document(record: Any, column: str | None, where: str) -> Document:
    """Find the content of a record. With a `column`, it is that field, whatever else the record has."""
    if column and not isinstance(record, Mapping):
        raise BadInput(f"{where}: calibration.column={column:.80} cannot apply to a record that has no fields.")
    fields = folded(record) if isinstance(record, Mapping) else {TEXT_FIELDS[0]: record}
    for envelope in () if column else ENVELOPES:
        if isinstance(fields.get(envelope), Mapping):
            fields |= folded(fields.pop(envelope))
    names = wanted_fields(column) if column else CONTENT_FIELDS
    if not (present := [name for name in names if name in fields]):
        raise no_column(where, column, list(fields))
    reader = _Reader(fields, where)
    try:
        reader.read(next((name for name in present if _is_filled(fields[name])), present[0]), alone=bool(column))
    except RecursionError as error:
        raise BadInput(f"{where}: the record is nested too deeply.") from error
    return reader.document


def _is_filled(value: Any) -> bool:
    return value is not None and not (isinstance(value, str | list | Mapping) and not value)


class _Reader:
    """Takes fields out of a record as it uses them, so that the rest is what went unread."""

    def __init__(self, fields: dict[str, Any], where: str) -> None:
        self.fields = {name: value for name, value in fields.items() if _is_filled(value)}
        self.where, self.document = where, Document()

    def _take(self, names: tuple[str, ...], fields: dict[str, Any] | None = None) -> Any:
        fields = self.fields if fields is None else fields
        return next((fields.pop(name) for name in names if name in fields), None)

    def _refuse(self, wanted: str, found: Any) -> BadInput:
        return BadInput(f"{self.where}: {wanted}, but found {found!r:.80}.")

    def _listed(self, value: Any) -> Any:
        """A table's cell holds a list as JSON."""
        return parse_json(value, self.where) if isinstance(value, str) and value.lstrip().startswith("[") else value

    def read(self, name: str, alone: bool) -> None:
        content, document = self._take((name,)), self.document
        content = self._listed(content) if name in (*CHAT_FIELDS, TOKEN_FIELD) else content
        if isinstance(content, list) and content and all(type(token) is int for token in content):
            document.tokens = self._unpadded(content)
        elif isinstance(content, list):
            self._read_chat(content, None if alone else self._take(ANSWER_FIELDS))
        elif isinstance(content, str) and name in QUESTION_FIELDS and not alone:
            self._read_question(content, is_request=name != "prompt")
        elif isinstance(content, str):
            document.text = self._text(content)
        elif content is not None:
            raise self._refuse("expected text, chat messages or token ids", content)
        used = [document.text, *(message["content"] for message in document.messages)]
        # A field that only repeats some of the content is not lost.
        document.unread_fields += [name for name, value in self.fields.items() if value not in used]

    def _unpadded(self, tokens: list[int]) -> list[int]:
        mask = self._listed(self._take(("attention_mask",))) or [1] * len(tokens)
        if not isinstance(mask, list) or len(mask) != len(tokens):
            raise self._refuse(f"expected an attention_mask of {len(tokens):,} entries", mask)
        return [token for token, is_seen in zip(tokens, mask, strict=True) if is_seen]

    def _read_question(self, question: str, is_request: bool) -> None:
        """A `prompt` with nothing beside it is raw text."""
        context, answer = self._take(CONTEXT_FIELDS), self._take(ANSWER_FIELDS)
        question = self._text("\n\n".join(str(part) for part in (question, context) if part is not None))
        self.document.text = self.document.question = question
        if is_request or answer is not None or self.fields.keys() & {*SYSTEM_FIELDS, "tools"}:
            self._read_chat([{"role": "user", "content": question}], answer)
            parts = (message["content"] for message in self.document.messages)
            self.document.text = "".join(part if part[:1].isspace() else f"\n{part}" for part in parts).lstrip("\n")

    def _read_chat(self, entries: list[Any], answer: Any) -> None:
        system, tools = self._take(SYSTEM_FIELDS), self._listed(self._take(("tools", "functions")))
        entries = [{"role": "system", "content": system}] * (system is not None) + entries + self._answers(answer)
        self.document.messages = [self._message(entry) for entry in entries]
        if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, Mapping) for tool in tools)):
            raise self._refuse("`tools` should be a list of objects", tools)
        self.document.tools = _without_nulls(tools or [])

    def _answers(self, answer: Any) -> list[Any]:
        """Read an answer that is text, messages, or a response of OpenAI's API."""
        if isinstance(answer, Mapping) and (inner := self._take(("body", "choices", "output"), dict(answer))):
            return self._answers(inner)
        if isinstance(answer, list) and isinstance(answer[0], Mapping) and answer[0].keys() & {"message", "index"}:
            self.document.left_out += ["further choices"] * (len(answer) > 1)
            return self._answers(answer[0].get("message") or answer[0].get("text"))
        entries = [] if answer is None else answer if isinstance(answer, list) else [answer]
        if all(isinstance(entry, Mapping) and folded(entry).keys() & {"role", "from"} for entry in entries):
            return entries
        if isinstance(answer, str | int | float):
            return [{"role": "assistant", "content": str(answer)}]
        self.document.left_out.append("answers that are neither text nor messages")
        return []

    def _message(self, entry: Any) -> dict[str, Any]:
        fields = _without_nulls(folded(entry)) if isinstance(entry, Mapping) else {}
        role, content = self._take(("role", "from"), fields), self._take(("content", "value"), fields)
        reasoning = self._take(REASONING_FIELDS, fields) or ""
        if isinstance(content, list):
            content, thoughts = self._parts(content)
            reasoning = reasoning or thoughts
        kept = {name: fields.pop(name) for name in ("name", "tool_calls", "tool_call_id") if fields.get(name)}
        if content is None and (kept.get("tool_calls") or reasoning or fields.get("function_call")):
            content = ""
        if not (isinstance(role, str) and isinstance(content, str) and isinstance(reasoning, str)):
            raise self._refuse("a chat message needs a role and a text content", entry)
        self.document.unread_fields += [f"{name} of a message" for name, value in fields.items() if _is_filled(value)]
        role = ROLE_ALIASES.get(role.strip().lower(), role.strip().lower())
        thought = dict.fromkeys(REASONING_FIELDS, self._text(reasoning)) if reasoning else {}
        return {"role": role, "content": self._text(content), **kept, **thought}

    def _parts(self, parts: list[Any]) -> tuple[str, str]:
        """Return the text and the reasoning among a message's parts."""
        text, reasoning = "", ""
        for part in ({"text": part} if isinstance(part, str) else part for part in parts):
            if not isinstance(part, Mapping):
                raise self._refuse("a part of a message should be an object", part)
            if isinstance(part.get("text"), str):
                text += part["text"]
            elif isinstance(part.get("thinking"), str):
                reasoning += part["thinking"]
            else:
                self.document.left_out.append(f"{part.get('type', 'unknown')!s:.40} parts")
        return text, reasoning

    def _text(self, text: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadInput(f"{self.where}: the text holds half of a surrogate pair, which is no character.") from error
        return text


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, as nulls."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
