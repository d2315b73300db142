"""Compiles every shipped kernel configuration with no device, and fails on an unsafe or wasteful one.

Arguments pick targets, such as sm_90.
"""

import math
import re
import subprocess
import sys
import tempfile
from itertools import product
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from quantgate.kernels import gemm, layout, ops, triton_gemm, triton_packing, triton_rounding, triton_tiles
from quantgate.kernels.minifloats import E2M1, E4M3

from testing.wgmma_hazards import early_writes

# With the shared memory that a block may have, in KiB.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163),
    "sm_89": (GPUTarget("cuda", 89, 32), 99),
    "sm_90": (GPUTarget("cuda", 90, 32), 227),
    "sm_100": (GPUTarget("cuda", 100, 32), 227),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64),
}
# In a 4-bit product's loop. With more, an H100 would be held up by instructions and not by its memory.
MAX_PER_WEIGHT = {"sm_90": 4}
# Qwen2.5-72B's down_proj.
INPUTS, OUTPUTS = 29_568, 8192
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
TENSOR_CORES = re.compile(r"\bmma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma")
ARITHMETIC = re.compile("fma|mma", re.IGNORECASE)
ATOMIC = re.compile(r"\b(atom|red)\.(?!async)|_atomic_")
# In Triton's own IR: a float addition, product of tiles or reduction whose result is 16 bits wide.
NARROW_SUM = re.compile(r"(arith\.addf|math\.fma) .*: (tensor<\S*x)?b?f16\b|tt\.dot .*-> tensor<\S*xb?f16")


class Case(NamedTuple):
    name: str
    kernel: object
    types: dict
    constants: dict
    options: dict
    # The weights of one turn of its loop, or of one program.
    weights: int
    needs_tensor_cores: bool = False


