"""Puts a checkpoint, or the plan of one, to the vLLM that `validate.loader` names."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from quantgate.core.progress import Progress
from quantgate.engines.loader.answers import Answer, question
from quantgate.engines.loader.process import Loader, LoaderFailed, find_python, started
from quantgate.engines.versions import NO_LOADER
from quantgate.model.stored import StoredModel

# The card that `validate.hardware=any` is asked for.
USUAL_CARD = "sm90"


@dataclass(frozen=True, kw_only=True)
class Reply:
    version: str = ""
    card: str = ""
    by_tp: Mapping[int, Answer] = field(default_factory=dict)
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
        self._without: Reply | None = None
        if "vllm" not in engines:
            self._without = Reply(silence="vLLM is not in validate.engines")
        elif not self._python:
            self._without = Reply(silence="validate.loader=none" if loader == NO_LOADER else "no vLLM is installed")
        elif not self._card.startswith("sm"):
            self._without = Reply(silence=f"it can be asked only about NVIDIA's cards, not about {hardware}")

    def ask(self, model: StoredModel, tps: Sequence[int], dtypes: Sequence[str], is_planned: bool = False) -> Reply:
        if self._without:
            return self._without
        assert self._python
        self._progress.note(f"Asking the loader of vLLM in {self._python}.")
        try:
            self._loader = self._loader or self._stack.enter_context(started(self._python, int(self._card[2:])))
            with question(self._loader, model, is_planned) as asked:
                answers = {tp: asked.answer(tp, dtypes) for tp in tps}
        except LoaderFailed as failure:
            self._without = Reply(silence=f"the vLLM of {self._python} does not work: {failure}", is_broken=True)
            self._progress.note(f"Going by quantgate's own rules, since {self._without.silence}.")
            return self._without
        return Reply(version=self._loader.version, card=self._card, by_tp=answers)


@contextmanager
def asker(loader: str, hardware: str, engines: Sequence[str], progress: Progress) -> Iterator[Asker]:
    """The first three arguments are the `validate.*` keys of these names."""
    with ExitStack() as stack:
        yield Asker(loader, hardware, engines, progress, stack)
