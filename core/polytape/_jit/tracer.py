"""Follows a function's Python code instruction by instruction while it is recorded."""

from __future__ import annotations

import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from polytape._jit.bytecode import END, START, Instruction, can_follow, decode
from polytape._jit.code_kinds import (
    LOG_LEVEL_QUERIES,
    Kind,
    is_dependency,
    is_user_class,
    kind_of,
)
from polytape._jit.operations import local_variables
from polytape._jit.shadow import ShadowFrame
from polytape._jit.slots import Attribute, Cell, is_python_function
from polytape._jit.state import PythonState
from polytape._jit.untraced import Untraced
from polytape._jit.values import MISSING, class_attribute, is_a
from polytape._tensor.context import Stateful

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Tracer:
    """Installs the trace function, and decides for each new frame whether to follow it.

    The trace function of a debugger or a coverage tool keeps receiving its events.
    """

    def __init__(self, state: PythonState, untraced: Untraced) -> None:
        self.state, self.untraced = state, untraced
        self._frames: dict[FrameType, _FrameTracer] = {}
        self._cells_of_code: dict[CodeType, dict[str, list[Cell]]] = {}
        self._guarded_methods: set[tuple[int, CodeType]] = set()  # By the receiver class's id.
        self._muted = 0  # The number of opaque calls in progress.
        self._previous_trace: Any = None
        self._core_files: set[str] = set()  # The core's source files that have been seen.

    @contextmanager
    def active(self) -> Iterator[None]:
        self._previous_trace = sys.gettrace()
        core_files, on_call = self._core_files, self._on_call

        def skip_core(frame: FrameType, event: str, arg: Any) -> Any:
            """Reject the core's frames quickly. They are nearly all of a recording's calls."""
            return None if frame.f_code.co_filename in core_files else on_call(frame, event, arg)

        own = skip_core if self._previous_trace is None else on_call
        if sys.version_info[:2] == (3, 12):
            # Python 3.12 sends opcode events only once some frame has asked for them. It crashes if
            # that frame runs on untraced while another thread traces, so use one that never runs.
            idle = _idle_generator()
            idle.gi_frame.f_trace_opcodes = True
            idle.gi_frame.f_trace_opcodes = False
        sys.settrace(own)
        try:
            yield
        finally:
            found = sys.gettrace()
            if found is None or found == own:
                sys.settrace(self._previous_trace)
            if found != own:
                self.state.disable_replay("a debugger has taken over the trace function")
            for frame, traced in self._frames.items():  # Only generators' frames are left.
                frame.f_trace, frame.f_trace_opcodes = None, False
                traced.shadow.operations.close()
            self._frames.clear()

    def _shadow(self, frame: FrameType, kind: Kind) -> ShadowFrame:
        return ShadowFrame(self.state, self.untraced, frame, kind, self._note_new_function)

    def _note_new_function(self, code: CodeType, cells: dict[str, list[Cell]]) -> None:
        """Note that a traced frame with these external cells defines a function with this code."""
        known = self._cells_of_code.setdefault(code, {})
        for name in code.co_freevars:
            own = known.setdefault(name, [])
            own += [cell for cell in cells.get(name, ()) if cell not in own]

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        chained = None
        if self._previous_trace is not None:
            chained = self._previous_trace(frame, event, arg)
            if sys.gettrace() != self._on_call:  # coverage.py reinstalls itself.
                sys.settrace(self._on_call)
        kind = kind_of(frame.f_globals)
        if kind is Kind.CORE and frame.f_code.co_filename == frame.f_globals.get("__file__"):
            self._core_files.add(frame.f_code.co_filename)
        if kind is Kind.CORE or self._muted:
            return chained
        caller = self._frames.get(frame.f_back)  # type: ignore[arg-type]
        muted = (
            self._is_plugin_dependency(frame, kind)
            if caller is None
            else caller.shadow.operations.muted
        )
        if kind is Kind.OPAQUE and caller is not None and frame.f_code.co_name in LOG_LEVEL_QUERIES:
            kind = Kind.LIBRARY
        if muted or kind is Kind.OPAQUE or (kind is Kind.USER and self._is_signal_handler(frame)):
            self._muted += 1
            return _OpaqueFrameTracer(self._unmute, chained)
        traced = self._frames.get(frame)
        if traced is None:
            if kind is Kind.LIBRARY and caller is None and not self._is_module_method(frame, kind):
                return chained
            shadow = self._shadow(frame, kind)
            traced = self._frames[frame] = _FrameTracer(self, frame, shadow)
            callee = None if caller is None else caller.shadow.operations.callee
            direct = callee is not None and callee.__code__ is frame.f_code
            self._enter(frame, shadow, callee if direct else None, kind)
            if direct and caller and not frame.f_code.co_flags & _RESUMABLE:
                traced.caller = caller.shadow
        traced.chained, frame.f_trace, frame.f_trace_opcodes = chained, traced, True
        frame.f_trace_lines = chained is not None
        return traced

    def _is_plugin_dependency(self, frame: FrameType, kind: Kind) -> bool:
        """Return whether a plugin is calling one of its libraries, and not a user's function."""
        if kind is not Kind.USER or frame.f_code in self.state.functions:
            return False
        return is_dependency(frame) and not self._is_module_method(frame, kind)

    def _is_signal_handler(self, frame: FrameType) -> bool:
        """Recognize a signal handler, which is not part of the call, by its frame argument."""
        if frame in self._frames:
            return False
        own = self._shadow(frame, Kind.USER).operations.local_variables()
        given = [
            x for value in own.values() for x in (value[:3] if type(value) is tuple else [value])
        ]
        return any(x is frame.f_back for x in given)

    def _is_module_method(self, frame: FrameType, kind: Kind) -> bool:
        code = frame.f_code
        # Of the libraries, only the bundled plugins have layers. A comprehension takes `.0`.
        is_foreign = kind is Kind.LIBRARY and not frame.f_globals["__name__"].startswith(
            "polytape_"
        )
        if is_foreign or not code.co_argcount or code.co_varnames[0] == ".0":
            return False
        return is_a(local_variables(frame).get(code.co_varnames[0]), Stateful)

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
            shadow.cells = {name: list(x) for name, x in self._cells_of_code.get(code, {}).items()}
        for function in candidates:
            for position, name in enumerate(code.co_freevars):
                cell, known = Cell(function, position), shadow.cells.setdefault(name, [])
                if all(cell.identity != other.identity for other in known):
                    known.append(cell)
            if kind is Kind.USER:
                state.read(Attribute(function, "__code__"))
                with state.late_reads():
                    for name in ("__defaults__", "__kwdefaults__"):
                        if getattr(function, name) is not None:
                            self.untraced.use(state.read(Attribute(function, name)))
        _, packed, keywords = inspect.getargs(code)
        if not (packed or keywords or (kind is Kind.USER and code.co_argcount)):
            return
        own = shadow.operations.local_variables()
        # `*args` and `**kwargs` are containers that no traced instruction has built.
        self.untraced.use_all((*own.get(packed, ()), *own.get(keywords, {}).values()))
        first = [own.get(code.co_varnames[0])] if code.co_argcount else own.get(packed, ())[:1]
        if kind is Kind.USER and first:
            self._guard_method(code, first[0])

    def _guard_method(self, code: CodeType, receiver: Any) -> None:
        """Guard operators, constructors and properties, which Python looks up implicitly."""
        cls = type(receiver)
        if not is_user_class(cls) or (id(cls), code) in self._guarded_methods:
            return
        self._guarded_methods.add((id(cls), code))
        for base in cls.__mro__:
            for name, defined in list(vars(base).items()):
                parts: Any = (
                    (defined.fget, defined.fset) if type(defined) is property else (defined,)
                )
                if any(x.__code__ is code for x in filter(is_python_function, parts)):
                    self.state.read(Attribute(cls, name))
                    self.untraced.use_class(cls)

    def _functions(self, frame: FrameType, shadow: ShadowFrame, kind: Kind) -> list[Any]:
        """Return the external functions that the frame may belong to. A frame has only the code."""
        state, code, own = self.state, frame.f_code, shadow.operations.local_variables()
        if code.co_argcount:
            method = class_attribute(type(own.get(code.co_varnames[0])), code.co_name)
            if is_python_function(method) and method.__code__ is code:
                state.mark_external(method, code.co_qualname)
                return [method]

        def matching() -> list[Any]:
            values = list(enumerate(own.get(name, MISSING) for name in code.co_freevars))
            known = state.functions.get(code, ())
            return [f for f in known if all(Cell.fetch(f, i) is x for i, x in values)]

        closed = set(code.co_freevars) - {"__class__"}
        if closed and kind is Kind.USER and code not in self._cells_of_code and not matching():
            for function in filter(is_python_function, gc.get_referrers(code)):
                state.mark_external(function, code.co_qualname)
        return matching()


