"""What a load rule looks at, and what it says."""

from collections.abc import Callable
from dataclasses import dataclass

from quantgate.checkpoint.scheme import PER_CHANNEL, Scheme

SERVERS = ("vllm", "sglang")


@dataclass(frozen=True, kw_only=True)
class Shard:
    """One quantized linear, as one rank holds it."""

    scheme: Scheme
    # The config's `quant_method`. That of auto-round is not the format of its tensors.
    method: str
    inputs: int
    outputs: int
    # With those that an engine joins it with.
    fused_outputs: int
    # Whether another rank's inputs follow its own, and whether another rank's or a fused linear's outputs do.
    inputs_adjoin: bool = False
    outputs_adjoin: bool = False
    routed: bool = False
    # Whether the source keeps it in a stack of experts, and whether servers are known to find it outside that.
    unstacked: bool = False
    found_unstacked: bool = False
    is_conv1d: bool = False
    # Whether transformers' code for the model touches the `weight` of a linear in its block while it loads.
    needs_weight: bool = False

    def stored_as(self, *formats: str) -> bool:
        return self.scheme.format in formats

    @property
    def grouped(self) -> bool:
        return self.scheme.group_size != PER_CHANNEL


@dataclass(frozen=True)
class Rule:
    engines: tuple[str, ...]
    applies: Callable[[Shard], bool]
    reason: str  # Formatted with the fields of the shard and its scheme.
    cure: str
    # False where the behaviour is inferred rather than read or run. Such a rule only warns.
    verified: bool = True
    # Whether padding can satisfy it.
    about_shape: bool = False
    # If it holds only where validate.hardware names one of these.
    hardware: tuple[str, ...] = ()
    # If it holds only where validate.dtypes names this one.
    dtype: str | None = None