def cases(name):
    target = TARGETS[name][0]
    has_ptx = target.backend == "cuda"
    sizes = dict.fromkeys(("M", "N", "K", "span", "size", "count"), "i32")
    for bits, dtype, has_zeros in product((4, 8), ("fp16", "bf16"), (False, True)):
        variant = f"{bits}-bit {dtype} {'zeros' if has_zeros else 'symmetric'}"
        types = sizes | {"x": f"*{dtype}", "words": "*i32", "scales": "*fp16", "zeros": "*u8", "out": f"*{dtype}"}
        shared = {"BITS": bits, "PTX": has_ptx and gemm.unpacks_in_16_bits(DTYPES[dtype], bits), "BF16_IN_FP32": False}
        shared |= {} if has_zeros else {"zeros": None}
        tiles = gemm.tiles_for(target.arch // 10 if has_ptx else None, shared["PTX"])
        for tile, group in product(tiles, (32, 128) if bits == 4 else (INPUTS,)):
            yield Case(
                f"product {tile.rows}×{tile.outputs}×{tile.inputs} {variant} g{group if group < INPUTS else -1}",
                triton_gemm.gemm_kernel,
                types | ({"out": "*fp32"} if tile.span(INPUTS, OUTPUTS) < INPUTS else {}),
                shared | tile.sizes | {"GROUP": group},
                tile.options,
                tile.outputs * tile.inputs,
                needs_tensor_cores=True,
            )
        constants, weights = shared | gemm.DEQUANTIZE_TILE | {"GROUP": 32}, math.prod(gemm.DEQUANTIZE_TILE.values())
        yield Case(f"dequantize {variant}", triton_gemm.dequantize_kernel, types, constants, {}, weights)
    for dtype in ("fp16", "bf16"):
        types, constants = {"parts": "*fp32", "out": f"*{dtype}"}, {"MOST": gemm.MAX_PARTS, "TILE": gemm.ADDING_TILE}
        yield Case(f"add parts {dtype}", triton_gemm.add_parts_kernel, types | sizes, constants, {}, 0)
    for bits in (4, 8):
        types, constants = sizes | {"words": "*i32", "tiled": "*i32"}, {"BITS": bits, "BLOCKS": gemm.TILING_BLOCKS}
        weights = gemm.TILING_BLOCKS * layout.BLOCK_OUTPUTS * layout.BLOCK_INPUTS
        yield Case(f"tile {bits}-bit", triton_tiles.tile_kernel, types, constants, {}, weights)
    types = {"codes": "*u8", "words": "*i32", "rows": "i32", "columns": "i32"}
    tile = {"TILE_WORDS": triton_packing.TILE_WORDS, "TILE_COLUMNS": triton_packing.TILE_COLUMNS}
    for bits, name in product((3, 4, 8), ("pack", "unpack")):
        kernel, weights = getattr(triton_packing, f"{name}_kernel"), math.prod(tile.values()) * 32 // bits
        yield Case(f"{name} {bits}-bit", kernel, types, tile | {"BITS": bits}, {}, weights)
    for floats, dtype in product((E4M3, E2M1), ("fp16", "bf16", "fp32")):
        yield Case(
            f"unpack FP{floats.bits} to {dtype}",
            triton_packing.unpack_floats_kernel,
            types | {"scales": "*fp32", "groups": "*i32", "out": f"*{dtype}"},
            triton_packing.float_constants(floats) | triton_packing.FLOAT_TILE,
            {},
            math.prod(triton_packing.FLOAT_TILE.values()) * 32 // floats.bits,
        )
    types |= dict.fromkeys(("targets", "errors", "feedback", "importance", "costs"), "*fp32")
    for name, number in {"": (15, None), " FP8": (255, E4M3), " FP4": (15, E2M1)}.items():
        constants = {"ROWS": ops.PANEL, "TILE": triton_rounding.TILE} | triton_rounding.number_constants(*number)
        kernel, weights = triton_rounding.round_panel_kernel, triton_rounding.TILE
        yield Case(f"column loop{name}", kernel, types, constants, {}, weights)


def compile_for(case, target):
    names = case.kernel.arg_names
    signature = {name: "constexpr" if name in case.constants else case.types[name] for name in names}
    # As a launch finds them: tensors are aligned, and sizes other than counts of rows and parts are multiples of 16.
    aligned = [index for index, name in enumerate(names) if name not in case.constants and name not in ("M", "count")]
    hints = {(index,): [["tt.divisibility", 16]] for index in aligned}
    source = triton.compiler.ASTSource(case.kernel, signature, case.constants, hints)
    return triton.compile(source, target=target, options=case.options | gemm.OPTIONS)


def machine_code(compiled):
    """Registers, spills, and the listing."""
    if listing := compiled.asm.get("amdgcn"):
        registers, spills = (int(re.search(rf"\.vgpr_{key}:\s+(\d+)", listing)[1]) for key in ("count", "spill_count"))
        return registers, spills, listing
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        listing = subprocess.run(command, text=True, capture_output=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return registers, stack // 4, listing


def loop_length(listing):
    """The instructions of the longest loop that does arithmetic, or of the whole kernel if it has none."""
    labels, names, loops = {}, [], []
    for line in listing.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(names)
        elif instruction := re.match(r"\s+(?:/\*\w+\*/\s+(?:@\S+ )?([A-Z]\w+)|((?:[sv]|ds|global|buffer)_\w+))", line):
            names.append(instruction[1] or instruction[2])
            # NVIDIA's retries of a wait lie after the exit and jump back, but are no loops.
            if (jump := re.search(r"(?:BRA|s_c?branch).*?(\.L\w+)", line)) and jump[1] in labels:
                body = names[labels[jump[1]] :]
                loops += [len(body)] if "EXIT" not in body and any(map(ARITHMETIC.search, body)) else []
    return max(loops, default=len(names))


def inspect(case, name):
    """A line of figures, and what is wrong."""
    target, shared_limit = TARGETS[name]
    compiled = compile_for(case, target)
    registers, spills, listing = machine_code(compiled)
    assembly, shared = compiled.asm.get("ptx", listing), compiled.metadata.shared / 1024
    threads = compiled.metadata.num_warps * target.warp_size
    per_weight = loop_length(listing) * threads / case.weights if case.weights else 0
    cost, is_4_bit_product = (
        f"{per_weight:.2f}" if per_weight else "–",
        case.needs_tensor_cores and case.constants.get("BITS") == 4,
    )
    faults = {
        "spills": spills,
        "too many instructions": is_4_bit_product and per_weight > MAX_PER_WEIGHT.get(name, math.inf),
        "too much shared memory": shared > shared_limit,
        "a 16-bit sum": NARROW_SUM.search(compiled.asm["ttir"]),
        "a write to a running wgmma's registers": early_writes(listing),
        "an atomic": ATOMIC.search(assembly),
        "no tensor cores": case.needs_tensor_cores and not TENSOR_CORES.search(assembly),
    }
    return f"{name:8}{case.name:52}{registers:10}{spills:7}{shared:11.0f}{cost:>11}", [
        key for key in faults if faults[key]
    ]


def main(names):
    if not set(names) <= set(TARGETS):
        sys.exit(f"The targets are {', '.join(TARGETS)}.")
    print(f"{'':60} Registers Spills Shared KiB Per weight")
    jobs, failures = [(name, case) for name in names for case in cases(name)], 0
    for name, case in jobs:
        line, faults = inspect(case, name)
        print(line + (f"  FAIL: {', '.join(faults)}" if faults else ""), flush=True)
        failures += bool(faults)
    print(f"{failures} of {len(jobs)} fail")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(TARGETS)))
