"""Which slice of each linear a tensor-parallel rank holds."""

from dataclasses import dataclass

from quantgate.core.collectives import AllGather, nccl_all_gather
from quantgate.core.errors import BadInput
from quantgate.model.architecture import Architecture, LinearShape


@dataclass(frozen=True)
class Rank:
    index: int = 0
    count: int = 1
    all_gather: AllGather = nccl_all_gather


ONLY_RANK = Rank()


def _share(total: int, index: int, count: int) -> range:
    return range(total * index // count, total * (index + 1) // count)


def head_ranges(heads: int, kv_heads: int, rank: Rank) -> tuple[range, range]:
    """A rank's query heads and KV heads.

    Where the numbers divide, this is the engines' split, with KV heads copied if ranks outnumber
    them. Elsewhere it is uneven, and never parts a query head from its KV head.
    """
    per_kv_head = heads // kv_heads
    if rank.count <= kv_heads:
        kv = _share(kv_heads, rank.index, rank.count)
        return range(kv.start * per_kv_head, kv.stop * per_kv_head), kv
    ranks_by_kv_head = [_share(rank.count, kv_head, kv_heads) for kv_head in range(kv_heads)]
    kv_head, holders = next(
        (kv_head, holders) for kv_head, holders in enumerate(ranks_by_kv_head) if rank.index in holders
    )
    own = _share(per_kv_head, holders.index(rank.index), len(holders))
    first = kv_head * per_kv_head
    return range(first + own.start, first + own.stop), range(kv_head, kv_head + 1)


def slice_of(architecture: Architecture, linear: LinearShape, rank: Rank) -> slice:
    """A rank's inputs of a writer, or its outputs of a reader."""
    size = linear.inputs if linear.is_writer else linear.outputs
    if linear.branch.kind == "mlp":
        part = _share(size, rank.index, rank.count)
        return slice(part.start, part.stop)
    query, kv = head_ranges(architecture.heads, architecture.kv_heads, rank)
    heads = query if size == architecture.heads * architecture.head_dim else kv
    return slice(heads.start * architecture.head_dim, heads.stop * architecture.head_dim)


def require_splittable(architecture: Architecture, tp: int) -> None:
    if tp > architecture.heads:
        raise BadInput(f"validate.tp={tp} is more ranks than the model has heads. Nearest: {architecture.heads}.")
