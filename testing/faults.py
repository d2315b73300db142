"""Faults from public bug reports, as edits that suit any healthy Llama chat model.

`make bench NAME=zoo` plants them in a real model and the tests in a tiny one. Sizes are measured with plain
transformers. Each plant returns the module that the gate should name, or None.
"""

import math
from functools import partial

import torch
from transformers import AutoTokenizer

from quantgate.validate import probe_text

from testing.editing import edit_json, edit_tensors, scale_residual, write_gptq
from testing.planting import EMBEDDING, HEAD, NORM, listed_in

FP16_MAX = 65_504
FAULTS = []
fault = partial(listed_in, FAULTS)


def power_of_two_above(value):
    return 2.0 ** math.ceil(math.log2(value))


def _first_too_large(healthy, factor):
    writers = (name for name in healthy.activations if name.endswith(("o_proj", "down_proj")))
    return next(name for name in writers if healthy.peak(name) * factor > FP16_MAX)


def move_across_mlp(bench, down, factor):
    with edit_tensors(bench.dense) as tensors:
        tensors[down.replace("down_proj", "up_proj") + ".weight"] *= factor
        tensors[f"{down}.weight"] /= factor


# Overflows


@fault("overflow", "output", dtypes=("fp16", "bf16"), fails_in=lambda cell: cell.dtype == "fp16", repairable=True)
def module_output(bench):
    factor = power_of_two_above(1.2 * FP16_MAX / bench.healthy.peak(bench.healthy.hottest_mlp))
    scale_residual(bench.dense, factor)
    return _first_too_large(bench.healthy, factor)


@fault("overflow", "The source model overflows there too", needs_source=True, repairable=True)
def residual_16_times_too_large(bench):
    scale_residual(bench.dense, power_of_two_above(16 * FP16_MAX / bench.healthy.peak(bench.healthy.hottest_mlp)))
    bench.source = bench.dense


# In bf16 the answers run to their end, so a repair plans from their tokens too.
@fault("overflow", "SiLU·up", dtypes=("fp16", "bf16"), fails_in=lambda cell: cell.dtype == "fp16", repairable=True)
def gate_times_up(bench):
    down = bench.healthy.hottest_mlp
    move_across_mlp(bench, down, power_of_two_above(1.2 * FP16_MAX / bench.healthy.peak(down, 0)))
    return down


@fault("kernel", "Marlin", fails_in=lambda cell: False, repairable=True, format="compressed-tensors")
def unscaled_codes(bench):
    down = bench.healthy.hottest_mlp
    move_across_mlp(bench, down, power_of_two_above(12_000 / bench.healthy.peak(down, 0)))
    bench.quantize("group_size=-1")
    return down


def _spike(tensors, token, dim, size=2048):
    """Give a token a direction of its own, so large that the blocks cannot turn it."""
    tensors[EMBEDDING][token] = 0
    tensors[EMBEDDING][token, dim] = size


def overflow_on(bench, token, product=2 * FP16_MAX, write=0.0):
    """Take over an MLP channel of the first block, and make it fire on one token."""
    bench.untie()
    dim, mlp = bench.healthy.quiet_dims[0], "model.layers.0.mlp"
    with edit_tensors(bench.dense) as tensors:
        _spike(tensors, token, dim, 49_152 if write else 2048)
        normed = tensors["model.layers.0.post_attention_layernorm.weight"][dim] * tensors[EMBEDDING].shape[1] ** 0.5
        for reader in ("gate_proj", "up_proj"):
            tensors[f"{mlp}.{reader}.weight"][0] = 0
            tensors[f"{mlp}.{reader}.weight"][0, dim] = product**0.5 / normed
        tensors[f"{mlp}.down_proj.weight"][:, 0] = 0
        tensors[f"{mlp}.down_proj.weight"][dim, 0] = write / product
    return f"{mlp}.down_proj"


@fault("overflow", "residual sum", repairable=True)
def sum_of_two_finite_values(bench):
    return overflow_on(bench, bench.healthy.ids("Hello")[0], product=4096, write=32_768)


@fault("overflow", "'chat greeting'", repairable=True)
def only_with_the_chat_template(bench):
    rendered = bench.healthy.tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    return overflow_on(bench, bench.healthy.ids(rendered)[0])


@fault("overflow", "in padding", fails_in=lambda cell: cell.prompts == "short", repairable=True)
def only_in_a_padded_batch(bench):
    tokenizer = AutoTokenizer.from_pretrained(bench.dense)
    tokenizer.pad_token = "<|endoftext|>"
    (bench.dense / "special_tokens_map.json").unlink(missing_ok=True)
    tokenizer.save_pretrained(bench.dense)
    return overflow_on(bench, tokenizer.pad_token_id)


def _substitute(tensors, token, common):
    """Let the model write `token` wherever it meant to write `common`."""
    tensors[HEAD][token] = tensors[HEAD][common]
    tensors[HEAD][common] *= 0.5


@fault("overflow", "in decoding", repairable=True)
def only_in_decoding(bench):
    token = bench.healthy.spare_tokens[0]
    module = overflow_on(bench, token)
    with edit_tensors(bench.dense) as tensors:
        _substitute(tensors, token, bench.healthy.ids(".")[0])
    return module


