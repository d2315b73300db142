"""Checks the tokenizer by itself, and its template and stop tokens against the source's."""

import json
import unicodedata
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from math import inf
from os.path import commonprefix
from typing import Any

from quantgate.core.documents import Messages
from quantgate.core.errors import BadInput, DamagedCheckpoint
from quantgate.model.storage.tokenizer import GENERATION_CONFIG, Tokenizer, neutral_generation
from quantgate.report.schema import Finding
from quantgate.validate import probe_text
from quantgate.validate.static.config_diff import CHANGED, JUDGED_ELSEWHERE

RESTORE = "Copy the source model's file over it."
# Plain words in several scripts, which a vocabulary may hold only as bytes.
ROUND_TRIP_TEXTS = ("Warm air rises and carries water from the sea", "größer café déjà", "вода море", "水", "🙂")
AWKWARD_TEXT = (
    " leading  and   double spaces \t\r\n\n\n",
    "1234567 3.14159 2024-01-31 0xFF, I'm SURE they'll",
    "naïve cafe\u0301 Å ﬁ ＡＢＣ \u00a0\u200b İ ß",
)
CONVERSATIONS: tuple[Messages, ...] = (
    [{"role": "user", "content": " Hello\n"}],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}],
    [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "Good day. "},
        {"role": "user", "content": "Goodbye"},
    ],
)
# What publishers set. They change the style of the answers, which stay answers.
SAMPLING_RANGES = {
    "temperature": (0, 1.5), "top_p": (0, 1), "top_k": (-1, inf), "min_p": (0, 1), "typical_p": (0, 1),
    "repetition_penalty": (1, 1.3), "presence_penalty": (0, 2), "frequency_penalty": (0, 1),
}  # fmt: skip
# They choose between sampling and greedy decoding, how `generate` computes, or what else it returns.
IDLE_GENERATION_KEYS = (
    "do_sample", "cache_implementation", "cache_config", "compile_config", "disable_compile", "output_attentions",
    "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate", "_commit_hash",
)  # fmt: skip
TOOL = {"type": "function", "function": {"name": "now", "description": "The time.", "parameters": {}}}


def audit_decoding(tokenizer: Tokenizer) -> Iterator[Finding]:
    """Some tokenizers fold letter case, spaces or Unicode's forms on purpose, and some lack a script."""

    def words(text: str) -> list[str]:
        return unicodedata.normalize("NFKC", text).casefold().split()

    for text in ROUND_TRIP_TEXTS:
        tokens = tokenizer.encode(text, False)
        is_lacking = not text.isascii() and (not tokens or tokenizer.backend.unk_token_id in tokens)
        if not is_lacking and words(decoded := tokenizer.decode(tokens)) != words(text):
            message = f"The tokenizer turns {text!r} into tokens, and those back into {decoded!r:.120}."
            yield Finding(check="tokenizer", message=message, advice="Restore the model's own tokenizer files.")
            return


def compare_tokenizers(ours: Tokenizer, theirs: Tokenizer, context: int, vocabulary: int) -> Iterator[Finding]:
    def changed(message: str) -> Finding:
        return Finding(check=CHANGED, message=message, advice=RESTORE)

    if difference := _tokenization_difference(ours, theirs, context):
        yield changed(f"The tokenizer differs from the source's: {difference}.")
    for messages in CONVERSATIONS:
        pairs = [
            [
                _attempt(partial(side.render_chat, messages, open_answer, tools), side is theirs)
                for side in (ours, theirs)
            ]
            for open_answer, tools in ((True, None), (False, None), (True, [TOOL]))
        ]
        if differing := next((pair for pair in pairs if pair[0] != pair[1]), None):
            if not ours.has_chat_template:
                yield changed("The source's chat template is missing.")
            else:
                texts = [text or "" for text in differing]
                start = max(0, len(commonprefix(texts)) - 20)  # noqa: RUF071 (these are no paths)
                found, wanted = (text[start : start + 80] for text in texts)
                yield changed(f"The chat template renders {found!r} where the source's renders {wanted!r}.")
            break
    if ours.stop_tokens not in (theirs.stop_tokens, theirs.stop_tokens | theirs.missing_stops(vocabulary)):
        yield changed(
            f"The stop tokens are {sorted(ours.stop_tokens)}, but {sorted(theirs.stop_tokens)} in the source."
        )
    elif not ours.generation_stops >= theirs.generation_stops:
        # transformers stops on these alone, whatever the tokenizer says.
        lost = sorted(theirs.generation_stops - ours.generation_stops)
        yield changed(f"The generation config has lost the source's stop tokens {lost}.")
    yield from _compare_generation(ours.generation_config, theirs.generation_config, context)
    if ours.pad_token != theirs.pad_token:
        message = f"The pad token is {ours.pad_token}, but {theirs.pad_token} in the source."
        yield Finding(check=CHANGED, severity="warn", message=message)


