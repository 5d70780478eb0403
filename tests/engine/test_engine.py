import numpy as np
import pytest

import polytape as pt
from tests.support import batch, close, normal, open_engine, python, trainer


def test_named_tensors_are_loaded_initialized_and_freed(engine):
    engine.load("a", normal(2, 3))
    assert engine.names() == ["a"]
    close(engine.retrieve("a"), normal(2, 3))
    engine.init_random("a", 0.5, 7)
    with pt.Engine("reference") as other:
        other.load("a", normal(2, 3))
        other.init_random("a", 0.5, 7)
        assert np.array_equal(engine.retrieve("a"), other.retrieve("a"))
    assert 0 < abs(engine.retrieve("a")).max() <= 0.5
    engine.free("a")
    with pytest.raises(KeyError, match="no tensor is called 'a'"):
        engine.retrieve("a")


def test_a_tape_finds_named_tensors_again(reference):
    total = reference.load("total", np.zeros(2, np.float32))
    data = pt.jit(lambda x: total.assign(total + x)).tape(1.0).to_bytes()
    with pt.Engine("reference") as other:
        other.run(data, 1.0)
        other.run(data, 2.0)
        assert other.retrieve("total").tolist() == [3, 3]
        other.load("total", np.zeros(3, np.float32))
        with pytest.raises(pt.TapeError, match="'total' as float32"):
            other.run(data, 1.0)


def test_a_program_checks_its_arguments_and_exposes_its_state(reference):
    x, y = batch(4, 3, 2)
    program = reference.compile(pt.jit(trainer(3, 2)[2]).tape(x, y))
    for arguments, message in [
        ((x,), "takes"),
        ((x[:2], y), "'x' was recorded as"),
        ((x, x[:, 0]), "int64"),
    ]:
        with pytest.raises(pt.PolytapeError, match=message):
            program(*arguments)
    program.state["lr"].assign(0)
    assert program(x, y).item() == program(x, y.tolist()).item()


def test_the_pool_is_bounded_and_its_statistics_add_up():
    with pt.Engine("reference", pool_bytes=10_000) as engine:
        tensors = [pt.asarray(np.zeros(1024, np.float32)) for _ in range(10)]
        memory = engine.memory()
        assert (memory.live_buffers, memory.live_bytes, memory.cached_bytes) == (10, 40960, 0)
        tensors.clear()
        memory = engine.memory()
        assert (memory.live_bytes, memory.cached_bytes, memory.peak_bytes) == (0, 8192, 40960)
        engine.clear_caches()
        assert engine.memory().cached_bytes == 0


def test_a_replay_allocates_nothing(engine):
    step = pt.jit(trainer(8, 12, 4)[2])
    batches = [tuple(map(pt.asarray, batch(16, 8, 4, seed))) for seed in range(9)]
    for _ in range(2):
        loss = step(*batches[0])
    before = engine.memory()
    for x, y in batches * 3:
        loss = step(x, y)
    after = engine.memory()
    assert (after.allocations, after.live_bytes) == (before.allocations, before.live_bytes)
    assert np.isfinite(loss.item())


def test_an_allocation_that_is_too_large_leaves_the_engine_working(engine):
    with pytest.raises((MemoryError, pt.CompileError)):
        pt.zeros((2**23, 2**23))
    assert (pt.ones(2) + 1).tolist() == [2, 2]


def test_a_new_eager_shape_compiles_nothing(backend):
    with open_engine(backend) as engine:
        close(pt.asarray(normal(30, 21)) + normal(21), normal(30, 21) + normal(21))
        kernels = len(engine.context.compiler.loader.kernels)
        for rows, columns in ((5, 7), (101, 33), (9, 301)):
            close(
                pt.asarray(normal(rows, columns)) + normal(columns),
                normal(rows, columns) + normal(columns),
            )
        assert len(engine.context.compiler.loader.kernels) == kernels


def test_tensors_move_between_engines_only_by_to(engine):
    x = pt.ones(2)
    with pt.Engine("reference") as other:
        with pytest.raises(pt.DeviceError, match=r"Tensor\.to"):
            x + pt.ones(2)
        y = x.to(other) + pt.ones(2)
        assert y.tolist() == [2, 2]
    with pytest.raises(pt.DeviceError, match="closed"):
        y.numpy()
    other.close()


FORK = """
import os, sys
import polytape as pt

def in_child(work):
    if os.fork() == 0:
        try:
            print(work(), flush=True)
        except pt.DeviceError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()

def compute():
    pt.use(sys.argv[1])
    return (pt.ones(1) + 1).item()

in_child(compute)
compute()
in_child(lambda: pt.ones(1))
in_child(compute)
"""


def test_a_fork_works_before_a_device_is_opened_and_is_refused_after(gpu):
    first, *later = python("-c", FORK, gpu.device.id).stdout.splitlines()
    assert first == "2.0" and len(later) == 2 and all("spawn" in line for line in later)


def test_a_process_waits_for_its_queued_work_before_it_exits(backend, engines):
    engines(backend)
    code = f"""
import polytape as pt
engine = pt.use("{backend}")
wait, engine.context.synchronize = engine.context.synchronize, lambda: print(wait())
pt.sort(pt.random.normal(100))
"""
    done = python("-c", code, env={"MESA_SHADER_CACHE_DISABLE": "true"})
    assert (done.returncode, done.stdout) == (0, "None\n"), done.stderr


def test_a_pinned_array_needs_integer_sizes_that_fit_in_memory(engine):
    with pytest.raises(pt.DTypeError, match="must be integers"):
        engine.pinned((2.5,))
    with pytest.raises(pt.OutOfMemoryError, match="no room"):
        engine.pinned((2**40, 2**20))
    assert engine.pinned(np.int64(3)).shape == (3,)
