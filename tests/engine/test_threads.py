"""Threads can share an engine, or use one each."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import polytape as pt
from tests.support import batch, close, open_engine, python, trainer

THREADS = 4


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def run_in_threads(work):
    start = threading.Barrier(THREADS)

    def started(number):
        start.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(started, range(THREADS)))


def test_calls_of_one_function_are_serialized_from_the_first_call(engine):
    total = pt.zeros(4)
    step = pt.jit(lambda x: total.assign(total + x))
    seen = run_in_threads(lambda _: [step(1.0)[0].item() for _ in range(50)])
    assert sorted(x for own in seen for x in own) == list(range(1, 50 * THREADS + 1))


def test_eager_ops_and_gradients_of_threads_do_not_interfere(engine):
    def work(number):
        x = pt.asarray(np.full(5, number, np.float32), device=engine, requires_grad=True)
        for _ in range(30):
            (x * x + 1).sum().backward()
        return x.grad.tolist()

    assert run_in_threads(work) == [[60 * number] * 5 for number in range(THREADS)]


def test_threads_never_get_the_same_random_numbers():
    with pt.Engine("reference") as engine:

        def work(_):
            with engine.activate():
                return [pt.random.uniform(2).numpy().tobytes() for _ in range(100)]

        assert len({draw for own in run_in_threads(work) for draw in own}) == 100 * THREADS


def test_threads_can_evict_each_others_recordings(reference):
    step = pt.jit(lambda x, n: x + n, cache_size=1)
    x = pt.zeros(())
    assert run_in_threads(lambda n: {step(x, n).item() for _ in range(100)}) == [{0}, {1}, {2}, {3}]


@pytest.mark.slow
def test_each_thread_trains_on_an_engine_of_its_own(engine):
    x, y = batch(6, 4, 3)
    tape = pt.jit(trainer(4, 5, 3)[2]).tape(x, y)

    def work(_):
        with open_engine(engine.device.id) as own:
            step = own.compile(tape)
            return [step(x, y).item() for _ in range(50)]

    close(run_in_threads(work), [work(0)] * THREADS)


def test_a_thread_gets_an_error_when_another_closes_its_engine(engine):
    own = open_engine(engine.device.id)
    x, step, running = pt.ones(64, device=own), pt.jit(lambda x: x + 1), threading.Semaphore(0)

    def work(number):
        if not number:
            for _ in range(5 * THREADS):
                running.acquire()
            return own.close()
        with pytest.raises(pt.DeviceError, match="closed"):
            while True:
                running.release()
                assert step(x + x).numpy()[0] == 3

    run_in_threads(work)


FIRST_USE = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import polytape as pt

def work(number):
    start.wait()
    if number % 2:
        from polytape.nn import functional as F
        return F.relu(pt.ones(1)).item()
    with pt.Engine(sys.argv[1]):
        return pt.ones(1).item()

sys.setswitchinterval(1e-5)
start = threading.Barrier(6)
print(list(ThreadPoolExecutor(6).map(work, range(6))))
"""


@pytest.mark.slow
def test_the_first_use_of_polytape_can_be_in_several_threads_at_once(engine):
    done = python("-c", FIRST_USE, engine.device.id)
    assert (done.stdout, done.stderr) == (f"{[1.0] * 6}\n", "")
