import json
import random
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from quantgate import api
from quantgate.checkpoint.files import hash_files
from quantgate.cli import main
from quantgate.commands import nightly as nightly_command
from quantgate.commands.jobs import JobResult
from quantgate.config.suites import load_suite
from quantgate.nightly.history import Record, append_record, read_history

from testing.editing import copy_model, edit_tensors, scale_residual
from testing.helpers import QUICK_GATE, contents

QUICK = [*QUICK_GATE, "validate.dtypes=[fp16]"]


def write_suite(folder, entries):
    (path := folder / "suite.yaml").write_text(json.dumps(entries))
    return str(path)


@pytest.mark.slow
def test_a_planted_fault_is_named_and_a_broken_entry_stops_nothing(editable, tmp_path, capsys):
    watched = {"name": "watched", "checkpoint": str(editable), "overrides": QUICK}
    arguments = ["nightly", write_suite(tmp_path, [watched]), f"output={tmp_path}/nights"]
    assert main(arguments) == 0
    with edit_tensors(editable) as tensors:
        tensors["model.layers.1.mlp.down_proj.scales"][0, 0] = float("nan")
    write_suite(tmp_path, [{"recipe": "smollm2-135m-g32", "overrides": ["bitz=4"]}, watched])
    assert main(arguments) == 2
    said = capsys.readouterr().out
    assert "REGRESSED watched: Rejected: model.layers.1.mlp.down_proj" in said and "checkpoint files: " in said
    assert "BROKEN smollm2-135m-g32: There is no key bitz" in said
    junit = ElementTree.parse(tmp_path / "nights/junit.xml").getroot()
    assert [case[0].tag for case in junit] == ["error", "failure"] and junit.get("failures") == "1"
    opening = (tmp_path / "nights/index.html").read_text().partition("<h2>")[0]
    assert ">0 of 2 good, 1 regressed and 1 broken</h1>" in opening and "Its log says why" in opening
    links = ["runs/smollm2-135m-g32/job.log", "runs/watched/report/report.html", "runs/watched/job.log"]
    assert re.findall('href="(.*?)"', opening) == links and all((tmp_path / "nights" / to).exists() for to in links)
    first = read_history(tmp_path / "nights/history.jsonl")[0]
    assert first.status == "good" and first.figures["memory"] > 0.1 and first.figures["headroom"] > 1


@pytest.fixture
def night(monkeypatch, tmp_path):
    """Runs a night whose one job reports the given figures."""
    suite = write_suite(tmp_path, [{"checkpoint": "org/name"}])

    def run(*overrides, kl=0.1, headroom=8.0, time=100.0, memory=2.0, gpu_gib=40, torch="2.13", findings=()):
        report = api.Report(
            verdict="rejected" if findings else "accepted",
            findings=list(findings),
            quality={"kl_source": kl},
            ranges=[{"place": "output", "peak": 1.0, "headroom": headroom}],
            versions={"torch": torch},
            peak_gpu_bytes=30 << 30,
            quantization={"peak_gpu_bytes": gpu_gib << 30},
        )
        outcome = JobResult(int(bool(findings)), report, {"time": time, "memory": memory})
        monkeypatch.setattr(nightly_command, "run_jobs", lambda *unused: [outcome])
        return api.nightly(suite, [f"output={tmp_path}", *overrides]).records[0]

    return run


