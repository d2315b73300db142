"""Describes a checkpoint that is not made yet: the names, dtypes and shapes of its tensors."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch

from quantgate.checkpoint.files import CONFIG, SINGLE_FILE, link_files, side_files, write_json
from quantgate.checkpoint.formats.codec import FLOATS
from quantgate.checkpoint.scheme import Scheme
from quantgate.checkpoint.tensors import FILE_DTYPES, Header, TensorFiles
from quantgate.model.storage.inventory import as_served
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.spec import ModelSpec

DTYPE_NAMES = {dtype: name for name, dtype in FILE_DTYPES.items()}


class _Headers(TensorFiles):
    def __init__(self, headers: Mapping[str, Header]) -> None:
        self.headers = dict(headers)


def planned_headers(spec: ModelSpec, schemes: Mapping[str, Scheme]) -> dict[str, Header]:
    """Return the headers that `quantize` would write, less any MTP layers. All floats count as bf16."""
    empty = StoredModel(Path(), spec, _Headers({}))
    empty.schemes = dict(schemes)
    tensors = {
        name: torch.empty(
            stated.shape,
            dtype=FILE_DTYPES["BF16" if {*FLOATS} <= {*stated.dtypes} else stated.dtypes[0]],
            device="meta",
        )
        for name, stated in empty.tensor_specs.items()
        if name not in spec.ties
    }
    towers = spec.names.saved_shapes(spec.skeleton.towers)
    tensors |= {name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in towers.items()}
    headers, end = {}, 0
    for name, tensor in as_served(spec, tensors).items():
        start, end = end, end + tensor.nbytes
        headers[name] = Header(SINGLE_FILE, name, DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), start, end)
    return headers


def planned_model(folder: Path, spec: ModelSpec, schemes: Mapping[str, Scheme]) -> StoredModel:
    """Return a model whose tensors cannot be read. `folder` has its tokenizer and processors, if there are any."""
    model = StoredModel(folder, spec, _Headers(planned_headers(spec, schemes)))
    model.schemes = dict(schemes)
    return model


def write_without_values(model: StoredModel, target: Path) -> Path:
    """Fill a folder with all of a planned model but the values of its tensors."""
    link_files(model.folder, target, side_files(model.folder))
    write_json(target / CONFIG, dict(model.spec.stored_config))
    entries = {
        header.key: {"dtype": header.dtype, "shape": header.stored_shape, "data_offsets": (header.start, header.stop)}
        for header in model.tensors.headers.values()
    }
    text = json.dumps(entries).encode()
    (target / SINGLE_FILE).write_bytes(len(text).to_bytes(8, "little") + text)
    return target
