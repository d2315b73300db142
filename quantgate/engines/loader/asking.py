"""Puts a checkpoint, or the plan of one, to vLLM's loader, and works out the answer from what the loader did."""

import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from quantgate.checkpoint.tensors import module_of
from quantgate.core.cards import NO_LOADER
from quantgate.core.progress import Progress
from quantgate.engines.loader.process import Loader, LoaderFailed, LoadOutcome, find_python, started
from quantgate.model.storage.planned import planned_model, write_without_values
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.config import CONFIG_DTYPES
from quantgate.model.structure.spec import ModelSpec
from quantgate.model.structure.vllm_types import starred

# vLLM's parameters that may stay as they were made, and why.
MAY_STAY_UNLOADED = {
    r"attn\.(q|k|v|prob)_(scale|zero_point)$": "the KV cache's scales have defaults",
    r"(weight_shape|g_idx|g_idx_sort_indices)$": "vLLM works these out from the config",
    r"experts\.w(13|2)_bias$": "GPTQ experts all get a bias of zeros; a stored one that is lost shows as ignored",
    r"input_(global_)?scale$": "weight-only layers have this too; the audit finds one that is needed and missing",
}
# The checkpoint's tensors that vLLM may leave unread, and why.
MAY_BE_IGNORED = {r"\.(weight_shape|g_idx)$": "vLLM works these out from the config, and refuses another order"}
# These may too, where the card runs a layer weight-only or the cache in 16 bits. Then no parameter waits for them.
RUN_TIME_SCALES = ("input_scale", "input_global_scale", "k_scale", "v_scale")
# Errors that come from a fake, from a tensor without values, or from the machine.
PRETENCE = re.compile(
    r"^(Import|ModuleNotFound|OS|Memory|Permission|FileNotFound)Error|Anything|Mock|_OpNamespace|[Mm]eta tensor"
    r"|accelerator|with CUDA|be inspected|(attention|prefill) backend|a dry load|allocate memory"
)
NO_KERNEL = re.compile(r"No \w+ MoE backend|Failed to find a kernel")
SCALES = ("scales", "qzeros", "weight_scale", "weight_scale_inv", "weight_zero_point")
# The card that `validate.hardware=any` is asked for.
USUAL_CARD = "sm90"


class LoaderFault(NamedTuple):
    reason: str
    module: str | None = None
    # Whether padding could cure it.
    about_shape: bool = False
    # Whether it may come of the faked packages, whose answers vLLM chooses kernels by.
    is_weak: bool = False


class LoaderAnswer(NamedTuple):
    """Holds the loader's answer at one TP. With neither faults nor a doubt, the checkpoint loads."""

    faults: Sequence[LoaderFault] = ()
    # Why the loader cannot tell.
    doubt: str | None = None


class Question:
    """Asks whether vLLM loads one checkpoint. Use `question` to make one."""

    def __init__(self, loader: Loader, model: StoredModel, is_planned: bool, scratch: ExitStack) -> None:
        self._loader, self._model, self._scratch = loader, model, scratch
        self._folder = self._written(model) if is_planned else model.folder

    def answer(self, tp: int, dtypes: Sequence[str]) -> LoaderAnswer:
        """Ask at one TP. The checkpoint must load in each dtype in which the loader can tell."""
        doubts = []
        for dtype in dtypes:
            if (found := self._answer_in(tp, CONFIG_DTYPES[dtype])).faults:
                return found
            doubts.append(found.doubt)
        return LoaderAnswer(doubt=doubts[0] if all(doubts) else None)

    def _answer_in(self, tp: int, dtype: str) -> LoaderAnswer:
        outcome = self._loader.load(self._folder, tp, dtype)
        if outcome.error and PRETENCE.search(outcome.error):
            return LoaderAnswer(doubt=f"it cannot go on without a card or a package ({_quoted(outcome)})")
        if not outcome.error and not any(self._faults(outcome, LoadOutcome())):
            return LoaderAnswer()
        control = self._loader.load(self._unquantized, tp, dtype)
        if control.error:
            return LoaderAnswer(doubt=f"it fails on the unquantized model too ({_quoted(control)})")
        if outcome.error:
            place = f" at {outcome.reached}" if outcome.reached else ""
            reason, is_weak = f"its loader raises {_quoted(outcome)}{place}", bool(NO_KERNEL.search(outcome.error))
            return LoaderAnswer([LoaderFault(reason, _module(outcome.reached), is_weak=is_weak)])
        if faults := list(self._faults(outcome, control)):
            return LoaderAnswer(faults)
        if unfilled := _needed(control.unfilled):
            return LoaderAnswer(doubt=f"it leaves {unfilled[0]} unloaded in the unquantized model too")
        return LoaderAnswer()

    def _faults(self, outcome: LoadOutcome, control: LoadOutcome) -> Iterator[LoaderFault]:
        """Find the faults that the unquantized control lacks, since some modules are unused or overlap by design."""

        def beyond(names: list[str], usual: Sequence[str]) -> list[str]:
            modules = set(map(module_of, usual))
            return [name for name in names if module_of(name) not in modules]

        unfilled = beyond(_needed(outcome.unfilled), _needed(control.unfilled))
        if never := [name for name in unfilled if not outcome.unfilled[name]]:
            yield LoaderFault(f"it never loads {_listed(never)}")
        if partly := [name for name in unfilled if outcome.unfilled[name]]:
            yield LoaderFault(f"it loads only {outcome.unfilled[partly[0]]:.0%} of {_listed(partly)}")
        spare = tuple(end for end in RUN_TIME_SCALES if not any(name.endswith(end) for name in outcome.unfilled))
        lost = [name for name in outcome.ignored if name in self._essential and not name.endswith(spare)]
        if ignored := beyond(lost, control.ignored):
            yield LoaderFault(f"it ignores {_listed(ignored)}", module_of(ignored[0]))
        scales = [name for name in outcome.uneven if name.rpartition(".")[2] in SCALES]
        words = [name for name in outcome.uneven if name.endswith(".qweight")]
        # Where vLLM pads, the last rank gets less of a module's codes and of its scales alike. No word may be cut.
        if uneven := beyond(scales, list(set(outcome.uneven).difference(scales))) + beyond(words, control.uneven):
            yield LoaderFault(
                f"the ranks' shares of {_listed(uneven)} do not add up", module_of(uneven[0]), about_shape=True
            )

    @cached_property
    def _essential(self) -> set[str]:
        """Return the keys of the tensors without which the model is another. MTP layers are not among them."""
        model = self._model
        towers = {name for name, at in model.inventory.untouched.items() if at.part in model.spec.skeleton.towers}
        symmetric = {f"{model.locations[name].module}.qzeros" for name, scheme in model.schemes.items() if scheme.sym}
        needed = {name for name, spec in model.tensor_specs.items() if spec.required} - symmetric | towers
        harmless = re.compile("|".join(MAY_BE_IGNORED))
        return {at.key for name, at in model.tensors.headers.items() if name in needed and not harmless.search(name)}

    @cached_property
    def _unquantized(self) -> Path:
        model = self._model
        config = {key: value for key, value in model.spec.stored_config.items() if key != "quantization_config"}
        control = planned_model(model.folder, ModelSpec(config), {})
        # Towers are copied from the source, so their spelling is the unquantized model's too.
        by_path = {at.path: name for name, at in model.inventory.untouched.items()}
        for name, at in control.inventory.untouched.items():
            if at.path in by_path:
                control.tensors.headers[name] = replace(control.tensors.headers[name], key=by_path[at.path])
        return self._written(control)

    def _written(self, model: StoredModel) -> Path:
        folder = self._scratch.enter_context(tempfile.TemporaryDirectory(prefix="quantgate-"))
        return write_without_values(model, Path(folder))


