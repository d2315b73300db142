"""Reads the ways in which people name a model."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from quantgate.core.errors import BadInput
from quantgate.core.text import user_path

HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
TRAINER_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


def hub_id_and_revision(name: str, revision: str | None = None) -> tuple[str, str | None]:
    """Turn the address of a model's page into its id, with any revision that it names. Other names stay as they are."""
    address = (
        f"https://{name}" if name.partition("/")[0] in HUB_HOSTS and not user_path(name).exists() else name.strip()
    )
    if not re.match(r"(?i)https?://", address):
        return name, revision
    host, _, path = re.split("[?#]", address)[0].partition("://")[2].partition("/")
    page = re.fullmatch(r"([\w.-]+/[\w.-]+)(?:/tree/([^/]+)|/(?:blob|resolve)/([^/]+)/[^/]+)?/?", path)
    is_hub = host and host.lower() in (*HUB_HOSTS, urlsplit(os.environ.get("HF_ENDPOINT", "")).netloc)
    if not (is_hub and page) or page[1].startswith(("datasets/", "spaces/")):
        # It is not quoted back, since it may hold a password.
        raise BadInput(
            "The URL is not that of a model's page on the Hub, which ends in org/name or org/name/tree/main."
        )
    named = unquote(page[2] or page[3] or "main")
    if named != "main" and revision not in (None, named):
        raise BadInput(f"The URL names the revision {named}, and revision={revision} another. Give one.")
    return page[1], revision if named == "main" else named


def short_name(model: str) -> str:
    """Return a name for the folder of a run on this model."""
    path = user_path(model).resolve() if user_path(model).exists() else Path(model)
    if path.parent.name == "snapshots":
        return path.parents[1].name.rpartition("--")[2]
    return f"{path.parent.name}-{path.name}" if TRAINER_CHECKPOINT.fullmatch(path.name) else path.name
