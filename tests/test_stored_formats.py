"""What version 1 of each format stored still opens. See fixtures/README.md."""

import json
import shutil

import pytest

from quantgate import api
from quantgate.quantize.blocks import BlockSolver

from testing.helpers import FIXTURES, kl, our_logits, some_tokens, spy


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "v1", tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "tiny", tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_an_unfinished_run_resumes(stored, monkeypatch):
    shutil.copytree(stored / "unfinished", stored / "run/.unfinished")
    finished = json.loads((stored / "unfinished/state.json").read_text())["shards"]
    fresh = api.quantize("recipe.yaml", ["output=fresh", "validate.enabled=false"])
    blocks = spy(monkeypatch, BlockSolver, "quantize_block")
    resumed = api.quantize("recipe.yaml", ["output=run"])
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


@pytest.mark.slow
def test_a_stored_night_is_the_next_ones_baseline(stored):
    old = json.loads((stored / "history.jsonl").read_text())
    (record,) = api.nightly(
        "suite.yaml", ["output=.", "tolerance.time=100", "tolerance.memory=100", "tolerance.kl=1"]
    ).records
    assert record.status == "good" and record.baseline == old["night"]
