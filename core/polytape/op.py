"""Decorators that define new ops.

Each returns an `Op`, which can be called on tensors at once. The guide "Writing an op" introduces
them. They share these arguments:

- `rule` is the shape inference. It takes a `Spec` for each operand and the attributes as keywords,
  and returns a `Spec` or a list of them. It also verifies tapes from elsewhere, so it must raise
  for everything that the op does not support.
- `reference` is the NumPy implementation, which defines the correct result.
- `samples(rng, dtype)` yields the op's conformance cases, as `Sample`s.
- `kinds` lists the kinds of dtype that `samples` is called for, as NumPy's letters: `b`, `u`, `i`,
  `f` and `c`.

An op's attributes are its keyword-only parameters. They can be bools, numbers, strings, dtypes and
tuples of these. The op is named after the decorated function, without leading and trailing
underscores.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from polytape._base import op as records
from polytape._base.dtypes import DType, Shape, Spec, kind
from polytape._base.errors import DTypeError, ShapeError
from polytape._base.op import Sample, Samples
from polytape._base.registry import registry
from polytape._base.samples import elementwise_samples, random_array, special_values, with_scale
from polytape._base.symbolic.bounds import identical, maximum, minimum
from polytape._base.symbolic.sizes import is_static
from polytape._raw.contract import Code
from polytape._raw.ops import code_op
from polytape._tensor.dispatch import TensorOp as Op
from polytape._tensor.dispatch import apply_promoted, promoted
from polytape._tensor.tensor import Tensor

__all__ = [
    "Op",
    "Sample",
    "Samples",
    "Spec",
    "broadcast_shapes",
    "check_kinds",
    "composite",
    "elementwise",
    "elementwise_samples",
    "host",
    "index_map",
    "is_static",
    "max_size",
    "min_size",
    "random_array",
    "register",
    "registered",
    "shader",
    "special_values",
    "table",
    "template",
]

Rule = Callable[..., Spec | list[Spec]]
Function = Callable[..., Any]
_KIND_NAMES = {"b": "bool", "u": "unsigned", "i": "signed", "f": "floating-point", "c": "complex"}


def register(op: Op) -> Op:
    """Register an op that no plugin provides, so that tapes and conformance find it by name."""
    registry.load_plugins()
    registry.add(op, "")
    return op


def registered() -> list[Op]:
    """Return all registered ops, including the built-in ones."""
    return [op for op in registry.all() if isinstance(op, Op)]


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the shape to which the given shapes broadcast, or raise ShapeError."""
    if all(identical(shape, shapes[0]) for shape in shapes):
        return shapes[0]
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            # The order of the tests keeps a dynamic size of 1 dynamic where it can.
            if identical(size, 1) or (not identical(result[axis], 1) and size == result[axis]):
                continue
            if result[axis] == 1:
                result[axis] = size
            elif size != 1:
                raise ShapeError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)


def min_size(*sizes: int) -> int:
    """Like `min`, but symbolic for dynamic sizes, so that it adds no guard."""
    return minimum(*sizes)


def max_size(*sizes: int) -> int:
    """Like `max`, but symbolic for dynamic sizes, so that it adds no guard."""
    return maximum(*sizes)


def check_kinds(kinds: str, *operands: Spec) -> DType:
    """Return the common dtype of the operands, for use in shape inference.

    Args:
        kinds: The allowed kinds of dtype, as letters from `"buifc"`.
        *operands: The specs to check.

    Raises:
        DTypeError: The dtypes differ, or are not of an allowed kind.
    """
    dtype = operands[0].dtype
    if any(x.dtype != dtype for x in operands):
        raise DTypeError(f"needs one dtype, but got {' and '.join(str(x.dtype) for x in operands)}")
    if kind(dtype) not in kinds:
        raise DTypeError(f"takes {' or '.join(_KIND_NAMES[k] for k in kinds)} tensors, not {dtype}")
    return dtype


def _define(
    function: Function,
    lowering: records.Lowering | None,
    rule: Rule,
    reference: Function,
    samples: Samples | None,
    kinds: str,
    **flags: Any,
) -> Op:
    # Stripping underscores leaves the plain name free for the function that users call.
    op = Op(function.__name__.strip("_"), rule, reference, lowering, samples, kinds, **flags)
    op.__doc__ = function.__doc__
    return op


if TYPE_CHECKING:

    class _SingleResultOp(Op):
        def __call__(self, *args: Any, **kwargs: Any) -> Tensor: ...


