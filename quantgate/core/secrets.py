"""Keeps API keys out of reports, logs and terminals."""

import json
import os
import re

KEY_VARIABLE = "QUANTGATE_ENDPOINT_KEY"
SOURCE_KEY_VARIABLE = "QUANTGATE_SOURCE_ENDPOINT_KEY"
KEY_VARIABLES = (KEY_VARIABLE, SOURCE_KEY_VARIABLE, "VLLM_API_KEY", "HF_TOKEN")
HIDDEN = "<key>"
# A shorter key is a placeholder such as EMPTY, and replacing it would garble the text around it.
LEAST_KEY_LENGTH = 6
# In a command: `--api-key KEY`, `--hf-token=KEY`, `env VLLM_API_KEY=KEY`. vLLM takes several keys after its flag.
_WORD = r"""(?:"[^"]*"|'[^']*'|[^\s'"]+)"""
_KEY_NAME = r"--[a-z_-]{0,20}(?:api[-_]key|hf[-_]token)[= ]\s*|(?:API_KEY|HF_TOKEN)="
KEY_IN_COMMAND = re.compile(rf"({_KEY_NAME})({_WORD}(?:\s+\w[\w-]{{15,}}(?!\S))*)")


def keys_in(command: str, only_api_keys: bool = False) -> list[str]:
    found = [words for name, words in KEY_IN_COMMAND.findall(command) if "api" in name.lower() or not only_api_keys]
    return [word.strip("'\"") for words in found for word in re.findall(_WORD, words)]


def hide(text: str, *keys: str) -> str:
    """Replace these keys and those of the environment, also where JSON has escaped them."""
    for key in (*keys, *(os.environ.get(name, "").strip() for name in KEY_VARIABLES)):
        escaped = json.dumps(key)[1:-1]
        for spelling in (key, escaped, escaped.replace("/", r"\/")) if len(key) >= LEAST_KEY_LENGTH else ():
            text = text.replace(spelling, HIDDEN)
    return text


def without_keys(text: str, *keys: str) -> str:
    """Hide keys as `hide` does, in a text that may also quote a command with a key in it."""
    return KEY_IN_COMMAND.sub(rf"\1{HIDDEN}", hide(text, *keys))
