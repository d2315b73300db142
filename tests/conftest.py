import os
import time
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

# As the command line sets it, and before torch is imported.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
from huggingface_hub import cached_assets_path

from quantgate.core import hub_requests
from quantgate.model.structure import traced
from quantgate.validate import limits

from testing.editing import copy_model
from testing.helpers import FIXTURES, quantize
from testing.hub_server import TOKEN, serving
from testing.local_tasks import write_task
from testing.tiny_types import save_random_model, save_type


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    firsts = {}
    for item in items:
        if marker := item.get_closest_marker("mostly_slow"):
            quick = marker.args or [firsts.setdefault(item.function, item.callspec.id)]
            if item.callspec.id not in quick:
                item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def least_context():
    """Random models get contexts that the gate refuses, since those keep its answers short. Gives the true limit."""
    true_limit = limits.LEAST_CONTEXT
    with patch.object(limits, "LEAST_CONTEXT", 8):
        yield true_limit


@pytest.fixture(autouse=True)
def kept_answers(monkeypatch, tmp_path_factory):
    """Gives the folder for answers to tasks and for measurements, which no other test and no user shares."""
    folder = tmp_path_factory.getbasetemp() / f"assets-{time.monotonic_ns()}"
    monkeypatch.setenv("HF_ASSETS_CACHE", str(folder))
    for module in ("validate.tasks.kept", "commands.fitting"):
        monkeypatch.setattr(f"quantgate.{module}.cached_assets_path", partial(cached_assets_path, assets_dir=folder))
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A copy, so that no test can change the committed model."""
    model = Path(os.environ.get("QUANTGATE_TINY_MODEL", FIXTURES / "tiny"))
    return copy_model(model, tmp_path_factory.mktemp("trained") / "tiny")


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """Random weights, with biases and a separate head. Its context keeps the gate's answers short."""
    return save_random_model(tmp_path_factory.mktemp("qwen"), "qwen2", max_position_embeddings=96)


@pytest.fixture(scope="session")
def rounded(trained, tmp_path_factory):
    """A healthy checkpoint in the GPTQ format. Tests that edit it take `editable`."""
    return quantize(trained, tmp_path_factory.mktemp("rounded"), "method=rtn").weights


@pytest.fixture(scope="session")
def task_file(tmp_path_factory):
    """Gives that of a task of the kind "choice" or "writing"."""
    return cache(partial(write_task, tmp_path_factory.mktemp("tasks")))


@pytest.fixture
def editable(rounded, tmp_path):
    return copy_model(rounded, tmp_path / "editable")


@pytest.fixture(scope="session")
def of_type(tmp_path_factory):
    """Gives the folder of a random model of any of `TYPES`."""
    return cache(lambda model_type: save_type(tmp_path_factory.mktemp(model_type), model_type))


@pytest.fixture
def no_entries(monkeypatch):
    """Every type is taken as one that has no entry."""
    monkeypatch.setattr(traced, "FAMILIES", {})
    monkeypatch.setattr(traced, "_traced", cache(traced._traced.__wrapped__))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A Hub on loopback. Its `pauses` are those that the clients would have slept."""
    from huggingface_hub import constants, file_download
    from huggingface_hub.utils import _http

    with serving() as server:
        server.pauses = []
        for module in (hub_requests, _http, file_download):
            monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": server.pauses.append}))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield server
