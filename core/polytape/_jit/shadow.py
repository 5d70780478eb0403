"""Mirrors one frame's value stack, to find out what each instruction reads.

A trace function cannot see the real stack. So each load is repeated here just before Python
performs it, and every other result is UNKNOWN. A value that the shadow stack loses track of is
first logged as used in full.
"""

from __future__ import annotations

import importlib.util
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from polytape._base.errors import RecordingError
from polytape._jit.bytecode import Instruction
from polytape._jit.code_kinds import Kind
from polytape._jit.operations import DEFINITION_TYPES, Operations
from polytape._jit.slots import (
    Cell,
    Global,
)
from polytape._jit.state import PythonState
from polytape._jit.untraced import Untraced
from polytape._jit.values import (
    MISSING,
    UNKNOWN,
    is_a,
    is_immutable,
)
from polytape._tensor.number import Number

NULL: Any = object()  # The placeholder that CPython pushes next to a callable.
_TYPES = (type, types.UnionType)
_INTEGER_OPS = {"+": operator.add, "-": operator.sub, "*": operator.mul}

Cells = dict[str, list[Cell]]


class ShadowFrame:
    """The shadow stack of one frame. Its methods implement the steps of `bytecode`.

    `cells` holds the frame's external closure variables. `on_make_function` is called for each
    function that the frame defines, since that function may share them.
    """

    def __init__(
        self,
        state: PythonState,
        untraced: Untraced,
        frame: types.FrameType,
        kind: Kind,
        on_make_function: Callable[[types.CodeType, Cells], None],
    ) -> None:
        self._state, self._untraced, self._on_make_function = state, untraced, on_make_function
        self._globals, self._builtins = frame.f_globals, frame.f_builtins
        self.operations = Operations(state, untraced, frame, kind)
        self.cells: Cells = {}
        self.stack: list[Any] = []
        self._result_at = 0
        self._imported: tuple[Any, str] = 0, ""

    def run(self, instruction: Instruction) -> None:
        self.operations.callee, self.operations.muted = None, False
        stack = self.stack
        if len(stack) > instruction.depth:
            self.use(len(stack) - instruction.depth)
        elif len(stack) < instruction.depth:
            stack += [UNKNOWN] * (instruction.depth - len(stack))
        for step, argument in instruction.steps:
            getattr(self, step)(argument)

    def returned(self, value: Any) -> None:
        """Put the value that the traced callee returned on the stack."""
        self.stack[self._result_at], self.operations.callee = value, None

    def raised(self, error: BaseException) -> None:
        """Note an exception, which the frame may catch although a plain call would not raise it."""
        self.operations.callee = None
        self.use(len(self.stack))
        if self.operations.is_user and isinstance(error, RecordingError):
            self._state.caught_error = error
        elif isinstance(error, TypeError):
            self._state.floats.inspected |= bool(self._state.floats.terms)
            self._state.tests_sizes |= self.operations.is_user

    def catch(self, _: None) -> None:
        if self._pop(1)[0] is RecordingError:  # The code handles `jit` on purpose.
            self._state.caught_error = None

    def _pop(self, count: int) -> list[Any]:
        if not count:
            return []
        found = self.stack[-count:]
        del self.stack[-count:]
        return [UNKNOWN] * (count - len(found)) + found

    def _push(self, value: Any) -> None:
        self._result_at = len(self.stack)
        self.stack.append(UNKNOWN if value is MISSING else value)

    def use(self, count: int) -> None:
        self.operations.use_natively(self._pop(count))

    def discard(self, count: int) -> None:
        self._pop(count)

    def push_null(self, _: None) -> None:
        self.stack.append(NULL)

    def copy(self, depth: int) -> None:
        self.stack.append(self.stack[-depth])

    def swap(self, depth: int) -> None:
        self.stack[-1], self.stack[-depth] = self.stack[-depth], self.stack[-1]

    def constant(self, value: Any) -> None:
        if type(value) is types.CodeType:
            self._on_make_function(value, self.cells)
        self.stack.append(value)

    def build_tuple(self, count: int) -> None:
        items = self._pop(count)
        self._untraced.use_all(items)
        known = all(is_immutable(x) or is_a(x, type) for x in items)
        self.stack.append(tuple(items) if known else UNKNOWN)

    def build_slice(self, count: int) -> None:
        self.build_tuple(count)
        if self.stack[-1] is not UNKNOWN:
            self.stack[-1] = slice(*self.stack[-1])

    def binary(self, symbol: str) -> None:
        a, b = self._pop(2)
        if type(a) is int and type(b) is int and symbol in _INTEGER_OPS:  # For an index.
            return self._push(_INTEGER_OPS[symbol](a, b))
        if is_a(a, _TYPES) and is_a(b, _TYPES) and symbol == "|":  # For `isinstance`.
            return self._push(a | b)
        self._untraced.use_all((a, b))

    def test(self, _: None) -> None:
        self.operations.length(*self._pop(1))

    def identical(self, _: int) -> None:
        operands = self._pop(2)
        if any(type(x) is bool for x in operands):
            unseen = any(x is UNKNOWN or type(x) is Number for x in operands)
            bools = (type(x.value) is bool and x.argument for x in self._state.floats.terms)
            self._state.floats.inspected |= unseen and any(bools)

    def match_class(self, _: int) -> None:
        subject, kind, _ = self._pop(3)
        self.operations.test_type(subject, kind)
        self._untraced.use_attributes(subject)

    def load_local(self, name: str) -> None:
        self._push(self.operations.local_variables().get(name, UNKNOWN))

    def load_name(self, name: str) -> None:
        own = self.operations.local_variables()
        if own is self._globals or name not in own:
            return self.load_global(name)
        self._push(own[name])

    def load_global(self, name: str) -> None:
        value = self._globals.get(name, MISSING)
        fixed = (
            value is MISSING
            or is_immutable(value)
            or callable(value)
            or is_a(value, DEFINITION_TYPES)
        )
        if self.operations.is_user or not fixed:
            value = self._state.read(Global(self.operations.global_variables(), name))
        self._push(self._builtins.get(name, UNKNOWN) if value is MISSING else value)

    def store_global(self, name: str) -> None:
        self.operations.store(Global(self.operations.global_variables(), name), *self._pop(1))

    def load_cell(self, name: str) -> None:
        value = self.operations.local_variables().get(name, MISSING)
        for cell in self.cells.get(name, ()):
            if cell.get() is value and (found := self._state.read(cell)) is not value:
                for other in self.cells[name]:  # Any of them may be this frame's.
                    self._state.read(other)
                return self._push(found)
        self._push(value)

    def store_cell(self, name: str) -> None:
        cells = self.cells.get(name, ())
        if len(cells) == 1:
            return self.operations.store(cells[0], *self._pop(1))
        for cell in cells:
            self._state.read(cell)
        self.use(1)

    def import_module(self, name: str) -> None:
        self._imported = self._pop(2)[0], name

    def import_from(self, name: str) -> None:
        level, module = self._imported
        if level:
            package = self._globals.get("__package__")
            module = importlib.util.resolve_name("." * level + module, package)
        self._push(self.operations.attribute(sys.modules.get(module, UNKNOWN), name))

    def load_attribute(self, name: str) -> None:
        self._push(self.operations.attribute(self._pop(1)[0], name))

    def load_super(self, _: None) -> None:
        self._push(self.operations.super_of(*self._pop(3)[1:]))

    def store_attribute(self, name: str) -> None:
        value, owner = self._pop(2)
        self.operations.set_attribute(owner, name, value)

    def load_item(self, _: None) -> None:
        self._push(self.operations.item(*self._pop(2)))

    def contains(self, _: int) -> None:
        key, container = self._pop(2)
        self.operations.contains(container, key)

    def store_item(self, _: None) -> None:
        value, container, key = self._pop(3)
        self.operations.set_item(container, key, value)

    def call(self, count: int) -> None:
        self._push(self.operations.call(*_split(self._pop(count + 2))))

    def call_unpacked(self, count: int) -> None:
        callee, packed = _split(self._pop(count + 2))
        self._untraced.use_all(packed)
        self._push(self.operations.call(callee, [UNKNOWN], by_position=False))


def _split(entries: list[Any]) -> tuple[Any, list[Any]]:
    """Return the callee and its arguments. Without a NULL, the second entry is an argument."""
    first, second, *arguments = entries
    if first is NULL or second is NULL:
        return second if first is NULL else first, arguments
    return first, [second, *arguments]
