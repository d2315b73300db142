"""Tiny models, built from transformers' real config classes."""

import random
from itertools import islice

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from quantgate import api
from quantgate.validate import probe_text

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


def make_tokenizer():
    core = Tokenizer(models.BPE())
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


def _lessons(tokenizer):
    """The probes with sensible answers, so that a tiny model can pass for a healthy one."""
    replies = {"chat greeting": "Hello, how can I help?", "chat question": "It is 42.", "chat essay": ESSAY}
    endings = {"prose": probe_text.CLOSING_PROSE}
    for name, prompt in (probe_text.SHORT | probe_text.ESSAYS | {"padded": probe_text.PADDED}).items():
        if isinstance(prompt, str):
            yield prompt + endings.get(name, " water, bread and a map. That is all, I think.") + "<|im_end|>"
        else:
            reply = {"role": "assistant", "content": replies.get(name, "The capital of Spain is Madrid.")}
            yield tokenizer.apply_chat_template([*prompt, reply], tokenize=False)
    log = "".join(islice(probe_text.log_days(), 2))
    yield log + probe_text.CLOSING_PROSE + probe_text.FACT_QUESTION + probe_text.FACT + ", I think.<|im_end|>"
    yield log + probe_text.LOG_REQUEST[1] + "<|im_end|>\n<|im_start|>assistant\nIt is a log, I think.<|im_end|>"


def save_trained_model(folder):
    """A Llama that has learnt the probes by heart, in a few seconds."""
    tokenizer = make_tokenizer()
    model = make_model(tie_word_embeddings=True, rope_parameters={"rope_type": "default", "rope_theta": 1e5})
    lessons = [torch.tensor([tokenizer(text).input_ids]) for text in _lessons(tokenizer)]
    filler = torch.tensor([tokenizer("".join(islice(probe_text.log_days(), 14))).input_ids])
    optimizer, draw = torch.optim.AdamW(model.parameters(), lr=3e-3), random.Random(0)
    epochs = 40
    with torch.enable_grad():
        for epoch in range(epochs):
            optimizer.param_groups[0]["lr"] = 3e-3 * min(1, 3 * (1 - epoch / epochs))
            late = torch.cat([filler[:, : draw.randrange(300, 620)], lessons[-1 - epoch % 2]], dim=1)
            for tokens in draw.sample([*lessons, late], len(lessons) + 1):
                model(tokens, labels=tokens).loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def quantize(model, output, *overrides):
    """A small, quick job. The gate is off unless `overrides` turn it on."""
    small = ["calibration.samples=8", "calibration.length=64", "validate.enabled=false", *QUICK_GATE]
    return api.quantize("smollm2-135m-g32", [f"model={model}", f"output={output}", *small, *overrides])


def validate(checkpoint, output, *overrides):
    return api.validate(checkpoint, [f"output={output}", *QUICK_GATE, *overrides])


def messages(findings):
    return " ".join(finding.message for finding in findings)


def some_tokens(count=96, seed=1):
    return torch.randint(3, 1024, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def our_logits(folder, tokens, dtype=torch.float32):
    from quantgate.model.attention import Span
    from quantgate.model.decoder import Decoder
    from quantgate.model.stored import StoredModel

    decoder = Decoder(StoredModel(folder), dtype, torch.device("cpu"))
    return decoder.logits(decoder.forward([Span(len(tokens))], tokens)).float()


def their_logits(folder, tokens, dtype=torch.float32):
    model, loading = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float()


def kl(reference_logits, logits):
    wanted, got = reference_logits.double().log_softmax(-1), logits.double().log_softmax(-1)
    return float((wanted.exp() * (wanted - got)).sum(-1).mean())