def elementwise(
    *,
    reference: Function,
    samples: Samples | None = None,
    kinds: str = "f",
    result: DType | Callable[[DType], DType] | None = None,
    rule: Rule | None = None,
    scale: Function | None = None,
    inline: bool = False,
) -> Callable[[Function], _SingleResultOp]:
    """Define an op by a scalar expression in the kernel language.

    The operands are broadcast and promoted to one dtype. If the op takes only floats, integers are
    converted to float32.

    Args:
        reference: The NumPy implementation.
        samples: The conformance cases, by default `elementwise_samples(arity)`. An op with
            attributes must give its own.
        kinds: The kinds of dtype that the op accepts.
        result: The dtype of the result, or a function that computes it from the operands' dtype. By
            default it is the operands' dtype.
        rule: Custom shape inference, which replaces the default promotion and dtype checks. It is
            the only way to validate the values of attributes.
        scale: A function of the operands that gives the magnitude of the intermediate values, for a
            formula that cancels or amplifies rounding errors. Conformance widens its tolerance
            accordingly. Use `lambda x: 30 * x` for `sin(30 * x)`, or `lambda a, b: abs(a) + abs(b)`
            for `a + 0.3 * (b - a)`.
        inline: Always recompute the result inside its consumers instead of storing it, whatever
            that costs. This suits an op that unpacks compressed data.

    Example:
        >>> from polytape import op
        >>> @op.elementwise(reference=lambda x: x * x * x)
        ... def cube(x):
        ...     return x * x * x
        >>> cube([1.0, 2.0]).tolist()
        [1.0, 8.0]
    """

    def decorate(expression: Function) -> _SingleResultOp:
        arity = inspect.unwrap(expression).__code__.co_argcount

        def default_rule(*operands: Spec, **attrs: Any) -> Spec:
            _check_call(expression, len(operands), tuple(attrs))
            dtype = check_kinds(kinds, *operands)
            shape = broadcast_shapes(*(x.shape for x in operands))
            result_dtype = result(dtype) if callable(result) else result
            return Spec(shape, dtype if result_dtype is None else result_dtype)

        lowering = records.Elementwise(expression, inline)
        cases = samples or elementwise_samples(arity)
        cases = cases if scale is None else with_scale(cases, scale)
        op = _define(expression, lowering, rule or default_rule, reference, cases, kinds)
        if rule is None:
            weak_type = None if set(kinds) & set("bui") else 0.0
            if result is None:
                op.function(lambda *xs, **attrs: apply_promoted(op, xs, attrs, weak_type))
            else:
                op.function(
                    lambda *xs, **attrs: op.apply(*promoted(*xs, at_least=weak_type), **attrs)
                )
        return cast("_SingleResultOp", op)

    return decorate


@functools.lru_cache(maxsize=1024)
def _check_call(expression: Function, operands: int, attrs: tuple[str, ...]) -> None:
    signature = inspect.signature(expression)
    try:
        signature.bind(*range(operands), **dict.fromkeys(attrs))
    except TypeError as error:
        raise DTypeError(str(error)) from None
    for parameter in list(signature.parameters.values())[operands:]:
        is_required = parameter.default is parameter.empty
        if is_required and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            raise DTypeError(f"{parameter.name!r} is an operand, so it must be given by position")


def composite(
    *, rule: Rule, reference: Function, samples: Samples | None = None, kinds: str = "f"
) -> Callable[[Function], Op]:
    """Define an op by a decomposition: a function of tensors that calls other ops.

    The op inherits the gradient of the decomposition. The device-side checks of indexing, sums and
    assignment are left out of its kernels, because its reference does not make them. An index out
    of range is therefore filled or dropped. To raise an error instead, do the indexing in the op's
    `function`.

    Example:
        >>> from polytape import op
        >>> @op.composite(rule=lambda x: x, reference=lambda x: x - x.mean())
        ... def centre(x):
        ...     return x - x.mean()
        >>> centre([1.0, 3.0]).tolist()
        [-1.0, 1.0]
    """
    return lambda f: _define(f, records.Decomposition(f), rule, reference, samples, kinds)


def index_map(
    *, rule: Rule, reference: Function, samples: Samples | None = None, kinds: str = "buifc"
) -> Callable[[Callable[..., Sequence[Any]]], Op]:
    """Define a view by a function `source(index, operand_shape, **attrs)`.

    `index` holds a `kernel.Index` for each axis of the result. The function returns the index of
    the same element in the operand, as a list with one entry for each axis.

    Example:
        >>> from polytape import op
        >>> @op.index_map(rule=lambda x: x, reference=lambda x: x[::-1])
        ... def backward(index, shape):
        ...     return [shape[0] - 1 - index[0], *index[1:]]
        >>> backward([1, 2, 3]).tolist()
        [3, 2, 1]
    """
    return lambda f: _define(f, records.IndexMap(f), rule, reference, samples, kinds)


def template(
    *,
    rule: Rule,
    reference: Function,
    samples: Samples | None = None,
    kinds: str = "f",
    reads: tuple[int, ...] | Callable[..., tuple[int, ...]] = (),
) -> Callable[[Callable[..., Iterable[Any]]], Op]:
    """Define an op by a function `candidates(body, limits)` that returns its own kernels.

    `body` is the graph to compute, and `body.values[v]` is the spec of its value `v`.
    `body.commands[-1]` is the op's command, with `operands`, `attrs` and `results`. Without
    `reads`, the operands are `body.inputs`, in which a tensor that is passed twice appears once.
    The function returns a list of `kernel.Candidate`s.

    Args:
        rule: The shape inference.
        reference: The NumPy implementation.
        samples: The conformance cases.
        kinds: The kinds of dtype that `samples` is called for.
        reads: About how many times the kernels read each element of each operand, or a function
            that computes this from the operands' specs. Giving it enables prologue fusion: views
            and cheap elementwise ops are fused in, so the kernels must read each operand with
            `kernel.Fused(body, memory).at(operand, index)`.
    """
    return lambda f: _define(f, records.Template(f, reads), rule, reference, samples, kinds)


