"""What libraries save into a model's JSON files about the machine and the account that they ran under."""

import re
from typing import Any

# transformers stores the arguments of `from_pretrained` with a tokenizer, and trainers add theirs to the config.
SECRET_KEYS = ("token", "use_auth_token", "hub_token", "hf_token", "api_key", "proxies")
PLACE_KEYS = re.compile(r".*(name_or_path|_file|_path|_dir|_folder)|path|dataset|base_model")
LOCAL_PATH = re.compile(r"[/~\\]|\.\.?[/\\]|[A-Za-z]:[/\\]")
# Under any key: a Hub token, or a path in someone's home folder.
PRIVATE_VALUE = re.compile(r"hf_[A-Za-z0-9]{30,}|(/home/|/Users/|/root/|[A-Za-z]:\\Users\\).*")


def _is_private(key: str, value: Any) -> bool:
    if key in SECRET_KEYS:
        return bool(value) and isinstance(value, str | dict)
    if not isinstance(value, str):
        return False
    return bool(PRIVATE_VALUE.fullmatch(value) or (PLACE_KEYS.fullmatch(key) and LOCAL_PATH.match(value)))


def without_private_keys(content: dict[str, Any]) -> dict[str, Any]:
    """Drop saved credentials and local paths. No loader on another machine has a use for either."""
    kept = {key: value for key, value in content.items() if not _is_private(str(key), value)}
    return {key: without_private_keys(value) if isinstance(value, dict) else value for key, value in kept.items()}
