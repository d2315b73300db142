"""Shares README.md with its owner: quantgate writes one marked section and some metadata, and keeps all else."""

import hashlib
import json
import re
from contextlib import suppress
from difflib import SequenceMatcher
from typing import Any, NamedTuple

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from quantgate.core.errors import BadInput, first_line
from quantgate.core.stored_files import WRONG_SHAPE
from quantgate.publish.card import CARD_FILE, card_metadata, card_section

START, END = "<!-- quantgate: a push replaces all from here to the end mark -->", "<!-- quantgate: end -->"
SECTION = re.compile(f"{START}\n(.*?){END}", re.DOTALL)


def digest(text: str) -> str:
    return hashlib.sha256(text.strip().encode()).hexdigest()


class OwnersPart(NamedTuple):
    """What a README holds beside quantgate's part: its metadata, and the text before and after the section."""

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
    """A README with the summary beside it, which tells what quantgate wrote of it. Either may be empty."""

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
