"""Writes the model card and the summary of a push. The owner's part of an existing card is kept."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK
from jinja2 import Environment, StrictUndefined

from quantgate.checkpoint.files import FACTORS_FILE
from quantgate.core.cards import ENGINE_TITLES
from quantgate.core.errors import BadInput, first_line
from quantgate.core.stored_files import WRONG_SHAPE
from quantgate.core.wording import figure
from quantgate.publish.public_summary import SUMMARY_FILE
from quantgate.publish.settings import PushSettings
from quantgate.report.next_steps import quality_line, serving_command, size_line

CARD_FILE = "README.md"
LICENCE_KEYS = ("license", "license_name", "license_link")
START, END = "<!-- quantgate: a push replaces all from here to the end mark -->", "<!-- quantgate: end -->"
SECTION = re.compile(f"{START}\n(.*?){END}", re.DOTALL)


def card_metadata(summary: dict[str, Any], base_model: str | None, licence: dict[str, str]) -> dict[str, Any]:
    formats = sorted({scheme["format"] for scheme in summary["schemes"]})
    # The Hub offers code for the library that is named here, so it must be one that reads the weights rightly.
    loading = {row["engine"] for row in summary["engines"] if row["loads"] == "yes"}
    library = next((name for name in ("transformers", "vllm") if name in loading), None)
    metadata: dict[str, Any] = {"library_name": library} if library else {}
    metadata |= {"pipeline_tag": "text-generation", "tags": ["quantgate", *formats]}
    if base_model:
        metadata |= {"base_model": base_model} | ({"base_model_relation": "quantized"} if formats else {})
    return metadata | licence


def card_section(summary: dict[str, Any], repo: str, branch: str, base_model: str | None) -> str:
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["figure"] = figure
    return environment.from_string(Path(__file__).with_name("card.md").read_text(encoding="utf-8")).render(
        summary=summary,
        repo=repo,
        base_model=base_model,
        command=serving_command(repo, None if branch == "main" else branch, summary["gate"], summary["engines"]),
        size=size_line(summary),
        quality=quality_line(summary["quality"], "held-out text" if summary["quality"]["held_out"] else "the probes"),
        titles=ENGINE_TITLES,
        summary_file=SUMMARY_FILE,
    )


def digest(text: str) -> str:
    return hashlib.sha256(text.strip().encode()).hexdigest()


class OwnersPart(NamedTuple):
    """Holds what a README holds beside quantgate's part: its metadata, and the text before and after the section."""

    metadata: dict[str, Any]
    before: str = ""
    after: str = ""

    @property
    def text(self) -> str:
        return f"{self.before}\n\n{self.after}".strip()

    def around(self, metadata: dict[str, Any], section: str) -> str:
        """Return the whole README. Where both name a key of the metadata, the owner's counts."""
        tags = list(dict.fromkeys([*_tags(self.metadata), *_tags(metadata)]))
        merged = yaml.safe_dump(metadata | self.metadata | {"tags": tags}, allow_unicode=True)
        parts = (f"---\n{merged}---", self.before, f"{START}\n{section}\n{END}", self.after)
        return "\n\n".join(filter(None, parts)) + "\n"


class Published(NamedTuple):
    """Holds a README with the summary beside it, which tells what quantgate wrote of it. Either may be empty."""

    card: str
    summary: dict[str, Any]

    @classmethod
    def from_bytes(cls, card: bytes, summary: bytes) -> "Published":
        content = None
        with suppress(ValueError):
            content = json.loads(summary)
        try:
            return cls(re.sub("\r\n?", "\n", card.decode("utf-8-sig")), content if isinstance(content, dict) else {})
        except UnicodeError:
            raise BadInput(f"{CARD_FILE} is not UTF-8, so its text cannot be kept. Save it as that.") from None

    def part(self, key: str) -> dict[str, Any]:
        return self.summary[key] if isinstance(self.summary.get(key), dict) else {}

    @property
    def section_is_edited(self) -> bool:
        found = SECTION.search(self.card)
        return found is not None and self.part("card").get("section") not in (None, digest(found[1]))

    def owners_part(self, repo: str, branch: str) -> OwnersPart:
        metadata, body = self._split()
        written = self.part("card").get("metadata") or {}
        if found := SECTION.search(body):
            before, after = body[: found.start()], body[found.end() :]
        else:
            before, after = body, ""
            # Version 1 wrote no marks, so what it wrote is known only by writing it again.
            with suppress(*WRONG_SHAPE):
                if "card" not in self.summary:
                    before = _without_lines(body, card_section(self.summary, repo, branch, metadata.get("base_model")))
                    written = card_metadata(self.summary, None, {}) | {"library_name": "transformers"}
        theirs = {key: value for key, value in metadata.items() if written.get(key) != value}
        tags = [tag for tag in _tags(metadata) if tag not in _tags(written)]
        return OwnersPart(theirs | {"tags": tags}, before.strip("\n"), after.strip("\n"))

    def _split(self) -> tuple[dict[str, Any], str]:
        if not (block := REGEX_YAML_BLOCK.search(self.card)):
            return {}, self.card
        try:
            return dict(yaml.safe_load(block[2]) or {}), self.card[block.end() :]
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise BadInput(f"The metadata at the top of {CARD_FILE} cannot be read: {first_line(error)}") from error


def _tags(metadata: dict[str, Any]) -> list[str]:
    tags = metadata.get("tags") or []
    return list(map(str, tags if isinstance(tags, list) else [tags]))


def _without_lines(text: str, ours: str) -> str:
    lines = text.strip().splitlines()
    changes = SequenceMatcher(None, ours.strip().splitlines(), lines, autojunk=False).get_opcodes()
    return "\n\n".join(
        "\n".join(lines[start:stop]).strip("\n") for kind, _, _, start, stop in changes if kind in ("insert", "replace")
    )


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
