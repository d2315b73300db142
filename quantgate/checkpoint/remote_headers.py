"""Makes a stand-in for a model on the Hub from the first bytes of its files, so that it is judged before a download."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from quantgate.checkpoint.files import link_files
from quantgate.checkpoint.locate import Location, download_trouble
from quantgate.core.hub_requests import with_retries
from quantgate.core.progress import Progress

# Most headers are shorter than the first. safetensors refuses one that is longer than the second.
USUAL_HEADER_BYTES, MAX_HEADER_BYTES = 1 << 17, 100_000_000


@contextmanager
def without_weights(location: Location, progress: Progress) -> Iterator[Path]:
    """Give a folder in which each file that is still to be downloaded has its true header and size, and zeros."""
    holder = location.parts[-1]
    with tempfile.TemporaryDirectory(prefix="quantgate-") as name:
        link_files(location.folder, folder := Path(name))
        for file in holder.files_to_download():
            read = partial(_read_header, hf_hub_url(holder.name, file, revision=holder.commit))
            header, size = with_retries(
                read, partial(download_trouble, repo=holder.name), f"download of {holder.name}", progress
            )
            with (folder / file).open("xb") as sparse:
                sparse.write(header)
                sparse.truncate(size)
        yield folder


def _read_header(url: str) -> tuple[bytes, int]:
    """Return a file's header, and its size."""
    size = get_hf_file_metadata(url).size or 0
    start = _first_bytes(url, USUAL_HEADER_BYTES) if size else b""
    # The file is the header's length in 8 bytes, the header, and the tensors.
    end = 8 + int.from_bytes(start[:8], "little")
    return _first_bytes(url, end) if len(start) < end <= min(size, MAX_HEADER_BYTES) else start[:end], size


def _first_bytes(url: str, count: int) -> bytes:
    """They are streamed, since a mirror may ignore the range and send all."""
    headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
    with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
        hf_raise_for_status(response)
        return next(response.iter_bytes(count), b"")