@pytest.mark.parametrize(
    ("noise", "worse", "says"),
    [
        ({"kl": 0.11}, {"kl": 0.15}, "KL went from 0.11 to 0.15"),
        ({"kl": 0.05}, {"kl": None}, "KL went from 0.05 to –"),
        ({"headroom": 7.5}, {"headroom": 4.0}, "Headroom went"),
        ({"time": 130.0}, {"time": 300.0}, "Time went"),
        ({"memory": 2.2}, {"memory": 4.0}, "Memory went"),
        ({"gpu_gib": 20}, {"gpu_gib": 50}, "GPU memory went from 30.00 GiB to 50.00 GiB"),
    ],
)
def test_noise_passes_and_a_bad_night_never_becomes_the_baseline(night, noise, worse, says):
    assert night().status == night(**noise).status == "good"
    for _ in range(2):
        record = night(**worse, torch="2.14")
        assert (record.status, record.exit_code, record.changes) == ("regressed", 1, ["torch: 2.13 to 2.14"])
        assert says in record.problems[0]
    assert night("rebaseline=true", **worse).status == night(**worse).status == "good"


@pytest.mark.parametrize("name", ["index.html", "summary.md", "junit.xml", "history.jsonl"])
def test_a_users_own_page_is_not_overwritten(night, tmp_path, name):
    assert night().status == night().status == "good"
    (tmp_path / name).write_text("<testsuites># Mine\n")
    before = contents(tmp_path)
    with pytest.raises(api.BadInput, match=f"{name} is .*quantgate did not write it"):
        night()
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "damage", [{"figures": {"kl": "x"}}, {"versions": []}, {"status": 5}, {"night": None}], ids=str
)
def test_a_damaged_history_is_named(night, tmp_path, damage):
    night()
    (path := tmp_path / "history.jsonl").write_text(json.dumps(json.loads(path.read_text()) | damage))
    with pytest.raises(api.BadInput, match=r"history\.jsonl is damaged.*line 1"):
        night()


def test_a_users_own_log_is_not_overwritten(tmp_path):
    (log := tmp_path / "runs/name/job.log").parent.mkdir(parents=True)
    log.write_text("mine")
    with pytest.raises(api.BadInput, match=r"job\.log is in the way"):
        api.nightly(write_suite(tmp_path, [{"checkpoint": "org/name"}]), [f"output={tmp_path}"])
    assert log.read_text() == "mine"


@pytest.mark.slow
def test_a_rebuild_that_is_rejected_is_reported_and_keeps_the_last_accepted_weights(trained, tmp_path):
    source = copy_model(trained, tmp_path / "source")
    keys = [f"model={source}", "method=rtn", *QUICK, "validate.lengths=[64]"]
    old = api.quantize("smollm2-135m-g32", [*keys, f"output={tmp_path}/runs/one"])
    scale_residual(source, 2**16)
    suite = write_suite(tmp_path, [{"name": "one", "recipe": "smollm2-135m-g32", "overrides": keys}])
    (record,) = api.nightly(suite, [f"output={tmp_path}"]).records
    assert record.status == "regressed" and "not finite" in record.problems[0]
    assert hash_files(old.weights) == old.report.files


def test_a_models_text_stays_text_in_the_pages(night, tmp_path):
    hostile = "<script>x</script> ![a](http://b) \x1b[2J"
    assert night("rebaseline=true", findings=[api.Finding(check="collapse", message=hostile)]).status == "regressed"
    assert "<script>" in ElementTree.parse(tmp_path / "junit.xml").find("testcase/failure").text
    assert "<script>" not in (tmp_path / "index.html").read_text()
    assert not {"<script>", "![a]", "\x1b"} & {*(tmp_path / "summary.md").read_text().replace("(", " ").split()}


