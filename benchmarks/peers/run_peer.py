"""Runs one peer on the standard job, in the peer's own environment: JOB SOURCE TOKENS OUTPUT."""

import json
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

BITS, GROUP_SIZE = 4, 32
# Its default of 200 steps of 8 samples would take hours on a core.
AUTO_ROUND_STEPS, AUTO_ROUND_BATCH = 50, 2
# It counts a zero point for each group, which symmetric weights do not need.
AUTO_SCHEME_BITS = BITS + (16 + BITS) / GROUP_SIZE


def llmcompressor(source, tokens, output, observer=None, scheme=None, solves=True, smooths=False):
    import torch
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

    weights = {"num_bits": BITS, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP_SIZE}
    group = preset_name_to_scheme(scheme, []).model_dump(exclude_unset=True) if scheme else {"weights": weights}
    group |= {"targets": ["Linear"], "weights": group["weights"] | ({"observer": observer} if observer else {})}
    ignore = ["lm_head", "re:.*vision.*", "re:.*connector.*"]
    rounding = (GPTQModifier if solves else QuantizationModifier)(config_groups={"group_0": group}, ignore=ignore)
    # A CPU multiplies far faster in fp32 than in the model's own bf16.
    has_tower = hasattr(AutoConfig.from_pretrained(source), "vision_config")
    model = (AutoModelForImageTextToText if has_tower else AutoModelForCausalLM).from_pretrained(
        source, dtype=torch.float32
    )
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(source),
        dataset=Dataset.from_dict({"input_ids": tokens, "attention_mask": [[1] * len(row) for row in tokens]}),
        recipe=[SmoothQuantModifier(smoothing_strength=0.8), rounding] if smooths else rounding,
        max_seq_length=len(tokens[0]),
        num_calibration_samples=len(tokens),
    )
    model.save_pretrained(output, save_compressed=True)
    AutoTokenizer.from_pretrained(source).save_pretrained(output)


def gptqmodel(source, tokens, output, best=False):
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"
    import torch
    from gptqmodel import GPTQModel, QuantizeConfig
    from gptqmodel.quantization.config import GPTAQConfig

    extras = {"mse": 2.0, "gptaq": GPTAQConfig(alpha=0.25, device="auto")} if best else {}
    config = QuantizeConfig(bits=BITS, group_size=GROUP_SIZE, sym=True, **extras)
    model = GPTQModel.load(source, config, dtype=torch.float32)
    model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in tokens], batch_size=1)
    model.save(output)


def auto_round(
    source,
    tokens,
    output,
    steps=AUTO_ROUND_STEPS,
    format="auto_gptq",
    group_size=GROUP_SIZE,
    scheme="W4A16",
    dataset=None,
):
    import torch
    from auto_round import AutoRound
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoRound(
        AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
        tokenizer=AutoTokenizer.from_pretrained(source),
        scheme=scheme,
        group_size=group_size,
        dataset=dataset or [torch.tensor([row]) for row in tokens],
        nsamples=len(tokens),
        seqlen=len(tokens[0]),
        iters=steps,
        batch_size=AUTO_ROUND_BATCH,
        amp=False,
    ).quantize_and_save(f"{output}-export", format=format)
    next(Path(f"{output}-export").rglob("config.json")).parent.rename(output)


def auto_scheme(source, tokens, output):
    """Its own choice of bits and groups, at the size of the standard job. Fused linears share a scheme, as in ours."""
    from auto_round import AutoScheme
    from auto_round.schemes import preset_name_to_scheme
    from transformers import AutoTokenizer

    options = [
        replace(preset_name_to_scheme(f"W{bits}A16"), group_size=size) for bits in (3, 4, 5, 6, 8) for size in (32, 64)
    ]
    fused = [["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]]
    scheme = AutoScheme(AUTO_SCHEME_BITS, options, fused, nsamples=16, seqlen=256, low_cpu_mem_usage=False)
    # It takes only a file of texts, and drops one that tokenizes too short. So each window gets a tail, which it cuts.
    texts = AutoTokenizer.from_pretrained(source).batch_decode([row + row[:16] for row in tokens])
    (file := Path(f"{output}-texts.json")).write_text(json.dumps(texts))
    auto_round(source, tokens, output, format="auto_round", group_size=None, scheme=scheme, dataset=str(file))


JOBS = {
    "llmcompressor": llmcompressor,
    "llmcompressor-mse": partial(llmcompressor, observer="mse"),
    **{
        f"llmcompressor-{scheme}": partial(llmcompressor, scheme=scheme, solves=False)
        for scheme in ("FP8_DYNAMIC", "NVFP4A16", "NVFP4", "W8A8")
    },
    "llmcompressor-FP8_DYNAMIC-gptq": partial(llmcompressor, scheme="FP8_DYNAMIC"),
    "llmcompressor-NVFP4A16-gptq": partial(llmcompressor, scheme="NVFP4A16", observer="nvfp4_expanded_imatrix"),
    "llmcompressor-NVFP4-gptq": partial(llmcompressor, scheme="NVFP4", observer="nvfp4_expanded_imatrix"),
    "llmcompressor-W8A8-gptq": partial(llmcompressor, scheme="W8A8", smooths=True),
    "gptqmodel": gptqmodel,
    "gptqmodel-mse-gptaq": partial(gptqmodel, best=True),
    "auto-round": auto_round,
    "auto-scheme": auto_scheme,
    # Its default scheme and files, for the gate to judge.
    "auto-round-export": partial(auto_round, steps=10, format="auto_round", group_size=None),
}

if __name__ == "__main__":
    job, source, tokens, output = sys.argv[1:]
    JOBS[job](source, json.loads(Path(tokens).read_text()), output)
