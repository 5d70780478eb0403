"""Defining ops. Each decorator makes a callable record; see `docs/writing-an-op.md`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from polytape._base import op as records
from polytape._base.dtypes import DType, Shape, Spec, kind
from polytape._base.errors import DTypeError, ShapeError
from polytape._base.op import Sample, Samples
from polytape._base.registry import registry
from polytape._base.samples import elementwise_samples, random_array, special_values, with_scale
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
    "random_array",
    "register",
    "registered",
    "shader",
    "special_values",
    "template",
]

Rule = Callable[..., Spec | list[Spec]]
Function = Callable[..., Any]
_KIND_NAMES = {"b": "bool", "u": "unsigned", "i": "signed", "f": "floating-point", "c": "complex"}


def register(op: Op) -> Op:
    """Make an op that came from no plugin known by name, to tapes and to conformance."""
    registry.load_plugins()
    registry.add(op, "")
    return op


def registered() -> list[Op]:
    """All the ops that are known by name."""
    return [op for op in registry.all() if isinstance(op, Op)]


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that these broadcast to, or a ShapeError."""
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def check_kinds(kinds: str, *operands: Spec) -> DType:
    """The operands' one dtype, or a DTypeError unless its kind is among the letters of `buifc`."""
    dtype = operands[0].dtype
    if any(x.dtype != dtype for x in operands):
        raise DTypeError(f"needs one dtype, and got {' and '.join(str(x.dtype) for x in operands)}")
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
    # An underscore at either end frees the plain name for the function that users call.
    op = Op(function.__name__.strip("_"), rule, reference, lowering, samples, kinds, **flags)
    op.__doc__ = function.__doc__
    return op


if TYPE_CHECKING:

    class _OfOneResult(Op):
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
) -> Callable[[Function], _OfOneResult]:
    """Decorates an expression over kernel scalars; keyword-only parameters are attributes.

    Operands are broadcast and promoted, and integers become float32 for an op of floats only.
    `result` is the result's dtype, or gives it for the operands', if the two differ. A `rule` of
    its own lifts all this. `scale` is for a formula that cancels or magnifies: from the operands,
    it gives the size of the intermediate values, whose rounding conformance then allows for.
    An `inline` op unpacks something: its readers compute it anew, whatever that costs.
    """

    def decorate(expression: Function) -> _OfOneResult:
        arity = inspect.unwrap(expression).__code__.co_argcount

        def usual_rule(*operands: Spec, **attrs: Any) -> Spec:
            _check_call(expression, len(operands), tuple(attrs))
            dtype = check_kinds(kinds, *operands)
            shape = broadcast_shapes(*(x.shape for x in operands))
            given = result(dtype) if callable(result) else result
            return Spec(shape, dtype if given is None else given)

        lowering = records.Elementwise(expression, inline)
        chosen = samples or elementwise_samples(arity)
        chosen = chosen if scale is None else with_scale(chosen, scale)
        op = _define(expression, lowering, rule or usual_rule, reference, chosen, kinds)
        if rule is None:
            least = None if set(kinds) & set("bui") else 0.0
            if result is None:
                op.function(lambda *xs, **attrs: apply_promoted(op, xs, attrs, least))
            else:
                op.function(lambda *xs, **attrs: op.apply(*promoted(*xs, at_least=least), **attrs))
        return cast("_OfOneResult", op)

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
            raise DTypeError(f"{parameter.name!r} is an operand, and is given by position")


def composite(
    *, rule: Rule, reference: Function, samples: Samples | None = None, kinds: str = "f"
) -> Callable[[Function], Op]:
    """Decorates a function of tensors in terms of other ops, whose gradient it inherits."""
    return lambda f: _define(f, records.Decomposition(f), rule, reference, samples, kinds)


def index_map(
    *, rule: Rule, reference: Function, samples: Samples | None = None, kinds: str = "buifc"
) -> Callable[[Callable[..., Sequence[Any]]], Op]:
    """Decorates `source(index, operand_shape, **attrs)`: where a result's element comes from."""
    return lambda f: _define(f, records.IndexMap(f), rule, reference, samples, kinds)


def template(
    *,
    rule: Rule,
    reference: Function,
    samples: Samples | None = None,
    kinds: str = "f",
    reads: tuple[int, ...] | Callable[..., tuple[int, ...]] = (),
) -> Callable[[Callable[..., Iterable[Any]]], Op]:
    """Decorates `candidates(body, limits)`, which gives an op's own kernels.

    `reads` says about how often they need an element of each operand, or gives that for the
    operands' specs. With it, views and cheap maps are fused in, so the kernels must get the
    operands through `kernel.Fused`.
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
    """An op that runs a kernel in each backend's own language, given by the backend's name.

    `entry`, `threads` and `constants` are as for a `Shader`. Operands go to the buffers in order,
    and results to those named in `outputs`, or else to the last writable ones. Keywords of a call
    are bound by name, with whatever `values` gives. That, `rule` and `grid` take the operands'
    specs and the keywords. By default the result is like the first operand, and there is a thread
    for each of its elements. Results start as zeros unless `zeroed` is false, or with `initial` as
    the last operands. `reference`, `samples` and `kinds` are as for any op.
    """
    if not isinstance(sources, Mapping) or not sources:
        raise DTypeError('the sources are a dict by backend, such as {"webgpu": text}')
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
    """Decorates a function of NumPy arrays, which runs on the host between device replays.

    With `effects` it is never dropped or reordered, and is no fallback even to a strict engine.
    With `in_place` it may overwrite its operands and return them, but not keep them: they are
    copies in the host memory that the device reaches fastest, which the next call uses again.
    """
    return lambda f: _define(f, None, rule, f, samples, kinds, effects=effects, in_place=in_place)
