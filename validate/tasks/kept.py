"""Keeps the source model's answers to tasks, so that later runs on any of its checkpoints need not ask again."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from huggingface_hub import cached_assets_path

from quantgate.checkpoint.files import CONFIG, TOKENIZER_FILES, hash_files, read_json, side_files, write_json
from quantgate.checkpoint.locate import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from quantgate.core.errors import DamagedCheckpoint
from quantgate.core.progress import Advance
from quantgate.model.storage.stored import StoredModel
from quantgate.validate.tasks.backends import Backend, Continuation, Question

VERSION = 1
# Each so many are kept as soon as they are answered, so that an interrupted run loses few.
REQUESTS_IN_A_FILE = 512


class Kept:
    """Answers from files where it can, and else asks the backend. A file is named after the model and the requests."""

    def __init__(self, backend: Backend, source: StoredModel) -> None:
        self._backend, self._folder = backend, cached_assets_path("quantgate", "tasks")
        files = side_files(source.folder, (CONFIG, ADAPTER_CONFIG, ADAPTER_WEIGHTS, *TOKENIZER_FILES))
        self._model = hash_files(source.folder, [*files, *(source.folder / name for name in source.tensors.files)])

    def likelihoods(self, requests: Sequence[Continuation], advance: Advance) -> list[tuple[float, bool]]:
        return [(logprob, is_greedy) for logprob, is_greedy in self._each(self._backend.likelihoods, requests, advance)]

    def answers(self, requests: Sequence[Question], advance: Advance) -> list[str]:
        return self._each(self._backend.answers, requests, advance)

    def _each(self, ask: Callable[[Any, Advance], list[Any]], requests: Sequence[Any], advance: Advance) -> list[Any]:
        found = []
        for start in range(0, len(requests), REQUESTS_IN_A_FILE):
            some, results = requests[start : start + REQUESTS_IN_A_FILE], None
            path = (
                self._folder / f"{hashlib.sha256(json.dumps([VERSION, self._model, some]).encode()).hexdigest()}.json"
            )
            with suppress(DamagedCheckpoint):
                results = read_json(path).get("results")
            if isinstance(results, list) and len(results) == len(some):
                advance(len(some))
            else:
                write_json(path, {"results": (results := ask(some, advance))})
            found += results
        return found
