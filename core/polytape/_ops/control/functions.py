"""`scan`, `cond` and `while_loop`. Under `jit` they record their functions once, as regions.

Outside it they are Python loops and branches, with the same rules for what the functions return.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from polytape._base.dtypes import Spec, as_array, bool_
from polytape._base.errors import ArgumentError, DTypeError, RecordingError, ShapeError
from polytape._base.symbolic.sizes import as_index, hint, is_symbolic
from polytape._base.tree import Tree, flatten, in_order_of, leaf_names, unflatten
from polytape._ops.control.ops import PREDICATE, cond_op, scan_op, while_op
from polytape._ops.creation import engine_of, zeros
from polytape._ops.shape.manipulation import stack, unstack
from polytape._tensor import autograd
from polytape._tensor.context import is_recording, is_unguarded, observer
from polytape._tensor.dispatch import TensorOp, apply, as_tensor
from polytape._tensor.number import Number
from polytape._tensor.regions import RegionRecorder
from polytape._tensor.tensor import PYTHON_NUMBERS, ArrayLike, Tensor, clone


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Loop over the first axis of `xs` with a carried state, and stack what each step returns.

    Under `jit`, `f` is recorded and compiled once, however many steps there are, and the steps run
    without waiting for the host. Gradients pass to `init`, to `xs` and to what `f` closes over.

    Args:
        f: `f(carry, x)` returns `(carry, y)`. The carry keeps its structure, shapes and dtypes.
        init: The first carry. Like `xs` and `y`, it is a tensor, None, or a tuple, list or dict of
            these. A Python number takes the dtype that `f` gives it.
        xs: What to loop over. All of its tensors have the same first axis.
        length: The number of steps. It is needed only if `xs` has no tensor.
        reverse: Go from the last slice to the first. Each `y` is still at the position of its `x`.

    Returns:
        The last carry, and each tensor of `y` stacked along a new first axis.

    Example:
        >>> total, sums = pt.scan(lambda total, x: (total + x, total), 0, pt.arange(5))
        >>> total.item(), sums.tolist()
        (10, [0, 0, 1, 3, 6])
    """
    leaves, xs_tree = _take_apart(xs, "scan: xs")
    carry = _Carry("scan", init, leaves)
    sequences = _beside(carry.tensors, leaves)
    length, trees, f = _length_of(sequences, length), list[Tree](), _checked("scan", "f", f)

    def step(given: list[Tensor]) -> list[Tensor]:
        count = len(carry.tensors)
        result = f(carry.rebuilt(given[:count]), unflatten(xs_tree, iter(given[count:])))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise ArgumentError(f"scan: f must return (carry, y), not {_described(result)}")
        ys, tree = _take_apart(result[1], "scan: y")
        trees[:] = [tree]
        return [*carry.checked(result[0]), *_beside(given, ys)]

    if not is_recording() and length:
        final, ys = _scan_eagerly(step, carry, sequences, length, reverse, trees)
        return carry.rebuilt(final), unflatten(trees[0], iter(ys))
    body = carry.record(step, [Spec(x.shape[1:], x.dtype) for x in sequences])
    count, written = len(carry.tensors), list(body.sources(written=True).values())
    if not is_recording():
        like = next(map(engine_of, [*carry.tensors, *sequences]), None)
        ys = [zeros((0, *y.shape), dtype=y.dtype, device=like) for y in body.output_specs[count:]]
        return carry.rebuilt(list(map(clone, carry.tensors))), unflatten(trees[0], iter(ys))
    attrs = {"scanned": len(sequences), "length": length, "reverse": bool(reverse)}
    results = _loop(scan_op, body, carry.tensors, sequences, attrs)
    return carry.rebuilt(results[:count]), unflatten(
        trees[0], iter(results[count + len(written) :])
    )


def _length_of(sequences: Sequence[Tensor], length: int | None) -> int:
    if any(not x.ndim for x in sequences):
        raise ShapeError("scan: each tensor of xs needs a first axis to loop over")
    if length is None and not sequences:
        raise ArgumentError("scan: give xs or a length")
    try:
        count = sequences[0].shape[0] if length is None else as_index(length)
    except TypeError:
        raise DTypeError(f"scan: the length is an integer, not {length!r}") from None
    if count < 0:
        raise ArgumentError(f"scan: the length cannot be negative, and is {count}")
    for x in sequences:
        if x.shape[0] != count:
            raise ShapeError(
                f"scan: {hint(count)} steps need a first axis of that size, not {hint(x.shape)}"
            )
    return count


