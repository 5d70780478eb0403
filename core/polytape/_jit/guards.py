"""Compiles the reads of a recording into one straight-line function that checks them.

    v2 = v1.scale                      # for `self.scale`, which was 3
    if v2 is not c4 and not same(v2, c4): return 7

A guard reaches each object by the same path as the function did. Guards refer to instances weakly
and to containers not at all, so they keep no model alive. Reads of Polytape's own layers and
optimizers go into a second function, which runs only when their version counter has changed.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from polytape._base import versioned
from polytape._jit.code_kinds import is_polytape_module
from polytape._jit.slots import Attribute, Override, is_python_function
from polytape._jit.state import PythonState, Read, mutation_message
from polytape._jit.values import MISSING, STRUCTURAL_TYPES, is_a, is_immutable, same
from polytape._tensor.context import Stateful
from polytape._tensor.number import Term
from polytape._tensor.recorder import Floats
from polytape._tensor.tensor import Tensor

_HELD_STRONGLY = (Tensor, type, types.ModuleType, types.BuiltinFunctionType)


class Guards:
    """The guards of one recording.

    `check(function, python_values)` returns the current values of `needed`, or the number of the
    first guard that fails.

    Args:
        state: The log of reads.
        floats: The float expressions, and the conditions on their values.
        roots: The function, then the floats and objects among its arguments. A float that is a
            run-time input is represented by its term.
        needed: The terms, external objects and constants that a replay needs.
        evict: Called when an object that the guards refer to is collected.
    """

    def __init__(
        self,
        state: PythonState,
        floats: Floats,
        roots: Sequence[Any],
        needed: Sequence[Any],
        evict: Callable[[Any], None],
    ) -> None:
        self._failures: list[tuple[str, bool]] = [("something that it reads is gone", False)]
        writer, versioned_writer = (_SourceWriter(state, evict, self._failures) for _ in range(2))
        for position, root in enumerate(roots):
            writer.root(root, f"python_values[{position - 1}]" if position else "function")
        for read in state.reads.values():
            (versioned_writer if _is_versioned(read, state) else writer).read(read)
        for term in floats.terms:
            writer.term(term)
        for term, value in floats.conditions:
            writer.condition(term, value)
        self._sources = writer.finish(needed, _VERSION_CHECK), versioned_writer.finish(())
        self._namespaces = writer.namespace, versioned_writer.namespace

    @functools.cached_property
    def check(self) -> Callable[[Any, Sequence[Any]], tuple[Any, ...] | int]:
        # Each function gets its own code object, since Python caches global lookups there.
        pairs = zip(self._sources, self._namespaces, strict=True)
        check, check_versioned = (
            types.FunctionType(_compiled(x).replace(), names) for x, names in pairs
        )
        self._namespaces[0].update(
            versioned=versioned, check_versioned=check_versioned, checked=[None]
        )
        return check

    def explain(self, failed: int) -> str:
        return self._failures[failed][0]

    def is_replaced_tensor(self, failed: int) -> bool:
        return self._failures[failed][1]


def _is_versioned(read: Read, state: PythonState) -> bool:
    """Return whether every change that would fail this guard also bumps the version counter."""
    slot, value = read.slot, read.value
    if read.term is not None or (state.is_marked_external(value) and _is_structure(value)):
        return False
    if type(slot.owner) in versioned.CONTAINERS:
        return True
    if not (is_a(slot.owner, Stateful) and is_polytape_module(type(slot.owner).__module__)):
        return False
    if type(slot) is Attribute:
        return slot.own_value() is not MISSING
    return type(slot) is Override or slot.key is type


def _is_structure(value: Any) -> bool:
    return is_a(value, STRUCTURAL_TYPES) and type(value) not in versioned.CONTAINERS


@functools.lru_cache(maxsize=32)
def _compiled(source: str) -> types.CodeType:
    module = compile(source, "<polytape guards>", "exec")
    return next(x for x in module.co_consts if isinstance(x, types.CodeType))


class _SourceWriter:
    """Writes a check function. The only user text in it is attribute names that are identifiers."""

    def __init__(
        self, state: PythonState, evict: Callable[[Any], None], failures: list[tuple[str, bool]]
    ) -> None:
        self._state, self._evict, self.failures = state, evict, failures
        self.namespace: dict[str, Any] = {"same": same, "__builtins__": __builtins__}
        self._lines: list[str] = []
        self._variables: dict[int, str] = {}
        self._constants: dict[int, str] = {}
        self._labels: dict[Term, str] = {}

    def _constant(self, value: Any) -> str:
        if id(value) not in self._constants:
            name = self._constants[id(value)] = f"c{len(self._constants)}"
            self.namespace[name] = value
        return self._constants[id(value)]

    def _reference(self, value: Any) -> str:
        """Return an expression for an object, through a weak reference where possible."""
        has_no_closure = is_python_function(value) and not set(value.__code__.co_freevars) - {
            "__class__"
        }
        if (
            has_no_closure
            or is_immutable(value)
            or is_a(value, _HELD_STRONGLY)
            or not type(value).__weakrefoffset__
        ):
            return self._constant(value)
        return f"{self._constant(weakref.ref(value, self._evict))}()"

    def _assign(self, expression: str, value: Any = MISSING) -> str:
        variable = f"v{len(self._lines)}"
        self._lines.append(f"{variable} = {expression}")
        if value is not MISSING:
            self._variables[id(value)] = variable
        return variable

    def _name(self, value: Any) -> str:
        if id(value) in self._variables:
            return self._variables[id(value)]
        if type(value) is types.MethodType or not self._state.is_external(value):
            return self._constant(value)
        reference = self._reference(value)
        return self._assign(reference, value) if reference.endswith("()") else reference

    def _fail_if(self, condition: str, why: str, *, tensor: bool = False) -> None:
        self._lines.append(f"if {condition}: return {len(self.failures)}")
        self.failures.append((why, tensor))

    def _differs(self, expression: str, value: Any) -> str:
        constant = self._constant(value)
        if value is None or value is MISSING or type(value) in (bool, types.CodeType):
            return f"{expression} is not {constant}"
        if type(value) is tuple and all(type(x) is str for x in value):  # Such as dict keys.
            return f"type(x := {expression}) is not tuple or x != {constant}"
        return f"(x := {expression}) is not {constant} and not same(x, {constant})"

    def root(self, value: Any, expression: str) -> None:
        if type(value) is float:
            self._fail_if(self._differs(expression, value), _NEEDS_VALUE % "a float argument")
        elif id(value) not in self._variables:
            self._assign(expression, value)
            if type(value) is Term:
                self._labels[value] = "a float argument"

    def read(self, read: Read) -> None:
        slot, value, label = read.slot, read.value, read.label
        expression = slot.source(self._name, present=value is not MISSING)
        why = f"{label} keeps changing"
        if slot.identity in self._state.writes:
            why = mutation_message(label)
        elif type(slot) is Attribute and is_a(slot.owner, Stateful) and is_immutable(value):
            why = f"{label}, an option of a {type(slot.owner).__name__}, keeps changing"
        if read.term is not None:
            option = is_a(slot.owner, Stateful)
            owner = type(slot.owner).__name__
            self._labels[read.term] = f"{label}, an option of a {owner}," if option else label
            variable = self._assign(expression, read.term)
            self._fail_if(f"type({variable}) is not {self._constant(type(value))}", why)
        elif is_immutable(value) and not self._state.is_marked_external(value):
            self._fail_if(self._differs(expression, value), why)
        elif is_a(value, Tensor):
            why = f"{label} keeps meaning another tensor. Use {label}.assign(...)"
            self._fail_if(f"{expression} is not {self._constant(value)}", why, tensor=True)
        elif id(value) in self._variables:
            self._fail_if(f"{expression} is not {self._variables[id(value)]}", why)
        elif type(value) is types.MethodType:
            self._assign(expression, value)
        elif _is_structure(value):
            variable = self._assign(expression, value)
            self._fail_if(f"type({variable}) is not {self._constant(type(value))}", why)
        else:
            reference = self._reference(value)
            if reference.endswith("()"):
                expression = self._assign(expression, value)
            self._fail_if(f"{expression} is not {reference}", why)

    def term(self, term: Term) -> None:
        if term.function is None:
            return
        operands = ", ".join(map(self._name, term.operands))
        variable = self._assign(f"{self._constant(term.function)}({operands})", term)
        self._labels[term] = next(self._labels[x] for x in term.operands if type(x) is Term)
        if term.function.__name__ == "pow":  # The result may be complex.
            kind = self._constant(type(term.value))
            self._fail_if(f"type({variable}) is not {kind}", _NEEDS_VALUE % self._labels[term])

    def condition(self, term: Term, value: Any) -> None:
        self._fail_if(self._differs(self._name(term), value), _NEEDS_VALUE % self._labels[term])

    def finish(self, needed: Sequence[Any], last: Sequence[str] = ()) -> str:
        result = "".join(f"{self._name(value)}, " for value in needed)
        body = "".join(f"        {line}\n" for line in (*self._lines, *last, f"return ({result})"))
        return _FUNCTION % body


_FUNCTION = """\
def check(function, python_values):
    try:
%s    except Exception:
        return 0
"""
_VERSION_CHECK = (
    "if (x := versioned.version) != checked[0]:",
    "    reliable = versioned.is_reliable()",
    "    if (failed := check_versioned(None, ())) != (): return failed",
    "    if reliable: checked[0] = x",
)
_NEEDS_VALUE = (
    "%s keeps changing, and its value is needed in Python, as for a branch, an op's option or "
    "the math module. Compute with Polytape's functions instead"
)
