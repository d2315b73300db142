"""The solver's four steps, its stored plan, and the fingerprint that decides whether weights are reused."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from quantgate import api
from quantgate.commands import provenance, weights
from quantgate.model.run import stores
from quantgate.model.storage.stored import StoredModel
from quantgate.quantize import activations
from quantgate.quantize.activations import INPUTS_OF_BLOCK, SOURCE
from quantgate.quantize.loop import quantize_model
from quantgate.quantize.settings import SOLVER_REVISION, QuantizeSettings

from testing.editing import edit_json, load_tensors
from testing.helpers import SMALL_JOB, quantize


def with_tuner(monkeypatch, tuner):
    monkeypatch.setattr(weights, "quantize_model", partial(quantize_model, tuner=tuner))


def first_sequence(stream, kind):
    batch, tokens = next(stream.passes(kind))
    return batch.sequences[0], tokens.hidden[0, : batch.lengths[0]].clone()


@pytest.mark.parametrize("store", [stores.DeviceStore, stores.DiskStore])
def test_a_tuner_gets_the_blocks_inputs_and_the_sources_outputs_and_its_weights_go_on(
    trained, tmp_path, monkeypatch, store
):
    seen, down = [], "mlp.down_proj"

    def halve(solved, stream):
        seen.append((*first_sequence(stream, INPUTS_OF_BLOCK), first_sequence(stream, SOURCE)[1]))
        return {down: solved.weights[down]._replace(scales=solved.weights[down].scales / 2)}

    plain = quantize(trained, tmp_path / "plain", "format=compressed-tensors", *SMALL_JOB).weights
    with_tuner(monkeypatch, halve)
    monkeypatch.setattr(activations, "choose_store", lambda *arguments: store)
    tuned = quantize(trained, tmp_path / "tuned", "format=compressed-tensors", *SMALL_JOB).weights
    scales = f"model.layers.0.{down}.weight_scale"
    assert torch.equal(2 * load_tensors(tuned)[scales], load_tensors(plain)[scales])
    (tokens, first_inputs, first_outputs), (_, second_inputs, _) = seen
    for folder, at, found in ((trained, 0, first_inputs), (trained, 1, first_outputs), (tuned, 1, second_inputs)):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
        wanted = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states[at][0]
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_a_tuner_that_changes_nothing_leaves_the_same_bytes(trained, tmp_path, monkeypatch):
    plain = quantize(trained, tmp_path / "plain", *SMALL_JOB).report
    with_tuner(monkeypatch, lambda solved, stream: {})
    assert quantize(trained, tmp_path / "tuned", *SMALL_JOB).report.files == plain.files


def test_the_stored_plan_is_what_the_files_hold_and_another_plan_is_not_reused(qwen, tmp_path):
    job = (qwen, tmp_path, "method=rtn", "modules.bits=[down_proj:8]", "modules.skip=[o_proj]")
    result = quantize(*job)
    plan = {name: entry["scheme"] for entry in result.report.quantization["plan"] for name in entry["modules"]}
    stored = StoredModel(result.weights)
    assert plan.keys() == {*stored.locations, "model.embed_tokens"}
    assert {name: scheme["bits"] for name, scheme in plan.items() if scheme} == {
        name: scheme.bits for name, scheme in stored.schemes.items()
    }
    assert quantize(*job).report.files == result.report.files
    with edit_json(tmp_path / "report", "report.json") as report:
        report["quantization"]["plan"][1]["scheme"]["bits"] = 8
    with pytest.raises(api.BadInput, match="another source, data or settings"):
        quantize(*job)


def test_a_new_setting_counts_once_it_is_set():
    @dataclass(kw_only=True)
    class Later(QuantizeSettings):
        steps: int = 0

    today = provenance._hashed_settings(QuantizeSettings(), QuantizeSettings)
    assert provenance._hashed_settings(Later(), Later) == today
    assert provenance._hashed_settings(Later(steps=5), Later) == today | {"steps": 5}


def test_a_new_revision_of_the_solver_reuses_no_weights(qwen, tmp_path, monkeypatch):
    quantize(qwen, tmp_path, "method=rtn")
    monkeypatch.setattr(provenance, "SOLVER_REVISION", SOLVER_REVISION + 1)
    with pytest.raises(api.BadInput, match="another source, data or settings"):
        quantize(qwen, tmp_path, "method=rtn")
