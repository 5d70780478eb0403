"""The tracer shares `sys.settrace` with debuggers and other threads."""

import logging
import sys
import threading

import polytape as pt
from tests.jit.support import Box


def test_another_trace_function_keeps_its_events(reference):
    lines, box = [], Box(n=2)

    def plain():
        return pt.ones(1) * box.n

    def trace(frame, event, arg):
        if frame.f_code is plain.__code__:
            lines.append(event)
            return trace

    function, before = pt.jit(plain), sys.gettrace()
    sys.settrace(trace)
    try:
        function(), function()
        assert sys.gettrace() is trace
    finally:
        sys.settrace(before)
    box.n = 5
    assert lines == ["call", "line", "return"] and function().item() == 5


def test_a_function_that_disables_tracing_is_never_replayed(reference):
    box, before = Box(n=2), sys.gettrace()
    function = pt.jit(lambda: sys.settrace(None) or pt.ones(1) * box.n)
    function()
    box.n = 5
    assert function().item() == 5 and sys.gettrace() is before


def test_a_thread_that_runs_the_same_code_hides_no_read(reference):
    box = Box(n=2)

    def shared(log):
        return log.warning("") or box.n

    class InAThread(logging.Handler):  # Untraced, so only a missed read can show.
        def emit(self, record):
            thread = threading.Thread(target=shared, args=(logging.Logger("off", 100),))
            thread.start(), thread.join()

    log = logging.Logger("on")
    log.addHandler(InAThread())
    function = pt.jit(lambda: pt.ones(1) * shared(log))
    assert [function().item() for box.n in (1, 2, 3)] == [1, 2, 3]


def test_a_recording_from_a_debuggers_prompt_has_its_guards(reference):
    box, before = Box(n=2), sys.gettrace()
    function = pt.jit(lambda: pt.ones(1) * box.n)

    def prompt(frame, event, arg):
        sys.settrace(None)
        function()

    sys.settrace(prompt)
    try:
        (lambda: None)()
    finally:
        sys.settrace(before)
    box.n = 5
    assert function().item() == 5
