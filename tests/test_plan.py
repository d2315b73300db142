import json
import shutil

import pytest

from quantgate import api
from quantgate.checkpoint.files import read_json
from quantgate.cli import main
from quantgate.commands import estimates
from quantgate.validate.cost import Requests
from quantgate.validate.settings import GateSettings
from quantgate.validate.tasks.recovery import task_requests

from testing.editing import copy_model, edit_json, load_tensors
from testing.helpers import quantize
from testing.synthetic import QWEN_72B
from testing.tiny_types import save_random_model


@pytest.mark.parametrize("overrides", [[], ["format=awq"], ["sym=false", "modules.skip=[o_proj]", "bits=8"]], ids=str)
def test_the_sizes_are_those_of_the_files(qwen, tmp_path, overrides):
    plan = api.plan("smollm2-135m-g32", [f"model={qwen}", "method=rtn", *overrides])
    weights = quantize(qwen, tmp_path, "method=rtn", *overrides).weights
    assert plan.source_bytes == sum(tensor.nbytes for tensor in load_tensors(qwen).values()) and not plan.shortages
    # The headers are counted generously.
    spare = plan.output_bytes - sum(path.stat().st_size for path in weights.glob("*.safetensors"))
    assert 0 <= spare < 60 * len(load_tensors(weights))


@pytest.mark.slow
def test_a_72b_model_is_planned_and_refused_from_its_config(qwen, tmp_path, capsys, monkeypatch):
    with edit_json(source := copy_model(qwen, tmp_path / "source")) as config:
        config |= {"hidden_size": 8192, "intermediate_size": 29568, "num_attention_heads": 64, "vocab_size": 152064}
        config |= {"num_key_value_heads": 8, "num_hidden_layers": 80, "max_position_embeddings": 32768}
        del config["layer_types"]
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=20 << 30))
    overrides = [f"model={source}", f"output={tmp_path}/run", "group_size=128", "validate.tp=[8]"]
    assert main(["plan", "qwen72b-g32", *overrides]) == 2
    said = capsys.readouterr().out
    # Qwen2.5-72B has 72.7 billion parameters.
    assert "135.43 GiB becomes" in said and "intermediate_size to 29,696" in said and "GiB of disk in" in said
    with pytest.raises(api.BadInput, match="does not fit this machine"):
        api.quantize("qwen72b-g32", [*overrides, "calibration.data=self"])


@pytest.fixture(scope="module")
def only_a_config(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("72b")).joinpath("config.json").write_text(json.dumps(QWEN_72B))
    return f"model={folder}"


@pytest.mark.slow
def test_a_card_that_is_not_here_is_planned_for_from_a_config(only_a_config, capsys):
    on_h100, on_a100 = (api.plan("qwen72b-g32", [only_a_config, f"device={card}"]) for card in ("h100", "A100"))
    # `make bench NAME=projection` counts 57 minutes, and 50 GiB for quantizing.
    assert on_h100.seconds == pytest.approx(57 * 60, rel=0.15) and 50 < on_h100.gpu_bytes / 2**30 < 60
    assert on_h100.stage_seconds.keys() > {"quantizing", "search", "TP=2"} and on_a100.seconds > 1.5 * on_h100.seconds
    assert {row["tp"] for row in on_h100.engines if row["loads"] == "yes"} == {1, 2, 4, 8}
    assert main(["plan", "qwen72b-g32", only_a_config, "device=h100", "validate.serve=vllm"]) == 0
    assert "assumed rates for one H100" in capsys.readouterr().out
    assert main(["plan", "qwen72b-g32", only_a_config, "device=l4", "validate.lengths=[32000,32700]"]) == 2
    assert "GiB of GPU memory" in capsys.readouterr().out


@pytest.mark.slow
def test_a_source_that_does_not_fit_makes_tasks_take_a_day(only_a_config, monkeypatch):
    # gsm8k with its five examples.
    monkeypatch.setattr(estimates, "task_requests", lambda settings: [Requests(1319, 850, 256)])
    small, large = (api.plan("qwen72b-g32", [only_a_config, f"device={card}"]) for card in ("h100", "b200"))
    assert 20 < small.stage_seconds["tasks"] / 3600 < 40 and large.stage_seconds["tasks"] < small.stage_seconds["tasks"]
    assert "do not fit and are read again" in small.warnings[0]


@pytest.mark.parametrize(("kind", "number", "answer_tokens"), [("choice", 3 * 10, 0), ("writing", 10, 8)])
def test_a_tasks_requests_are_counted(qwen, task_file, kind, number, answer_tokens):
    (found,) = task_requests(GateSettings(tasks=[str(task_file(kind))], task_limit=10))
    assert (found.number, found.answer_tokens) == (number, answer_tokens) and 20 < found.prompt_tokens < 100
    keys = [f"model={qwen}", "method=rtn", f"validate.tasks=[{task_file(kind)}]"]
    assert api.plan("smollm2-135m-g32", keys).stage_seconds["tasks"] > 0


def test_a_model_is_padded_for_a_tp_that_the_gate_does_not_run(tmp_path):
    source = save_random_model(tmp_path / "source", intermediate_size=384, max_position_embeddings=24)
    keys = ["method=rtn", "group_size=64", "validate.enabled=true", "validate.language=false", "repair.enabled=true"]
    keys += ["validate.dtypes=[bf16]", "repair.pad_tp=[4]", "modules.skip=[o_proj]"]
    result = quantize(source, tmp_path / "run", *keys)
    assert result.accepted and {cell.tp for cell in result.report.cells} == {1}
    assert read_json(result.weights / "config.json")["intermediate_size"] == 512
