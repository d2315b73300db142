import shutil

import pytest

from quantgate import api
from quantgate.cli import main

from editing import copy_model, edit_json, load_tensors
from helpers import quantize


@pytest.mark.parametrize("overrides", [[], ["format=awq"], ["sym=false", "modules.skip=[o_proj]", "bits=8"]], ids=str)
def test_the_sizes_are_those_of_the_files(qwen, tmp_path, overrides):
    plan = api.plan("smollm2-135m-g32", [f"model={qwen}", "method=rtn", *overrides])
    weights = quantize(qwen, tmp_path, "method=rtn", *overrides).weights
    sizes = [sum(tensor.nbytes for tensor in load_tensors(folder).values()) for folder in (qwen, weights)]
    assert [plan.source_bytes, plan.output_bytes] == pytest.approx(sizes, rel=1e-3) and not plan.shortages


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
