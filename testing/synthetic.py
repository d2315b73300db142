"""Random-weight models of any size, and measured runs of a recipe on them."""

import json
import resource
import shutil
import sys
from itertools import islice
from math import prod

import torch

from quantgate.checkpoint.tensors import FILE_DTYPES, save_shard, shard_name, write_index
from quantgate.commands.jobs import Job, run_jobs
from quantgate.core.device import choose_device
from quantgate.core.progress import Progress
from quantgate.model.structure.spec import ModelSpec
from quantgate.validate.probe_text import log_days

from testing.tiny_types import TINY

QWEN_72B = {
    "architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "dtype": "bfloat16", "hidden_size": 8192,
    "intermediate_size": 29568, "num_attention_heads": 64, "num_key_value_heads": 8, "num_hidden_layers": 80,
    "vocab_size": 152064, "max_position_embeddings": 32768, "rope_theta": 1e6, "eos_token_id": 2,
}  # fmt: skip
# Its text model.
GEMMA_31B = {
    "architectures": ["Gemma4ForCausalLM"], "model_type": "gemma4_text", "dtype": "bfloat16", "hidden_size": 5376,
    "intermediate_size": 21504, "num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4,
    "head_dim": 256, "global_head_dim": 512, "attention_k_eq_v": True, "num_hidden_layers": 60, "sliding_window": 1024,
    "layer_types": 10 * (5 * ["sliding_attention"] + ["full_attention"]), "hidden_size_per_layer_input": 0,
    "vocab_size": 262144, "max_position_embeddings": 262144, "final_logit_softcapping": 30.0, "eos_token_id": 2,
}  # fmt: skip
# SmolLM2's, for runs on a CPU.
VOCABULARY = 49152


def save_description(folder, config):
    """All but the weights, which is enough for `plan`."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(TINY / name, folder / name)
    return folder


def _save_random(name, shape, path):
    tensor = torch.randn(shape, device=choose_device("auto"))
    tensor = tensor.div_(10).add_(int("norm" in name)) if len(shape) == 1 else tensor.div_(shape[1] ** 0.5)
    save_shard({name: tensor.bfloat16()}, path)


def save_zeros(name, shape, path, dtype="BF16"):
    """A sparse file, which takes no disk."""
    size = FILE_DTYPES[dtype].itemsize * prod(shape)
    header = json.dumps({name: {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)


def save_model(folder, config, tokens=1 << 14, zeros=False):
    """Tensor by tensor, so that the model never exists whole, and text of at least `tokens` to calibrate on.

    Returns the overrides that such a model needs.
    """
    save_description(folder, config)
    shapes = ModelSpec(config).tensor_shapes()
    torch.manual_seed(0)
    files = [shard_name(number + 1, len(shapes)) for number in range(len(shapes))]
    for file, (name, shape) in zip(files, shapes.items(), strict=True):
        (save_zeros if zeros else _save_random)(name, shape, folder / file)
    write_index(folder, files)
    # A day of the log has more than 32 tokens.
    (text := folder.with_suffix(".txt")).write_text("".join(islice(log_days(), tokens // 32)))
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
