"""Tiny models, built from transformers' real config classes."""

import os
import signal
import sys
from itertools import count as counter

import torch
from transformers import AutoConfig

from quantgate import api
from quantgate.checkpoint.locate import locate
from quantgate.config.compose import load_settings
from quantgate.config.schema import Validation
from quantgate.core.progress import Progress
from quantgate.model.storage.stored import StoredModel
from quantgate.report.schema import Report
from quantgate.validate.audit import Audit
from quantgate.validate.proof.prover import prove
from quantgate.validate.run.cells import RunContext
from quantgate.validate.settings import GateSettings

from testing.tiny_types import TINY, auto_class

FIXTURES = TINY.parent
QUICK_GATE = ("validate.tp=[1]", "validate.lengths=[700]", "validate.answer_tokens=32")
SMALL_JOB = ("calibration.samples=16", "calibration.length=24")


def quantize(model, output, *overrides):
    """A small, quick job. The gate is off unless `overrides` turn it on."""
    small = ["calibration.samples=8", "calibration.length=64", "validate.enabled=false", *QUICK_GATE]
    return api.quantize("smollm2-135m-g32", [f"model={model}", f"output={output}", *small, *overrides])


def validate(checkpoint, output, *overrides):
    return api.validate(checkpoint, [f"output={output}", *QUICK_GATE, *overrides])


def audited(folder, source=None, **keys):
    """Return a report of the audit alone, and what would be run."""
    context = RunContext(torch.device("cpu"), quiet := Progress(visible=False), folder, None)
    original, report = source and StoredModel(source), Report()
    audit = Audit(locate(str(folder), quiet), original, GateSettings(**keys), context, report)
    with torch.no_grad():
        report.findings += audit.headers() + audit.values() + audit.weights()
    return report, audit.subject


def audit_report(folder, *overrides, source=None):
    settings = load_settings(Validation, [*QUICK_GATE, "validate.language=false", *overrides]).validate
    return audited(folder, **vars(settings) | {"source": source})[0]


def spy(monkeypatch, owner, name, interrupt_at=None):
    """Returns the list of calls."""
    calls, real = [], getattr(owner, name)

    def wrapper(*arguments, **options):
        if len(calls) == interrupt_at:
            raise KeyboardInterrupt
        calls.append(arguments)
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, wrapper)
    return calls


def stopped_at_rename(number, job, stop=lambda: signal.raise_signal(signal.SIGKILL)):
    """Run `job` in a fork, and return its exit code.

    Every step that a run commits is a rename, so a stop before each meets every state that it can leave.
    """
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        torch.set_num_threads(1)
        renames = counter()
        sys.addaudithook(lambda event, _: event == "os.rename" and next(renames) == number and stop())
        job()
        os._exit(0)
    finally:
        os._exit(1)


def contents(folder):
    """Every file but the locks."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def messages(findings):
    return " ".join(finding.message for finding in findings)


def some_tokens(count=96, seed=1):
    return torch.randint(3, 1024, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def our_logits(folder, tokens, dtype=torch.float32):
    from quantgate.model.run.attention import Span
    from quantgate.model.run.runner import Runner

    runner = Runner(StoredModel(folder), dtype, torch.device("cpu"))
    return runner.logits(runner.forward([Span(len(tokens))], tokens)).float()


def their_logits(folder, tokens, dtype=torch.float32):
    model, loading = auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    # transformers does not round queries, so it has no use for the scale that vLLM rounds them with.
    assert not loading["missing_keys"] and all(key.endswith(".q_scale") for key in loading["unexpected_keys"])
    # Beside packed weights, transformers 5.17 leaves routers and stacked experts in the dtype of their file.
    for name, weight in model.named_parameters():
        if name.endswith((".gate.weight", ".router.weight", ".gate_up_proj", ".down_proj")):
            weight.data = weight.data.to(dtype)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float()


def kl(reference_logits, logits):
    wanted, got = reference_logits.double().log_softmax(-1), logits.double().log_softmax(-1)
    return float((wanted.exp() * (wanted - got)).sum(-1).mean())


def bounds_of(folder, **keys):
    with torch.no_grad():
        return prove(StoredModel(folder), GateSettings(**keys), torch.device("cpu"), Progress(visible=False))
