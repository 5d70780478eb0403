"""The WGSL dialect."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

import polytape_nvidia
from polytape.plugin import DeviceSpec, Dialect, Let, Local, Name, Slot
from polytape_webgpu import _packing, _persistent
from polytape_webgpu._prelude import LONG_DIVISION, PLAIN_QUOTIENT, PLAIN_TANH, prelude_for

# The `DeviceSpec.architecture` of NVIDIA's GPUs, of which WebGPU tells no more than the API.
NVIDIA, NVIDIA_VULKAN = "nvidia", "nvidia-vulkan"
BROWSER = "browser"  # The architecture of any GPU behind a browser, whose WGSL is the standard's.

_UNARY = ("exp", "log", "log1p", "log2", "log10", "sin", "cos", "tanh", "erf")
_BINARY = ("pow", "atan2")
_ORDERED = "& !(isnan_{S}({0}) | isnan_{S}({1}))"


def _is_sign_cast(let: Let) -> bool:
    """Return whether it casts between i32 and u32, which a driver can safely constant-fold."""
    source = let.arguments[0].dtype
    return let.op == "cast" and {source, let.target.dtype} == {np.dtype("i4"), np.dtype("u4")}


class WgslDialect(Dialect):
    """WGSL has one element type per binding, so a slot holds vec4s only if all accesses allow it.

    WGSL has no types below 32 bits, so narrower elements are packed into words. A word that several
    threads may write is updated by atomics.
    """

    TYPES: ClassVar[Mapping[str, str]] = {
        "bool": "bool",
        "int32": "i32",
        "uint32": "u32",
        "int64": "i64",
        "uint64": "u64",
        "float32": "f32",
        "float64": "f64",
    }
    SUFFIXES: ClassVar[Mapping[str, str]] = {
        "int32": "i",
        "uint32": "u",
        "int64": "li",
        "uint64": "lu",
        "float32": "f",
        "float64": "lf",
    }
    VECTOR_TYPE = "vec4<{}>"
    BARRIER = "workgroupBarrier();"
    PERSISTENT = _persistent.STATEMENTS
    HELPERS: ClassVar[Mapping[str, str]] = {}  # These replace functions of the prelude.
    OPS: ClassVar[Mapping[str, str | None]] = {
        **Dialect.OPS,
        "cast": "{T}({0})",
        "select": "select({2}, {1}, {0})",
        "index_divide": "i32(u32({0}) / u32({1}))",
        "index_modulo": "i32(u32({0}) % u32({1}))",
        **{f"{name}:i": Dialect.OPS[name] for name in ("add", "subtract", "multiply")},
        "shift_left": "{0} << u32({1})",
        "shift_right": "{0} >> u32({1})",
        "shuffle_xor": "subgroupShuffleXor({0}, u32({1}))",
        "abs": "abs({0})",
        "fast_exp2": "select(exp2({0}), 0.0, {0} < -150.0)",  # WGSL leaves exp2(-inf) open.
        "fast_exp2:float64": None,
        "force_evaluation": "force_evaluation({0});",
        "divide:uint64": "divide_u64({0}, {1})",
        "modulo:uint64": "modulo_u64({0}, {1})",
        "divide:f": "divide_{S}({0}, {1})",
        # A driver may assume that there are no NaNs, so test the bits.
        "isnan": "isnan_{S}({0})",
        "less:f": f"({{0}} < {{1}}) {_ORDERED}",
        "less_equal:f": f"({{0}} <= {{1}}) {_ORDERED}",
        "equal:f": f"({{0}} == {{1}}) {_ORDERED}",
        "maximum:f": "select(select(max({0}, {1}), {1}, isnan_{S}({1})), {0}, isnan_{S}({0}))",
        "minimum:f": "select(select(min({0}, {1}), {1}, isnan_{S}({1})), {0}, isnan_{S}({0}))",
        "bitcast": "bitcast<{T}>({0})",
        "keep:float32": "keep({0})",
        "keep:float64": "keep64({0})",
        "to_half": "to_half({0})",
        "from_half": "from_half({0})",
        "rint": "round({0})",
        "rint:float64": "rint_f64({0})",
        "fmod": "fmod_{S}({0}, {1})",
        "sqrt:float32": "sqrt_f32({0})",
        **{name: f"{name}_f32({{0}})" for name in _UNARY},
        **{name: f"{name}_f32({{0}}, {{1}})" for name in _BINARY},
        # `shader-f64` covers only arithmetic. These functions compile, but give wrong results.
        **{f"{name}:float64": None for name in (*_UNARY, *_BINARY)},
    }

    def frame(self, name: str, body: list[str]) -> str:
        kernel, bound = self.kernel, []
        for i, slot in enumerate(kernel.slots):
            variable = f"var<storage, read_write> slot{i}: array<{self._element_type(slot)}>;"
            is_coherent = kernel.stage_starts and slot.writes
            bound.append(f"@coherent {variable}" if is_coherent else variable)
        if kernel.stage_starts:
            bound.append(_persistent.VARIABLE)
        if kernel.scalars:
            bound.append(f"var<uniform> scalars: array<vec4<i32>, {(kernel.scalars + 3) // 4}>;")
        head = [f"@group(0) @binding({i}) {variable}" for i, variable in enumerate(bound)]
        for local, length in kernel.locals.items():
            # NVIDIA's driver miscompiles bools in workgroup memory.
            element = self.type(
                np.dtype(np.uint32) if local.dtype == bool else local.dtype, local.width
            )
            head.append(f"var<workgroup> {self.local_name(local)}: array<{element}, {length}>;")
        position = "group.x" if kernel.extent is None else "group.x + group.y * grid.x"
        if kernel.stage_starts:
            head.append(_persistent.HELPERS)
            position = "take_ticket(thread)"
        elif any("force_evaluation(" in line for line in body):
            head.append("fn force_evaluation(word: u32) {}")
        lines = [
            f"// {name}",
            *head,
            # This is always zero, but the compiler cannot know that. See `from_bits`.
            "var<private> opaque: u32;",
            *prelude_for("\n".join(body), self.HELPERS),
            f"@compute @workgroup_size({kernel.threads})",
            "fn main(@builtin(local_invocation_index) thread: u32, "
            "@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) grid: vec3u) {",
            "  opaque = group.z;",
            "  let thread_id = i32(thread);",
            f"  let launch_id = i32({position});",
            *body,
            "}\n",
        ]
        return "\n".join(lines)

    def scalar(self, position: int) -> str:
        return f"scalars[{position // 4}][{position % 4}]"

    def let(self, name: str, dtype: np.dtype, value: str) -> str:
        return f"let {name}: {self.type(dtype)} = {value};"

    def variable(self, name: str, dtype: np.dtype, value: str) -> str:
        return f"var {name}: {self.type(dtype)} = {value};"

    def number(self, value: np.generic) -> str:
        if value.dtype.kind == "f" and value == 0:
            return self.from_bits(int.from_bytes(value.tobytes(), "little"), value.dtype)
        return super().number(value)

    def from_bits(self, bits: int, dtype: np.dtype) -> str:
        """Hide the constant: WGSL forbids infinity and NaN, and drivers fold `x * 0.0` to 0."""
        if dtype.itemsize == 4:
            return f"bitcast<f32>({bits:#x}u | opaque)"
        return f"bitcast<f64>({bits:#x}lu | u64(opaque))"

    def expression(self, let: Let) -> str:
        if all(hasattr(term, "bits") for term in let.arguments) and not _is_sign_cast(let):
            let = dataclasses.replace(let, arguments=tuple(map(self._opaque, let.arguments)))
        first, dtype = let.arguments[0], let.target.dtype
        if let.op == "subtract" and dtype.kind == "f" and first is let.arguments[1]:
            return f"{self.term(first)} * {self.from_bits(0, dtype)} + {self.from_bits(0, dtype)}"
        count = let.arguments[-1]
        if let.op.startswith("shift") and dtype.itemsize == 8 and hasattr(count, "bits"):
            # wgpu cannot convert a constant of 64 bits.
            let = dataclasses.replace(let, arguments=(first, self._opaque(count)))
        if let.op == "cast" and {first.dtype.kind, dtype.kind} <= {"i", "u"}:
            return self._integer_cast(first, dtype)
        return super().expression(let)

    def _integer_cast(self, term: Any, dtype: np.dtype) -> str:
        """wgpu widens by the target's sign, so resize first and change the sign afterwards."""
        resized = np.dtype(f"{term.dtype.kind}{dtype.itemsize}")
        text = f"{self.type(resized)}({self.term(term)})"
        if term.dtype.kind == "i" and dtype.itemsize > term.dtype.itemsize:
            # Mesa 22 narrows the comparison of a sign extension with a constant to 32 bits, and
            # gets it wrong for the smallest int32. So hide the extension from it.
            text = f"({text} | {self.type(resized)}(opaque))"
        return text if resized == dtype else f"bitcast<{self.type(dtype)}>({text})"

    def _opaque(self, term: Any) -> Name:
        """Hide a constant from the compiler, which rejects overflow in a constant expression."""
        text, dtype = self.term(term), term.dtype
        if dtype.kind == "f":
            text = self.from_bits(int.from_bytes(term.bits, "little"), dtype)
        elif dtype.kind != "b":
            text = f"({text} | {self.type(dtype)}(opaque))"
        return Name(text, dtype)

    def _element_type(self, slot: Slot) -> str:
        if slot.dtype.itemsize < 4:
            return _packing.element_type(slot)
        return self.type(slot.dtype, 4 if _is_vec4_array(slot) else 1)

    def read(self, memory: int | Local, index: str, targets: Sequence[Name]) -> list[str]:
        first, width = targets[0], len(targets)
        if isinstance(memory, Local):
            element = f"{self.local_name(memory)}[{index}]"
            if memory.dtype == bool:
                element = f"{self.type(memory.dtype, width)}({element})"
        elif (slot := self.kernel.slots[memory]).dtype.itemsize < 4:
            element = _packing.read(f"slot{memory}", slot, index, width)
        elif _is_vec4_array(slot) == (width == 4):
            element = f"slot{memory}[{index}]"
        elif width == 1:
            element = f"slot{memory}[u32({index}) / 4u][u32({index}) % 4u]"
        else:
            element = f"vec4({', '.join(f'slot{memory}[{index} * 4 + {i}]' for i in range(4))})"
        if width == 1:
            return [self.let(first.text, first.dtype, element)]
        return [f"let {first.text}_vec4 = {element};", *self.unpack(f"{first.text}_vec4", targets)]

    def write(self, memory: int | Local, index: str, values: Sequence[str]) -> list[str]:
        value = values[0] if len(values) == 1 else f"vec4({', '.join(values)})"
        if isinstance(memory, Local):
            if memory.dtype == bool:
                value = f"{self.type(np.dtype(np.uint32), len(values))}({value})"
            return [f"{self.local_name(memory)}[{index}] = {value};"]
        slot = self.kernel.slots[memory]
        if slot.dtype.itemsize < 4:
            return _packing.write(f"slot{memory}", slot, index, values)
        if len(values) == 1 or _is_vec4_array(slot):
            return [f"slot{memory}[{index}] = {value};"]
        return [f"slot{memory}[{index} * 4 + {i}] = {lane};" for i, lane in enumerate(values)]


