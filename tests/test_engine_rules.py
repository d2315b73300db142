"""The engine table, on configs alone. Expected answers are read from the engines' sources."""

from pathlib import Path

import pytest

from quantgate.checkpoint.formats import CODECS
from quantgate.checkpoint.scheme import Scheme
from quantgate.config.compose import load_recipe
from quantgate.engines.rules import Load, objections
from quantgate.engines.table import engine_table
from quantgate.model.storage.planned import planned_model
from quantgate.model.structure.spec import ModelSpec
from quantgate.quantize.plan import plan_schemes
from quantgate.quantize.settings import QuantizeSettings
from quantgate.validate.checks.kernel_overflow import KernelChoice
from quantgate.validate.settings import GateSettings

QWEN_72B = {
    "model_type": "qwen2", "hidden_size": 8192, "intermediate_size": 29568, "num_attention_heads": 64,
    "num_key_value_heads": 8, "num_hidden_layers": 8,
}  # fmt: skip
SMALL = {
    "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 4,
    "num_hidden_layers": 1, "vocab_size": 1024,
}  # fmt: skip
LLAMA = SMALL | {"model_type": "llama"}
MIXTRAL = SMALL | {"model_type": "mixtral", "num_local_experts": 2}
GPT2 = {"model_type": "gpt2", "n_layer": 1, "n_embd": 256, "n_head": 4}
GRANITE = MIXTRAL | {"model_type": "granitemoe"}
# Qwen3-30B-A3B's experts.
QWEN_MOE = SMALL | {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 768, "head_dim": 128}
CT = "format=compressed-tensors"


def planned(config, keys, edit=dict, more_schemes=()):
    recipe, spec = load_recipe("smollm2-135m-g32", keys), ModelSpec(config)
    schemes = plan_schemes(recipe, spec).schemes | dict.fromkeys(more_schemes, recipe.main_scheme)
    described = ModelSpec(config | {"quantization_config": edit(plan_schemes(recipe, spec).quantization_config(spec))})
    return planned_model(Path(), described, schemes)


def loads(config, keys, tp=1, hardware="any", **changes):
    """The first letter of the answer for vLLM, SGLang and transformers."""
    load = Load.of(planned(config, keys, **changes), hardware, ["fp16", "bf16"])
    return "".join(row.loads[0] for row in engine_table(load, [tp]))


def without(word):
    def edit(value):
        if isinstance(value, dict):
            return {key: edit(item) for key, item in value.items() if word not in key}
        return [item for item in value if word not in item] if isinstance(value, list) else value

    return edit


@pytest.mark.parametrize(
    ("config", "keys", "word", "ours", "lacking"),
    [
        (MIXTRAL, ["format=awq", "modules.skip=[experts]"], None, "yyy", "nny"),
        (LLAMA, [CT, "modules.bits=[q_proj:8]"], "qkv_proj", "yyy", "yny"),
        (MIXTRAL, [CT, "modules.bits=[experts:8]"], "gate_proj", "yy", "yn"),
        (LLAMA, [], "sym", "yyy", "nny"),
        (LLAMA, ["format=awq"], "zero_point", "yyy", "nny"),
        (LLAMA, [CT], "lm_head", "yyy", "yyn"),
    ],
)
def test_we_write_the_names_and_keys_that_engines_look_for(config, keys, word, ours, lacking):
    def unfused(described):
        skipped = described["modules_to_not_convert"]
        return described | {"modules_to_not_convert": [name for name in skipped if not name.endswith("experts")]}

    assert loads(config, keys).startswith(ours)
    assert loads(config, keys, edit=without(word) if word else unfused).startswith(lacking)


@pytest.mark.parametrize(
    ("config", "keys", "options", "expected"),
    [
        (QWEN_72B, [CT], {"tp": 2}, "yyy"),
        (QWEN_72B, [CT], {"tp": 4}, "yny"),
        (MIXTRAL, ["format=gptq", "modules.bits=[experts:8]"], {}, "yn"),
        (LLAMA, [], {"hardware": "sm70"}, "nny"),
        (LLAMA, [], {"hardware": "sm75"}, "yny"),
        (QWEN_MOE, ["group_size=128"], {"tp": 4}, "yn"),
        (QWEN_MOE, ["group_size=128", CT], {"tp": 4}, "nn"),
        (MIXTRAL, [CT, "sym=false"], {}, "yyy"),
        (MIXTRAL, [CT, "sym=false"], {"hardware": "rocm"}, "yny"),
        (GRANITE, [CT], {}, "yyn"),
        (GPT2, [], {}, "yun"),
        (LLAMA, ["format=awq", "group_size=-1"], {"tp": 2}, "nyy"),
        (LLAMA, [CT, "group_size=16"], {}, "ydy"),
        (MIXTRAL, ["scheme=W8A8"], {}, "ynn"),
        (MIXTRAL | {"intermediate_size": 96}, ["scheme=NVFP4A16"], {}, "yn"),
        (MIXTRAL | {"intermediate_size": 96}, ["scheme=NVFP4"], {"hardware": "sm100"}, "yy"),
        (MIXTRAL | {"intermediate_size": 96}, ["scheme=NVFP4"], {"hardware": "sm90"}, "yn"),
        (LLAMA, [], {"edit": lambda described: described | {"damp_percent": 7}}, "yyn"),
    ],
)
def test_the_table(config, keys, options, expected):
    assert loads(config, keys, **options).startswith(expected)


