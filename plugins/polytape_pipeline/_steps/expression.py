"""Lowers an expression to tensor ops, with the arithmetic of Dart."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import polytape as pt
from polytape_pipeline._errors import ExpressionError, PortError, hint, is_number
from polytape_pipeline._parameters import Parameter
from polytape_pipeline._ports import Output
from polytape_pipeline._steps.parsing import Apply, Postfix, names_in, parse
from polytape_pipeline._steps.step import DeviceStep, Given, Recording, reference
from polytape_pipeline._values import as_tensor

_CONSTANTS = {"pi": math.pi, "e": math.e, "tau": math.tau}
_OWN = (*_CONSTANTS, "x", "i", "n")
_EXACT = 2**24  # In float32.
_NUMBERS = ("float", "int", "bool")


def _round(xp: Any, a: Any) -> Any:
    """Halves go away from zero."""
    return xp.where(abs(a - xp.trunc(a)) >= 0.5, xp.trunc(a) + xp.sign(a), xp.trunc(a))


def _same(name: str) -> Callable[..., Any]:
    return lambda xp, *operands: getattr(xp, name)(*operands)


# Each takes NumPy, for numbers, or Polytape. WebGPU has the elementary ones only in float32.
_ELEMENTARY = ("sin", "cos", "tan", "asin", "acos", "atan", "exp", "log", "atan2", "pow")
_OPERATORS: dict[str, Callable[..., Any]] = {
    **{x: _same(x) for x in (*_ELEMENTARY, "sqrt", "abs", "floor", "ceil", "sign", "negative")},
    "+": _same("add"),
    "-": _same("subtract"),
    "*": _same("multiply"),
    "/": _same("divide"),
    "%": lambda xp, a, b: xp.remainder(a, abs(b)),
    "==": _same("equal"),
    "!=": _same("not_equal"),
    "<": _same("less"),
    "<=": _same("less_equal"),
    ">": _same("greater"),
    ">=": _same("greater_equal"),
    "&&": lambda xp, a, b: (a != 0) & (b != 0),
    "||": lambda xp, a, b: (a != 0) | (b != 0),
    "!": lambda xp, a: a == 0,
    "?": lambda xp, test, a, b: xp.where(test != 0, a, b),
    "min": _same("minimum"),
    "max": _same("maximum"),
    "clamp": lambda xp, v, least, most: xp.minimum(xp.maximum(v, least), most),
    "round": _round,
    "fract": lambda xp, a: a - xp.floor(a),
}


def unknown_names(postfix: Postfix, *bound: Collection[str]) -> Iterator[str]:
    """A message for each."""
    for name in names_in(postfix):
        if not any(name in names for names in (_OWN, *bound)):
            advice = hint(name, [other for names in (_OWN, *bound) for other in names])
            yield f"{name!r:.60} is no numeric parameter, argument or second input; {advice}"


def _primary_key(keys: Sequence[str]) -> str:
    return "input" if "input" in keys else keys[0]


def second_inputs(keys: Sequence[str]) -> Collection[str]:
    found = dict.fromkeys(keys)
    del found[_primary_key(keys)]
    return found


class Expression(DeviceStep):
    """An expression for each key that it writes, of the element `x` of the primary input.

    With `pads`, as in a network, other inputs are cut or padded with zeros to its size.
    """

    keeps_pixels = True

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
        bound |= dict.fromkeys(second_inputs(self.inputs))
        for postfix in self._parsed.values():
            if hidden := [name for name in names_in(postfix) if name in _OWN and name in bound]:
                raise ExpressionError(f"{hidden[0]!r} has its own meaning here: rename yours")
            for message in unknown_names(postfix, bound, self._arguments):
                raise ExpressionError(message)

    def uses(
        self, declared: Mapping[str, Parameter], ports: Mapping[str, Output]
    ) -> dict[str, bool]:
        names = [*self.parameters, *(n for x in self._parsed.values() for n in names_in(x))]
        return {name: declared[name].constant for name in names if name in declared}

    def record(self, given: Given, tape: Recording) -> Sequence[Any]:
        inputs = {key: as_tensor(x) for key, x in zip(given.keys, given.inputs, strict=True)}
        x = inputs.pop(_primary_key(given.keys))
        has_doubles = "float64" in tape.engine.limits.dtypes

        def floats(y: pt.Tensor) -> pt.Tensor:
            """Work on indices and other large integers is exact in float64."""
            if y.dtype.kind == "c":
                raise pt.DTypeError(f"an expression takes real numbers, not {y.dtype}")
            is_wide = y.dtype == pt.float64 or (y.dtype.kind in "ui" and y.dtype.itemsize > 2)
            return y.astype(pt.float64 if is_wide and has_doubles else pt.float32)

        def elements(y: pt.Tensor) -> pt.Tensor:
            if y.size != x.size and not self._pads:
                raise PortError(
                    f"an expression's inputs must have as many elements, and got {x.shape} and "
                    f"{y.shape}: use apply() to broadcast",
                    "SHAPE_INCOMPATIBLE",
                )
            flat = floats(y).reshape(-1)[: x.size]
            return pt.concat([flat, pt.zeros(x.size - flat.size, dtype=flat.dtype)])

        def number(name: str, found: Any) -> Any:
            if isinstance(found, pt.Tensor) and not found.ndim:
                return found.astype(pt.float32)
            if not (is_number(found) or isinstance(found, bool)):
                raise ExpressionError(f"{name!r} must be a number, and is {found!r:.60}")
            return float(found)

        def value_of(name: str) -> Any:
            if name in _CONSTANTS or name == "n":
                return _CONSTANTS.get(name, float(x.size))
            if name == "x":
                return elements(x)
            if name == "i":
                is_wide = has_doubles or x.size > _EXACT
                return pt.arange(x.size).astype(pt.float64 if is_wide else pt.float32)
            setting = given.parameters.settings.get(name)
            if setting is not None and setting.kind in _NUMBERS:
                return number(name, tape.parameter(name))
            if name not in self._arguments:
                return elements(inputs[name])
            match reference(argument := self._arguments[name]):
                case "param", other:
                    return number(name, tape.parameter(other))
                case "tensor", key:
                    return elements(as_tensor(given.referred[key]))
            return number(name, given.resolved(argument))

        results = (_evaluated(postfix, value_of) for postfix in self._parsed.values())
        flat = (pt.broadcast_to(pt.asarray(y, dtype=pt.float32), (x.size,)) for y in results)
        return [y.reshape(x.shape) for y in flat]


def _evaluated(postfix: Postfix, value_of: Callable[[str], Any]) -> Any:
    values = {name: value_of(name) for name in names_in(postfix)}
    stack: list[Any] = []
    for item in postfix:
        if isinstance(item, Apply):
            stack[-item.operands :] = [_applied(item.name, stack[-item.operands :])]
        else:
            stack.append(values[item] if isinstance(item, str) else item)
    return stack[0]


def _applied(name: str, operands: list[Any]) -> Any:
    dtypes = [x.dtype for x in operands if isinstance(x, pt.Tensor)]
    if not dtypes:
        with np.errstate(all="ignore"):
            return float(_OPERATORS[name](np, *map(np.float64, operands)))
    dtype = pt.float32 if name in _ELEMENTARY else pt.result_type(*dtypes)
    result = _OPERATORS[name](pt, *(pt.asarray(x, dtype=dtype) for x in operands))
    return result.astype(pt.float32) if result.dtype == pt.bool else result
