"""Whether loaders would load the files that the gate judges, and could generate with their settings."""

import warnings
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from quantgate.checkpoint.files import CONFIG, INDEX, MODELOPT_CONFIG, QUANTIZATION_FILES, read_json
from quantgate.checkpoint.formats import CODECS
from quantgate.checkpoint.locate import ADAPTER_CONFIG
from quantgate.core.errors import BadInput, one_line
from quantgate.core.guard import bounded
from quantgate.model.inventory import MTP, UNUSED
from quantgate.model.stored import StoredModel
from quantgate.model.tokenizer import GENERATION_CONFIG, Tokenizer
from quantgate.report.schema import Finding
from quantgate.validate.settings import GateSettings

LOADER = "loader"
REMOVE = "Delete it, or move it elsewhere."
# vLLM takes these in the place of all other weights, and then its config and tokenizer from Mistral's files too.
MISTRAL_WEIGHTS = "consolidated*.safetensors"
# A model that always wants to stop must do so within this many tokens.
STOP_WITHIN = 64
# They need a cache, a tokenizer or MTP layers, which the stand-in below lacks.
SWITCHED_OFF = dict.fromkeys(("cache_implementation", "cache_config", "stop_strings", "use_mtp")) | {"use_cache": False}


def audit_loading(model: StoredModel, names: list[str], settings: GateSettings) -> Iterator[Finding]:
    """`names` are all of the checkpoint's files, also those on the Hub that were not downloaded."""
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

    named = getattr(model.architecture.config, "transformers_weights", None)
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
    linears = (item for item in model.schemes.items() if item[0] != model.architecture.embedding)
    examples = {scheme: model.places[name].module for name, scheme in linears}.values()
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
    """transformers' `generate`, on a model that wants to stop at every token."""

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
