"""Runs where gptqmodel and optimum are installed and quantgate is not. Saves each folder's logits beside it."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


def load(folder):
    if "dynamic" in json.loads((folder / "config.json").read_text())["quantization_config"]:
        from gptqmodel import GPTQModel

        # transformers does not read these exceptions.
        return GPTQModel.load(str(folder), device="cpu", dtype=torch.float16).model
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float16, device_map="cpu", output_loading_info=True
    )
    assert not loading["missing_keys"], loading
    return model


if __name__ == "__main__":
    tokens = torch.load(sys.argv[1])
    for folder in map(Path, sys.argv[2:]):
        model = load(folder)
        reader = type(model.model.layers[1].mlp.down_proj)
        with torch.no_grad():
            logits = model(tokens[None]).logits[0].float()
        torch.save({"logits": logits, "reader": f"{reader.__module__}.{reader.__name__}"}, folder.parent / "theirs.pt")
