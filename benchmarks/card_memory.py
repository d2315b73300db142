"""Counts on the stand-in for CUDA whether large recipes fit their cards, at the true widths, beside what `plan` says.

The solver's memory follows one block, so it runs on two. The gate's cells keep as many blocks as fit, so they run on
all, with hollow weights and answers of three tokens.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

from quantgate import api
from quantgate.checkpoint.tensors import save_shard, shard_name, write_index
from quantgate.commands.estimates import CONTEXT_BYTES
from quantgate.config.compose import load_recipe
from quantgate.core.cards import CARDS
from quantgate.evaluate.decoding import generate
from quantgate.model.run.residency import cache_bytes
from quantgate.model.run.stores import HOST_SHARE
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.spec import ModelSpec
from quantgate.quantize.plan import plan_schemes
from quantgate.validate.cost import probe_lengths
from quantgate.validate.probes import Probe
from quantgate.validate.run.tp_launcher import run_ranks
from quantgate.validate.run.tp_worker import TpJob

from testing import fake_cuda
from testing.synthetic import GEMMA_31B, QWEN_72B, save_description, save_model, save_zeros

JOBS = {"qwen72b-g32": (QWEN_72B, "l4"), "gemma4-31b-g128": (GEMMA_31B, "h100")}
TOKENS, GPU = 256 * 2048, torch.device("cuda", 0)


def solver_peak(recipe, config, work):
    from testing.counting import counted_run

    two = {"num_hidden_layers": 2} | {key: value[-2:] for key, value in config.items() if key == "layer_types"}
    keys = save_model(work / "two", config | two, TOKENS, zeros=True)
    # Hollow activations take no RAM, however little this machine has.
    with patch("quantgate.commands.plan.Needs.shortages", return_value=[]), patch.dict(HOST_SHARE, cuda=1e6):
        result, _ = counted_run(recipe, [*keys, f"output={work}/run", "save_minutes=1000", "validate.enabled=false"])
    return result.report.quantization["peak_gpu_bytes"]


def save_hollow_checkpoint(folder, config):
    save_shard({}, save_description(folder, config) / "model.safetensors")
    specs = {name: spec for name, spec in StoredModel(folder).tensor_specs.items() if spec.required}
    (folder / "model.safetensors").unlink()
    files = [shard_name(number + 1, len(specs)) for number in range(len(specs))]
    for file, (name, spec) in zip(files, specs.items(), strict=True):
        if name.endswith("weight_shape"):
            outputs, words = specs[name.replace("weight_shape", "weight_packed")].shape
            save_shard({name: torch.tensor([outputs, 8 * words])}, folder / file)
        else:
            save_zeros(name, spec.shape, folder / file, "I32" if name.endswith("packed") else "BF16")
    write_index(folder, files)


def cell_peaks(recipe, config, work):
    from testing.fake_cuda.card import card

    settings = load_recipe(recipe, ["format=compressed-tensors"])
    described = {
        "quantization_config": plan_schemes(settings, ModelSpec(config)).quantization_config(ModelSpec(config))
    }
    save_hollow_checkpoint(folder := work / "checkpoint", config | described)
    lengths = probe_lengths(config["max_position_embeddings"], settings.validate)
    probes = [Probe(name="", kind="long", tokens=(3,) * length, answer_tokens=3) for length in lengths]
    card.peak = card.live
    with torch.no_grad():
        generate(StoredModel(folder), probes, frozenset(), torch.float16, GPU, cache_bytes(GPU, None))
    job = TpJob(folder, probes, frozenset(), {"fp16": work / "cell"}, 2, "cuda", 1, cache_bytes(GPU, None, 2))
    return {"TP=1": card.peak, "TP=2": run_ranks([job], 3600, lambda amount: None) + 2 * CONTEXT_BYTES}


def main(arguments):
    if arguments[:1] == ["--count"]:
        recipe, work = arguments[1], Path(arguments[2])
        config = JOBS[recipe][0]
        peaks = cell_peaks(recipe, config, work) | {"quantizing": solver_peak(recipe, config, work)}
        (work / "peaks.json").write_text(json.dumps(peaks))
        return 0
    Path("outputs").mkdir(exist_ok=True)
    fits = []
    for recipe in arguments or JOBS:
        config, name = JOBS[recipe]
        with tempfile.TemporaryDirectory(dir="outputs") as work:
            environment = fake_cuda.environment(hollow=True, card_bytes=CARDS[name].gib << 30)
            subprocess.run([sys.executable, __file__, "--count", recipe, work], env=environment, check=True)
            peaks = json.loads(Path(work, "peaks.json").read_text())
            plan = api.plan(recipe, [f"model={save_description(Path(work, 'whole'), config)}", f"device={name}"])
        counted = ", ".join(f"{stage} {size / 2**30:.1f}" for stage, size in peaks.items())
        print(f"{recipe} on {CARDS[name].gib} GiB: {counted}; `plan` says {plan.gpu_bytes / 2**30:.1f}", flush=True)
        fits.append(max(peaks.values()) <= CARDS[name].gib << 30 or bool(plan.shortages))
    return int(not all(fits))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
