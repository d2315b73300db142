"""Opens a source model. One in FP8 or MXFP4 reads as if saved in bf16, and an adapter as if merged."""

import json
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantgate.checkpoint.files import read_config, read_json
from quantgate.checkpoint.formats import CACHE_SUFFIXES, CODECS
from quantgate.checkpoint.formats.byte_codes import power_of_two_scales, settings_of
from quantgate.checkpoint.formats.codec import Codec, setting
from quantgate.checkpoint.formats.compressed import read_scheme
from quantgate.checkpoint.scheme import FP8, MXFP4, Scheme
from quantgate.checkpoint.tensors import Header, Index, TensorFiles, module_of
from quantgate.core.errors import BadInput, DamagedCheckpoint
from quantgate.kernels.minifloats import E2M1
from quantgate.model.storage.lora import COMPILED, Adapter
from quantgate.model.storage.merging import MergedFiles
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.config import with_text_config
from quantgate.model.structure.skeleton import leaf_of, parent_of
from quantgate.model.structure.spec import ModelSpec

# gpt-oss's own format: each stack of experts is [experts, outputs, groups, 16 bytes], with a scale for each group.
STACKED_MXFP4, BLOCKS, SCALES = "mxfp4", "_blocks", "_scales"
# Only the folder that `locate_source` makes for an adapter has it.
BASE_CONFIG = "quantgate_base_config.json"


def _is_published_form(quantization: Any) -> bool:
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if method == "modelopt":
        return str(settings_of(quantization).get("quant_algo")).startswith("FP8")
    if method != "compressed-tensors":
        return method in ("fp8", STACKED_MXFP4)
    groups = setting(quantization, "config_groups", dict)
    schemes = (read_scheme(setting(groups, name, dict), quantization.get("format")) for name in groups)
    return all(scheme.number in (FP8, MXFP4) for scheme in schemes)


def source_spec(folder: Path) -> ModelSpec:
    return _spec_of(read_config(folder))


def _spec_of(stored: Mapping[str, Any]) -> ModelSpec:
    config = dict(stored)
    if (quantization := config.pop("quantization_config", None)) and not _is_published_form(quantization):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        tool = f", with {method!s:.40}" if method else ""
        raise BadInput(f"The source model is already quantized{tool}. Use the unquantized model that it came from.")
    return ModelSpec(with_text_config(config))


def open_source(folder: Path) -> StoredModel:
    """Open a source model with its tokenizer, and raise if a tensor is missing or misshapen."""
    is_adapted = (folder / BASE_CONFIG).exists()
    config = read_json(folder / BASE_CONFIG) if is_adapted else read_config(folder)
    spec, quantization = _spec_of(config), config.get("quantization_config")
    try:
        files = _DecodedFiles(folder, quantization) if quantization else TensorFiles(folder)
        for name in [name for name in files.headers if name.replace(COMPILED, "") not in files]:
            files.rename(name, name.replace(COMPILED, ""))
        model = StoredModel(folder, spec, files).checked()
        if is_adapted:
            model = StoredModel(folder, source_spec(folder), MergedFiles(model, Adapter(folder, spec))).checked()
    except DamagedCheckpoint as defect:
        raise DamagedCheckpoint(f"The source model is damaged: {defect}", defect.module) from defect
    _ = model.tokenizer
    return model


def text_model_of(wrapper: StoredModel) -> StoredModel:
    """View a wrapper's files as its text model alone, as `AutoModelForCausalLM` loads and saves them."""
    whole = wrapper.spec
    config = json.loads(whole.text_config.to_json_string(use_diff=False)) | {"tie_word_embeddings": whole.tied}
    text, tensors = ModelSpec(config), copy(wrapper.tensors)
    inner, outer = (parent_of(model.skeleton.blocks_path) for model in (whole, text))
    tensors.headers = {}
    for name, header in wrapper.tensors.headers.items():
        path = (
            whole.names.loaded(name).replace(inner, outer, 1).replace(whole.skeleton.head_path, text.skeleton.head_path)
        )
        if name not in wrapper.inventory.untouched:
            tensors.headers[text.names.saved(path)] = header
    return StoredModel(wrapper.folder, text, tensors)