def targeting(*targets, ignore=()):
    def edit(described):
        described["config_groups"]["group_0"]["targets"] += targets
        return described | {"ignore": list(ignore)}

    return edit


@pytest.mark.parametrize(
    ("config", "keys", "edit", "is_packed", "expected"),
    [
        (LLAMA, [CT], targeting(), True, "nny"),
        (LLAMA, [CT], targeting("re:.*lm_head"), True, "yyy"),
        (LLAMA, [CT], targeting("lm_head"), False, "nnn"),
        (LLAMA | {"tie_word_embeddings": True}, [CT], targeting("lm_head"), True, "nnn"),
        (LLAMA, [CT], targeting("Embedding", ignore=["lm_head"]), False, "nyn"),
        (LLAMA, [], lambda described: described | {"lm_head": True}, True, "yyn"),
        (LLAMA, ["format=awq"], lambda described: described | {"lm_head": True}, True, "yyn"),
    ],
)
def test_the_head_and_the_embedding_are_no_linears_to_a_server(config, keys, edit, is_packed, expected):
    assert loads(config, keys, edit=edit, more_schemes=["lm_head"] * is_packed) == expected


def test_vllm_expects_a_packed_module_where_only_its_parts_are_excluded():
    """As auto-round writes it: the union over all blocks, less exceptions under the unfused names."""
    names = [f"self_attn.{part}_proj" for part in "qkvo"] + [f"mlp.{part}_proj" for part in ("gate", "up", "down")]

    def edit(described):
        return without("qkv_proj")(described) | {"modules_in_block_to_quantize": [names]}

    assert (
        loads(LLAMA | {"num_hidden_layers": 2}, ["format=gptq", "modules.skip=[layers.1.*.q_proj]"], edit=edit)[0]
        == "n"
    )


def test_old_awq_keys_are_read():
    old = {"quant_method": "awq", "w_bit": 4, "q_group_size": 64, "zero_point": True}
    assert CODECS["awq"].scheme_of(old, "q_proj", True) == Scheme(format="awq", bits=4, group_size=64, sym=False)


@pytest.mark.parametrize(
    ("keys", "hardware", "width", "kernel"),
    [
        ([], "any", 512, None),
        ([CT, "group_size=16"], "a100", 512, None),
        ([CT, "group_size=256"], "any", 512, None),
        (["group_size=-1"], "any", 512, "Marlin"),
        (["group_size=-1"], "rocm", 512, None),
        (["group_size=-1"], "h100", 512, None),
        (["group_size=-1"], "h100", 544, "Humming"),
        (["group_size=-1", "bits=8"], "a100", 544, None),
        (["group_size=-1", "bits=8"], "any", 544, "Humming"),
        (["group_size=-1", "bits=8", "sym=false"], "a100", 512, "Humming"),
        (["scheme=FP8_DYNAMIC"], "a100", 512, "Humming"),
        (["scheme=FP8_DYNAMIC"], "h100", 512, None),
        (["scheme=FP8_DYNAMIC"], "any", 512, None),
        (["scheme=FP8_BLOCK"], "a100", 512, None),
    ],
)
def test_which_kernels_vllm_can_reach(keys, hardware, width, kernel):
    model = planned(LLAMA | {"intermediate_size": width}, keys)
    reached = KernelChoice(model, GateSettings(hardware=hardware)).reached("model.layers.0.mlp.down_proj")
    assert (reached and reached.name) == kernel


@pytest.mark.parametrize(
    ("engine", "width", "group_size", "refused"),
    [
        ("vllm", 29568, 32, [8]),
        ("vllm", 29568, 64, [4, 8]),
        ("vllm", 29568, 128, [2, 4, 8]),
        ("vllm", 29696, 128, []),
        ("sglang", 29568, 32, [2, 4, 8]),
    ],
)
def test_engine_rules_on_qwen_72b(engine, width, group_size, refused):
    spec = ModelSpec(QWEN_72B | {"intermediate_size": width, "num_hidden_layers": 2})
    schemes = {name: QuantizeSettings(group_size=group_size).main_scheme for name, _ in spec.linears()}
    found = [
        tp
        for tp in (1, 2, 4, 8)
        if any(objection.decisive for objection in objections(Load(spec, schemes), engine, tp))
    ]
    assert found == refused


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"topk_method": "noaux_tc", "scoring_func": "sigmoid"}, "y"),
        ({"topk_method": "noaux_tc"}, "n"),
        ({"topk_method": "greedy", "scoring_func": "sigmoid"}, "n"),
        ({}, "n"),
    ],
)
def test_vllm_needs_routing_keys_that_transformers_does_not(keys, expected):
    config = SMALL | {"model_type": "deepseek_v3", "n_routed_experts": 16, "first_k_dense_replace": 0}
    assert loads(config | keys, [CT])[0] == expected


def test_fused_linears_must_be_quantized_alike():
    spec = ModelSpec(QWEN_72B)
    schemes = {name: QuantizeSettings().main_scheme for name, _ in spec.linears()}
    del schemes["model.layers.7.self_attn.v_proj"]
    (objection,) = objections(Load(spec, schemes), "vllm", 1)
    assert objection.decisive and objection.module == "model.layers.7.self_attn.v_proj"
    assert not list(objections(Load(spec, schemes), "transformers", 1))
