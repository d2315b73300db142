"""Edits model folders with json, numpy and safetensors alone, so that no quantgate code shapes a fault."""

import json
import re
import shutil
from contextlib import contextmanager

import numpy as np
import torch
from safetensors.torch import load_file, save_file

INDEX = "model.safetensors.index.json"


def copy_model(source, target):
    target.mkdir(parents=True)
    for path in source.iterdir():
        if path.is_file():
            shutil.copyfile(path, target / path.name)
    return target


def load_tensors(folder):
    return {
        name: tensor.clone()
        for path in sorted(folder.glob("*.safetensors"))
        for name, tensor in load_file(path).items()
    }


@contextmanager
def edit_tensors(folder):
    """Yield all tensors, and write them back as one file."""
    tensors = load_tensors(folder)
    yield tensors
    for path in [*folder.glob("*.safetensors"), *folder.glob(INDEX)]:
        path.unlink()
    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(copies, folder / "model.safetensors", metadata={"format": "pt"})


@contextmanager
def edit_json(folder, name="config.json"):
    content = json.loads((folder / name).read_text())
    yield content
    (folder / name).write_text(json.dumps(content))


def bit_stream(codes, bits):
    """[rows, columns] to int32 words down each column, the first code in the lowest bits."""
    planes = (codes.numpy().astype(np.uint8).T[..., None] >> np.arange(bits, dtype=np.uint8)) & 1
    stream = planes.reshape(len(planes), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view("<i4").T.copy())


def write_gptq(folder, bits=4, group_size=32, sym=True, v2=False, shuffle=False):
    """Round a dense folder to GPTQ files in place. Returns the float64 weights that they stand for."""
    generator, top, meant = torch.Generator().manual_seed(0), 2**bits - 1, {}
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            weight, module = tensors.pop(name).T.float(), name.removesuffix(".weight")
            groups = torch.arange(len(weight)) // (group_size if group_size > 0 else len(weight))
            groups = groups[torch.randperm(len(weight), generator=generator)] if shuffle else groups
            members = [weight[groups == group] for group in groups.unique()]
            low = torch.stack([part.amin(0) for part in members]).clamp(max=0)
            high = torch.stack([part.amax(0) for part in members]).clamp(min=0)
            scales = ((2 * torch.maximum(-low, high) if sym else high - low) / top).clamp(min=1e-7).half()
            zeros = torch.full_like(low, 2 ** (bits - 1)) if sym else (-low / scales).round().clamp(1, top)
            codes = ((weight / scales[groups]).round() + zeros[groups]).clamp(0, top)
            meant[module] = (codes - zeros[groups]).double() * scales[groups].double()
            tensors[f"{module}.qweight"] = bit_stream(codes, bits)
            tensors[f"{module}.qzeros"] = bit_stream((zeros - (0 if v2 else 1)).T, bits).T
            tensors[f"{module}.scales"], tensors[f"{module}.g_idx"] = scales, groups.int()
    with edit_json(folder) as config:
        config["quantization_config"] = {
            "quant_method": "gptq",
            "checkpoint_format": "gptq_v2" if v2 else "gptq",
            "bits": bits,
            "group_size": group_size,
            "sym": sym,
            "desc_act": shuffle,
        }
    return meant


def scale_residual(folder, factor):
    """The same function in exact arithmetic, with a residual stream `factor` times as large."""
    with edit_json(folder) as config, edit_tensors(folder) as tensors:
        config["rms_norm_eps"] *= factor**2
        for name, tensor in tensors.items():
            if "embed_tokens" in name or "o_proj" in name or "down_proj" in name:
                tensor *= factor
        if config["tie_word_embeddings"]:
            tensors["model.norm.weight"] /= factor


def write_fp8(folder, strategy, input_peaks=None):
    """Round a dense folder to the `fp8` format in place, by "block" or "tensor". Returns the weights that are meant.

    With `input_peaks`, by module, activations get static scales.
    """
    meant = {}
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            weight, module = tensors[name].float(), name.removesuffix(".weight")
            size = (128, 128) if strategy == "block" else weight.shape
            scales = torch.nn.functional.max_pool2d(weight.abs()[None], size, ceil_mode=True)[0].clamp(min=1e-9) / 448
            spread = torch.kron(scales, torch.ones(size))[: len(weight), : weight.shape[1]]
            tensors[name] = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
            meant[module] = (tensors[name].float() * spread).T
            if strategy == "block":
                tensors[f"{module}.weight_scale_inv"] = scales
            else:
                tensors[f"{module}.weight_scale"] = scales.reshape(())
            if input_peaks is not None:
                tensors[f"{module}.input_scale"] = torch.tensor(input_peaks[module] / 448)
        routers = [name.removesuffix(".weight") for name in tensors if name.endswith(".gate.weight")]
    with edit_json(folder) as config:
        described = {"quant_method": "fp8", "activation_scheme": "dynamic" if input_peaks is None else "static"}
        described |= {"modules_to_not_convert": routers} if routers else {}
        config["quantization_config"] = described | ({"weight_block_size": [128, 128]} if strategy == "block" else {})
    return meant


def heat(folder, factor):
    """Enlarge the residual stream of one of `CURRENT_TYPES`, and all that writes to it."""
    projectors = r"(merger|merger_list\.\d)\.linear_fc2|mm_input_projection|embedding_projection|projector\.linear_2"
    with edit_tensors(folder) as tensors, edit_json(folder) as config:
        model_type, text = config["model_type"], config.get("text_config", config)
        writers = r"embed(_token|ding)s\.|o_proj|out_proj|down_proj|\.w2\.|per_layer_projection\.|post_per_layer"
        if model_type in ("gemma3", "qwen3_vl", "qwen3_vl_moe", "minimax_m2"):
            writers += "|[qk]_proj"
        writers += {"gemma4": "|[qkv]_proj|post_"}.get(model_type, "")
        writers += r"|[012]\.self_attn\.[qk]_proj" * ("llama4" in model_type)
        projectors += r"|projector\.linear_1" * (model_type == "llama4")
        for name, tensor in tensors.items():
            if re.search("vis|multi_modal", name):
                tensor *= factor if re.search(projectors, name) else 1
            elif model_type == "gemma3" and "post_" in name:
                tensor.add_(1).mul_(factor)
            else:
                tensor *= factor if re.search(writers, name) else 1 / factor if "input_gate" in name else 1
        if "gemma" in model_type:
            config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
            tensors["lm_head.weight"] = (
                next(value for name, value in tensors.items() if "embed_tokens." in name) / factor
            )
        # The norms in DeltaNet, in Mamba and in this projector have the same epsilon.
        if not model_type.startswith(("qwen3_5", "qwen3_next", "nemotron_h", "mistral3")):
            text["rms_norm_eps"] *= factor**2
    return folder
