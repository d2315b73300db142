import hashlib
import json
import logging
import re
import shutil

import pytest
from hf_xet import XetAuthenticationError
from huggingface_hub import HfApi, ModelCard

from quantgate import api
from quantgate.cli import main

from testing import hub_server
from testing.editing import copy_model, edit_json
from testing.helpers import QUICK_GATE, quantize, validate
from testing.hub_server import SIGNATURE, TOKEN

REPO, MARKER = "org/model", "zqxmarker"
SHARD = "model-00001-of-00003.safetensors"


@pytest.fixture(scope="module")
def accepted(trained, tmp_path_factory):
    """Every path and text of the user's holds the marker."""
    work = tmp_path_factory.mktemp(MARKER)
    source = copy_model(trained, work / "source")
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    (work / "own.txt").write_text(f"The {MARKER} was here.\n")
    (work / "data.txt").write_text(f"Warm air rises, and {MARKER} carries water from the sea. " * 100)
    private = [f"validate.prompts={work}/own.txt", f"validate.text={work}/own.txt", f"calibration.data={work}/data.txt"]
    result = quantize(source, work / "run", "bits=8", "validate.enabled=true", *private)
    assert result.accepted, result.report.rejections
    return result.folder


@pytest.fixture
def run(accepted, tmp_path):
    return shutil.copytree(accepted, tmp_path / "run")


def push(run, *overrides):
    return main(["push", str(run), f"repo={REPO}", *overrides])


def once(suffix, trouble):
    """Makes trouble for the first request whose path holds `suffix`."""
    troubles = [trouble]
    return lambda method, path: troubles.pop() if troubles and suffix in path else None


def count(hub, word):
    return sum(word in path for _, path, _ in hub.requests)


@pytest.mark.slow
def test_what_is_pushed_validates_after_a_download(hub, run, tmp_path):
    assert push(run, "base_model=org/base", "license=mit") == 0
    assert hub.private[REPO] and count(hub, "/commit/") == 1
    card = ModelCard(hub.files(REPO)["README.md"].decode())
    assert (card.data.base_model, card.data.base_model_relation, card.data.license) == ("org/base", "quantized", "mit")
    assert f"vllm serve {REPO} --dtype bfloat16 --tensor-parallel-size 1\n" in card.text
    assert "not run on vLLM" in card.text and "| fp16 | 1 | long |" in card.text
    downloaded = validate(REPO, tmp_path / "judged")
    assert downloaded.accepted and downloaded.report.files == api.Report.load(run / "report/report.json").files
    assert push(run, "base_model=org/base", "license=mit") == 0 and count(hub, "/commit/") == 1


def test_nothing_of_the_users_is_uploaded(hub, run):
    with edit_json(run / "report", "report.json") as report:
        report["unchecked"].append({"what": f"the logprobs of http://{MARKER}", "why": MARKER})
        report["cells"].append(report["cells"][0] | {"server": f"http://{MARKER}"})
        report["findings"].append({"check": "quality", "severity": "warn", "message": MARKER})
    assert (run / "report/report.json").read_text().count(MARKER) > 10
    assert push(run) == 0
    sent = [*hub.files(REPO).values(), *(body for _, _, body in hub.requests)]
    assert not any(MARKER.encode() in content or b"/tmp" in content for content in sent)
    assert ModelCard(hub.files(REPO)["README.md"].decode()).data.license == "mit"
    assert json.loads(hub.files(REPO)["quantgate_summary.json"])["quality"]["held_out"]


def test_the_card_says_what_is_proved(hub, run):
    assert push(run) == 0
    assert "**Proved.** No prompt can overflow fp16" in hub.files(REPO)["README.md"].decode()
    assert "a check on a server" not in hub.files(REPO)["README.md"].decode()


def test_the_card_says_where_it_loads_and_claims_no_library_that_misreads_it(hub, run):
    def card():
        assert push(run) == 0
        return ModelCard(hub.files(REPO)["README.md"].decode())

    assert card().data.library_name == "transformers" and "- vLLM 0.36.0 loads it at TP=1.\n" in card().text
    with edit_json(run / "report", "report.json") as report:
        report["engines"][0]["basis"], report["engines"][2]["loads"] = "loader", "no"
    assert card().data.library_name == "vllm" and "transformers 5.27.1 does not load it at TP=1." in card().text
    assert "loads it at TP=1, by its own loader." in card().text


