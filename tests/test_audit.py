"""Edits that only the files show, each with its right verdict. No cell runs."""

import json

import pytest
import torch
from safetensors.torch import save_file

from quantgate.api import BadInput, RunFailed
from quantgate.evaluate.teacher_forcing import Row
from quantgate.model.run.attention import Span
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.model.structure import skeleton
from quantgate.model.structure.layout import Site
from quantgate.validate import limits
from quantgate.validate.checks.ranges import Peak, Ranges
from quantgate.validate.probes import Probe
from quantgate.validate.settings import GateSettings

from testing.editing import INDEX, copy_model, edit_json, edit_tensors, load_tensors, write_gptq
from testing.helpers import audited, messages, quantize, some_tokens, their_logits, validate
from testing.tiny_types import save_random_model

BLOCK, EMBEDDING = "model.layers.1", "model.embed_tokens.weight"
TRANSFORMERS = {"engines": ["transformers"]}


def rejections(folder, source=None, **keys):
    return audited(folder, source, **keys)[0].rejections


def setting(name="config.json", **changes):
    def edit(folder):
        with edit_json(folder, name) as content:
            content.update(changes)

    return edit


def generating(**changes):
    return setting("generation_config.json", **changes)


def writing(name, content):
    return lambda folder: (folder / name).write_text(json.dumps(content))


def scaling(name, part, factor):
    def edit(folder):
        with edit_tensors(folder) as tensors:
            tensors[name][part] *= factor

    return edit


def naming_other_weights(folder):
    save_file(load_tensors(folder), folder / "old.safetensors")
    setting(transformers_weights="old.safetensors")(folder)


def dropping(name, *path):
    def edit(folder):
        with edit_json(folder, name) as content:
            del (content[path[0]] if len(path) > 1 else content)[path[-1]]

    return edit


