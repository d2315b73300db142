"""Runs vLLM's loader. It reads one request in JSON from each line of its input, and answers each on a line."""

import gc
import json
import os
import resource
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch
from torch import nn

from quantgate.engines.loader.flow import Flow, LayerWatch, traffic_of
from quantgate.engines.loader.pretence import CudaIsMeta, become_last_rank, pretend

# A sum of floats may fall this much short of the share that it should reach.
ROUNDING = 1e-9
# What one load may allocate. Code that takes a fake for a size could otherwise bring the machine down.
MOST_BYTES = 4 << 30


def dry_load(flow: Flow, folder: str, tp: int, dtype: str, describe: bool) -> dict[str, Any]:
    """Return the fields of `process.Outcome`."""
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader, utils, weight_utils
    from vllm.v1.worker.workspace import init_workspace_manager

    weight_utils.safe_open = flow.safe_open
    arguments = EngineArgs(model=folder, tensor_parallel_size=tp, dtype=dtype, enforce_eager=True)
    # On a network's file system, the default would read all the weights ahead.
    arguments.safetensors_load_strategy = "lazy"
    # The default builds an image processor, which needs packages that are faked.
    arguments.mm_device_do_normalize = False
    config = arguments.create_engine_config()
    watch = LayerWatch(config.quant_config) if describe else None
    with set_current_vllm_config(config), CudaIsMeta():
        become_last_rank(tp)
        init_workspace_manager(torch.device("meta"))
        torch.set_default_dtype(config.model_config.dtype)
        with torch.device("meta"):
            model = utils.initialize_model(config)
        with flow:
            get_model_loader(config.load_config).load_weights(model, config.model_config)
    # A rank whose share of a tensor rounds down to nothing has an empty parameter for it.
    held = (tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.numel())
    used = {name for tensor in held for name in traffic_of(tensor).sources}
    read = {name: sum(traffic_of(tensor).read.values()) for name, tensor in flow.offered.items() if tensor.numel()}
    return {
        "unfilled": _unfilled(model),
        "ignored": [name for name in flow.offered if name not in used],
        "uneven": [name for name, size in read.items() if size * tp % flow.offered[name].nbytes],
        "layers": watch.describe(model) if watch else {},
    }


def _unfilled(model: nn.Module) -> dict[str, float]:
    """Return the share that was loaded of each parameter that is not whole."""
    shares = {}
    for name, parameter in model.named_parameters():
        wanted = parameter.nbytes * _unpadded_share(model.get_submodule(name.rpartition(".")[0]))
        if (written := sum(traffic_of(parameter).written.values())) < wanted * (1 - ROUNDING):
            shares[name] = written / wanted
    return shares


def _unpadded_share(module: Any) -> float:
    """vLLM pads experts with zeros to the tiles of their kernel."""
    if not (sizes := getattr(module, "moe_config", None)):
        return 1.0
    inner = sizes.intermediate_size_per_partition_unpadded / sizes.intermediate_size_per_partition
    return inner * sizes.hidden_dim_unpadded / sizes.hidden_dim


def _answer(request: dict[str, Any], parent: Connection) -> None:
    known, flow = set(sys.modules), Flow()
    most, (_, hard) = psutil.Process().memory_info().data + MOST_BYTES, resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (most if hard < 0 else min(most, hard), hard))
    try:
        outcome = dry_load(flow, **request)
    except Exception as error:  # Whatever vLLM raises is the answer.
        guess = " (after a dry load has guessed at values)" * flow.has_guessed
        # A bare assert has no message.
        reason = str(error) or f"in {traceback.extract_tb(error.__traceback__)[-1].name}"
        outcome = {"error": f"{type(error).__name__}: {reason}{guess}", "reached": next(reversed(flow.offered), None)}
    parent.send((outcome, [name for name in sys.modules if name not in known]))


def main(capability: int) -> None:
    # vLLM logs to the standard output.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    pretend(capability)
    print(json.dumps({"version": import_module("vllm").__version__}), file=answers, flush=True)
    imported = ["vllm.engine.arg_utils", "vllm.model_executor.model_loader"]
    for line in sys.stdin:
        # A load leaves global state behind, so each has a child. What one imported is spared the next.
        for name in imported:
            with suppress(Exception):
                import_module(name)
        # Or the collector would copy all of the parent's memory into the child.
        gc.freeze()
        ours, theirs = get_context("fork").Pipe(duplex=False)
        child = get_context("fork").Process(target=_answer, args=(json.loads(line), theirs))
        child.start()
        theirs.close()
        outcome, imported = ours.recv()
        child.join()
        print(json.dumps(outcome), file=answers, flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
