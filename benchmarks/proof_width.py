"""Bounds one Gaussian block of Qwen2.5-72B's widths at 4 bits, and says what 80 such blocks need for a proof.

An argument divides the widths. It exits with 1 if over a third of the bound is slack for rounding.
"""

import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import torch

from quantgate import api
from quantgate.checkpoint.tensors import save_shard, shard_name, write_index
from quantgate.core.device import choose_device
from quantgate.core.progress import Progress
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.spec import ModelSpec
from quantgate.repair.attempt import tolerated_error
from quantgate.repair.planning import PROOF_HEADROOM, shrink
from quantgate.repair.rewrites import Rewrite, Scaling, underflow_error
from quantgate.repair.settings import RepairSettings
from quantgate.validate.proof import forms
from quantgate.validate.proof.prover import prove
from quantgate.validate.settings import GateSettings

from testing.synthetic import QWEN_72B, save_description

STD, LEAST_GAIN, MOST_GAIN, MOST_SLACK = 0.02, 0.3, 3.0, 1 / 3
BLOCKS, WRITERS = QWEN_72B["num_hidden_layers"], ("self_attn.o_proj", "mlp.down_proj")
WIDTHS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


def quantized_block(work, divisor):
    """Each channel of a norm has a gain from the whole range, drawn evenly."""
    config = QWEN_72B | {key: QWEN_72B[key] // divisor for key in WIDTHS} | {"num_hidden_layers": 1, "vocab_size": 1024}
    config["intermediate_size"] -= config["intermediate_size"] % 64
    source, shapes = save_description(work / "source", config), ModelSpec(config).tensor_shapes()
    files = [shard_name(number + 1, len(shapes)) for number in range(len(shapes))]
    torch.manual_seed(0)
    for file, (name, shape) in zip(files, shapes.items(), strict=True):
        tensor = torch.empty(shape)
        tensor = tensor.uniform_(LEAST_GAIN, MOST_GAIN) if "norm" in name else tensor.normal_(std=STD)
        save_shard({name: tensor.bfloat16()}, source / file)
    write_index(source, files)
    keys = [f"model={source}", f"output={work}/run", "method=rtn", "validate.enabled=false", "validate.engines=[]"]
    return StoredModel(api.quantize("smollm2-135m-g32", keys).weights)


def added_by_block(model):
    """The most that the block adds to a channel of the residual stream."""
    bounds = prove(model, GateSettings(), choose_device("auto"), Progress(visible=False))
    return float(sum(bounds.channels[f"model.layers.0.{name}", "output"] for name in WRITERS).max())


@torch.no_grad()
def main(divisor):
    with tempfile.TemporaryDirectory() as work:
        model, started = quantized_block(Path(work), divisor), time.monotonic()
        bound, seconds = added_by_block(model), time.monotonic() - started
        with patch.multiple(forms, RELATIVE_SLACK=0.0, ABSOLUTE_SLACK=0.0, TERM_SLACK=0.0):
            slack = 1 - added_by_block(model) / bound
        print(f"Width {model.spec.hidden_size:,}: a block adds {bound:,.0f}, {slack:.1%} of it slack ({seconds:.0f} s)")
        # Each of a block's two residual sums is rounded.
        total = float(forms.rounded(torch.tensor(BLOCKS * bound), 2 * BLOCKS))
        factor, tolerated = shrink(total, PROOF_HEADROOM), tolerated_error(RepairSettings().max_kl)
        print(f"{BLOCKS} such blocks stay within {total:,.0f}, and need a scale of 1/{1 / float(factor):.0f}")
        scalings = [Scaling(f"model.layers.0.{name}", "outputs", factor) for name in WRITERS]
        scalings.append(Scaling(model.spec.embedding, "outputs", factor))
        rewrite = Rewrite(kind="residual", description="", scalings=scalings, quietest=STD * float(factor))
        for flushes, where in ((False, "subnormals are kept"), (True, "they are flushed")):
            error = underflow_error(model, rewrite, flushes)
            verdict = "within reach" if error <= tolerated else "out of reach"
            print(f"Where {where}, that adds an error of {error:.2g}, and {tolerated:.2g} is allowed: {verdict}")
    return int(slack > MOST_SLACK)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 1))
