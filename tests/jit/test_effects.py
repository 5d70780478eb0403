"""A function that changes Python state gives the right result at every call."""

import collections
import dataclasses
import itertools
import random
import time
import uuid

import numpy as np
import pytest

import polytape as pt
from polytape import nn, optim
from polytape._runtime.executor import DeviceExecutor
from tests.jit.support import Box, counted


@pytest.fixture
def compilations(monkeypatch):
    found, compile = [], DeviceExecutor.compile

    def counting(*args, **options):
        found.append(1)
        return compile(*args, **options)

    monkeypatch.setattr(DeviceExecutor, "compile", counting)
    return found


def counter_in_a_cell():
    n = 0

    def function():
        nonlocal n
        n += 1
        return n

    return function


def counter_that_wraps():
    box = Box(n=0)

    def function():
        box.n = (box.n + 1) % 3
        return box.n

    return function


def counter_in_a_dict():
    d = collections.defaultdict(int)

    def function():
        d["n"] += 1
        return d["n"]

    return function


def counter_in_a_class():
    class Counter:
        n = 0

    def function(counter=Counter()):  # noqa: B008
        type(counter).n += 1
        return counter.n

    return function


def counter_in_an_array():
    n = np.zeros(1)

    def function():
        n[0] += 1
        return float(n[0])

    return function


def decaying_float():
    box = Box(beta=1.0)

    def function():
        box.beta *= 0.5
        return box.beta

    return function


def growing_list():
    items = []
    return lambda: items.append(1) or len(items)


def shrinking_list():
    items = list(range(100))
    return lambda: items.pop()


def iterator():
    numbers = itertools.count()
    return lambda: next(numbers)


def generator():
    numbers = (n * n for n in range(100))
    return lambda: next(numbers)


def iterator_in_python():
    class Numbers:
        n = 0

        def __next__(self):
            self.n += 1
            return self.n

    numbers = Numbers()
    return lambda: next(numbers)


def module_random():
    random.seed(0)
    return lambda: random.random() + random.uniform(0, 1) + random.choice([1, 2, 3])


def own_random():
    rng = random.Random(0)
    return lambda: rng.gauss(0, 1)


def numpy_random():
    np.random.seed(0)
    return lambda: np.random.rand()


def numpy_generator():
    box = Box(rng=np.random.default_rng(0))
    return lambda: pt.asarray(box.rng.normal(size=3).astype(np.float32)).sum()


def rebound_tensor():
    h = pt.ones(1)

    def function():
        nonlocal h
        h = h * 2 + 1
        return h

    return function


def rebound_attribute():
    cell = nn.Identity()
    cell.h = None

    def function():
        cell.h = pt.ones(1) if cell.h is None else cell.h * 2
        return cell.h

    return function


def swapped_tensors():
    box = Box(a=pt.ones(1), b=pt.zeros(1))

    def function():
        box.a, box.b = box.b, box.a
        return box.a.assign(box.a + box.b)

    return function


def list_of_tensors():
    cache = []

    def function():
        cache.append(pt.ones(1) * (len(cache) + 1))
        return pt.concat(cache).sum()

    return function


def state_in_a_new_object():
    box = Box(state=Box(h=pt.ones(1)))

    def function():
        box.state = Box(h=box.state.h + 1)
        return box.state.h

    return function


@pytest.mark.parametrize(
    "make",
    [
        *(counter_in_a_cell, counter_that_wraps, counter_in_a_dict, counter_in_a_class),
        *(counter_in_an_array, decaying_float, growing_list, shrinking_list, iterator, generator),
        *(iterator_in_python, module_random, own_random, numpy_random, numpy_generator),
        *(rebound_tensor, rebound_attribute, swapped_tensors, list_of_tensors),
        state_in_a_new_object,
    ],
)
def test_a_function_that_changes_its_state_matches_the_plain_function(reference, make):
    def results(wrap):
        advance = make()
        function = wrap(lambda: pt.ones(1) * advance())
        return [function().item() for _ in range(12)]

    assert results(pt.jit) == results(lambda function: function)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: time.perf_counter_ns() % 10**6,
        lambda: np.random.default_rng().random(),
        lambda: random.Random().random(),
        lambda: uuid.uuid4().int % 10**6,
    ],
)
def test_impure_functions_are_called_at_each_call(reference, draw):
    function = pt.jit(lambda: pt.ones(1) * draw())
    assert len({function().item() for _ in range(6)}) > 3


def test_a_file_is_read_at_each_call(reference, tmp_path):
    path = tmp_path / "scale"
    function = pt.jit(lambda: pt.ones(1) * int(path.read_text()))
    for n in (1, 2):
        path.write_text(str(n))
        assert function().item() == n


def test_a_locally_seeded_generator_is_not_state(reference):
    function, recordings = counted(lambda: pt.asarray(np.random.default_rng(0).normal(size=2)))
    function(), function()
    assert len(recordings) == 1


def test_gradient_accumulation_by_a_counter_compiles_a_few_programs(engine, compilations):
    w, count = nn.Parameter([0.0]), 0
    optimizer = optim.SGD([w], lr=1.0)

    @pt.jit
    def step(x):
        nonlocal count
        (w * x).sum().backward()
        count += 1
        if count % 12 == 0:
            optimizer.step()
            optimizer.zero_grad()

    for _ in range(36):
        step(pt.ones(1))
    assert (w.item(), count, len(compilations)) == (-36, 36, 2)


def test_new_constants_need_no_new_program(engine, compilations):
    function, rng = pt.jit(lambda x: x + rng.random(3, np.float32)), np.random.default_rng(0)
    found = [function(pt.zeros(3)).numpy() for _ in range(6)]
    assert np.array_equal(found, np.random.default_rng(0).random((6, 3), np.float32))
    assert len(compilations) == 2


