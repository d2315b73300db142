"""The streamed backward pass, against autograd on the whole model in plain transformers."""

import gc
import weakref
from contextlib import contextmanager, nullcontext

import pytest
import torch
from transformers import AutoConfig

from quantgate.checkpoint.files import read_config
from quantgate.checkpoint.scheme import FP8, ActivationScheme
from quantgate.core.errors import Unsupported
from quantgate.kernels import ops, reference
from quantgate.model.run import gradients, replay
from quantgate.model.run.block import _all_reduce
from quantgate.model.run.gradients import backpropagate
from quantgate.model.run.quantizers import Quantizer
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.families import FAMILIES

from testing.editing import copy_model, edit_tensors
from testing.helpers import some_tokens
from testing.tiny_types import TYPES, auto_class, save_random_model

CPU = torch.device("cpu")
SEQUENCES = [some_tokens(length, seed) for seed, length in enumerate((24, 24, 17))]
TARGETS = torch.tensor(some_tokens(65, seed=9))
ENTRIES = [name for name in TYPES if FAMILIES.keys() & {name, f"{name}_text"} or name == "mistral3"]


def cross_entropy(rows, logits):
    return torch.nn.functional.cross_entropy(logits, TARGETS[rows], reduction="sum")


def streamed_gradients(folder):
    """Return the loss, and by transformers' path each tensor's part with its gradient."""
    model, found = StoredModel(folder), []

    @contextmanager
    def watch(block):
        path, wanted = model.spec.skeleton.block_path(block.index), []
        for name, held in block.layout.tensors.items():
            wanted += [(f"{path}.{held.path}", ..., block.tensor(name), False)] * held.is_float
        for name, shape in block.layout.linears.items():
            location, linear = shape.stacked or shape.location, block.linears[name]
            form = next((experts.form for experts in block.layout.experts if experts.path == shape.path), None)
            leaf = (form.down if shape.writes else form.up).name if form else "weight"
            wanted.append((f"{path}.{shape.path}.{leaf}", location.part, linear.dense(), not location.transposed))
            if linear.bias is not None:
                bias = f"{leaf}_bias" if form else "bias"
                wanted.append((f"{path}.{shape.path}.{bias}", location.bias_part, linear.bias, False))
        for _, _, tensor, _ in wanted:
            tensor.requires_grad_()
        yield
        for path, part, tensor, is_turned in wanted:
            gradient = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
            found.append((path, part, gradient.T if is_turned else gradient))

    return backpropagate(Runner(model, torch.float32, CPU, editable=True), SEQUENCES, cross_entropy, watch).loss, found


def their_gradients(folder):
    kind = auto_class(AutoConfig.from_pretrained(folder))
    model = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    tensors = {name: tensor.requires_grad_() for name, tensor in model.state_dict(keep_vars=True).items()}
    logits = [model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0] for tokens in SEQUENCES]
    (loss := cross_entropy(slice(None), torch.cat(logits))).backward()
    zero = torch.zeros_like
    return loss.item(), {name: zero(one) if one.grad is None else one.grad for name, one in tensors.items()}


def test_every_type_with_an_entry_is_tested(of_type):
    assert {read_config(of_type(name)).get("text_config", {"model_type": name})["model_type"] for name in ENTRIES} == {
        *FAMILIES
    }


@pytest.mark.mostly_slow("llama-True", "llama-False", "gemma2-True", "gemma4-True", "qwen2_moe-False")
@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize("model_type", ENTRIES)
def test_every_tensor_of_every_block_gets_transformers_gradient(of_type, model_type, onednn, monkeypatch):
    monkeypatch.setattr(reference, "prefers_onednn", lambda: onednn and torch.backends.mkldnn.is_available())
    monkeypatch.setitem(replay.CHUNK_TOKENS, "cpu", 48)
    monkeypatch.setattr(gradients, "LOSS_TOKENS", 20)
    (loss, found), (their_loss, wanted) = streamed_gradients(of_type(model_type)), their_gradients(of_type(model_type))
    assert loss == pytest.approx(their_loss, rel=1e-5)
    blocks = StoredModel(of_type(model_type)).spec.skeleton.blocks_path
    assert {path for path, _, _ in found} == {path for path in wanted if path.startswith(f"{blocks}.")}
    # Some gradients are zero but for rounding, such as that of a factor before the final norm.
    noise = 1e-7 * max(gradient.norm() for gradient in wanted.values())
    for path, part, gradient in found:
        assert (gradient - wanted[path][part]).norm() <= 1e-4 * wanted[path][part].norm() + noise, path


def live_bytes():
    gc.collect()
    tensors = (item for item in gc.get_objects() if type(item) is torch.Tensor and item.is_cpu and not item.is_mkldnn)
    return sum({(storage := one.untyped_storage()).data_ptr(): storage.nbytes() for one in tensors}.values())


@pytest.mark.slow
def test_memory_follows_one_block_whatever_the_depth(tmp_path):
    def most_held(depth):
        model, alive, held = StoredModel(save_random_model(tmp_path / str(depth), num_hidden_layers=depth)), [], []

        @contextmanager
        def watch(block):
            alive.append(weakref.ref(block.linears["mlp.down_proj"].dense().requires_grad_()))
            yield
            if block.index in (0, depth - 1):
                held.append(live_bytes() - before)
                assert sum(weight() is not None for weight in alive) == 1

        before = live_bytes()
        backpropagate(Runner(model, torch.float32, CPU, editable=True), SEQUENCES, cross_entropy, watch)
        return max(held)

    # One more block's input would be 3% more.
    assert most_held(12) <= 1.01 * most_held(2)


def test_a_packed_checkpoint_has_the_gradients_of_its_values(rounded, trained, tmp_path):
    with edit_tensors(dense := copy_model(trained, tmp_path / "dense")) as tensors:
        stored = StoredModel(rounded)
        tensors |= {f"{name}.weight": stored.dense(name, CPU).T.contiguous() for name in stored.schemes}
    for (_, _, one), (_, _, other) in zip(streamed_gradients(rounded)[1], streamed_gradients(dense)[1], strict=True):
        assert (one - other).norm() <= 1e-4 * other.norm()


def test_a_path_without_gradients_raises(rounded):
    weight = StoredModel(rounded).weight("model.layers.0.mlp.up_proj")
    paths = [lambda x: ops.dequant_matmul(x, weight.operand()), Quantizer(ActivationScheme(FP8))]
    paths.append(lambda x: _all_reduce(lambda own: [own, own], None, (), x))
    if (arranged := ops.arrange(weight.dequantize())).is_mkldnn:
        paths.append(lambda x: ops.matmul(x, arranged))
    for path in paths:
        x = torch.randn(3, weight.shape[0], requires_grad=True)
        result = path(x)
        assert torch.equal(result, path(x.detach()))
        with pytest.raises(NotImplementedError, match="has no gradient"):
            (result.sum() + x.sum()).backward()


def test_a_model_whose_blocks_fill_a_list_for_each_other_is_refused(trained):
    (model := StoredModel(trained)).spec.fills_containers = True
    with pytest.raises(Unsupported, match="no gradient can follow"):
        backpropagate(Runner(model, torch.float32, CPU, editable=True), SEQUENCES, cross_entropy, nullcontext)