class NvidiaDialect(WgslDialect):
    """NVIDIA's driver unpacks fp16 exactly, even subnormals, which WGSL does not guarantee."""

    HELPERS: ClassVar[Mapping[str, str]] = {
        "quotient": PLAIN_QUOTIENT,
        "tanh_f32": PLAIN_TANH,
        # The driver's 64-bit division can be wrong, or fail to compile and lose the device.
        "divide_u64": LONG_DIVISION,
    }
    OPS: ClassVar[Mapping[str, str | None]] = {
        **WgslDialect.OPS,
        **polytape_nvidia.min_max_ops("{T}(opaque)"),
        "from_half": "unpack2x16float({0}).x",
    }


class NvidiaVulkanDialect(NvidiaDialect):
    """Under Vulkan it also packs fp16 by rounding to nearest even, where Direct3D truncates."""

    # The XOR keeps the compiler from dropping a conversion that is converted back.
    OPS: ClassVar[Mapping[str, str | None]] = {
        **NvidiaDialect.OPS,
        "to_half": "pack2x16float(vec2f({0}, 0.0)) ^ opaque",
    }


class BrowserDialect(WgslDialect):
    """Standard WGSL, which has directives that wgpu neither needs nor accepts."""

    # A shuffle in a branch is safe, because templates branch around one only on a condition that
    # all of the lanes which exchange values share. Uniformity analysis cannot prove that.
    SUBGROUP_DIRECTIVES = "enable subgroups;\ndiagnostic(off, subgroup_uniformity);\n"

    def frame(self, name: str, body: list[str]) -> str:
        text = super().frame(name, body)
        return self.SUBGROUP_DIRECTIVES + text if "subgroupShuffleXor(" in text else text


class FxcDialect(WgslDialect):
    """FXC simulates each loop whose start it knows, which takes seconds for a long one."""

    LOOP_START = "i32(group.z)"  # Unlike `opaque`, this is known to be uniform.


class NvidiaFxcDialect(FxcDialect, NvidiaDialect):
    """NVIDIA's driver compiles FXC's output, so the workarounds for both apply."""


def dialect_for(spec: DeviceSpec) -> type[WgslDialect]:
    if spec.slow_compiler:
        return NvidiaFxcDialect if spec.architecture == NVIDIA else FxcDialect
    dialects = {NVIDIA: NvidiaDialect, NVIDIA_VULKAN: NvidiaVulkanDialect, BROWSER: BrowserDialect}
    return dialects.get(spec.architecture, WgslDialect)


def _is_vec4_array(slot: Slot) -> bool:
    """A store to one lane of a vector may write all four, and so race with another thread."""
    return 4 in slot.reads | slot.writes and 1 not in slot.writes