def test_a_function_that_is_recorded_at_each_call_says_why(reference, caplog):
    for make in (counter_in_a_cell, numpy_random, iterator):
        function = pt.jit(make())
        for _ in range(12):
            function()
    first, second, third = caplog.messages
    assert "changes n," in first and "assign()" in first
    assert "np.random.rand" in second and "polytape.random" in second
    assert "the iterator numbers" in third


def test_stores_are_repeated_by_each_replay(reference):
    box, d = Box(), {}

    def plain(x):
        box.mode, box.last, d["parts"] = "done", x * 2, [x + 1, {"n": 1}]

    function, recordings = counted(plain)
    for n in (1, 2, 3):
        box.mode = None
        function(pt.asarray(n))
        assert (box.mode, box.last.item(), d["parts"][0].item()) == ("done", 2 * n, n + 1)
        assert d["parts"][1].pop("n") == 1
    assert len(recordings) == 1


def test_a_gradient_flows_through_a_stored_tensor(reference):
    w, box = nn.Parameter([1.0]), Box()

    @pt.jit
    def forward(x):
        box.penalty = (w * x).sum()

    forward(2.0), forward(3.0)
    box.penalty.backward()
    assert w.grad.item() == 3


def test_a_function_may_fill_a_cache_at_its_first_call(reference):
    box = Box(mask=None)

    def plain(x):
        if box.mask is None:
            box.mask = pt.arange(3) > 0
        return x * box.mask

    function, recordings = counted(plain)
    assert [function(pt.ones(3)).tolist() for _ in range(4)] == [[0, 1, 1]] * 4
    assert len(recordings) == 2


def test_results_are_rebuilt_for_each_call(reference):
    @dataclasses.dataclass
    class Output:
        value: pt.Tensor
        sizes: np.ndarray

    function, recordings = counted(lambda x: Output(x * 2, np.ones(2)))
    first = function(pt.ones(1))
    first.sizes[0] = 5
    second = function(pt.zeros(1))
    assert (first.value.item(), second.value.item(), second.sizes[0]) == (2, 0, 1)
    assert len(recordings) == 1


def test_a_change_of_requires_grad_persists(reference):
    w = nn.Parameter([1.0])

    @pt.jit
    def freeze():
        loss = (w * 2).sum()
        w.requires_grad = False
        return loss

    for _ in range(2):
        w.requires_grad = True
        freeze()
        assert not w.requires_grad


def test_a_call_that_fails_leaves_the_state_as_it_was(reference):
    box = Box(n=0, h=(h := pt.ones(1)))

    @pt.jit
    def function():
        box.n, box.h, box.new = box.n + 1, box.h + 1, 1
        return pt.ones(2) @ pt.ones(3)

    with pytest.raises(pt.ShapeError):
        function()
    assert vars(box).keys() == {"n", "h"} and box.n == 0 and box.h is h


@pytest.mark.parametrize(
    "change",
    [lambda d: d.update(n=d["n"] + 1), lambda d: d["log"].append(1), lambda d: d.update(x=0.5)],
)
def test_a_change_to_a_passed_container_is_refused(reference, change):
    with pytest.raises(pt.RecordingError, match="list or dict"):
        pt.jit(change)({"n": 0, "log": [], "x": 1.0})


def test_a_write_to_a_passed_array_is_refused(reference):
    @pt.jit
    def normalize(x):
        x /= 2
        return x

    with pytest.raises(pt.RecordingError, match="cannot write to the ndarray"):
        normalize(np.ones(2))
    assert normalize(np.float32(1)).item() == normalize(1.0).item() == 0.5


@pytest.mark.parametrize(
    ("make", "cause"),
    [(counter_in_a_cell, "changes n,"), (numpy_random, "np.random.rand"), (rebound_tensor, "h,")],
)
def test_no_tape_is_made_of_a_function_that_changes_what_it_reads(reference, make, cause):
    advance = make()
    function = pt.jit(lambda: pt.ones(1) * advance())
    for take in (function.tape, function.program):
        with pytest.raises(pt.RecordingError, match=cause):
            take()


def test_a_tape_leaves_out_what_the_function_stores(reference):
    box = Box(mask=None)

    @pt.jit
    def function(x):
        box.last = x + 1
        box.mask = pt.arange(2) > 0 if box.mask is None else box.mask
        return x * box.mask

    tape = function.tape(pt.ones(2))
    assert vars(box) == {"mask": None} and tape.outputs == ("output",)
    assert reference.run(tape, np.float32([3, 4])).tolist() == [0, 4]


def test_an_addition_to_a_set_happens_in_each_call(reference):
    dirty = set()
    function = pt.jit(lambda: dirty.add("w"))
    for _ in range(3):
        dirty.clear()
        function()
        assert dirty == {"w"}


def test_only_an_explicit_except_clause_can_catch_a_recording_error(reference):
    def read(x, error):
        try:
            return x * x.item()
        except error:
            return x

    with pytest.raises(pt.RecordingError, match="no value"):
        pt.jit(read)(pt.ones(1), Exception)
    assert pt.jit(read)(pt.ones(1), pt.RecordingError).item() == 1


def test_a_generator_function_is_refused():
    with pytest.raises(pt.ArgumentError, match="generator"):
        pt.jit(lambda: (yield))


def test_a_tape_may_capture_the_contents_of_a_file_but_not_the_clock(reference, tmp_path):
    (path := tmp_path / "scale").write_text("3")
    tape = pt.jit(lambda x: x * float(path.read_text())).tape(1.0)
    assert reference.run(tape, 2.0).item() == 6
    with pytest.raises(pt.RecordingError, match="perf_counter_ns"):
        pt.jit(lambda: pt.asarray(time.perf_counter_ns() % 2**31)).tape()
