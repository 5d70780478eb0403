"""Follows a function's Python code, instruction by instruction, while it is recorded."""

from __future__ import annotations

import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from polytape._jit.bytecode import END, START, Instruction, decode, follows
from polytape._jit.code_kinds import (
    LOG_LEVELS,
    Kind,
    is_dependency,
    is_own,
    is_users_class,
    kind_of,
)
from polytape._jit.shadow import ShadowFrame
from polytape._jit.slots import Attribute, Cell, is_python
from polytape._jit.state import PythonState
from polytape._jit.untraced import Untraced
from polytape._jit.values import MISSING, class_attribute, is_a
from polytape._tensor.context import Stateful

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Tracer:
    """A debugger's or a coverage tool's trace function goes on getting its events."""

    def __init__(self, state: PythonState, untraced: Untraced) -> None:
        self.state, self.untraced = state, untraced
        self._frames: dict[FrameType, _Traced] = {}
        self._made: dict[CodeType, dict[str, list[Cell]]] = {}
        self._methods: set[tuple[int, CodeType]] = set()  # By the id of the receiver's class.
        self._muted = 0  # The calls in progress that are opaque.
        self._other: Any = None
        self._core: set[str] = set()  # The files of the core that have been met.

    @contextmanager
    def active(self) -> Iterator[None]:
        self._other = sys.gettrace()
        core, on_call = self._core, self._on_call

        def skip_core(frame: FrameType, event: str, arg: Any) -> Any:
            """Nearly all calls are the core's, so this is what a recording's time depends on."""
            return None if frame.f_code.co_filename in core else on_call(frame, event, arg)

        own = skip_core if self._other is None else on_call
        if sys.version_info[:2] == (3, 12):
            # It sends opcode events only once some frame has asked, and crashes if a frame that
            # asks goes on untraced while another thread traces. So one that never runs asks.
            asking = _unstarted()
            asking.gi_frame.f_trace_opcodes = True
            asking.gi_frame.f_trace_opcodes = False
        sys.settrace(own)
        try:
            yield
        finally:
            found = sys.gettrace()
            if found is None or found == own:
                sys.settrace(self._other)
            if found != own:
                self.state.refuse_replay("a debugger has taken over the trace function")
            for frame, traced in self._frames.items():  # Those of generators.
                frame.f_trace, frame.f_trace_opcodes = None, False
                traced.shadow.operations.close()
            self._frames.clear()

    def _shadow(self, frame: FrameType, kind: Kind) -> ShadowFrame:
        return ShadowFrame(self.state, self.untraced, frame, kind, self._note_made)

    def _note_made(self, code: CodeType, cells: dict[str, list[Cell]]) -> None:
        """A traced frame with these external cells makes a function of this code."""
        known = self._made.setdefault(code, {})
        for name in code.co_freevars:
            own = known.setdefault(name, [])
            own += [cell for cell in cells.get(name, ()) if cell not in own]

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        other = None
        if self._other is not None:
            other = self._other(frame, event, arg)
            if sys.gettrace() != self._on_call:  # coverage.py puts itself back.
                sys.settrace(self._on_call)
        kind = kind_of(frame.f_globals)
        if kind is Kind.CORE and frame.f_code.co_filename == frame.f_globals.get("__file__"):
            self._core.add(frame.f_code.co_filename)
        if kind is Kind.CORE or self._muted:
            return other
        caller = self._frames.get(frame.f_back)  # type: ignore[arg-type]
        muted = (
            self._is_plugins_own(frame, kind) if caller is None else caller.shadow.operations.muted
        )
        if kind is Kind.OPAQUE and caller is not None and frame.f_code.co_name in LOG_LEVELS:
            kind = Kind.LIBRARY
        if muted or kind is Kind.OPAQUE or (kind is Kind.USER and self._is_handler(frame)):
            self._muted += 1
            return _Muted(self._unmute, other)
        traced = self._frames.get(frame)
        if traced is None:
            if kind is Kind.LIBRARY and caller is None and not self._is_module_method(frame, kind):
                return other
            shadow = self._shadow(frame, kind)
            traced = self._frames[frame] = _Traced(self, frame, shadow)
            callee = None if caller is None else caller.shadow.operations.callee
            direct = callee is not None and callee.__code__ is frame.f_code
            self._enter(frame, shadow, callee if direct else None, kind)
            if direct and caller and not frame.f_code.co_flags & _RESUMABLE:
                traced.caller = caller.shadow
        traced.other, frame.f_trace, frame.f_trace_opcodes = other, traced, True
        frame.f_trace_lines = other is not None
        return traced

    def _is_plugins_own(self, frame: FrameType, kind: Kind) -> bool:
        """A plugin's calls of its libraries, as against those of a function that it was given."""
        if kind is not Kind.USER or frame.f_code in self.state.functions:
            return False
        return is_dependency(frame) and not self._is_module_method(frame, kind)

    def _is_handler(self, frame: FrameType) -> bool:
        """A signal's handler is no part of the call. It is given the frame that it interrupts."""
        if frame in self._frames:
            return False
        own = self._shadow(frame, Kind.USER).operations.local_variables()
        given = [
            x for value in own.values() for x in (value[:3] if type(value) is tuple else [value])
        ]
        return any(x is frame.f_back for x in given)

    def _is_module_method(self, frame: FrameType, kind: Kind) -> bool:
        code = frame.f_code
        if not code.co_argcount or (
            kind is Kind.LIBRARY and not is_own(frame.f_globals["__name__"])
        ):
            return False
        own = self._shadow(frame, kind).operations.local_variables()
        return is_a(own.get(code.co_varnames[0]), Stateful)

    def _unmute(self) -> None:
        self._muted -= 1

    def leave(self, frame: FrameType) -> None:
        if not frame.f_code.co_flags & _RESUMABLE:
            self._frames.pop(frame).shadow.operations.close()

    def _enter(self, frame: FrameType, shadow: ShadowFrame, function: Any, kind: Kind) -> None:
        """Guard the function's code and defaults, and find its closure cells."""
        state, code = self.state, frame.f_code
        if function is not None and state.is_external(function):
            candidates = [function]
        else:
            candidates = self._functions(frame, shadow, kind) if function is None else []
            shadow.cells = {name: list(x) for name, x in self._made.get(code, {}).items()}
        for function in candidates:
            for position, name in enumerate(code.co_freevars):
                cell, known = Cell(function, position), shadow.cells.setdefault(name, [])
                if all(cell.identity != other.identity for other in known):
                    known.append(cell)
            if kind is Kind.USER:
                state.read(Attribute(function, "__code__"))
                with state.in_retrospect():
                    for name in ("__defaults__", "__kwdefaults__"):
                        if getattr(function, name) is not None:
                            self.untraced.use(state.read(Attribute(function, name)))
        _, packed, keywords = inspect.getargs(code)
        if not (packed or keywords or (kind is Kind.USER and code.co_argcount)):
            return
        own = shadow.operations.local_variables()
        # Packed arguments are in a tuple or a dict that no instruction has built.
        self.untraced.use_all((*own.get(packed, ()), *own.get(keywords, {}).values()))
        first = [own.get(code.co_varnames[0])] if code.co_argcount else own.get(packed, ())[:1]
        if kind is Kind.USER and first:
            self._guard_method(code, first[0])

    def _guard_method(self, code: CodeType, receiver: Any) -> None:
        """Python finds operators, constructors and properties in the class with no instruction."""
        cls = type(receiver)
        if not is_users_class(cls) or (id(cls), code) in self._methods:
            return
        self._methods.add((id(cls), code))
        for base in cls.__mro__:
            for name, defined in list(vars(base).items()):
                parts: Any = (
                    (defined.fget, defined.fset) if type(defined) is property else (defined,)
                )
                if any(x.__code__ is code for x in filter(is_python, parts)):
                    self.state.read(Attribute(cls, name))
                    self.untraced.use_class(cls)

    def _functions(self, frame: FrameType, shadow: ShadowFrame, kind: Kind) -> list[Any]:
        """The external functions that the frame may be a call of. It does not say which."""
        state, code, own = self.state, frame.f_code, shadow.operations.local_variables()
        if code.co_argcount:
            method = class_attribute(type(own.get(code.co_varnames[0])), code.co_name)
            if is_python(method) and method.__code__ is code:
                state.adopt(method, code.co_qualname)
                return [method]

        def matching() -> list[Any]:
            values = list(enumerate(own.get(name, MISSING) for name in code.co_freevars))
            known = state.functions.get(code, ())
            return [f for f in known if all(Cell.fetch(f, i) is x for i, x in values)]

        closed = set(code.co_freevars) - {"__class__"}
        if closed and kind is Kind.USER and code not in self._made and not matching():
            for function in filter(is_python, gc.get_referrers(code)):
                state.adopt(function, code.co_qualname)
        return matching()


