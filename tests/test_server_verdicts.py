"""Servers that tell token ids, engines that end, and servers judged alone. All listen on loopback."""

import json
import shlex
import sys
import time
from functools import partial

import pytest
import torch

from quantgate import api, cli
from quantgate.nightly.history import Tolerances, regressions, report_figures
from quantgate.validate.probes import Probe
from quantgate.validate.server.client import MODES, Endpoint
from quantgate.validate.server.launch import EngineEnded, launched, read_ending
from quantgate.validate.server.sessions import check_servers, gpu_shortage
from quantgate.validate.settings import GateSettings

from testing import ids_server
from testing.editing import copy_model, edit_json, scale_residual
from testing.helpers import QUICK_GATE, contents, messages, validate
from testing.ids_server import answer, plain_answer, serving
from testing.real_models import widened

BF16 = "validate.dtypes=[bf16]"
DIES_ON_A_REQUEST = """
import http.server, os, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200), self.end_headers(), self.wfile.write(b'{"data": [{"id": "m"}]}')
    def do_POST(self):
        print("RuntimeError: the logits hold NaN", flush=True), os._exit(1)
http.server.HTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
"""


IN_THE_LOADER = "exec(compile({!r}, '/site-packages/vllm/model_executor/model_loader/loader.py', 'exec'))".format


def program(code):
    return f"validate.serve={shlex.join([sys.executable, '-c', code])} {{checkpoint}} {{port}}"


def unchecked(report):
    return " ".join(entry["what"] for entry in report.unchecked)


def test_a_server_is_known_by_its_weights(trained, rounded, tmp_path):
    requests = []
    with serving(lambda request: requests.append(request) or answer(trained, "bfloat16", request)) as endpoint:
        right, wrong = (validate(folder, tmp_path, endpoint, BF16).report for folder in (trained, rounded))
    assert right.verdict == "accepted", messages(right.rejections)
    assert "not run on vLLM" not in unchecked(right)
    assert all(cell.passed for cell in wrong.cells if not cell.server) and "other weights" in messages(wrong.rejections)
    assert {request["repetition_penalty"] for request in requests} == {1}
    assert len({request["cache_salt"] for request in requests}) == 6
    (worse,) = regressions(*({"server_gap": report_figures(one)["server_gap"]} for one in (wrong, right)), Tolerances())
    assert "Server's gap went from" in worse


@pytest.mark.slow
def test_a_server_without_logprobs_is_known_by_its_greedy_tokens(trained, rounded, tmp_path):
    served = widened(rounded, trained, tmp_path / "widened")
    with serving(partial(plain_answer, served, "bfloat16")) as endpoint:
        right, wrong = (
            validate(folder, tmp_path / "out", endpoint, BF16, "validate.answer_tokens=128").report
            for folder in (rounded, trained)
        )
    assert right.verdict == "accepted", messages(right.rejections)
    assert "below the checkpoint's own choice" in messages(wrong.rejections)


@pytest.mark.slow
@pytest.mark.parametrize(("answered", "check"), [((500, "it broke"), "server"), (ids_server.NAN_REFUSAL, "overflow")])
def test_a_server_that_fails_only_on_first_tokens_is_rejected(trained, tmp_path, answered, check):
    def respond(request):
        is_opening = (
            request["max_tokens"] == 1 and request.get("prompt") not in (None, "Hi") and "logprobs" not in request
        )
        return answered if is_opening else plain_answer(trained, "bfloat16", request)

    with serving(respond) as endpoint:
        (finding,) = validate(trained, tmp_path, endpoint, BF16).report.rejections
    assert finding.check == check and "for a first token" in finding.message


def test_a_short_api_key_is_hidden_in_an_error(monkeypatch):
    monkeypatch.setenv("QUANTGATE_ENDPOINT_KEY", "zqx")
    with serving(lambda request: (500, "no use for zqx")) as endpoint:
        assert Endpoint(endpoint.partition("=")[2], 5).call("/v1/completions", {"a": 1}) == (500, "no use for <key>")


KEY = "sk-zqx/secret-of-the-tests"
LEAKS_ITS_KEY = """
import http.server, json, sys
print("arguments:", sys.argv, flush=True)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.headers["Authorization"] == f"Bearer {sys.argv[4]}" else 401)
        self.end_headers(), self.wfile.write(b'{"data": [{"id": "m"}]}')
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"])), self.send_response(200), self.end_headers()
        self.wfile.write(json.dumps({"error": self.headers["Authorization"]}).replace("/", chr(92) + "/").encode())
http.server.HTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
"""


