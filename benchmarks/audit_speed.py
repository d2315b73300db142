"""Times the audit against a source, on a mixture of 3,000 tensors in one file, and on one ten times as deep."""

import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from quantgate.checkpoint.locate import Location
from quantgate.core.device import choose_device
from quantgate.core.progress import Progress
from quantgate.model.storage.source import open_source
from quantgate.model.structure.spec import ModelSpec
from quantgate.report.schema import Report
from quantgate.validate.audit import Audit
from quantgate.validate.run.cells import RunContext
from quantgate.validate.settings import GateSettings

from testing.editing import copy_model, load_tensors, write_gptq
from testing.synthetic import save_description

MIXTURE = {
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "dtype": "bfloat16", "hidden_size": 32,
    "moe_intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16,
    "num_experts": 128, "num_experts_per_tok": 2, "vocab_size": 1024, "eos_token_id": 2,
}  # fmt: skip
DEPTHS, MOST_GROWTH = (2, 20), 12


def save_mixture(folder, depth):
    config = MIXTURE | {"num_hidden_layers": depth}
    shapes = ModelSpec(config).tensor_shapes()
    save_file(
        {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()},
        save_description(folder, config) / "model.safetensors",
    )
    return folder


def audit_seconds(work, depth):
    source = save_mixture(work / f"source{depth}", depth)
    write_gptq(checkpoint := copy_model(source, work / f"checkpoint{depth}"))
    context = RunContext(choose_device("auto"), Progress(visible=False), work, None)
    started = time.monotonic()
    location, settings = Location(checkpoint.name, checkpoint), GateSettings(tp=[1], engines=[])
    audit = Audit(location, open_source(source), settings, context, report := Report())
    with torch.no_grad():
        findings = audit.headers() + audit.values() + audit.weights()
    assert audit.subject and len(report.modules) > 3 * MIXTURE["num_experts"] * depth, findings
    assert all(finding.severity == "warn" for finding in findings), findings
    return len(load_tensors(checkpoint)), time.monotonic() - started


def main():
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as work:
        # The first pays for the imports.
        _, few, many = (audit_seconds(Path(work), depth) for depth in (1, *DEPTHS))
    for tensors, seconds in (few, many):
        print(f"{tensors:,} tensors: {seconds:.1f} s")
    print(f"{many[0] / few[0]:.1f} times the tensors take {many[1] / few[1]:.1f} times as long (limit {MOST_GROWTH})")
    return int(many[1] > MOST_GROWTH * few[1])


if __name__ == "__main__":
    sys.exit(main())
