"""Counts the bytes of the files that a plan will give, headers included. The count is never too low."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import chain
from math import prod

from quantgate.checkpoint.formats import CACHE_SUFFIXES, CODECS
from quantgate.checkpoint.formats.codec import FLOATS
from quantgate.checkpoint.scheme import Scheme
from quantgate.checkpoint.tensors import FILE_DTYPES
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.layout import WeightLocation
from quantgate.model.structure.spec import ModelSpec
from quantgate.quantize.plan import SchemePlan

# At most what a header says of one tensor besides its name, and what each file has besides its tensors.
ENTRY_BYTES, FILE_BYTES = 104, 56


def _stored(name: str, values: int, itemsize: int) -> int:
    return len(name) + ENTRY_BYTES + values * itemsize


class FileSizes:
    """Without the `source`'s own files, all floats count as 16 bits and any MTP layers are left out."""

    def __init__(self, spec: ModelSpec, plan: SchemePlan, source: StoredModel | None = None) -> None:
        self.spec, self._plan, self._source, self._dense = spec, plan, source, spec.dense_locations()
        self._dense[spec.embedding] = spec.embedding_location
        self._locations: dict[str, WeightLocation] = self._dense | {
            name: linear.location.within(name[: -len(linear.name) - 1]) for name, linear in spec.linears()
        }

    def _itemsize(self, name: str) -> int:
        return self._source_itemsizes.get(name, 2)

    @cached_property
    def _source_itemsizes(self) -> dict[str, int]:
        if not (source := self._source):
            return {}
        names = (*chain(*source.block_tensors.values()), *source.inventory.untouched)
        sizes = {name: self._plan.stored_dtype(source, name).itemsize for name in names}
        # A source may keep its experts in other tensors than are written.
        return sizes | {self._dense[name].weight: sizes.get(old.weight, 2) for name, old in source.locations.items()}

    def weights(self, modules: Iterable[str]) -> int:
        return sum(
            prod(shape)
            for shape in {self._locations[name].module: self._locations[name].shape for name in modules}.values()
        )

    def packed(self, modules: Iterable[str], scheme: Scheme) -> int:
        """Return the bytes of these modules in a scheme. All that share a tensor in the files must be among them."""
        size = 0
        for stored, name in {self._locations[name].module: name for name in modules}.items():
            location, floats = self._locations[name], self._itemsize(self._dense[name].weight)
            for suffix, tensor in CODECS[scheme.format].specs(scheme, *location.shape[::-1]).items():
                itemsize = floats if tensor.dtypes[:3] == FLOATS else FILE_DTYPES[tensor.dtypes[0]].itemsize
                size += _stored(f"{stored}.{suffix}", prod(tensor.shape), itemsize)
            # A stack's biases are taken apart with it.
            size += _stored(location.bias, 0, 0) if location.bias and location.bias != self._dense[name].bias else 0
        return size

    def total(self, schemes: Mapping[str, Scheme]) -> int:
        spec, source = self.spec, self._source
        shapes = spec.tensor_shapes()
        if source:
            others = (*source.block_tensors[None], *source.inventory.untouched)
            shapes |= {name: source.tensors.headers[name].shape for name in others}
        else:
            shapes |= spec.names.saved_shapes(spec.skeleton.towers)
        if self._plan.has_kv_cache:
            # They are in fp32 at most.
            shapes |= {f"{name}.{suffix}": (2,) for name in spec.attentions for suffix in CACHE_SUFFIXES}
        gone = {self._dense[name].weight for name in schemes}
        dense = (_stored(name, prod(shape), self._itemsize(name)) for name, shape in shapes.items() if name not in gone)
        packed = (self.packed([name for name in schemes if schemes[name] == one], one) for one in set(schemes.values()))
        return sum(dense) + sum(packed) + FILE_BYTES * (spec.num_layers + 1)
