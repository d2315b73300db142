"""Puts the stand-in in the place of torch.cuda, the Triton kernels and the collectives."""

import json
import threading
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from quantgate.model.structure import traced

from testing.fake_cuda import hollow
from testing.fake_cuda.card import (
    DEFAULT_STREAM,
    HOST,
    Stream,
    card,
    count,
    gpu_index,
    gpu_of,
    mark_of,
    queue,
    settings,
    site,
    tensors_in,
    thread,
    unwatched,
)
from testing.fake_cuda.modes import Front, Rules, launch


class Kernel:
    """Stands for a Triton kernel: checks its pointers, counts the launch, and runs `body`."""

    def __init__(self, body, flops=None):
        self.body, self.flops = body, flops

    def __getitem__(self, grid):
        return self.launch

    def launch(self, *args, **kwargs):
        given = list(tensors_in(args))
        if set(map(gpu_of, given)) != {thread.gpu} or not all(tensor.is_contiguous() for tensor in given):
            raise ValueError(f"Triton got a pointer that is not to a contiguous tensor on its GPU, in {site()}")
        launch(given, [])
        count("triton launches")
        if self.flops:
            count("flops 16-bit", self.flops(*args))
        with unwatched():
            if not hollow.is_large(given):
                self.body(*args, **kwargs)


