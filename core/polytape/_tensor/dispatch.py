"""Applies an op to tensors: checks it, hands it to the executor, and notes its history."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard, TypeVar

import numpy as np

from polytape._base.dtypes import DType, Spec, as_array, common, is_half, kind, promote_scalar
from polytape._base.op import Attrs, IndexMap, Op
from polytape._base.tracing import without_tracing
from polytape._tensor import autograd, context, lost_writes
from polytape._tensor.methods import PYTHON_NUMBERS
from polytape._tensor.number import Number, unboxed_numbers
from polytape._tensor.tensor import ArrayLike, Tensor, check_list
from polytape._tensor.vjp import OpVjp

F = TypeVar("F", bound=Callable[..., Any])
Operand = Tensor | np.ndarray
_VIEWS = frozenset({"unstack", "real", "imag"})  # With the index maps, NumPy's give views.
_STEPS = frozenset({"sign", "floor", "ceil", "round", "trunc"})  # Their gradient is zero.


class TensorOp(Op):
    """An op that can be called on tensors. The decorators of `polytape.op` make these."""

    _function: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._function or self.apply)(*args, **kwargs)

    def apply(self, *operands: ArrayLike, **attrs: Any) -> Any:
        """One command, with exactly these operands and attributes."""
        results = apply(self, _as_operands(operands), attrs)
        return results[0] if len(results) == 1 else tuple(results)

    def function(self, function: F) -> F:
        """Decorates what users call: it turns their arguments into a call of `apply`."""
        self._function = function
        return function

    def gradient(self, rule: F) -> F:
        """Decorates `rule(grad, *operands, **attrs)`, which gives a gradient for each operand.

        Each may be None, or a function of no arguments that is called only if it is needed.
        Broadcasting is undone afterwards. A rule with a keyword `result` gets the op's result.
        For a complex op it is `grad` times the derivative: nothing is conjugated.
        """
        self.gradient_rule = rule
        return rule


def as_operand(given: ArrayLike) -> Operand:
    """Host data stays on the host until it is known which engine needs it."""
    return given if isinstance(given, Tensor) else host_array(given)


def _all_tensors(given: Sequence[object]) -> TypeGuard[Sequence[Tensor]]:
    for x in given:  # noqa: SIM110  (a generator takes three times as long)
        if not isinstance(x, Tensor):
            return False
    return True


def _as_operands(given: Sequence[ArrayLike]) -> Sequence[Operand]:
    return given if _all_tensors(given) else [as_operand(x) for x in given]


def host_array(given: ArrayLike, dtype: DType | None = None) -> np.ndarray:
    if check_list(given):
        given = unboxed_numbers(given)
    return as_array(given, dtype)


def as_tensor(given: ArrayLike, owner: context.Executor | None = None) -> Tensor:
    if isinstance(given, Tensor):
        return given.astype(given.dtype) if type(given) is Number else given
    array = host_array(given)
    return Tensor(_spec(array), (owner or context.executor())._upload(array))


def together(*operands: ArrayLike) -> list[Tensor]:
    """Tensors all, with host data put on the engine of the others."""
    if context.recording.get() is None and _all_tensors(operands):
        return list(operands)
    owner = next((x._live()._data.executor for x in operands if isinstance(x, Tensor)), None)
    return [as_tensor(x, owner) for x in operands]


def promoted(*operands: ArrayLike, at_least: Any = None) -> list[Operand]:
    """The operands in their common dtype. `at_least` is a Python number that takes part."""
    if (plain := _in_one_dtype(operands, at_least)) is not None:
        return plain
    found: list[Any] = [x if type(x) in PYTHON_NUMBERS else as_operand(x) for x in operands]
    weak: list[Any] = [x.value if type(x) is Number else x for x in (*found, at_least)]
    dtypes = [x.dtype for x in weak[:-1] if type(x) not in PYTHON_NUMBERS]
    dtype = common(dtypes, [x for x in weak if type(x) in PYTHON_NUMBERS])
    return [
        (x if x.dtype == dtype and type(x) is not Number else x.astype(dtype))
        if isinstance(x, Tensor)
        else as_array(x, dtype)
        for x in found
    ]


def _in_one_dtype(operands: Sequence[ArrayLike], at_least: Any) -> list[Operand] | None:
    """The short way for the usual case: tensors of one dtype, and numbers which that can hold."""
    dtype, numbers = None, False
    for x in operands:
        if not isinstance(x, Tensor):
            numbers = True
        elif type(x) is Number:
            return None
        elif dtype is None:
            dtype = x.spec.dtype
        elif x.spec.dtype is not dtype:
            return None
    if dtype is None or not (at_least is None or (dtype.kind == "f" and type(at_least) is float)):
        return None
    found: list[Any] = list(operands)
    if numbers:
        for position, x in enumerate(found):
            if type(x) is float or type(x) is int:
                # The two zeros are equal, and only their text tells them apart.
                if (number := _number(x, dtype, x or repr(x))) is None:
                    return None
                found[position] = number
            elif not isinstance(x, Tensor):
                return None
    return found


@functools.lru_cache(maxsize=256, typed=True)
def _number(x: float, dtype: DType, _key: object) -> np.ndarray | None:
    """None if it changes the dtype, or is rounded to a half."""
    if promote_scalar(dtype, x) != dtype:
        return None
    array = as_array(x, dtype)
    array.flags.writeable = False
    return None if is_half(dtype) and array.item() != x else array


def apply_promoted(op: TensorOp, operands: Sequence[ArrayLike], attrs: Attrs, at_least: Any) -> Any:
    """An op on its promoted operands. A Python number that a half cannot hold stays float32."""
    if (plain := _in_one_dtype(operands, at_least)) is not None:
        return apply(op, plain, attrs)[0]
    found = promoted(*operands, at_least=at_least)
    pairs = zip(operands, found, strict=True)
    if not is_half(found[0].dtype) or all(
        type(x) is not Number and x == y.item() for x, y in pairs if type(x) in (int, float, Number)
    ):
        return op.apply(*found, **attrs)
    wide = promoted(*operands, np.float32(0))[:-1]
    return op.apply(*wide, **attrs).astype(found[0].dtype)


def apply(op: Op, operands: Sequence[Operand], attrs: Attrs) -> list[Tensor]:
    results, tracked = None, False
    if (recorder := context.recording.get()) is None:
        executor = None
        for x in operands:
            if isinstance(x, Tensor):
                executor = x._data.executor
                if x._is_target or x._history:
                    tracked = True
        if executor is not None:
            results = executor._repeat(op, operands, attrs)
    if recorder is not None and recorder.observer is not None:
        results = without_tracing(_apply_checked, op, operands, attrs)
    elif not results:
        results = _apply_checked(op, operands, attrs)
    elif tracked and context.grad_enabled.get():
        _track_op(op, operands, attrs, results)
    if (type(op.lowering) is IndexMap or op.name in _VIEWS) and isinstance(operands[0], Tensor):
        for result in results:
            lost_writes.derived(result, operands[0])
    return results


def _apply_checked(op: Op, operands: Sequence[Operand], attrs: Attrs) -> list[Tensor]:
    if any(type(x) in (Number, tuple) for x in attrs.values()):
        attrs = unboxed_numbers(dict(attrs))
    specs = op.infer([_spec(x) for x in operands], attrs)
    operands = [x._live() if isinstance(x, Tensor) else x for x in operands]
    tensors = [x for x in operands if isinstance(x, Tensor)]
    executor = tensors[0]._data.executor if tensors else context.executor()
    found = executor._apply(op, operands, attrs, specs)
    results = [Tensor(spec, data) for spec, data in zip(specs, found, strict=True)]
    if context.grad_enabled.get() and any(x._edge() is not None for x in tensors):
        _track_op(op, operands, attrs, results)
    return results


def _track_op(op: Op, operands: Sequence[Operand], attrs: Attrs, results: list[Tensor]) -> None:
    track(results, operands, OpVjp(op, operands, attrs, results))
    if op.name in _STEPS and results[0]._history is autograd.FIRST_ORDER:
        results[0]._origin = None


def track(
    results: Sequence[Tensor], operands: Sequence[Operand], vjp: autograd.Vjp
) -> autograd.Node:
    """Note that the results came from the operands, and how gradients go back."""
    edges = [x._edge() if isinstance(x, Tensor) else None for x in operands]
    node = autograd.Node(vjp, edges, len(results))
    first_order = any(edge is autograd.FIRST_ORDER for edge in edges) and all(
        edge is None or edge is autograd.FIRST_ORDER for edge in edges
    )
    for position, result in enumerate(results):
        if kind(result.dtype) in "fc":
            result._origin = autograd.FIRST_ORDER if first_order else (node, position)
    return node


def _spec(x: Operand) -> Spec:
    return x.spec if isinstance(x, Tensor) else Spec(x.shape, x.dtype)
