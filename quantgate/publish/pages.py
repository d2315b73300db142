"""The two files that a push adds to a model's own: its README and its summary."""

import json
import re
from dataclasses import dataclass
from typing import Any

from quantgate.checkpoint.files import FACTORS_FILE
from quantgate.publish.card import CARD_FILE, card_metadata, card_section
from quantgate.publish.owners_card import OwnersPart, Published, digest
from quantgate.publish.public_summary import SUMMARY_FILE
from quantgate.publish.settings import PushSettings


@dataclass(frozen=True)
class Pages:
    settings: PushSettings
    summary: dict[str, Any]
    base_model: str | None
    licence: dict[str, str]
    # What the owner wrote on this machine.
    local: OwnersPart

    def over(self, last: Published) -> dict[str, str]:
        """Return both files' texts, for a repository that now holds `last`."""
        settings, summary, repo = self.settings, self.summary, str(self.settings.repo)
        if (factors := summary["files"].get(FACTORS_FILE)) and factors == last.part("files").get(FACTORS_FILE):
            # A report of `validate` does not know how the weights that it judged were repaired.
            summary = summary | {"repairs": summary["repairs"] or listed_repairs(last)}
        theirs = last.owners_part(repo, settings.branch)
        # Text that was written or edited on the Hub is the newer.
        is_from_here = not theirs.text or digest(theirs.text) == last.part("card").get("text")
        text = self.local if is_from_here and self.local.text else theirs
        ours = card_metadata(summary, self.base_model, self.licence)
        asked = {key: value for key in ("base_model", "license") if (value := getattr(settings, key))}
        tags = [*self.local.metadata.get("tags", ()), *theirs.metadata["tags"]]
        owner = text._replace(metadata=self.local.metadata | theirs.metadata | asked | {"tags": tags})
        section = card_section(summary, repo, settings.branch, self.base_model)
        card = {"metadata": ours, "section": digest(section), "text": digest(self.local.text)}
        return {
            CARD_FILE: owner.around(ours, section),
            SUMMARY_FILE: json.dumps(summary | {"card": card}, indent=1) + "\n",
        }


def listed_repairs(published: Published) -> list[dict[str, Any]]:
    """Return the repairs of an earlier summary. Anyone may have written it, so its words can bring no markup."""
    repairs = published.summary.get("repairs")
    return [
        repair | {"description": re.sub(r"[^\w .,;/'-]+", " ", str(repair["description"]))}
        for repair in (repairs if isinstance(repairs, list) else ())
        if isinstance(repair, dict) and "description" in repair
    ]