def test_a_config_whose_own_dtype_did_not_pass_is_refused_until_it_is_repaired(hub, trained, tmp_path, capsys):
    with edit_json(model := copy_model(trained, tmp_path / "model")) as config:
        config["dtype"] = "float16"
    assert push(validate(model, tmp_path / "judged", "validate.dtypes=[bf16]").folder) == 1
    assert "may serve it in fp16" in capsys.readouterr().out and not hub.requests
    assert push(api.repair(model, [f"output={tmp_path}/copy", *QUICK_GATE, "validate.dtypes=[bf16]"]).folder) == 0


def test_files_that_no_engine_is_known_to_load_are_refused(hub, run, capsys):
    with edit_json(run / "report", "report.json") as report:
        for row, answer in zip(report["engines"], ("doubtful", "unknown", "no"), strict=True):
            row["loads"] = answer
    assert push(run) == 1 and "no engine is known to load" in capsys.readouterr().out and not hub.requests


def test_a_file_on_the_hub_that_vllm_prefers_rejects_though_it_is_not_downloaded(hub, run, tmp_path):
    assert push(run) == 0
    HfApi().upload_file(path_or_fileobj=b"other weights", path_in_repo="consolidated.safetensors", repo_id=REPO)
    (finding,) = validate(REPO, tmp_path / "judged", "validate.dtypes=[bf16]").report.rejections
    assert "consolidated.safetensors" in finding.message


def _flip_a_byte(run):
    content = bytearray((run / "checkpoint" / SHARD).read_bytes())
    content[-1] ^= 1
    (run / "checkpoint" / SHARD).write_bytes(content)


def _edit_report(**changes):
    def edit(run):
        with edit_json(run / "report", "report.json") as report:
            report.update(changes)

    return edit


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (_flip_a_byte, f"{SHARD} was edited"),
        (lambda run: (run / "checkpoint/extra.py").write_text(""), "extra.py was added"),
        (lambda run: (run / "checkpoint/tokenizer.json").unlink(), "tokenizer.json was deleted"),
        (lambda run: shutil.rmtree(run / "report"), "there is no report"),
        (_edit_report(verdict="rejected"), "says rejected"),
        (_edit_report(verdict="unvalidated"), "says unvalidated"),
        (_edit_report(findings=[{"check": "range", "message": ""}]), "its own findings"),
        (_edit_report(recipe={"validate": {"language": False}}), "validate.language=false"),
    ],
)
def test_what_was_not_accepted_is_refused_before_any_request(hub, run, capsys, change, says):
    change(run)
    assert push(run) == 1
    assert says in capsys.readouterr().out and not hub.requests


def test_an_edit_during_the_push_is_not_committed(hub, run, capsys):
    hub.before = lambda method, path: _flip_a_byte(run) if path.endswith("/create") else None
    assert push(run) == 1
    assert "edited during the push" in capsys.readouterr().out and not count(hub, "/commit/")


def test_stale_weights_go_in_the_same_commit_and_other_files_stay(hub, run):
    stale = ("model.safetensors", "pytorch_model.bin", "quantize_config.json", "vocab.json")
    hub.commit(REPO, dict.fromkeys((*stale, "logo.png", "onnx/model.onnx"), b"old"))
    pushed = api.push(run, [f"repo={REPO}", "overwrite=true"])
    assert sorted(pushed.deleted) == sorted(stale) and count(hub, "/commit/") == 1
    assert hub.files(REPO).keys() == {*pushed.files, "logo.png", "onnx/model.onnx"}


@pytest.mark.parametrize("trouble", ["drop", 429, 503])
@pytest.mark.parametrize("step", ["/create", "/storage/", "/commit/", "/tree/"])
def test_passing_trouble_is_waited_out(hub, run, step, trouble):
    hub.before = once(step, trouble)
    assert push(run) == 0
    assert hub.files(REPO)[SHARD] == (run / "checkpoint" / SHARD).read_bytes()
    assert hub.pauses and (trouble != 429 or max(hub.pauses) >= 7)


def test_a_commit_whose_answer_was_lost_is_not_made_twice(hub, run):
    hub.after = once("/commit/", "drop")
    assert push(run) == 0 and count(hub, "/commit/") == 1