class _Traced:
    """The trace function of a frame that is followed."""

    def __init__(self, tracer: Tracer, frame: FrameType, shadow: ShadowFrame) -> None:
        self._tracer, self.shadow = tracer, shadow
        self._instructions = decode(frame.f_code)
        self._at = START  # The offset of the last event, which may be that of a prefix.
        self._last: Instruction | None = self._instructions[START]  # None after an exception.
        self.caller: ShadowFrame | None = None
        self.other: Any = None

    def _check_order(self, offset: int) -> None:
        """From Python 3.13 on, another thread that runs the same code switches its events off."""
        last = self._last
        if last is None or offset in (last.successors or ()):
            return
        if not follows(self._instructions, last, offset):
            self._tracer.state.refuse_replay("another thread runs the same code at the same time")

    def __call__(self, frame: FrameType, event: str, arg: Any) -> _Traced:
        if event == "opcode":
            at = frame.f_lasti
            instruction = self._instructions[at]
            if instruction is not self._last or at <= self._at:  # Else it ran at its prefix.
                self._check_order(at)
                self.shadow.run(instruction)
            self._at, self._last = at, instruction
            return self
        if event == "exception":
            self._last = None
            self.shadow.raised(arg[1])
        elif event == "return":
            self._check_order(END)
            self._tracer.leave(frame)
            if self.caller is not None and self.caller.operations.callee is not None:
                self.caller.returned(arg)
            else:
                self._tracer.untraced.use(arg)
        if self.other is not None:
            self.other = self.other(frame, event, arg) or self.other
        return self


class _Muted:
    """The trace function of a call that is opaque."""

    def __init__(self, done: Callable[[], None], other: Any) -> None:
        self._done, self._other = done, other

    def __call__(self, frame: FrameType, event: str, arg: Any) -> _Muted:
        if event == "return":
            self._done()
        if self._other is not None:
            self._other = self._other(frame, event, arg) or self._other
        return self


def _unstarted() -> Any:
    yield