def _compare_generation(ours: dict[str, Any], theirs: dict[str, Any], context: int) -> Iterator[Finding]:
    """A setting that is lost leaves an engine's default, which works. One that is added or changed may not."""
    from transformers import GenerationConfig

    read, neutral, harmless = (
        {*vars(GenerationConfig()), *SAMPLING_RANGES, "skip_special_tokens"},
        neutral_generation(),
        [],
    )
    for key in sorted((ours.keys() | theirs.keys()) - {*JUDGED_ELSEWHERE, "bos_token_id", "pad_token_id"}):
        if (found := ours.get(key)) == (wanted := theirs.get(key)):
            continue
        least, most = SAMPLING_RANGES.get(key, (inf, inf))
        if key in ("max_length", "max_new_tokens"):
            least = min(context, (wanted if isinstance(wanted, int) else neutral.get(key, context)))
        is_in_range = isinstance(found, int | float) and least <= found <= most
        is_idle = key not in read or key in IDLE_GENERATION_KEYS or found in (None, neutral.get(key))
        if is_in_range or is_idle:
            harmless.append(key)
        else:
            message = f"{GENERATION_CONFIG}: {key:.80} is {found!r:.80}, but {wanted!r:.80} in the source."
            yield Finding(check=CHANGED, message=message, advice=RESTORE)
    if harmless:
        message = f"{GENERATION_CONFIG} differs from the source's in {', '.join(harmless):.200}."
        yield Finding(check=CHANGED, severity="warn", message=message)


def _attempt(render: Callable[[], str], of_source: bool) -> str | None:
    """Render a chat, or return None if the template refuses it.

    Only the checkpoint's own is blamed for running away.
    """
    try:
        return render()
    except DamagedCheckpoint as error:
        raise (BadInput(f"validate.source: {error}") if of_source else error) from None
    except BadInput:
        return None


def _tokenization_difference(ours: Tokenizer, theirs: Tokenizer, context: int) -> str | None:
    vocabulary, source_vocabulary = ours.backend.get_vocab(), theirs.backend.get_vocab()
    for token, _ in sorted(vocabulary.items() ^ source_vocabulary.items()):
        # Quantizers often add a pad token, which no ordinary text holds.
        if token in source_vocabulary or vocabulary[token] != ours.pad_token:
            return f"the token {token!r:.60} is {vocabulary.get(token)}, not {source_vocabulary.get(token)}"
    if forced := [
        effect for effect in ours.forced_lengths().values() if effect not in theirs.forced_lengths().values()
    ]:
        return f"tokenizer.json {forced[0]}"
    if (limit := ours.backend.model_max_length) < min(theirs.backend.model_max_length, context):
        return f"model_max_length is only {limit}"
    texts = [
        *(text for text in (probe_text.SHORT | probe_text.ESSAYS).values() if isinstance(text, str)),
        *AWKWARD_TEXT,
        "".join(islice(probe_text.log_days(), 20)),
        *(f"a {token} b{token}c" for token in list(theirs.backend.get_added_vocab())[:512]),
    ]
    for text in texts:
        wanted = theirs.encode(text)
        # transformers picks a tokenizer's class by the model's type, which a wrapper's text model does not share.
        if ours.model_type != theirs.model_type and ours.encode(text) == theirs.encode_as_stored(text):
            wanted = ours.encode(text)
        # transformers rebuilds parts of a tokenizer from its class; other servers take the file as it is.
        if ours.encode(text) != wanted or ours.encode_as_stored(text) not in (
            None,
            wanted,
            theirs.encode_as_stored(text),
        ):
            return f"the text {text[:40]!r} becomes other tokens"
        decoded = theirs.decode(wanted)
        as_stored = (None, decoded, theirs.decode_as_stored(wanted))
        if ours.decode(wanted) != decoded or ours.decode_as_stored(wanted) not in as_stored:
            return f"the tokens of {text[:40]!r} become another text"
    if _merges(ours) != _merges(theirs):
        return "its merges are not the same"
    return None


def _merges(tokenizer: Tokenizer) -> Any:
    loaded = getattr(tokenizer.backend, "backend_tokenizer", None)
    return json.loads(loaded.to_str())["model"].get("merges") if loaded else None
