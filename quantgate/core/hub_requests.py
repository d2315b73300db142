"""Repeats a request to the Hub for as long as its trouble may pass, and waits as long as the Hub asks."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from huggingface_hub.errors import HfHubHTTPError

from quantgate.core.errors import RunFailed
from quantgate.core.progress import Progress

RETRY_SECONDS = (1, 4, 15, 60, 180)
LONGEST_WAIT = 600
Response = TypeVar("Response")


class Trouble(NamedTuple):
    """Says what went wrong in our own words, since the client's can quote a token or a signed address."""

    what: str
    # How long the Hub asks us to wait.
    seconds: int = 0


def causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    if error.__cause__:
        yield from causes(error.__cause__)


def busy_hub(error: BaseException) -> Trouble | None:
    """Recognize an answer which says that the Hub is overloaded, or that we have asked too often."""
    if not (isinstance(error, HfHubHTTPError) and ((status := error.response.status_code) == 429 or status >= 500)):
        return None
    headers = error.response.headers
    waits = re.findall(r"^\d{1,9}$", headers.get("Retry-After", ""))
    # As in `"api";r=0;t=55`: none of the window's requests remain, and the next window opens in 55 seconds.
    waits += re.findall(r"\br=0\s*;\s*t=(\d{1,9})", headers.get("RateLimit", ""))
    return Trouble(f"the Hub answered {status}", max(map(int, waits), default=0))


def lost_connection(error: BaseException) -> Trouble | None:
    # By name, since the client's HTTP library differs between its versions, and Xet is optional.
    kinds = {ancestor.__name__ for ancestor in type(error).__mro__}
    is_lost = kinds & {"ConnectionError", "TimeoutError", "TransportError"}
    return Trouble("the connection to the Hub failed or timed out") if is_lost else None


def with_retries(
    request: Callable[[], Response],
    diagnose: Callable[[Exception], Trouble],
    transfer: str,
    progress: Progress,
    count_done: Callable[[], int] = lambda: 0,
) -> Response:
    """Return the request's answer. `diagnose` raises for an error that will not pass.

    The pauses grow until we give up. They start again whenever `count_done` shows that the transfer has got further.
    """
    pauses, done = iter(RETRY_SECONDS), count_done()
    while True:
        try:
            with _client_silenced():
                return request()
        except Exception as error:
            trouble = diagnose(error)
        if count_done() > done:
            pauses, done = iter(RETRY_SECONDS), count_done()
        if (pause := next(pauses, None)) is None:
            raise RunFailed(
                f"The {transfer} stopped, since {trouble.what}. The same command goes on with what is left."
            )
        pause = min(max(pause, trouble.seconds), LONGEST_WAIT)
        progress.note(f"Trying again in {pause} s, since {trouble.what}.")
        time.sleep(pause)


@contextmanager
def _client_silenced() -> Iterator[None]:
    """The client's own notes on retries hold signed addresses."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
