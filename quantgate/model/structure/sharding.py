"""Says which slice of each linear a tensor-parallel rank holds."""

from dataclasses import dataclass

from quantgate.core.distributed import AllGather, nccl_all_gather
from quantgate.core.errors import BadInput
from quantgate.model.structure.layout import LinearShape
from quantgate.model.structure.spec import ModelSpec


@dataclass(frozen=True)
class Rank:
    index: int = 0
    count: int = 1
    all_gather: AllGather = nccl_all_gather


ONLY_RANK = Rank()


def _share(total: int, index: int, count: int) -> range:
    return range(total * index // count, total * (index + 1) // count)


def head_ranges(heads: int, kv_heads: int, rank: Rank) -> tuple[range, range]:
    """Return a rank's query heads and KV heads.

    Where the numbers divide, this is the engines' split, with KV heads copied if ranks outnumber
    them. Elsewhere it is uneven, and never parts a query head from its KV head.
    """
    per_kv_head = heads // kv_heads
    if rank.count <= kv_heads:
        kv = _share(kv_heads, rank.index, rank.count)
        return range(kv.start * per_kv_head, kv.stop * per_kv_head), kv
    holders = [_share(rank.count, kv_head, kv_heads) for kv_head in range(kv_heads)]
    kv_head = next(kv_head for kv_head in range(kv_heads) if rank.index in holders[kv_head])
    queries = _share(per_kv_head, holders[kv_head].index(rank.index), len(holders[kv_head]))
    first = kv_head * per_kv_head
    return range(first + queries.start, first + queries.stop), range(kv_head, kv_head + 1)


def slice_of(linear: LinearShape, rank: Rank) -> slice:
    """Return a rank's inputs of a rowwise linear, or its outputs of any other."""
    size = linear.inputs if linear.split == "rowwise" else linear.outputs
    if not linear.split:
        return slice(0, size)
    if not linear.heads:
        part = _share(size, rank.index, rank.count)
        return slice(part.start, part.stop)
    query, kv = head_ranges(linear.heads.query, linear.heads.kv, rank)
    heads, step = (kv, size // linear.heads.kv) if linear.by_kv_heads else (query, size // linear.heads.query)
    return slice(heads.start * step, heads.stop * step)


def require_splittable(spec: ModelSpec, tp: int) -> None:
    layouts = dict.fromkeys(spec.layouts)
    rowwise = [linear for layout in layouts for linear in layout.linears.values() if linear.split == "rowwise"]
    if tp > 1 and not rowwise:
        raise BadInput(f"No linear of this model can be split, so validate.tp={tp} gets no verdict. Nearest: 1.")
    most = min((linear.heads.query if linear.heads else linear.inputs for linear in rowwise), default=1)
    if tp > most:
        raise BadInput(f"validate.tp={tp} is more ranks than the model has heads. Nearest: {most}.")
