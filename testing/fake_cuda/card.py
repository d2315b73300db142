"""What the stand-in knows: where each storage lives, what each stream has waited for, and the counts."""

import json
import os
import sys
import threading
import weakref
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass

import torch

import quantgate

from testing.fake_cuda import SETTINGS

PACKAGE = quantgate.__path__[0] + os.sep


@dataclass
class Settings:
    gpus: int = 1
    card_bytes: int = 79 << 30
    capability: tuple[int, int] = (9, 0)
    # If false, TF32 products are counted as such, but computed in full.
    emulates_tf32: bool = True
    # Large tensors are all zeros and take no memory, and operations on them are only counted.
    hollow: bool = False
    # A folder in which each rank leaves its counts.
    rank_counts: str | None = None


settings = Settings(**json.loads(os.environ.get(SETTINGS, "{}")))


class Stream:
    """`seen` is a vector clock: how many of each stream's operations are known to come before this one's next."""

    def __init__(self, device=None):
        self.seen = Counter()

    def has_seen(self, other, tick):
        return max(self.seen[other], HOST.seen[other]) >= tick

    def record_event(self):
        return self.seen.copy()

    def wait_event(self, event):
        self.seen |= event

    def wait_stream(self, other):
        self.seen |= other.seen

    def synchronize(self):
        count("syncs", by_site=True)
        HOST.seen |= self.seen


HOST, DEFAULT_STREAM = Stream(), Stream()


class Thread(threading.local):
    gpu, stream = 0, DEFAULT_STREAM
    # The GPU for the results of a call that has no tensor on one.
    making_on = None


thread = Thread()


class Card:
    def __init__(self):
        self.live = self.peak = 0
        self.stage = "other"
        self.counts, self.sites = defaultdict(Counter), defaultdict(Counter)
        self.attention_plans, self.races = set(), []


card = Card()


def count(key, amount=1, by_site=False):
    if threading.current_thread() is not threading.main_thread():
        key = f"background {key}"
    card.counts[card.stage][key] += amount
    if by_site:
        card.sites[key][site()] += amount


def site():
    """The innermost file of quantgate's that is running, other than those that all products and copies go through."""
    frame = sys._getframe(1)
    while frame:
        _, found, path = frame.f_code.co_filename.partition(PACKAGE)
        if found and not path.startswith(("kernels/ops", "kernels/reference", "core/transfers")):
            return path
        frame = frame.f_back
    return "?"


@contextmanager
def unwatched():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class Mark:
    """Of a storage on a GPU, or if `gpu` is None in pinned memory."""

    def __init__(self, gpu, size):
        self.gpu, self.size, self.owner = gpu, size, thread.stream
        # Fresh memory on a card may still be in use by what was queued before.
        self.written = {} if gpu is None else {self.owner: self.owner.seen[self.owner]}
        self.read, self.recorded = {}, {self.owner}

    def access(self, stream, writes):
        for earlier in (self.written, self.read) if writes else (self.written,):
            if not all(stream.has_seen(*entry) for entry in earlier.items()):
                raise RuntimeError(f"A race: memory is used before another stream is done with it, in {site()}")
        if stream is not HOST:
            (self.written if writes else self.read)[stream] = stream.seen[stream]

    def free(self):
        card.live -= self.size
        for stream, tick in (*self.written.items(), *self.read.items()):
            if stream not in self.recorded and not self.owner.has_seen(stream, tick):
                card.races.append(f"A race: memory is freed before another stream is done with it, in {site()}")


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.layout == torch.strided else None


def mark_of(tensor):
    return getattr(storage_of(tensor), "mark", None)


def gpu_of(tensor):
    return getattr(mark_of(tensor), "gpu", None)


def is_pinned(tensor):
    return (mark := mark_of(tensor)) is not None and mark.gpu is None


def place(tensor, gpu):
    """Mark a new tensor as on a GPU, or with None as pinned. Its views share the mark."""
    storage = storage_of(tensor)
    if not hasattr(storage, "mark"):
        storage.mark = mark = Mark(gpu, storage.nbytes())
        if gpu is not None:
            card.live += mark.size
            card.peak = max(card.peak, card.live)
            weakref.finalize(storage, mark.free).atexit = False
            if card.live > settings.card_bytes:
                raise torch.OutOfMemoryError(f"{card.live:,} bytes on a card of {settings.card_bytes:,}, in {site()}")
    return tensor


def queue(reads, writes, stream=None):
    """One operation on the current stream, or on the host."""
    if card.races:
        raise RuntimeError(card.races.pop())
    stream = stream or thread.stream
    stream.seen[stream] += 1
    for tensors, is_write in ((reads, False), (writes, True)):
        for mark in filter(None, map(mark_of, tensors)):
            mark.access(stream, is_write)


def gpu_index(device):
    """None for the host."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return None
    index = thread.gpu if device.index is None else device.index
    if index >= settings.gpus:
        raise RuntimeError("invalid device ordinal")
    return index


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)
