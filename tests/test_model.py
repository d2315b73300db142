import random

import pytest
import torch

from quantgate.checkpoint.packed import PackedWeight
from quantgate.kernels import reference
from quantgate.model.run import replay
from quantgate.model.run.attention import KvCache, Span
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.sharding import Rank, head_ranges

from editing import bit_stream
from helpers import FAMILY_SIZES, our_logits, save_random_model, some_tokens, their_logits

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