def _scan_eagerly(
    step: Callable[[list[Tensor]], list[Tensor]],
    carry: _Carry,
    sequences: Sequence[Tensor],
    length: int,
    reverse: bool,
    trees: list[Tree],
) -> tuple[list[Tensor], list[Tensor]]:
    state, slices = list(map(clone, carry.tensors)), list(map(unstack, sequences))
    steps: list[list[Tensor]] = []
    first = None
    for i in range(length)[:: -1 if reverse else 1]:
        results = step([*state, *(clone(own[i]) for own in slices)])
        state, ys = results[: len(state)], list(map(clone, results[len(state) :]))
        state = list(map(clone, state))
        layout = trees[0], [y.spec for y in ys]
        if layout != (first := first or layout):
            raise ShapeError("scan: y must have the same structure, shapes and dtypes in each step")
        steps.append(ys)
    return state, [stack(ys) for ys in zip(*steps[:: -1 if reverse else 1], strict=True)]


def while_loop(
    cond_fun: Callable[[Any], ArrayLike], body_fun: Callable[[Any], Any], init_val: Any
) -> Any:
    """Replace a value by `body_fun(value)` for as long as `cond_fun(value)` is true.

    Under `jit`, the functions are compiled once, and the host reads the condition after each step.
    No gradient passes through it there: use `scan` for that.

    Args:
        cond_fun: Returns a bool scalar.
        body_fun: Returns the next value, with the same structure, shapes and dtypes.
        init_val: A tensor, or a tuple, list or dict of them. A Python number takes the dtype that
            `body_fun` gives it.

    Example:
        >>> pt.while_loop(lambda x: x < 100, lambda x: x * 3, pt.asarray(1)).item()
        243
    """
    carry = _Carry("while_loop", init_val)
    cond_fun = _checked("while_loop", "cond_fun", cond_fun)
    body_fun = _checked("while_loop", "body_fun", body_fun)

    def condition(tensors: Sequence[Tensor]) -> Tensor:
        found = cond_fun(carry.rebuilt(list(map(clone, tensors))))
        found = _beside(tensors, _take_apart(found, "while_loop: the condition")[0])
        if [x.spec for x in found] != [PREDICATE]:
            given = ", ".join(str(x.spec) for x in found) or "nothing"
            raise DTypeError(f"while_loop: cond_fun must return a bool scalar, not {given}")
        return found[0]

    if not is_recording():
        state = carry.tensors
        while condition(state):
            state = carry.checked(body_fun(carry.rebuilt(list(map(clone, state)))))
        return carry.rebuilt(list(map(clone, state)))

    def step(given: list[Tensor]) -> list[Tensor]:
        state = carry.checked(body_fun(carry.rebuilt(given[1:])))
        return [condition(state), *state]

    body = carry.record(step, before=[PREDICATE])
    results = _loop(while_op, body, [condition(carry.tensors), *carry.tensors], [], {})
    return carry.rebuilt(results[1 : 1 + len(carry.tensors)])


