"""`Front` answers for devices and takes copies; `Rules` sees each ATen operation, checks it and counts it."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from testing.fake_cuda import hollow
from testing.fake_cuda.card import (
    HOST,
    card,
    count,
    gpu_index,
    gpu_of,
    is_pinned,
    place,
    queue,
    settings,
    site,
    tensors_in,
    thread,
    unwatched,
)

aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
GATHERING = {aten.index, aten.index_select, aten.gather}
SYNCING = hollow.NEEDS_VALUES | {aten.masked_select, aten.is_nonzero}
NO_KERNEL = hollow.ALLOCATING | {aten._unsafe_view, aten._local_scalar_dense, aten.set_}
TAKES_HOST_SCALAR = {aten.where, aten.fill_, aten.masked_fill, aten.masked_fill_}
PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.mv, aten.addmv_}
SOLVES = {aten.linalg_solve_triangular, aten.linalg_cholesky_ex}
# The driver stages a smaller upload from pageable memory without waiting.
STAGED_BYTES = 64 << 10
# With this many FLOPs for each byte, a product's rate already includes its traffic.
COMPUTE_BOUND = 200


def launch(reads, writes, flops=0, traffic=None):
    queue(reads, writes)
    count("launches")
    traffic = traffic or sum(tensor.nbytes for tensor in (*reads, *writes))
    count("card bytes", traffic if flops < COMPUTE_BOUND * traffic else 0)


def copied(target, source, non_blocking):
    """Account for a copy between the host and a card."""
    is_upload = gpu_of(target) is not None
    host, size = (source, target.nbytes) if is_upload else (target, source.nbytes)
    count("uploaded" if is_upload else "downloaded", size, by_site=True)
    if is_upload and (target.dtype != source.dtype or target.squeeze().stride() != source.squeeze().stride()):
        # torch converts and compacts on the host, on one thread.
        count("converted on the host", size, by_site=True)
    if not is_pinned(host):
        count("pageable up" if is_upload else "pageable down", size, by_site=True)
    queue([source], [target])
    if not (non_blocking and (is_pinned(host) or (is_upload and size <= STAGED_BYTES))):
        thread.stream.synchronize()


def copy_of(tensor, dtype=None):
    with unwatched():
        if hollow.is_large([tensor]):
            return hollow.zeros_like(torch.empty_like(tensor, dtype=dtype, device="meta"))
        return tensor.to(dtype or tensor.dtype, copy=True)


def move(tensor, gpu, dtype=None, copy=False, non_blocking=False):
    if gpu == gpu_of(tensor):
        return tensor.to(dtype or tensor.dtype, copy=copy)
    moved = copy_of(tensor, dtype)
    if gpu is not None or non_blocking:
        place(moved, gpu)
    else:
        count("fresh pages", moved.nbytes)
    copied(moved, tensor, non_blocking)
    return moved


@cache
def _written_arguments(func):
    arguments = enumerate(func._schema.arguments)
    return [
        (number, argument.name)
        for number, argument in arguments
        if argument.alias_info and argument.alias_info.is_write
    ]


def _uses_tf32():
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _cut_to_tf32(tensor):
    """Tensor cores ignore the last 13 bits. Libraries that round first lose half as much."""
    return (tensor.view(torch.int32) & -(1 << 13)).view(torch.float32)


class Rules(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        """torch would wrap each call, which takes as long as the rest."""
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self.call(func, args, kwargs or {})

    def call(self, func, args, kwargs):
        given, op = list(tensors_in((*args, *kwargs.values()))), func.overloadpacket
        written = list(
            tensors_in(args[at] if at < len(args) else kwargs.get(name) for at, name in _written_arguments(func))
        )
        gpus = set(map(gpu_of, given)) - {None}
        is_kernel = not func.is_view and op not in NO_KERNEL
        if not gpus and (given or thread.making_on is None):
            result = hollow.run(func, args, kwargs, given, written)
            if is_kernel or op in SYNCING:
                queue(given, written, HOST)
                count(
                    "host bytes",
                    sum(tensor.nbytes for tensor in tensors_in([result]) if not tensor.is_meta),
                    by_site=True,
                )
            return result
        on_host = [tensor for tensor in given if gpu_of(tensor) is None]
        if op is aten.copy_ and on_host and (gpu_of(args[0]) is None or args[1].ndim):
            copied(args[0], args[1], len(args) > 2 and args[2])
            return hollow.run(func, args, kwargs, given, written)
        self.check_devices(func, args, kwargs, gpus, on_host, written)
        flops = 0
        if op in PRODUCTS:
            args, flops = self.multiplied(func, args)
        if op in SOLVES:
            if _uses_tf32():
                raise RuntimeError(f"{func} would run in TF32, in {site()}")
            count(
                "flops fp32",
                given[0].numel() * (given[0].shape[-1] // 3 if op is aten.linalg_cholesky_ex else given[1].shape[-1]),
            )
        result = hollow.run(func, args, kwargs, given, written)
        made = [place(tensor, next(iter(gpus), thread.making_on)) for tensor in tensors_in([result])]
        if is_kernel:
            launch(given, made, flops, traffic=2 * made[0].nbytes if op in GATHERING else None)
        if op in SYNCING:
            queue(given, [])
            thread.stream.synchronize()
        return result

    def check_devices(self, func, args, kwargs, gpus, on_host, written):
        op = func.overloadpacket
        if op in INDEXING and gpu_of(args[0]) is not None:
            indices = list(tensors_in(args[1]))
            for index in indices:
                if gpu_of(index) is None:
                    move(index, gpu_of(args[0]))
                elif index.dtype == torch.bool:
                    thread.stream.synchronize()
            on_host = [tensor for tensor in on_host if tensor.ndim and not any(tensor is index for index in indices)]
        elif torch.Tag.pointwise in func.tags or op in TAKES_HOST_SCALAR or op is aten.copy_:
            on_host = [tensor for tensor in on_host if tensor.ndim or any(tensor is target for target in written)]
        if on_host or len(gpus) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device: {func} in {site()}")
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a 'cuda' device type for generator, in {site()}")
        if func.namespace == "mkldnn":
            raise NotImplementedError(f"{func} has no CUDA kernel")

    def multiplied(self, func, args):
        """Count a product, and return its arguments as the card would read them, and its FLOPs."""
        *rest, left, right = args
        if not right.is_floating_point():
            raise NotImplementedError(f"{func} is not implemented for {right.dtype} on CUDA")
        kind = "16-bit" if right.itemsize == 2 else "tf32" if _uses_tf32() and right.ndim > 1 else "fp32"
        flops = 2 * left.numel() * (right.shape[-1] if right.ndim > 1 else 1)
        count(f"flops {kind}", flops, by_site=True)
        if kind == "tf32" and settings.emulates_tf32 and not settings.hollow:
            left, right = _cut_to_tf32(left), _cut_to_tf32(right)
        return (*rest, left, right), flops


def computed(function, given, shape, dtype):
    """One fused kernel, which `function` stands for."""
    with unwatched():
        shaped = torch.empty(shape, dtype=dtype, device="meta")
        result = hollow.zeros_like(shaped) if hollow.is_large([*given, shaped]) else function().to(dtype).contiguous()
    launch(given, [place(result, gpu_of(given[0]))])
    return result


def attention(q, k, v, mask=None, is_causal=False, scale=None, enable_gqa=False):
    """Our model of how torch picks a kernel."""
    given, backends = list(tensors_in((q, k, v, mask))), torch.backends.cuda
    if len(set(map(gpu_of, given))) > 1 or len({q.dtype, k.dtype, v.dtype}) > 1:
        raise RuntimeError(f"Attention got mixed devices or dtypes, in {site()}")
    is_wide, is_grouped = q.dtype == torch.float32, q.shape[1] != k.shape[1]
    is_aligned = q.ndim == 4 and all(part.stride(-1) == 1 for part in (q, k, v)) and q.shape[-1] * q.itemsize % 16 == 0
    has_dtype = q.dtype != torch.bfloat16 or tuple(settings.capability) >= (8, 0)
    if not (is_aligned and has_dtype) or (is_grouped and (is_wide or mask is not None)):
        raise RuntimeError(f"Attention has no fused kernel, and would hold all scores or fail, in {site()}")
    if backends.cudnn_sdp_enabled() and not is_wide:
        card.attention_plans.add((q.dtype, q.shape, k.shape, k.stride(), mask is None))
    flops = f"flops attention {'fp32' if is_wide else '16-bit'}", 4 * q.numel() * k.shape[2] // (2 if is_causal else 1)
    count(*flops)

    def attend(q=q, k=k, v=v):
        options = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
        return scaled_dot_product_attention(q.float(), k.float(), v.float(), mask, **options).transpose(1, 2)

    # CUDA's fused kernels return [batch, tokens, heads, size], transposed.
    return _Attention.apply(attend, flops, given, q, k, v).transpose(1, 2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context, attend, flops, given, q, k, v):
        context.saved = attend, flops, (q, k, v)
        return computed(attend, given, q.transpose(1, 2).shape, q.dtype)

    @staticmethod
    def backward(context, gradient):
        attend, (kind, flops), parts = context.saved
        count(kind, 5 * flops // 2)

        @cache
        @torch.enable_grad()
        def gradients():
            own = [part.detach().requires_grad_() for part in parts]
            return torch.autograd.grad(attend(*own), own, gradient)

        found = (
            computed(lambda at=at: gradients()[at], [gradient, one], one.shape, one.dtype)
            for at, one in enumerate(parts)
        )
        return None, None, None, *found


def wide_product(x, weight, dtype):
    """`torch.mm` with an `out_dtype`, which only CUDA has."""
    if gpu_of(weight) != gpu_of(x) or x.dtype != weight.dtype:
        raise RuntimeError(f"mm got mixed devices or dtypes, in {site()}")
    count("flops 16-bit", 2 * x.numel() * weight.shape[1])
    return computed(lambda: x.float() @ weight.float(), [x, weight], (len(x), weight.shape[1]), dtype)


def _destination(tensor, values):
    gpu, dtype = gpu_of(tensor), None
    for value in values:
        if isinstance(value, Tensor):
            gpu, dtype = gpu_of(value), value.dtype
        elif isinstance(value, torch.dtype):
            dtype = value
        elif isinstance(value, str | torch.device):
            gpu = gpu_index(value)
    return gpu, dtype


GETTERS = {
    Tensor.device.__get__: lambda gpu: torch.device("cuda", gpu),
    Tensor.is_cuda.__get__: lambda gpu: True,
    Tensor.is_cpu.__get__: lambda gpu: False,
    Tensor.get_device: lambda gpu: gpu,
}
FROM_DATA = (torch.tensor, torch.as_tensor, Tensor.new_tensor)
RAW_READS = (Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.tolist)


class Front(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if set(types) - {Tensor, torch.nn.Parameter}:
            # A subclass's own handler goes first, so that this mode sees what it does.
            return NotImplemented
        outer, thread.making_on = thread.making_on, None
        try:
            return self.call(func, args, dict(kwargs or {}))
        finally:
            thread.making_on = outer

    def call(self, func, args, kwargs):
        first = next(tensors_in((*args, *kwargs.values())), None)
        gpu = None if first is None else gpu_of(first)
        if func in GETTERS:
            return func(*args) if gpu is None else GETTERS[func](gpu)
        if func is Tensor.cpu:
            return move(first, None)
        if func is Tensor.to and not first.is_meta:
            target = _destination(first, (*args[1:], kwargs.get("device"), kwargs.get("dtype")))
            return move(first, *target, kwargs.get("copy", False), kwargs.get("non_blocking", False))
        if func is Tensor.pin_memory:
            count("host bytes", first.nbytes)
            return place(copy_of(first), None)
        if kwargs.pop("pin_memory", False):
            return place(func(*args, **kwargs), None)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            gpu, kwargs["device"] = gpu_index(kwargs["device"]), "cpu"
        if gpu is None:
            if func in RAW_READS:
                queue([first], [], HOST)
            return func(*args, **kwargs)
        return self.call_on_card(func, args, kwargs, first, gpu)

    def call_on_card(self, func, args, kwargs, first, gpu):
        if func in FROM_DATA:
            with unwatched():
                made = func(*args, **kwargs)
            return move(made, gpu)
        if func is Tensor.tolist:
            return move(first, None).tolist()
        if func in RAW_READS:
            raise TypeError(f"The host cannot read a tensor on a GPU, in {site()}")
        if func is scaled_dot_product_attention:
            return attention(*args, **kwargs)
        if func is torch.mm and len(args) == 3:
            return wide_product(*args)
        if func is torch.ops.quantgate.dequant_matmul:
            from quantgate.kernels import ops

            # An operator's own code would run below this mode.
            with self:
                return ops._dequant_matmul(*args)
        thread.making_on = gpu
        if func in (torch.autograd.grad, torch.autograd.backward):
            # So would the hooks and the functions that a backward pass calls.
            with self:
                return torch.overrides.redispatch_function(func, (Tensor,), args, kwargs)
        return func(*args, **kwargs)