class _FrameTracer:
    """The trace function of a frame that is being followed."""

    def __init__(self, tracer: Tracer, frame: FrameType, shadow: ShadowFrame) -> None:
        self._tracer, self.shadow = tracer, shadow
        self._instructions = decode(frame.f_code)
        self._at = START  # The offset of the last event, which may be an EXTENDED_ARG's.
        self._last: Instruction | None = self._instructions[START]  # None after an exception.
        self.caller: ShadowFrame | None = None
        self.chained: Any = None

    def _check_order(self, offset: int) -> None:
        """Detect missed events. From Python 3.13, a thread running the same code disables them."""
        last = self._last
        if last is None or offset in (last.successors or ()):
            return
        if not can_follow(self._instructions, last, offset):
            self._tracer.state.disable_replay("another thread runs the same code at the same time")

    def __call__(self, frame: FrameType, event: str, arg: Any) -> _FrameTracer:
        if event == "opcode":
            at = frame.f_lasti
            instruction = self._instructions[at]
            if instruction is not self._last or at <= self._at:  # Else its prefix ran it.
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
        if self.chained is not None:
            self.chained = self.chained(frame, event, arg) or self.chained
        return self


class _OpaqueFrameTracer:
    """The trace function of an opaque call. It only waits for the return."""

    def __init__(self, done: Callable[[], None], chained: Any) -> None:
        self._done, self._previous_trace = done, chained

    def __call__(self, frame: FrameType, event: str, arg: Any) -> _OpaqueFrameTracer:
        if event == "return":
            self._done()
        if self._previous_trace is not None:
            self._previous_trace = self._previous_trace(frame, event, arg) or self._previous_trace
        return self


def _idle_generator() -> Any:
    yield