@pytest.mark.parametrize(
    ("edit", "keys", "says"),
    [
        (setting("tokenizer.json", decoder=None), {}, "and those back into"),
        (setting("tokenizer.json", decoder={"type": "Fuse"}), {}, "and those back into"),
        (naming_other_weights, {}, "would load old.safetensors"),
        (setting(transformers_weights="../x.safetensors"), {}, "cannot read the weights"),
        (dropping(INDEX, "metadata"), {}, f"cannot read {INDEX}"),
        (writing("consolidated.safetensors", {}), {}, "in the place of the weights"),
        (writing("adapter_config.json", {}), {}, "loads an adapter"),
        (writing("quantize_config.json", {"bits": 8}), {}, "contradicts config.json in the bits"),
        (writing("quantize_config.json", {"format": "gptq_v2"}), {}, "contradicts config.json in the zero_offset"),
        (generating(suppress_tokens=[2]), {}, "does not stop"),
        (generating(min_new_tokens=5000), {}, "does not stop"),
        (generating(sequence_bias=[[[2], -1000.0]]), {}, "does not stop"),
        (generating(do_sample=True, temperature=0.0), {}, "cannot generate"),
        (generating(repetition_penalty=-1.0), {}, "cannot generate"),
        (generating(num_return_sequences=3), {}, "cannot generate"),
        (dropping("generation_config.json", "eos_token_id"), TRANSFORMERS, "never stops"),
        (dropping("config.json", "quantization_config", "sym"), {}, "needs the key sym"),
        (scaling(f"{BLOCK}.input_layernorm.weight", ..., 0), {}, "gains of"),
        (scaling("model.norm.weight", ..., 0), {}, "gains of"),
        (scaling(f"{BLOCK}.mlp.down_proj.scales", ..., 0), {}, "scales of"),
        (scaling(EMBEDDING, slice(300, 400), 0), {}, "100 ordinary tokens"),
        (setting(max_position_embeddings=128), {}, "context of 128"),
        (setting(max_position_embeddings=32), {"language": False}, "context of 32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_rejects_without_a_source(editable, monkeypatch, least_context, edit, keys, says):
    monkeypatch.setattr(limits, "LEAST_CONTEXT", least_context)
    edit(editable)
    assert says in messages(rejections(editable, **keys))


@pytest.mark.parametrize(
    ("edit", "keys"),
    [
        (writing("consolidated.safetensors", {}), TRANSFORMERS),
        (writing("quantize_config.json", {"bits": 4, "group_size": 32, "sym": True, "damp_percent": 0.01}), {}),
        (generating(do_sample=True, temperature=0.6, top_p=0.9, top_k=20, repetition_penalty=1.1), {}),
        (generating(cache_implementation="hybrid", max_length=4096, num_beams=2, pad_token_id=-1), {}),
        (lambda folder: (folder / "generation_config.json").unlink(), TRANSFORMERS),
        (dropping("config.json", "quantization_config", "sym"), TRANSFORMERS),
        (scaling(EMBEDDING, slice(0, 2), 0), {}),
    ],
)
def test_a_healthy_variant_passes_without_a_source(editable, edit, keys):
    edit(editable)
    assert not rejections(editable, **keys)


def test_the_zeros_of_a_deepened_model_and_of_padding_are_legitimate(tmp_path):
    with edit_tensors(source := save_random_model(tmp_path / "source", "gemma2", vocab_size=2048)) as tensors:
        tensors[EMBEDDING][1024:] = 0
        # Gemma adds 1 to a norm's weight.
        for name in ("self_attn.o_proj", "mlp.down_proj", "input_layernorm"):
            tensors[f"{BLOCK}.{name}.weight"].zero_()
    folder = quantize(source, tmp_path / "run", "method=rtn").weights
    scaling(f"{BLOCK}.mlp.down_proj.scales", ..., 0)(folder)
    assert not rejections(folder)


@pytest.mark.parametrize(
    ("edit", "module"),
    [
        (scaling(f"{BLOCK}.mlp.up_proj.scales", (..., 7), 64), f"{BLOCK}.mlp.up_proj"),
        (scaling(f"{BLOCK}.mlp.up_proj.scales", (..., 7), 2), f"{BLOCK}.mlp.up_proj"),
        (scaling(f"{BLOCK}.mlp.up_proj.scales", (..., 7), -1), f"{BLOCK}.mlp.up_proj"),
        (scaling(f"{BLOCK}.self_attn.v_proj.scales", (..., 7), 0.25), f"{BLOCK}.self_attn.v_proj"),
        (scaling(f"{BLOCK}.mlp.gate_proj.scales", (..., 7), 2), f"{BLOCK}.mlp.gate_proj"),
        (scaling(f"{BLOCK}.mlp.down_proj.scales", (3, 7), 16), f"{BLOCK}.mlp.down_proj"),
        (scaling(f"{BLOCK}.input_layernorm.weight", 7, 4), f"{BLOCK}.input_layernorm"),
        (scaling("model.norm.weight", 7, 1.2), "model.norm"),
        (scaling(EMBEDDING, (..., 7), 1.2), "model.embed_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_to_one_channel_is_not_averaged_away(editable, trained, edit, module):
    edit(editable)
    assert module in [finding.module for finding in rejections(editable, trained)]


def test_without_an_entry_only_factors_that_pair_up_are_a_fold(tmp_path):
    source = save_random_model(tmp_path / "source", "olmo", num_hidden_layers=1)
    for channel, rejected in ((7, False), (8, True)):
        folder = copy_model(source, tmp_path / str(channel))
        scaling("model.layers.0.mlp.up_proj.weight", 7, 4)(folder)
        scaling("model.layers.0.mlp.down_proj.weight", (..., channel), 0.25)(folder)
        assert bool(rejections(folder, source)) == rejected


YARN = {"factor": 2.0, "original_max_position_embeddings": 1152}


@pytest.mark.parametrize(
    ("ours", "theirs", "rejected"),
    [
        ({"is_causal": False}, {}, True),
        ({"a_key_of_some_engine": 1}, {}, True),
        ({}, {"dual_chunk_attention_config": {"chunk_size": 8}}, True),
        ({"rope_scaling": YARN | {"type": "yarn", "beta_fast": 16}}, {"rope_scaling": YARN | {"type": "yarn"}}, True),
        (
            {"rope_scaling": YARN | {"rope_type": "yarn", "beta_fast": 32}},
            {"rope_scaling": YARN | {"type": "yarn"}},
            False,
        ),
        ({"is_causal": True, "layer_types": ["full_attention"] * 2, "sliding_window": None}, {}, False),
        ({"unsloth_version": "1", "max_length": 20, "_attn_implementation_autoset": True}, {}, False),
    ],
)
def test_configs_are_compared_by_meaning(trained, tmp_path, ours, theirs, rejected):
    folders = [copy_model(trained, tmp_path / name) for name in ("ours", "theirs")]
    for folder, changes in zip(folders, (ours, theirs), strict=True):
        with edit_json(folder) as config:
            config.update(changes, rope_theta=config.pop("rope_parameters")["rope_theta"])
            del config["mlp_bias" if folder.name == "ours" else "head_dim"]
    assert {finding.check for finding in rejections(*folders)} == ({"source"} if rejected else set())


@pytest.mark.parametrize("change", [{"pad_token_id": 1024}, {"configuration_files": ["config.1.0.json"]}])
def test_a_config_that_transformers_cannot_use_rejects(editable, tmp_path, change):
    setting(**change)(editable)
    assert [finding.check for finding in validate(editable, tmp_path / "out").report.rejections] == ["files"]


@pytest.mark.parametrize("broken", ["transformers.AutoConfig.from_pretrained", "transformers.LlamaModel.__init__"])
def test_a_failure_of_transformers_is_no_damage(editable, tmp_path, monkeypatch, broken):
    # A config that has not been analysed before.
    setting(rms_norm_eps=1e-7 * len(broken))(editable)
    monkeypatch.setattr(broken, lambda *arguments, **options: skeleton.renamed)
    with pytest.raises(RunFailed, match="also with its default config"):
        validate(editable, tmp_path / "out")


def test_a_packed_tied_embedding_is_unsupported_and_not_damaged(editable, tmp_path):
    with edit_tensors(editable) as tensors:
        tensors["model.embed_tokens.qweight"] = tensors.pop(EMBEDDING).int()
    with pytest.raises(BadInput, match="packed embedding that the head is tied to is not supported"):
        validate(editable, tmp_path / "out")


def test_a_module_that_is_left_unquantized_without_a_word_rejects_for_transformers(editable, trained):
    with edit_tensors(editable) as tensors:
        for suffix in ("qweight", "qzeros", "scales", "g_idx"):
            del tensors[f"{BLOCK}.mlp.down_proj.{suffix}"]
        tensors[f"{BLOCK}.mlp.down_proj.weight"] = load_tensors(trained)[f"{BLOCK}.mlp.down_proj.weight"]
    assert not rejections(editable) and "stored unquantized" in messages(rejections(editable, **TRANSFORMERS))


def test_a_source_whose_checkpoints_would_all_be_rejected_is_refused_before_any_work(trained, tmp_path):
    generating(suppress_tokens=[2])(source := copy_model(trained, tmp_path / "source"))
    with pytest.raises(BadInput, match="does not stop"):
        quantize(source, tmp_path / "run", "validate.enabled=true")


def test_one_coarse_module_hardly_loosens_the_limit_on_kl(trained, tmp_path):
    def limit(name, *keys):
        folder = quantize(trained, tmp_path / name, "method=rtn", *keys).weights
        return limits.source_kl(audited(folder, trained)[1].predicted_error)

    write_gptq(coarse := copy_model(trained, tmp_path / "coarse"), bits=3)
    fine, mixed, plain = limit("8", "bits=8"), limit("one", "bits=8", "modules.bits=[layers.0.*.o_proj:4]"), limit("4")
    assert 0.1 < fine < mixed < plain / 3 and 1 < plain < 1.6
    assert plain < limits.source_kl(audited(coarse, trained)[1].predicted_error) == limits.MOST_SOURCE_KL


def test_finite_hot_spots_do_not_hide_an_infinite_one(trained):
    row = Row(Probe(name="text", kind="text", tokens=(5,), answer_tokens=0), 0, 5)
    ranges = Ranges(StoredModel(trained), [row], [1])
    for number, peak in enumerate([1e5] * 6 + [torch.inf]):
        ranges.add(Site(f"module{number}", "residual sum" if number > 4 else "output"), Peak(peak, row))
    findings = ranges.findings(None, GateSettings(dtypes=["bf16"]), Tokenizer(trained))
    assert [finding.module for finding in findings if finding.severity == "reject"] == ["module6"]


def test_a_capped_head_is_measured_before_its_cap(tmp_path):
    folder = save_random_model(tmp_path / "model", "gemma2", final_logit_softcapping=0.5, max_position_embeddings=16)
    ranges = validate(folder, tmp_path / "out", "validate.language=false").report.ranges
    assert next(entry["peak"] for entry in ranges if entry["module"] == "lm_head") > 1


@pytest.mark.parametrize("length", [64, 600])
def test_long_rope_takes_its_factors_by_the_length_that_is_served(tmp_path, length):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "rope_theta": 1e4}
    folder = save_random_model(
        tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=550, pad_token_id=0
    )
    runner, tokens = (
        Runner(audited(folder, lengths=[length])[1].model, torch.float32, torch.device("cpu")),
        some_tokens(length),
    )
    # transformers decides by the length of the whole input.
    ours = runner.logits(runner.forward([Span(32)], tokens[:32]))
    torch.testing.assert_close(ours, their_logits(folder, tokens)[:32], atol=1e-4, rtol=0)
