"""What the drivers make hard about threads."""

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
        engine._memory.limits = engine.limits.__class__()  # As a GPU, which compiles in parallel.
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
engine.cycle, idle, alive = engine, engine._memory._idle, weakref.ref(engine)
x = pt.ones(4, device=engine)
(x + x).numpy()
_native.submit, _batching._SECONDS = submit, 0.2
while not engine._memory._batcher._held:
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


def test_webgpu_sends_its_work_off_where_no_thread_can_start(monkeypatch):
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
            assert not engine._memory._batcher._held
        assert total.item() == 50


@pytest.mark.slow
def test_fences_and_other_engines_do_not_disturb_a_replay(backend):
    """On CUDA each new replay is a capture, during which no thread may wait for the device."""

    def work(engine):
        with engine.activate(), ThreadPoolExecutor(1) as other:
            for _ in range(5):
                x = pt.zeros((64, 64))
                step = pt.jit(lambda x=x: x.assign(x.mean(0) + x.mean(1, keepdims=True) - x + 1))
                for count in range(1, 21):
                    step()
                    waiting = other.submit(engine._memory.fence())
                    assert (x.numpy() == count).all()
                    waiting.result()
                    if engine._memory.exchange is not None:
                        engine._memory.exchange.wait_for_all()

    with open_engine(backend) as one, open_engine(backend) as two, ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (one, two)))


def test_an_opencl_build_stays_quiet_when_one_that_began_before_it_ends(engines, recwarn):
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


def test_a_closed_webgpu_engines_device_serves_the_next_and_no_other():
    with open_engine("webgpu") as first:
        (kept := first.pinned(4))[:] = 7
    with open_engine("webgpu") as second, open_engine("webgpu") as third:
        assert first._memory._device is second._memory._device is not third._memory._device
        assert (pt.asarray(kept, device=second) + 1).tolist() == [8] * 4


def test_an_engine_can_be_collected_while_its_last_work_is_sent_off(engines):
    """That is on a thread of the backend's. Stuck there, the collector would never run again."""
    engines("webgpu")
    done = python("-c", COLLECTED)
    assert (done.stdout, done.stderr, done.returncode) == ("False 1 True\n", "", 0)
