"""The names of `polytape` itself, which it loads at the first use of one."""

# The lists of names are wrapped by hand.
# fmt: off
from math import e, inf, nan, pi

from polytape._base.dtypes import bool_ as bool
from polytape._base.dtypes import (
    complex64, complex128, float16, float32, float64, int8, int16, int32, int64, uint8, uint16,
    uint32, uint64,
)
from polytape._base.errors import (
    ArgumentError, AxisError, CheckpointError, CompileError, DeviceError, DTypeError,
    GradientError, IndexingError, LostWriteError, OutOfMemoryError, PluginError, PolytapeError,
    RecordingError, ShapeError, TapeError, UnknownNameError, UnsupportedError,
)
from polytape._plugins.devices import devices
from polytape._engine.engine import Engine, current_engine, use
from polytape._plugins.importers import load
from polytape._jit.dimensions import Dim
from polytape._jit.function import jit
from polytape._ops.control.functions import cond, scan, while_loop
from polytape._profiling.profile import Profile
from polytape._engine.program import Program
from polytape._ops.elementwise.arithmetic import (
    abs, add, clip, divide, floor_divide, hypot, maximum, minimum, multiply, negative, positive,
    reciprocal, remainder, sign, square, subtract,
)
from polytape._ops.elementwise.bitwise import (
    bitwise_and, bitwise_invert, bitwise_left_shift, bitwise_or, bitwise_right_shift, bitwise_xor,
    logical_and, logical_not, logical_or, logical_xor,
)
from polytape._ops.elementwise.casts import astype
from polytape._ops.elementwise.complex import conj, imag, real
from polytape._ops.linalg.einsum import einsum, tensordot, vecdot
from polytape._ops.creation import (
    asarray, empty, empty_like, from_dlpack, full, full_like, ones, ones_like, zeros, zeros_like,
)
from polytape._ops.data_types import (
    __array_namespace_info__ as __array_namespace_info__, can_cast, finfo, iinfo, isdtype,
    result_type,
)
from polytape._ops.elementwise.transcendental import (
    acos, acosh, asin, asinh, atan, atan2, atanh, cos, cosh, erf, exp, expm1, log, log1p, log2,
    log10, logaddexp, pow, sin, sinh, sqrt, tan, tanh,
)
from polytape._ops.indexing.gather import take, take_along_axis
from polytape._ops.shape.manipulation import concat, flip, pad, roll, stack, tile, unstack
from polytape._ops.linalg.matmul import matmul
from polytape._ops.elementwise.comparison import (
    equal, greater, greater_equal, isfinite, isinf, isnan, less, less_equal, not_equal, where,
)
from polytape._ops.ranges import arange, eye, linspace, meshgrid, tril, triu
from polytape._ops.reduce.reductions import all, any, count_nonzero, max, min, prod, sum
from polytape._ops.elementwise.rounding import (
    ceil, copysign, floor, nextafter, round, signbit, trunc,
)
from polytape._ops.reduce.scans import cumulative_prod, cumulative_sum, diff
from polytape._ops.indexing.scatter import scatter, scatter_add
from polytape._ops.indexing.data_dependent import (
    nonzero, repeat, unique_all, unique_counts, unique_inverse, unique_values,
)
from polytape._ops.shape.views import (
    broadcast_arrays, broadcast_shapes, broadcast_to, expand_dims, matrix_transpose, moveaxis,
    permute_dims, reshape, squeeze,
)
from polytape._ops.indexing.sorting import argsort, isin, searchsorted, sort, topk
from polytape._ops.reduce.statistics import argmax, argmin, mean, std, var
from polytape._raw.buffer import Buffer
from polytape._stored.checkpoint import load_checkpoint, save_checkpoint
from polytape._stored.tensors import load_safetensors, save_safetensors
from polytape._tape.tape import Tape
from polytape._tensor.autocast import autocast
from polytape._tensor.context import no_grad
from polytape._tensor.grad import grad
from polytape._tensor.tensor import ARRAY_API_VERSIONS
from polytape._tensor.tensor import Tensor
from polytape.random import manual_seed

__array_api_version__ = ARRAY_API_VERSIONS[-1]
newaxis = None

__all__ = [
    "ArgumentError", "AxisError", "Buffer", "CheckpointError", "CompileError", "DTypeError",
    "DeviceError", "Dim", "Engine", "GradientError", "IndexingError", "LostWriteError",
    "OutOfMemoryError", "PluginError", "PolytapeError", "Profile", "Program", "RecordingError",
    "ShapeError", "Tape", "TapeError", "Tensor", "UnknownNameError", "UnsupportedError", "abs",
    "acos", "acosh", "add", "all", "any", "arange", "argmax", "argmin", "argsort", "asarray",
    "asin", "asinh", "astype", "atan", "atan2", "atanh", "autocast", "bitwise_and",
    "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "bool", "broadcast_arrays", "broadcast_shapes", "broadcast_to", "can_cast", "ceil", "clip",
    "complex128", "complex64", "concat", "cond", "conj", "copysign", "cos", "cosh", "count_nonzero",
    "cumulative_prod", "cumulative_sum", "current_engine", "devices", "diff", "divide", "e",
    "einsum", "empty", "empty_like", "equal", "erf", "exp", "expand_dims", "expm1", "eye", "finfo",
    "flip", "float16", "float32", "float64", "floor", "floor_divide", "from_dlpack", "full",
    "full_like", "grad", "greater", "greater_equal", "hypot", "iinfo", "imag", "inf", "int16",
    "int32", "int64", "int8", "isdtype", "isfinite", "isin", "isinf", "isnan", "jit", "less",
    "less_equal", "linspace", "load", "load_checkpoint", "load_safetensors", "log", "log10",
    "log1p", "log2", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor",
    "manual_seed", "matmul", "matrix_transpose", "max", "maximum", "mean", "meshgrid", "min",
    "minimum", "moveaxis", "multiply", "nan", "negative", "newaxis", "nextafter", "no_grad",
    "nonzero", "not_equal", "ones", "ones_like", "pad", "permute_dims", "pi", "positive", "pow",
    "prod", "real", "reciprocal", "remainder", "repeat", "reshape", "result_type", "roll", "round",
    "save_checkpoint", "save_safetensors", "scan", "scatter", "scatter_add", "searchsorted", "sign",
    "signbit", "sin", "sinh", "sort", "sqrt", "square", "squeeze", "stack", "std", "subtract",
    "sum", "take", "take_along_axis", "tan", "tanh", "tensordot", "tile", "topk", "tril", "triu",
    "trunc", "uint16", "uint32", "uint64", "uint8", "unique_all", "unique_counts", "unique_inverse",
    "unique_values", "unstack", "use", "var", "vecdot", "where", "while_loop", "zeros",
    "zeros_like",
]
# fmt: on
