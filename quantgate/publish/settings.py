"""Defines the keys of `push`, which a recipe has under `push.*`."""

import re
from dataclasses import dataclass

from quantgate.core.errors import BadInput

HUB_ID = re.compile(r"(?a)\w[\w.-]{0,95}/\w[\w.-]{0,95}")


@dataclass(kw_only=True)
class PushSettings:
    repo: str | None = None
    private: bool = True
    branch: str = "main"
    pull_request: bool = False
    dry_run: bool = False
    # Replace files that quantgate did not push, or that were edited on the Hub since.
    overwrite: bool = False
    # For the model card, where the report does not tell them.
    base_model: str | None = None
    license: str | None = None

    def __post_init__(self) -> None:
        for key in ("repo", "base_model"):
            name = getattr(self, key)
            if name is not None and (not HUB_ID.fullmatch(name) or re.search(r"--|\.\.|[.-](/|$)|\.git$", name)):
                raise BadInput(f"{key}={name:.200} is not a Hub id of the form org/name.")
        if not re.fullmatch(r"(?a)\w[\w./-]*", self.branch):
            raise BadInput(f"branch={self.branch:.200} is not the name of a branch.")
