"""How far a checkpoint's predictions lie from its source's, on three kinds of text, in transformers' own model code."""

import argparse
import math
import tempfile
from copy import deepcopy
from pathlib import Path

import torch
from transformers import AutoConfig, AutoTokenizer

from quantgate.model.run.quantizers import input_quantizer
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.skeleton import parent_of

from testing.tiny_types import auto_class

LENGTH = 512
WINDOWS = {"wiki": 16, "code": 4, "chat": 4}
# None of these is among the requests of `calibration.data=self`.
QUESTIONS = (
    "Why do some birds migrate?",
    "Give me tips for a job interview.",
    "How do I bake bread at home?",
    "What is the difference between weather and climate?",
    "Suggest a name for a bookshop, and say why it fits.",
    "How should I start saving money?",
    "Describe the rules of chess to a child.",
    "My laptop will not turn on. What can I try?",
) * 3


def windows(tokens, count):
    return torch.tensor(tokens[: count * LENGTH]).view(count, LENGTH)


def tokenized(tokenizer, path, count):
    return windows(tokenizer(Path(path).read_text(encoding="utf-8"), verbose=False).input_ids, count)


def predictions(model, tokens):
    return model(tokens[None]).logits[0].log_softmax(-1)


class Scorer:
    def __init__(self, source, wikitext):
        kind = auto_class(AutoConfig.from_pretrained(source))
        self.model = kind.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
        tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
        self.texts = {
            "wiki": tokenized(tokenizer, wikitext, WINDOWS["wiki"]),
            "code": tokenized(tokenizer, argparse.__file__, WINDOWS["code"]),
            "chat": windows(self._chats(tokenizer), WINDOWS["chat"]),
        }
        # The source's predictions take gigabytes, so they wait on disk between jobs.
        self._folder = tempfile.TemporaryDirectory()
        for kind, text in self.texts.items():
            for number, tokens in enumerate(text):
                torch.save(predictions(self.model, tokens), self._file(kind, number))

    def _file(self, kind, number):
        return Path(self._folder.name, f"{kind}-{number}.pt")

    def _chats(self, tokenizer):
        """Conversations that the source model wrote, end to end."""
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        torch.manual_seed(0)
        written = self.model.generate(**prompts, max_new_tokens=96, do_sample=True)[:, prompts["input_ids"].shape[1] :]
        answers = tokenizer.batch_decode(written, skip_special_tokens=True)
        whole = [[*chat, {"role": "assistant", "content": text}] for chat, text in zip(chats, answers, strict=True)]
        return tokenizer("".join(tokenizer.apply_chat_template(whole, tokenize=False)), verbose=False).input_ids

    def score(self, folder):
        """Every tool's files are read by the same reader, the one that `make test-with NAME=interop` checks."""
        stored, model = StoredModel(folder), deepcopy(self.model)
        for path, parameter in model.named_parameters():
            if (name := stored.spec.names.saved(path)) in stored.tensor_specs and parent_of(name) not in stored.schemes:
                parameter.copy_(stored.tensors.load(name))
        for name, linear in stored.spec.linears():
            if name in stored.schemes:
                module = model.get_submodule(stored.spec.path_of(stored.locations[name].module))
                module.weight[linear.location.outputs] = stored.dense(name, module.weight.device).T
                if (bias := stored.bias(name)) is not None:
                    module.bias[linear.location.outputs] = bias
                if (quantize := input_quantizer(stored, name)) and not linear.location.outputs.start:
                    module.register_forward_pre_hook(lambda module, args, quantize=quantize: quantize(args[0]))
        for name in (name for name in (stored.spec.head, stored.spec.embedding) if name in stored.schemes):
            (weight := model.get_submodule(stored.spec.path_of(name)).weight).copy_(stored.dense(name, weight.device).T)
        figures = {}
        for kind, text in self.texts.items():
            totals = torch.zeros(3, dtype=torch.float64)
            for number, tokens in enumerate(text):
                wanted, got = torch.load(self._file(kind, number), mmap=True), predictions(model, tokens)
                divergence = (wanted.exp() * (wanted - got)).sum(-1).mean()
                surprise = -got[:-1].gather(1, tokens[1:, None]).mean()
                totals += torch.stack([divergence, surprise, (wanted.argmax(-1) == got.argmax(-1)).float().mean()])
            divergence, surprise, agreement = (totals / len(text)).tolist()
            figures[kind] = {"kl": divergence, "perplexity": math.exp(surprise), "top1": agreement}
        return figures
