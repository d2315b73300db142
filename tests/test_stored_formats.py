"""What earlier releases stored still opens. See fixtures/README.md."""

import json
import shutil

import pytest

from quantgate import api
from quantgate.quantize.blocks import BlockSolver

from testing.helpers import FIXTURES, kl, our_logits, some_tokens, spy

NVFP4_KEYS = ["method=awq", "scheme=NVFP4", "kv_cache=fp8", "modules.skip=[layers.1.mlp.down_proj]"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "v1", tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "53572b1", tmp_path / "later")
    shutil.copytree(FIXTURES / "tiny", tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.mostly_slow
@pytest.mark.parametrize(("folder", "keys"), [("unfinished", []), ("later/unfinished", NVFP4_KEYS)])
def test_an_unfinished_run_resumes(stored, monkeypatch, folder, keys):
    shutil.copytree(stored / folder, stored / "run/.unfinished")
    finished = json.loads((stored / folder / "state.json").read_text())["shards"]
    fresh = api.quantize("recipe.yaml", ["output=fresh", "validate.enabled=false", *keys])
    blocks = spy(monkeypatch, BlockSolver, "quantize_block")
    resumed = api.quantize("recipe.yaml", ["output=run", *keys])
    assert resumed.accepted and [index for _, index, _ in blocks] == [1]
    assert finished.items() <= resumed.report.files.items()
    # Another CPU may have made the first block, so the bytes may differ from this one's.
    exact, tokens = our_logits(stored / "tiny", some_tokens()), some_tokens()
    assert kl(exact, our_logits(resumed.weights, tokens)) < 1.3 * kl(exact, our_logits(fresh.weights, tokens))


def test_a_report_opens_whole_and_its_weights_do_not_count_as_stale(stored):
    report = api.Report.load(stored / "report.json")
    assert json.loads((stored / "report.json").read_text()).items() <= json.loads(report.to_json()).items()
    new = api.quantize("recipe.yaml", ["output=run", "validate.enabled=false"]).report
    assert new.quantization["fingerprint"] == report.quantization["fingerprint"]


def test_a_finished_run_opens_whole_and_keeps_its_weights(stored, monkeypatch):
    old = json.loads((path := stored / "later/finished/report/report.json").read_text())
    assert old.items() <= json.loads(api.Report.load(path).to_json()).items()
    blocks = spy(monkeypatch, BlockSolver, "quantize_block")
    again = api.quantize("recipe.yaml", ["output=later/finished", "modules.bits=[down_proj:8]"])
    assert again.accepted and not blocks and again.report.files == old["files"]


@pytest.mark.slow
def test_a_stored_comparison_is_replaced_by_one_with_all_its_fields(stored, rounded):
    old = json.loads((path := stored / "later/comparison/comparison.json").read_text())
    api.compare(["later/finished", str(rounded)], ["output=later/comparison", "source=tiny"])
    new = json.loads(path.read_text())
    assert old.keys() <= new.keys() and old["differences"][0].keys() <= new["differences"][0].keys()
    assert old["standings"][0].keys() <= new["standings"][0].keys()
    assert new["standings"][0]["kl"] == pytest.approx(old["standings"][0]["kl"], rel=1e-3)


@pytest.mark.slow
def test_a_stored_night_is_the_next_ones_baseline(stored):
    old = json.loads((stored / "history.jsonl").read_text())
    (record,) = api.nightly(
        "suite.yaml", ["output=.", "tolerance.time=100", "tolerance.memory=100", "tolerance.kl=1"]
    ).records
    assert record.status == "good" and record.baseline == old["night"]
