"""effort=max: the output Hessians against plain transformers, and the wavefront against one run after another."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from quantgate.checkpoint.scheme import Scheme
from quantgate.commands.run_folder import RunFolder
from quantgate.config.compose import load_recipe
from quantgate.core.distributed import SINGLE_PROCESS
from quantgate.core.progress import Progress
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.quantize import sensitivity
from quantgate.quantize.blocks import BlockSolver
from quantgate.quantize.gptq import GroupRounder, solve_gptq, solving_order
from quantgate.quantize.hessian import factorize
from quantgate.quantize.output_hessians import HessianFiles
from quantgate.quantize.plan import plan_schemes
from quantgate.quantize.sensitivity import measure_sensitivity
from quantgate.quantize.settings import QuantizeSettings
from quantgate.quantize.two_sided import OutputHessian, factorize_outputs, solve_two_sided
from quantgate.validate.static.weight_error import module_error

from testing.helpers import audit_report, kl, our_logits, quantize, some_tokens, spy, their_logits
from testing.tiny_types import ESSAY, TYPES, save_random_model

CPU = torch.device("cpu")


def correlated(size, rows=2048):
    values = torch.randn(rows, size) @ (torch.eye(size) + torch.randn(size, size) / size**0.5)
    return values.T @ values


def problem(members, inputs, outputs, scheme):
    torch.manual_seed(0)
    weight, hessians = torch.randn(members, inputs, outputs), torch.stack([correlated(inputs) for _ in range(members)])
    order = solving_order(hessians.diagonal(dim1=1, dim2=2), scheme)
    factor = factorize(hessians, 0.01, order, [0] * members, ["x"] * members)
    rounder = GroupRounder(scheme, True, scheme.numbers.scale_factors("max"), CPU)
    return weight, hessians, factor, OutputHessian(correlated(outputs), 2048, None, "g"), rounder


def values_of(batch, scheme):
    return torch.stack([scheme.numbers.values(member) for member in batch.members()])


@pytest.mark.parametrize(
    ("members", "outputs", "changes"),
    [(1, 64, {}), (2, 75, {"sym": False, "bits": 3}), (1, 10, {"act_order": True}), (1, 64, {"group_size": -1})],
)
def test_the_wavefront_rounds_as_one_run_after_another_does(members, outputs, changes):
    scheme = Scheme(**{"format": "compressed-tensors", "bits": 4, "group_size": 32, "sym": True} | changes)
    weight, hessians, factor, output_hessian, rounder = problem(members, 160, outputs, scheme)
    found = values_of(solve_two_sided(weight, factor, output_hessian, rounder, SINGLE_PROCESS), scheme)
    by_output = factorize_outputs(output_hessian, scheme.group_count(160))
    root = by_output.root.transpose(0, 1).flatten(1)
    damped, order, wanted = (root @ root.T).double(), by_output.order, torch.empty_like(weight)
    for start in range(0, outputs, width := by_output.root.shape[2]):
        # What least squares asks of all outputs that are still free, of which this run then rounds its own.
        done, run = order[:start], order[start : min(start + width, outputs)]
        shares = torch.linalg.solve(damped[start:, start:], damped[start:, :start]).T[:, : len(run)].float()
        moved = weight[..., run] + (weight[..., done] - wanted[..., done]) @ shares
        wanted[..., run] = values_of(solve_gptq(moved, factor, rounder), scheme)
    assert (found == wanted).float().mean() > 0.98

    def loss(values):
        return ((hessians @ (weight - values)) * ((weight - values) @ output_hessian.matrix)).sum()

    assert loss(found) < 0.9 * loss(values_of(solve_gptq(weight, factor, rounder), scheme))


def test_an_output_that_hardly_matters_is_not_rewritten_past_what_the_gate_takes():
    scheme = Scheme(format="compressed-tensors", bits=4, group_size=32, sym=True)
    weight, _, factor, _, rounder = problem(1, 160, 512, scheme)
    gradients = torch.randn(1 << 14, 8) @ torch.randn(8, 512)
    gradients[:, -1] /= 50
    hessian = OutputHessian(gradients.T @ gradients, len(gradients), None, "g")
    found = values_of(solve_two_sided(weight, factor, hessian, rounder, SINGLE_PROCESS), scheme)
    assert 4 < module_error("x", [(found[0], weight[0])], scheme).worst_channel < 10


def test_an_output_hessian_predicts_the_kl_of_a_shift_in_plain_transformers(trained, tmp_path):
    source, name = StoredModel(trained), "mlp.down_proj"
    sequences = [some_tokens(64, seed) for seed in range(32)]
    files, plan = (
        HessianFiles(tmp_path / "hessians", 2048, SINGLE_PROCESS),
        plan_schemes(QuantizeSettings(), source.spec),
    )
    with torch.no_grad():
        measure_sensitivity(source, sequences, plan, files, None, tmp_path, SINGLE_PROCESS, Progress(visible=False))
        matrix = files.load(Runner(source, torch.float32, CPU).block(0), (name,), {}).matrix
        model, tokens = AutoModelForCausalLM.from_pretrained(trained, dtype=torch.float32), torch.tensor(sequences)
        exact, directions = model(tokens).logits, torch.linalg.eigh(matrix).eigenvectors
        signs = 2.0 * torch.randint(2, (*tokens.shape, 1), generator=torch.Generator().manual_seed(0)) - 1
        for shift in 0.01 * directions.T[[-1, len(matrix) // 2]]:
            down = model.model.layers[0].get_submodule(name)
            with down.register_forward_hook(lambda module, args, output, shift=shift: output + signs * shift):
                measured = kl(exact, model(tokens).logits)
            assert float(shift @ matrix @ shift) / 2 / tokens.numel() == pytest.approx(measured, rel=0.3)


@pytest.mark.slow
def test_it_loses_less_than_full_effort(trained, tmp_path):
    keys = ["calibration.samples=64", "signed_scales=false", "bits=3"]

    def loss(effort):
        weights = quantize(trained, tmp_path / effort, f"effort={effort}", *keys).weights
        return kl(their_logits(trained, text), our_logits(weights, text))

    text = Tokenizer(trained).encode(ESSAY * 4)[:400]
    assert loss("max") < 0.95 * loss("full")


@pytest.mark.parametrize(
    ("keys", "signed"),
    [
        ([], True),
        (["validate.engines=[vllm,sglang]"], False),
        (["signed_scales=false"], False),
        (["effort=full"], False),
    ],
)
def test_scales_are_signed_where_every_engine_reads_them(keys, signed):
    assert load_recipe("smollm2-135m-g32", ["effort=max", *keys]).signed_scales is signed


@pytest.mark.slow
@pytest.mark.parametrize("loses_files", [False, True])
@pytest.mark.parametrize("keys", [[], ["fit.gib=0.0005"]], ids=["uniform", "fit"])
def test_it_resumes_to_the_same_bytes_and_measures_again_only_what_is_lost(tmp_path, monkeypatch, keys, loses_files):
    source = save_random_model(tmp_path / "source", num_hidden_layers=3)
    keys = ["effort=max", "save_minutes=0", *keys]
    whole = quantize(source, tmp_path / "whole", *keys)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        spy(patch, BlockSolver, "quantize_block", 2)
        quantize(source, tmp_path / "run", *keys)
    if loses_files:
        (RunFolder(tmp_path / "run").unfinished.hessians / "2.safetensors").write_bytes(b"cut")
    passes, blocks = spy(monkeypatch, sensitivity, "backpropagate"), spy(monkeypatch, BlockSolver, "quantize_block")
    assert quantize(source, tmp_path / "run", *keys).report.files == whole.report.files
    assert (len(passes), len(blocks)) == (loses_files, 1)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", TYPES)
def test_each_type_is_fitted_at_max_effort(of_type, tmp_path, model_type):
    source, tokens = of_type(model_type), some_tokens(48)
    plain = quantize(source, tmp_path / "plain", "method=rtn", "format=compressed-tensors", "validate.loader=none")
    budget = StoredModel(plain.weights).tensors.nbytes
    keys = ["effort=max", f"fit.gib={budget / 2**30}", f"calibration.data={__file__}", "calibration.samples=48"]
    fitted = quantize(source, tmp_path / "run", *keys, "calibration.length=24", "validate.loader=none")
    assert StoredModel(fitted.weights).tensors.nbytes <= fitted.report.quantization["fit"]["bytes"] <= budget
    exact = our_logits(source, tokens)
    assert kl(exact, our_logits(fitted.weights, tokens)) < kl(exact, our_logits(plain.weights, tokens))
    assert not audit_report(fitted.weights, "validate.loader=none", source=source).rejections
    has_experts = any(layout.experts for layout in StoredModel(source).spec.layouts)
    assert has_experts == any("output Hessian" in step for step in fitted.report.quantization["left_undone"])
