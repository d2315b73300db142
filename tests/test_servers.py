"""Every server here listens on loopback, and is started and stopped by its test."""

import json
import sys
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from quantgate.api import BadInput, RunFailed
from quantgate.core.secrets import KEY_VARIABLE
from quantgate.validate.server.client import Endpoint
from quantgate.validate.server.launch import launched

from testing.helpers import messages, validate
from testing.ids_server import TextHandler

SERVE = "transformers serve {checkpoint} --dtype {dtype} --host 127.0.0.1 --port {port}"


def server_processes():
    return [child for child in psutil.Process().children(recursive=True) if "serve" in child.cmdline()]


@pytest.fixture(scope="module")
def real_server(trained):
    program = [str(Path(sys.executable).with_name("transformers")), *SERVE.split()[1:]]
    with launched(program, {"checkpoint": trained, "dtype": "float32"}, 300, trained.with_name("server.log")) as url:
        yield url


@contextmanager
def broken(real_url, damage):
    """A proxy for the real server. `damage` gets a request and its answer, and returns a status and an answer."""
    real, answers = Endpoint(real_url, 60), broken.answers

    class Proxy(TextHandler):
        def do_GET(self):
            self.reply(*real.call(self.path))

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if body not in answers:
                answers[body] = real.call(self.path, json.loads(body))
            status, text = answers[body]
            self.reply(*(damage(json.loads(body), text) or (status, text)) if status == 200 else (status, text))

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


broken.answers = {}


def rewritten(**fields):
    def damage(request, text):
        if not request["stream"]:
            return 200, json.dumps({"choices": [json.loads(text)["choices"][0] | fields]})
        return None

    return damage


@pytest.mark.slow
def test_validate_serve_starts_and_stops_a_real_server(trained, tmp_path):
    result = validate(trained, tmp_path, f"validate.serve={SERVE}", "validate.dtypes=[bf16]")
    assert result.accepted, result.report.rejections
    assert [(cell.dtype, cell.prompts) for cell in result.report.cells if cell.server] == [
        ("bf16", "short"),
        ("bf16", "long"),
    ]
    assert result.report.cells[-1].server == f"transformers {result.report.versions['transformers']}"
    assert not server_processes()


@pytest.mark.slow
def test_a_real_endpoint_is_accepted(trained, real_server, tmp_path):
    result = validate(trained, tmp_path, f"validate.endpoint={real_server}")
    assert result.accepted, result.report.rejections
    assert sum(bool(cell.server) for cell in result.report.cells) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "check", "says"),
    [
        (rewritten(text="!" * 40, finish_reason="length"), "collapse", "one token repeats"),
        (rewritten(text="", message=None, finish_reason="length"), "collapse", "next to no text"),
        (rewritten(text=" zygote of barge mill yeast an on snow tug wool"), "drift", "would not write"),
        (rewritten(logprobs={"token_logprobs": [-0.1, None]}), "overflow", "not finite"),
        (lambda request, text: (400, "Out of range float values are not JSON compliant"), "overflow", "not finite"),
        (
            lambda request, text: (200, text[: text.index("\n\n")]) if request["stream"] else None,
            "server",
            "Asked streamed",
        ),
    ],
    ids=["bangs", "invisible tokens", "word salad", "null logprob", "NaN in JSON", "stream cut"],
)
def test_a_stack_that_breaks_a_good_checkpoint_is_rejected(trained, real_server, tmp_path, damage, check, says):
    with broken(real_server, damage) as url:
        report = validate(trained, tmp_path, f"validate.endpoint={url}", "validate.dtypes=[bf16]").report
    assert all(cell.passed for cell in report.cells if not cell.server)
    assert says in messages(finding for finding in report.rejections if finding.check == check and finding.server)


@pytest.mark.slow
def test_an_endpoint_that_is_gone_or_locked_gives_no_verdict(trained, real_server, tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "s3cret")
    with broken(real_server, lambda request, text: (401, "bad key s3cret")) as url, pytest.raises(BadInput) as caught:
        validate(trained, tmp_path, f"validate.endpoint={url}")
    assert KEY_VARIABLE in str(caught.value) and "s3cret" not in str(caught.value)
    with pytest.raises(RunFailed, match="does not answer"):
        validate(trained, tmp_path, f"validate.endpoint={url}")
