"""When and where a failed device-side check raises its error."""

import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import polytape as pt
from polytape import nn
from polytape.nn import functional as F
from tests.support import BACKENDS, batch, open_engine, python, trainer


def lookup(x, i):
    return x[i]


def fail():
    return lookup(pt.asarray([7.0, 8.0, 9.0]), pt.asarray([3]))


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


READS = {
    "numpy": lambda x, _: x.numpy(),
    "item": lambda x, _: x.item(),
    "print": lambda x, _: repr(x),
    "asarray": lambda x, _: np.asarray(x),
    "dlpack": lambda x, _: x.__dlpack__(),
    "synchronize": lambda x, _: x.device.synchronize(),
    "another-tensor": lambda x, _: pt.asarray([1]).tolist(),
    "a-large-tensor": lambda x, _: pt.asarray(np.ones(5000)).numpy(),
    "an-empty-tensor": lambda x, _: x[:0].numpy(),
    "buffer": lambda x, _: pt.Buffer.from_array(x).read(),
    "checkpoint": lambda x, path: pt.save_checkpoint(path, x=x),
    "tape": lambda x, path: pt.jit(lambda: x + 1).tape().save(path),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_each_kind_of_read_raises_once(engine, read, tmp_path):
    result = fail()
    with pytest.raises(
        pt.IndexingError, match="indexing: an index is out of range for an axis of 3"
    ):
        read(result, tmp_path / "saved")
    assert not list(tmp_path.iterdir())
    assert np.isnan(result.item())
    assert lookup(pt.asarray([7, 8, 9]), pt.asarray([-1])).tolist() == [9]


@pytest.mark.parametrize("way", ["eager", "jit", "program"])
def test_the_first_check_to_fail_is_named_with_its_line(engine, way):
    line = next_line() + 1

    def function(x, i, j):
        first = pt.take(x, i)
        return first + pt.take_along_axis(x, j)

    x, good, bad = pt.asarray([1, 2]), pt.asarray([0, 1]), pt.asarray([0, 2])
    call = function if way == "eager" else pt.jit(function)
    if way == "program":
        call = engine.compile(call.tape(x, good, good).to_bytes())
    for runs, expected in [
        ([(bad, bad)], rf"^take: .* test_error_words.py:{line + 1} function"),
        ([(good, bad), (bad, good), (good, good)], rf"^take_along_axis: .*:{line + 2} function"),
    ]:
        results = [call(x, *indices) for indices in runs]
        with pytest.raises(pt.IndexingError, match=expected):
            results[-1].numpy()
    assert call(x, good, good).tolist() == [2, 4]


def test_a_result_that_jit_drops_is_still_checked(engine):
    result = pt.jit(lambda x, i: (x[i], x + 1)[1])(pt.zeros(2), pt.asarray(2))
    with pytest.raises(pt.IndexingError):
        result.numpy()


def test_a_gradient_through_a_jit_call_reports_the_error_once(engine):
    w = nn.Parameter(pt.ones(3))
    pt.jit(lookup)(w, pt.asarray([1, 3])).sum().backward()
    with pytest.raises(pt.IndexingError):
        w.grad.numpy()
    assert w.grad.tolist() == [0, 1, 0]


def test_a_program_that_is_inlined_keeps_its_checks(reference):
    program = reference.compile(pt.jit(lookup).tape(pt.zeros(2), pt.asarray(0)))
    with pytest.raises(pt.IndexingError):
        pt.jit(lambda x, i: program(x, i + 1))(pt.zeros(2), pt.asarray(1)).item()


def test_a_tape_without_origins_still_names_the_op(reference):
    tape = pt.jit(pt.take).tape(pt.zeros(2), pt.asarray(0)).to_bytes(origins=False)
    with pytest.raises(pt.IndexingError, match=r"take: .* without source lines"):
        reference.run(tape, np.zeros(2, np.float32), 2).item()


def test_profiling_and_tuning_set_no_error(backend):
    with open_engine(backend, tune="full") as engine:
        x, i = pt.asarray([5.0]), pt.asarray([0] * 64)
        program = pt.jit(lambda x, i: (x[i + 1] + x[i]).sum()).program(x, i)
        assert len(program.profile()) == len(program.profile(x, i)) > 0
        engine.synchronize()


def test_a_threads_error_goes_to_that_thread_and_to_no_other(engine):
    shared, x = pt.jit(lookup), pt.asarray([7, 8, 9])
    good, bad = pt.asarray([0]), pt.asarray([3])
    with ThreadPoolExecutor(1) as other:
        result = other.submit(shared, x, bad).result()
        assert shared(x, good).tolist() == [7]
        engine.synchronize()
        with pytest.raises(pt.IndexingError):
            other.submit(result.numpy).result()


@pytest.mark.parametrize("use", [lambda x: x, lambda x: x + 1])
def test_a_thread_that_uses_an_invalid_result_of_another_gets_the_error(engine, use):
    with ThreadPoolExecutor(1) as other:
        result = other.submit(lookup, pt.zeros(3), pt.asarray(3)).result()
        with pytest.raises(pt.IndexingError):
            use(result).item()


def test_the_error_of_a_thread_that_has_ended_goes_to_the_next_read(engine):
    x = pt.zeros(3)
    thread = threading.Thread(target=lookup, args=(x, pt.asarray(3)))
    thread.start()
    thread.join()
    with pytest.raises(pt.IndexingError):
        x.numpy()


@pytest.mark.parametrize("name", BACKENDS)
def test_closing_raises_an_error_that_was_never_read(name):
    engine = open_engine(name)
    with pytest.raises(pt.IndexingError), engine:
        fail()
    with pytest.raises(pt.DeviceError, match="closed"):
        engine.synchronize()
    engine.close()


def test_closing_during_another_exception_logs_the_error(caplog):
    with pytest.raises(KeyError), pt.Engine("reference"):
        fail()
        raise KeyError
    assert "IndexingError: indexing" in caplog.text


def test_an_error_that_is_pending_at_exit_is_printed():
    done = python("-c", "import polytape as pt; pt.zeros(2)[pt.asarray(2)]")
    assert "IndexingError: indexing" in done.stderr and "Traceback" not in done.stderr


def test_a_small_read_takes_one_transfer_with_checks_pending_or_not(backend):
    reads = []

    def counted(device):
        read = device.read
        device.read = lambda *arguments: reads.append(arguments) or read(*arguments)
        return device

    with open_engine(backend, wrap=counted) as engine:
        result = lookup(pt.asarray([7, 8, 9]), pt.asarray([1]))
        assert (result.tolist(), result.tolist()) == ([8], [8])
        engine.synchronize()
        assert len(reads) == 2


def test_checking_labels_adds_no_launch_to_a_training_step(unchained):
    def launches(prepare):
        step = trainer(64, 32, 10)[2]
        program = pt.jit(lambda x, y: step(x, prepare(y))).program(*batch(128, 64, 10))
        return len(program.kernels), any("set_error_word" in k.ops for k in program.kernels)

    (checked, sets), (proved, also_sets) = launches(lambda y: y), launches(lambda y: y % 10)
    assert sets and not also_sets
    # A device that cannot fuse kernels with barriers horizontally launches the check separately.
    assert checked <= proved + (not unchained.limits.branch_barriers)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[pt.arange(3) + 1],
        lambda x, i: x[pt.asarray([0, -4])],
        lambda x, i: x[x.argmax()],
        lambda x, i: x[pt.argsort(x)[::-1]],
        lambda x, i: x[i % 4],
        lambda x, i: x[pt.where(i > 0, i.clip(0, 3), 0)],
        lambda x, i: F.embedding(i.clip(0, 3), x[:, None]),
        lambda x, i: pt.topk(x, 2).values + pt.sort(x)[0],
        lambda x, i: (i > 0).sum() + i.astype(pt.int8).sum() + pt.arange(1000).sum(),
        lambda x, i: (i % 100) @ (i % 100),
    ],
)
def test_an_index_that_is_provably_in_range_is_not_checked(engines, function):
    with engines("opencl").activate():
        kernels = pt.jit(function).program(pt.zeros(4), pt.asarray([1, 2])).kernels
    assert kernels and not any("set_error_word" in kernel.ops for kernel in kernels)


@pytest.mark.parametrize(
    "index",
    [
        lambda i: i % 5,
        lambda i: i.clip(0, 3) + 1,
        lambda i: i.clip(0, 3) * 2**30 // 2**30 * 3,
        lambda i: i.clip(0, 200).astype(pt.int8) * 32,
        lambda i: pt.searchsorted(pt.arange(4), i),
    ],
)
def test_an_index_just_beyond_what_can_be_proved_is_checked(reference, index):
    with pytest.raises(pt.IndexingError):
        pt.jit(lambda x, i: x[index(i)])(pt.zeros(4), pt.asarray([2, 4])).numpy()
