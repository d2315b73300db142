"""A small server with vLLM's token ids and logprobs, on plain transformers: CHECKPOINT PORT DTYPE."""

import json
import sys
import threading
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAN_REFUSAL = 400, '{"error": {"message": "Out of range float values are not JSON compliant: nan"}}'


@cache
def _load(folder, dtype):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), AutoTokenizer.from_pretrained(folder)


@cache
@torch.no_grad()
def _greedy(folder, dtype, prompt, count):
    """The tokens written and their logprobs."""
    (model, tokenizer), tokens, logprobs, fed, past = _load(folder, dtype), [], [], list(prompt), None
    while len(tokens) < count and tokenizer.eos_token_id not in tokens:
        result = model(torch.tensor([fed]), past_key_values=past)
        logprob, token = result.logits[0, -1].float().log_softmax(-1).max(-1)
        tokens, logprobs, fed, past = (
            [*tokens, int(token)],
            [*logprobs, float(logprob)],
            [token],
            result.past_key_values,
        )
    return tokens, logprobs


def answer(folder, dtype, request):
    tokenizer = _load(folder, dtype)[1]
    prompt = request.get("prompt") or tokenizer.apply_chat_template(
        request["messages"], tools=request.get("tools"), add_generation_prompt=True, return_dict=False
    )
    tokens, logprobs = _greedy(folder, dtype, tuple(prompt), request["max_tokens"])
    if not torch.tensor(logprobs).isfinite().all():
        return NAN_REFUSAL
    choice = {"text": tokenizer.decode(tokens, skip_special_tokens=True), "logprobs": {"token_logprobs": logprobs}}
    choice |= {"token_ids": tokens, "prompt_token_ids": prompt}
    choice["finish_reason"] = "stop" if tokenizer.eos_token_id in tokens else "length"
    text = json.dumps({"choices": [choice], "usage": {"prompt_tokens": len(prompt)}})
    return 200, f"data: {text}\n\ndata: [DONE]\n\n" if request["stream"] else text


def plain_answer(folder, dtype, request):
    """Answer as a server does that takes and gives only text."""
    if "logprobs" in request:
        return 400, "{}"
    prompt = request.get("prompt") and _load(folder, dtype)[1](request["prompt"]).input_ids
    (choice,) = json.loads(answer(folder, dtype, request | {"prompt": prompt, "stream": False})[1])["choices"]
    text = json.dumps({"choices": [{key: choice[key] for key in ("text", "finish_reason")}]})
    return 200, f"data: {text}\n\ndata: [DONE]\n\n" if request["stream"] else text


class TextHandler(BaseHTTPRequestHandler):
    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


def make_server(respond, port=0):
    """`respond` gets a request, and returns a status and a text."""
    one_at_a_time = threading.Lock()

    class Handler(TextHandler):
        def do_GET(self):
            self.reply(200, json.dumps({"data": [{"id": "model", "owned_by": "vllm"}], "version": "0.0"}))

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with one_at_a_time:
                self.reply(*respond(request))

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    return Server(("127.0.0.1", port), Handler)


@contextmanager
def serving(respond):
    with make_server(respond) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"validate.endpoint=http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


if __name__ == "__main__":
    make_server(lambda request: answer(sys.argv[1], sys.argv[3], request), int(sys.argv[2])).serve_forever()
