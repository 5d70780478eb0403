"""A call happens completely or not at all, under Ctrl-C and between threads."""

import linecache
import signal
import sys
import threading
import types

import pytest

import polytape as pt
from polytape import nn, optim
from polytape._base import interrupts
from polytape._runtime.executor import DeviceExecutor
from polytape_webgpu import _batching


def interrupted_at(line, function, number=signal.SIGINT):
    """Send the signal at the nth line of Polytape's code. Return whether the call reached it."""
    lines, before = iter(range(line, -1, -1)), sys.gettrace()

    def trace(frame, event, arg):
        if "polytape" not in frame.f_globals.get("__name__", "") or "__del__" in str(frame):
            return None
        # No signal can arrive between the end of a `with` block and a native lock's release.
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        if event == "line" and not text.startswith("with ") and next(lines, None) == 0:
            signal.raise_signal(number)
        return trace

    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize("holder", [False, True])
def test_ctrl_c_at_any_line_of_a_replay_leaves_no_partial_step(engine, holder):
    weights, box = [nn.Parameter(pt.zeros(n)) for n in (3, 5000, 7)], types.SimpleNamespace()
    optimizer, handler = optim.SGD(weights, lr=1.0), signal.getsignal(signal.SIGINT)

    @pt.jit
    def step():
        optimizer.zero_grad()
        (-sum(w.sum() for w in weights)).backward()
        optimizer.step()
        box.steps = weights[0][0].detach()

    step(), step()
    for line in range(0, 10_000, 3):
        copies = [w.detach() for w in weights if holder]
        before = box.steps.item()
        stopped = interrupted_at(line, step)
        assert len({box.steps.item(), *(w.numpy()[-1].item() for w in weights)}) == 1
        assert all(copy.numpy()[-1] == before for copy in copies)
        assert signal.getsignal(signal.SIGINT) is handler
        if not stopped:
            break
    assert 30 < line < 9_000


@pytest.mark.parametrize("interrupted", ["read", "synchronize", "eager op"])
def test_ctrl_c_after_a_step_does_not_lose_it(engine, interrupted, monkeypatch):
    monkeypatch.setattr(_batching, "_SECONDS", 0.05)  # WebGPU batches steps for this long.
    total, x, index, steps = pt.zeros(4), pt.ones(4), pt.asarray([0, 1, 2, 3]), 0
    step = pt.jit(lambda: total.assign(total + x[index]))
    then = {"read": x.numpy, "synchronize": engine.synchronize, "eager op": lambda: x + x}
    step(), then[interrupted]()
    for line in range(2_000):
        for _ in range(4):
            step()
        steps += 4
        stopped = interrupted_at(line, then[interrupted])
        assert total.tolist() == [steps + 1] * 4
        if not stopped:
            break
    assert 5 < line < 1_000


def test_ctrl_c_before_the_first_run_undoes_the_python_state(reference, monkeypatch):
    total, box = pt.zeros(()), types.SimpleNamespace(count=0)

    @pt.jit
    def step():
        box.count += 1
        total.assign(total + 1)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            DeviceExecutor, "compile", lambda *_, **__: signal.raise_signal(signal.SIGINT)
        )
        step()
    step()
    assert box.count == total.item() == 1


def test_a_handler_of_sigterm_runs_after_the_step(reference):
    seen, before = [], signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, lambda *_: seen.append("handler"))
    try:
        interrupts.uninterrupted(lambda: signal.raise_signal(signal.SIGTERM) or seen.append("step"))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == ["step", "handler"]


def test_a_second_ctrl_c_interrupts_a_step_that_hangs(monkeypatch):
    monkeypatch.setattr(interrupts, "_FORCE_AFTER_SECONDS", -1.0)
    reached = []

    def hanging():
        for _ in range(3):
            signal.raise_signal(signal.SIGINT)
            reached.append(1)

    with pytest.raises(KeyboardInterrupt):
        interrupts.uninterrupted(hanging)
    assert reached == [1]


def in_threads(function, threads=4, calls=150):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        workers = [
            threading.Thread(target=lambda: [function() for _ in range(calls)])
            for _ in range(threads)
        ]
        [worker.start() for worker in workers], [worker.join() for worker in workers]
    finally:
        sys.setswitchinterval(interval)
    return threads * calls


def test_threads_lose_no_gradient_from_the_first_call_on(engine):
    w, x = nn.Parameter(pt.ones(1)), pt.ones(1)

    def plain():
        (w * x).sum().backward()

    first, second = pt.jit(plain), pt.jit(plain)
    assert in_threads(lambda: (first(), second(), plain())) * 3 == w.grad.item()


@pytest.mark.parametrize("period", [3, 10**6])
def test_threads_lose_no_update_of_a_python_counter(reference, period):
    total, box = pt.zeros(()), types.SimpleNamespace(count=0)

    @pt.jit
    def step():
        box.count = (box.count + 1) % period
        total.assign(total + box.count)

    calls = in_threads(step, calls=30)
    assert total.item() == sum((n + 1) % period for n in range(calls))


def test_a_signal_handler_is_not_recorded(reference):
    box = types.SimpleNamespace(count=0)

    def handler(*_):
        box.count += 1

    before = signal.signal(signal.SIGTERM, handler)
    try:
        tape = pt.jit(lambda x: signal.raise_signal(signal.SIGTERM) or -x).tape(pt.ones(1))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert box.count > 0 and reference.run(tape, pt.ones(1)).item() == -1
