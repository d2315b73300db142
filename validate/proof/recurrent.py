"""Bounds the recurrences of DeltaNet and Mamba-2, in the place of the functions with which transformers runs them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from quantgate.validate.proof.forms import Unbounded, rounded
from quantgate.validate.proof.values import Bounded, size_of

# Gets what kernels keep of a recurrence in 16 bits.
OnState = Callable[[Bounded], None]
# Of the normalized queries and keys, the step size, the state's copy and the output.
ROUNDINGS = 8


def bound_delta_rule(
    context: int, on_state: OnState, query: Tensor, key: Tensor, value: Tensor, *, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """Bound the gated delta rule over `context` tokens. Each is [batch, tokens, heads, size].

    With keys and steps of at most 1, a token adds at most v² to the squared length of a state's column.
    """
    if not (options.get("use_qk_l2norm_in_kernel") and (size_of(beta) <= rounded(torch.ones(()), 2)).all()):
        raise Unbounded("its delta rule is of an unknown form")
    column = rounded(size_of(value) * context**0.5, ROUNDINGS)
    # The correction that a token makes is its value less what the state gives for its key.
    on_state(Bounded.of(column + size_of(value), (query, key, value, beta)))
    return Bounded.of(column / query.shape[-1] ** 0.5), None


def bound_selective_scan(
    on_state: OnState,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    **options: Any,
) -> Tensor:
    """Bound Mamba-2's scan. `x` is [batch, tokens, heads, size], and `B` and `C` have groups in the place of heads.

    The steps, each decayed by those after it, add up to the most if each is the largest, as a geometric series.
    """
    if not (options.get("dt_softplus") and options.get("z") is None and (A < 0).all()):
        raise Unbounded("its scan is of an unknown form")
    step = softplus(size_of(dt) + options["dt_bias"]).clamp(min=options["dt_limit"][0])
    reach = rounded(step / -(A * step).expm1(), ROUNDINGS)[..., None]
    written, read = (size_of(part).repeat_interleave(len(A) // part.shape[2], dim=2) for part in (B, C))
    overlap = torch.linalg.vecdot(written, read)[..., None]
    state = reach * written.amax(-1, keepdim=True) * size_of(x)
    on_state(Bounded.of(state.maximum(reach * overlap), (x, dt, B, C)))
    return Bounded.of(rounded((reach * overlap + options["D"].abs()[:, None]) * size_of(x), 2))


@contextmanager
def replacing_loops(code: ModuleType, context: int, on_state: OnState) -> Iterator[None]:
    """Replace, for bounded inputs, those functions of a model's code that work on all tokens at once."""

    def call(rule: Callable[..., Any], original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return (rule if isinstance(args[0], Bounded) else original)(*args, **options)

    rules: dict[str, Callable[..., Any]] = {
        "torch_chunk_gated_delta_rule": partial(bound_delta_rule, context, on_state),
        "mamba2_chunk_scan": partial(bound_selective_scan, on_state),
        # Sparse attention's. It only moves the keys of padding out of the way.
        "prepare_indexer_keys": lambda keys, *args, **options: keys,
    }
    originals = {name: vars(code)[name] for name in rules if name in vars(code)}
    vars(code).update({name: partial(call, rules[name], original) for name, original in originals.items()})
    try:
        yield
    finally:
        vars(code).update(originals)
