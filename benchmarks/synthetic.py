"""Random-weight Qwen2 models of any size, and measured runs of a recipe on them."""

import json
import resource
import shutil
import sys
from itertools import islice

import torch
from huggingface_hub import snapshot_download

from quantgate.checkpoint.tensors import save_shard, shard_name, write_index
from quantgate.jobs import Job, run_jobs
from quantgate.model.architecture import Architecture
from quantgate.progress import Progress
from quantgate.validate.probe_text import log_days

from zoo import MODEL

QWEN_72B = {
    "architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "dtype": "bfloat16", "hidden_size": 8192,
    "intermediate_size": 29568, "num_attention_heads": 64, "num_key_value_heads": 8, "num_hidden_layers": 80,
    "vocab_size": 152064, "max_position_embeddings": 32768, "rope_theta": 1e6, "eos_token_id": 2,
}  # fmt: skip
# That of the tokenizer that these models borrow.
VOCABULARY = 49152


def save_description(folder, config):
    """All but the weights, which is enough for `plan`."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = snapshot_download(MODEL, allow_patterns="tokenizer*.json")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(f"{tokenizer}/{name}", folder / name)
    return folder


def save_model(folder, config):
    """Tensor by tensor, so that the model never exists whole. Returns the overrides that such a model needs."""
    save_description(folder, config)
    model, generator = Architecture(config), torch.Generator().manual_seed(0)
    shapes = {f"{name}.weight": (linear.outputs, linear.inputs) for name, linear in model.linears()}
    shapes |= model.outer_tensors() | model.small_tensors()
    files = [shard_name(number + 1, len(shapes)) for number in range(len(shapes))]
    for file, (name, shape) in zip(files, shapes.items(), strict=True):
        tensor = torch.randn(shape, generator=generator)
        tensor = tensor.div_(10).add_(int("norm" in name)) if len(shape) == 1 else tensor.div_(shape[1] ** 0.5)
        save_shard({name: tensor.bfloat16()}, folder / file)
    write_index(folder, files)
    (text := folder.with_suffix(".txt")).write_text("".join(islice(log_days(), 400)))
    return [f"model={folder}", f"calibration.data={text}", "validate.language=false"]


def measured(arguments, folder):
    """The command's report, and its seconds, CPU seconds and peak GiB, summed over its processes."""

    def cpu_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = cpu_seconds()
    (outcome,) = run_jobs([Job(folder.name, tuple(arguments), folder)], [], folder, Progress(visible=True))
    if outcome.exit_code:
        sys.exit(f"Exit code {outcome.exit_code}:\n{(folder / 'job.log').read_text()[-3000:]}")
    return outcome.report, outcome.usage | {"cpu": cpu_seconds() - before}
