"""Builds transformers' own model on the meta device, and maps its module paths to the names in files."""

import re
import sys
from collections.abc import Callable, Container, Iterable, Mapping
from copy import deepcopy
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from quantgate.core.errors import BadInput, UnsupportedModel, one_line
from quantgate.core.guard import bounded
from quantgate.model.structure.config import refusal

# The skeleton is built in this dtype, so it marks each tensor that takes the dtype of a run.
RUN_DTYPE = torch.float64
# Of one tensor that is held whole: any but a linear's, an expert's or a token embedding's.
MAX_HELD_VALUES = 1 << 27
# Times the limits on reading a config.
BUILD_SCALE = 4
# Gets a tensor's path and the skeleton's tensor.
LoadTensor = Callable[[str, Tensor], Tensor]


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def parent_of(path: str) -> str:
    return path.rpartition(".")[0]


def leaf_of(path: str) -> str:
    return path.rpartition(".")[2]


def is_within(path: str, ancestor: str) -> bool:
    return path == ancestor or path.startswith(f"{ancestor}.")


def rebuilt(template: nn.Module, replacements: Mapping[str, nn.Module], load: LoadTensor, path: str = "") -> nn.Module:
    """Return a copy with its own tensors and hooks, in which `replacements` take the place of modules, by path."""
    if path in replacements:
        return replacements[path]
    module = object.__new__(type(template))
    state = {
        key: value.copy() if key[0] == "_" and isinstance(value, dict) else value
        for key, value in vars(template).items()
    }
    for tensors in (state["_parameters"], state["_buffers"]):
        tensors.update({name: load(join(path, name), tensor) for name, tensor in tensors.items() if tensor is not None})
    for name, child in template._modules.items():
        if child is not None:
            state["_modules"][name] = rebuilt(child, replacements, load, join(path, name))
    vars(module).update(state)
    return module


