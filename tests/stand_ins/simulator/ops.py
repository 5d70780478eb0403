"""The ops of `Dialect.OPS`, on arrays that hold one value for each lane."""

import math

import numpy as np

_SAME = (
    *("add", "subtract", "multiply", "less", "less_equal", "equal", "isnan", "maximum", "minimum"),
    *("abs", "pow", "atan2", "fmod", "exp", "log", "log1p", "log2", "log10", "sqrt", "sin", "cos"),
    *("tanh", "floor", "rint"),
)
OPS = {
    **{name: getattr(np, name) for name in _SAME},
    **dict.fromkeys(
        ("copy", "keep", "in_register", "min_max_operand", "cast", "bitcast"), lambda x: x
    ),
    "to_bfloat16": lambda x, emulated: emulated,
    "to_half": lambda x: x.astype(np.float16).view(np.uint16),
    "from_half": lambda x: x.astype(np.uint16).view(np.float16),
    "fast_exp2": lambda x: np.where(x < -126, 0, np.exp2(x)),
    "fast_reciprocal": np.reciprocal,
    "select": np.where,
    "index_add": np.add,
    "index_multiply": np.multiply,
    "index_divide": lambda a, b: a.view(np.uint32) // b.view(np.uint32),
    "index_modulo": lambda a, b: a.view(np.uint32) % b.view(np.uint32),
    "divide": lambda a, b: a / b if a.dtype.kind == "f" else a // b,
    "modulo": np.remainder,
    "negate": np.negative,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "erf": lambda x: np.array(list(map(math.erf, x.tolist()))),
    "shuffle_xor": lambda x, mask: x[np.arange(len(x)) ^ mask],
}