def test_an_api_key_reaches_no_report_log_or_terminal(trained, tmp_path, capsys):
    (script := tmp_path / "server.py").write_text(LEAKS_ITS_KEY)
    serve = f"validate.serve={sys.executable} {script} {{checkpoint}} {{port}} --api-key {KEY}"
    assert cli.main(["validate", str(trained), f"output={tmp_path}/out", *QUICK_GATE, BF16, serve]) == 1
    written = contents(tmp_path / "out")
    assert any(b"arguments:" in text for text in written.values()) and b"Bearer <key>" in written["report/report.json"]
    assert not any(b"zqx" in text for text in (*written.values(), "".join(capsys.readouterr()).encode()))


def test_an_api_key_reaches_no_traceback(trained, tmp_path, capsys, monkeypatch):
    arguments = ["validate", str(trained), f"output={tmp_path}", *QUICK_GATE]
    monkeypatch.setenv("QUANTGATE_ENDPOINT_KEY", f"{KEY}\nmore")
    with serving(None) as endpoint:
        assert cli.main([*arguments, endpoint]) == 2
        monkeypatch.setenv("QUANTGATE_ENDPOINT_KEY", KEY)
        monkeypatch.setattr(Endpoint, "choose_model", lambda *unused: int(KEY))
        assert cli.main([*arguments, endpoint]) == 3
    assert "zqx" not in "".join(capsys.readouterr())


@pytest.mark.slow
def test_a_slow_server_has_time_for_each_request_in_its_queue(trained):
    def respond(request):
        time.sleep(0.2)
        return answer(trained, "float32", request)

    probes = [Probe(name=f"probe {index}", kind="short", tokens=(10, 11, 12), answer_tokens=1) for index in range(12)]
    with serving(respond) as key:
        url = key.partition("=")[2]
        # Loads the model.
        assert len(list(Endpoint(url, timeout=60).ask_all(probes[:1]))) == len(MODES)
        replies = list(Endpoint(url, timeout=2).ask_all(probes))
        with pytest.raises(api.RunFailed, match=r"within validate\.timeout"):
            list(Endpoint(url, timeout=0.05).ask_all(probes))
    assert len(replies) == len(MODES) * len(probes) and not any(reply.error for reply in replies)


def test_a_streamed_error_is_quoted_and_another_template_only_warns(trained, tmp_path):
    def respond(request):
        if request["stream"] and "messages" not in request:
            return 200, 'data: {"error": {"message": "the engine is dead"}}\n\n'
        if "messages" in request:
            request["messages"].insert(0, {"role": "system", "content": "Be kind."})
        return answer(trained, "bfloat16", request)

    with serving(respond) as endpoint:
        report = validate(trained, tmp_path, endpoint, BF16).report
    assert {finding.check for finding in report.rejections} == {"server"}
    assert "the engine is dead" in messages(report.rejections) and "makes other tokens" in messages(report.warnings)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("code", "says"),
    [
        ("raise ValueError('no kernel for this group size')", "before it answered: ValueError: no kernel"),
        (IN_THE_LOADER("try: assert 0\nfinally: raise RuntimeError('see above')"), "answered: AssertionError."),
        (DIES_ON_A_REQUEST, "on a request"),
    ],
    ids=["refuses", "asserts", "dies"],
)
def test_an_engine_that_ends_is_a_rejection_with_its_log(trained, tmp_path, code, says):
    report = validate(trained, tmp_path, program(code), BF16).report
    (log,) = (tmp_path / "report/servers").iterdir()
    assert [cell.passed for cell in report.cells] == [True, True, False, False]
    assert (
        says in messages(report.rejections) and str(log) in messages(report.rejections) and "Error" in log.read_text()
    )


@pytest.mark.parametrize("code", ["raise RuntimeError('CUDA out of memory')", "assert 0", "exit(2)"])
def test_a_fault_of_the_machine_gives_no_verdict(trained, tmp_path, code):
    with pytest.raises(api.RunFailed, match="nothing shows that the checkpoint is to blame"):
        validate(trained, tmp_path, program(code), BF16)


