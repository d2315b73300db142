"""What the files beside the weights must say, so that engines find the model's code and its answers are whole."""

from collections.abc import Iterator
from pathlib import Path

from quantgate.checkpoint.files import read_json, side_files
from quantgate.engines.shard import SERVERS
from quantgate.model.architecture import Architecture
from quantgate.model.config import CONFIG_DTYPES
from quantgate.model.tokenizer import GENERATION_CONFIG, Tokenizer
from quantgate.report.schema import Finding
from quantgate.validate.settings import GateSettings
from quantgate.validate.static.files import MISLABEL

METADATA = "metadata"
# By the file that holds it alone, the keys under which transformers 5 keeps a processor in processor_config.json.
PROCESSORS = {
    "preprocessor_config.json": ("image_processor", "feature_extractor", "audio_processor"),
    "video_preprocessor_config.json": ("video_processor",),
}


def _warning(message: str) -> Finding:
    return Finding(check=METADATA, severity="warn", message=message)


def audit_config(model: Architecture, settings: GateSettings) -> Iterator[Finding]:
    if model.stored_config.get("auto_map"):
        yield _warning("config.json points to custom code. It was not run; transformers' own blocks were.")
    if model.stored_dtype not in [CONFIG_DTYPES[dtype] for dtype in settings.dtypes]:
        yield _warning(
            f"config.json gives the dtype as {model.stored_dtype!r:.40}, which was not validated. "
            f"Name the dtype when you serve it: {' or '.join(CONFIG_DTYPES[dtype] for dtype in settings.dtypes)}."
        )


def audit_class_name(model: Architecture, settings: GateSettings) -> Iterator[Finding]:
    stated, advice = model.stored_config.get("architectures"), f'Set "architectures": ["{model.class_name}"].'
    if not stated:
        yield Finding(
            check=METADATA,
            severity="warn" if set(SERVERS).isdisjoint(settings.engines) else "reject",
            message="config.json has no `architectures`, by which servers pick the model's code.",
            advice=advice,
        )
    elif not model.names_its_class:
        message = f"config.json names {stated!r:.80}, but its model_type means {[model.class_name]}."
        yield Finding(check=MISLABEL, message=message, advice=advice)


def audit_tokens(tokenizer: Tokenizer, model: Architecture) -> Iterator[Finding]:
    beyond = {token: text for text, token in tokenizer.backend.get_vocab().items() if token >= model.vocabulary}
    if ordinary := sorted(beyond.keys() - tokenizer.special_tokens):
        yield Finding(
            check=METADATA,
            message=f"The embedding has no row for {len(ordinary):,} of the tokenizer's words, such as "
            f"{beyond[ordinary[0]]!r:.60}. A prompt that holds one fails.",
            advice="Remove them from the tokenizer, or resize the embedding and train their rows.",
        )
    elif beyond:
        yield _warning(f"The tokenizer has {len(beyond):,} special tokens that the embedding has no row for.")
    if cut := tokenizer.forced_lengths():
        advice = f"Set {' and '.join(cut)} to null in tokenizer.json."
        yield Finding(check=METADATA, message=f"tokenizer.json {' and '.join(cut.values())}.", advice=advice)


def audit_stopping(tokenizer: Tokenizer, vocabulary: int, settings: GateSettings) -> Iterator[Finding]:
    missing = sorted(tokenizer.missing_stops(vocabulary))
    advice = f"Add {missing} to eos_token_id in {GENERATION_CONFIG}." if missing else None
    if not any(0 <= token < vocabulary for token in tokenizer.stop_tokens):
        message = "The checkpoint names no stop token that the model can write, so no answer ever stops."
        yield Finding(check=METADATA, message=message, advice=advice or f"Set eos_token_id in {GENERATION_CONFIG}.")
    elif tokenizer.has_chat_template and not tokenizer.ends_turns:
        yield Finding(
            check=METADATA,
            message="The chat template ends an answer with no stop token, so chat answers will not stop.",
            advice=advice
            or "Make the template end an answer with one. If the model does not chat, remove the template.",
        )
    elif missing:
        yield Finding(
            check=METADATA,
            severity="reject" if "transformers" in settings.engines else "warn",
            message="Only the tokenizer names the token that ends an answer, so transformers never stops at it.",
            advice=advice,
        )


def _processors(folder: Path) -> set[str]:
    joint = [key for path in side_files(folder, ["processor_config.json"]) for key in read_json(path)]
    return {name for name, keys in PROCESSORS.items() if (folder / name).exists() or set(keys).intersection(joint)}


def audit_processors(
    model: Architecture, folder: Path, source_folder: Path | None, settings: GateSettings
) -> Iterator[Finding]:
    """Servers build the processor of a model with towers when they start, even if they are then sent only text."""
    if not model.skeleton.towers:
        return
    ours = _processors(folder)
    if lost := sorted(_processors(source_folder) - ours if source_folder else ()):
        message = f"The source's {lost[0]} is missing, which engines need for a model with towers."
        yield Finding(check=METADATA, message=message, advice="Copy it from the source model.")
    elif not ours:
        is_served = settings.language and not set(SERVERS).isdisjoint(settings.engines)
        yield Finding(
            check=METADATA,
            severity="reject" if is_served else "warn",
            message="There is no preprocessor_config.json, without which servers do not start a model with towers.",
            advice="Copy it from the model that this one was made from.",
        )
