"""What the CUDA, OpenCL and WebGPU backends share about NVIDIA's GPUs. It imports no driver."""

from __future__ import annotations

import re
from dataclasses import replace

from polytape.plugin import Costs, FragmentLayout, GemmCosts, MatrixUnit
from polytape_nvidia._instructions import instructions

__all__ = [
    "COSTS",
    "FAST_EXP2",
    "PTX_OPS",
    "architecture",
    "compute_capability",
    "costs",
    "instructions",
    "matrix_units",
]

# The GEMM coefficients are fitted to an H100, and predict its times to within about 40%.
COSTS = Costs(
    registers=65536,
    local_bytes=228 << 10,
    gemm=GemmCosts(
        tile_cycles=700,
        step_cycles=280,
        launch_cycles=3000,
        cache_bytes_per_cycle=17,
        fmas_per_cycle=128,
        local_load_fmas=1.3,
        matrix_fmas_per_cycle=1024,
        matrix_loads_per_cycle=64,
        load_cycles_per_byte=0.015,
        gather_cycles=0.1,
        store_cycles=0.06,
        slice_cycles=0.045,
        base_registers=50,
        registers_per_accumulator=1.25,
        stall_threads=24,
    ),
)

# The compute capabilities whose SMs have 64 float32 lanes. The others have at least 128.
_NARROW_SMS = {(6, 0), (7, 0), (7, 2), (7, 5), (8, 0)}
_SHARED_KIB = {(8, 0): 164, (8, 7): 164, (10, 0): 228, (10, 3): 228}  # Of an SM, where it has most.
_BYTES_PER_SM_CYCLE = 3  # Of device memory. An RTX 4090 has about so few, and most cards have more.

# The fragments of mma.sync.m16n8k16. Thread `4 * g + t` holds rows `g` and `g + 8` of A and C,
# and column `g` of B. Along K it holds positions `2 * t`, `2 * t + 1` and the two that are 8
# further on. Of C it holds columns `2 * t` and `2 * t + 1`.
_M16N8K16 = (
    FragmentLayout(((0, 2), (0, 4), (1, 0), (2, 0), (4, 0)), elements=((0, 1), (8, 0), (0, 8))),
    FragmentLayout(((2, 0), (4, 0), (0, 1), (0, 2), (0, 4)), elements=((1, 0), (8, 0))),
    FragmentLayout(((0, 2), (0, 4), (1, 0), (2, 0), (4, 0)), elements=((0, 1), (8, 0))),
)


def _mma_sync(ptx_type: str) -> str:
    constraints = ["=f"] * 4 + ["r"] * 6 + ["f"] * 4
    operands = [f'"{constraint}"({{{i}}})' for i, constraint in enumerate(constraints)]
    registers = "{{%0,%1,%2,%3}}, {{%4,%5,%6,%7}}, {{%8,%9}}, {{%10,%11,%12,%13}}"
    instruction = f"mma.sync.aligned.m16n8k16.row.col.f32.{ptx_type}.{ptx_type}.f32"
    return (
        f'asm volatile("{instruction} {registers};" '
        f": {', '.join(operands[:4])} : {', '.join(operands[4:])});"
    )


# The function that `PTX_OPS` calls for `fast_exp2`.
FAST_EXP2 = """float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x;
}"""
# Entries for `Dialect.OPS` in inline PTX, which NVIDIA's compilers accept in CUDA C and OpenCL C.
PTX_OPS = {
    "mma_float16": _mma_sync("f16"),
    "mma_bfloat16": _mma_sync("bf16"),
    "fast_exp2:float32": "fast_exp2({0})",
    # A use of the value that has no effect, but that the assembler cannot remove.
    "force_evaluation": (
        'asm volatile("{{ .reg .pred p; setp.eq.u32 p, %0, 1; @p nanosleep.u32 0; }}" :: "r"({0}));'
    ),
}


def min_max_ops(zero: str) -> dict[str, str]:
    """Return the entries of `Dialect.OPS` that work around a miscompilation of integer min and max.

    From Hopper on, the assembler fuses two of them into one three-operand instruction, and can drop
    the negation of an operand when it does: `min(min(-a, -b), -c)` then uses `b`. NVRTC 13.0 and
    driver 580 do so. An XOR with `zero`, an expression of type `{T}` that the compiler cannot fold,
    hides the negation. It also serves for `in_register`, since an instruction has one immediate.
    """
    hidden = {f"min_max_operand:{x}": f"{{0}} ^ {zero}" for x in ("int32", "uint32")}
    return hidden | {"in_register": f"{{0}} + {zero}"}


def architecture(major: int, minor: int) -> str:
    """Return the compiler target for a compute capability, such as `sm_80`."""
    # Hopper's own instructions, such as wgmma, need the target that no later GPU runs.
    suffix = "a" if (major, minor) == (9, 0) else ""
    return f"sm_{major}{minor}{suffix}"


def compute_capability(architecture: str) -> tuple[int, int]:
    """Return the major and minor version in a target's name, or (0, 0) if it is not NVIDIA's."""
    match = re.fullmatch(r"sm_(\d+)(\d)a?", architecture)
    return (int(match[1]), int(match[2])) if match else (0, 0)


def costs(
    architecture: str, cores: int, clock_hz: float, bytes_per_second: float | None = None
) -> Costs:
    """Return `COSTS`, scaled to a GPU's SMs, their clock and, if it is known, its memory.

    Hopper gets them as they are, since they were fitted there.
    """
    capability = compute_capability(architecture)
    if capability == (9, 0):
        return COSTS
    lanes = 64 if capability in _NARROW_SMS else 128
    cycles = cores * (clock_hz or 1e9)  # A driver reports 0 for what it does not know.
    return replace(
        COSTS,
        bytes_per_second=bytes_per_second or cycles * _BYTES_PER_SM_CYCLE,
        ops_per_second=cycles * lanes,
        local_bytes=_SHARED_KIB.get(capability, 100 if capability >= (8, 0) else 64) << 10,
        gemm=replace(COSTS.gemm, fmas_per_cycle=lanes),
    )


def matrix_units(architecture: str, *, asynchronous: bool = False) -> tuple[MatrixUnit, ...]:
    """Return the tensor core instructions that a target has, from Ampere on.

    Those in `PTX_OPS` come first. With `asynchronous`, Hopper's `wgmma` follows.
    """
    if compute_capability(architecture) < (8, 0):
        return ()
    dtypes = "float16", "bfloat16"
    units = [MatrixUnit(f"mma_{x}", (16, 8, 16), x, "float32", 32, _M16N8K16) for x in dtypes]
    if asynchronous and architecture == "sm_90a":
        units += [
            MatrixUnit(f"wgmma_{x}", (64, 8, 16), x, "float32", 128, _M16N8K16, asynchronous=True)
            for x in dtypes
        ]
    return tuple(units)