@pytest.mark.parametrize("seed", range(5))
def test_the_history_survives_a_kill_at_any_byte(tmp_path, seed):
    path, record = tmp_path / "history.jsonl", Record(night="1", name="é", definition="", status="good", exit_code=0)
    append_record(path, record)
    whole = path.read_bytes()
    path.write_bytes(before := whole + whole[: random.Random(seed).randrange(len(whole) - 1)])
    append_record(path, later := replace(record, night="2"))
    assert read_history(path) == [record, later] and path.read_bytes().startswith(before)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("- recipie: a", "Nearest: recipe"),
        ("- endpoint: http://localhost:1", "needs either"),
        ("- recipe: a\n- checkpoint: x/A", "another entry"),
        ("- {recipe: a, name: ../b}", "cannot be a folder's"),
        ("- {recipe: a, overrides: {bits: 4}}", "list of key=value"),
        ("version: 2\nentries: [recipe: a]", "version 2"),
        ("- checkpoint: org/one\n  checkpoint: org/two", "line 2: duplicate key checkpoint"),
        ("[]", "1 to 256 entries"),
        ("- [", "cannot be read as YAML"),
    ],
)
def test_a_bad_suite_is_refused(tmp_path, text, says):
    (path := tmp_path / "suite.yaml").write_text(text)
    with pytest.raises(api.BadInput, match=says):
        api.nightly(path)


def test_a_suite_reads_alike_as_windows_saves_it(tmp_path):
    shipped, entries = load_suite("default")
    text = shipped.read_text().replace("recipe:", "Recipe:").replace("\n", "\r\n")
    (path := tmp_path / "suite.yaml").write_bytes(text.encode("utf-8-sig"))
    assert load_suite(str(path))[1] == entries and len(entries) == 2


@pytest.mark.slow
def test_a_sweep_through_a_launcher_gets_a_folder_for_each_job_and_one_table(trained, tmp_path, capsys):
    launcher = ["hydra/launcher=submitit_local", "hydra.launcher.timeout_min=5"]
    fixed = [f"model={trained}", "method=rtn", f"output={tmp_path}/sweep é", *QUICK, *launcher]
    assert main(["quantize", "smollm2-135m-g32", "--multirun", "group_size=64,33", *fixed]) == 2
    said = capsys.readouterr().out
    assert "group_size=64   accepted" in said and "group_size=33   exit 2" in said and "Nearest: 32" in said
    assert api.Report.load(tmp_path / "sweep é/group_size=64/report/report.json").recipe["group_size"] == 64


@pytest.mark.parametrize(
    ("override", "says"),
    [
        ("calibration.seed=range(1,1000000000)", "limit of 256 jobs"),
        ("push.repo=a/b", "publishes nothing"),
        ("hydra/launcher=slurm", "cannot be set up"),
    ],
)
def test_a_bad_sweep_is_refused(tmp_path, capsys, override, says):
    assert main(["quantize", "smollm2-135m-g32", "-m", override, f"output={tmp_path}"]) == 2
    assert says in capsys.readouterr().err


@pytest.mark.slow
def test_only_a_good_night_replaces_the_last_good_weights(trained, tmp_path, monkeypatch):
    def execute(job, *unused):
        earlier = job.report_times()
        code = main([*job.arguments, f"bits={bits}", f"output={job.folder}"])
        new = [str(path) for path, written in job.report_times().items() if written != earlier.get(path)]
        job.log.touch()
        job.ending.write_text(json.dumps({"exit_code": code, "usage": {}, "reports": new}))

    monkeypatch.setattr("quantgate.commands.jobs._execute", execute)
    entry = {"name": "job", "recipe": "smollm2-135m-g32", "overrides": [f"model={trained}", "method=rtn", *QUICK]}
    suite, run, seen = write_suite(tmp_path, [entry]), tmp_path / "nights/runs/job", []
    for bits, keys in ((8, []), (4, []), (4, ["rebaseline=true"])):
        status = api.nightly(suite, [f"output={tmp_path}/nights", *keys]).records[0].status
        report = api.Report.load(run / "report/report.json")
        assert report.files == hash_files(run / "checkpoint")
        page = re.findall('href="(.*?html)"', (tmp_path / "nights/index.html").read_text())[0]
        assert api.Report.load((tmp_path / "nights" / page).with_suffix(".json")).recipe["bits"] == bits
        seen.append((status, report.recipe["bits"], (run / "candidate/checkpoint").exists()))
    assert seen == [("good", 8, False), ("regressed", 8, True), ("good", 4, False)]
