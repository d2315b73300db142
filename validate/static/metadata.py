"""Checks the files beside the weights, so that loaders find the judged weights and the model's answers are whole."""

import warnings
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from quantgate.checkpoint.files import CONFIG, INDEX, MODELOPT_CONFIG, QUANTIZATION_FILES, read_json, side_files
from quantgate.checkpoint.formats import CODECS
from quantgate.checkpoint.locate import ADAPTER_CONFIG
from quantgate.core.errors import BadInput, one_line
from quantgate.core.guard import bounded
from quantgate.engines.serving import SERVERS
from quantgate.model.storage.inventory import MTP, UNUSED
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import GENERATION_CONFIG, Tokenizer
from quantgate.model.structure.config import CONFIG_DTYPES
from quantgate.model.structure.spec import ModelSpec
from quantgate.report.schema import METADATA, Finding
from quantgate.validate.settings import GateSettings
from quantgate.validate.static.files import MISLABEL

# By the file that holds it alone, the keys under which transformers 5 keeps a processor in processor_config.json.
PROCESSORS = {
    "preprocessor_config.json": ("image_processor", "feature_extractor", "audio_processor"),
    "video_preprocessor_config.json": ("video_processor",),
}
LOADER = "loader"
REMOVE = "Delete it, or move it elsewhere."
# vLLM takes these in the place of all other weights, and then its config and tokenizer from Mistral's files too.
MISTRAL_WEIGHTS = "consolidated*.safetensors"
# A model that always wants to stop must do so within this many tokens.
STOP_WITHIN = 64
# They need a cache, a tokenizer or MTP layers, which the stand-in below lacks.
SWITCHED_OFF = dict.fromkeys(("cache_implementation", "cache_config", "stop_strings", "use_mtp")) | {"use_cache": False}


def _warning(message: str) -> Finding:
    return Finding(check=METADATA, severity="warn", message=message)


def audit_config(model: ModelSpec, settings: GateSettings) -> Iterator[Finding]:
    if model.stored_config.get("auto_map"):
        yield _warning("config.json points to custom code. It was not run; transformers' own blocks were.")
    if model.stored_dtype not in [CONFIG_DTYPES[dtype] for dtype in settings.dtypes]:
        yield _warning(
            f"config.json gives the dtype as {model.stored_dtype!r:.40}, which was not validated. "
            f"Name the dtype when you serve it: {' or '.join(CONFIG_DTYPES[dtype] for dtype in settings.dtypes)}."
        )


def audit_class_name(model: ModelSpec, settings: GateSettings) -> Iterator[Finding]:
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


def audit_tokens(tokenizer: Tokenizer, model: ModelSpec) -> Iterator[Finding]:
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
    model: ModelSpec, folder: Path, source_folder: Path | None, settings: GateSettings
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


def audit_loading(model: StoredModel, names: list[str], settings: GateSettings) -> Iterator[Finding]:
    """Check what loaders would load. `names` are all the checkpoint's files, also those that were not downloaded."""
    yield from _transformers_weights(model)
    yield from _quantization_files(model)
    if ADAPTER_CONFIG in names:
        message = f"With {ADAPTER_CONFIG} and peft installed, transformers loads an adapter, which was not judged."
        yield Finding(check=LOADER, message=message, advice=REMOVE)
    is_indexed = (model.folder / INDEX).exists()
    for name in (name for name in names if name.endswith(".safetensors") and name not in model.tensors.files):
        if fnmatchcase(PurePosixPath(name).name, MISTRAL_WEIGHTS):
            loaded, why = "vllm" in settings.engines, "vLLM loads it in the place of the weights that were judged."
        elif "/" not in name:
            loaded, why = not is_indexed, "It was not judged." if is_indexed else "With no index, vLLM loads it."
        else:
            continue
        message = f"{name} is stray. {why}"
        yield Finding(check="labels", severity="reject" if loaded else "warn", message=message, advice=REMOVE)


