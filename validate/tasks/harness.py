"""Loads tasks with lm-evaluation-harness, and scores a backend on each of their documents."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from statistics import fmean
from traceback import extract_tb
from typing import Any

from lm_eval.api.metrics import mean
from lm_eval.api.model import TemplateLM
from lm_eval.evaluator import evaluate
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from quantgate.core.errors import BadInput, nearest, one_line
from quantgate.core.progress import Progress
from quantgate.core.text import user_path
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.validate.cost import Requests
from quantgate.validate.settings import is_task_file
from quantgate.validate.tasks.backends import Backend, Continuation, Question

# The harness's own defaults.
FEWSHOT_SEED, ANSWER_TOKENS = 1234, 256
SAMPLED_DOCUMENTS, CHARACTERS_PER_TOKEN = 16, 3.5


class Task:
    """Runs one entry of `validate.tasks`. The documents of a group's tasks are pooled."""

    def __init__(self, entry: str) -> None:
        self._loaded = _load(entry)
        leaves, groups = self._loaded["tasks"], self._loaded["groups"]
        self.name: str = str(next(iter(groups or leaves), entry)) if is_task_file(entry) else entry
        # Only a mean over documents has a sampling error that can be paired, and a share that can be kept.
        self._metrics = {
            name: {
                metric
                for metric, aggregate in leaf.aggregation().items()
                if aggregate is mean and leaf.higher_is_better().get(metric)
            }
            for name, leaf in leaves.items()
        }
        if not any(self._metrics.values()):
            raise BadInput(f"validate.tasks: {entry} has no metric that is a mean in which higher is better.")
        for leaf in leaves.values():
            if getattr(leaf, "UNSAFE_CODE", False):
                raise BadInput(f"validate.tasks: {entry} runs code that the model writes, which quantgate never does.")
            if not len(leaf.eval_docs):
                raise BadInput(f"validate.tasks: {entry} has no documents.")
            leaf.set_config("num_fewshot", leaf.get_config("num_fewshot") or 0)

    def require_labels(self, limit: int | None) -> None:
        """Refuse a document that cannot be asked or marked, which the harness would find only when it scores it."""
        for name, leaf in self._loaded["tasks"].items():
            for number, document in enumerate(islice(leaf.eval_docs, limit), 1):
                try:
                    fault = _fault_of(leaf, document)
                except Exception as error:  # A task is a program.
                    fault = f"it cannot be read ({_cause(error)})"
                if fault:
                    raise BadInput(f"validate.tasks: {name}, document {number}: {fault}.")

    def requests(self, limit: int | None) -> Iterator[Requests]:
        """Estimate from their first documents what each of its tasks asks, without a tokenizer."""
        for leaf in self._loaded["tasks"].values():
            leaf.set_fewshot_seed(FEWSHOT_SEED)
            documents = list(islice(leaf.eval_docs, SAMPLED_DOCUMENTS))
            prompts = [leaf.fewshot_context(document, leaf.get_config("num_fewshot")) for document in documents]
            kind, number = leaf.get_config("output_type"), min(len(leaf.eval_docs), limit or len(leaf.eval_docs))
            choices = len(leaf.doc_to_choice(documents[0])) if kind == "multiple_choice" else 1
            options = normalize_gen_kwargs(leaf.get_config("generation_kwargs") or {}, ANSWER_TOKENS)
            tokens = 1 + fmean(len(str(prompt)) for prompt in prompts) / CHARACTERS_PER_TOKEN
            yield Requests(number * choices, tokens, options["max_gen_toks"] if kind == "generate_until" else 0)

    def scores(self, model: "HarnessModel", limit: int | None) -> dict[str, list[float]]:
        """Return, by metric, the score of each document. Every model gets the same prompts."""
        for leaf in self._loaded["tasks"].values():
            leaf.set_fewshot_seed(FEWSHOT_SEED)
        results = evaluate(
            model,
            self._loaded,
            limit,
            bootstrap_iters=0,
            log_samples=True,
            apply_chat_template=model.chats,
            fewshot_as_multiturn=model.chats,
        )
        scores: dict[str, list[float]] = {}
        for name, samples in sorted(results["samples"].items()):
            for sample in samples:
                for metric in sorted(self._metrics[name].intersection(sample["metrics"])):
                    label = metric if sample["filter"] == "none" else f"{metric},{sample['filter']}"
                    scores.setdefault(label, []).append(float(sample[metric]))
        return scores


