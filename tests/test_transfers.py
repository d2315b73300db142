"""Downloads and tokens, against a Hub on loopback."""

import json

import datasets
import pytest

from quantgate import api
from quantgate.checkpoint import locate, remote_headers
from quantgate.core.hub_requests import RETRY_SECONDS
from quantgate.quantize.blocks import BlockSolver

from testing.helpers import contents, messages, quantize, spy, validate
from testing.tiny_types import ESSAY

REPO, FAST = "org/model", ("validate.dtypes=[bf16]", "validate.lengths=[64]")


@pytest.fixture
def published(hub, rounded):
    hub.commit(REPO, contents(rounded))
    return sorted(name for name in contents(rounded) if name.endswith(".safetensors"))


def downloads(hub, name):
    return sum(method == "GET" and path.endswith(name) for method, path, _ in hub.requests)


@pytest.mark.parametrize("trouble", ["drop", 503])
def test_a_download_outlasts_the_clients_own_retries_and_keeps_its_finished_files(hub, published, tmp_path, trouble):
    def before(method, path):
        has_headers = sum(earlier == "RANGE" for earlier, *_ in hub.requests[:-1]) == len(published)
        return trouble if has_headers and path.endswith(published[-1]) and len(hub.pauses) < 12 else None

    hub.before = before
    assert validate(REPO, tmp_path / "run", *FAST).accepted
    assert downloads(hub, published[0]) == 1


def test_a_download_never_gives_up_while_it_gets_further(hub, published, tmp_path, monkeypatch):
    real, tries = locate.snapshot_download, []

    def hiccups(repo, revision, allow_patterns):
        if published[0] not in allow_patterns:
            return real(repo, revision=revision, allow_patterns=allow_patterns)
        tries.append(arrived := len(tries) // (len(RETRY_SECONDS) - 1))
        folder = real(repo, revision=revision, allow_patterns=["config.json", *published[:arrived]])
        if arrived < len(published):
            raise RuntimeError("Data processing error: CAS service error, at a signed address")
        return folder

    monkeypatch.setattr(locate, "snapshot_download", hiccups)
    assert validate(REPO, tmp_path / "run", *FAST).accepted and len(tries) > 2 * len(RETRY_SECONDS)


def test_a_download_that_never_ends_is_no_verdict(hub, published, tmp_path):
    hub.before = lambda method, path: "drop" if path.endswith(published[-1]) else None
    with pytest.raises(api.RunFailed, match=r"download of org/model stopped.* goes on with what is left"):
        validate(REPO, tmp_path / "run", *FAST)


@pytest.mark.parametrize("command", ["validate", "quantize"])
def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_asks(hub, published, qwen, tmp_path, command):
    hub.trouble_headers = {"RateLimit": '"api";r=0;t=291'}
    hub.before = lambda method, path: 429 if sum(hub.pauses) < 291 else None
    if command == "validate":
        assert validate(REPO, tmp_path / "run", *FAST).accepted
    else:
        with pytest.raises(api.BadInput, match="there is no file"):
            quantize(qwen, tmp_path, "validate.enabled=true", "push.repo=org/new", "calibration.data=./missing.txt")
    assert hub.pauses == [291]


def other_context(files):
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | {"max_position_embeddings": 100}).encode()


def other_width(files):
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | {"intermediate_size": 64}).encode()


def cut_short(files):
    name = max(name for name in files if name.endswith(".safetensors"))
    files[name] = files[name][:-1]


def shard_missing(files):
    del files[min(name for name in files if name.endswith(".safetensors"))]


@pytest.mark.parametrize(
    ("fault", "says", "takes_ranges"),
    [
        (other_context, "context of 100", True),
        (other_width, "has shape", False),
        (cut_short, "cut short", True),
        (shard_missing, "is missing", True),
    ],
)
def test_what_needs_no_weights_is_judged_before_any_are_downloaded(
    hub, rounded, trained, tmp_path, monkeypatch, fault, says, takes_ranges
):
    monkeypatch.setattr(remote_headers, "USUAL_HEADER_BYTES", 100)
    fault(files := contents(rounded))
    hub.commit(REPO, files), hub.commit("org/source", contents(trained))
    hub.takes_ranges = takes_ranges
    report = validate(f"https://huggingface.co/{REPO}", tmp_path / "run", "validate.source=org/source").report
    assert report.verdict == "rejected" and says in messages(report.rejections) and not downloads(hub, ".safetensors")
    assert report.checkpoint["name"] == REPO and "needs the weights" in report.unchecked[-1]["what"]


def test_a_damaged_source_is_refused_before_its_download(hub, trained, tmp_path):
    other_width(files := contents(trained))
    hub.commit(REPO, files)
    with pytest.raises(api.BadInput, match="source model is damaged"):
        quantize(REPO, tmp_path / "run", "method=rtn")
    assert not downloads(hub, ".safetensors")


def scoped(name, *permissions):
    return {"role": "fineGrained", "fineGrained": {"scoped": [{"entity": {"name": name}, "permissions": permissions}]}}


@pytest.mark.parametrize(
    ("token", "writes"),
    [
        ({"role": "read"}, False),
        (scoped("org", "repo.content.read", "inference.serverless.write"), False),
        (scoped("other", "repo.write"), False),
        (scoped("Org", "repo.write"), True),
        (scoped("org/new", "repo.write"), True),
        ({"role": "write"}, True),
    ],
    ids=json.dumps,
)
def test_a_token_that_cannot_write_is_found_before_any_download(hub, published, tmp_path, token, writes):
    hub.token = token
    with pytest.raises(api.BadInput, match="org/absent is not a folder" if writes else "may not write to org/new"):
        quantize("org/absent", tmp_path, "validate.enabled=true", "push.repo=org/new")


def test_a_hub_dataset_is_streamed_once_for_a_run_that_resumes(qwen, tmp_path, monkeypatch, capsys):
    rows, opened = [{"text": f"{number}. {ESSAY}", "title": "unread"} for number in range(20)], []

    def load_dataset(*arguments, **options):
        opened.append(arguments)
        return datasets.Dataset.from_list(rows).to_iterable_dataset()

    def interrupted(*more):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            spy(patch, BlockSolver, "quantize_block", 1)
            quantize(qwen, tmp_path / "run", *keys, *more)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    keys = ["calibration.data=org/texts", "calibration.shuffle=true", "calibration.samples=8", "calibration.length=64"]
    job = [f"model={qwen}", f"output={tmp_path}/whole", "validate.enabled=false"]
    whole = api.quantize("smollm2-135m-g32", [*job, *keys], progress=True).report
    assert "Reading the dataset" in capsys.readouterr().err
    interrupted("calibration.seed=1")
    interrupted()
    interrupted("resume=false")
    assert len(opened) == 4
    resumed = quantize(qwen, tmp_path / "run", *keys).report
    assert len(opened) == 4 and resumed.files == whole.files
    assert resumed.quantization["calibration"] == whole.quantization["calibration"]
    assert not (tmp_path / "run/report/.cells").exists()
