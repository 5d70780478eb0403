"""The backends work around the drivers' problems with threads."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import polytape as pt
from tests.support import open_engine, python

LATE = """
import sys, threading
import polytape as pt

def work():
    threading.main_thread().join()
    with pt.Engine(sys.argv[1], strict=True, tune="off") as engine:
        engine.context.memory.spec = engine.limits.__class__()  # A GPU compiles in parallel.
        print((pt.asarray([1]) + 1).item())

threading.Thread(target=work).start()
"""

COLLECTED = """
import gc, threading, weakref
import polytape as pt
from polytape_webgpu import _batching, _native

def submit(*arguments, real=_native.submit):
    if threading.current_thread().name == "polytape-webgpu":
        dropped.wait()
        gc.collect()
    return real(*arguments)

gc.disable()
engine, dropped = pt.Engine("webgpu"), threading.Event()
engine.cycle, idle, alive = engine, engine.context.memory._idle, weakref.ref(engine)
x = pt.ones(4, device=engine)
(x + x).numpy()
_native.submit, _batching._SECONDS = submit, 0.2
while not engine.context.memory._batcher._held:
    x + x
del engine, x
(watcher,) = [thread for thread in threading.enumerate() if thread.name == "polytape-webgpu"]
dropped.set()
watcher.join(20)
print(watcher.is_alive(), len(idle), alive() is None)
"""


@pytest.mark.slow
def test_a_thread_compiles_after_the_main_one_has_ended(engines, backend):
    engines(backend)
    done = python("-c", LATE, backend)
    assert (done.stdout, done.stderr, done.returncode) == ("2\n", "", 0)


def test_webgpu_submits_at_once_if_no_timer_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    with open_engine("webgpu") as engine:
        total = pt.zeros(1)
        step = pt.jit(lambda: total.assign(total + 1))
        for thread in threading.enumerate():
            if thread.name == "polytape-webgpu":
                thread.join()
        monkeypatch.setattr(threading.Thread, "start", refuse)
        for _ in range(50):
            step()
            assert not engine.context.memory._batcher._held
        assert total.item() == 50


@pytest.mark.slow
def test_fences_and_other_engines_do_not_disturb_a_replay(backend):
    """On CUDA each new replay captures a graph, and no thread may synchronize the device then."""

    def work(engine):
        with engine.activate(), ThreadPoolExecutor(1) as other:
            for _ in range(5):
                x = pt.zeros((64, 64))
                step = pt.jit(lambda x=x: x.assign(x.mean(0) + x.mean(1, keepdims=True) - x + 1))
                for count in range(1, 21):
                    step()
                    waiting = other.submit(engine.context.memory.fence())
                    assert (x.numpy() == count).all()
                    waiting.result()
                    if engine.context.memory.exchange is not None:
                        engine.context.memory.exchange.wait_for_all()

    with open_engine(backend) as one, open_engine(backend) as two, ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (one, two)))


def test_overlapping_opencl_builds_all_suppress_compiler_warnings(engines, recwarn):
    engines("opencl")
    import pyopencl as cl

    from polytape_opencl._programs import built

    begun, both = threading.Event(), threading.Event()

    def first(*arguments, **options):
        begun.set()
        both.wait()

    def second(*arguments, **options):
        both.set()
        other.result()
        cl.compiler_output("a note")

    filters = list(warnings.filters)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(built, SimpleNamespace(build=first), [])
        begun.wait()
        built(SimpleNamespace(build=second), [])
    assert not recwarn and warnings.filters == filters


def test_a_closed_webgpu_engines_device_is_reused_by_only_one_engine():
    with open_engine("webgpu") as first:
        (kept := first.pinned(4))[:] = 7
    with open_engine("webgpu") as second, open_engine("webgpu") as third:
        assert (
            first.context.memory._device
            is second.context.memory._device
            is not third.context.memory._device
        )
        assert (pt.asarray(kept, device=second) + 1).tolist() == [8] * 4


def test_an_engine_can_be_collected_during_its_last_submission(engines):
    """The finalizer runs on the timer thread. A deadlock there would stop all later collection."""
    engines("webgpu")
    done = python("-c", COLLECTED)
    assert (done.stdout, done.stderr, done.returncode) == ("False 1 True\n", "", 0)
