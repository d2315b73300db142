"""What an engine quantizes as it runs. On a card without kernels for a number, servers run it weight-only."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from quantgate.checkpoint.scheme import FP8, MXFP4, NVFP4
from quantgate.engines.shard import SERVERS
from quantgate.engines.versions import CPU
from quantgate.model.quantizers import KV_CACHE
from quantgate.model.stored import StoredModel

WITHOUT_FP8, BLACKWELL = ("sm70", "sm75", "sm80", "sm86"), ("sm100", "sm120")
# Where servers quantize activations. ROCm emulates FP4, and INT8 has no weight-only kernel to fall back to.
NATIVE_ON = {FP8: ("sm89", "sm90", *BLACKWELL, "rocm", CPU), NVFP4: (*BLACKWELL, "rocm"), MXFP4: (*BLACKWELL, "rocm")}


class Mode(NamedTuple):
    # As `Runner` takes it.
    quantizes: frozenset[str]
    # For people: the numbers that are left out of that.
    weight_only: str | None


def _runs_weight_only(number: str, engine: str, card: str) -> bool:
    return (engine, number) == ("sglang", MXFP4) or (engine in SERVERS and card not in NATIVE_ON.get(number, [card]))


def serving_modes(model: StoredModel, engines: Sequence[str], cards: Sequence[str]) -> list[Mode]:
    """Each way in which these engines and cards run it. The first quantizes most."""
    numbers = frozenset(scheme.activations.number for scheme in model.schemes.values() if scheme.activations)
    fallbacks = [
        frozenset(number for number in numbers if _runs_weight_only(number, engine, card))
        for engine, card in product(engines or ["transformers"], cards)
    ]
    cache = {KV_CACHE} if model.kv_cache else set()
    return [
        Mode((numbers - left) | cache, "+".join(sorted(left)).upper() or None)
        for left in sorted(dict.fromkeys(fallbacks), key=len)
    ]