class _DecodedFiles(TensorFiles):
    def __init__(self, folder: Path, quantization: Mapping[str, Any]) -> None:
        super().__init__(folder)
        self._stored = TensorFiles(folder)
        # By the key in a decoded tensor's header, which renaming leaves alone.
        self._decoders: dict[str, Callable[[Index], Tensor]] = {}
        codec = CODECS.get(quantization["quant_method"])
        for name, header in self._stored.headers.items():
            if not codec and name.endswith(BLOCKS):
                self._add_stack(name.removesuffix(BLOCKS), header)
            elif codec and leaf_of(name) in ("weight", "weight_packed") and header.dtype in ("F8_E4M3", "U8"):
                self._add_linear(codec, quantization, module_of(name), header)
            elif leaf_of(name) in CACHE_SUFFIXES:
                del self.headers[name]

    def _take(self, name: str, fits: Callable[[Header], bool]) -> None:
        if name not in self.headers or not fits(self.headers.pop(name)):
            raise DamagedCheckpoint(f"{name} is missing, or does not fit the config.", module_of(name))

    def _add(self, name: str, codes: Header, shape: tuple[int, ...], decode: Callable[[Index], Tensor]) -> None:
        self.headers[name] = replace(codes, key=name, dtype="BF16", shape=shape, stop=codes.start + 2 * prod(shape))
        self._decoders[name] = decode

    def _add_linear(self, codec: Codec, quantization: Mapping[str, Any], module: str, codes: Header) -> None:
        if len(codes.shape) != 2 or not (scheme := codec.scheme_of(quantization, module, True)):
            raise DamagedCheckpoint(f"{module} is stored packed, which the config does not explain.", module)
        outputs, inputs = codes.shape[0], codes.shape[1] * 8 // scheme.bits
        for suffix, spec in codec.specs(scheme, inputs, outputs).items():
            self._take(f"{module}.{suffix}", spec.describes)
        for suffix in codec.idle_names(scheme):
            self.headers.pop(f"{module}.{suffix}", None)
        decode = partial(self._linear, codec, scheme, module, inputs, outputs)
        self._add(f"{module}.weight", codes, (outputs, inputs), decode)

    def _linear(self, codec: Codec, scheme: Scheme, module: str, inputs: int, outputs: int, rows: Index) -> Tensor:
        tensors = {suffix: self._stored.load(f"{module}.{suffix}") for suffix in codec.specs(scheme, inputs, outputs)}
        return codec.decode(tensors, scheme, inputs, outputs).dequantize(torch.bfloat16).T[rows].contiguous()

    def _add_stack(self, name: str, codes: Header) -> None:
        self._take(name + BLOCKS, lambda found: (found.dtype, len(found.shape), found.shape[3:]) == ("U8", 4, (16,)))
        self._take(name + SCALES, lambda found: (found.dtype, found.shape) == ("U8", codes.shape[:3]))
        experts, outputs, groups, _ = codes.shape
        self._add(name, codes, (experts, 32 * groups, outputs), partial(self._stack, name, experts))

    def _stack(self, name: str, experts: int, part: Index) -> Tensor:
        if not (isinstance(part, tuple) and part and isinstance(part[0], int)):
            return torch.stack([self._stack(name, experts, (expert,)) for expert in range(experts)])[part]
        pairs, scales = (self._stored.load(name + suffix, part[:1]) for suffix in (BLOCKS, SCALES))
        values = E2M1.decode(torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2))
        return (values * power_of_two_scales(scales)[..., None]).flatten(1).T.bfloat16()[part[1:]].contiguous()

    def _mapped(self, name: str) -> Tensor:
        decode = self._decoders.get(self.headers[name].key)
        return decode(slice(None)) if decode else super()._mapped(name)

    def load(self, name: str, rows: Index = slice(None)) -> Tensor:
        decode = self._decoders.get(self.headers[name].key)
        return decode(rows) if decode and name not in self.pinned else super().load(name, rows)
