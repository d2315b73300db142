"""A model on disk, quantized or not: what its tensors should be, and reading them."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from quantgate.checkpoint.files import CONFIG, read_json
from quantgate.checkpoint.formats import CODECS
from quantgate.checkpoint.formats.codec import Codec, TensorSpec
from quantgate.checkpoint.packed import PackedWeight
from quantgate.checkpoint.scheme import Scheme
from quantgate.checkpoint.tensors import TensorFiles, module_of
from quantgate.errors import BadInput, DamagedCheckpoint
from quantgate.model.architecture import Architecture

# Older checkpoints carry this table, which every engine computes anew.
IGNORED_TENSOR = "rotary_emb.inv_freq"


class StoredModel:
    def __init__(
        self, folder: Path, architecture: Architecture | None = None, tensors: TensorFiles | None = None
    ) -> None:
        self.folder = folder
        self.architecture = architecture or Architecture(read_json(folder / CONFIG))
        self.tensors = tensors or TensorFiles(folder)
        self.quantization = self.architecture.stored_config.get("quantization_config") or {}
        if not isinstance(self.quantization, dict):
            raise DamagedCheckpoint("config.json: quantization_config is not an object.")
        family = self.architecture.family
        self._sizes = {name: (shape.inputs, shape.outputs) for name, shape in self.architecture.linears()}
        self._sizes[family.head] = (self.architecture.width, self.architecture.vocabulary)
        self.tied: bool = self.architecture.config.tie_word_embeddings

    @cached_property
    def codec(self) -> Codec:
        method = self.quantization.get("quant_method")
        if not isinstance(method, str):
            raise DamagedCheckpoint("config.json: quantization_config has no quant_method.")
        if method.lower() not in CODECS:
            raise BadInput(f"The format {method!r:.40} is not supported. Supported: {', '.join(CODECS)}.")
        return CODECS[method.lower()]

    @cached_property
    def schemes(self) -> dict[str, Scheme]:
        """The quantized modules."""
        found = {
            name: self.codec.scheme_of(self.quantization, name, f"{name}.{self.codec.codes_name}" in self.tensors)
            for name in (self._sizes if self.quantization else ())
        }
        return {name: scheme for name, scheme in found.items() if scheme is not None}

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        """Every tensor that the config calls for."""
        shapes = self.architecture.outer_tensors()
        for index in range(self.architecture.depth):
            shapes |= self.architecture.block_tensors(index)
        tied_head = f"{self.architecture.family.head}.weight" if self.tied else None
        specs = {name: TensorSpec(shape, required=name != tied_head) for name, shape in shapes.items()}
        for module, scheme in self.schemes.items():
            del specs[f"{module}.weight"]
            inputs, outputs = self._sizes[module]
            packed = self.codec.specs(scheme, inputs, outputs)
            specs |= {f"{module}.{suffix}": spec for suffix, spec in packed.items()}
        return specs

    def defects(self) -> Iterator[DamagedCheckpoint]:
        """Where the tensors' headers contradict the config."""
        for name, spec in self.specs.items():
            header = self.tensors.headers.get(name)
            if header is None:
                if spec.required:
                    yield DamagedCheckpoint(f"{name} is missing.", module_of(name))
            elif header.shape != spec.shape:
                message = f"{name} has shape {list(header.shape)}, but the config implies {list(spec.shape)}."
                yield DamagedCheckpoint(message, module_of(name))
            elif header.dtype not in spec.dtypes:
                message = f"{name} is {header.dtype}, but must be {' or '.join(spec.dtypes)}."
                yield DamagedCheckpoint(message, module_of(name))
        for name in sorted(self.tensors.headers.keys() - self.specs.keys()):
            if not name.endswith(IGNORED_TENSOR) and not self._is_empty_bias(name):
                yield DamagedCheckpoint(f"{name} is stray: the config has no place for it.", module_of(name))

    def _is_empty_bias(self, name: str) -> bool:
        """AutoGPTQ gave every module a bias of zeros, which engines skip."""
        return name.endswith(".bias") and module_of(name) in self.schemes and not self.tensors.load(name).any()

    def weight(self, module: str) -> Tensor | PackedWeight:
        """A linear's weight, [inputs, outputs]."""
        family = self.architecture.family
        scheme = self.schemes.get(module)
        if scheme is None:
            return self.tensors.load(f"{family.embedding if module == family.head and self.tied else module}.weight").T
        inputs, outputs = self._sizes[module]
        names = {suffix: f"{module}.{suffix}" for suffix in self.codec.specs(scheme, inputs, outputs)}
        tensors = {suffix: self.tensors.load(name) for suffix, name in names.items() if name in self.tensors}
        try:
            return self.codec.decode(tensors, scheme, inputs, outputs)
        except DamagedCheckpoint as error:
            raise DamagedCheckpoint(f"{module}: {error}.", module) from error

    def dense(self, module: str, device: torch.device) -> Tensor:
        """`weight`, in fp32."""
        weight = self.weight(module).to(device)
        return weight.dequantize() if isinstance(weight, PackedWeight) else weight.float()

    def bias(self, module: str) -> Tensor | None:
        name = f"{module}.bias"
        return self.tensors.load(name) if name in self.specs else None


def open_source(folder: Path) -> StoredModel:
    """Open a model that must be whole and unquantized."""
    model = StoredModel(folder)
    require_unquantized(model.architecture)
    for defect in model.defects():
        raise DamagedCheckpoint(f"The source model is damaged: {defect}", defect.module)
    return model


def require_unquantized(architecture: Architecture) -> None:
    if architecture.stored_config.get("quantization_config"):
        raise BadInput("The source model is already quantized. Use the unquantized model that it came from.")
