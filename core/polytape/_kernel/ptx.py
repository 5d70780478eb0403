"""Ops as inline PTX, which NVIDIA's compilers take in CUDA C and in OpenCL C alike."""

from __future__ import annotations


def _multiply(half: str) -> str:
    kinds = ["=f"] * 4 + ["r"] * 6 + ["f"] * 4
    bound = [f'"{kind}"({{{i}}})' for i, kind in enumerate(kinds)]
    registers = "{{%0,%1,%2,%3}}, {{%4,%5,%6,%7}}, {{%8,%9}}, {{%10,%11,%12,%13}}"
    return (
        f'asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.{half}.{half}.f32 {registers};" '
        f": {', '.join(bound[:4])} : {', '.join(bound[4:])});"
    )


OPS = {
    "fragments_float16": _multiply("f16"),
    "fragments_bfloat16": _multiply("bf16"),
    # A use that the assembler cannot remove, and that does nothing.
    "needed": 'asm volatile("{{ .reg .pred p; setp.eq.u32 p, %0, 1; @p nanosleep.u32 0; }}" '
    ':: "r"({0}));',
}