@pytest.mark.parametrize(
    ("raised_in", "error"),
    [
        ("triton/runtime/build.py", "RuntimeError: Failed to find C compiler. Please specify via CC."),
        ("subprocess.py", "subprocess.CalledProcessError: Command '['gcc', '/tmp/weights/main.c']' returned 1."),
        ("flashinfer/jit/cpp_ext.py", "RuntimeError: Could not find nvcc and default cuda_home doesn't exist"),
        ("subprocess.py", "FileNotFoundError: [Errno 2] No such file or directory: 'ninja'"),
        ("torch/cuda/__init__.py", "RuntimeError: The NVIDIA driver on your system is too old (found version 12040)."),
        ("vllm/distributed/pynccl_wrapper.py", "RuntimeError: NCCL error: unhandled system error"),
        ("vllm/distributed/shm_broadcast.py", "RuntimeError: Insufficient space in /dev/shm"),
        ("vllm/model_executor/model_loader/loader.py", "torch.OutOfMemoryError: no room for the weights"),
        ("vllm/model_executor/models/llama.py", "ModuleNotFoundError: No module named 'flash_attn'"),
        ("vllm/model_executor/model_loader/loader.py", "OSError: [Errno 116] Stale file handle: '/data/weights/a'"),
        ("zmq/sugar/socket.py", "zmq.error.ZMQError: a fault that nobody has listed"),
    ],
)
def test_an_error_without_evidence_is_not_the_checkpoints(raised_in, error):
    frames = ["vllm/model_executor/layers/quantization/auto_gptq.py", raised_in]
    log = "".join(f'(Worker pid=7) ERROR   File "/site-packages/{name}", line 1, in f\n' for name in frames)
    assert not read_ending(f"{log}(Worker pid=7) ERROR {error}\nRuntimeError: See above.").is_checkpoints_fault


def test_an_engine_finds_the_tools_that_lie_beside_it(tmp_path):
    for name, text in {"engine": "exec its-own-ninja", "its-own-ninja": "echo 'KeyError: a weight'; exit 1"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o700)
    with pytest.raises(EngineEnded, match="a weight"), launched([f"{tmp_path}/engine"], {}, 60, tmp_path / "log"):
        pass


def test_too_few_gpus_are_known_beforehand(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    settings = partial(GateSettings, serve=f"{sys.executable} {{checkpoint}} {{port}} {{tp}}")
    check_servers(settings())
    assert ["TP=2" in line for line in gpu_shortage(settings())] == [True] and not gpu_shortage(
        settings(hardware="cpu")
    )
    with pytest.raises(api.BadInput, match="needs 2 GPUs"):
        check_servers(settings(tp=[2, 4]))


@pytest.mark.slow
def test_a_servers_nan_does_not_stop_a_repair(trained, tmp_path):
    scale_residual(hot := copy_model(trained, tmp_path / "hot"), 2**17)
    serve = f"validate.serve={sys.executable} {ids_server.__file__} {{checkpoint}} {{port}} {{dtype}}"
    result = api.repair(hot, [f"output={tmp_path}/run", *QUICK_GATE, "validate.dtypes=[fp16]", serve])
    assert result.accepted and sum(bool(cell.server) for cell in result.report.cells) == 2
    assert any("logprobs" in message for message in result.report.repair["rejected_before"])
    assert not list((tmp_path / "run/report/servers").iterdir())


@pytest.fixture
def foreign(trained, tmp_path):
    with edit_json(folder := copy_model(trained, tmp_path / "foreign")) as config:
        config["quantization_config"] = {"quant_method": "exl3"}
    return folder


def test_a_server_alone_gives_a_verdict_that_clears_no_push(trained, foreign, tmp_path):
    with pytest.raises(api.BadInput, match="exl3"):
        validate(foreign, tmp_path / "run")
    with serving(partial(answer, trained, "bfloat16")) as endpoint:
        result = validate(foreign, tmp_path / "run", endpoint)
        with pytest.raises(api.BadInput, match=r"not against validate\.require_proof"):
            validate(foreign, tmp_path / "other", endpoint, "validate.require_proof=true")
    assert result.accepted and "exl3" in result.report.basis and all(cell.server for cell in result.report.cells)
    assert "Only the server" in (result.folder / "report/report.html").read_text()
    assert "server's answers alone" in api.push(result.folder, ["repo=org/name", "dry_run=true"]).refusal


@pytest.mark.parametrize("check", ["overflow", "collapse", "stopping"])
def test_a_server_alone_is_rejected(trained, foreign, tmp_path, check):
    def respond(request):
        count = request["max_tokens"]
        tokens = [40] * count if check == "collapse" else [300 + step * step % 701 for step in range(count)]
        choice = {"text": "", "token_ids": tokens, "finish_reason": "length"}
        text = json.dumps({"choices": [choice], "usage": {"prompt_tokens": 3}})
        return ids_server.NAN_REFUSAL if check == "overflow" else (200, f"data: {text}" if request["stream"] else text)

    with serving(respond) as endpoint:
        report = validate(foreign, tmp_path / "run", endpoint).report
    assert report.verdict == "rejected" and check in {finding.check for finding in report.rejections}
