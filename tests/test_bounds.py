"""The proof is sound: gradient ascent on the inputs of plain transformers' blocks never passes a bound."""

import sys
from collections import defaultdict

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask

from quantgate.checkpoint.packed import PackedWeight
from quantgate.validate.checks.kernel_overflow import largest_sums, sum_bounds
from quantgate.validate.proof import inequalities, modules, values
from quantgate.validate.proof.bounds import LATENT_QUERIES

from testing.editing import bit_stream, write_fp8, write_gptq
from testing.helpers import bounds_of
from testing.tiny_types import make_model, save_random_model

WIDTH, TOKENS, STEPS, TARGETS_PER_SITE = 32, 3, 40, 4
SIZES = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64, "head_dim": 8}
DELTA = {
    "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 4,
    "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "max_position_embeddings": TOKENS,
}  # fmt: skip
LATENT = {
    "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8,
    "v_head_dim": 8, "first_k_dense_replace": 1,
}  # fmt: skip
TYPES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen3": {},
    "gemma2": {"final_logit_softcapping": None, "attn_logit_softcapping": None},
    "granite": {"residual_multiplier": 3.0, "embedding_multiplier": 1.0},
    "gpt_neox": {"use_parallel_residual": False},
    "qwen2_moe": {
        "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32,
    },
    "glm4_moe": {
        "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 0,
        "routed_scaling_factor": 2.5, "norm_topk_prob": False,
    },
    "qwen3_5_text": DELTA,
    "qwen3_next": DELTA | {"mlp_only_layers": [0, 1]},
    "deepseek_v3": LATENT,
    "glm_moe_dsa": LATENT | {"index_topk": 2, "index_head_dim": 8, "index_n_heads": 2},
    "gemma4_text": {
        "num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1, "global_head_dim": 8,
        "hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "minimax_m2": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {
        "num_hidden_layers": 2, "no_rope_layers": [0, 1], "num_local_experts": 4, "intermediate_size_mlp": 64,
        "floor_scale": 1, "attn_scale": 2.0, "max_position_embeddings": TOKENS,
    },
    "ministral3": {"rope_parameters": {
        "rope_type": "default", "rope_theta": 1e4, "llama_4_scaling_beta": 2.0, "original_max_position_embeddings": 600,
    }},
    "nemotron_h": {
        "num_hidden_layers": 3, "hybrid_override_pattern": "M-*", "mamba_num_heads": 4, "mamba_head_dim": 8,
        "ssm_state_size": 4, "n_groups": 2, "chunk_size": 2,
    },
}  # fmt: skip


def random_weights(name, tensor):
    return torch.randn_like(tensor) * (1 if "embed" in name else 0.3)


def outliers(name, tensor):
    return random_weights(name, tensor) * torch.randn_like(tensor).mul(0.8).exp()


def aligned(quiet):
    """All rows point one way and nothing cancels, so that some input comes near each bound."""

    def weights(name, tensor):
        if "embed" in name or "norm" in name:
            return torch.ones_like(tensor)
        return (1 + 0.05 * torch.randn_like(tensor)) * (1e-4 if quiet in name or "bias" in name else 0.2)

    return weights


def one_channel(name, tensor):
    """Each linear writes to its first output alone, so that a norm after it gives its whole length there."""
    weights = aligned("none")(name, tensor)
    if "proj" in name:
        weights[..., 1:, :] = 0
    return weights


WEIGHTS = {"random": random_weights, "outliers": outliers, "mlp": aligned("o_proj"), "attention": aligned("down_proj")}


def make(folder, model_type, kind, seed=0, packed=False):
    model = make_model(model_type, **SIZES | TYPES[model_type]).requires_grad_(False).eval()
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        parameter.copy_((WEIGHTS | {"flat": one_channel})[kind](name, parameter).half())
    for scalar in (buffer for name, buffer in model.named_buffers() if "layer_scalar" in name):
        scalar.fill_(3)
    model.save_pretrained(folder)
    for module, weight in write_gptq(folder, sym=False).items() if packed else ():
        model.get_submodule(module).weight.copy_(weight.T)
    return model