@contextmanager
def question(loader: Loader, model: StoredModel, is_planned: bool) -> Iterator[Question]:
    """Prepare the question about a model. One that `is_planned` has no files yet."""
    with ExitStack() as scratch:
        yield Question(loader, model, is_planned, scratch)


def _needed(parameters: dict[str, float]) -> list[str]:
    return [name for name in parameters if not any(re.search(pattern, name) for pattern in MAY_STAY_UNLOADED)]


def _module(tensor: str | None) -> str | None:
    return tensor and module_of(tensor)


def _listed(names: list[str]) -> str:
    """Name the first of each kind, up to three, and count the rest."""
    kinds: dict[str, str] = {}
    for name in names:
        kinds.setdefault(starred(name), name)
    firsts = list(kinds.values())[:3]
    return ", ".join(firsts) + (f" and {len(names) - len(firsts):,} more" if len(names) > len(firsts) else "")


def _quoted(outcome: LoadOutcome) -> str:
    """Give the error in one line. pydantic wraps the reason in a description of its input."""
    error = re.sub(
        r"(?s)^ValidationError.*?(?:Value|Assertion) \w+, (.*?) \[type=.*", r"ValueError: \1", str(outcome.error)
    )
    words = " ".join(error.split()).partition(" The available parameters")[0].rstrip(":. ")
    return words if len(words) <= 300 else f"{words[:300]}…"


@dataclass(frozen=True, kw_only=True)
class LoaderReply:
    version: str = ""
    card: str = ""
    by_tp: Mapping[int, LoaderAnswer] = field(default_factory=dict)
    # Why there are no answers, and whether that is because a vLLM was found and did not work.
    silence: str | None = None
    is_broken: bool = False


class Asker:
    """Starts the loader when it is first needed. Use `asker` to make one."""

    def __init__(
        self, loader: str, hardware: str, engines: Sequence[str], progress: Progress, stack: ExitStack
    ) -> None:
        self._python, self._card, self._stack = find_python(loader), hardware.replace("any", USUAL_CARD), stack
        self._progress = progress
        self._loader: Loader | None = None
        self._without: LoaderReply | None = None
        if "vllm" not in engines:
            self._without = LoaderReply(silence="vLLM is not in validate.engines")
        elif not self._python:
            self._without = LoaderReply(
                silence="validate.loader=none" if loader == NO_LOADER else "no vLLM is installed"
            )
        elif not self._card.startswith("sm"):
            self._without = LoaderReply(silence=f"it can be asked only about NVIDIA's cards, not about {hardware}")

    def ask(
        self, model: StoredModel, tps: Sequence[int], dtypes: Sequence[str], is_planned: bool = False
    ) -> LoaderReply:
        if self._without:
            return self._without
        assert self._python
        self._progress.note(f"Asking the loader of vLLM in {self._python}.")
        try:
            self._loader = self._loader or self._stack.enter_context(started(self._python, int(self._card[2:])))
            with question(self._loader, model, is_planned) as asked:
                answers = {tp: asked.answer(tp, dtypes) for tp in tps}
        except LoaderFailed as failure:
            self._without = LoaderReply(silence=f"the vLLM of {self._python} does not work: {failure}", is_broken=True)
            self._progress.note(f"Going by quantgate's own rules, since {self._without.silence}.")
            return self._without
        return LoaderReply(version=self._loader.version, card=self._card, by_tp=answers)


@contextmanager
def asker(loader: str, hardware: str, engines: Sequence[str], progress: Progress) -> Iterator[Asker]:
    """Give an object that asks vLLM. The first three arguments are the `validate.*` keys of these names."""
    with ExitStack() as stack:
        yield Asker(loader, hardware, engines, progress, stack)
