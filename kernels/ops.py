"""States each operation's contract, and chooses between Triton and the reference kernel.

K counts inputs, N outputs, G groups and M rows of activations. Codes follow each other along K as one
stream of bits, the first in a word's lowest bits. So a code of 3, 5, 6 or 7 bits may straddle two words.

This folder has no `__init__.py` on purpose. transformers imports another package named `kernels`,
which a regular package in the working directory would shadow.
"""

import os
import shutil
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from quantgate.kernels import reference
from quantgate.kernels.layout import CODE_WIDTHS, Operand, Variant, check_words
from quantgate.kernels.minifloats import Minifloat

PANEL = 32
# A GPU that multiplies this wrongly is not trusted with any Triton kernel.
COMMON_VARIANT = Variant(4, 32, torch.float16, symmetric=True)
# By GPU, what is wrong with the product of each variant that it has met. Under None are all other kernels.
_faults: defaultdict[torch.device, dict[Variant | None, str | None]] = defaultdict(dict)


def _check_kernels(device: torch.device, variant: Variant | None) -> str | None:
    # Below sm_80, which Triton no longer supports, tl.dot has returned zeros without an error.
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return "the GPU is older than sm_80"
    try:
        from quantgate.kernels.known_answers import first_mismatch, other_answers, product_answers

        mismatch = first_mismatch(product_answers(device, variant) if variant else other_answers(device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A compiler, a driver or a missing C compiler can fail in any way.
        return (
            _missing_build_tool() or f"Triton failed with {type(error).__name__}: {' '.join(str(error).split()):.200}"
        )
    return mismatch and f"Triton's {mismatch} gave a wrong answer"


def _missing_build_tool() -> str | None:
    """Triton builds its launcher from C. Its own error does not tell that Python's headers are missing."""
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton finds no C compiler (on Debian and Ubuntu, install gcc)"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "Triton finds no Python.h (on Debian and Ubuntu, install python3-dev)"
    return None


def _faults_of(device: torch.device) -> dict[Variant | None, str | None]:
    return _faults[torch.device("cuda", torch.cuda.current_device()) if device.index is None else device]


def _fault(device: torch.device, variant: Variant | None) -> str | None:
    if variant not in (faults := _faults_of(device)):
        faults[variant] = _check_kernels(device, variant)
    return faults[variant]


def _device_fault(device: torch.device) -> str | None:
    return _fault(device, None) or _fault(device, COMMON_VARIANT)


def fallback(device: torch.device) -> str | None:
    """Say why a GPU runs the reference kernels, for everything or for some of the weights that it has met so far.

    The first call checks the kernels on it.
    """
    if device.type != "cuda":
        return None
    return _device_fault(device) or next(filter(None, _faults_of(device).values()), None)


def backend(device: torch.device) -> str:
    """Name what runs the packed operations on `device`."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "triton-interpreter"
    return "triton" if device.type == "cuda" and not _device_fault(device) else "pytorch"


def _multiplies_in_triton(operand: Operand) -> bool:
    """Say whether Triton takes this weight. A GPU checks each variant when it first meets it."""
    name = backend(device := operand.words.device)
    return name == "triton-interpreter" or (name == "triton" and not _fault(device, operand.variant))


def pack(codes: Tensor, bits: int) -> Tensor:
    """Pack uint8 [K, N], each below 2**bits, into int32 [ceil(K * bits / 32), N]. Spare bits are zero."""
    if bits not in CODE_WIDTHS or codes.dtype != torch.uint8:
        raise ValueError(f"cannot pack {codes.dtype} into {bits}-bit fields")
    if backend(codes.device) == "pytorch":
        return reference.pack(codes, bits)
    from quantgate.kernels import triton_packing

    return triton_packing.pack(codes, bits)


def unpack(words: Tensor, bits: int, rows: int) -> Tensor:
    """Undo `pack`, where K is `rows`."""
    check_words(words, bits, rows, CODE_WIDTHS)
    if backend(words.device) == "pytorch":
        return reference.unpack(words, bits, rows)
    from quantgate.kernels import triton_packing

    return triton_packing.unpack(words, bits, rows)


def unpack_floats(words: Tensor, scales: Tensor, groups: Tensor, floats: Minifloat, dtype: torch.dtype) -> Tensor:
    """Decode FP8 or FP4 codes to [K, N]. Each is multiplied by the fp32 `scales[groups[k], n]`, and rounded once."""
    check_words(words, floats.bits, len(groups))
    if scales.dtype != torch.float32 or scales.shape[1] != words.shape[1]:
        raise ValueError("the scales are not fp32, or do not belong to these words")
    if backend(words.device) == "pytorch":
        return reference.unpack_floats(words, scales, groups, floats, dtype)
    from quantgate.kernels import triton_packing

    return triton_packing.unpack_floats(words, scales, groups, floats, dtype)


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply [M, K] by [K, N]. Sums are fp32, and are rounded once to the dtype of `x`, as on tensor cores."""
    return reference.matmul(x, weight)


@contextmanager
def fp32_precision(precision: Literal["ieee", "tf32"]) -> Iterator[None]:
    """Set how a GPU multiplies fp32 matrices meanwhile. The setting is the whole process's, so it is put back."""
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, precision
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def matmul_tf32(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply as `matmul` does in fp32, but let a GPU's tensor cores cut the operands to 11 significant bits."""
    with fp32_precision("tf32"):
        return matmul(x, weight)


def arrange(weight: Tensor, many_rows: bool = False) -> Tensor:
    """Lay out a [K, N] weight so that this CPU multiplies by it fastest. Only `matmul` can read the result.

    A 16-bit weight is for rows of its own dtype. `many_rows` says that the products have hundreds, as in prefill.
    """
    return reference.arrange(weight, many_rows)


def tile(operand: Operand) -> Operand:
    """Return the operand with its words in the order that its device multiplies by. It then cannot move to another."""
    if operand.is_tiled or not _multiplies_in_triton(operand):
        return operand
    from quantgate.kernels import gemm

    return operand._replace(words=gemm.tile_words(operand))


def dequant_matmul(x: Tensor, operand: Operand) -> Tensor:
    """Multiply by a packed weight. Scales and then weights are rounded to the dtype of `x`, as engines round them.

    Triton reorders the words at each call, unless `tile` has. Call it once for each shape before capturing a CUDA
    graph, since the first call checks and compiles.
    """
    if x.shape[1] != operand.inputs:
        raise ValueError(f"the weight takes {operand.inputs} inputs, not {x.shape[1]}")
    product = torch.ops.quantgate.dequant_matmul
    return reference.without_gradient("A product by a packed weight", lambda rows: product(rows, *operand), x)


def _dequant_matmul(x: Tensor, *fields: Any) -> Tensor:
    operand = Operand(*fields)
    if not len(x):
        return _product_like(x, *operand)
    if operand.order is not None:
        x = (x if len(operand.order) == x.shape[1] else torch.nn.functional.pad(x, (0, 1)))[:, operand.order]
    if not _multiplies_in_triton(operand):
        if operand.is_tiled:
            raise ValueError(f"{x.device} does not run Triton, so it cannot read words in tile order")
        return reference.dequant_matmul(x, operand.words, operand.scales, operand.zeros, operand.bits, operand.group)
    from quantgate.kernels import gemm

    return gemm.dequant_matmul(x, operand)


def _product_like(x: Tensor, words: Tensor, scales: Tensor, *unused: Any) -> Tensor:
    return x.new_empty((x.shape[0], scales.shape[1]))


# As an operator of torch's, it is one opaque node to torch.compile.
_LIBRARY = torch.library.Library("quantgate", "FRAGMENT")
_LIBRARY.define(
    "dequant_matmul(Tensor x, Tensor words, Tensor scales, Tensor? zeros, Tensor? order, int bits, int group, "
    "int inputs) -> Tensor"
)
_LIBRARY.impl("dequant_matmul", _dequant_matmul, "CompositeExplicitAutograd")
torch.library.register_fake("quantgate::dequant_matmul", _product_like, lib=_LIBRARY)


def round_panel(
    targets: Tensor,
    errors: Tensor,
    feedback: Tensor,
    importance: Tensor,
    top_code: int,
    floats: Minifloat | None = None,
) -> tuple[Tensor, Tensor]:
    """Run GPTQ's column loop over at most PANEL inputs, in fp32 and in units of codes.

    `targets` and `errors` are contiguous [K, N], and are overwritten. Row by row, the code is the integer from 0 to
    `top_code` nearest to `targets[k] + feedback[k, :k] @ errors[:k]`, and is then taken off `errors[k]`.
    Returns the uint8 codes, and for each column the sum of `importance[k]` times what that rounding missed, squared.
    With `floats`, it is that format's nearest number which is taken off, and its code which is returned.
    With a first axis more on all tensors, it does this for each member of that stack.
    """
    if targets.shape[-2] > PANEL or not (targets.is_contiguous() and errors.is_contiguous()):
        raise ValueError(f"a panel is at most {PANEL} contiguous rows")
    if backend(targets.device) == "pytorch":
        return reference.round_panel(targets, errors, feedback, importance, top_code, floats)
    from quantgate.kernels import triton_rounding

    return triton_rounding.round_panel(targets, errors, feedback, importance, top_code, floats)