def _model_class(config: Any) -> Any:
    from transformers import (
        MODEL_FOR_CAUSAL_LM_MAPPING,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        MODEL_FOR_MASKED_LM_MAPPING,
    )

    is_causal = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not (is_causal or config.is_encoder_decoder):
        raise UnsupportedModel(config.model_type, "it is an encoder, and no decoder that writes text")
    # A wrapper's causal class would drop its towers.
    for mapping in (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in mapping and not config.is_encoder_decoder:
            return mapping[type(config)]
    raise UnsupportedModel(config.model_type, "it is no decoder that writes text")


def long_rope_threshold(text_config: Any) -> int | None:
    """Return the longest context that LongRoPE's short factors are for, if the model has them."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if "long_factor" in rope else None


def _settled(config: Any, is_long: bool) -> Any:
    """Return a copy that records nothing on the way, and whose LongRoPE does not depend on the batch."""
    config = deepcopy(config)
    text = config.get_text_config(decoder=True)
    for part in (config, text):
        part.return_dict, part.output_attentions, part.output_hidden_states = True, False, False
        if getattr(part, "output_router_logits", False):
            part.output_router_logits = False
    # transformers picks the factors by the batch's last position. vLLM picks them once, by the length that it serves.
    if long_rope_threshold(text):
        rope = text.rope_parameters
        rope["short_factor"] = rope["long_factor"] = rope["long_factor" if is_long else "short_factor"]
    return config


def _build(config: Any) -> Any:
    model_class = _model_class(config)
    with bounded("Building the model of config.json", BUILD_SCALE), torch.device("meta"):
        # Naming the implementations keeps a config from naming a kernel to download.
        return model_class._from_config(
            config, dtype=RUN_DTYPE, attn_implementation="eager", experts_implementation="eager"
        ).eval()


class Skeleton:
    """Holds transformers' model without weights. Only the buffers that the config implies are real tensors."""

    def __init__(self, config: Any, is_long: bool = False) -> None:
        self.model_type: str = config.model_type
        self.config = _settled(config, is_long)
        self.text_config = self.config.get_text_config(decoder=True)
        try:
            self.model = _build(self.config)
            self._compute_buffers()
        except BadInput:
            raise
        except ImportError as error:
            raise self.unsupported(one_line(error)) from error
        except Exception as error:  # transformers has no one error type for a config that it refuses.
            raise refusal(error, lambda: _build(type(config)()).initialize_weights()) from error
        self._paths = {module: path for path, module in self.model.named_modules()}
        self.blocks_path = self._find_blocks()
        self.blocks: list[nn.Module] = list(self.model.get_submodule(self.blocks_path))
        head, embedding = self.model.get_output_embeddings(), self.model.get_input_embeddings()
        if not isinstance(head, nn.Linear) or not isinstance(embedding, nn.Embedding):
            raise self.unsupported("it has no single embedding and head")
        self.head_path, self.embedding_path = self._paths[head], self._paths[embedding]
        self.vocabulary, self.hidden_size = head.out_features, self.text_config.hidden_size
        self._attention = "eager"

    def unsupported(self, reason: str) -> UnsupportedModel:
        return UnsupportedModel(self.model_type, reason)

    def _compute_buffers(self) -> None:
        """Compute RoPE's frequencies and the like, as from_pretrained does. A buffer that it leaves out stays NaN."""
        for path, module in self.model.named_modules():
            for name, tensor in stored_tensors_of(module).items():
                if not tensor.is_meta:
                    # Some of torch's constructors ignore the default device.
                    tensor = nn.Parameter(tensor.to("meta")) if name in module._parameters else tensor.to("meta")
                    setattr(module, name, tensor)
                # So that no time goes into initializing it.
                vars(tensor)["_is_hf_initialized"] = True
            for name in module._non_persistent_buffers_set:
                if (buffer := module._buffers.get(name)) is not None and buffer.is_meta:
                    self.require_holdable(join(path, name), buffer)
                    filler = torch.nan if buffer.is_floating_point() else 0
                    module._buffers[name] = torch.full(buffer.shape, filler, dtype=buffer.dtype)
        self.model.initialize_weights()

    def needs_dense_weights(self, index: int, linears: Iterable[str]) -> bool:
        """Say whether from_pretrained fails in a block whose `linears` are packed, by touching their `weight`."""
        block = rebuilt(self.blocks[index], {}, lambda path, tensor: tensor)
        for path in linears:
            del block.get_submodule(path)._parameters["weight"]
        owners = (
            module for path, module in self.model.named_modules() if is_within(self.blocks_path, path) or not path
        )
        owner = [module for module in owners if hasattr(module, "_init_weights")][-1]
        try:
            with torch.device("meta"), torch.no_grad():
                block.apply(lambda module: None if module._buffers else owner._init_weights(module))
        except AttributeError:
            return True
        return False

    def require_holdable(self, path: str, tensor: Tensor) -> None:
        if tensor.numel() > MAX_HELD_VALUES:
            raise self.unsupported(f"{path} has {tensor.numel():,} values, and is no weight that can be streamed")

    def _find_blocks(self) -> str:
        decoder = self.model.get_decoder()
        # In some models, that is what they call their head.
        modules = (self.model if isinstance(decoder, nn.Linear) else decoder).modules()
        lists = [module for module in modules if isinstance(module, nn.ModuleList)]
        if not lists:
            raise self.unsupported("it has no list of blocks")
        return self._paths[max(lists, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters()))]

    def block_path(self, index: int) -> str:
        return f"{self.blocks_path}.{index}"

    @cached_property
    def towers(self) -> list[str]:
        """Return what a wrapper holds beside its text model, such as a vision tower and its projector."""
        if self.text_config is self.config:
            return []
        text_parts = (self.blocks_path, self.head_path, self.embedding_path)
        towers, path = [], ""
        while getattr(wrapper := self.model.get_submodule(path), "config", None) is not self.text_config:
            for name, child in wrapper.named_children():
                if child.state_dict() and not any(is_within(part, join(path, name)) for part in text_parts):
                    towers.append(join(path, name))
            path = join(path, self.blocks_path.removeprefix(path).lstrip(".").partition(".")[0])
            if path == self.blocks_path:
                raise self.unsupported("its text model cannot be told from its wrapper")
        return towers

    @cached_property
    def outer_modules(self) -> dict[str, nn.Module]:
        """Return the text model's modules outside its blocks."""
        skipped = (self.blocks_path, *self.towers)
        return {path: module for module, path in self._paths.items() if not any(is_within(path, p) for p in skipped)}

    @cached_property
    def token_tables(self) -> list[str]:
        """Return embeddings with a row for each token. Only the rows in use are ever read."""
        rows = self.model.get_submodule(self.embedding_path).num_embeddings
        return [
            path
            for path, module in self.outer_modules.items()
            if isinstance(module, nn.Embedding) and module.num_embeddings == rows and "pos" not in leaf_of(path)
        ]

    def dtype_of(self, path: str, template: Tensor, dtype: torch.dtype) -> torch.dtype:
        """Return what from_pretrained would load a tensor as."""
        if template.dtype != RUN_DTYPE:
            return template.dtype
        return self.loaded_dtype(path, dtype) if template.is_meta else dtype

    def loaded_dtype(self, path: str, dtype: torch.dtype) -> torch.dtype:
        """Return `dtype`, or fp32 for a stored tensor that transformers keeps wide."""
        kept = self.model._get_dtype_plan(dtype)
        return next((wide for pattern, wide in kept.items() if re.search(pattern.replace("*", ".*"), path)), dtype)

    @property
    def has_attention_interface(self) -> bool:
        return hasattr(sys.modules[type(self.blocks[0]).__module__], "ALL_ATTENTION_FUNCTIONS")

    @property
    def defaults_to_eager(self) -> bool:
        """Say whether from_pretrained gives the model eager attention, which keeps q·k in the dtype of the run."""
        decoders = (self.model.get_submodule(path) for path in ("", parent_of(self.blocks_path)))
        return not all(getattr(module, "_supports_sdpa", True) for module in decoders)

    def use_attention(self, implementation: str) -> None:
        if implementation != self._attention:
            self.text_config._attn_implementation = self._attention = implementation


