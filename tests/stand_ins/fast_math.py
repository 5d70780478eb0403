"""Stands in for Metal, where wgpu leaves LLVM's fast math on.

Every float operation is printed by the WGSL dialect, respelled as OpenCL C together with the
helpers that it calls, and compiled with `-cl-fast-relaxed-math`. That is the same set of rewrites
in the same optimizer. It does not imitate the accuracy of Metal's own functions.
"""

import dataclasses
import re

from polytape_opencl._dialect import OpenClDialect
from polytape_webgpu._dialect import WgslDialect
from polytape_webgpu._prelude import prelude_for

TYPES = {"f32": "float", "i32": "int", "u32": "uint", "i64": "long", "u64": "ulong", "bool": "bool"}
TYPE = "|".join(TYPES)
# WGSL's built-in functions. C's `select`, `abs` and `round` mean something else.
BUILT_INS = """#ifndef WGSL_BUILT_INS
#define WGSL_BUILT_INS
#define opaque ((uint)get_group_id(2))
#define OVERLOAD static inline __attribute__((overloadable))
#define SELECT(T) OVERLOAD T wgsl_select(T no, T yes, bool which) { return which ? yes : no; }
SELECT(float) SELECT(int) SELECT(uint)
OVERLOAD float wgsl_min(float a, float b) { return __builtin_fminf(a, b); }
OVERLOAD float wgsl_max(float a, float b) { return __builtin_fmaxf(a, b); }
OVERLOAD uint wgsl_min(uint a, uint b) { return a < b ? a : b; }
OVERLOAD uint wgsl_max(uint a, uint b) { return a > b ? a : b; }
#define wgsl_clamp(x, low, high) wgsl_min(wgsl_max(x, low), high)
#define wgsl_abs __builtin_fabsf
#define wgsl_round __builtin_rintf
#define wgsl_floor __builtin_floorf
#define wgsl_sqrt __builtin_sqrtf
#define wgsl_fma(a, b, c) ((a) * (b) + (c))
#endif
"""


def function_head(match):
    parameters = (parameter.split(": ") for parameter in match[2].split(", "))
    listed = ", ".join(f"{TYPES[type_]} {name}" for name, type_ in parameters)
    return f"static inline {TYPES[match[3]]} {match[1]}({listed})"


RESPELLINGS = [
    (r"\bhalf\b", "half_"),
    (r"fn (\w+)\((.*?)\) -> (\w+)", function_head),
    (r"var (\w+) = array<u32, (\d+)>\(([^)]*)\)", r"uint \1[\2] = {\3}"),
    (r"\b(let|var) ", "__auto_type "),
    (rf"bitcast<({TYPE})>", lambda match: f"as_{TYPES[match[1]]}"),
    (rf"\b({TYPE})\(", lambda match: f"({TYPES[match[1]]})("),
    (r"\bvec3u\(", "(uint3)("),
    (r"(?<![\w.])(\d+\.\d*(?:e[-+]?\d+)?|\d+e[-+]?\d+)(?![\w.])", r"\1f"),
    (r"\b(\d+)i\b", r"\1"),
    (r"\b(\d+)li\b", r"\1L"),
    (r"\b(select|min|max|clamp|abs|round|floor|sqrt|fma)\(", r"wgsl_\1("),
]


def respelled(wgsl):
    for pattern, replacement in RESPELLINGS:
        wgsl = re.sub(pattern, replacement, wgsl)
    return wgsl


class FastMathDialect(OpenClDialect):
    WIDE_VECTORS = False

    def __init__(self, kernel):
        super().__init__(kernel)
        self._wgsl, self._printed = WgslDialect(kernel), []

    def _respelled(self, wgsl):
        self._printed.append(wgsl)
        return respelled(wgsl)

    def expression(self, let):
        if all(x.dtype.kind != "f" for x in (let.target, *let.arguments)):
            return super().expression(let)
        self._wgsl.scalar, self._wgsl._section = self.scalar, self._section
        return self._respelled(self._wgsl.expression(let))

    def number(self, value):
        if value.dtype.kind != "f":
            return super().number(value)
        return self._respelled(self._wgsl.number(value))

    HELPERS = {}  # noqa: RUF012

    def frame(self, name, body):
        helpers = ""
        for helper in prelude_for("\n".join(self._printed), {}):
            guard = f"HAS_{helper.split('(')[0].split()[1]}"  # A batch is built as one text.
            helpers += f"#ifndef {guard}\n#define {guard}\n{respelled(helper)}\n#endif\n"
        return BUILT_INS + helpers + super().frame(name, body)


class Device:
    """An OpenCL device with the limits of a Metal one. The self-test has to find the fast math."""

    dialect = FastMathDialect

    def __init__(self, device):
        self._device = device
        device._options = ["-w", "-cl-fast-relaxed-math"]
        device._identity += " with fast math"
        self.spec = dataclasses.replace(
            device.spec,
            threads=256,
            local_bytes=32768,
            dtypes=device.spec.dtypes - {"float64", "complex128"},
            cpu=False,
            cores=4,
            subgroup=1,
            chain=0,
            matrix_units=(),
        )

    def __getattr__(self, name):
        return getattr(self._device, name)