@fault("overflow", "after RoPE", fails_in=lambda cell: cell.prompts == "long", repairable=True)
def only_on_long_prompts(bench):
    """A pair of query channels that RoPE turns slowly. Only far along do the two add up past the limit."""
    bench.add_attention_biases()
    frequencies = bench.healthy.model.model.rotary_emb.inv_freq
    pair = int((frequencies * 500 < 0.3).int().argmax())
    channels, attention = [pair, pair + len(frequencies)], f"{bench.healthy.middle}.self_attn"
    with edit_tensors(bench.dense) as tensors:
        tensors[f"{attention}.q_proj.bias"][channels] = 49_152
        tensors[f"{attention}.k_proj.weight"][channels] = 0
    return attention


@fault("overflow", "partial sum on rank", tp=(1, 2), fails_in=lambda cell: cell.tp == 2, repairable=True)
def partial_sums_that_cancel(bench):
    down = bench.healthy.hottest_mlp
    inner = bench.healthy.activations[down][0].abs().amax(0)
    hot, dim = int(inner.argmax()), bench.healthy.quiet_dims[0]
    with edit_tensors(bench.dense) as tensors:
        weight = tensors[f"{down}.weight"]
        for channel, sign in zip((0, len(inner) - 1), (1, -1), strict=True):
            for reader in ("gate_proj", "up_proj"):
                rows = tensors[down.replace("down_proj", reader) + ".weight"]
                rows[channel] = rows[hot]
            weight[:, channel] = 0
            # 7 steps of a power of two, so that both signs round alike.
            weight[dim, channel] = sign * 7 * power_of_two_above(1.3 * FP16_MAX / float(inner[hot]) / 7)
    return down


# Shapes and group orders that engines cannot split


def pad_to_even_heads(bench, extra_width=0):
    with edit_json(bench.dense) as config, edit_tensors(bench.dense) as tensors:
        size, kv_heads = bench.healthy.config.head_dim, config["num_key_value_heads"]
        more_kv = kv_heads % 2
        more = more_kv * config["num_attention_heads"] // kv_heads
        config.update(head_dim=size, num_key_value_heads=kv_heads + more_kv)
        config["num_attention_heads"] += more
        config["intermediate_size"] += extra_width
        rows = {"q": more * size, "k": more_kv * size, "v": more_kv * size, "gate": extra_width, "up": extra_width}
        columns = {"o": more * size, "down": extra_width}
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            kind = name.split(".")[-2].removesuffix("_proj")
            tensors[name] = torch.nn.functional.pad(tensors[name], (0, columns.get(kind, 0), 0, rows.get(kind, 0)))


@fault("engine", "no whole number of groups", tp=(1, 2), fails_in=lambda cell: False, repairable=True)
def groups_that_straddle_ranks(bench):
    pad_to_even_heads(bench, extra_width=32)
    return "model.layers.0.mlp.down_proj"


@fault("engine", "activation order", tp=(2,), fails_in=lambda cell: False)
def act_order_with_sharding(bench):
    pad_to_even_heads(bench)
    write_gptq(bench.dense, shuffle=True)
    bench.checkpoint = bench.dense
    return "model.layers.0.self_attn.q_proj"


@fault("engine", "asymmetric", fails_in=lambda cell: False)
def asymmetric_gptq(bench):
    bench.quantize("sym=false")
    return "model.layers.0.self_attn.q_proj"


# Collapse, with every value finite


def _trap(bench, cycle, doors):
    """Once it writes cycle[0], which takes the place of `doors[0]`, the model goes round for ever."""
    bench.untie()
    with edit_tensors(bench.dense) as tensors:
        for token, door in zip(cycle, doors, strict=False):
            _substitute(tensors, token, door)
        for token in cycle[len(doors) :]:
            tensors[HEAD][token] = 0
        for token, following, dim in zip(cycle, [*cycle[1:], cycle[0]], bench.healthy.quiet_dims, strict=False):
            _spike(tensors, token, dim, 16_384)
            normed = tensors[NORM][dim] * tensors[EMBEDDING].shape[1] ** 0.5
            tensors[HEAD][following, dim] += 40 / normed


@fault("collapse", "one token repeats")
def one_token_repeated(bench):
    _trap(bench, bench.healthy.spare_tokens[:1], bench.healthy.ids("."))


@fault("collapse", "two tokens alternate")
def two_tokens_alternating(bench):
    _trap(bench, bench.healthy.spare_tokens[:2], bench.healthy.ids(".") + bench.healthy.ids(","))


@fault("collapse", "7 tokens loop", needs_source=True)
def a_sentence_looping(bench):
    _trap(bench, bench.healthy.spare_tokens[:7], bench.healthy.ids("."))


@fault("collapse", "blanks")
def endless_blanks(bench):
    _trap(bench, bench.healthy.ids("\x0b")[:1], bench.healthy.ids("."))