def _patch_triton():
    from quantgate.kernels import minifloats, reference, triton_gemm, triton_packing, triton_rounding, triton_tiles
    from quantgate.kernels.layout import BLOCK_OUTPUTS

    def tile(words, tiled, outputs, inputs, **unused):
        """Only these stand-ins read the result, so within a run of outputs the words keep their order."""
        by_output = torch.nn.functional.pad(words.T, (0, tiled[0].numel() // BLOCK_OUTPUTS - len(words)))
        tiled.view(len(tiled) * BLOCK_OUTPUTS, -1)[:outputs] = by_output

    def dense(tiled, scales, zeros, dtype, N, K, GROUP, BITS, **unused):
        words = tiled.view(len(tiled) * BLOCK_OUTPUTS, -1)[:N, : K * BITS // 32].T
        zeros = torch.full_like(scales, 1 << (BITS - 1)) if zeros is None else zeros
        return reference.dequantize(words, scales, zeros, torch.arange(K) // GROUP, BITS, dtype)

    def dequantize(words, scales, zeros, out, **sizes):
        out.copy_(dense(words, scales, zeros, out.dtype, **sizes).T)

    def product(x, words, scales, zeros, out, rows, **sizes):
        total = x.float() @ dense(words, scales, zeros, x.dtype, **sizes).float()
        (out.zero_()[0] if out.ndim == 3 else out).copy_(total)

    def round_panel(targets, errors, feedback, importance, codes, costs, columns, TOP_CODE, MANTISSA, **unused):
        results = reference.round_panel(targets, errors, feedback, importance, TOP_CODE, floats.get(MANTISSA))
        for out, result in zip((codes, costs), results, strict=True):
            out.copy_(result)

    def pack(codes, out, rows, columns, bits, *tile, **unused):
        out.copy_(reference.pack(codes, bits))

    def unpack(words, out, rows, columns, bits, *tile, **unused):
        out.copy_(reference.unpack(words, bits, rows))

    def unpack_floats(words, scales, groups, out, rows, columns, MANTISSA, **unused):
        out.copy_(reference.unpack_floats(words, scales, groups, floats[MANTISSA], out.dtype))

    floats = {number.mantissa: number for number in (minifloats.E4M3, minifloats.E2M1)}
    triton_packing.unpack_floats_kernel = Kernel(unpack_floats)
    triton_tiles.tile_kernel = Kernel(tile)
    triton_gemm.gemm_kernel = Kernel(product, lambda x, words, scales, *rest: 2 * x.numel() * scales.shape[1])
    triton_gemm.add_parts_kernel = Kernel(lambda parts, out, size, count, **unused: out.copy_(parts.sum(0)))
    triton_gemm.dequantize_kernel = Kernel(dequantize)
    triton_packing.pack_kernel, triton_packing.unpack_kernel = Kernel(pack), Kernel(unpack)
    triton_rounding.round_panel_kernel = Kernel(round_panel)


def _patch_known_answers():
    """They run once in a process, so they are in no budget. Hollow tensors have no answers to give."""
    from quantgate.kernels import ops

    check = ops._check_kernels

    def uncounted(device, variant):
        stage, peak, sites = card.stage, card.peak, deepcopy(card.sites)
        card.stage = "known answers"
        fault = None if settings.hollow else check(device, variant)
        card.counts.pop(card.stage, None)
        card.stage, card.peak, card.sites = stage, peak, sites
        return fault

    ops._check_kernels = uncounted


def _patch_collectives():
    """gloo carries them all, after a check that the backend asked for could."""
    from quantgate.core.distributed import PipeBarrier

    start, end, backends = dist.init_process_group, dist.destroy_process_group, []

    def init_process_group(backend, **kwargs):
        backends.append(backend)
        with unwatched():
            start("gloo", **kwargs)

    def destroy_process_group():
        if settings.rank_counts:
            counts = {**card.counts["other"], "peak of the ranks": card.peak}
            Path(settings.rank_counts, f"rank{dist.get_rank()}.json").write_text(json.dumps(counts))
        end()

    def checked(collective):
        def call(*args, **kwargs):
            given, is_nccl = list(tensors_in(args)), backends[-1] == "nccl"
            if set(map(gpu_of, given)) != {thread.gpu if is_nccl else None} or not all(
                tensor.is_contiguous() for tensor in given
            ):
                raise RuntimeError(f"{collective.__name__} got the wrong device or layout, in {site()}")
            queue([], given, None if is_nccl else HOST)
            count(f"{backends[-1]} calls")
            count(f"{backends[-1]} bytes", given[-1].nbytes)
            with unwatched():
                return collective(*args, **kwargs)

        return call

    def unwatched_barrier(**kwargs):
        with unwatched():
            return barrier(**kwargs)

    def counted_wait(self):
        count("waits for a rank")
        wait(self)

    barrier, dist.barrier = dist.barrier, unwatched_barrier
    wait, PipeBarrier.__call__ = PipeBarrier.__call__, counted_wait
    dist.init_process_group, dist.destroy_process_group = init_process_group, destroy_process_group
    dist.get_backend = lambda: backends[-1]
    dist.all_reduce, dist.all_gather = checked(dist.all_reduce), checked(dist.all_gather)


@contextmanager
def _setting(name, value):
    before = getattr(thread, name)
    setattr(thread, name, before if value is None else value)
    try:
        yield
    finally:
        setattr(thread, name, before)


def _patch_cuda():
    torch.Tensor.record_stream = lambda tensor, stream: mark_of(tensor).recorded.add(stream)
    vars(torch.cuda).update(
        init=lambda: None,
        is_available=lambda: True,
        is_bf16_supported=lambda *args, **kwargs: True,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: settings.gpus,
        current_device=lambda: thread.gpu,
        set_device=lambda device: setattr(thread, "gpu", gpu_index(device)),
        device_of=lambda tensor: _setting("gpu", gpu_of(tensor)),
        get_device_capability=lambda device=None: tuple(settings.capability),
        get_device_properties=lambda device=None: SimpleNamespace(multi_processor_count=1),
        get_device_name=lambda device=None: "stand-in",
        mem_get_info=lambda device=None: (settings.card_bytes - card.live, settings.card_bytes),
        max_memory_allocated=lambda device=None: card.peak,
        reset_peak_memory_stats=lambda device=None: setattr(card, "peak", card.live),
        empty_cache=DEFAULT_STREAM.synchronize,
        synchronize=lambda device=None: DEFAULT_STREAM.synchronize(),
        Stream=Stream,
        stream=lambda stream: _setting("stream", stream),
        current_stream=lambda device=None: thread.stream,
    )


def _patch_threads():
    """torch's modes belong to one thread."""
    run = threading.Thread.run

    def run_watched(self):
        with Front(), Rules():
            run(self)

    threading.Thread.run = run_watched


def _unwatched(function):
    def run(*arguments):
        with torch.overrides._pop_mode_temporarily(), _disable_current_modes():
            return function(*arguments)

    return run


def _patch_host_work():
    """These run small models on the host, and need real values even where large tensors are hollow."""
    from quantgate.validate.static.metadata import _StandIn

    traced._traced = _unwatched(traced._traced)
    _StandIn.__init__, _StandIn.__call__ = _unwatched(_StandIn.__init__), _unwatched(_StandIn.__call__)


def install():
    # While there is still no GPU for it to ask about.
    import transformers.modeling_utils  # noqa: F401

    import quantgate.kernels.ops  # noqa: F401

    _patch_triton()
    _patch_known_answers()
    _patch_collectives()
    _patch_cuda()
    _patch_threads()
    _patch_host_work()
    Front().__enter__()
    Rules().__enter__()
