"""A model's tokenizer, chat template and stop tokens."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from quantgate.checkpoint.files import CONFIG, read_json
from quantgate.errors import BadInput, DamagedCheckpoint, first_line
from quantgate.text import Messages

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
GENERATION_CONFIG = "generation_config.json"


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        # Given no vocabulary, transformers builds an empty tokenizer without a word of warning.
        if not any((folder / name).exists() for name in VOCABULARY_FILES):
            raise DamagedCheckpoint(f"The tokenizer is missing: there is no {' or '.join(VOCABULARY_FILES)}.")
        try:
            self.backend = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # The Rust tokenizers raise a bare Exception.
            raise DamagedCheckpoint(f"The tokenizer cannot be loaded: {first_line(error)}") from error
        self.has_chat_template = bool(self.backend.chat_template)
        self._file = folder / VOCABULARY_FILES[0]
        has_own = (folder / GENERATION_CONFIG).exists()
        self.generation_config = read_json(folder / GENERATION_CONFIG) if has_own else {}
        self.generation_stops = _stop_tokens(folder, GENERATION_CONFIG if has_own else CONFIG)
        # vLLM stops on the tokenizer's end token too.
        self.stop_tokens: frozenset[int] = self.generation_stops | ({self.backend.eos_token_id} - {None})
        # Batches are padded with the end token where there is no pad token.
        pad_token = self.backend.pad_token_id
        self.pad_token: int | None = self.backend.eos_token_id if pad_token is None else pad_token

    @cached_property
    def stored(self) -> dict[str, Any]:
        """tokenizer.json as it is on disk."""
        return read_json(self._file) if self._file.exists() else {}

    def stored_truncation(self) -> Any:
        return (self.stored.get("truncation") or {}).get("max_length")

    @cached_property
    def _as_stored(self) -> Any:
        from tokenizers import Tokenizer as StoredTokenizer

        try:
            return StoredTokenizer.from_file(str(self._file))
        except Exception as error:
            raise DamagedCheckpoint(f"{self._file.name} cannot be loaded: {first_line(error)}") from error

    def encode_as_stored(self, text: str) -> list[int] | None:
        return self._as_stored.encode(text).ids if self._file.exists() else None

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        return self.backend(text, add_special_tokens=special_tokens, verbose=False)["input_ids"]

    def encode_start(self, text: str, count: int) -> list[int]:
        """The first `count` tokens of the whole text. A prefix differs only at its end, so one will do."""
        characters = 16 * count
        while len(tokens := self.encode(text[:characters])) < count + 1024 and characters < len(text):
            characters *= 2
        return tokens[:count]

    def decode(self, tokens: Sequence[int], special_tokens: bool = True) -> str:
        return self.backend.decode(
            list(tokens), skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False
        )

    def render_chat(self, messages: Messages, open_answer: bool, tools: list[Any] | None = None) -> str:
        """Templates run in Jinja's sandbox."""
        if not self.has_chat_template:
            raise BadInput("These are chat messages, but the model has no chat template. Give plain text.")
        try:
            return self.backend.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=open_answer
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadInput(f"The model's chat template refuses the messages: {first_line(error)}") from error

    @cached_property
    def ends_turns(self) -> bool:
        """Whether the template closes an answer with a stop token. A base model's template often does not."""
        if not self.has_chat_template:
            return False
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Welcome"}]
        closing = self.render_chat(turns, open_answer=False).rpartition("Welcome")[2]
        return not self.stop_tokens.isdisjoint(self.encode(closing, special_tokens=False))

    def encode_chat(self, messages: Messages, open_answer: bool) -> list[int]:
        return self.encode(self.render_chat(messages, open_answer), special_tokens=False)


def _stop_tokens(folder: Path, name: str) -> frozenset[int]:
    stated: Any = read_json(folder / name).get("eos_token_id")
    tokens = stated if isinstance(stated, list) else [] if stated is None else [stated]
    if not all(type(token) is int for token in tokens):
        raise DamagedCheckpoint(f"{name}: eos_token_id is {stated!r:.60}, not a token id or a list of them.")
    return frozenset(tokens)
