"""Lists a command's keys for `--help`."""

import shutil

from quantgate.config.schema import Comparing, Nightly, Recipe, Repair, Validation, defaults, dotted, typed_value
from quantgate.publish.settings import PushSettings

SCHEMAS = {
    "quantize": Recipe, "plan": Recipe, "validate": Validation, "repair": Repair, "compare": Comparing,
    "push": PushSettings, "nightly": Nightly,
}  # fmt: skip


def key_list(command: str) -> str:
    entries = [f"{key}={typed_value(value)}" for key, value in dotted(defaults(SCHEMAS[command])).items()]
    width = 2 + max(map(len, entries))
    height = -(-len(entries) // max(1, (shutil.get_terminal_size().columns - 2) // width))
    rows = ("".join(entry.ljust(width) for entry in entries[row::height]).rstrip() for row in range(height))
    heading = "keys, with their defaults (docs/reference/keys.md explains each):"
    return f"\n{heading}\n" + "".join(f"  {row}\n" for row in rows)
