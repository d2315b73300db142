"""Makes a process look, to vLLM, like one rank on a machine with NVIDIA cards. Each fake reaches into its internals."""

import re
import sys
from collections.abc import Callable
from enum import Enum
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
from torch.overrides import TorchFunctionMode

# Compiled code, and the packages that come with vLLM on a GPU.
PACKAGES = "flashinfer|humming|deep_gemm|cutlass|cuda|quack|tvm_ffi|tilelang|torchvision|torchaudio|torchcodec|xgrammar"
STUBBED = re.compile(rf"vllm\.(.*\.)?_\w*C(_\w+)?$|({PACKAGES})(\.|$)")
NETWORK_EVENTS = ("socket.connect", "socket.bind", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto")
# What vLLM asks its compiled code, with the least compute capability at which the answer is yes.
CUTLASS_QUERIES = {
    "cutlass_scaled_mm_supports_fp8": 89,
    "cutlass_scaled_mm_supports_block_fp8": 90,
    "cutlass_scaled_mm_supports_fp4": 100,
    "cutlass_group_gemm_supported": 90,
}


class Anything(MagicMock):
    """This mock can also be compared and subclassed."""

    def __init__(self, *_: Any, **more: Any) -> None:
        super().__init__(**more)
        for comparison in ("__lt__", "__le__", "__gt__", "__ge__"):
            setattr(self, comparison, lambda *_: False)


class StubImporter:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if STUBBED.match(name) else None

    def create_module(self, spec: ModuleSpec) -> Anything:
        return Anything(name=spec.name, __path__=[], __spec__=spec, __version__="99.0")

    def exec_module(self, module: Any) -> None:
        pass


class CudaIsMeta(TorchFunctionMode):
    """Puts on the meta device what is meant for the card."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(value: Any) -> Any:
            return "meta" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        kwargs = {key: "meta" if key == "device" and own == 0 else moved(own) for key, own in (kwargs or {}).items()}
        return function(*map(moved, args), **kwargs)


def _refuse_network(event: str, _: Any) -> None:
    if event in NETWORK_EVENTS:
        raise OSError("a dry load uses no network")


def pretend(capability: int) -> None:
    """Call this before vLLM is imported. An H100's `capability` is 90."""
    sys.addaudithook(_refuse_network)
    sys.meta_path.insert(0, StubImporter())
    _fake_torch(torch, capability)
    import vllm.platforms

    vllm.platforms.builtin_platform_plugins.clear()
    vllm.platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.NonNvmlCudaPlatform"
    type(vllm.platforms.current_platform).device_count = staticmethod(lambda: 64)
    from vllm.triton_utils import triton
    from vllm.utils import flashinfer

    flashinfer.has_flashinfer_sm90_nope_mla = lambda: True
    triton.Config = Anything
    from vllm.model_executor.layers.quantization.utils.humming import schema
    from vllm.model_executor.models import registry

    schema.input_schema_to_quant_key = lambda _: None
    # vLLM compares these values when it picks Humming's kernel for experts.
    gemm_types = ("dense", "indexed", "grouped_contiguous", "grouped_masked")
    vars(import_module("humming.config"))["GemmType"] = Enum("GemmType", {name.upper(): name for name in gemm_types})
    registry._run_in_subprocess = lambda function: function()


def _fake_torch(torch: Any, capability: int) -> None:
    major, minor = divmod(capability, 10)
    card = SimpleNamespace(name="NVIDIA", major=major, minor=minor, total_memory=80 << 30, multi_processor_count=132)
    torch.load = MagicMock(side_effect=OSError("a dry load reads only safetensors"))
    torch.version.cuda = "13.0"
    torch.cuda.get_device_properties = lambda *_, **__: card
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.empty_cache = lambda: None
    torch.cuda.Stream = torch.cuda.Event = torch.Event = torch.cuda.current_stream = torch.cuda.set_stream = MagicMock
    # Layers look their kernels up as they are built. None is called.
    kernels = type("Kernels", (type(torch.ops._C),), {"__getattr__": lambda _, name: MagicMock(name=name)})
    torch.ops._C.__class__ = torch.ops._flashkda_C.__class__ = kernels
    for query, least in CUTLASS_QUERIES.items():
        setattr(torch.ops._C, query, lambda own, least=least: own >= least)
    register = torch.library.register_fake
    torch.library.register_fake = lambda op, *rest, **more: (
        MagicMock() if "_C::" in str(op) else register(op, *rest, **more)
    )


def become_last_rank(tp: int) -> None:
    """Play the last rank, since a share that is too large fails only there."""
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from vllm.distributed import parallel_state as state

    distributed: Any = torch.distributed
    distributed.init_process_group("fake", store=FakeStore(), rank=tp - 1, world_size=tp)
    new_group, coordinator = distributed.new_group, state.GroupCoordinator
    distributed.new_group = lambda ranks, **_: new_group(ranks, backend="fake")
    state.init_model_parallel_group = lambda ranks, local, backend, **_: coordinator(ranks, local, backend, False)
    state._node_count = lambda _: 1
    state.init_distributed_environment(tp, tp - 1, local_rank=0, backend="fake")
    state.initialize_model_parallel(tp)
