"""The CUDA C dialect. It uses no headers, so that NVRTC alone can compile it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

import polytape_nvidia
from polytape.plugin import DeviceSpec, Dialect, Slot, local_bytes

LIMIT_REGISTERS = "LIMIT_REGISTERS"  # The macro that turns on a kernel's register limit.
_STATIC_SHARED_BYTES = 48 << 10
_TENSOR_MAP = "struct alignas(64) TensorMap { char opaque[128]; };"
_PRELUDE = (
    "template <class T> struct alignas(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) Vec4 { T x, y, z, w; };"
)
_FP16_HELPERS = """__device__ inline unsigned to_half(float x) {
  unsigned short bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits;
}
__device__ inline float from_half(unsigned short bits) {
  float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x;
}"""
_EXP2_HELPER = f"__device__ inline {polytape_nvidia.FAST_EXP2}"
# The conversion of two values runs at four times the rate of that of one.
_BF16_HELPERS = """__device__ inline unsigned to_bfloat16(float x, unsigned emulated) {
#if __CUDA_ARCH__ >= 800
  unsigned bits; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(x), "f"(0.0f));
  return bits >> 16;
#else
  return emulated;
#endif
}"""


class CudaDialect(Dialect):
    TYPES: ClassVar[Mapping[str, str]] = {
        "bool": "bool",
        "int8": "signed char",
        "uint8": "unsigned char",
        "int16": "short",
        "uint16": "unsigned short",
        "int32": "int",
        "uint32": "unsigned",
        "int64": "long long",
        "uint64": "unsigned long long",
        "float32": "float",
        "float64": "double",
    }
    VECTOR_TYPE = "Vec4<{}>"
    VECTOR = "{T}{{{0}}}"
    BARRIER = "__syncthreads();"
    NO_UNROLL = '_Pragma("unroll 1") '
    OPS: ClassVar[Mapping[str, str | None]] = {
        **Dialect.OPS,
        **polytape_nvidia.PTX_OPS,
        **polytape_nvidia.min_max_ops("({T})blockIdx.z"),
        "to_bfloat16": "to_bfloat16({0}, {1})",
        "fast_reciprocal:float32": "__fdividef(1.0f, {0})",
        "shuffle_xor": "__shfl_xor_sync(0xffffffffu, {0}, {1})",
        "bitcast:float32": "__float_as_uint({0})",
        "bitcast:uint32": "__uint_as_float({0})",
        "bitcast:float64": "({T})__double_as_longlong({0})",
        "bitcast:uint64": "__longlong_as_double((long long){0})",
        "to_half": "to_half({0})",
        "from_half": "from_half({0})",
    }

    INSTRUCTIONS = polytape_nvidia.instructions("(unsigned)__cvta_generic_to_shared({})")

    @property
    def dynamic_local_bytes(self) -> int:
        size = local_bytes(self.kernel.locals)
        return size if size > _STATIC_SHARED_BYTES else 0

    def frame(self, name: str, body: list[str]) -> str:
        kernel = self.kernel
        parameters = [
            f"{self.pointer(slot)}{' __restrict__' if self._is_restrict(slot) else ''} slot{i}"
            for i, slot in enumerate(kernel.slots)
        ]
        parameters += [f"const int {self.scalar(i)}" for i in range(kernel.scalars)]
        maps = range(len(self.tensor_maps))
        parameters += [f"const __grid_constant__ TensorMap map{i}" for i in maps]
        head = [*self._start(), *self._shared_arrays()]
        second_axis = "" if kernel.extent is None else " + blockIdx.y * gridDim.x"
        head.append("const int thread_id = threadIdx.x;")
        head.append(f"const int launch_id = blockIdx.x{second_axis};")
        lines = [
            _PRELUDE,
            *([_FP16_HELPERS] if any("_half(" in line for line in body) else []),
            *([_BF16_HELPERS] if any("to_bfloat16(" in line for line in body) else []),
            *([_EXP2_HELPER] if any("fast_exp2(" in line for line in body) else []),
            *([_TENSOR_MAP] if self.tensor_maps else []),
            *self._qualifiers(),
            f"{name}({', '.join(parameters)}) {{",
            *(f"  {line}" for line in head),
            *body,
            "}\n",
        ]
        return "\n".join(lines)

    def _start(self) -> list[str]:
        return []

    def _qualifiers(self) -> list[str]:
        bodies, threads = [section.body for section in self.kernel.sections], self.kernel.threads
        occupancy = min(body.occupancy for body in bodies)
        bounds = f"__launch_bounds__({f'{threads}, {occupancy}' if occupancy else threads})"
        if registers := max(body.registers for body in bodies):
            limit = [f"#ifdef {LIMIT_REGISTERS}", f"__maxnreg__({registers})"]
            return ['extern "C" __global__ void', *limit, "#else", bounds, "#endif"]
        return [f'extern "C" __global__ void {bounds}']

    def _shared_arrays(self) -> list[str]:
        """Declare the arrays in shared memory. Beyond 48 KiB they are parts of a dynamic one."""
        arrays = sorted(self.kernel.locals.items(), key=lambda item: -item[0].alignment)
        lines, offset = [], 0
        if self.dynamic_local_bytes:
            lines.append(f"extern __shared__ __align__({arrays[0][0].alignment}) char shared[];")
        for local, length in arrays:
            element, name = self.type(local.dtype, local.width), self.local_name(local)
            if self.dynamic_local_bytes:
                lines.append(f"{element}* const {name} = ({element}*)(shared + {offset});")
            else:
                lines.append(f"__shared__ __align__({local.alignment}) {element} {name}[{length}];")
            offset += local_bytes({local: length})
        return lines

    def _is_restrict(self, slot: Slot) -> bool:
        return self.loads_may_move

    def from_bits(self, bits: int, dtype: np.dtype) -> str:
        if dtype.itemsize == 4:
            return f"__uint_as_float({bits:#x}u)"
        return f"__longlong_as_double((long long){bits:#x}ULL)"


class DependentLaunchDialect(CudaDialect):
    """Uses programmatic dependent launch, from Hopper on: a kernel starts early, and then waits."""

    TRIGGER = 'asm volatile("griddepcontrol.launch_dependents;");'
    # The loop never repeats. It stops the assembler from moving the early work below the wait.
    WAIT = (
        'asm volatile("{ .reg .pred p; .reg .u32 z; AGAIN: griddepcontrol.wait; '
        'mov.u32 z, %nctaid.z; setp.gt.u32 p, z, 1; @p bra.uni AGAIN; }" ::: "memory");'
    )

    def _start(self) -> list[str]:
        return [] if self.kernel.late_trigger else [self.TRIGGER]

    def frame(self, name: str, body: list[str]) -> str:
        text = super().frame(name, body)
        return (
            text.replace(self.WAIT, self.WAIT + self.TRIGGER) if self.kernel.late_trigger else text
        )

    def _is_restrict(self, slot: Slot) -> bool:
        """With `restrict`, a const slot may be read before the wait, so it must be read-only."""
        return self.loads_may_move and (slot.read_only or bool(slot.writes))


def dialect_for(spec: DeviceSpec) -> type[CudaDialect]:
    return DependentLaunchDialect if spec.dependent_launch else CudaDialect
