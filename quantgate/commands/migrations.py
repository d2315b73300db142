"""Brings the files of earlier releases up to date, so that the rest of the code sees only today's forms."""

from dataclasses import asdict
from typing import Any

from quantgate.checkpoint.files import TOKENIZER_FILES
from quantgate.repair.settings import RepairSettings

# The first release hashed these settings whatever their values, and of the files that travel with a model only these.
# Hashing the same keeps its weights from counting as stale, so neither list may ever change.
ALWAYS_HASHED = (
    "method", "effort", "bits", "group_size", "sym", "damp", "desc_act", "static_groups", "signed_scales", "format",
    "modules", "modules.skip", "modules.bits", "modules.group_size",
)  # fmt: skip
HASHED_FILES = (*TOKENIZER_FILES, "LICENSE*", "NOTICE*")


def upgraded_recipe(stored: dict[str, Any]) -> dict[str, Any]:
    """Give the recipe in a report the `repair.*` keys that came later."""
    return stored | {"repair": asdict(RepairSettings()) | stored.get("repair", {})}


def upgraded_swap(stored: dict[str, Any], weight_folders: list[str]) -> dict[str, Any] | None:
    """Bring the record of a replacement of weights up to date. None means that there is nothing to finish."""
    if stored["new"] is None:
        # The first release wrote this for an impossible repair, to delete all weights. They stay.
        return None
    # It replaced all folders, and rewrote no file but the config.
    return stored | {
        "old": weight_folders if stored.get("old") is None else stored["old"],
        "files": stored.get("files") or {},
    }