def _transformers_weights(model: StoredModel) -> Iterator[Finding]:
    from transformers.modeling_utils import _get_resolved_checkpoint_files

    named = getattr(model.spec.config, "transformers_weights", None)
    try:
        paths, _ = _get_resolved_checkpoint_files(model.folder, None, None, None, None, False, named)
    except (OSError, KeyError, ValueError, TypeError, AttributeError) as error:
        what = "the weights that config.json names" if named else INDEX
        yield Finding(
            check=LOADER, message=f"transformers cannot read {what}: {type(error).__name__}, {one_line(error)}"
        )
        return
    # transformers builds no MTP layers, so it loses nothing by skipping a file that holds only those.
    skipped = {name for name, tensor in model.inventory.untouched.items() if tensor.part in (MTP, UNUSED)}
    needed = {model.folder / header.file for name, header in model.tensors.headers.items() if name not in skipped}
    found = sorted(map(Path, paths or ()))
    if not needed <= set(found) <= {model.folder / name for name in model.tensors.files}:
        message = f"transformers would load {found[0].name:.80}, which is not what was judged."
        yield Finding(check=LOADER, message=message, advice="Remove transformers_weights from config.json.")


def _quantization_files(model: StoredModel) -> Iterator[Finding]:
    """gptqmodel, AutoAWQ and servers of ModelOpt's exports may read a file of their own before config.json."""
    names = (MODELOPT_CONFIG,) if model.schemes and model.codec is CODECS["modelopt"] else QUANTIZATION_FILES
    linears = (item for item in model.schemes.items() if item[0] != model.spec.embedding)
    examples = {scheme: model.locations[name].module for name, scheme in linears}.values()
    for path in (path for name in names if (path := model.folder / name).exists()):
        theirs = read_json(path)
        # gptqmodel has two names for it.
        theirs = {"checkpoint_format": theirs["format"]} | theirs if "format" in theirs else theirs
        for module in examples:
            ours = model.codec.scheme_of(model.quantization, module, True)
            if (other := model.codec.scheme_of(model.quantization | theirs, module, True)) != ours:
                keys = [key for key, value in vars(ours).items() if not other or getattr(other, key) != value]
                message = f"{path.name} contradicts config.json in the {', '.join(keys)} of {module}."
                yield Finding(check=LOADER, message=message, advice="Correct it, or delete it.", module=module)
                break


def audit_generation(tokenizer: Tokenizer, vocabulary: int) -> Iterator[Finding]:
    name = GENERATION_CONFIG if (tokenizer.folder / GENERATION_CONFIG).exists() else CONFIG
    stated = sorted(token for token in tokenizer.generation_stops if 0 <= token < vocabulary)
    generate, advice = _StandIn(vocabulary, stated), f"Correct {name}."
    # So that a failure of the library is not blamed on the file.
    generate(None)
    try:
        with bounded(f"Generating with the settings of {name}"):
            answer = generate(_generation_config(tokenizer.folder, name))
    except BadInput:
        raise
    except Exception as error:  # transformers has no one error type for settings that it refuses.
        yield Finding(
            check=LOADER, message=f"transformers cannot generate with {name}: {one_line(error)}", advice=advice
        )
        return
    if stated and tokenizer.stop_tokens.isdisjoint(answer):
        message = f"With {name}, transformers does not stop within {STOP_WITHIN} tokens, however the model wants to."
        yield Finding(check=LOADER, message=message, advice=advice)


def _generation_config(folder: Path, name: str) -> Any:
    from transformers import GenerationConfig

    return GenerationConfig.from_pretrained(folder, name, local_files_only=True, _from_model_config=name == CONFIG)


class _StandIn:
    """Runs transformers' `generate` on a model that wants to stop at every token."""

    def __init__(self, vocabulary: int, stops: list[int]) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        sizes = {"hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = AutoConfig.for_model("llama", vocab_size=vocabulary, bos_token_id=None, eos_token_id=None, **sizes)
        with torch.random.fork_rng(devices=[]):
            self.model = AutoModelForCausalLM.from_config(config).eval()
        wishes = torch.zeros(vocabulary).index_fill_(0, torch.tensor(stops, dtype=torch.long), 50)
        self.model.lm_head.register_forward_hook(lambda module, args, logits: wishes.expand_as(logits).clone())
        self.stops = stops

    def __call__(self, config: Any) -> list[int]:
        self.model.generation_config = config or self.model.generation_config
        prompt, length = (
            torch.tensor([[self.model.config.vocab_size // 2]]),
            STOP_WITHIN if config and self.stops else 1,
        )
        options = SWITCHED_OFF | {"max_new_tokens": length, "max_length": None, "return_dict_in_generate": True}
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(0)
            result = self.model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        return result.sequences[0, 1:].tolist()
