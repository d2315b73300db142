"""Reads the log of an engine that has ended, for its first error and for evidence that the checkpoint caused it.

No list of a machine's faults is ever complete, so an error counts against the checkpoint only on such evidence.
"""

import re
from typing import NamedTuple

# A bare assert has no message, and pydantic gives its reason on a line of its own.
RAISED = re.compile(r"\b\w*(?<!Validation)(?:Error|Exception): .*|\bAssertionError$|Value error, [^[]*")
FRAME = re.compile(r'File "([^"]+)", line \d+')
# The folders in which vLLM, SGLang and transformers read a checkpoint's config and tensors, and choose its kernels.
LOADING_CODE = re.compile(
    r"/(model_executor|srt)/(model_loader/|models/|parameter\.py|kernels/linear/"
    r"|layers/(quantization/|fused_moe/|moe/|linear\.py|parameter\.py|vocab_parallel_embedding\.py))"
    r"|/(compressed_tensors|safetensors|transformers/quantizers)/"
)
# The errors by which such code refuses what it reads.
REFUSAL = re.compile(r"(Value|Key|Assertion|NotImplemented|Attribute|Index|Type|Runtime|Safetensor)Error\b")
ABOUT_THE_CHECKPOINT = re.compile(
    r"(?<![\w/.-])(quantiz\w+|weights?|group[_ ]size|model architectures?|size mismatch|nan)(?![\w/-])", re.IGNORECASE
)
# These can strike anywhere, in loading code too.
MACHINE_FAULT = re.compile(
    r"memory|no space left|address already in use|ModuleNotFoundError|ImportError|infer device|available GPUs"
    r"|compiler|CalledProcessError|\b(gcc|nvcc|ninja|driver|NCCL)|Python\.h|/dev/shm|CUDA error|_OpNamespace",
    re.IGNORECASE,
)


class Ending(NamedTuple):
    error: str
    is_checkpoints_fault: bool


def read_ending(log: str) -> Ending:
    lines, raised_in = log.strip().splitlines() or ["nothing"], ""
    errors: list[str] = []
    # Libraries warn of errors that they get over. Of the others, the first is the cause.
    for line in (line for line in lines if "WARNING" not in line):
        if frame := FRAME.search(line):
            raised_in = raised_in if errors else frame[1]
        elif found := RAISED.search(line):
            errors.append(found[0])
    if not errors:
        return Ending(lines[-1], False)
    is_refusal = LOADING_CODE.search(raised_in) and REFUSAL.match(errors[0])
    has_evidence = bool(is_refusal or ABOUT_THE_CHECKPOINT.search(errors[0]))
    return Ending(errors[0], has_evidence and not MACHINE_FAULT.search("\n".join(errors)))