def _fault_of(task: Any, document: dict[str, Any]) -> str | None:
    for key in ("doc_to_text", "doc_to_choice", "doc_to_target"):
        # A field that one row of a file lacks is None there, and a template would write that out.
        field = re.fullmatch(r"\W*(\w+)(\s*\|[^{]*|\W*)", str(task.get_config(key)))
        if field and document.get(field[1], "") is None:
            return f"it has no {field[1]}"
    task.doc_to_text(document)
    if (target := task.doc_to_target(document)) is None:
        return "it has no label"
    if task.get_config("output_type") == "multiple_choice" and not task.multiple_input:
        choices = task.doc_to_choice(document)
        for label in target if isinstance(target, list) else [target]:
            if not (0 <= label < len(choices) if isinstance(label, int) else label in choices):
                return f"its label {label!r:.60} is neither one of its {len(choices)} choices nor an index of one"
    return None


@cache
def _manager(with_built_in_tasks: bool) -> TaskManager:
    """Indexing the built-in tasks takes seconds."""
    return TaskManager(include_defaults=with_built_in_tasks)


def _load(entry: str) -> Any:
    is_file, path = is_task_file(entry), user_path(entry)
    if is_file and not path.is_file():
        raise BadInput(f"validate.tasks: there is no file {entry}.")
    if not is_file and entry not in (known := _manager(True).all_tasks):
        raise BadInput(f"validate.tasks: there is no task {entry:.100}.{nearest(entry, known)}")
    try:
        return _manager(not is_file).load(str(path) if is_file else entry)
    except Exception as error:  # A task is a program, and its data may come from the network.
        raise BadInput(f"validate.tasks: {entry} cannot be loaded: {_cause(error)}") from error


def _cause(error: BaseException) -> str:
    """`datasets` wraps its errors. The harness raises some without a message, in a method named after the key."""
    while error.__cause__:
        error = error.__cause__
    return one_line(error) if str(error) else f"{one_line(error)} in {extract_tb(error.__traceback__)[-1].name}"


class HarnessModel(TemplateLM):
    """Prompts are cut at their start to fit `length` tokens, as the harness's own models cut them."""

    tokenizer_name = "quantgate"

    def __init__(
        self, backend: Backend, tokenizer: Tokenizer, length: int, chats: bool, progress: Progress, label: str
    ) -> None:
        super().__init__()
        self._backend, self._tokenizer, self._length, self.chats = backend, tokenizer, length, chats
        self._progress, self._label = progress, label

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Render a task's messages. Without a generation prompt, the last is the start of the answer."""
        messages, start = (
            (chat_history, "") if add_generation_prompt else (chat_history[:-1], chat_history[-1]["content"])
        )
        try:
            return self._tokenizer.render_chat(messages, True) + start
        except BadInput:
            if len(messages) < 2 or messages[0]["role"] != "system":
                raise
        # A task's description is a system message, which some templates take only as a part of the user's.
        first = messages[1] | {"content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}
        return self._tokenizer.render_chat([first, *messages[2:]], True) + start

    @property
    def eot_token_id(self) -> int:
        return min(self._tokenizer.bos or self._tokenizer.stop_tokens, default=0)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        # A chat template writes its own special tokens.
        return self._tokenizer.encode(string, special_tokens=add_special_tokens is not False and not self.chats)

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: Sequence[Any], disable_tqdm: bool) -> list[tuple[float, bool]]:
        # One position is left for the token that a server must write.
        room = self._length - 1
        continuations = [
            Continuation(tuple(context + ending)[-room:], max(1, min(len(ending), room - 1)))
            for _, context, ending in requests
        ]
        with self._progress.stage(self._label, len(requests)) as advance:
            return self._backend.likelihoods(continuations, advance)

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        raise BadInput("validate.tasks takes no task that measures perplexity. validate.text does that.")

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        questions = []
        for prompt, options in (request.args for request in requests):
            options = normalize_gen_kwargs(options, ANSWER_TOKENS)
            count = min(options["max_gen_toks"], self._length // 2)
            tokens = self.tok_encode(prompt) or [self.eot_token_id]
            questions.append(
                Question(tuple(tokens[count - self._length :]), count, tuple(filter(None, options["until"])))
            )
        with self._progress.stage(self._label, len(requests)) as advance:
            answers = self._backend.answers(questions, advance)
        return [
            min((answer.partition(stop)[0] for stop in question.stop_texts), key=len, default=answer)
            for answer, question in zip(answers, questions, strict=True)
        ]
