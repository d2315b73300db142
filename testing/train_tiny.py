"""Trains the tiny Llama, which knows the probes by heart: python -m testing.train_tiny FOLDER [SEED].

Training magnifies rounding, so each kind of CPU gives other weights. That is why the model is committed.
To check that a test does not lean on its accidents, train others and name each in QUANTGATE_TINY_MODEL.
"""

import random
import sys
from itertools import islice

import torch

from quantgate.validate import probe_text

from testing.tiny_types import ESSAY, make_model, make_tokenizer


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


def train(folder, seed=0):
    tokenizer = make_tokenizer()
    model = make_model(tie_word_embeddings=True, rope_parameters={"rope_type": "default", "rope_theta": 1e5})
    lessons = [torch.tensor([tokenizer(text).input_ids]) for text in _lessons(tokenizer)]
    filler = torch.tensor([tokenizer("".join(islice(probe_text.log_days(), 14))).input_ids])
    optimizer, draw = torch.optim.AdamW(model.parameters(), lr=3e-3), random.Random(seed)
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


if __name__ == "__main__":
    train(sys.argv[1], *map(int, sys.argv[2:]))
