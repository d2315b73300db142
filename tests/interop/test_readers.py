import os
import subprocess
from pathlib import Path

import pytest
import torch

from testing.helpers import kl, our_logits, quantize, some_tokens, their_logits
from testing.real_models import MODEL
from testing.tiny_types import save_random_model

pytestmark = pytest.mark.interop
MIXED = ("modules.skip=[layers.0.mlp.down_proj]", "modules.bits=[v_proj:8]", "modules.group_size=[layers.1.mlp:64]")
CASES = {
    "gptq": ("qwen2", []),
    "gptq llama": ("llama", ["group_size=64"]),
    "gptq 8 bits": ("qwen2", ["bits=8", "group_size=128"]),
    "gptq per output": ("qwen2", ["group_size=-1"]),
    "gptq shuffled groups": ("qwen2", ["static_groups=false"]),
    "gptq asymmetric": ("qwen2", ["sym=false", "format=gptq"]),
    "gptq signed": ("qwen2", ["signed_scales=true"]),
    "gptq mixed": ("qwen2", ["format=gptq", *MIXED, "validate.engines=[vllm]"]),
    "awq skipping": ("qwen2", ["method=awq", "sym=false", "modules.skip=[layers.0.mlp.down_proj,layers.1.self_attn]"]),
    "awq": ("qwen2", ["method=awq", "sym=false"]),
    "awq symmetric": ("llama", ["method=awq"]),
    "gptq SmolLM2": (MODEL, ["method=rtn"]),
    "awq SmolLM2": (MODEL, ["method=rtn", "sym=false", "format=awq"]),
}
TOKENS = some_tokens()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    work = tmp_path_factory.mktemp("interop")
    sources = {family: save_random_model(work / family, family) for family in ("llama", "qwen2")} | {MODEL: MODEL}
    folders = {
        name: quantize(sources[family], work / "runs" / name, "validate.engines=[transformers]", *overrides).weights
        for name, (family, overrides) in CASES.items()
    }
    torch.save(torch.tensor(TOKENS), work / "tokens.pt")
    command = [
        os.environ["INTEROP_PYTHON"],
        Path(__file__).with_name("read_logits.py"),
        work / "tokens.pt",
        *folders.values(),
    ]
    subprocess.run(command, check=True, cwd=work, env=os.environ | {"GPTQMODEL_CPU_WORKERS": "2"})
    return {name: (sources[CASES[name][0]], folder) for name, folder in folders.items()}


@pytest.mark.parametrize("name", CASES)
def test_gptqmodel_computes_our_logits(runs, name):
    source, folder = runs[name]
    theirs, ours = torch.load(folder.parent / "theirs.pt"), our_logits(folder, TOKENS)
    disagreement, loss = kl(ours, theirs["logits"]), kl(their_logits(source, TOKENS), ours)
    print(f"{name}: {theirs['reader']}, KL between readers {disagreement:.1e}, from the source {loss:.1e}")
    assert theirs["reader"].startswith("gptqmodel.")
    # Their kernels work in 16 bits. A misread weight would cost more than quantization itself.
    assert disagreement < max(loss / 20, 1e-4)
