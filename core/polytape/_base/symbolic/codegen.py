"""Compiles sizes and reals to one Python function, for those that every new size evaluates.

[(n + 63) // 64, 2.5 * n]    ->    v0 = sizes[c0];  v1 = c1(v0 + 63, 64);  return [v1, 2.5 * v0]
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from polytape._base.symbolic.polynomials import FUNCTIONS, Atom, Polynomial
from polytape._base.symbolic.sizes import REAL_FUNCTIONS, Real, Size


def evaluator(numbers: Sequence[Any]) -> Callable[[Mapping[str, int]], list[Any]]:
    """Return a function that gives what `evaluate` does for each number, many times faster."""
    constants: dict[str, Any] = {}  # Names come from users, so they stay out of the source.
    variables: dict[str, str] = {}  # By expression, which merges the common ones.

    def constant(value: Any) -> str:
        name = f"c{id(value)}"
        constants[name] = value
        return name

    def let(expression: str) -> str:
        return variables.setdefault(expression, f"v{len(variables)}")

    def atom(x: Atom) -> str:
        if x.operands:
            return let(f"{constant(FUNCTIONS[x.kind])}({', '.join(map(polynomial, x.operands))})")
        size = f"sizes[{constant(x.variable.name)}]"
        return let(f"({size} - {x.variable.offset:d}) // {x.variable.step:d}")

    def polynomial(p: Polynomial) -> str:
        return let(" + ".join(" * ".join([f"{c:d}", *map(atom, m)]) for m, c in p) or "0")

    def number(x: Any) -> str:
        if type(x) is Size:
            return polynomial(x.terms)
        if type(x) is not Real:
            return constant(x)
        return let(f"{constant(REAL_FUNCTIONS[x.symbol])}({', '.join(map(number, x.operands))})")

    results = ", ".join(map(number, numbers))
    body = "".join(f"{name} = {expression}; " for expression, name in variables.items())
    exec(f"def evaluate(sizes): {body}return [{results}]", constants)
    return constants["evaluate"]
