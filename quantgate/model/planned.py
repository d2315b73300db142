"""A checkpoint that is not made yet: the names, dtypes and shapes of its tensors, from its config alone."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch

from quantgate.checkpoint.files import CARRIED_FILES, CONFIG, SINGLE_FILE, side_files, write_json
from quantgate.checkpoint.formats.codec import FLOATS
from quantgate.checkpoint.scheme import Scheme
from quantgate.checkpoint.tensors import DTYPES, Header, TensorFiles
from quantgate.model.architecture import Architecture
from quantgate.model.served_tensors import as_served
from quantgate.model.stored import StoredModel

DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class _Headers(TensorFiles):
    def __init__(self, headers: Mapping[str, Header]) -> None:
        self.headers = dict(headers)


def planned_headers(architecture: Architecture, schemes: Mapping[str, Scheme]) -> dict[str, Header]:
    """Return those that `quantize` would write, less any MTP layers. All floats count as bf16."""
    empty = StoredModel(Path(), architecture, _Headers({}))
    empty.schemes = dict(schemes)
    tensors = {
        name: torch.empty(
            spec.shape, dtype=DTYPES["BF16" if {*FLOATS} <= {*spec.dtypes} else spec.dtypes[0]], device="meta"
        )
        for name, spec in empty.specs.items()
        if name not in architecture.ties
    }
    towers = architecture.names.saved_shapes(architecture.skeleton.towers)
    tensors |= {name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in towers.items()}
    headers, end = {}, 0
    for name, tensor in as_served(architecture, tensors).items():
        start, end = end, end + tensor.nbytes
        headers[name] = Header(SINGLE_FILE, name, DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), start, end)
    return headers


def planned_model(folder: Path, architecture: Architecture, schemes: Mapping[str, Scheme]) -> StoredModel:
    """No tensor of it can be read. `folder` has its tokenizer and processors, if there are any."""
    model = StoredModel(folder, architecture, _Headers(planned_headers(architecture, schemes)))
    model.schemes = dict(schemes)
    return model


def write_without_values(model: StoredModel, target: Path) -> Path:
    """Fill a folder with all of a planned model but the values of its tensors."""
    for path in side_files(model.folder, CARRIED_FILES):
        link = target / path.relative_to(model.folder)
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(path.absolute())
    write_json(target / CONFIG, dict(model.architecture.stored_config))
    entries = {
        header.key: {"dtype": header.dtype, "shape": header.stored_shape, "data_offsets": (header.start, header.stop)}
        for header in model.tensors.headers.values()
    }
    text = json.dumps(entries).encode()
    (target / SINGLE_FILE).write_bytes(len(text).to_bytes(8, "little") + text)
    return target