def test_an_interrupted_push_changes_nothing_and_resumes(hub, run, capsys, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    old = hub.commit(REPO, {"model.safetensors": b"old"})
    hub.before = lambda method, path: 503 if method == "PUT" and len(hub.large) == 2 else None
    assert push(run, "overwrite=true") == 3 and hub.refs[REPO, "main"] == old
    assert SIGNATURE not in "".join(capsys.readouterr()) + caplog.text
    hub.before, hub.requests = lambda method, path: None, []
    assert push(run, "overwrite=true") == 0 and count(hub, "/storage/") == 1


@pytest.mark.parametrize(("status", "says"), [(401, "hf auth login"), (403, "write access")])
def test_a_refused_token_is_explained_and_not_shown(hub, run, capsys, status, says):
    hub.before = lambda method, path: status
    assert push(run) == 2
    said = "".join(capsys.readouterr())
    assert says in said and TOKEN not in said and not hub.pauses


def test_a_concurrent_commit_is_not_overwritten(hub, run, capsys):
    def intrude(method, path):
        if method == "PUT" and "theirs" not in hub.files(REPO):
            hub.commit(REPO, {"theirs": b""})

    hub.before = intrude
    assert push(run) == 3
    assert "Someone else committed" in capsys.readouterr().err and list(hub.files(REPO)) == ["theirs"]


@pytest.mark.parametrize("name", [SHARD, "config.json"])
def test_a_byte_that_changes_on_the_hub_is_noticed(hub, run, capsys, name):
    def corrupt(method, path):
        if "/commit/" in path:
            hub.files(REPO)[name] = b"!" + hub.files(REPO)[name][1:]

    hub.after = corrupt
    assert push(run) == 3 and f"does not hold {name}" in capsys.readouterr().err


def test_a_dry_run_a_branch_and_a_pull_request_leave_main_alone(hub, run):
    assert push(run, "dry_run=true") == 0 and not hub.requests and (run / "report/README.md").exists()
    assert push(run, "branch=try/1", "private=false") == 0 and push(run, "pull_request=true", "private=false") == 0
    assert SHARD in hub.files(REPO, "try/1") and SHARD in hub.files(REPO, "refs/pr/1")
    assert list(hub.files(REPO)) == [".gitattributes"] and not hub.private[REPO]


def test_another_tools_checkpoint_is_pushed_through_its_validation(hub, editable, tmp_path):
    assert push(validate(editable, tmp_path / "judged").folder) == 0
    assert hub.files(REPO)[SHARD] == (editable / SHARD).read_bytes()


def test_a_recipe_pushes_with_the_licence_of_its_source(hub, trained, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in trained.iterdir()}
    hub.commit("org/base", files | {"README.md": b"---\nlicense: other\nlicense_name: own-terms\n---\n"})
    overrides = ["model=org/base", f"output={tmp_path}/run", "method=rtn", f"push.repo={REPO}", *QUICK_GATE]
    assert api.quantize("smollm2-135m-g32", overrides).push.commit == hub.refs[REPO, "main"]
    stated = ModelCard(hub.files(REPO)["README.md"].decode()).data
    assert (stated.base_model, stated.license, stated.license_name) == ("org/base", "other", "own-terms")
    monkeypatch.setenv("HF_TOKEN", "wrong")
    with pytest.raises(api.BadInput, match="401"):
        api.quantize("smollm2-135m-g32", [*overrides, f"model={trained}", f"output={tmp_path}/other"])
    assert not (tmp_path / "other").exists()


def with_source(run, **source):
    with edit_json(run / "report", "report.json") as report:
        report["source"] = {"name": "somewhere", "commit": None, "folder": "/somewhere"} | source
    return run


@pytest.mark.parametrize("dry_run", ["true", "false"])
@pytest.mark.parametrize(
    ("source", "keys"),
    [
        ({"name": "Org/MODEL", "commit": "abc"}, []),
        ({"folder": "/cache/models--org--model/snapshots/abc"}, []),
        ({}, ["base_model=ORG/model"]),
    ],
)
def test_a_push_to_the_source_is_refused_in_any_spelling(hub, run, capsys, source, keys, dry_run):
    assert push(with_source(run, **source), *keys, "overwrite=true", "branch=other", f"dry_run={dry_run}") == 1
    assert "source model's repository" in capsys.readouterr().out and not hub.requests


def test_a_push_to_the_source_under_its_new_name_is_refused(hub, run, capsys):
    before = hub.commit(REPO, {"model.safetensors": b"the source"})
    hub.renamed["old/name"] = REPO
    assert push(with_source(run, name="old/name", commit=before), "overwrite=true") == 1
    assert "source model's repository" in capsys.readouterr().out and hub.refs[REPO, "main"] == before


def test_a_recipe_whose_push_would_destroy_weights_is_refused_before_the_work(hub, trained, tmp_path):
    before = hub.commit(REPO, {path.name: path.read_bytes() for path in trained.iterdir()})
    keys = [f"output={tmp_path}/run", "method=rtn", f"push.repo={REPO}"]
    for more, says in (
        (["model=ORG/model", "push.dry_run=true"], "source model's repository"),
        ([f"model={trained}"], r"would go: .*model\.safetensors.*push\.overwrite=true"),
    ):
        with pytest.raises(api.BadInput, match=says):
            api.quantize("smollm2-135m-g32", [*keys, *more])
    assert hub.refs[REPO, "main"] == before and not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["model.safetensors", SHARD, "pytorch_model.bin", "model.gguf"])
