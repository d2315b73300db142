"""Budgets for the GPU path. test_cuda.py runs this file under the stand-in."""

import json
import shlex
from functools import lru_cache

import pytest
import torch

from quantgate import api
from quantgate.checkpoint.locate import Location
from quantgate.commands.estimates import Footprint
from quantgate.config.compose import load_recipe
from quantgate.kernels import gemm, ops
from quantgate.model.cost import Machine
from quantgate.model.run import replay, stores
from quantgate.model.run.attention import KvCache, Span
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.sharding import Rank
from quantgate.model.structure.spec import DTYPES
from quantgate.nightly.history import report_figures
from quantgate.quantize import activations
from quantgate.quantize.blocks import BlockSolver

from testing import fake_cuda
from testing.counting import counted_run
from testing.editing import copy_model, load_tensors, scale_residual, write_gptq
from testing.fake_cuda.card import card, settings
from testing.helpers import QUICK_GATE, kl, messages, our_logits, quantize, some_tokens, spy, their_logits
from testing.tiny_types import FAMILY_SIZES, save_random_model

GPU = torch.device("cuda", 0)
QUANTIZING = "Quantizing with GPTQ"
LENGTH, WIDTH = 64, 128
GATE = ("validate.enabled=true", "validate.language=false")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that a small job has many, as a large one does."""
    monkeypatch.setitem(replay.CHUNK_TOKENS, "cuda", 2 * LENGTH)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=3, max_position_embeddings=LENGTH)


def job(model, output, *overrides):
    small = [f"calibration.data={__file__}", "calibration.samples=8", f"calibration.length={LENGTH}"]
    return "smollm2-135m-g32", [
        f"model={model}",
        f"output={output}",
        *small,
        "validate.enabled=false",
        *QUICK_GATE,
        *overrides,
    ]


def block_bytes(folder, index=1):
    return sum(tensor.nbytes for name, tensor in load_tensors(folder).items() if f"layers.{index}." in name)


def copy_on_another_stream():
    x, stream = torch.zeros(4, device=GPU), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        return x.copy_(torch.ones(4).pin_memory(), non_blocking=True)


def factorize_in_tf32():
    with ops.fp32_precision("tf32"):
        torch.linalg.cholesky_ex(torch.eye(4, device=GPU))


@pytest.mark.parametrize(
    ("mistake", "says"),
    [
        (lambda: torch.ones(4, device=GPU) + torch.ones(4), "same device"),
        (lambda: torch.ones(4)[torch.zeros(1, dtype=torch.long, device=GPU)], "same device"),
        (lambda: torch.ones(4, device=GPU).numpy(), "cannot read"),
        (lambda: torch.ones(4, device=GPU).to("cpu", non_blocking=True).sum(), "used before"),
        (lambda: copy_on_another_stream().sum(), "used before"),
        (lambda: (copy_on_another_stream().shape, torch.ones(1, device=GPU)), "freed before"),
        (factorize_in_tf32, "in TF32"),
    ],
)
def test_the_stand_in_catches_planted_mistakes(mistake, says):
    with pytest.raises((RuntimeError, TypeError), match=says):
        mistake()
    card.races.clear()


def test_a_variant_that_triton_multiplies_wrongly_runs_on_the_reference_kernel(qwen, tmp_path, monkeypatch):
    real = gemm.dequant_matmul
    monkeypatch.setitem(ops._faults, GPU, {})
    monkeypatch.setattr(gemm, "dequant_matmul", lambda x, w, *more: real(x, w, *more) * (w.group != 64))
    report = api.quantize(*job(qwen, tmp_path, *GATE, "method=rtn", "group_size=64", "validate.dtypes=[fp16]")).report
    assert (report.verdict, report.kernels) == ("accepted", "triton")
    assert "groups of 64" in messages(finding for finding in report.warnings if finding.check == "device")


def test_a_gpu_that_triton_cannot_use_is_named_before_any_work(qwen, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(ops._faults, GPU, {None: "Triton finds no Python.h"})
    plan = api.plan(*job(qwen, tmp_path))
    assert plan.kernels == "pytorch" and "Python.h" in plan.warnings[0]
    with pytest.raises(KeyboardInterrupt):
        spy(monkeypatch, Location, "fetch_weights", 0)
        api.quantize(*job(qwen, tmp_path), progress=True)
    assert "Python.h" in capsys.readouterr().err


def test_a_block_moves_only_its_weights_and_waits_no_more_for_more_work(deep, tmp_path):
    result, few = counted_run(*job(deep, tmp_path / "few", "group_size=128"))
    few = few.block(QUANTIZING, 1)
    result, many = counted_run(*job(deep, tmp_path / "many", "calibration.samples=32"))
    block, activations = many.block(QUANTIZING, 1), 4 * 32 * LENGTH * WIDTH
    # Positions and token weights go up too.
    assert 0 <= block["uploaded"] - block_bytes(deep) < activations / 10
    # Each batch's peaks come down too.
    assert 0 <= block["downloaded"] - block_bytes(result.weights) < activations / 500
    assert block["syncs"] == few["syncs"] <= 45 and block["launches"] <= 16 * 470 + 2600
    assert block["written"] == block_bytes(result.weights)
    assert block["pageable up"] < activations / 10 and not card.sites["converted on the host"]
    assert many.stages[QUANTIZING]["background host bytes"] == 3 * block_bytes(deep)
    tokens, plain = some_tokens(LENGTH), quantize(deep, tmp_path / "plain", "method=rtn").weights
    exact = their_logits(deep, tokens)
    assert kl(exact, our_logits(result.weights, tokens)) < kl(exact, our_logits(plain, tokens))


def test_max_effort_takes_few_more_launches_and_fit_runs_on_the_card(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2, "max_position_embeddings": LENGTH}
    source = save_random_model(tmp_path / "source", **sizes)
    full, most = (
        counted_run(*job(source, tmp_path / effort, f"effort={effort}"))[1].block(QUANTIZING, 1)
        for effort in ("full", "max")
    )
    # One run after another would take sixteen times those of the column loop.
    assert most["launches"] <= 2.5 * full["launches"] and most["syncs"] <= full["syncs"] + 12
    result, counted = counted_run(*job(source, tmp_path / "fit", "effort=max", "fit.gib=0.004", *GATE))
    assert result.accepted and counted.block("Measuring the gradients", 1)["syncs"] <= 60
    assert not card.sites["converted on the host"]


def test_sixteen_times_the_experts_take_at_most_four_times_the_launches(tmp_path, monkeypatch):
    monkeypatch.setitem(replay.CHUNK_TOKENS, "cuda", 4096)
    sizes = {"hidden_size": 512, "moe_intermediate_size": 192, "num_experts_per_tok": 2, "num_hidden_layers": 1}
    counts = []
    for experts in (8, 128):
        source = save_random_model(tmp_path / f"source{experts}", "qwen3_moe", num_experts=experts, **sizes)
        keys = ["calibration.samples=64", "format=compressed-tensors", "validate.engines=[]"]
        counts.append(counted_run(*job(source, tmp_path / f"run{experts}", *keys))[1].stages[QUANTIZING])
    few, many = counts
    assert many["launches"] <= 4 * few["launches"]
    # Of 128, some are starved. That takes one more pass, and longer lists of tokens to upload.
    assert many["syncs"] <= few["syncs"] + 3


def test_activations_that_do_not_fit_move_beside_the_compute_and_give_the_same_bytes(deep, tmp_path, monkeypatch):
    more, activations = "calibration.samples=32", 4 * 32 * LENGTH * WIDTH
    roomy, counted = counted_run(*job(deep, tmp_path / "roomy", more))
    footprint = Footprint(load_recipe(*job(deep, tmp_path, more)), StoredModel(deep).spec, 0, Machine.here(GPU))
    assert footprint.calibration_flops() == pytest.approx(counted.stages[QUANTIZING]["flops tf32"], rel=0.2)
    # Room for one kind of activations, but not for both.
    room = int(stores.SOLVER_MARGIN * footprint.solver.peak_bytes) + activations
    monkeypatch.setattr(settings, "card_bytes", card.live + room)
    plan = api.plan(*job(deep, tmp_path / "tight", more))
    tight, counted = counted_run(*job(deep, tmp_path / "tight", more))
    block = counted.block(QUANTIZING, 1)
    assert tight.report.files == roomy.report.files
    assert (block["uploaded"] + block["downloaded"]) // activations == 14
    assert block["pageable up"] + block["pageable down"] < activations and block["syncs"] <= 50
    moved = sum(counts["uploaded"] + counts["downloaded"] for counts in counted.stages.values())
    assert plan.transfer_bytes == pytest.approx(moved, rel=0.1)


def test_each_store_resumes_from_another_to_the_same_bytes(tmp_path, monkeypatch):
    source = save_random_model(tmp_path / "source", num_hidden_layers=4)
    whole = api.quantize(*job(source, tmp_path / "whole", "calibration.samples=4"))
    run = job(source, tmp_path / "run", "calibration.samples=4", "save_minutes=0")
    for store in (stores.PinnedStore, stores.DiskStore, stores.DeviceStore):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(activations, "choose_store", lambda *arguments, store=store: store)
            # In the middle of the second block of this turn.
            spy(patch, BlockSolver, "_quantize_out_proj", 3)
            api.quantize(*run)
    monkeypatch.setattr(activations, "choose_store", lambda *arguments: stores.PinnedStore)
    blocks = spy(monkeypatch, BlockSolver, "quantize_block")
    assert api.quantize(*run).report.files == whole.report.files and len(blocks) == 1


def test_only_calibration_uses_tf32_whatever_the_caller_has_set(tmp_path):
    source = save_random_model(tmp_path / "source", num_hidden_layers=1, max_position_embeddings=16)
    run = job(source, tmp_path / "run", *GATE, "validate.dtypes=[fp16]", "calibration.length=16")
    with ops.fp32_precision("tf32"):
        result, counted = counted_run(*run)
        assert result.accepted and torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert [stage for stage, counts in counted.stages.items() if counts["flops tf32"]] == [QUANTIZING]
    assert set(card.sites["flops tf32"]) == {"model/run/linear.py", "calibrate/statistics.py"}
    assert not card.sites["flops fp32"]["calibrate/statistics.py"]
    assert card.sites["flops fp32"]["quantize/hessian.py"] and counted.stages["Source model"]["flops fp32"]


@pytest.mark.parametrize(("gpus", "backend"), [(1, "gloo"), (2, "nccl")])
def test_the_gate_keeps_its_budgets(deep, tmp_path, monkeypatch, gpus, backend):
    monkeypatch.setattr(settings, "gpus", gpus)
    monkeypatch.setattr(settings, "rank_counts", str(tmp_path))
    monkeypatch.setenv(fake_cuda.SETTINGS, json.dumps(vars(settings)))
    rows = spy(monkeypatch, Runner, "forward")
    dtype = "fp16" if gpus == 1 else "bf16"
    result, counted = counted_run(
        *job(deep, tmp_path / "run", *GATE, "method=rtn", "validate.tp=[1,2]", f"validate.dtypes=[{dtype}]")
    )
    assert result.accepted and result.report.kernels == "triton" and not card.attention_plans
    assert not card.sites["converted on the host"]
    alone, ranks = (counted.stages[f"Running {dtype} at TP={tp}"] for tp in (1, 2))
    # Each rank hands over each token's 16-bit sum of each writer, and the logits. Wrong guesses come on top.
    cell = [runner for runner, *_ in rows if runner.dtype == DTYPES[dtype]][-1]
    tokens = sum(len(ids) for runner, _, ids, _ in rows if runner is cell)
    sent = ranks["nccl bytes"] + ranks["pageable down"] - ranks["fresh pages"]
    assert 1 <= sent / (2 * tokens * 6 * WIDTH * 2) < 1.4 and bool(ranks["nccl bytes"]) == (backend == "nccl")
    assert ranks["gloo bytes"] < sent / 100
    # Each weight goes up once, however many tokens are decoded.
    assert alone["background host bytes"] == 3 * block_bytes(result.weights) and alone["syncs"] <= 250
    assert counted.block("Ranges and fp32 reference", 1)["syncs"] <= 45
    assert counted.block("Source model", 1)["syncs"] == 1
    in_one_process = max(counted.peaks.values())
    assert result.report.peak_gpu_bytes == pytest.approx(
        max(ranks["peak of the ranks"] / gpus, in_one_process), rel=0.1
    )
    assert report_figures(result.report)["gpu_memory"] >= result.report.peak_gpu_bytes / 2**30 > 0


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize(
    "format",
    [
        "dense",
        "gptq",
        "awq",
        "compressed-tensors",
        "gptq static_groups=false",
        "compressed-tensors static_groups=false",
        "3 bits",
    ],
)
def test_a_decoder_holds_no_more_than_it_is_charged(qwen, tmp_path, format, tp):
    if format == "3 bits":
        write_gptq(folder := copy_model(qwen, tmp_path / "model"), bits=3, sym=False, shuffle=True)
    else:
        overrides = f"format={format} validate.engines=[] calibration.samples=1 effort=fast".split()
        folder = qwen if format == "dense" else api.quantize(*job(qwen, tmp_path, *overrides)).weights
    before, budget = card.live, 1 << 30
    runner = Runner(StoredModel(folder), torch.float16, GPU, rank=Rank(tp - 1, tp), keep_bytes=budget)
    inputs = lru_cache(lambda width: torch.ones(1, width, dtype=torch.float16, device=GPU))
    for index in range(2):
        for linear in runner.block(index).linears.values():
            linear.forward(inputs(linear.matrix.shape[0]))
    inputs.cache_clear()
    assert 0.99 <= (card.live - before) / (budget - runner.budget.room) <= 1.01


def test_a_rank_uploads_only_its_share_of_the_head_and_charges_it_before_the_blocks(tmp_path):
    model = StoredModel(save_random_model(tmp_path, vocab_size=16384))
    share, before = 2 * 8192 * WIDTH, card.live
    card.peak = card.live
    runner = Runner(model, torch.bfloat16, GPU, rank=Rank(1, 2), keep_bytes=share + 1000)
    with runner.holding([]):
        assert card.peak - before == share
        runner.block(0), runner.block(1), runner.head
        assert card.live - before == share


@pytest.mark.parametrize(
    ("keys", "products"), [("sym=false", 4), ("static_groups=false", 7), ("modules.bits=[mlp:8]", 4)]
)
def test_decoding_fuses_the_linears_that_share_an_input(qwen, tmp_path, monkeypatch, keys, products):
    folder = api.quantize(*job(qwen, tmp_path, keys, "validate.engines=[]", "calibration.samples=1")).weights
    runner = Runner(StoredModel(folder), torch.float16, GPU, keep_bytes=1 << 30)
    calls, cache, tokens = spy(monkeypatch, ops, "dequant_matmul"), KvCache(90), some_tokens(90)
    finals = [runner.forward([Span(80, 0, cache)], tokens[:80])]
    assert len(calls) == 2 * 7
    finals += [runner.forward([Span(5, start, cache)], tokens[start : start + 5]) for start in (80, 85)]
    assert len(calls) == 2 * (7 + 2 * products)
    assert kl(our_logits(folder, tokens)[80:], runner.logits(torch.cat(finals[1:])).cpu()) < 1e-4


def test_an_overflow_is_rejected_and_repaired(tmp_path):
    scale_residual(hot := save_random_model(tmp_path / "hot", max_position_embeddings=16), 2**16)
    write_gptq(hot, shuffle=True)
    keys = [*QUICK_GATE, *GATE, "validate.dtypes=[fp16]"]
    result = api.repair(hot, [f"output={tmp_path}/out", *keys, "validate.engines=[transformers]"])
    assert result.accepted and "is not finite" in result.report.repair["rejected_before"][0]


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen2_moe", ["method=awq", "sym=false"]),
        ("gemma2", ["group_size=-1"]),
        ("granitemoe", ["calibration.data=self"]),
    ],
)
def test_other_families_and_methods_run_from_pinned_memory(tmp_path, monkeypatch, family, overrides):
    monkeypatch.setattr(activations, "choose_store", lambda *arguments: stores.PinnedStore)
    source = save_random_model(tmp_path / "source", family, **FAMILY_SIZES[family], max_position_embeddings=16)
    keys = ["calibration.length=16", "calibration.samples=12", "validate.dtypes=[bf16]", "validate.engines=[]"]
    result = api.quantize(*job(source, tmp_path / "run", *GATE, *keys, *overrides))
    assert result.accepted, result.report.rejections


@pytest.mark.parametrize(("head_dim", "capability"), [(20, (9, 0)), (32, (7, 5))])
def test_attention_finds_a_fused_kernel_for_odd_heads_and_old_cards(tmp_path, monkeypatch, head_dim, capability):
    monkeypatch.setattr(settings, "capability", capability)
    folder, tokens = save_random_model(tmp_path, "mistral", head_dim=head_dim, sliding_window=20), some_tokens(40)
    runner, cache = Runner(StoredModel(folder), torch.bfloat16, GPU), KvCache(40)
    finals = [runner.forward([Span(39, 0, cache)], tokens[:39]), runner.forward([Span(1, 39, cache)], tokens[39:])]
    assert kl(their_logits(folder, tokens), runner.logits(torch.cat(finals)).cpu()) < 1e-3


def test_a_model_is_padded_after_it_is_prefetched(tmp_path):
    source, tokens = save_random_model(tmp_path / "source", intermediate_size=200), some_tokens()
    weights = api.quantize(*job(source, tmp_path / "run", "method=rtn", "bits=8", "repair.enabled=true")).weights
    assert StoredModel(weights).spec.config.intermediate_size == 224
    assert kl(their_logits(source, tokens), our_logits(weights, tokens)) < 1e-3


def test_with_several_gpus_the_command_that_uses_them_is_printed(qwen, tmp_path, monkeypatch, capsys):
    recipe, overrides = job(qwen, tmp_path / "my run", "calibration.samples=1")
    api.quantize(recipe, overrides, progress=True)
    assert "GPUs" not in capsys.readouterr().err
    monkeypatch.setattr(settings, "gpus", 4)
    api.quantize(recipe, overrides, progress=True)
    device, time, _, command, *_ = capsys.readouterr().err.splitlines()
    assert device == "Device: 4 x stand-in. Kernels: triton." and "assumed rates for one H100" in time
    words = shlex.split(command)
    assert words[2:] == [
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=4",
        "-m",
        "quantgate",
        "quantize",
        recipe,
        *overrides,
    ]


@pytest.mark.parametrize("scheme", ["NVFP4", "FP8_BLOCK", "W8A8"])
def test_a_scheme_with_quantized_activations_is_made_and_gated_on_the_card(deep, tmp_path, scheme):
    keys = (f"scheme={scheme}", "kv_cache=fp8", "validate.engines=[]", "validate.dtypes=[fp16]")
    report = api.quantize(*job(deep, tmp_path, *GATE, *keys)).report
    assert report.verdict == "accepted", report.rejections
    assert report.kernels == "triton" and report.checkpoint["saturation_kl"]["mean"] < 0.01
