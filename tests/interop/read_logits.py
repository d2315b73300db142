"""Runs where gptqmodel and optimum are installed and quantgate is not. Saves each folder's logits beside it."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

if __name__ == "__main__":
    tokens = torch.load(sys.argv[1])
    for folder in map(Path, sys.argv[2:]):
        model, loading = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float16, device_map="cpu", output_loading_info=True
        )
        assert not loading["missing_keys"], loading
        reader = type(model.model.layers[0].mlp.down_proj)
        with torch.no_grad():
            logits = model(tokens[None]).logits[0].float()
        torch.save({"logits": logits, "reader": f"{reader.__module__}.{reader.__name__}"}, folder.parent / "theirs.pt")
