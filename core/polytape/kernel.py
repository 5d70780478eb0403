"""The kernel language, in which ops write their scalar expressions and their own kernels.

A kernel is a Python function that runs once, at compile time. Its calls to these functions build a
small typed program, which each backend prints in its own language.

Example:
    >>> from polytape import kernel as k
    >>> @pt.op.template(rule=lambda x: x, reference=lambda x: x[::-1])
    ... def reverse(body, limits):
    ...     source, target = body.inputs[0], body.outputs[0]
    ...     size = body.values[source].size
    ...
    ...     def emit(memory, workgroup):
    ...         with k.below(workgroup * 64 + k.thread(), size) as i:
    ...             memory[target].store(i, memory[source].load(size - 1 - i))
    ...
    ...     return [k.Candidate("reverse", (k.Part(64, (size + 63) // 64, emit),))]
    >>> reverse(pt.arange(3)).tolist()
    [2, 1, 0]
"""

from polytape._kernel import complex_functions as _complex_functions  # noqa: F401
from polytape._kernel.control import (
    Variable,
    barrier,
    below,
    index,
    loop,
    shuffle_xor,
    thread,
    when,
)
from polytape._kernel.functions import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    copysign,
    cos,
    cosh,
    divmod,
    erf,
    exp,
    expm1,
    floor,
    hypot,
    isinf,
    log,
    log1p,
    log2,
    log10,
    pow,
    rint,
    signbit,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
)
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory, local
from polytape._kernel.scalar import (
    Complex,
    Scalar,
    constant,
    fma,
    isnan,
    maximum,
    minimum,
    scalar,
    where,
)
from polytape._templates.candidate import Candidate, CostModel, Part
from polytape._templates.fused import Fused

__all__ = [
    "Candidate",
    "Complex",
    "CostModel",
    "Fused",
    "Index",
    "Memory",
    "Part",
    "Scalar",
    "Variable",
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "barrier",
    "below",
    "constant",
    "copysign",
    "cos",
    "cosh",
    "divmod",
    "erf",
    "exp",
    "expm1",
    "floor",
    "fma",
    "hypot",
    "index",
    "isinf",
    "isnan",
    "local",
    "log",
    "log1p",
    "log2",
    "log10",
    "loop",
    "maximum",
    "minimum",
    "pow",
    "rint",
    "scalar",
    "shuffle_xor",
    "signbit",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "thread",
    "when",
    "where",
]
