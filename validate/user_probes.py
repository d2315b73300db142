"""The probes that come from `validate.prompts` and `validate.text`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from quantgate.core.documents import Document
from quantgate.core.errors import BadInput
from quantgate.core.paths import user_path
from quantgate.core.records import holds_records, read_documents
from quantgate.core.text import read_lines, read_text
from quantgate.model.encoding import Unused, encode_document, is_chat, render, require_known
from quantgate.model.tokenizer import Tokenizer
from quantgate.report.schema import Finding
from quantgate.validate.probes import ANSWER_TOKENS, SHORT_LIMIT, Probe
from quantgate.validate.settings import GateSettings

MAX_USER_PROMPTS = 256
MAX_PROMPT_FILE_BYTES = 16 << 20
TEXT_WINDOW = 512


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
    """Without the answer that a log ends with, since the checkpoint is to give its own."""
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
    """Its tokens are those that a server would make of it."""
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
