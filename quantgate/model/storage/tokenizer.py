"""Wraps a model's tokenizer, chat template and stop tokens, and turns users' documents into tokens."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from quantgate.checkpoint.files import CONFIG, read_json
from quantgate.core.documents import REASONING_FIELDS, Document, Messages
from quantgate.core.errors import BadInput, DamagedCheckpoint, first_line, one_line
from quantgate.core.guard import bounded

TOKENIZER_FILE, GENERATION_CONFIG = "tokenizer.json", "generation_config.json"
VOCABULARY_FILES = (TOKENIZER_FILE, "tokenizer.model", "vocab.json")
# A text up to this long is tokenized whole, which takes about a second.
WHOLE_CHARACTERS = 1 << 20
# Real templates add a few thousand characters, and may indent tools.
TEMPLATE_CHARACTERS, TEMPLATE_GROWTH = 1 << 17, 16
MAX_NAMED = 8


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        # Given no vocabulary, transformers builds an empty tokenizer without a word of warning.
        if not any((folder / name).exists() for name in VOCABULARY_FILES):
            raise DamagedCheckpoint(f"The tokenizer is missing: there is no {' or '.join(VOCABULARY_FILES)}.")
        try:
            self.backend = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            # Some mistyped values show only in use.
            self.encode("a")
        except ImportError as error:
            raise BadInput(f"The tokenizer needs a package that is not installed: {one_line(error)}") from error
        except Exception as error:  # The Rust tokenizers raise a bare Exception.
            raise DamagedCheckpoint(f"The tokenizer cannot be loaded: {first_line(error)}") from error
        self.has_chat_template = bool(self.backend.chat_template)
        self._runaway: DamagedCheckpoint | None = None
        self.folder, self._file = folder, folder / TOKENIZER_FILE
        has_generation_config = (folder / GENERATION_CONFIG).exists()
        self.generation_config = (
            read_json(folder / GENERATION_CONFIG) if has_generation_config else _generation_keys(folder)
        )
        self.generation_stops = _stop_tokens(folder, GENERATION_CONFIG if has_generation_config else CONFIG)
        # vLLM stops on the tokenizer's end token too.
        self.stop_tokens: frozenset[int] = self.generation_stops | ({self.backend.eos_token_id} - {None})
        # Batches are padded with the end token where there is no pad token.
        pad_token = self.backend.pad_token_id
        self.pad_token: int | None = self.backend.eos_token_id if pad_token is None else pad_token

    @cached_property
    def stored(self) -> dict[str, Any]:
        """Return tokenizer.json as it is on disk."""
        return read_json(self._file) if self._file.exists() else {}

    @cached_property
    def model_type(self) -> Any:
        return read_json(self.folder / CONFIG).get("model_type")

    def forced_lengths(self) -> dict[str, str]:
        """Say by key what tokenizer.json does to every text's length, as a trainer's settings that were saved do."""
        forced = {}
        if truncation := self.stored.get("truncation"):
            forced["truncation"] = f"cuts every text to {truncation['max_length']} tokens"
        if (padding := self.stored.get("padding")) and "Fixed" in str(padding["strategy"]):
            forced["padding"] = "pads every text to a fixed length"
        return forced

    @cached_property
    def special_tokens(self) -> frozenset[int]:
        marked = (token for token, added in self.backend.added_tokens_decoder.items() if added.special)
        return frozenset((*marked, *self.backend.all_special_ids))

    @cached_property
    def _as_stored(self) -> Any:
        from tokenizers import Tokenizer as StoredTokenizer

        try:
            return StoredTokenizer.from_file(str(self._file))
        except Exception as error:
            raise DamagedCheckpoint(f"{self._file.name} cannot be loaded: {first_line(error)}") from error

    def encode_as_stored(self, text: str) -> list[int] | None:
        return self._as_stored.encode(text).ids if self._file.exists() else None

    def decode_as_stored(self, tokens: list[int]) -> str | None:
        return self._as_stored.decode(tokens, skip_special_tokens=False) if self._file.exists() else None

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        return self.backend(text, add_special_tokens=special_tokens, verbose=False)["input_ids"]

    def encode_prefix(self, text: str, count: int, special_tokens: bool = True) -> tuple[list[int], float]:
        """Return tokens of enough of the text that the first `count` are those of the whole, and the share that is."""
        characters = max(16 * count, WHOLE_CHARACTERS)
        while len(tokens := self.encode(text[:characters], special_tokens)) < count + 1024 and characters < len(text):
            characters *= 2
        return tokens, characters / max(characters, len(text))

    @cached_property
    def bos(self) -> list[int]:
        """Return the BOS token, if the tokenizer starts raw text with it."""
        return [token for token in self.encode("a")[:1] if token == self.backend.bos_token_id]

    def with_bos(self, tokens: list[int], add: bool = True) -> list[int]:
        """Start the tokens with at most one BOS. With `add`, add one if raw text gets one."""
        leading = next((index for index, token in enumerate(tokens) if token != self.backend.bos_token_id), len(tokens))
        return tokens[leading - 1 :] if leading else self.bos * add + tokens

    def windows(self, tokens: list[int], length: int) -> list[list[int]]:
        """Cut tokens into consecutive windows, each of which starts as a text does."""
        body, step = self.with_bos(tokens)[len(self.bos) :], length - len(self.bos)
        return [self.with_bos(body[start : start + step]) for start in range(0, len(body), step)]

    def decode(self, tokens: Sequence[int], special_tokens: bool = True) -> str:
        return self.backend.decode(
            list(tokens), skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False
        )

    def text_of(self, tokens: Sequence[int]) -> str | None:
        """Return a prompt that becomes exactly these tokens, if the plain one does."""
        text = self.decode(tokens[len(self.bos) :])
        return text if text and self.encode(text) == list(tokens) else None

    def render_chat(self, messages: Messages, open_answer: bool, tools: list[Any] | None = None) -> str:
        """Apply the chat template, in Jinja's sandbox and within limits on time and memory."""
        if not self.has_chat_template:
            raise BadInput("These are chat messages, but the model has no chat template. Give plain text.")
        if self._runaway:
            raise self._runaway
        import transformers.utils.chat_template_utils  # noqa: F401  So that no import counts against the limits.

        messages, given = [_with_parsed_arguments(message) for message in messages], len(str((messages, tools)))
        try:
            with bounded("The model's chat template"):
                text = self.backend.apply_chat_template(
                    messages, tools=tools, tokenize=False, add_generation_prompt=open_answer
                )
            if len(text) > TEMPLATE_CHARACTERS + TEMPLATE_GROWTH * given:
                raise DamagedCheckpoint(f"The model's chat template turns {given:,} characters into {len(text):,}.")
            text.encode()
        except DamagedCheckpoint as error:
            self._runaway = error
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadInput(f"The model's chat template refuses the messages: {first_line(error)}") from error
        return text

    @cached_property
    def _closing(self) -> list[int]:
        """Return the tokens that the chat template puts after an answer."""
        if not self.has_chat_template:
            return []
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Welcome"}]
        closing = self.render_chat(turns, open_answer=False).rpartition("Welcome")[2]
        if not closing.strip():
            # Some templates close no turn: their models stop by opening the user's.
            longer = self.render_chat([*turns, {"role": "user", "content": "Goodbye"}], open_answer=False)
            closing = longer.rpartition("Welcome")[2].partition("Goodbye")[0]
        return self.encode(closing.strip(), special_tokens=False)

    @property
    def ends_turns(self) -> bool:
        """Say whether the template follows an answer with a stop token. A base model's template often does not."""
        return not self.stop_tokens.isdisjoint(self._closing)

    def missing_stops(self, vocabulary: int) -> frozenset[int]:
        """Return the token that ends the model's answers, if its generation config lacks it and there is no doubt."""
        ending = [token for token in self._closing if token in self.stop_tokens]
        ending = ending or [token for token in self._closing[:1] if token in self.special_tokens]
        ending = ending or ([] if self.has_chat_template else sorted(self.stop_tokens))
        ending = [token for token in ending if 0 <= token < vocabulary]
        return frozenset(ending[:1] if self.generation_stops.isdisjoint(ending) else ())

    def encode_chat(self, messages: Messages, open_answer: bool) -> list[int]:
        return self.encode(self.render_chat(messages, open_answer), special_tokens=False)