def cond(
    pred: ArrayLike, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any
) -> Any:
    """Return `true_fun(*operands)` if `pred` is true, and else `false_fun(*operands)`.

    Under `jit`, both functions are recorded, and each call runs only one of them, after the host
    has read `pred`. Gradients pass to the operands and to what the functions close over.

    Args:
        pred: A scalar. A number is true unless it is zero.
        true_fun: Returns a tensor, None, or a tuple, list or dict of these.
        false_fun: Returns the same structure, shapes and dtypes.
        operands: The arguments of both.

    Example:
        >>> x = pt.asarray([1.0, -3.0])
        >>> pt.cond(x.sum() > 0, lambda x: x, lambda x: -x, x).tolist()
        [-1.0, 3.0]
    """
    leaves, tree = _take_apart(operands, "cond: the operands")
    recorded = _checked("cond", "true_fun", true_fun), _checked("cond", "false_fun", false_fun)
    is_known = type(pred) in PYTHON_NUMBERS
    predicate, *tensors = _beside([], [pred, *leaves])
    if predicate.ndim:
        raise ShapeError(f"cond: pred must be a scalar, not {predicate.spec}")
    trees: list[Tree] = []

    def branch(function: Callable[..., Any]) -> Callable[[list[Tensor]], list[Tensor]]:
        def run(given: list[Tensor]) -> list[Tensor]:
            result = function(*unflatten(tree, iter(given)))
            result = in_order_of(trees[0], result) if trees else result
            results, result_tree = _take_apart(result, "cond: the result")
            trees.append(result_tree)
            return _beside([predicate], results)

        return run

    if is_known or not is_recording():
        chosen = true_fun if (pred if is_known else predicate) else false_fun
        results = branch(chosen)(list(map(clone, tensors)))
        return unflatten(trees[0], map(clone, results))
    bodies = {"if_true": RegionRecorder("cond"), "if_false": RegionRecorder("cond")}
    for body, function in zip(bodies.values(), recorded, strict=True):
        body.run(branch(function), [x.spec for x in tensors])
    _check_same(
        "cond: false_fun must return what true_fun does",
        *((tree, body.output_specs) for tree, body in zip(trees, bodies.values(), strict=True)),
    )
    written = {k: x for body in bodies.values() for k, x in body.sources(written=True).items()}
    read = {k: x for body in bodies.values() for k, x in body.sources(written=False).items()}
    outer = list((written | read).values())
    regions = {
        name: body.region(
            [*body.arguments, *map(body.value_for, outer)],
            [*body.outputs, *(body.value_for(x, final=True) for x in written.values())],
        )
        for name, body in bodies.items()
    }
    count, given = len(bodies["if_true"].outputs), [predicate.astype(bool_), *tensors, *outer]
    results = apply(cond_op, given, regions) if count or written else []
    certain = (
        [v in body.reached - body.optional for v in (*body.arguments, *map(body.value_for, outer))]
        for body in bodies.values()
    )
    _mark_optional(results, [False, *(not all(x) for x in zip(*certain, strict=True))])
    _finish(list(bodies.values()), results, list(written.values()), count)
    return unflatten(trees[0], iter(results[:count]))


def _loop(
    op: TensorOp, body: RegionRecorder, carries: list[Tensor], scanned: list[Tensor], attrs: Any
) -> list[Tensor]:
    """Record a loop. The outer tensors that its body writes become further carries."""
    written, read = (list(body.sources(written=x).values()) for x in (True, False))
    count, arguments = len(carries), body.arguments
    inputs = [*arguments[:count], *map(body.value_for, written), *arguments[count:]]
    finals = [body.value_for(x, final=True) for x in written]
    outputs = [*body.outputs[:count], *finals, *body.outputs[count:]]
    inputs += map(body.value_for, read)
    region = body.region(inputs, outputs)
    attrs = {"body": region, "carries": count + len(written), **attrs}
    results = apply(op, [*carries, *written, *scanned, *read], attrs) if outputs else []
    _mark_optional(results, [value in body.optional for value in inputs])
    _finish([body], results, written, count)
    return results


def _mark_optional(results: Sequence[Tensor], is_optional: Sequence[bool]) -> None:
    for result in results:
        if result.grad_node and result.grad_node is not autograd.FIRST_ORDER:
            result.grad_node[0].optional = {i for i, x in enumerate(is_optional) if x}


