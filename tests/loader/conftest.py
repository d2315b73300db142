import os
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from quantgate.engines.loader.process import started


@pytest.fixture(scope="session")
def loader_python():
    if not (python := os.environ.get("LOADER_PYTHON")):
        pytest.fail("There is no vLLM to ask. Run `make test-with NAME=loader`, or set LOADER_PYTHON to its Python.")
    return python


@pytest.fixture(scope="session")
def loader_on(loader_python):
    """Gives vLLM's loader on a card such as "sm90"."""
    with ExitStack() as stack:
        yield cache(lambda card: stack.enter_context(started(Path(loader_python), int(card[2:]))))
