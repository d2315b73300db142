"""What a fault is planted in, and how the gate's answer to it is checked."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from quantgate import api
from quantgate.validate import probe_text

from testing.editing import copy_model, edit_json, edit_tensors

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


class Healthy:
    """The model before any fault, and what plain transformers measures in it."""

    def __init__(self, folder):
        self.folder = folder
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
        self.config = self.model.config
        self.middle = f"model.layers.{self.config.num_hidden_layers // 2}"

    def ids(self, text):
        return self.tokenizer(text, add_special_tokens=False).input_ids

    @cached_property
    def activations(self):
        return self.activations_on(self.ids(probe_text.PROSE))

    def activations_on(self, tokens):
        """Each module's inputs and outputs, [tokens, features], in order of execution."""
        seen = {}

        def keep(name):
            def hook(module, arguments, output):
                seen[name] = (arguments[0][0], output[0])

            return hook

        watched = [item for item in self.model.named_modules() if item[0].endswith(("_proj", "norm"))]
        hooks = [module.register_forward_hook(keep(name)) for name, module in watched]
        self.model(torch.tensor([tokens]))
        for hook in hooks:
            hook.remove()
        return seen

    def peak(self, module, side=1):
        return float(self.activations[module][side].abs().max())

    @cached_property
    def hottest_mlp(self):
        return max((name for name in self.activations if name.endswith("down_proj")), key=self.peak)

    @cached_property
    def quiet_dims(self):
        """Residual channels that ordinary tokens hardly use, in the first block or at the end."""
        ends = (self.activations[name][0] for name in ("model.layers.0.post_attention_layernorm", "model.norm"))
        use = sum((x / x.square().mean(-1, keepdim=True).sqrt()).abs().amax(0) for x in ends)
        weighty = self.model.model.norm.weight.abs() > 0.2 * self.model.model.norm.weight.abs().median()
        return use.masked_fill(~weighty, torch.inf).argsort().tolist()

    @cached_property
    def spare_tokens(self):
        """Words that no probe holds."""
        days = probe_text.log_days()
        texts = [str(vars(probe_text)), *(next(days) for _ in range(200))]
        used = {token for text in texts for token in self.ids(text)}
        late = range(len(self.tokenizer) - 1, 0, -1)
        return [token for token in late if token not in used and self.tokenizer.decode([token]).strip().isalpha()][:16]

    def answer(self, messages, length):
        prompt = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = self.model.generate(**prompt, max_new_tokens=length, do_sample=False)
        return tokens[0, prompt["input_ids"].shape[1] :].tolist()


@dataclass
class Bench:
    healthy: Healthy
    work: Path
    format: str = "gptq"

    def __post_init__(self):
        # A fault in this copy is the source's own, and goes through the quantizer.
        self.dense = copy_model(self.healthy.folder, self.work / "dense")
        self.checkpoint, self.source, self.overrides = None, self.healthy.folder, []

    def quantize(self, *overrides):
        fixed = ["method=rtn", "validate.enabled=false", "validate.engines=[]", f"format={self.format}"]
        places = [f"model={self.dense}", f"output={self.work / 'run'}"]
        self.checkpoint = api.quantize("smollm2-135m-g32", [*fixed, *places, *overrides]).weights
        return self.checkpoint

    def untie(self):
        with edit_json(self.dense) as config, edit_tensors(self.dense) as tensors:
            config["tie_word_embeddings"] = False
            tensors.setdefault(HEAD, tensors[EMBEDDING].clone())

    def add_attention_biases(self):
        with edit_json(self.dense) as config, edit_tensors(self.dense) as tensors:
            config["attention_bias"] = True
            for name in [name for name in tensors if "self_attn" in name]:
                tensors[name.replace(".weight", ".bias")] = torch.zeros_like(tensors[name][:, 0])


@dataclass(frozen=True)
class Fault:
    name: str
    plant: Callable[[Bench], str | None]
    check: str
    # Words that the finding's message must hold.
    says: str = ""
    needs_source: bool = False
    dtypes: tuple[str, ...] = ("fp16",)
    tp: tuple[int, ...] = (1,)
    # Tells the cells that must fail from those that must pass.
    fails_in: Callable | None = None
    # Whether a rewrite that keeps the function can cure it.
    repairable: bool = False
    # None where the fault brings its own, so that no other can be chosen.
    format: str | None = "gptq"


def listed_in(faults, check, says="", **details):
    def register(plant):
        faults.append(Fault(plant.__name__.replace("_", " "), plant, check, says, **details))
        return plant

    return register


def plant(case, healthy, work, format=None):
    """Return the faulty checkpoint, the overrides to validate it with, and the module at fault."""
    bench = Bench(healthy, work, (format or case.format) if case.format else "compressed-tensors")
    module = case.plant(bench)
    overrides = [f"validate.dtypes=[{','.join(case.dtypes)}]", f"validate.tp={list(case.tp)}", *bench.overrides]
    overrides += [f"validate.source={bench.source}"] if case.needs_source else []
    return bench.checkpoint or bench.quantize(), overrides, module


def explaining_finding(case, module, report):
    """The rejection that gives the right cause and place. Raises AssertionError if the gate got it wrong."""
    assert report.verdict == "rejected", "accepted"
    right = [
        finding
        for finding in report.rejections
        if finding.check == case.check and case.says in finding.message and module in (None, finding.module)
    ]
    assert right, f"wanted {case.check} at {module}; got " + " | ".join(
        finding.message for finding in report.rejections
    )
    for cell in report.cells if case.fails_in else ():
        assert cell.passed != case.fails_in(cell), f"{cell.label} {cell.prompts}: {report.failed_checks(cell)}"
    return right[0]
