"""Times the writing of a repair against copying the same checkpoint, on random weights of over 2 GB.

Both end with the data on the disk. The residual rewrite and padding each touch every shard.
"""

import json
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch

from quantgate.checkpoint.tensors import save_shard, shard_name, write_index
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.spec import ModelSpec
from quantgate.repair.rewrites import Rewrite, Scaling, underflow_error
from quantgate.repair.writing import write_repaired

CONFIG = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 11008, "vocab_size": 8192}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
REPEATS = 3


def make(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    spec = ModelSpec(config)
    files, kind = (
        [shard_name(number + 1, spec.num_layers + 1) for number in range(spec.num_layers + 1)],
        torch.bfloat16,
    )
    block = {}
    for linear in spec.layouts[0].linears.values():
        inputs, outputs = linear.inputs, linear.outputs
        if "quantization_config" in config:
            block[f"{linear.name}.qweight"] = torch.randint(2**31, (inputs // 8, outputs), dtype=torch.int32)
            block[f"{linear.name}.qzeros"] = torch.full((inputs // 128, outputs // 8), 0x77777777, dtype=torch.int32)
            block[f"{linear.name}.scales"] = torch.rand(inputs // 128, outputs).half() / 100
        else:
            block[f"{linear.name}.weight"] = torch.randn(outputs, inputs, dtype=kind) / 50
    block |= {name: torch.ones(held.shape, dtype=kind) for name, held in spec.layouts[0].tensors.items()}
    for index in range(spec.num_layers):
        save_shard(
            {f"{spec.block_name(index)}.{name}": tensor for name, tensor in block.items()},
            folder / files[index],
        )
    outer = {
        name: torch.randn(shape, dtype=kind) for name, shape in spec.tensor_shapes().items() if ".layers." not in name
    }
    save_shard(outer, folder / files[-1])
    write_index(folder, files)
    return sum((folder / name).stat().st_size for name in files)


def repair(source, target, sizes):
    model = StoredModel(source)
    writers = [name for name, linear in model.spec.linears() if linear.writes]
    scalings = [Scaling(name, "outputs", torch.tensor(1 / 8)) for name in ("model.embed_tokens", *writers)]
    rewrite = Rewrite(kind="residual", description="", scalings=scalings)
    underflow_error(model, rewrite)
    target.mkdir()
    write_repaired(model, [rewrite], sizes, dict(model.spec.stored_config), target, lambda shards: None)


def seconds(action, source, target, *arguments):
    os.sync()
    started = time.monotonic()
    action(source, target, *arguments)
    os.sync()
    elapsed = time.monotonic() - started
    shutil.rmtree(target)
    return elapsed


def main():
    for name, config in (
        ("GPTQ", {"num_hidden_layers": 20, "quantization_config": GPTQ}),
        ("bf16", {"num_hidden_layers": 5}),
    ):
        with tempfile.TemporaryDirectory() as work:
            source, target = Path(work, "source"), Path(work, "target")
            size = make(source, CONFIG | config)
            jobs = [(shutil.copytree,), (repair, {}), (repair, {"intermediate_size": 11264})]
            rounds = [[seconds(action, source, target, *more) for action, *more in jobs] for _ in range(REPEATS)]
            copy, rescale, pad = map(statistics.median, zip(*rounds, strict=True))
            ratios = f"rescale {rescale / copy:.1f}×; rescale and pad {pad / copy:.1f}×"
            print(f"{name}, {size / 1e9:.1f} GB: copy {copy:.1f} s; {ratios}")


if __name__ == "__main__":
    main()