def _checked(name: str, parameter: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Under `jit`, make the function raise if it changes Python state."""
    if not callable(function):
        raise ArgumentError(f"{name}: {parameter} must be a function, not {_described(function)}")
    if (recording := observer()) is None or is_unguarded.get():
        return function

    def checked(*arguments: Any) -> Any:
        find_change = recording.watch(function)
        result = function(*arguments)
        if label := find_change():
            raise RecordingError(
                f"{name}: the function changes {label}, but under jit its Python code runs once, "
                "however often the function does. Return that value, or keep it in the carry or "
                "in a tensor"
            )
        return result

    return checked


def _finish(
    bodies: list[RegionRecorder], results: list[Tensor], written: list[Tensor], first: int
) -> None:
    if any(body.is_first_order for body in bodies):
        for result in results:
            result.set_grad_node(result.grad_node and autograd.FIRST_ORDER)
    for target, value in zip(written, results[first:], strict=False):
        target.assign(value)
    for body in bodies:
        body.finish_outside()


class _Carry:
    """The state that a loop carries. `tensors` is its first value."""

    def __init__(self, name: str, init: Any, others: Sequence[Any] = ()) -> None:
        leaves, self._tree = _take_apart(init, f"{name}: the carry")
        self._name, self.tensors = name, _beside(others, leaves)
        self._weak = {i: x for i, x in enumerate(leaves) if _is_weak(x)}
        self._has_changed = False

    def rebuilt(self, tensors: Sequence[Tensor]) -> Any:
        return unflatten(self._tree, iter(tensors))

    def checked(self, carry: Any) -> list[Tensor]:
        """Return the tensors of the next carry. A Python number in the first one gets its dtype."""
        leaves, tree = _take_apart(in_order_of(self._tree, carry), f"{self._name}: the carry")
        tensors = _beside(self.tensors, leaves)
        for i, (first, x) in enumerate(zip(self.tensors, tensors, strict=False)):
            if x.dtype == first.dtype:
                continue
            if _is_weak(leaves[i]) and _kind_fits(x, first):
                tensors[i] = _converted(leaves[i], x, first)
            elif i in self._weak and _kind_fits(first, x):
                self.tensors[i], self._has_changed = _converted(self._weak.pop(i), first, x), True
        expected = self._tree, [x.spec for x in self.tensors]
        what = f"{self._name}: the carry must stay as it is"
        _check_same(what, expected, (tree, [x.spec for x in tensors]))
        return tensors

    def record(
        self,
        step: Callable[[list[Tensor]], list[Tensor]],
        after: Sequence[Spec] = (),
        *,
        before: Sequence[Spec] = (),
    ) -> RegionRecorder:
        """Record a step whose arguments have the carry between these others."""
        while True:
            first, body = list(self.tensors), RegionRecorder(self._name)
            weak, self._has_changed = dict(self._weak), False
            body.run(step, [*before, *(x.spec for x in first), *after])
            if not self._has_changed:
                return body
            for i in weak.keys() - self._weak.keys():  # They were converted inside the region.
                self.tensors[i] = _converted(weak[i], first[i], self.tensors[i])


def _beside(others: Sequence[Any], values: Sequence[Any]) -> list[Tensor]:
    """Convert values to tensors. Host data goes to the engine of any tensor among them all."""
    tensors = (x for x in (*values, *others) if isinstance(x, Tensor) and type(x) is not Number)
    owner = None if is_recording() else next((x.impl.executor for x in tensors), None)
    return [as_tensor(x, owner) for x in values]


def _is_weak(x: Any) -> bool:
    return type(x) in (*PYTHON_NUMBERS, Number) or is_symbolic(x)


def _kind_fits(x: Tensor, like: Tensor) -> bool:
    kinds = ["b", "ui", "fV", "c"]
    own, other = (next(i for i, k in enumerate(kinds) if y.dtype.kind in k) for y in (x, like))
    return own <= other


def _converted(number: Any, tensor: Tensor, like: Tensor) -> Tensor:
    """Return a Python number, which is also given as a tensor, in another tensor's dtype."""
    if type(number) in PYTHON_NUMBERS:
        return _beside([tensor], [as_array(number, like.dtype)])[0]
    return (number if type(number) is Number else tensor).astype(like.dtype)


def _take_apart(nested: Any, what: str) -> tuple[list[Any], Tree]:
    def is_leaf(x: Any) -> bool:
        is_container = isinstance(x, tuple | list | dict) or hasattr(type(x), "tree_flatten")
        if x is None or is_container:
            return False
        if type(x) not in PYTHON_NUMBERS and not hasattr(type(x), "__array__"):
            raise DTypeError(
                f"{what} is made of tensors, arrays, numbers and None, not of {_described(x)}"
            )
        return True

    leaves: list[Any] = []
    return leaves, flatten(nested, is_leaf, leaves)


def _described(x: Any) -> str:
    return f"a {type(x).__name__}" + (f" of {len(x)}" if isinstance(x, tuple | list) else "")


def _check_same(
    what: str, expected: tuple[Tree, Sequence[Spec]], found: tuple[Tree, Sequence[Spec]]
) -> None:
    if expected[0] != found[0]:
        before, after = (unflatten(tree, map(str, specs)) for tree, specs in (expected, found))
        raise ArgumentError(f"{what}, which is {before!r:.200}, and got {after!r:.200}")
    names = [*leaf_names(expected[0], "it"), *["it"] * len(expected[1])]
    for name, x, y in zip(names, expected[1], found[1], strict=False):
        if x != y:
            error = DTypeError if x.dtype != y.dtype else ShapeError
            raise error(f"{what}, but {name.replace('it.', 'its item ', 1)} is {y} in place of {x}")
