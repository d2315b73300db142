"""Reads a model on disk, quantized or not, and says what its tensors should be."""

from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from quantgate.checkpoint.files import read_config
from quantgate.checkpoint.formats import CODECS, method_of
from quantgate.checkpoint.formats.byte_codes import CODE_DTYPES, SCALAR
from quantgate.checkpoint.formats.codec import FLOATS, Codec, TensorSpec, unsupported
from quantgate.checkpoint.packed import PackedWeight
from quantgate.checkpoint.scheme import KV_PER_HEAD, Scheme
from quantgate.checkpoint.tensors import FILE_DTYPES, TensorFiles, module_of
from quantgate.core.device import HOST, upload
from quantgate.core.errors import DamagedCheckpoint, Unsupported
from quantgate.model.storage.inventory import Inventory
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.model.structure.layout import WeightLocation
from quantgate.model.structure.skeleton import long_rope_threshold
from quantgate.model.structure.spec import ModelSpec

# Older checkpoints carry this table, which every engine computes anew.
IGNORED_TENSOR = "rotary_emb.inv_freq"


class StoredModel:
    """Reads a model's folder. `tensors` has the text model's under transformers' names, however files spell them."""

    def __init__(self, folder: Path, spec: ModelSpec | None = None, tensors: TensorFiles | None = None) -> None:
        self.folder = folder
        self.spec = spec or ModelSpec(read_config(folder))
        self.tensors = tensors or TensorFiles(folder)
        self.inventory = Inventory(self.spec, self.tensors)
        self.quantization = self.spec.stored_config.get("quantization_config") or {}
        if not isinstance(self.quantization, dict):
            raise DamagedCheckpoint("config.json: quantization_config is not an object.")

    def serving(self, length: int) -> "StoredModel":
        """Return the model as an engine runs it when started for sequences of up to `length` tokens."""
        if length <= (long_rope_threshold(self.spec.text_config) or length):
            return self
        return StoredModel(self.folder, ModelSpec(self.spec.stored_config, is_long=True), self.tensors)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder)

    @cached_property
    def codec(self) -> Codec:
        return CODECS[method_of(self.quantization)]

    @cached_property
    def kv_cache(self) -> str | None:
        """Return how an FP8 KV cache is scaled, if the config asks for one."""
        scaling, model = self.codec.kv_cache(self.quantization) if self.quantization else None, self.spec
        if scaling and not model.caches_keys_and_values:
            raise unsupported(f"An FP8 KV cache in {model.config.model_type:.40}'s kind of attention")
        return scaling

    def is_packed(self, module: str) -> bool:
        """Say whether a module's tensors are packed, whatever the config says."""
        weight = self.tensors.headers.get(f"{module}.weight")
        if weight and weight.dtype not in FILE_DTYPES:
            raise unsupported(f"A weight in {weight.dtype}")
        in_bytes = bool(weight and weight.dtype in CODE_DTYPES.values())
        return in_bytes or any(f"{module}.{codes}" in self.tensors for codes in ("qweight", "weight_packed"))

    @cached_property
    def _packed_locations(self) -> dict[str, WeightLocation]:
        model = self.spec
        locations = {name: linear.location.within(name[: -len(linear.name) - 1]) for name, linear in model.linears()}
        locations |= {name: location for name, (_, location) in model.outer_linears.items()}
        if self.is_packed(model.embedding):
            locations[model.embedding] = model.embedding_location
        return locations

    @cached_property
    def _dense_locations(self) -> dict[str, WeightLocation]:
        locations = self.spec.dense_locations()
        for prefix, layout in self.spec.blocks():
            for experts in layout.experts:
                for name in (name for names in experts.linears for name in names):
                    stacked = layout.linears[name].stacked
                    assert stacked
                    if header := self.tensors.headers.get((location := stacked.within(prefix)).weight):
                        swapped = experts.may_be_swapped and header.shape != location.stored_shape
                        locations[f"{prefix}.{name}"] = location._replace(transposed=location.transposed != swapped)
        return locations

    @cached_property
    def schemes(self) -> dict[str, Scheme]:
        """Return the quantized linears, and the embedding if it is packed."""
        if not self.quantization:
            return {}
        for name in self.spec.raw_linears():
            if self.is_packed(name):
                raise Unsupported(f"{name} is quantized, but the model reads its weight itself, as it does a router's.")
        if self.spec.tied and self.is_packed(self.spec.embedding):
            raise unsupported("A packed embedding that the head is tied to")
        schemes, routers = {}, {name for name, linear in self.spec.linears() if linear.is_router}
        for name, location in self._packed_locations.items():
            dense = self._dense_locations.get(name, location)
            if dense.expert and dense.weight in self.tensors and self.tensors.headers[dense.weight].dtype not in FLOATS:
                raise unsupported("A quantized stack of experts")
            # Tools leave routers, stacks of experts and the head alone, whatever their config says of linears.
            is_left = (dense.expert or name in routers) and dense.weight in self.tensors
            is_left = (is_left or name == self.spec.head) and not self.is_packed(location.module)
            if not is_left and (scheme := self._scheme_of(location)):
                schemes[name] = scheme
        return schemes

    def _scheme_of(self, location: WeightLocation) -> Scheme | None:
        """Tools name a module as the files do, or as transformers or vLLM does. The tensors tell which is meant."""
        packed = self.is_packed(location.module)

        def stated_for(name: str) -> Scheme | None:
            if location.module == self.spec.embedding:
                return self.codec.embedding_scheme(self.quantization, name)
            return self.codec.scheme_of(self.quantization, name, packed)

        def fits(scheme: Scheme | None) -> bool:
            if not (scheme and packed):
                return not (scheme or packed)
            specs = self.codec.specs(scheme, location.shape[1], location.shape[0])
            headers = {suffix: self.tensors.headers.get(f"{location.module}.{suffix}") for suffix in specs}
            return all(header is None or specs[suffix].fits(header.shape) for suffix, header in headers.items())

        if fits(stated := stated_for(location.module)):
            return stated
        names = self.spec.spellings(location.module) + ["lm_head"] * (location.module == self.spec.head)
        return next(filter(fits, map(stated_for, names)), stated)

    @cached_property
    def locations(self) -> dict[str, WeightLocation]:
        """Return where the files keep each linear."""
        packed = self._packed_locations | {self.spec.embedding: self.spec.embedding_location}
        return self._dense_locations | {name: packed[name] for name in self.schemes}

    @cached_property
    def tensor_specs(self) -> dict[str, TensorSpec]:
        """Return every tensor of the text model that the config calls for."""
        held, ties = self.spec.held_tensors(), self.spec.ties
        specs = {
            name: TensorSpec(tensor.shape, FLOATS if tensor.is_float else tuple(FILE_DTYPES), name not in ties)
            for name, tensor in held.items()
        }
        for name, location in self.locations.items():
            if scheme := self.schemes.get(name):
                specs.pop(location.weight, None)
                packed = self.codec.specs(scheme, location.shape[1], location.shape[0])
                packed |= dict.fromkeys(self.codec.idle_names(scheme), replace(SCALAR, required=False))
                specs |= {f"{location.module}.{suffix}": spec for suffix, spec in packed.items()}
            else:
                specs[location.weight] = TensorSpec(location.stored_shape, required=location.weight not in ties)
            if location.bias:
                specs[location.bias] = TensorSpec(location.shape[:-1], required=location.bias not in ties)
        return specs | dict(self._cache_specs())

    def _cache_specs(self) -> Iterator[tuple[str, TensorSpec]]:
        for attention, heads in self.spec.attentions.items() if self.kv_cache else ():
            keys, values, others, required = self.codec.cache_names
            for name in (keys, values, *others):
                spec = replace(SCALAR, required=required and name not in others)
                if self.kv_cache == KV_PER_HEAD:
                    spec = replace(spec, shape=(heads.query if name in others else heads.kv, 1, 1), other_shape=None)
                yield f"{attention}.{name}", spec

    def defects(self) -> Iterator[DamagedCheckpoint]:
        """Yield each way in which the tensors' headers contradict the config."""
        yield from self._wrong_exclusions()
        for name, spec in self.tensor_specs.items():
            header = self.tensors.headers.get(name)
            if header is None:
                if spec.required:
                    yield DamagedCheckpoint(f"{name} is missing.", module_of(name))
            elif not spec.fits(header.shape):
                message = f"{name} has shape {list(header.shape)}, but the config implies {list(spec.shape)}."
                yield DamagedCheckpoint(message, module_of(name))
            elif header.dtype not in spec.dtypes:
                message = f"{name} is {header.dtype}, but must be {' or '.join(spec.dtypes)}."
                yield DamagedCheckpoint(message, module_of(name))
        for module in self.inventory.missing_tower_modules():
            yield DamagedCheckpoint(f"The tensors of {module} are missing.", module)
        for name in sorted(self.tensors.headers.keys() - self.tensor_specs.keys() - self.inventory.untouched.keys()):
            if not name.endswith(IGNORED_TENSOR) and not self._is_empty_bias(name):
                yield DamagedCheckpoint(f"{name} is stray: the config has no place for it.", module_of(name))

    def checked(self) -> "StoredModel":
        """Return the model, or raise the first of its defects."""
        for defect in self.defects():
            raise defect
        return self

    def _wrong_exclusions(self) -> Iterator[DamagedCheckpoint]:
        for name, location in self._packed_locations.items() if self.quantization else ():
            is_packed, weight = self.is_packed(location.module), self.tensors.headers.get(f"{location.module}.weight")
            if is_packed != bool(weight and weight.dtype in FLOATS) and is_packed != (name in self.schemes):
                stored, listed = ("packed", "exclude") if is_packed else ("unquantized", "do not exclude")
                message = f"{location.module} is stored {stored}, but the lists in quantization_config {listed} it."
                yield DamagedCheckpoint(message, location.module)

    def _is_empty_bias(self, name: str) -> bool:
        """AutoGPTQ gave every module a bias of zeros, which engines skip."""
        packed = bool(self.schemes) and self.is_packed(module_of(name))
        return name.endswith(".bias") and packed and not self.tensors.load(name).any()

    @cached_property
    def block_tensors(self) -> dict[int | None, list[str]]:
        """Return the names of the text model's stored tensors, by block. Those outside the blocks are under None."""
        indices = {f"{prefix}.": index for index, (prefix, _) in enumerate(self.spec.blocks())}
        parts = self.spec.block_name(0).count(".") + 1
        names: dict[int | None, list[str]] = {index: [] for index in (None, *indices.values())}
        for name in (name for name in self.tensor_specs if name in self.tensors):
            names[indices.get(".".join(name.split(".")[:parts]) + ".")].append(name)
        return names

    def prefetching(self, device: torch.device, order: range, loaded: Container[int] = ()) -> Iterator[int]:
        """Yield the blocks' indices in `order`. For a GPU, a thread meanwhile reads the next into pinned memory."""
        if device.type != "cuda" or all(index in loaded for index in order):
            yield from order
            return

        def read(index: int) -> dict[str, Tensor]:
            names = self.block_tensors[index] if index in order and index not in loaded else ()
            return {name: self.tensors.load_pinned(name) for name in names}

        # A new thread would otherwise pin through GPU 0, and open a context there.
        with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as reader:
            coming = reader.submit(read, order[0])
            try:
                for index in order:
                    self.tensors.pinned, coming = coming.result(), reader.submit(read, index + order.step)
                    yield index
            finally:
                self.tensors.pinned = {}

    def tensor(self, name: str, part: tuple[int | slice, ...] | slice | Tensor = slice(None)) -> Tensor:
        """Load a tensor as transformers does, which takes a tied one from its original."""
        if name == f"{self.spec.embedding}.weight" and module_of(name) in self.schemes:
            assert not isinstance(part, tuple)
            return self._packed_embedding.outputs(part).dequantize().T
        return self.tensors.load(self._stored_name(name), part)

    def _stored_name(self, name: str) -> str:
        original = self.spec.ties.get(name)
        return original if original and original in self.tensors else name

    @cached_property
    def _packed_embedding(self) -> PackedWeight:
        weight = self.weight(self.spec.embedding)
        assert isinstance(weight, PackedWeight)
        return weight

    def weight(self, module: str, device: torch.device = HOST, part: slice | None = None) -> Tensor | PackedWeight:
        """Load a linear's weight as [inputs, outputs], or `part` of its outputs. It is decoded on the device."""
        scheme, location = self.schemes.get(module), self.locations[module]
        if scheme is None:
            if part:
                # Cut on the host, so that the device never holds the whole.
                whole = self.tensor(location.weight, location.part)
                stored = upload((whole[:, part] if location.transposed else whole[part]).clone(), device)
            else:
                stored = self.tensors.load_on(device, self._stored_name(location.weight), location.part)
            return stored if location.transposed else stored.T
        weight = self.decoded(location, scheme, device)
        weight = weight if location.module == module else weight.outputs(location.outputs)
        return weight.outputs(part) if part else weight

    def decoded(self, location: WeightLocation, scheme: Scheme, device: torch.device) -> PackedWeight:
        outputs, inputs = location.shape
        names = {suffix: f"{location.module}.{suffix}" for suffix in self.codec.specs(scheme, inputs, outputs)}
        tensors = {suffix: self.tensors.load_on(device, name) for suffix, name in names.items() if name in self.tensors}
        try:
            return self.codec.decode(tensors, scheme, inputs, outputs)
        except DamagedCheckpoint as error:
            raise DamagedCheckpoint(f"{location.module}: {error}.", location.module) from error

    def readable_scheme(self, location: WeightLocation) -> Scheme | None:
        """Return the scheme of a packed linear outside the text model, if the config has one that its tensors fit."""
        if not (scheme := self._scheme_of(location) if self.quantization else None):
            return None
        for suffix, spec in self.codec.specs(scheme, location.shape[1], location.shape[0]).items():
            header = self.tensors.headers.get(f"{location.module}.{suffix}")
            if not spec.describes(header) if header else spec.required:
                return None
        return scheme

    def dense(self, module: str, device: torch.device) -> Tensor:
        """Load a linear's weight as a plain fp32 tensor."""
        weight = self.weight(module, device)
        return weight.dequantize() if isinstance(weight, PackedWeight) else weight.float()

    def bias(self, module: str) -> Tensor | None:
        location = self.locations[module]
        return self.tensor(location.bias, location.bias_part).contiguous() if location.bias else None
