"""The program of one tensor-parallel rank. `ranks.py` starts and supervises it."""

import os
import pickle
import sys
import threading
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from quantgate.validate.probes import Probe

JOB_FILE = "job.pickle"
RESULT_FILE = "result.pickle"
FALLBACK_SUFFIX = ".fallback"
SECONDS_BETWEEN_BEATS = 0.2


@dataclass(frozen=True)
class Job:
    folder: Path
    probes: "list[Probe]"
    stop_tokens: frozenset[int]
    dtypes: list[str]
    tp: int
    threads: int


class Heartbeat:
    """Sends the work done to the supervisor. Only the working thread calls it, so a hang silences it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._unsent, self._sent_at = descriptor, 0.0, 0.0

    def __call__(self, amount: float) -> None:
        self._unsent += amount
        if (now := time.monotonic()) - self._sent_at >= SECONDS_BETWEEN_BEATS:
            os.write(self._descriptor, f"{self._unsent}\n".encode())
            self._unsent, self._sent_at = 0.0, now


def _exit_with_supervisor() -> None:
    """Standard input is a pipe that closes however the supervisor ends, even by SIGKILL."""
    os.read(0, 1)
    os._exit(1)


def main(scratch: Path, index: int, beat_descriptor: int) -> None:
    threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    beat = Heartbeat(beat_descriptor)

    import torch
    import torch.distributed as dist

    from quantgate.kernels import ops
    from quantgate.model.architecture import DTYPES
    from quantgate.model.device import default_device
    from quantgate.model.sharding import Rank
    from quantgate.model.stored import StoredModel
    from quantgate.validate.generation import generate

    # The supervisor wrote this, in a folder that only its user can open.
    job: Job = pickle.loads((scratch / JOB_FILE).read_bytes())
    torch.set_num_threads(job.threads)
    device = default_device(index)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if reason := ops.fallback(device):
        (scratch / f"{device}{FALLBACK_SUFFIX}").write_text(reason)
    model = StoredModel(job.folder)
    dist.init_process_group(
        "nccl" if torch.cuda.device_count() >= job.tp else "gloo",
        store=dist.FileStore(str(scratch / "rendezvous"), job.tp),
        rank=index,
        world_size=job.tp,
        # The supervisor decides what counts as a hang.
        timeout=timedelta(days=1),
    )
    beat(0)
    with torch.no_grad():
        outcomes = {
            dtype: generate(model, job.probes, job.stop_tokens, DTYPES[dtype], device, Rank(index, job.tp), beat)
            for dtype in job.dtypes
        }
    if index == 0:
        (scratch / RESULT_FILE).write_bytes(pickle.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
    # Tearing down torch takes a second and has nothing to save.
    os._exit(0)
