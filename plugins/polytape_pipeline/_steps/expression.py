"""Lowers a parsed expression to tensor ops, following Dart's arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import polytape as pt
from polytape_pipeline._errors import ExpressionError, PortError, is_number, suggestion
from polytape_pipeline._parameters import Parameter
from polytape_pipeline._ports import Output
from polytape_pipeline._steps.expression_parser import Apply, Postfix, names_in, parse
from polytape_pipeline._steps.step import DeviceStep, Recording, StepArguments, reference
from polytape_pipeline._values import as_tensor

_CONSTANTS = {"pi": math.pi, "e": math.e, "tau": math.tau}
_RESERVED = (*_CONSTANTS, "x", "i", "n")
_MAX_EXACT_INTEGER = 2**24  # float32 represents every integer up to this exactly.
_NUMBERS = ("float", "int", "bool")


def _round(xp: Any, a: Any) -> Any:
    """Round to the nearest integer, with ties away from zero."""
    return xp.where(abs(a - xp.trunc(a)) >= 0.5, xp.trunc(a) + xp.sign(a), xp.trunc(a))


def _array_function(name: str) -> Callable[..., Any]:
    return lambda xp, *operands: getattr(xp, name)(*operands)


# Each operator takes the array module: NumPy for constant folding, or Polytape. The elementary
# functions run in float32, because WebGPU has no other precision for them.
_ELEMENTARY = ("sin", "cos", "tan", "asin", "acos", "atan", "exp", "log", "atan2", "pow")
_OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        x: _array_function(x)
        for x in (*_ELEMENTARY, "sqrt", "abs", "floor", "ceil", "sign", "negative")
    },
    "+": _array_function("add"),
    "-": _array_function("subtract"),
    "*": _array_function("multiply"),
    "/": _array_function("divide"),
    "%": lambda xp, a, b: xp.remainder(a, abs(b)),
    "==": _array_function("equal"),
    "!=": _array_function("not_equal"),
    "<": _array_function("less"),
    "<=": _array_function("less_equal"),
    ">": _array_function("greater"),
    ">=": _array_function("greater_equal"),
    "&&": lambda xp, a, b: (a != 0) & (b != 0),
    "||": lambda xp, a, b: (a != 0) | (b != 0),
    "!": lambda xp, a: a == 0,
    "?": lambda xp, test, a, b: xp.where(test != 0, a, b),
    "min": _array_function("minimum"),
    "max": _array_function("maximum"),
    "clamp": lambda xp, v, low, high: xp.minimum(xp.maximum(v, low), high),
    "round": _round,
    "fract": lambda xp, a: a - xp.floor(a),
}


def unknown_names(postfix: Postfix, *bound: Collection[str]) -> Iterator[str]:
    """Yield an error message for each name that is neither built in nor `bound`."""
    for name in names_in(postfix):
        if not any(name in names for names in (_RESERVED, *bound)):
            advice = suggestion(name, [other for names in (_RESERVED, *bound) for other in names])
            yield (
                f"{name!r:.60} is not a numeric parameter, an argument or another input; {advice}"
            )


def _primary_key(keys: Sequence[str]) -> str:
    return "input" if "input" in keys else keys[0]


def secondary_inputs(keys: Sequence[str]) -> Collection[str]:
    found = dict.fromkeys(keys)
    del found[_primary_key(keys)]
    return found


class Expression(DeviceStep):
    """A step that evaluates one expression for each output key, element by element.

    With `pads`, as in a JSON network, other inputs are truncated or zero-padded to the size of the
    primary input.
    """

    keeps_pixel_aspect = True

    def __init__(
        self,
        texts: Mapping[str, str],
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        arguments: Mapping[str, Any],
        *,
        pads: bool = True,
    ) -> None:
        super().__init__(name, inputs, outputs, arguments.values())
        self._parsed = {key: parse(text) for key, text in texts.items()}
        self._arguments, self._pads = arguments, pads

    @property
    def written(self) -> Sequence[str]:
        return list(self._parsed)

    def check(self, declared: Mapping[str, Parameter]) -> None:
        bound = dict.fromkeys(name for name, known in declared.items() if known.kind in _NUMBERS)
        bound |= dict.fromkeys(secondary_inputs(self.inputs))
        for postfix in self._parsed.values():
            shadowed = [name for name in names_in(postfix) if name in _RESERVED and name in bound]
            if shadowed:
                raise ExpressionError(
                    f"{shadowed[0]!r} is a reserved name in expressions: rename the parameter or "
                    "input"
                )
            for message in unknown_names(postfix, bound, self._arguments):
                raise ExpressionError(message)

    def uses(
        self, declared: Mapping[str, Parameter], ports: Mapping[str, Output]
    ) -> dict[str, bool]:
        names = [*self.parameters, *(n for x in self._parsed.values() for n in names_in(x))]
        return {name: declared[name].constant for name in names if name in declared}

    def record(self, call: StepArguments, tape: Recording) -> Sequence[Any]:
        inputs = {key: as_tensor(x) for key, x in zip(call.keys, call.inputs, strict=True)}
        x = inputs.pop(_primary_key(call.keys))
        has_float64 = "float64" in tape.engine.limits.dtypes

        def floats(y: pt.Tensor) -> pt.Tensor:
            """Convert to floats, using float64 where that keeps wide integers exact."""
            if y.dtype.kind == "c":
                raise pt.DTypeError(f"an expression takes real numbers, not {y.dtype}")
            is_wide = y.dtype == pt.float64 or (y.dtype.kind in "ui" and y.dtype.itemsize > 2)
            return y.astype(pt.float64 if is_wide and has_float64 else pt.float32)

        def elements(y: pt.Tensor) -> pt.Tensor:
            if y.size != x.size and not self._pads:
                raise PortError(
                    "an expression's inputs must have the same number of elements, but got "
                    f"{x.shape} and {y.shape}: use apply() to broadcast",
                    "SHAPE_INCOMPATIBLE",
                )
            flat = floats(y).reshape(-1)[: x.size]
            return pt.concat([flat, pt.zeros(x.size - flat.size, dtype=flat.dtype)])

        def number(name: str, found: Any) -> Any:
            if isinstance(found, pt.Tensor) and not found.ndim:
                return found.astype(pt.float32)
            if not (is_number(found) or isinstance(found, bool)):
                raise ExpressionError(f"{name!r} must be a number, not {found!r:.60}")
            return float(found)

        def value_of(name: str) -> Any:
            if name in _CONSTANTS or name == "n":
                return _CONSTANTS.get(name, float(x.size))
            if name == "x":
                return elements(x)
            if name == "i":
                is_wide = has_float64 or x.size > _MAX_EXACT_INTEGER
                return pt.arange(x.size).astype(pt.float64 if is_wide else pt.float32)
            setting = call.parameters.settings.get(name)
            if setting is not None and setting.kind in _NUMBERS:
                return number(name, tape.parameter(name))
            if name not in self._arguments:
                return elements(inputs[name])
            argument = self._arguments[name]
            match reference(argument):
                case "param", other:
                    return number(name, tape.parameter(other))
                case "tensor", key:
                    return elements(as_tensor(call.tensor_refs[key]))
            return number(name, call.resolved(argument))

        results = (_evaluate(postfix, value_of) for postfix in self._parsed.values())
        flat = (pt.broadcast_to(pt.asarray(y, dtype=pt.float32), (x.size,)) for y in results)
        return [y.reshape(x.shape) for y in flat]


def _evaluate(postfix: Postfix, value_of: Callable[[str], Any]) -> Any:
    values = {name: value_of(name) for name in names_in(postfix)}
    stack: list[Any] = []
    for item in postfix:
        if isinstance(item, Apply):
            stack[-item.operands :] = [_apply(item.name, stack[-item.operands :])]
        else:
            stack.append(values[item] if isinstance(item, str) else item)
    return stack[0]


def _apply(name: str, operands: list[Any]) -> Any:
    dtypes = [x.dtype for x in operands if isinstance(x, pt.Tensor)]
    if not dtypes:
        with np.errstate(all="ignore"):
            return float(_OPERATORS[name](np, *map(np.float64, operands)))
    dtype = pt.float32 if name in _ELEMENTARY else pt.result_type(*dtypes)
    result = _OPERATORS[name](pt, *(pt.asarray(x, dtype=dtype) for x in operands))
    return result.astype(pt.float32) if result.dtype == pt.bool else result
