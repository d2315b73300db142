"""Our way of running a model gives what plain transformers gives, for every type."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from quantgate import api
from quantgate.checkpoint.packed import PackedWeight
from quantgate.kernels import reference
from quantgate.model.run import attention, replay
from quantgate.model.run.attention import KvCache, Span
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure import traced
from quantgate.model.structure.sharding import Rank, head_ranges
from quantgate.model.structure.spec import ModelSpec

from testing.editing import bit_stream, copy_model, edit_json
from testing.helpers import kl, our_logits, some_tokens, their_logits, validate
from testing.tiny_types import CURRENT_TYPES, FAMILY_SIZES, TYPES, save_random_model

CPU = torch.device("cpu")
LLAMA3_ROPE = {
    "rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}  # fmt: skip


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama", {"tie_word_embeddings": True, "head_dim": 16}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
        *FAMILY_SIZES.items(),
    ],
)
def test_prefill_and_decoding_match_transformers(tmp_path, monkeypatch, family, sizes):
    folder, tokens = save_random_model(tmp_path, family, **sizes), some_tokens()
    expected = their_logits(folder, tokens)
    torch.testing.assert_close(our_logits(folder, tokens), expected, atol=1e-4, rtol=0)
    monkeypatch.setitem(replay.CHUNK_TOKENS, "cpu", 32)
    runner, cache = Runner(StoredModel(folder), torch.float32, CPU), KvCache(len(tokens))
    finals = [runner.forward([Span(5), Span(90, 0, cache)], tokens[:5] + tokens[:90])[5:]]
    finals += [runner.forward([Span(1, position, cache)], [tokens[position]]) for position in range(90, 96)]
    torch.testing.assert_close(runner.logits(torch.cat(finals)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("length", [128, 129, 256, 300])
def test_a_span_that_is_attended_to_in_steps_matches_transformers(qwen, length):
    tokens = some_tokens(length)
    torch.testing.assert_close(our_logits(qwen, tokens), their_logits(qwen, tokens), atol=1e-4, rtol=0)


def test_padding_is_invisible_to_the_tokens_after_it(qwen):
    tokens, runner = some_tokens(12), Runner(StoredModel(qwen), torch.float32, CPU)
    final = runner.forward([Span(15, 0, KvCache(15, padding=3))], [2, 2, 2, *tokens])
    torch.testing.assert_close(runner.logits(final[3:]), their_logits(qwen, tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_widening_once_gives_the_numbers_of_packed_weights(rounded, dtype):
    tokens = some_tokens()
    kept = Runner(StoredModel(rounded), dtype, CPU, keep_bytes=1 << 30)
    logits = kept.logits(kept.forward([Span(len(tokens))], tokens)).float()
    torch.testing.assert_close(logits, our_logits(rounded, tokens, dtype), atol=32 * torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("kv_heads", [1, 2, 3, 5, 8])
@pytest.mark.parametrize("per_kv_head", [1, 3, 4])
def test_ranks_cover_each_head_once_and_hold_its_kv_head(kv_heads, per_kv_head):
    heads = kv_heads * per_kv_head
    for tp in range(1, heads + 1):
        shares = [head_ranges(heads, kv_heads, Rank(index, tp)) for index in range(tp)]
        assert [head for query, _ in shares for head in query] == list(range(heads))
        for query, kv in shares:
            assert query and {head // per_kv_head for head in query} == set(kv)
        if heads % tp == 0 and (kv_heads % tp == 0 or tp % kv_heads == 0):
            assert {len(query) for query, _ in shares} == {heads // tp}


@pytest.mark.parametrize("seed", range(10))
def test_a_slice_of_a_packed_weight_is_that_slice_of_its_values(seed, monkeypatch):
    monkeypatch.setattr(reference, "DEQUANTIZED_AT_ONCE", 1 << seed + 6)
    draw = random.Random(seed)
    torch.manual_seed(seed)
    bits, inputs = draw.choice([2, 4, 8]), draw.randrange(40, 200)
    groups = (torch.randperm(inputs) if seed % 2 else torch.arange(inputs)).int() // 32
    codes, zeros = (torch.randint(0, 2**bits, (rows, 24), dtype=torch.uint8) for rows in (inputs, 7))
    scales = torch.rand(7, 24)
    weight = PackedWeight(bit_stream(codes, bits), scales, zeros, groups, bits)
    dense = (codes.float() - zeros[groups].float()) * scales[groups]
    rows, columns = (slice(*sorted(draw.sample(range(size + 1), 2))) for size in (inputs, 24))
    assert torch.equal(weight.inputs(rows).dequantize(), dense[rows])
    assert torch.equal(weight.outputs(columns).dequantize(), dense[:, columns])


@pytest.mark.parametrize("keep_bytes", [0, 1 << 30])
def test_lanes_decode_as_single_sequences_do_with_the_cache_in_memory_or_in_a_file(qwen, keep_bytes):
    tokens = torch.tensor([some_tokens(12, seed) for seed in range(3)])
    runner, cache = Runner(StoredModel(qwen), torch.float32, CPU, keep_bytes=keep_bytes), KvCache(12)
    with runner.holding([cache], batch_size=3):
        finals = [runner.forward([Span(1, position, cache)], tokens[:, position, None]) for position in range(12)]
    assert (cache.spill is None) == bool(keep_bytes)
    expected = torch.stack([their_logits(qwen, row.tolist()) for row in tokens])
    torch.testing.assert_close(torch.stack([*map(runner.logits, finals)], dim=1), expected, atol=1e-4, rtol=0)


@pytest.mark.mostly_slow("llama", "gemma4", "qwen3_5_moe", "gpt_oss", "nemotron_h")
@pytest.mark.parametrize("model_type", TYPES)
def test_prefill_forks_and_decoding_match_transformers(of_type, model_type):
    folder, tokens = of_type(model_type), some_tokens(48)
    expected, runner = their_logits(folder, tokens), Runner(StoredModel(folder), torch.float32, CPU)
    runner.replay.chunk_tokens, cache = 17, KvCache(48)
    spans = [Span(5), Span(40, 0, cache), Span(6, 40, cache.fork()), Span(4, 40, last := cache.fork())]
    prefill = runner.forward(spans, tokens[:5] + tokens[:40] + tokens[:6] + tokens[40:44])
    decoded = [runner.forward([Span(1, position, last)], [tokens[position]]) for position in range(44, 48)]
    found = runner.logits(torch.cat([prefill[5:45], prefill[51:], *decoded]))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    assert kl(expected, our_logits(folder, tokens, torch.float16)) < 5e-3


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("mistral", {"sliding_window": 20, "layer_types": ["full_attention", "sliding_attention"], "head_dim": 32}),
        ("qwen2_moe", FAMILY_SIZES["qwen2_moe"] | {"use_sliding_window": True, "sliding_window": 20}),
        ("gpt2", {}),
        ("bloom", {}),
        ("roberta", {"is_decoder": True}),
        ("diffllama", {}),
    ],
)
def test_what_only_the_models_own_forward_knows_is_kept(tmp_path, model_type, sizes):
    folder, tokens = save_random_model(tmp_path, model_type, **sizes), some_tokens()
    torch.testing.assert_close(our_logits(folder, tokens), their_logits(folder, tokens), atol=2e-4, rtol=0)


def test_a_model_that_is_not_causal_gets_no_verdict(qwen, tmp_path):
    with edit_json(folder := copy_model(qwen, tmp_path / "model")) as config:
        config["is_causal"] = False
    with pytest.raises(api.BadInput, match=r"not supported.*differs from its own plain forward"):
        validate(folder, tmp_path / "out")


def test_the_self_check_does_not_use_an_attention_that_is_wrong(monkeypatch):
    config = {"model_type": "mistral", "hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config |= {"num_hidden_layers": 1, "sliding_window": 4, "vocab_size": 64}
    assert ModelSpec(config).batching.packed
    monkeypatch.setattr(attention.Mask, "is_causal", lambda mask, span: True)
    monkeypatch.setattr(traced, "_traced", traced._traced.__wrapped__)
    assert ModelSpec(config).batching.attention == "eager"


def test_a_model_that_acts_on_positions_past_the_sample_is_not_packed():
    config = {"model_type": "llama4_text", "hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    assert not ModelSpec(config | {"num_hidden_layers": 4, "floor_scale": 8192}).batching.packed


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not result.is_meta and not result.is_mkldnn:
            self.values = max(self.values, result.untyped_storage().nbytes() // result.itemsize)
        return result


@pytest.mark.parametrize("model_type", ["gpt_oss", "gemma4", "bloom"])
def test_a_long_prompt_holds_no_full_matrix_of_scores(of_type, tmp_path, model_type):
    folder = of_type(model_type) if model_type in CURRENT_TYPES else save_random_model(tmp_path, model_type)
    runner, length = Runner(StoredModel(folder), torch.float32, CPU), 3072
    with LargestTensor() as largest:
        runner.forward([Span(length, 0, KvCache(length))], some_tokens(length))
    assert largest.values <= length * length / 3
