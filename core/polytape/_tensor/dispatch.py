"""Op dispatch: infers the results, calls the executor, and extends the autograd graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard, TypeVar

import numpy as np

from polytape._base.dtypes import DType, Spec, as_array, common, is_half, kind, promote_scalar
from polytape._base.op import Attrs, IndexMap, Op
from polytape._base.registry import registry
from polytape._base.symbolic.guards import scope
from polytape._base.symbolic.sizes import hint, is_symbolic
from polytape._base.tracing import without_tracing
from polytape._tensor import autograd, context, lost_writes
from polytape._tensor.number import Number, unboxed_numbers
from polytape._tensor.tensor import PYTHON_NUMBERS, ArrayLike, Tensor, call, check_list
from polytape._tensor.vjp import OpVjp

F = TypeVar("F", bound=Callable[..., Any])
Operand = Tensor | np.ndarray
# Like the index maps, these return views in NumPy.
_VIEW_OPS = frozenset({"unstack", "real", "imag"})
_STEP_FUNCTIONS = frozenset({"sign", "floor", "ceil", "round", "trunc"})  # Their gradient is zero.


class TensorOp(Op):
    """An op that can be called on tensors. The decorators of `polytape.op` create these."""

    _function: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._function or self.apply)(*args, **kwargs)

    def apply(self, *operands: ArrayLike, **attrs: Any) -> Any:
        """Run or record one command with exactly these operands and attributes."""
        results = apply(self, _as_operands(operands), attrs)
        return results[0] if len(results) == 1 else tuple(results)

    def function(self, function: F) -> F:
        """Decorate the user-facing function, which converts its arguments and calls `apply`."""
        self._function = function
        return function

    def gradient(self, rule: F) -> F:
        """Decorate the op's VJP, `rule(grad, *operands, **attrs)`.

        The VJP returns one gradient for each operand. A gradient may be None, or a function without
        arguments that is called only if the gradient is needed. Gradients are summed over broadcast
        axes afterwards. A VJP that has a parameter called `result` also receives the op's result.
        For a complex op, return `grad` times the derivative, without conjugating.
        """
        # The record is frozen, but a decorator can only attach the VJP after the op exists.
        object.__setattr__(self, "gradient_rule", rule)
        return rule


def as_operand(given: ArrayLike) -> Operand:
    """Return a tensor or a host array. Host data is uploaded only once its engine is known."""
    if isinstance(given, Tensor):
        return given
    return sizes_as_tensor(given) if holds_sizes(given) else host_array(given)


def holds_sizes(given: object) -> bool:
    """Return whether host data is a dynamic size, or a flat list of Python numbers with one."""
    if type(given) not in (list, tuple) or context.recording.get() is None:
        return is_symbolic(given)
    items: Any = given
    return any(map(is_symbolic, items)) and all(type(hint(x)) in PYTHON_NUMBERS for x in items)


def sizes_as_tensor(given: Any, dtype: DType | None = None) -> Tensor:
    """Convert what `holds_sizes`, to the dtype that plain numbers would get."""
    if context.recording.get() is None:  # It has escaped from a recording, and is its example.
        return as_tensor(as_array(given, dtype))
    dtype = as_array(hint(given)).dtype if dtype is None else dtype
    if is_symbolic(given):
        if kind(dtype) in "ui" and isinstance(given, float):
            given = int(given)
        return apply(registry["size_value"], [], {"value": given, "dtype": dtype})[0]
    items = (sizes_as_tensor(x, dtype) if is_symbolic(x) else as_array(x, dtype) for x in given)
    return call("concat", [x.reshape(1) for x in items])


def _all_tensors(given: Sequence[object]) -> TypeGuard[Sequence[Tensor]]:
    for x in given:  # noqa: SIM110  (a generator takes three times as long)
        if not isinstance(x, Tensor):
            return False
    return True


def _as_operands(given: Sequence[ArrayLike]) -> Sequence[Operand]:
    return given if _all_tensors(given) else [as_operand(x) for x in given]


def host_array(given: ArrayLike, dtype: DType | None = None) -> np.ndarray:
    """Convert host data to an array, replacing any `Number` in a list by its value."""
    if check_list(given):
        given = unboxed_numbers(given)
    return as_array(given, dtype)


def as_tensor(given: ArrayLike, owner: context.Executor | None = None) -> Tensor:
    """Convert a value to a tensor. Host data goes to `owner`, or else to the current executor."""
    if isinstance(given, Tensor):
        return given.astype(given.dtype) if type(given) is Number else given
    if holds_sizes(given):
        return sizes_as_tensor(given)
    array = host_array(given)
    return Tensor(_spec(array), (owner or context.executor()).upload(array))


def as_tensors(*operands: ArrayLike) -> list[Tensor]:
    """Convert all operands to tensors, uploading host data to the engine of the first tensor."""
    if context.recording.get() is None and _all_tensors(operands):
        return list(operands)
    owner = next((x.traced().impl.executor for x in operands if isinstance(x, Tensor)), None)
    return [as_tensor(x, owner) for x in operands]


def promoted(*operands: ArrayLike, at_least: Any = None) -> list[Operand]:
    """Cast the operands to their common dtype. The Python number `at_least` is promoted too."""
    if (fast := _promote_fast(operands, at_least)) is not None:
        return fast
    found: list[Any] = [
        x if type(x) in PYTHON_NUMBERS or is_symbolic(x) else as_operand(x) for x in operands
    ]
    weak: list[Any] = [
        x.value if type(x) is Number else x.example if is_symbolic(x) else x
        for x in (*found, at_least)
    ]
    dtypes = [x.dtype for x in weak[:-1] if type(x) not in PYTHON_NUMBERS]
    dtype = common(dtypes, [x for x in weak if type(x) in PYTHON_NUMBERS])
    return [_converted(x, dtype) for x in found]


def _converted(x: Any, dtype: DType) -> Operand:
    if isinstance(x, Tensor):
        return x if x.dtype == dtype and type(x) is not Number else x.astype(dtype)
    return sizes_as_tensor(x, dtype) if is_symbolic(x) else as_array(x, dtype)


def _promote_fast(operands: Sequence[ArrayLike], at_least: Any) -> list[Operand] | None:
    """Promote tensors of one dtype and Python numbers that fit it. Return None for other cases."""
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
                # 0.0 and -0.0 compare equal, so the cache tells them apart by their repr.
                if (number := _scalar_array(x, dtype, x or repr(x))) is None:
                    return None
                found[position] = number
            elif not isinstance(x, Tensor):
                return None
    return found


@functools.lru_cache(maxsize=256, typed=True)
def _scalar_array(x: float, dtype: DType, _key: object) -> np.ndarray | None:
    """Return `x` as an array, or None if it would widen `dtype` or round to half precision."""
    if promote_scalar(dtype, x) != dtype:
        return None
    array = as_array(x, dtype)
    array.flags.writeable = False
    return None if is_half(dtype) and array.item() != x else array


def apply_promoted(op: TensorOp, operands: Sequence[ArrayLike], attrs: Attrs, at_least: Any) -> Any:
    """Apply an op to its promoted operands.

    If they are half-precision and a Python number is not exact in that dtype, the op is computed in
    float32 and only its result is rounded.
    """
    if (fast := _promote_fast(operands, at_least)) is not None:
        return apply(op, fast, attrs)[0]
    found = promoted(*operands, at_least=at_least)
    if not is_half(found[0].dtype) or all(map(_is_exact, operands, found)):
        return op.apply(*found, **attrs)
    wide = promoted(*operands, np.float32(0))[:-1]
    return op.apply(*wide, **attrs).astype(found[0].dtype)


def _is_exact(given: ArrayLike, converted: Operand) -> bool:
    if type(given) is Number or is_symbolic(given):
        return False
    return type(given) not in (int, float) or given == converted.item()


def apply(op: Op, operands: Sequence[Operand], attrs: Attrs) -> list[Tensor]:
    """Run or record an op. This is the hot path of eager execution."""
    results, tracked = None, False
    if (recorder := context.recording.get()) is None:
        executor = None
        for x in operands:
            if isinstance(x, Tensor):
                executor = x.impl.executor
                if x.is_grad_leaf or x.grad_node:
                    tracked = True
        if executor is not None:
            results = executor.apply_cached(op, operands, attrs)
    if recorder is not None and recorder.observer is not None:
        results = without_tracing(_apply_checked, op, operands, attrs)
    elif not results:
        results = _apply_checked(op, operands, attrs)
    elif tracked and context.grad_enabled.get():
        _track_op(op, operands, attrs, results)
    if (type(op.lowering) is IndexMap or op.name in _VIEW_OPS) and isinstance(operands[0], Tensor):
        for result in results:
            lost_writes.mark_view(result, operands[0])
    return results


def _apply_checked(op: Op, operands: Sequence[Operand], attrs: Attrs) -> list[Tensor]:
    if any(type(x) in (Number, tuple) for x in attrs.values()):
        attrs = unboxed_numbers(dict(attrs))
    types, guards = [_spec(x) for x in operands], scope.get()
    specs = op.infer(types, attrs) if guards is None else guards.infer(op.infer, types, attrs)
    operands = [x.traced() if isinstance(x, Tensor) else x for x in operands]
    tensors = [x for x in operands if isinstance(x, Tensor)]
    executor = tensors[0].impl.executor if tensors else context.executor()
    found = executor.apply(op, operands, attrs, specs)
    results = [Tensor(spec, data) for spec, data in zip(specs, found, strict=True)]
    if context.grad_enabled.get() and any(x.grad_edge() is not None for x in tensors):
        _track_op(op, operands, attrs, results)
    return results


def _track_op(op: Op, operands: Sequence[Operand], attrs: Attrs, results: list[Tensor]) -> None:
    track(results, operands, OpVjp(op, operands, attrs, results))
    if op.name in _STEP_FUNCTIONS and results[0].grad_node is autograd.FIRST_ORDER:
        results[0].set_grad_node(None)


def track(
    results: Sequence[Tensor], operands: Sequence[Operand], vjp: autograd.Vjp
) -> autograd.Node:
    """Add an autograd node that leads from the results back to the operands through `vjp`."""
    edges = [x.grad_edge() if isinstance(x, Tensor) else None for x in operands]
    node = autograd.Node(vjp, edges, len(results))
    first_order = any(edge is autograd.FIRST_ORDER for edge in edges) and all(
        edge is None or edge is autograd.FIRST_ORDER for edge in edges
    )
    for position, result in enumerate(results):
        if kind(result.dtype) in "fc":
            result.set_grad_node(autograd.FIRST_ORDER if first_order else (node, position))
    return node


def _spec(x: Operand) -> Spec:
    return x.spec if isinstance(x, Tensor) else Spec(x.shape, x.dtype)