def _with_parsed_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's API holds a call's arguments as JSON text. Templates expect the object, which engines give them."""
    calls = deepcopy(message.get("tool_calls"))
    for call in calls if isinstance(calls, list) else ():
        with suppress(KeyError, TypeError, ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message | {"tool_calls": calls} if calls else message


def neutral_generation() -> dict[str, Any]:
    """Return the values that transformers generates with where a model sets none."""
    from transformers import GenerationConfig

    return GenerationConfig._get_default_generation_params()


def _generation_keys(folder: Path) -> dict[str, Any]:
    """Return the generation settings that older models keep in config.json."""
    keys = (*neutral_generation(), "bos_token_id", "pad_token_id")
    return {key: value for key, value in read_json(folder / CONFIG).items() if key in keys and value is not None}


def _stop_tokens(folder: Path, name: str) -> frozenset[int]:
    config = read_json(folder / name)
    text_config = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    stated: Any = text_config.get("eos_token_id") if config.get("eos_token_id") is None else config["eos_token_id"]
    tokens = stated if isinstance(stated, list) else [] if stated is None else [stated]
    if not all(type(token) is int for token in tokens):
        raise DamagedCheckpoint(f"{name}: eos_token_id is {stated!r:.60}, not a token id or a list of them.")
    return frozenset(tokens)


@dataclass
class Unused:
    """Holds what did not reach the model, each with the number of records that had it."""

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
    """Say whether to apply the chat template. A question stays text if there is none, or if it was applied already."""
    if document.question is None:
        return bool(document.messages)
    is_templated = any(token in document.question for token in tokenizer.backend.all_special_tokens)
    return bool(document.messages) and tokenizer.has_chat_template and not is_templated


def render(document: Document, tokenizer: Tokenizer, unused: Unused, open_answer: bool = False) -> str:
    """Return the text of a document that is not tokens. Only a chat's holds special tokens of our making."""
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
    """Say whether a message's text is in the result, though templates trim it, move reasoning, and escape JSON."""
    position = 0
    for line in filter(None, map(str.strip, re.split(r"\n|</?think>", text))):
        if (found := rendered.find(line, position)) < 0:
            return json.dumps(text.strip(), ensure_ascii=False)[1:-1] in rendered
        position = found
    return True


def encode_document(document: Document, tokenizer: Tokenizer, limit: int, unused: Unused) -> tuple[list[int], int]:
    """Return its first `limit` tokens, with the one BOS that the model expects, and how many it has in all.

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
