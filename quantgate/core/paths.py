"""Turns what a user typed into a path."""

import errno
from pathlib import Path

from quantgate.core.errors import BadInput


def user_path(name: str | Path) -> Path:
    """Expand `~`, and refuse a path that no file can have. It need not exist."""
    try:
        path = Path(name).expanduser()
    except RuntimeError as error:
        raise BadInput(f"{name!s:.200} starts with the home folder of a user who does not exist.") from error
    try:
        path.stat()
    except ValueError as error:
        raise BadInput(f"{name!s:.200} cannot be a file's name: {error}.") from error
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            raise BadInput(f"{name!s:.200} cannot be used: {error.strerror}.") from error
    return path
