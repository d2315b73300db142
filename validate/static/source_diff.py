"""What a checkpoint must keep from its source besides the weights: config, tokenizer, template, stops."""

import json
import math
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice
from os.path import commonprefix
from typing import Any

from quantgate.core.documents import Messages
from quantgate.core.errors import BadInput, DamagedCheckpoint
from quantgate.model.architecture import Architecture
from quantgate.model.config import TEXT_CONFIG
from quantgate.model.rescaling import keeps_epsilon
from quantgate.model.stored import StoredModel
from quantgate.model.tokenizer import GENERATION_CONFIG, Tokenizer
from quantgate.report.schema import Finding
from quantgate.validate import probe_text

CHANGED = "source"
RESTORE = "Copy the source model's file over it."
# Models read these, though their config classes do not all declare them.
UNDECLARED_KEYS = ("model_type", "head_dim", "rope_parameters", "layer_types", "is_causal", "per_layer_config")
# These bear only on training, on what a forward returns, or on other keys that are compared.
HARMLESS_KEYS = (
    "*dropout*", "*pdrop", "*layerdrop", "init*", "*_loss_*", "*jitter*", "pretraining_tp", "output_*", "return_dict",
    "id2label", "label2id", "problem_type", "chunk_size_feed_forward", "num_logits_to_keep", "pad_token_id",
    "bos_token_id", "max_window_layers", "use_sliding_window",
)  # fmt: skip
# These say how it was saved, or are judged through the tensors and the stop tokens.
JUDGED_ELSEWHERE = (
    "transformers_version", "dtype", "torch_dtype", "_name_or_path", "_from_model_config", "use_cache",
    "tie_word_embeddings", "eos_token_id", "architectures",
)  # fmt: skip
# A repair changes these. For a type with an entry, the weights show whether that is all that happened.
REPAIRED_KEYS = (
    "rms_norm_eps", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim",
    "moe_intermediate_size", "shared_expert_intermediate_size",
)  # fmt: skip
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
TOOL = {"type": "function", "function": {"name": "now", "description": "The time.", "parameters": {}}}


def _settings(config: Any, prefix: str = "") -> Iterator[tuple[str, Any, bool]]:
    """Each key with its value, and whether the model reads it. Defaults are filled in and old names converted."""
    for key, value in config.to_dict().items():
        if key in config.sub_configs and hasattr(part := getattr(config, key), "sub_configs"):
            yield from _settings(part, f"{prefix}{key}.")
        elif key not in JUDGED_ELSEWHERE:
            is_declared = hasattr(type(config), key) or key in UNDECLARED_KEYS
            yield prefix + key, value, is_declared and not any(fnmatchcase(key, pattern) for pattern in HARMLESS_KEYS)


def same_structure(model: StoredModel, source: StoredModel) -> bool:
    """Whether the tensors can be compared, padding apart."""

    def structure(architecture: Architecture) -> list[Any]:
        linears = [(name, linear.place.bias) for name, linear in architecture.linears()]
        head_sizes = [heads.size for heads in architecture.attentions.values()]
        held = {name: tensor.shape for name, tensor in architecture.held_tensors().items()}
        return [architecture.config.model_type, linears, head_sizes, held, architecture.outer_linears]

    return structure(model.architecture) == structure(source.architecture)


def compare_config(model: StoredModel, source: StoredModel) -> Iterator[Finding]:
    settings = [list(_settings(side.architecture.config)) for side in (model, source)]
    ours, theirs = ({key: value for key, value, _ in entries} for entries in settings)
    read = {key for entries in settings for key, _, is_read in entries if is_read}
    is_repairable = model.architecture.family and same_structure(model, source)
    for key in sorted(ours.keys() | theirs.keys()):
        is_repaired = is_repairable and key.removeprefix(f"{TEXT_CONFIG}.") in REPAIRED_KEYS
        if ours.get(key) != theirs.get(key) and not is_repaired:
            yield Finding(
                check=CHANGED,
                severity="reject" if key in read else "warn",
                message=f"config.json: {key} is {ours.get(key)!r:.120}, but {theirs.get(key)!r:.120} in the source.",
                advice=f"Restore {key} from the source model's config.json.",
            )


def compare_epsilon(model: StoredModel, source: StoredModel, residual_factor: float) -> Iterator[Finding]:
    """A rescaled residual stream needs the norms' epsilon rescaled by the square, if all norms can follow."""
    if not model.architecture.family:
        return
    found, wanted = (side.architecture.text_config.rms_norm_eps for side in (model, source))
    wanted *= 1 if keeps_epsilon(model.architecture) else residual_factor**2
    if not math.isclose(found, wanted, rel_tol=0.05):
        message = f"config.json: rms_norm_eps is {found:g}, where the source model implies {wanted:.3g}."
        yield Finding(check=CHANGED, message=message, advice="Restore rms_norm_eps.")


def compare_tokenizers(ours: Tokenizer, theirs: Tokenizer, context: int) -> Iterator[Finding]:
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
    if ours.stop_tokens != theirs.stop_tokens:
        yield changed(
            f"The stop tokens are {sorted(ours.stop_tokens)}, but {sorted(theirs.stop_tokens)} in the source."
        )
    elif not ours.generation_stops >= theirs.generation_stops:
        # transformers stops on these alone, whatever the tokenizer says.
        lost = sorted(theirs.generation_stops - ours.generation_stops)
        yield changed(f"The generation config has lost the source's stop tokens {lost}.")
    keys = (ours.generation_config.keys() | theirs.generation_config.keys()) - set(JUDGED_ELSEWHERE)
    if differing_keys := sorted(
        key for key in keys if ours.generation_config.get(key) != theirs.generation_config.get(key)
    ):
        message = f"{GENERATION_CONFIG} differs from the source's in {', '.join(differing_keys):.200}."
        yield Finding(check=CHANGED, severity="warn", message=message)
    if ours.pad_token != theirs.pad_token:
        message = f"The pad token is {ours.pad_token}, but {theirs.pad_token} in the source."
        yield Finding(check=CHANGED, severity="warn", message=message)


def _attempt(render: Callable[[], str], of_source: bool) -> str | None:
    """None where the template refuses the messages. If it runs away, only the checkpoint's own rejects."""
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
    if (limit := ours.stored_truncation()) and limit != theirs.stored_truncation():
        return f"tokenizer.json cuts every text to {limit} tokens"
    if ours.stored.get("padding") not in (None, theirs.stored.get("padding")) and "Fixed" in str(
        ours.stored["padding"]
    ):
        return "tokenizer.json pads every text to a fixed length"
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
        # transformers rebuilds parts of a tokenizer from its class; other servers take the file as it is.
        if ours.encode(text) != wanted or ours.encode_as_stored(text) not in (
            None,
            wanted,
            theirs.encode_as_stored(text),
        ):
            return f"the text {text[:40]!r} becomes other tokens"
    if _merges(ours) != _merges(theirs):
        return "its merges are not the same"
    return None


def _merges(tokenizer: Tokenizer) -> Any:
    loaded = getattr(tokenizer.backend, "backend_tokenizer", None)
    return json.loads(loaded.to_str())["model"].get("merges") if loaded else None
