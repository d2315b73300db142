"""A model on disk, quantized or not: what its tensors should be, and reading them."""

from collections import defaultdict
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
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
from quantgate.core.errors import BadInput, DamagedCheckpoint
from quantgate.core.transfers import CPU, upload
from quantgate.model.architecture import Architecture
from quantgate.model.places import Place, place_of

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
        self.tied: bool = self.architecture.config.tie_word_embeddings

    @cached_property
    def codec(self) -> Codec:
        method = self.quantization.get("quant_method")
        if not isinstance(method, str):
            raise DamagedCheckpoint("config.json: quantization_config has no quant_method.")
        if method.lower() not in CODECS:
            raise BadInput(f"The format {method!r:.40} is not supported. Supported: {', '.join(CODECS)}.")
        return CODECS[method.lower()]

    def _places(self, quantized: bool) -> dict[str, Place]:
        model = self.architecture
        places = {name: place_of(model, name, linear, quantized) for name, linear in model.linears()}
        return places | {
            model.family.head: Place(model.family.head, (model.vocabulary, model.hidden_size), slice(None))
        }

    @cached_property
    def schemes(self) -> dict[str, Scheme]:
        """The quantized linears."""
        if not self.quantization:
            return {}
        codes, schemes, plain = self.codec.codes_name, {}, self._places(False)
        for router in (name for name in self.architecture.routers() if f"{name}.{codes}" in self.tensors):
            raise BadInput(f"{router} is quantized. Only mixtures with unquantized routers are supported.")
        for name, (module, *_) in self._places(True).items():
            # Tools leave a stack of experts alone, whatever their config says of linears.
            if not (plain[name].expert and f"{plain[name].module}.weight" in self.tensors) and (
                scheme := self.codec.scheme_of(self.quantization, module, f"{module}.{codes}" in self.tensors)
            ):
                schemes[name] = scheme
        return schemes

    @cached_property
    def places(self) -> dict[str, Place]:
        """Of the blocks' linears and the head."""
        packed = self._places(True) if self.schemes else {}
        return {name: packed[name] if name in self.schemes else own for name, own in self._places(False).items()}

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        """Every tensor that the config calls for."""
        shapes = self.architecture.outer_tensors() | self.architecture.small_tensors()
        specs = {name: TensorSpec(shape) for name, shape in shapes.items()}
        for name, (module, shape, *_) in self.places.items():
            if scheme := self.schemes.get(name):
                specs.pop(f"{module}.weight", None)
                specs |= {f"{module}.{key}": own for key, own in self.codec.specs(scheme, shape[1], shape[0]).items()}
            else:
                specs[f"{module}.weight"] = TensorSpec(
                    shape, required=not (self.tied and name == self.architecture.family.head)
                )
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
        packed = bool(self.schemes) and f"{module_of(name)}.{self.codec.codes_name}" in self.specs
        return name.endswith(".bias") and packed and not self.tensors.load(name).any()

    @cached_property
    def block_tensors(self) -> dict[int, list[str]]:
        """The names of the stored tensors, by block."""
        prefix, names = f"{self.architecture.family.blocks}.", defaultdict(list)
        for name in (name for name in self.specs if name.startswith(prefix) and name in self.tensors):
            names[int(name.removeprefix(prefix).partition(".")[0])].append(name)
        return names

    def prefetching(self, device: torch.device, first: int = 0, loaded: Container[int] = ()) -> Iterator[int]:
        """Yield each block's index. For a GPU, a thread meanwhile reads the next block into pinned memory."""
        indices = range(first, self.architecture.num_layers)
        if device.type != "cuda" or all(index in loaded for index in indices):
            yield from indices
            return

        def read(index: int) -> dict[str, Tensor]:
            names = () if index in loaded else self.block_tensors.get(index, ())
            return {name: self.tensors.load_pinned(name) for name in names}

        # A new thread would otherwise pin through GPU 0, and open a context there.
        with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as reader:
            coming = reader.submit(read, first)
            try:
                for index in indices:
                    self.tensors.pinned, coming = coming.result(), reader.submit(read, index + 1)
                    yield index
            finally:
                self.tensors.pinned = {}

    def weight(self, module: str, device: torch.device = CPU) -> Tensor | PackedWeight:
        """A linear's or a router's weight, [inputs, outputs]. It is uploaded as stored, and decoded on the device."""
        family, scheme, place = self.architecture.family, self.schemes.get(module), self.places.get(module)
        if place is None:
            return upload(self.tensors.load(f"{module}.weight"), device).T
        if scheme is None:
            stored = family.embedding if module == family.head and self.tied else place.module
            return upload(self.tensors.load(f"{stored}.weight", place.part), device).T
        outputs, inputs = place.shape
        names = {suffix: f"{place.module}.{suffix}" for suffix in self.codec.specs(scheme, inputs, outputs)}
        tensors = {
            suffix: upload(self.tensors.load(name), device) for suffix, name in names.items() if name in self.tensors
        }
        try:
            weight = self.codec.decode(tensors, scheme, inputs, outputs)
        except DamagedCheckpoint as error:
            raise DamagedCheckpoint(f"{place.module}: {error}.", place.module) from error
        return weight if place.module == module else weight.outputs(place.outputs)

    def gain(self, norm: str, device: torch.device) -> Tensor:
        """What a norm multiplies by, in fp32."""
        return upload(self.tensors.load(f"{norm}.weight"), device).float() + self.architecture.family.norm_offset

    def dense(self, module: str, device: torch.device) -> Tensor:
        """`weight`, in fp32."""
        weight = self.weight(module, device)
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
