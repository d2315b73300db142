"""Builds the prompts that the gate runs: the built-in ones, and those of `validate.prompts` and `validate.text`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

from quantgate.core.documents import Document, Prompt
from quantgate.core.errors import BadInput, DamagedCheckpoint
from quantgate.core.records import holds_records, read_documents
from quantgate.core.text import read_lines, read_text, user_path
from quantgate.evaluate.teacher_forcing import TokenSequence
from quantgate.model.storage.tokenizer import Tokenizer, Unused, encode_document, is_chat, render, require_known
from quantgate.report.schema import Finding
from quantgate.validate import probe_text as words
from quantgate.validate.settings import GateSettings

SHORT_LIMIT = 512
ANSWER_TOKENS = 40
MIN_LONG_CHAT = 640
PADDING_TOKENS = 8
# Of a long prompt, this many tokens at the end and as many again along the way are scored.
SCORED_TOKENS = 128
USER_TEXT_MARK = "QUANTGATELOG"
MAX_USER_PROMPTS = 256
MAX_PROMPT_FILE_BYTES = 16 << 20
TEXT_WINDOW = 512


@dataclass(frozen=True, kw_only=True, eq=False)
class Probe(TokenSequence):
    """Holds a prompt of the gate, with what the checks need to know of it."""

    kind: str  # "short", "long", or "text" for held-out text, which is scored and not answered.
    # The positions of the tokens that recall an early fact, and of those that call a tool.
    fact: range = range(0)
    call: range = range(0)
    # The probe as text or messages, for a server. None where only its token ids can be sent.
    request: Prompt | None = None
    tools: tuple[Any, ...] = ()
    from_user: bool = False
    # The search found it. It need not be language, so it only has to stay finite.
    searched: bool = False
    chat: bool = False
    # A loop of at most this many tokens is one that no working model answers this probe with.
    forbidden_period: int = 0

    @property
    def scored(self) -> list[int]:
        """Return the prompt positions whose predictions are compared. The last one is always among them."""
        first, end = self.padding, len(self.tokens)
        if self.call:
            # Models are not trained to predict the tools' instructions or results, so KL there is noise.
            return [*range(self.call.start - 1, min(self.call.stop, end) - 1), end - 1]
        if end <= SHORT_LIMIT:
            return list(range(first, end))
        tail = end - SCORED_TOKENS
        return [*range(first, tail, -(-tail // SCORED_TOKENS)), *range(tail, end)]


def longest(probes: Iterable[Probe]) -> int:
    """Return the most tokens that a probe has, with its answer."""
    return max(len(probe.tokens) + probe.answer_tokens for probe in probes)


def built_in_probes(tokenizer: Tokenizer, context: int, settings: GateSettings) -> list[Probe]:
    return [_fit(probe, context) for probe in _built_in(tokenizer, context, settings)]


def _encode(tokenizer: Tokenizer, document: Prompt) -> tuple[int, ...]:
    if isinstance(document, str):
        return tuple(tokenizer.encode(document))
    return tuple(tokenizer.encode_chat(document, open_answer=True))


def _built_in(tokenizer: Tokenizer, context: int, settings: GateSettings) -> Iterator[Probe]:
    try:
        for name, document in (words.SHORT | words.ESSAYS).items():
            if isinstance(document, str) or tokenizer.has_chat_template:
                tokens = _encode(tokenizer, document)
                if not tokens:
                    raise BadInput(f"The tokenizer or chat template turns the probe {name!r} into nothing.")
                yield Probe(
                    name=name,
                    kind="short",
                    tokens=tokens[:SHORT_LIMIT],
                    answer_tokens=settings.answer_tokens if name in words.ESSAYS else ANSWER_TOKENS,
                    chat=not isinstance(document, str),
                    forbidden_period=words.FORBIDDEN_PERIODS.get(name, 0),
                    prose=range(1, len(tokens)) if document == words.PROSE else range(0),
                    request=document if len(tokens) <= SHORT_LIMIT else None,
                )
        if (pad := tokenizer.pad_token) is not None:
            padded = (pad,) * PADDING_TOKENS + _encode(tokenizer, words.PADDED)
            yield Probe(name="padded", kind="short", tokens=padded, answer_tokens=ANSWER_TOKENS, padding=PADDING_TOKENS)
        yield from _tool_call(tokenizer)
        room = context - _answer_room(ANSWER_TOKENS, context)
        lengths = sorted({min(length, room) for length in settings.lengths})
        yield from (_long_raw(tokenizer, length) for length in lengths)
        if tokenizer.has_chat_template:
            yield _long_chat(tokenizer, min(lengths[-1], max(MIN_LONG_CHAT, lengths[-1] // 4)))
    except BadInput as error:
        raise DamagedCheckpoint(str(error)) from error


def _tool_call(tokenizer: Tokenizer) -> Iterator[Probe]:
    """Yield a probe of a request, a tool call and its result, if the chat template takes tools."""
    try:
        asking, whole = (tokenizer.render_chat(words.TOOL_CHAT[:count], True, [words.TOOL]) for count in (1, None))
    except DamagedCheckpoint:
        raise
    except BadInput:
        return
    if words.TOOL_NAME not in asking:
        return
    tokens = tokenizer.encode(whole, False)
    start = len(tokenizer.encode(commonprefix([asking, whole]), False))  # noqa: RUF071 (these are no paths)
    end = len(tokenizer.encode(whole.rpartition(words.TOOL_RESULT)[0], False))
    end = next((position + 1 for position in range(start, end) if tokens[position] in tokenizer.stop_tokens), end)
    kind = "short" if len(tokens) <= SHORT_LIMIT else "long"
    yield Probe(
        name="tool call",
        kind=kind,
        tokens=tuple(tokens),
        answer_tokens=ANSWER_TOKENS,
        # Nothing predicts a first token.
        call=range(max(1, start), end),
        chat=True,
    )


def _log(tokenizer: Tokenizer, count: int) -> list[int]:
    # No tokenizer makes fewer than 8 tokens of a day.
    return tokenizer.encode("".join(islice(words.log_days(), max(0, count) // 8 + 1)), False)[: max(0, count)]


def _long_raw(tokenizer: Tokenizer, length: int) -> Probe:
    head = tokenizer.encode(words.FACT_STATEMENT)
    prose, question, fact = (
        tokenizer.encode(text, False) for text in (words.CLOSING_PROSE, words.FACT_QUESTION, words.FACT)
    )
    lead = head + _log(tokenizer, length - len(head) - len(prose) - len(question) - len(fact))
    tokens = (lead + prose + question + fact)[:length]
    fact_start = len(lead) + len(prose) + len(question)
    return Probe(
        name=f"long text {length}",
        kind="long",
        tokens=tuple(tokens),
        answer_tokens=ANSWER_TOKENS,
        prose=range(len(lead) + 4, len(lead) + len(prose)),
        fact=range(fact_start, fact_start + len(fact)) if fact_start + len(fact) <= length else range(0),
        request=tokenizer.decode(tokens, special_tokens=False),
    )


def _long_chat(tokenizer: Tokenizer, length: int) -> Probe:
    rendered = tokenizer.render_chat([{"role": "user", "content": USER_TEXT_MARK.join(words.LOG_REQUEST)}], True)
    if USER_TEXT_MARK not in rendered:
        raise BadInput("The chat template leaves out what the user wrote.")
    before, after = (tokenizer.encode(part, False) for part in rendered.split(USER_TEXT_MARK, 1))
    log = _log(tokenizer, length - len(before) - len(after))
    request = [{"role": "user", "content": tokenizer.decode(log).join(words.LOG_REQUEST)}]
    return Probe(
        name=f"long chat {length}",
        kind="long",
        tokens=tuple((before + log + after)[-length:]),
        answer_tokens=ANSWER_TOKENS,
        request=request if log else None,
        chat=True,
    )


def _answer_room(wanted: int, context: int) -> int:
    return min(wanted, max(2, context // 4))


def _fit(probe: Probe, context: int) -> Probe:
    """Shorten a built-in probe for a model with a very small context."""
    answer_tokens = _answer_room(probe.answer_tokens, context)
    tokens = probe.tokens[: max(probe.padding + 1, context - answer_tokens)]
    request = probe.request if tokens == probe.tokens else None
    return replace(probe, tokens=tokens, answer_tokens=answer_tokens, request=request)


class Dimensions(NamedTuple):
    context: int
    vocabulary: int


def user_probes(tokenizer: Tokenizer, model: Dimensions, settings: GateSettings) -> tuple[list[Probe], list[Finding]]:
    probes: list[Probe] = []
    unused = {"prompts": Unused(), "text": Unused()}
    if settings.prompts:
        probes += _prompts(user_path(settings.prompts), tokenizer, model, unused["prompts"])
    if settings.text:
        probes += text_windows(user_path(settings.text), tokenizer, model, settings.text_tokens, unused["text"])
    return probes, [
        Finding(check="data", severity="warn", message=f"Of validate.{key}, {'; '.join(parts.phrases())}.")
        for key, parts in unused.items()
        if parts.phrases()
    ]


def _prompts(path: Path, tokenizer: Tokenizer, model: Dimensions, unused: Unused) -> Iterator[Probe]:
    if holds_records(path):
        records = read_documents(path, max_bytes=MAX_PROMPT_FILE_BYTES)
    else:
        records = (Document(line.strip()) for line in read_lines(path, MAX_PROMPT_FILE_BYTES) if line.strip())
    documents = list(islice((document for document in records if not document.is_empty), MAX_USER_PROMPTS + 1))
    if not 0 < len(documents) <= MAX_USER_PROMPTS:
        raise BadInput(
            f"{path} holds {'too many' if documents else 'no'} prompts; validate.prompts takes 1 to {MAX_USER_PROMPTS}."
        )
    for number, document in enumerate(documents, 1):
        for suffix, form in _forms(_request(document, tokenizer), tokenizer).items():
            try:
                yield _probe(f"your prompt {number}{suffix}", form, tokenizer, model, unused)
            except BadInput as error:
                raise BadInput(f"{path}, prompt {number}: {error}") from error


def _request(document: Document, tokenizer: Tokenizer) -> Document:
    """Drop the answer that a log ends with, since the checkpoint is to give its own."""
    messages = list(document.messages)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    left_out = document.left_out + ["logged answers"] * (messages != document.messages)
    if document.question is not None and not is_chat(document, tokenizer):
        return replace(document, text=document.question, messages=[], left_out=left_out)
    is_lone_question = document.question is not None and len(messages) == 1 and not document.tools
    text = str(document.question) if is_lone_question else "" if document.messages else document.text
    return replace(document, text=text, messages=[] if is_lone_question else messages, left_out=left_out)


def _forms(request: Document, tokenizer: Tokenizer) -> dict[str, Document]:
    """Plain text is served both as it is and as a chat message."""
    if request.text and tokenizer.has_chat_template:
        return {"": request, " as chat": Document(messages=[{"role": "user", "content": request.text}])}
    return {"": request}


def _probe(name: str, request: Document, tokenizer: Tokenizer, model: Dimensions, unused: Unused) -> Probe:
    """Make a probe of the tokens that a server would make of the request."""
    if request.is_empty:
        raise BadInput("it has only the assistant's messages, and no request.")
    tokens, chat, room = request.tokens, is_chat(request, tokenizer), model.context - 2
    if tokens:
        unused.add(request, [])
        require_known(tokens, model.vocabulary, "it")
    else:
        text = render(request, tokenizer, unused, open_answer=True)
        tokens, _ = tokenizer.encode_prefix(text, room + 1, special_tokens=not chat)
    if not 0 < len(tokens) <= room:
        raise BadInput(f"it has {'too many' if tokens else 'no'} tokens; the model takes {model.context:,}.")
    return Probe(
        name=name,
        kind="short" if len(tokens) <= SHORT_LIMIT else "long",
        tokens=tuple(tokens),
        answer_tokens=min(ANSWER_TOKENS, model.context - len(tokens)),
        request=request.messages or request.text or None,
        tools=tuple(request.tools) if chat else (),
        chat=chat,
        from_user=True,
    )


def text_windows(path: Path, tokenizer: Tokenizer, model: Dimensions, count: int, unused: Unused) -> Iterator[Probe]:
    tokens: list[int] = []
    for document in read_documents(path) if holds_records(path) else [Document(read_text(path))]:
        tokens += [] if document.is_empty else encode_document(document, tokenizer, count, unused)[0]
        if len(tokens) >= count:
            break
    if len(tokens) < 2:
        raise BadInput(f"{path} holds no text to score.")
    require_known(tokens, model.vocabulary, str(path))
    start = 0
    for window in tokenizer.windows(tokens[:count], min(TEXT_WINDOW, model.context)):
        name, prose = f"your text from token {start}", range(1, len(window))
        yield Probe(name=name, kind="text", tokens=tuple(window), answer_tokens=0, prose=prose, from_user=True)
        start += len(window)