def sites_of(model, inputs, positions):
    """By module and the start of the place's name, [sequences, tokens, channels]."""
    seen, names = defaultdict(list), {module: name for name, module in model.named_modules()}

    def keep(module, args, output):
        name, output = names[module], output[0] if isinstance(output, tuple) else output
        # Llama 4 goes on to add to one in place.
        seen[name, "output"].append(output.clone() if torch.is_tensor(output) else output)
        if args:
            seen[name, "input"].append(args[0])
        if isinstance(module, torch.nn.Linear):
            # The worst part of the sum that a rank or a kernel can hold has all the terms of one sign.
            x, weight = args[0].float(), module.weight.float().T
            seen[name, "part"].append((x.abs() @ weight.abs() + (x @ weight).abs()) / 2)

    def attend(module, query, key, *rest, **options):
        for place, rotated in (("query", query), ("key", key)):
            seen[names[module], place].append(rotated.transpose(1, 2))
        # Only the model's own attention has sinks, and takes the indexer's choice.
        own = sys.modules[type(module).__module__].eager_attention_forward
        return (own if options.keys() & {"s_aux", "indices"} else sdpa_attention_forward)(
            module, query, key, *rest, **options
        )

    AttentionInterface.register("watched", attend)
    AttentionMaskInterface.register("watched", eager_mask)
    model.config._attn_implementation = "watched"
    hooks = [module.register_forward_hook(keep) for module, name in names.items() if name.count(".") or "head" in name]
    model(inputs_embeds=inputs, position_ids=positions, use_cache=False)
    for hook in hooks:
        hook.remove()
    return {
        key: found[0].reshape(*inputs.shape[:2], -1)
        for key, found in seen.items()
        if torch.is_tensor(found[0]) and found[0].is_floating_point()
    }


def limits_of(bounds, model):
    """Under the keys of `sites_of`."""
    limits = {}
    for (module, place), channels in bounds.channels.items():
        module = module.replace("embed_out", "lm_head").replace("backbone.", "model.")
        module = module.replace("block_sparse_moe", "mlp")
        if place == "residual sum":
            # The last one counts.
            limits[f"{model.base_model_prefix}.layers.{module.split('.')[2]}", "output"] = channels
        elif place == "partial sum":
            limits[module, "part"] = channels
        elif "embed" not in module and place != LATENT_QUERIES:
            limits[module, place.split()[0]] = channels
            limits.setdefault((module, "part" if place == "output" else ""), channels)
    return limits


def nearest_approach(folder, model):
    """By site, the highest share of its bound that the ascent reaches, in fp32 or in fp16."""
    bounds = bounds_of(folder)
    assert not bounds.obstacle
    box = model.get_input_embeddings()(torch.arange(SIZES["vocab_size"])).abs().amax(0)
    limits, probe = limits_of(bounds, model), sites_of(model, torch.ones(1, TOKENS, WIDTH), torch.arange(TOKENS)[None])
    # Llama 4's router gives scores where the others give logits.
    keys = [
        key
        for key in limits
        if key in probe and probe[key].shape[2] == len(limits[key]) and "forward.router" not in key[0]
    ]
    assert len(keys) >= 14
    offsets = torch.tensor([0, *(len(limits[key]) for key in keys)]).cumsum(0)
    targets = torch.cat([torch.randint(*offsets[at : at + 2], (TARGETS_PER_SITE,)) for at in range(len(keys))])
    free = torch.randn(len(targets), TOKENS, WIDTH, requires_grad=True)
    positions = torch.randint(model.config.max_position_embeddings, (len(targets), TOKENS)).sort().values
    ascent = torch.optim.Adam([free], lr=0.2)

    def shares(dtype):
        found = sites_of(model.to(dtype), (free.tanh() * box).to(dtype), positions)
        return torch.cat([found[key].float().abs().amax(1) / limits[key] for key in keys], dim=1)

    highest = torch.zeros(())
    for _ in range(STEPS):
        reached = shares(torch.float32)
        highest = highest.maximum(reached.detach().amax(0))
        ascent.zero_grad()
        (-reached.gather(1, targets[:, None]).add(1e-9).log().sum()).backward()
        ascent.step()
    if bounds.proved:
        highest = highest.maximum(shares(torch.float16).detach().amax(0))
    return {key: float(part.max()) for key, part in zip(keys, highest.split(offsets.diff().tolist()), strict=True)}


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("model_type", "kind", "packed"),
    [
        *(("llama", kind, kind == "random") for kind in WEIGHTS),
        *((model_type, "outliers", False) for model_type in TYPES if model_type != "llama"),
        ("qwen2_moe", "mlp", False),
        ("glm4_moe", "mlp", False),
        *((model_type, "mlp", False) for model_type in ("gpt_oss", "llama4_text", "nemotron_h")),
        *((model_type, "attention", False) for model_type in ("qwen3_5_text", "deepseek_v3", "gpt_oss")),
    ],
)
def test_no_input_passes_a_bound(tmp_path, model_type, kind, packed):
    shares = nearest_approach(tmp_path, make(tmp_path, model_type, kind, packed=packed))
    assert {key: share for key, share in shares.items() if not share <= 1} == {}
    assert max(shares.values()) > 0.9


