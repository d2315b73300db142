"""Checkpoints that the compressed-tensors library rounds, packs and describes, and their other spellings."""

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM

from testing.editing import copy_model, edit_json, edit_tensors

FP8_CACHE = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor", "dynamic": False}


def _peaks(weight, arguments):
    sizes = weight.float().abs()
    if arguments.strategy == "block":
        return torch.nn.functional.max_pool2d(sizes[None], arguments.block_structure, ceil_mode=True)[0]
    if arguments.strategy == "tensor":
        return sizes.max().reshape(1)
    return sizes.unflatten(1, (-1, arguments.group_size or weight.shape[1])).amax(-1)


def _calibrate(module, weight_peak, input_peak):
    if (scheme := getattr(module, "quantization_scheme", None)) and scheme.weights:
        if hasattr(module, "weight_global_scale"):
            module.weight_global_scale.fill_(2688 / weight_peak)
        peaks, global_scale = _peaks(module.weight, scheme.weights), getattr(module, "weight_global_scale", None)
        module.weight_scale.copy_(calculate_qparams(-peaks, peaks, scheme.weights, global_scale)[0])
    largest = 127 if scheme and scheme.weights and scheme.weights.type == "int" else 448
    scales = dict.fromkeys(("k_scale", "v_scale"), input_peak / 448)
    scales |= {"input_scale": input_peak / largest, "input_global_scale": 2688 / input_peak}
    for name in (name for name in scales if hasattr(module, name)):
        scale = getattr(module, name)
        scale.copy_(scales[name] * (1 + torch.arange(scale.numel()).view_as(scale)))


@torch.no_grad()
def compress(source, folder, presets, kv_cache=None, input_peak=48):
    """`presets` has the targets of each of the library's presets, or of arguments for the weights.

    Static scales reach `input_peak`, which no input, key or value of the tests' models does.
    """
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).requires_grad_(False)
    groups = {
        f"group_{number}": preset_name_to_scheme(preset, targets)
        if isinstance(preset, str)
        else {"targets": targets, "weights": dict(preset)}
        for number, (preset, targets) in enumerate(presets.items())
    }
    ignore = [] if any("lm_head" in targets for targets in presets.values()) else ["lm_head"]
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=ignore, kv_cache_scheme=kv_cache))
    peak = max(float(tensor.abs().max()) for name, tensor in model.named_parameters() if name.endswith("_proj.weight"))
    for module in model.modules():
        _calibrate(module, peak, input_peak)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    for path in copy_model(source, folder).glob("model*.safetensors*"):
        path.unlink()
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


def as_modelopt(folder, algorithm, in_own_file=False):
    """Respell a compressed-tensors checkpoint, by the description of ModelOpt's exports."""
    renamed = {
        "weight_packed": "weight",
        "weight_global_scale": "weight_scale_2",
        "input_global_scale": "input_scale",
        "q_scale": "q_proj.q_scale",
        "k_scale": "k_proj.k_scale",
        "v_scale": "v_proj.v_scale",
    }
    with edit_tensors(folder) as tensors:
        for name in list(tensors):
            module, _, suffix = name.rpartition(".")
            tensor = tensors.pop(name)
            if "scale" in suffix and tensor.itemsize > 1:
                tensor = tensor.float().reciprocal() if "global" in suffix else tensor.float()
                is_block = algorithm == "FP8_PB_WO" and suffix == "weight_scale"
                tensor = tensor[:, None, :, None] if is_block else tensor.squeeze()
            tensors[f"{module}.{renamed.get(suffix, suffix)}"] = tensor
    with edit_json(folder) as config:
        has_cache = config.pop("quantization_config")["kv_cache_scheme"] is not None
        if not in_own_file:
            described = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}
            config["quantization_config"] = described | {"kv_cache_scheme": FP8_CACHE if has_cache else None}
    if in_own_file:
        (folder / "hf_quant_config.json").write_text("{}")
        with edit_json(folder, "hf_quant_config.json") as own:
            own["quantization"] = {"quant_algo": algorithm, "exclude_modules": ["lm_head"], "group_size": 16}
            own["quantization"]["kv_cache_quant_algo"] = "FP8" if has_cache else None
    return folder
