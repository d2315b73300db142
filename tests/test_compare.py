import json
import math

import pytest
import torch
from transformers import AutoTokenizer

from quantgate import api
from quantgate.cli import main
from quantgate.compare import scoring
from quantgate.evaluate.scoring import mean_and_margin, t_quantile
from quantgate.validate.probe_text import CLOSING_PROSE, PROSE

from testing.editing import copy_model, edit_json, edit_tensors
from testing.helpers import kl, quantize, spy, their_logits
from testing.tiny_types import ESSAY


@pytest.mark.parametrize(
    ("probability", "degrees", "tabled"), [(0.975, 1, 12.706), (0.95, 15, 1.753), (0.995, 10**4, 2.576)]
)
def test_t_quantiles_are_those_of_the_tables(probability, degrees, tabled):
    assert t_quantile(probability, degrees) == pytest.approx(tabled, rel=1e-3)


def test_the_interval_holds_the_true_mean_as_often_as_it_says():
    generator, counts = torch.Generator().manual_seed(0), torch.arange(200.0, 520, 20)
    draws = [mean_and_margin(counts * (3 + torch.randn(16, generator=generator)), counts, 0.95) for _ in range(300)]
    assert 0.91 <= sum(abs(mean - 3) <= margin for mean, margin in draws) / 300 <= 0.98


def test_checkpoints_are_ranked_and_a_copy_is_level(trained, rounded, tmp_path, monkeypatch, capsys):
    fine = quantize(trained, tmp_path / "bits=8", "method=rtn", "bits=8").folder
    copy = copy_model(fine / "unvalidated", tmp_path / "<b>copy")
    passes = spy(monkeypatch, scoring, "teacher_force")
    monkeypatch.chdir(tmp_path)
    assert main(["compare", str(rounded), "bits=8", "<b>copy", "output=page"]) == 0
    assert [runner.model.folder for runner, *_ in passes] == [trained, rounded, fine / "unvalidated", copy]
    stored = json.loads((tmp_path / "page/comparison.json").read_text())
    assert [standing["name"] for standing in stored["standings"]] == ["bits=8", "<b>copy", str(rounded)]
    assert [(pair["is_real"], pair["kl"] > 0) for pair in stored["differences"]] == [
        (False, False),
        *[(True, True)] * 2,
    ]
    assert list(stored["standings"][0]["kl_by_kind"]) == ["prose", "code", "chat"]
    assert (
        "bits=8 is the nearest to the source, but this text shows no difference from <b>copy" in capsys.readouterr().out
    )
    assert "<b>copy" not in (tmp_path / "page/comparison.html").read_text()


def test_figures_are_those_of_plain_transformers(trained, tmp_path):
    with edit_tensors(noisy := copy_model(trained, tmp_path / "noisy")) as tensors:
        tensors["model.layers.1.mlp.down_proj.weight"][:, ::3] = 0
    with edit_tensors(broken := copy_model(trained, tmp_path / "broken")) as tensors:
        tensors["model.layers.1.mlp.down_proj.weight"][0, 0] = torch.nan
    (text := tmp_path / "text.txt").write_text((PROSE + CLOSING_PROSE + ESSAY) * 3)
    keys = [f"source={trained}", f"text={text}", "tokens=1024", f"output={tmp_path}/page"]
    comparison = api.compare([broken, noisy], keys)
    windows = torch.tensor(AutoTokenizer.from_pretrained(trained)(text.read_text()).input_ids[:1024]).view(2, 512)
    wanted, got = (torch.stack([their_logits(folder, row.tolist()) for row in windows]) for folder in (trained, noisy))
    surprise = torch.nn.functional.cross_entropy(got[:, :-1].flatten(0, 1), windows[:, 1:].flatten())
    best, worst = comparison.standings
    assert (best.kl, best.perplexity) == pytest.approx((kl(wanted, got), math.exp(surprise)), rel=1e-3)
    assert best.top1 == pytest.approx(float((wanted.argmax(-1) == got.argmax(-1)).double().mean()), abs=2e-3)
    assert best.bytes == (noisy / "model.safetensors").stat().st_size and best.kl < best.kl_p99
    assert (worst.kl, worst.headroom) == (math.inf, 0) and comparison.differences[0].is_real


def test_what_cannot_be_compared_is_refused(trained, tmp_path):
    with edit_json(other := copy_model(trained, tmp_path / "other"), "tokenizer.json") as stored:
        vocabulary = stored["model"]["vocab"]
        vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (short := tmp_path / "short.txt").write_text(ESSAY)
    (theirs := tmp_path / "comparison.html").write_text("mine")
    source, output = f"source={trained}", f"output={tmp_path}/page"
    for checkpoints, keys, says in (
        ([trained, other], [output], "Add source="),
        ([trained, other], [source, output], "other: its vocabulary"),
        ([trained, trained], [source, output], "once"),
        ([trained], [source, output, f"text={short}"], "needs two"),
        ([trained], [source, f"output={tmp_path}"], "in the way"),
    ):
        with pytest.raises(api.BadInput, match=says):
            api.compare(checkpoints, keys)
    assert theirs.read_text() == "mine"


@pytest.mark.slow
def test_a_sweep_ends_in_the_comparison(trained, tmp_path, capsys):
    keys = [f"model={trained}", f"output={tmp_path}", "method=rtn", "bits=4,8", "validate.enabled=false"]
    assert main(["quantize", "-m", "smollm2-135m-g32", *keys]) == 0
    assert "bits=8 is the nearest to the source, and its lead is real" in capsys.readouterr().out
    assert (tmp_path / "comparison.html").exists()
