"""Defines the errors that quantgate raises on purpose, and the wording of a refused value."""

import errno
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

DONE, REJECTED, BAD_INPUT, FAILED = range(4)
# Starts each line of a log within a message. No other line break of a message reaches a terminal.
QUOTE = "\n  | "
# The share of two words' letters that must agree for one to be a slip for the other.
LEAST_LIKENESS = 0.7


class QuantgateError(Exception):
    """This error's message is meant for the user."""


class BadInput(QuantgateError):
    """A recipe, model or data file cannot be used as given. The exit code is 2."""


class DamagedCheckpoint(BadInput):
    """A model's files are broken. In a source that is bad input, and the gate turns it into a rejection."""

    def __init__(self, message: str, module: str | None = None) -> None:
        super().__init__(message)
        self.module = module


class Unsupported(BadInput):
    """The checkpoint may be whole, but quantgate cannot run it."""


class UnsupportedModel(Unsupported):
    """quantgate cannot run this model as transformers does."""

    def __init__(self, model_type: str, reason: str) -> None:
        super().__init__(f"The model type {model_type!r:.60} is not supported: {reason}.")


class RunFailed(QuantgateError):
    """The input was fine, but the run could not finish. The exit code is 3."""


@contextmanager
def naming_files() -> Iterator[None]:
    """Turn an error of the file system into bad input if the user can mend the path, and else into a failed run."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        is_bad_path = isinstance(error, PermissionError | IsADirectoryError | NotADirectoryError)
        kind = BadInput if is_bad_path or error.errno in (errno.ELOOP, errno.ENAMETOOLONG) else RunFailed
        raise kind(f"{error.filename} cannot be used: {error.strerror}.") from error


def nearest(word: str, candidates: Iterable[str]) -> str:
    """Return a sentence to append, which names the candidate that `word` may be a slip for, or nothing."""
    by_folded = {candidate.lower(): candidate for candidate in candidates}
    close = get_close_matches(word[:100].strip().lower(), by_folded, n=1, cutoff=LEAST_LIKENESS)
    return f" Nearest: {by_folded[close[0]]}." if close else ""


def choose(key: str, value: str, choices: Collection[str]) -> str:
    """Return the choice that `value` names, in any letter case."""
    for choice in (choice for choice in choices if choice.lower() == value.strip().lower()):
        return choice
    listed = f"one of {', '.join(choices)}"
    hint = nearest(value, choices)
    raise BadInput(f"{key}={value} is not valid.{f'{hint[:-1]} ({listed})' if hint else f' It takes {listed}'}.")


def require_between(key: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        closest = high if value > high else low
        raise BadInput(f"{key}={value} is not valid. Nearest: {closest} (from {low} to {high}).")


def quoted(log: str) -> str:
    return "".join(QUOTE + line for line in log.strip().split("\n"))


def first_line(error: BaseException) -> str:
    """Return a library's error, short enough to quote in one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def one_line(error: BaseException) -> str:
    """Return a whole error on one line, for those whose cause comes after their first."""
    return " ".join(str(error).split())[:300] or type(error).__name__