def round_inputs_up(model):
    """The worst that any quantizer can do: each input of a linear doubles or vanishes."""
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.forward = lambda x, forward=module.forward: forward(2 * x * (x > -0.5))
    return model


@pytest.mark.mostly_slow
@pytest.mark.parametrize("kind", ["outliers", "mlp", "attention"])
def test_no_rounding_of_activations_passes_a_bound(tmp_path, kind, monkeypatch):
    model = round_inputs_up(make(tmp_path, "llama", kind))
    for module, weight in write_fp8(tmp_path, "tensor").items():
        model.get_submodule(module).weight.copy_(weight.T)
    assert max(nearest_approach(tmp_path, model).values()) <= 1
    monkeypatch.setattr(modules, "QUANTIZED_GROWTH", 1.0)
    assert max(nearest_approach(tmp_path, model.float()).values()) > 1


@pytest.mark.parametrize(
    ("owner", "name", "kind", "place"),
    [
        (values, "products", "mlp", ("mlp.down_proj", "input")),
        (inequalities, "squared_norm", "mlp", ("mlp.down_proj", "output")),
        (inequalities.GatedSum, "bound", "mlp", ("mlp.down_proj", "output")),
        (modules, "summed_heads", "attention", ("self_attn.o_proj", "output")),
        (modules, "rounded", "random", ("self_attn.q_proj", "output")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bound_that_is_a_tenth_too_small_is_passed(tmp_path, monkeypatch, owner, name, kind, place):
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: 0.9 * right(*arguments))
    shares = nearest_approach(tmp_path, make(tmp_path, "llama", kind))
    assert shares[f"model.layers.0.{place[0]}", place[1]] > 1


def test_no_signs_take_a_kernels_sum_past_its_bound():
    torch.manual_seed(0)
    codes, sizes = torch.randint(0, 16, (16, 1), dtype=torch.uint8), torch.rand(16) * 100
    zeros, groups = torch.full((2, 1), 8).byte(), torch.randperm(16).int() // 8
    weight = PackedWeight(bit_stream(codes, 4), torch.ones(2, 1), zeros, groups, 4)
    signs = (torch.arange(1 << 16)[:, None] >> torch.arange(16) & 1) * 2 - 1
    torch.testing.assert_close(largest_sums(signs * sizes, weight).max().expand(16), sum_bounds(sizes, weight))


def test_only_kernels_that_can_be_reached_are_bounded(tmp_path):
    write_gptq(folder := save_random_model(tmp_path, num_hidden_layers=1), group_size=-1)
    assert {kernel.name for kernel, _ in bounds_of(folder).kernel_sums} == {"Marlin"}
    assert not bounds_of(folder, hardware="h100").kernel_sums
    assert not bounds_of(folder, engines=["transformers"]).kernel_sums


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("model_type", "kind", "place"),
    [
        ("llama4_text", "attention", ("0.self_attn", "query")),
        ("llama4_text", "mlp", ("0.feed_forward", "output")),
        ("ministral3", "attention", ("0.self_attn", "query")),
        ("deepseek_v3", "attention", ("0.self_attn", "key")),
        ("glm_moe_dsa", "attention", ("0.self_attn.o_proj", "output")),
        ("gpt_oss", "mlp", ("0.mlp.experts", "output")),
        ("gpt_oss", "attention", ("0.self_attn.o_proj", "output")),
        ("gemma4_text", "flat", ("0", "output")),
        ("gemma4_text", "flat", ("1.self_attn.o_proj", "input")),
        ("gemma4_text", "mlp", ("0.experts", "output")),
        ("nemotron_h", "mlp", ("1.mixer.down_proj", "output")),
    ],
    ids=str,
)
def test_the_rules_for_other_types_are_reached_to_a_tenth(tmp_path, model_type, kind, place):
    shares = nearest_approach(tmp_path, make(tmp_path, model_type, kind))
    # RoPE's two terms cannot both be at their largest.
    reachable = 0.5**0.5 if model_type == "ministral3" else 1
    assert 0.9 * reachable < shares[f"model.layers.{place[0]}", place[1]] <= 1