def stored_tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's own tensors that a checkpoint holds, without those of its children."""
    return {
        name: tensor
        for name, tensor in chain(module._parameters.items(), module._buffers.items())
        if tensor is not None and name not in module._non_persistent_buffers_set
    }


class KeyMapping:
    def __init__(self, skeleton: Skeleton) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        self._skeleton, model = skeleton, skeleton.model
        self._paths: Container[str] = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
        transforms = get_model_conversion_mapping(model)
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._undone = [(converter, converter.reverse_transform()) for converter in self._converters]
        self._renamings = [transform for transform in transforms if not isinstance(transform, WeightConverter)]
        # save_pretrained undoes these.
        self._reversed = [
            transform.reverse_transform()
            for transform in reversed(get_model_conversion_mapping(model, add_legacy=False))
            if type(transform).__name__ == "WeightRenaming"
        ]
        self.ignored: list[str] = sorted(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())

    def loaded(self, name: str) -> str:
        """Return the path that from_pretrained renames a stored tensor to, before it joins or splits any."""
        path, base = _applied(self._renamings, name), self._skeleton.model.base_model_prefix
        candidates = (f"{base}.{path}", path.removeprefix(f"{base}."), name)
        return path if path in self._paths else next((known for known in candidates if known in self._paths), path)

    def renamed(self, name: str) -> str:
        """Apply transformers' renamings to any name, whether or not the model has it."""
        return _applied(self._renamings, name)

    def saved(self, path: str) -> str:
        """Return the name that save_pretrained gives a tensor."""
        return _applied(self._reversed, path)

    def saved_module(self, path: str) -> str:
        return self.saved(f"{path}.weight").removesuffix(".weight")

    def saved_shapes(self, modules: Iterable[str]) -> dict[str, tuple[int, ...]]:
        """Return the tensors that save_pretrained writes of these modules, with any that it joins or splits."""
        from transformers.core_model_loading import revert_weight_conversion

        model = self._skeleton.model
        held = (item for path in modules for item in model.get_submodule(path).state_dict(prefix=f"{path}.").items())
        untied = {path: tensor for path, tensor in held if path not in model.all_tied_weights_keys}
        return {name: tuple(tensor.shape) for name, tensor in revert_weight_conversion(model, untied).items()}

    def converted(self, name: str) -> str | None:
        """Return the path of the tensor that from_pretrained makes from this one by more than renaming it."""
        path = _applied(self._renamings, name)
        results = (converter.rename_source_key(path) for converter in self._converters)
        return next((target for target, pattern in results if pattern is not None), None)

    def converter_of(self, path: str) -> Any:
        """Return what makes the tensor at `path` from stored ones, if it is not stored as it is."""
        return next((converter for converter, undo in self._undone if undo.rename_source_key(path)[1]), None)

    def is_ignored(self, name: str) -> bool:
        """Say whether transformers skips a stored tensor without a warning."""
        return any(re.search(pattern, spelling) for pattern in self.ignored for spelling in (name, self.loaded(name)))


def _applied(renamings: list[Any], name: str) -> str:
    for renaming in renamings:
        name, _ = renaming.rename_source_key(name)
    return name
