"""Reads the YAML that users write: no key may repeat, and what should be text stays as it was typed."""

from collections.abc import Callable
from pathlib import Path

import yaml

from quantgate.core.errors import BadInput
from quantgate.core.text import read_text

MAX_YAML_BYTES = 1 << 20
MAX_ALIASES = 16
TAG = "tag:yaml.org,2002:"


def read_yaml(path: Path, is_text: Callable[[str], bool]) -> str:
    """The file's YAML, with quotes round the values of each dotted, lower-case key that `is_text`.

    Without them, YAML reads the revision 0123456 as the octal number 42798.
    """
    text = read_text(path, MAX_YAML_BYTES)
    # Aliases multiply: a few lines of them can expand to more than memory holds.
    if sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)) > MAX_ALIASES:
        raise BadInput(f"{path} has more than {MAX_ALIASES} YAML aliases.")

    def quoted(node: yaml.Node, key: str, lines: dict[str, int]) -> yaml.Node:
        if isinstance(node, yaml.SequenceNode):
            return yaml.SequenceNode(node.tag, [quoted(item, key, {}) for item in node.value])
        if isinstance(node, yaml.MappingNode):
            return yaml.MappingNode(node.tag, [(name, entry(name, value, key, lines)) for name, value in node.value])
        return (
            yaml.ScalarNode(f"{TAG}str", node.value, style='"') if is_text(key) and node.tag != f"{TAG}null" else node
        )

    def entry(name: yaml.Node, value: yaml.Node, section: str, lines: dict[str, int]) -> yaml.Node:
        if name.tag == f"{TAG}merge":
            return quoted(value, section, {})
        key, line = f"{section}.{str(name.value).strip().lower()}".removeprefix("."), name.start_mark.line + 1
        if key in lines:
            raise BadInput(
                f"{path}, line {line}: duplicate key {key:.100}, which line {lines[key]} has set. "
                "Remove one, or in a list start the new entry with a dash."
            )
        lines[key] = line
        return quoted(value, key, lines)

    root = yaml.compose(text, yaml.SafeLoader)
    return yaml.serialize(quoted(root, "", {})) if root else ""