def shader(
    name: str,
    sources: Mapping[str, str],
    *,
    entry: str | None = None,
    threads: int | Sequence[int] | None = None,
    constants: Mapping[str, Any] | None = None,
    **options: Any,
) -> Op:
    """Define an op by a kernel that is written in each backend's own language.

    The operands are bound to the kernel's buffers in order, and the keywords of a call are bound by
    name. `rule`, `grid` and `values` are called with the operands' specs and those keywords.

    Keywords are compile-time constants, and a struct is given as a tuple. A uniform without a
    keyword takes a tensor, and so is a run-time input. In C that needs a pointer. An operand that
    the source may write is copied first. Nothing is fused into a shader, and it has no textures.

    Args:
        name: The name of the op.
        sources: The source text for each backend, by the backend's name.
        entry: The entry point, as for a `Shader`.
        threads: The workgroup size, as for a `Shader`.
        constants: Compile-time constants, as for a `Shader`.
        **options: Any of the following.

    Keyword Args:
        rule (Callable): The shape inference. By default the result has the spec of the first
            operand.
        outputs (str | Sequence[str]): The names of the buffers that hold the results. By default
            these are the last writable ones.
        grid (Callable): Returns the size of the launch. By default there is one thread for each
            element of the result.
        values (Callable): Returns further values to bind by name. Names that a source lacks are
            ignored.
        zeroed (bool): Whether the results start as zeros, which is the default. False saves a
            kernel if the shader writes every element.
        initial (bool): Whether the results start as copies of the last operands, which are then
            bound to no other buffer.
        reference (Callable): The NumPy implementation, for the reference backend and for backends
            without a source. Without it, the op raises there.
        samples (Samples): The conformance cases.
        kinds (str): The kinds of dtype that `samples` is called for.
    """
    if not isinstance(sources, Mapping) or not sources:
        raise DTypeError('the sources must be a dict by backend, such as {"webgpu": text}')
    codes = {key: Code.checked(text, entry, threads, constants) for key, text in sources.items()}
    return code_op(name, codes, **options)


def host(
    *,
    rule: Rule,
    samples: Samples | None = None,
    kinds: str = "f",
    effects: bool = False,
    in_place: bool = False,
) -> Callable[[Function], Op]:
    """Define an op by a function of NumPy arrays, which runs on the host.

    It runs between two compiled segments of a program. Its operands are read-only by default.

    Args:
        rule: The shape inference.
        samples: The conformance cases.
        kinds: The kinds of dtype that `samples` is called for.
        effects: The op has side effects, so it is never removed or reordered. It does not count as
            a fallback, so it also runs on a strict engine.
        in_place: The function may overwrite its operands and return them, but must not keep them.
            They are copies in pinned host memory that the next call reuses, which is the fastest
            round trip to the host.
    """
    return lambda f: _define(f, None, rule, f, samples, kinds, effects=effects, in_place=in_place)


class _TableOp(Op):
    def __call__(self, **attrs: Any) -> Any:
        if not is_static(attrs):
            return self.apply(**attrs)
        (spec,) = self.infer([], attrs)
        return np.asarray(self.reference(**attrs), spec.dtype)


def table(
    *, rule: Rule, cases: Sequence[Mapping[str, Any]], kinds: str = "i"
) -> Callable[[Function], Op]:
    """Define an op without operands, whose result NumPy computes from sizes.

    Use it for indices or weights that depend on a dynamic size. With such a size among its
    attributes, a call returns a tensor, and the host computes it once for each value of the size.
    Otherwise the call returns an array.

    Args:
        rule: The shape inference.
        cases: The attributes of each conformance sample. The suite fills in any `dtype`.
        kinds: The kinds of dtype for those samples.

    Example:
        >>> @pt.op.table(rule=lambda *, size: pt.op.Spec((size,), pt.float32), cases=[{"size": 4}])
        ... def hann(*, size):
        ...     return np.hanning(size)
        >>> taper = pt.jit(lambda x: x * hann(size=x.shape[0]), dynamic={"x": ["samples"]})
        >>> taper(pt.ones(3)).tolist()
        [0.0, 1.0, 0.0]
    """

    def samples(rng: np.random.Generator, dtype: DType) -> Iterator[Sample]:
        for number, attrs in enumerate(cases):
            given = {name: dtype if name == "dtype" else x for name, x in attrs.items()}
            yield Sample(f"case-{number}", (), given, exact=True)

    def define(function: Function) -> Op:
        name = function.__name__.strip("_")
        return _TableOp(name, rule, function, records.Table(), samples, kinds)

    return define
