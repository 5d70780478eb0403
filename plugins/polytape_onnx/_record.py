"""Records a graph onto a tape, folding shape arithmetic and small constants on the way."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import starmap
from typing import Any

import numpy as np

import polytape as pt
from polytape.op import is_static
from polytape.plugin import recorded_as
from polytape_onnx._control import record_if, record_loop, record_scan
from polytape_onnx._errors import ModelError, error_context
from polytape_onnx._functions import expand
from polytape_onnx._graph import Branch, Call, Convert, Expand, Graph, Loop, Node, Scan
from polytape_onnx._limits import Budget, check_unroll
from polytape_onnx._registry import DATA_ROLES, Ints, Role, Scalar
from polytape_onnx._sizes import fold_sizes
from polytape_onnx._values import MAX_FOLDED_ELEMENTS, ConstantFold, Item, Value, single

_CONVERTER_ERRORS = ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError
_Scope = ChainMap[str, Item | None]


def _integer(number: Any) -> int:
    return int(number) if is_static(number) else number


def _scalar(value: Value) -> Scalar:
    if value.spec.size != 1:
        raise ValueError(f"it needs one number, not {value.spec}")
    return Scalar(value.numbers()[0], value.spec.dtype)


def _as_integers(value: Value) -> Value:
    """Truncate run-time floats, which OneHot allows for its depth."""
    if value.constant or value.spec.dtype.kind in "bui":
        return value
    return Value(value.recorded().astype(pt.int32))


def _ints(value: Value) -> Ints:
    check_unroll(value.spec.size, "sizes or axes")
    return tuple(map(_integer, _as_integers(value).numbers()))


_RECORDED: dict[Role, Callable[[Value], Any]] = {
    Role.TENSOR: Value.recorded,
    Role.OPERAND: Value.operand,
    Role.SPEC: lambda value: value.spec,
    Role.INTS: _ints,
    Role.INT: lambda value: _integer(_scalar(_as_integers(value)).number),
    Role.SCALAR: _scalar,
    Role.ARRAY: Value.known,
    Role.ITEM: lambda value: value,
}
_FOLDED = _RECORDED | {
    Role.TENSOR: lambda value: pt.asarray(value.known()),
    Role.OPERAND: Value.known,
    Role.SCALAR: lambda value: Scalar(value.known().item(), value.spec.dtype),
    Role.INTS: lambda value: tuple(map(int, value.known().ravel())),
    Role.INT: lambda value: int(value.known().item()),
}


def record(
    graph: Graph,
    inputs: Mapping[str, Item | None],
    stored: Sequence[Value],
    budget: Budget,
    outer: _Scope | None = None,
) -> list[Item | None]:
    """Record a graph and return its outputs. A branch also sees the names in `outer`."""
    local: dict[str, Item | None] = {name: stored[i] for name, i in graph.stored.items()}
    scope = ChainMap(local) if outer is None else outer.new_child(local)
    local.update(inputs)
    for node in graph.nodes:
        # The nodes of a subgraph are more useful labels than the node around them.
        named = (
            nullcontext() if isinstance(node.work, Branch | Loop | Scan) else recorded_as(str(node))
        )
        with error_context(node), named:
            given = [scope.get(name) for name in node.inputs]
            budget.add_node(sum(len(x) for x in given if isinstance(x, list)))
            results = _record_node(node, given, stored, budget, scope)
            if any(node.outputs[len(results) :]):
                raise ModelError(
                    f"it has {len(node.outputs)} outputs, but its op produces {len(results)}"
                )
        local.update({name: x for name, x in zip(node.outputs, results, strict=False) if name})
    return [scope.get(name) for name in graph.outputs]


def _record_node(
    node: Node,
    given: list[Item | None],
    stored: Sequence[Value],
    budget: Budget,
    scope: _Scope,
) -> Sequence[Item | None]:
    def run(graph: Graph, inputs: Sequence[Item | None]) -> list[Item | None]:
        return record(graph, dict(zip(graph.inputs, inputs, strict=True)), stored, budget, scope)

    match node.work:
        case Convert():
            return _convert(node.work, given)
        case Branch():
            return record_if(node.work, given, run)
        case Loop():
            return record_loop(node.work, given, run)
        case Scan():
            return record_scan(node.work, given, run)
        case Expand():
            specs = [None if x is None else single(x).spec for x in given]
            body, stored = expand(node.work, specs)
        case Call(body):
            pass
    return record(body, dict(zip(body.inputs, given, strict=False)), stored, budget)


def _convert(work: Convert, given: list[Item | None]) -> list[Item]:
    for positions in work.same_dtype:
        dtypes = {x.spec.dtype for i in positions for x in _values(given[i])}
        if len(dtypes) > 1:
            names = " and ".join(sorted(dtype.name for dtype in dtypes))
            raise pt.DTypeError(f"its inputs must be of one dtype, not {names}")
    found = fold_sizes(work.converter.op, given, work.attributes, functools.partial(_arrays, work))
    if found is not None:
        return list(found)
    # Even a node that will be folded is recorded first, to infer the size of its results.
    results = _call_converter(work, given, _RECORDED)
    data = [
        x
        for i, item in enumerate(given)
        if work.converter.role(i) in DATA_ROLES
        for x in _values(item)
    ]
    constant, small = all(x.constant for x in data), all(x.array is not None for x in data)

    # Run-time options and dynamic sizes make the result differ between runs too.
    options = [
        x
        for i, item in enumerate(given)
        if work.converter.role(i) != Role.SPEC
        for x in _values(item)
    ]
    sizes = [n for item in given for x in _values(item) for n in x.spec.shape]
    sizes = [
        n
        for n in (*sizes, *(n for x in options if x.sizes for n in x.sizes.elements))
        if not is_static(n)
    ]
    constant = constant and all(x.constant for x in options)
    small = (
        small and constant and not sizes and not any(x.fold and x.fold.is_dynamic for x in options)
    )
    fold = ConstantFold(
        lambda: [_to_host(x) for x in _call_converter(work, given, _FOLDED)],
        [x.fold for x in options if x.fold],
        sum(x.size for result in results for x in _tensors(result)),
        sizes,
    )

    def item(result: Any, *path: int) -> Any:
        if isinstance(result, list):
            return [item(x, *path, i) for i, x in enumerate(result)]
        if not isinstance(result, pt.Tensor):
            return result if isinstance(result, Value) else Value(array=result)
        # An empty result is never computed, because its other axes may be huge.
        if small and not result.size:
            return Value(array=np.empty(result.shape, result.dtype))
        if small and result.size <= MAX_FOLDED_ELEMENTS:
            return Value(array=fold.array_at(*path))
        if not constant:
            return Value(result)
        return Value(result, evaluate=functools.partial(fold.array_at, *path), fold=fold)

    return item(list(results))


def _arrays(work: Convert, given: list[Item | None]) -> list[np.ndarray] | None:
    arrays = [single(x).array for x in _convert(work, given)]
    return None if any(x is None for x in arrays) else arrays  # type: ignore[return-value]


def _call_converter(
    work: Convert, given: list[Item | None], forms: Mapping[Role, Callable[[Value], Any]]
) -> tuple[Any, ...]:
    def argument(position: int, x: Item | None) -> Any:
        form = forms[work.converter.role(position)]
        if x is None:
            return None
        return list(map(form, x)) if isinstance(x, list) else form(x)

    try:
        found = work.converter.function(*starmap(argument, enumerate(given)), **work.attributes)
    except pt.PolytapeError:
        raise
    except _CONVERTER_ERRORS as error:
        specs = ", ".join(str(x.spec) for item in given for x in _values(item))
        raise ModelError(f"its inputs ({specs}) and attributes do not fit: {error}") from error
    return found if isinstance(found, tuple) else (found,)


def _values(item: Item | None) -> list[Value]:
    return [item] if isinstance(item, Value) else item or []


def _tensors(result: Any) -> list[pt.Tensor]:
    return [
        x for x in (result if isinstance(result, list) else [result]) if isinstance(x, pt.Tensor)
    ]


def _to_host(result: Any) -> Any:
    return [np.asarray(x) for x in result] if isinstance(result, list) else np.asarray(result)
