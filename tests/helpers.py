"""Tiny models, built from transformers' real config classes."""

import os
import signal
import sys
from itertools import count as counter
from itertools import islice
from pathlib import Path

import pytest
import tokenizers
import torch
from tokenizers import decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from quantgate import api
from quantgate.checkpoint.files import hash_files
from quantgate.checkpoint.locate import locate
from quantgate.config.compose import load_settings
from quantgate.config.schema import Validation
from quantgate.core.progress import Progress
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.report.schema import Report
from quantgate.validate import probe_text
from quantgate.validate.audit import audit
from quantgate.validate.run.cells import RunContext
from quantgate.validate.settings import GateSettings

from tiny_types import auto_class

FIXTURES = Path(__file__).with_name("fixtures")
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ESSAY = (
    "Warm air rises, and it carries water from the sea. High up it cools, so the water gathers into drops. "
    "When they grow heavy, they fall. Mountains lift the wind, and the far side stays dry. Deserts lie where "
    "air sinks, which keeps clouds from forming. Cold currents do much the same along some coasts, while "
    "forests return moisture to the sky every afternoon."
)
RARE_WORDS = "zygote quixotic jukebox fjord waltz nymph sphinx vortex glyph kumquat "
QUICK_GATE = ("validate.tp=[1]", "validate.lengths=[700]", "validate.answer_tokens=32")
SMALL_JOB = ("calibration.samples=16", "calibration.length=24")
_EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 128}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 64}
_GEMMA = {"head_dim": 32, "sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_GRANITE = {"embedding_multiplier": 6.0, "residual_multiplier": 0.3, "logits_scaling": 2.0, "attention_multiplier": 0.1}
# What sets each family apart, turned on.
FAMILY_SIZES = {
    "llama": {},
    "mistral": {"sliding_window": 20},
    "mixtral": _EXPERTS | {"num_local_experts": 4},
    "qwen2": {},
    "qwen2_moe": _QWEN_EXPERTS | {"shared_expert_intermediate_size": 128, "mlp_only_layers": [0]},
    "qwen3": {"head_dim": 64},
    "qwen3_moe": _QWEN_EXPERTS | {"norm_topk_prob": True},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0, "tie_word_embeddings": True},
    "gemma3_text": _GEMMA | {"query_pre_attn_scalar": 32, "tie_word_embeddings": True},
    "phi3": {"pad_token_id": None, "partial_rotary_factor": 0.75},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _EXPERTS | {"num_local_experts": 4},
}


def mostly_slow(model_types, *quick):
    """`make test` runs the `quick` ones, and `make test-slow` the rest."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in model_types]


def make_tokenizer():
    core = tokenizers.Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1024, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    texts = [probe_text.PROSE, probe_text.CLOSING_PROSE, probe_text.FACT_STATEMENT * 3, ESSAY, RARE_WORDS * 2]
    core.train_from_iterator([*texts, *islice(probe_text.log_days(), 10)], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )


def make_model(model_type="llama", **sizes):
    torch.manual_seed(0)
    config = {
        "vocab_size": 1024,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2304,
        "rms_norm_eps": 1e-5,
        "bos_token_id": None,
        "eos_token_id": 2,
        "tie_word_embeddings": False,
    }
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **(config | sizes)))


def save_random_model(folder, model_type="llama", dtype=torch.bfloat16, **sizes):
    model = make_model(model_type, **sizes).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.2)
        elif "norm" in name:
            parameter.normal_(1, 0.3).abs_().add_(-0.9 if "gemma" in model_type else 0.1)
        else:
            parameter.normal_(std=0.06)
    model.to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def quantize(model, output, *overrides):
    """A small, quick job. The gate is off unless `overrides` turn it on."""
    small = ["calibration.samples=8", "calibration.length=64", "validate.enabled=false", *QUICK_GATE]
    return api.quantize("smollm2-135m-g32", [f"model={model}", f"output={output}", *small, *overrides])


def validate(checkpoint, output, *overrides):
    return api.validate(checkpoint, [f"output={output}", *QUICK_GATE, *overrides])


def audited(folder, source=None, **keys):
    """The report, and what would be run."""
    report, quiet = Report(files=hash_files(folder)), Progress(visible=False)
    context = RunContext(torch.device("cpu"), quiet, folder, None)
    source = source and (StoredModel(source), Tokenizer(source))
    with torch.no_grad():
        return report, audit(locate(str(folder), quiet), source, GateSettings(**keys), context, report)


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
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float()


def kl(reference_logits, logits):
    wanted, got = reference_logits.double().log_softmax(-1), logits.double().log_softmax(-1)
    return float((wanted.exp() * (wanted - got)).sum(-1).mean())
