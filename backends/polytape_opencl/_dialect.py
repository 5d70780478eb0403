"""The OpenCL C 1.2 dialect."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

import polytape_nvidia
from polytape.plugin import DeviceSpec, Dialect
from polytape_opencl import _persistent

# These conversions need no extension. The guard lets many kernels be built as one text.
_FP16_HELPERS = """#ifndef FP16_HELPERS
#define FP16_HELPERS
uint to_half(float x) { ushort bits; vstore_half_rte(x, 0, (half*)&bits); return bits; }
float from_half(ushort bits) { return vload_half(0, (half*)&bits); }
#endif
"""
_SHUFFLE = """#ifndef SHUFFLE
#define SHUFFLE
inline uint shuffle_xor(uint x, int mask) {
  asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(x) : "r"(mask));
  return x;
}
#endif
"""


class OpenClDialect(Dialect):
    """Passes each slot as a buffer and a byte offset, since sub-buffers may not overlap.

    The offsets and the scalars form one struct argument, since each argument slows a launch.
    """

    TYPES: ClassVar[Mapping[str, str]] = {
        "bool": "uchar",
        "int8": "char",
        "uint8": "uchar",
        "int16": "short",
        "uint16": "ushort",
        "int32": "int",
        "uint32": "uint",
        "int64": "long",
        "uint64": "ulong",
        "float32": "float",
        "float64": "double",
    }
    SUFFIXES: ClassVar[Mapping[str, str]] = {
        "int32": "",
        "uint32": "u",
        "int64": "L",
        "uint64": "UL",
        "float32": "f",
        "float64": "",
    }
    VECTOR_TYPE = "{}4"
    VECTOR = "({T})({0})"
    WIDE_VECTORS = True
    # In PoCL 3.1, one huge angle makes the results for the tiny angles in its vector wrong.
    SCALAR_ONLY = ("sin", "cos")
    GLOBAL = "__global "
    BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"
    HELPERS: ClassVar[Mapping[str, str]] = {"_half(": _FP16_HELPERS}
    OPS: ClassVar[Mapping[str, str | None]] = {
        **Dialect.OPS,
        # PoCL's tanh saturates one ulp below 1.
        "tanh": "fabs({0}) > 20 ? copysign(({T})1, {0}) : tanh({0})",
        "bitcast": "as_{T}({0})",
        "to_half": "to_half({0})",
        "from_half": "from_half({0})",
    }

    def frame(self, name: str, body: list[str]) -> str:
        kernel, head = self.kernel, []
        restrict = " restrict" if self.loads_may_move else ""
        for i, slot in enumerate(kernel.slots):
            element = self.pointer(slot)
            head.append(
                f"{element}{restrict} slot{i} = ({element})(buffer{i} + given.offsets[{i}]);"
            )
        parameters = [f"__global char* buffer{i}" for i in range(len(kernel.slots))]
        if kernel.stage_starts:
            parameters.append(_persistent.PARAMETER)
        parameters.append(f"const struct {name}_given given")
        fields = (
            f"ulong offsets[{len(kernel.slots)}]; int scalars[{(kernel.scalars + 2) // 2 * 2}];"
        )
        for local, length in kernel.locals.items():
            element = self.type(local.dtype, local.width)
            aligned = f" __attribute__((aligned({local.alignment})))"
            head.append(f"__local {element} {self.local_name(local)}[{length}]{aligned};")
        second_axis = "" if kernel.extent is None else " + get_group_id(1) * get_num_groups(0)"
        head.append("const int thread_id = get_local_id(0);")
        head.append(
            _persistent.START
            if kernel.stage_starts
            else f"const int launch_id = get_group_id(0){second_axis};"
        )
        lines = [
            f"struct {name}_given {{ {fields} }};",
            f"__kernel __attribute__((reqd_work_group_size({kernel.threads}, 1, 1)))",
            f"void {name}({', '.join(parameters)}) {{",
            *(f"  {line}" for line in head),
            *body,
            "}\n",
        ]
        text = "\n".join(lines)
        text = "".join(code for call, code in self.HELPERS.items() if call in text) + text
        if "double" in text:
            text = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n" + text
        return text

    def scalar(self, position: int) -> str:
        return f"given.scalars[{position}]"

    def from_bits(self, bits: int, dtype: np.dtype) -> str:
        return f"as_{self.type(dtype)}({bits:#x}{'u' if dtype.itemsize == 4 else 'UL'})"


class NvidiaDialect(OpenClDialect):
    """NVIDIA's driver has no subgroup extension, but accepts inline PTX."""

    HELPERS: ClassVar[Mapping[str, str]] = {
        **OpenClDialect.HELPERS,
        "shuffle_xor(": _SHUFFLE,
        "fast_exp2(": f"#ifndef EXP2\n#define EXP2\ninline {polytape_nvidia.FAST_EXP2}\n#endif\n",
        "take_ticket(": _persistent.HELPERS,
    }
    INSTRUCTIONS = polytape_nvidia.instructions("(uint)(size_t){}")
    NO_UNROLL = '_Pragma("unroll 1") '
    PERSISTENT = _persistent.STATEMENTS
    OPS: ClassVar[Mapping[str, str | None]] = {
        **OpenClDialect.OPS,
        **polytape_nvidia.PTX_OPS,
        **polytape_nvidia.min_max_ops("({T})get_group_id(2)"),
        "fast_reciprocal:float32": "native_recip({0})",
        "shuffle_xor": "as_{T}(shuffle_xor(as_uint({0}), {1}))",
    }


def uses_ptx(architecture: str) -> bool:
    """Return whether the device has the instructions of `NvidiaDialect`, from Volta on."""
    return polytape_nvidia.compute_capability(architecture) >= (7, 0)


def dialect_for(spec: DeviceSpec) -> type[OpenClDialect]:
    return NvidiaDialect if uses_ptx(spec.architecture) else OpenClDialect
