"""Runs one tensor-parallel rank. `tp_launcher.py` starts and supervises it."""

import json
import os
import pickle
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from quantgate.core.progress import Advance

if TYPE_CHECKING:
    import torch

    from quantgate.model.storage.stored import StoredModel
    from quantgate.model.structure.sharding import Rank
    from quantgate.validate.probes import Probe

JOB_FILE = "job.pickle"
FALLBACK_SUFFIX = ".fallback"
PEAK_SUFFIX = ".peak"
SECONDS_BETWEEN_BEATS = 0.2


@dataclass(frozen=True)
class TpJob:
    folder: Path
    probes: "list[Probe]"
    stop_tokens: frozenset[int]
    # By dtype, the file for its outcomes.
    results: dict[str, Path]
    tp: int
    device_type: str
    threads: int
    keep_bytes: int
    quantizes: frozenset[str] = frozenset()
    # By dtype, the answers at another TP.
    hints: dict[str, list[list[int]]] = field(default_factory=dict)

    def run(self, model: "StoredModel", device: "torch.device", rank: "Rank", advance: Advance) -> None:
        """Do one rank's part of the job. The first rank saves the outcomes."""
        import torch

        from quantgate.evaluate.decoding import generate
        from quantgate.model.structure.spec import DTYPES
        from quantgate.validate.run.outcomes import save_outcomes

        # A CPU's decoding is mostly torch's overhead for each operation, of which this mode has less.
        run = torch.inference_mode()(generate) if device.type == "cpu" else generate
        for dtype, path in self.results.items():
            outcomes = run(
                model,
                self.probes,
                self.stop_tokens,
                DTYPES[dtype],
                device,
                self.keep_bytes,
                rank,
                advance,
                self.quantizes,
                hints=self.hints.get(dtype, ()),
            )
            if rank.index == 0:
                save_outcomes(outcomes, path)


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


def main(scratch: Path, index: int, beat_descriptor: int) -> NoReturn:
    """Run a rank, and skip Python's own exit, which is slow and in a fork would run the supervisor's clean-up."""
    code = 1
    try:
        threading.Thread(target=_exit_with_supervisor, daemon=True).start()
        _work(scratch, index, Heartbeat(beat_descriptor))
        code = 0
    except BaseException:
        os.write(2, traceback.format_exc().encode())
    finally:
        os._exit(code)


def _work(scratch: Path, index: int, beat: Heartbeat) -> None:
    import torch
    import torch.distributed as dist

    from quantgate.core.device import choose_device, gpu_peak, has_gpu_for_each, reuse_freed_memory
    from quantgate.core.distributed import SharedMemoryAllGather, nccl_all_gather
    from quantgate.kernels import ops
    from quantgate.model.storage.stored import StoredModel
    from quantgate.model.structure.sharding import Rank
    from quantgate.validate.probes import longest

    # The supervisor wrote this, in a folder that only its user can open.
    job: TpJob = pickle.loads((scratch / JOB_FILE).read_bytes())
    torch.set_num_threads(job.threads)
    reuse_freed_memory()
    device = choose_device(job.device_type, index)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    model = StoredModel(job.folder).serving(longest(job.probes))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # With every core busy, gloo's polling thread otherwise preempts the very thread that it waits for.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    has_own_gpu = has_gpu_for_each(job.tp, device)
    dist.init_process_group(
        "nccl" if has_own_gpu else "gloo",
        store=dist.FileStore(str(scratch / "rendezvous"), job.tp),
        rank=index,
        world_size=job.tp,
        # The supervisor decides what counts as a hang.
        timeout=timedelta(days=1),
    )
    all_gather = nccl_all_gather if has_own_gpu else SharedMemoryAllGather(scratch, index, job.tp)
    rank = Rank(index, job.tp, all_gather)
    beat(0)
    with torch.no_grad():
        job.run(model, device, rank, beat)
    if reason := ops.fallback(device):
        next(iter(job.results.values())).with_name(f"{device}{FALLBACK_SUFFIX}").write_text(reason)
    if (peak := gpu_peak(device)) is not None:
        (scratch / f"rank{index}{PEAK_SUFFIX}").write_text(json.dumps({str(device): peak}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