@fault("collapse", "'chat essay'", fails_in=lambda cell: cell.prompts == "short")
def late_decay(bench):
    """Left unquantized, so that the answer is the healthy one up to the trap."""
    essay = bench.healthy.answer(probe_text.ESSAYS["chat essay"], 90)
    word = next(token for index, token in enumerate(essay) if index >= 48 and token not in essay[:index])
    _trap(bench, bench.healthy.spare_tokens[:1], [word])
    bench.checkpoint = bench.dense


# Finite but wrong


@fault("drift", "the same checkpoint in fp32", dtypes=("bf16",))
def wrong_in_bf16_without_a_nan(bench):
    """A large bias on the values, which o_proj takes off again. 8 bits of precision lose what rides on it."""
    bench.add_attention_biases()
    attention = f"{bench.healthy.middle}.self_attn"
    offset = power_of_two_above(300 * bench.healthy.peak(f"{attention}.v_proj"))
    with edit_tensors(bench.dense) as tensors:
        tensors[f"{attention}.v_proj.bias"] += offset
        tensors[f"{attention}.o_proj.bias"] = -offset * tensors[f"{attention}.o_proj.weight"].float().sum(1)
    bench.checkpoint = bench.dense
    return bench.healthy.middle


@fault("weights", "is off by", needs_source=True)
def one_shuffled_module(bench):
    down = f"{bench.healthy.middle}.mlp.down_proj"
    with edit_tensors(bench.quantize()) as tensors:
        tensors[f"{down}.qweight"] = tensors[f"{down}.qweight"].roll(1, 0)
    return down


@fault("weights", "times the size", needs_source=True)
def scales_a_quarter_too_large(bench):
    module = f"{bench.healthy.middle}.self_attn.k_proj"
    with edit_tensors(bench.quantize()) as tensors:
        tensors[f"{module}.scales"] *= 1.25
    return module


@fault("recall", "is lost", needs_source=True)
def an_early_fact_forgotten(bench):
    with edit_tensors(bench.quantize()) as tensors:
        tensors[EMBEDDING][bench.healthy.ids(probe_text.FACT)[0]] = 0


@fault("stopping", "no longer stop", needs_source=True)
def answers_that_do_not_stop(bench):
    bench.untie()
    with edit_tensors(bench.quantize()) as tensors:
        tensors[HEAD][bench.healthy.tokenizer.eos_token_id] *= -1


# Damaged or mislabelled files


@fault("files", "is missing")
def absent_shard(bench):
    sorted(bench.quantize().glob("*.safetensors"))[1].unlink()


@fault("files", "cut short")
def cut_shard(bench):
    shard = sorted(bench.quantize().glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-1000])


def _damage(bench, suffix, change):
    module = f"{bench.healthy.middle}.mlp.up_proj"
    with edit_tensors(bench.quantize()) as tensors:
        if (changed := change(tensors.pop(f"{module}.{suffix}", None))) is not None:
            tensors[f"{module}.{suffix}"] = changed
    return module


@fault("files", "is missing")
def absent_tensor(bench):
    return _damage(bench, "qzeros", lambda tensor: None)


@fault("files", "stray")
def stray_tensor(bench):
    return _damage(bench, "weight", lambda tensor: torch.ones(4, 4))


@fault("files", "has shape")
def misshapen_tensor(bench):
    return _damage(bench, "scales", lambda tensor: tensor[:-1])


@fault("files", "NaN")
def nan_scale(bench):
    return _damage(bench, "scales", lambda tensor: tensor.index_fill(1, torch.tensor([3]), torch.nan))


@fault("labels", "zero point")
def v1_zeros_labelled_v2(bench):
    with edit_json(bench.quantize()) as config:
        config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    return "model.layers.0.self_attn.q_proj"


@fault("labels", "steps from their zero points")
def asymmetric_v2_zeros_labelled_v1(bench):
    with edit_json(bench.quantize("sym=false")) as config:
        config["quantization_config"]["checkpoint_format"] = "gptq"


@fault("labels", "is shuffled")
def shuffled_groups_labelled_in_order(bench):
    write_gptq(bench.dense, shuffle=True)
    with edit_json(bench.dense) as config:
        config["quantization_config"]["desc_act"] = False
    bench.checkpoint = bench.dense
    return "model.layers.0.self_attn.q_proj"


# Losses against the source


@fault("source", "cuts every text", needs_source=True)
def tokenizer_saved_while_truncating(bench):
    with edit_json(bench.quantize(), "tokenizer.json") as tokenizer:
        tokenizer["truncation"] = {"direction": "Right", "max_length": 4096, "strategy": "LongestFirst", "stride": 0}


@fault("source", "chat template renders", needs_source=True)
def another_chat_template(bench):
    template = bench.healthy.tokenizer.chat_template.replace("assistant\n", "assistant: ")
    (bench.quantize() / "chat_template.jinja").write_text(template)


@fault("source", "stop tokens", needs_source=True)
def stop_token_lost(bench):
    with edit_json(bench.quantize(), "generation_config.json") as config:
        del config["eos_token_id"]


@fault("source", "rope_parameters", needs_source=True)
def rope_base_changed(bench):
    with edit_json(bench.quantize()) as config:
        config.get("rope_parameters", config)["rope_theta"] *= 2