@pytest.mark.parametrize("keys", [[], ["branch=new"]], ids=str)
def test_weights_that_quantgate_did_not_push_stay_unless_asked(hub, run, name, keys):
    before = hub.commit(REPO, {name: b"theirs", "vocab.json": b"{}", "quantgate_summary.json": b"[]"})
    refusal = api.push(run, [f"repo={REPO}", *keys]).refusal
    assert name in refusal and "vocab.json" in refusal and hub.refs == {(REPO, "main"): before} and not hub.large


def test_our_own_weights_are_replaced_until_someone_else_changes_them(hub, run, editable, tmp_path):
    other = validate(editable, tmp_path / "judged").folder
    assert push(run) == push(other) == 0
    hub.files(REPO)[SHARD] = b"tuned since"
    assert push(run) == 1 and hub.files(REPO)[SHARD] == b"tuned since"


def test_only_a_models_files_are_uploaded_and_the_rest_are_named(hub, editable, tmp_path, capsys):
    private = [
        ".env",
        "train.jsonl",
        "LICENSE_KEY.env",
        "logs/tokenizer.json",
        "optimizer.pt",
        "train.py",
        "old.safetensors",
    ]
    public = ["LICENSE.txt", "USE_POLICY.md", "modeling_own.py", "helper.py"]
    (editable / "logs").mkdir()
    for name in (*private, *public):
        (editable / name).write_text("from .helper import x" if name in public else MARKER)
    with edit_json(editable) as config:
        config["auto_map"] = {"AutoModel": "modeling_own.Model"}
    assert push(validate(editable, tmp_path / "judged").folder) == 0
    files, said = hub.files(REPO), capsys.readouterr().out
    assert files.keys() >= {*public, SHARD} and all(name in said.partition("Left out")[2] for name in private)
    assert not any(word.encode() in content for word in (MARKER, "train.jsonl") for content in files.values())


def test_the_sources_use_policy_travels_and_makes_no_weights_stale(trained, tmp_path):
    before = quantize(source := copy_model(trained, tmp_path / "source"), tmp_path / "before", "method=rtn").report
    (source / "USE_POLICY.md").write_text("Be good.")
    after = quantize(source, tmp_path / "after", "method=rtn").report
    assert "USE_POLICY.md" in after.files and after.quantization["fingerprint"] == before.quantization["fingerprint"]


@pytest.mark.parametrize(("error", "code"), [(TimeoutError, 0), (XetAuthenticationError, 2), (RuntimeError, 3)])
def test_xets_errors_are_retried_or_explained_and_never_quoted(hub, run, capsys, monkeypatch, error, code):
    errors, real = [error(f"https://storage/?{SIGNATURE}")], HfApi.preupload_lfs_files

    def upload(*arguments, **options):
        if errors:
            raise errors.pop()
        return real(*arguments, **options)

    monkeypatch.setattr(HfApi, "preupload_lfs_files", upload)
    assert push(run) == code
    assert not {SIGNATURE, "Traceback"} & set(re.findall(r"\w+", "".join(capsys.readouterr())))


def test_a_repository_with_sha256_objects_is_read_back(hub, run, monkeypatch):
    monkeypatch.setattr(hub_server, "blob_id", lambda data: hashlib.sha256(b"blob %d\0" % len(data) + data).hexdigest())
    assert push(run) == 0
