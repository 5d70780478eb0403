import collections
import copy

import numpy as np
import pytest

import polytape as pt
from polytape import nn, optim
from polytape.nn import functional as F
from tests.jit.support import counted
from tests.support import batch, close, normal, trainer


def test_tensor_effects_happen_once_a_call_and_python_effects_once(engine):
    total = pt.zeros(3)
    step, recordings = counted(lambda x: total.assign(total + x))
    for calls in (1, 2, 3):
        step(np.ones(3, np.float32))
        assert total.tolist() == [calls] * 3
    assert len(recordings) == 1


def test_taking_a_tape_or_a_profile_changes_nothing(engine):
    total = pt.zeros(3)
    step = pt.jit(lambda x: total.assign(total + x))
    step(1.0)
    assert step.tape(1.0).state[0].data.tolist() == [1, 1, 1]
    program = step.program(1.0)
    assert [time.name for time in program.profile()] == [kernel.name for kernel in program.kernels]
    assert step(1.0).tolist() == [2, 2, 2]


def test_floats_and_arrays_are_inputs_and_the_rest_selects_a_recording(reference):
    function, recordings = counted(lambda x, scale, axis=0: (x * scale).sum(axis))
    close(function(normal(2, 3), 2.0), 2 * normal(2, 3).sum(0))
    close(function(normal(2, 3), 3.0), 3 * normal(2, 3).sum(0))
    assert len(recordings) == 1
    close(function(normal(2, 3), 3.0, axis=1), 3 * normal(2, 3).sum(1))
    function(normal(4, 3), 3.0)
    function(normal(2, 3), 4.0)
    assert len(recordings) == 3


def test_arguments_and_results_can_be_nested(reference):
    Pair = collections.namedtuple("Pair", "low high")
    found = pt.jit(lambda d: Pair(d["a"][0] - 1, {"b": d["a"][1] + 1}))({"a": [1.0, 2.0]})
    assert (found.low.item(), found.high["b"].item()) == (0, 3)
    with pytest.raises(pt.ArgumentError, match="hashable"):
        pt.jit(lambda x: x)({1, 2})


def test_writes_to_arguments_reach_the_caller_through_any_alias(engine):
    shared = pt.asarray([1.0])

    def function(a, b):
        a += 1
        return b * 10 + shared

    compiled = pt.jit(function)
    for _ in range(2):
        x, y = pt.asarray([1.0]), pt.asarray([5.0])
        assert (compiled(x, y).item(), x.item(), y.item()) == (51, 2, 5)
        assert (compiled(x, x).item(), x.item()) == (31, 3)
        assert (compiled(shared, y).item(), shared.item()) == (52, 2)
        shared.assign(1)


def test_results_never_share_with_arguments_or_state(engine):
    state = pt.asarray([1.0])

    @pt.jit
    def function(x):
        before = state.detach()
        state.assign(x)
        return x, before, state, state

    x = pt.asarray([2.0])
    first = function(x)
    function(pt.asarray([3.0]))
    x.assign(9)
    assert [y.item() for y in first] == [2, 1, 2, 2] and state.item() == 3


def test_reading_a_value_while_recording_says_what_to_do(reference):
    state = pt.ones(1)
    for function in (lambda x: x.item(), lambda x: 1 if x > 0 else 2, lambda x: state.numpy()):
        with pytest.raises(pt.RecordingError, match="return it"):
            pt.jit(function)(pt.ones(()))


def test_a_recorded_tensor_cannot_be_used_afterwards(reference):
    kept = []
    pt.jit(lambda x: kept.append(x + 1))(pt.ones(()))
    (x,) = kept
    for use in (x.item, lambda: x + 1, lambda: pt.ones(1) + x, lambda: pt.jit(lambda: x * 2)()):
        with pytest.raises(pt.RecordingError, match="return it from the function"):
            use()


def test_a_recording_that_fails_changes_nothing(reference):
    state = pt.ones(1)
    with pytest.raises(pt.ShapeError):
        pt.jit(lambda: state.assign(5) + pt.ones((2, 2)) @ pt.ones(3))()
    assert (state + 1).item() == 2


def test_flags_and_frozen_or_replaced_parameters_select_the_recording(reference):
    class Scaled(nn.Module):
        def __init__(self):
            self.weight = nn.Parameter([2.0])

        def forward(self, x):
            return x * self.weight if self.training else x

    model = Scaled()
    function, recordings = counted(model)
    assert [function(1.0).item(), model.eval() and function(1.0).item()] == [2, 1]
    assert model.train() and function(1.0).requires_grad and len(recordings) == 2
    model.weight.requires_grad = False
    assert not function(1.0).requires_grad
    model.weight = nn.Parameter([7.0])
    assert function(1.0).item() == 7


def test_a_step_matches_the_plain_function_with_a_changing_learning_rate(engine):
    x, y = batch(16, 8, 4)

    def losses(wrap):
        model, optimizer, step = trainer(8, 12, 4)
        step, found = wrap(step), []
        for i in range(4):
            optimizer.param_groups[0]["lr"] = 0.1 / (i + 1)
            found.append(step(x, y).item())
        return found, model

    with pt.Engine("reference"):
        expected, _ = losses(lambda step: step)
    recordings = []
    found, model = losses(lambda step: pt.jit(lambda *args: recordings.append(1) or step(*args)))
    close(found, expected)
    assert len(recordings) == 1
    assert all(parameter.grad is None for parameter in model.parameters())


def test_gradients_that_are_not_zeroed_first_accumulate(engine):
    w = pt.asarray([1.0, 2.0], requires_grad=True)
    add = pt.jit(lambda x: (w * x).sum().backward())
    add(1.0)
    first = w.grad
    add(2.0)
    add(3.0)
    assert first.tolist() == [1, 1] and w.grad.tolist() == [6, 6]
    w.grad = None
    add(5.0)
    assert w.grad.tolist() == [5, 5]


def test_a_step_may_zero_its_gradients_last(reference):
    w = pt.asarray([1.0], requires_grad=True)
    optimizer = pt.optim.SGD([w], lr=1.0)

    @pt.jit
    def step():
        (w * 2).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    (w * 10).backward()
    step()
    step()
    assert w.item() == 1 - 2 - 12 - 2 and w.grad is None


def test_backward_passes_through_a_call_with_the_state_that_it_saw(engine):
    w = pt.asarray(normal(3, 3), requires_grad=True)

    def function(x):
        return F.softmax(x @ w) * pt.random.uniform((2, 3)), w.detach() * 2

    def gradients(function):
        pt.manual_seed(3)
        w.assign(normal(3, 3)).grad = None
        x = pt.asarray(normal(2, 3), requires_grad=True)
        y, constant = function(x * 2)
        w.assign(0)
        assert not constant.requires_grad
        (y * y).sum().backward()
        return x.grad, w.grad

    for found, expected in zip(gradients(pt.jit(function)), gradients(function), strict=True):
        close(found, expected)


def test_backward_inside_cannot_silently_stop_at_an_outside_history(reference):
    outside = pt.asarray([1.0], requires_grad=True) * 2
    with pytest.raises(pt.GradientError, match="computed outside"):
        pt.jit(lambda x: (x * 2).backward())(outside)


def test_a_call_inside_another_is_inlined(gpu):
    inner = pt.jit(lambda x, scale: x * scale)
    outer = pt.jit(lambda x: inner(inner(x, 2.0), 3.0) + 1)
    close(outer(normal(4)), normal(4) * 6 + 1)
    assert len(outer.program(normal(4)).kernels) == 1


def test_a_method_is_recorded_for_each_instance(reference):
    class Counter:
        def __init__(self):
            self.count = pt.zeros(())

        @pt.jit
        def add(self, x):
            self.count += x

    a, b = Counter(), Counter()
    a.add(1.0), b.add(5.0), a.add(1.0)
    assert (a.count.item(), b.count.item()) == (2, 5)


def test_a_function_without_state_follows_the_current_engine(engines, backend):
    function = pt.jit(lambda x: x + 1)
    for name in ("reference", backend, "reference"):
        with engines(name).activate() as engine:
            assert function(1.0).device is engine


def test_gradients_that_a_step_zeroes_and_never_reads_are_kept(engine):
    w = pt.asarray([1.0], requires_grad=True)
    optimizer = pt.optim.SGD([w], lr=1.0)

    @pt.jit
    def micro_batch(first, last):
        if first:
            optimizer.zero_grad()
        w.sum().backward()
        if last:
            optimizer.step()

    for expected in (-1, -3):
        micro_batch(True, False), micro_batch(False, True)
        assert w.item() == expected


def test_gradients_that_a_step_only_reads_or_clips_are_kept(engine):
    a, b = (pt.asarray([0.0], requires_grad=True) for _ in range(2))
    optimizer = optim.SGD([a, b], 1.0)

    @pt.jit
    def part(first):
        if first:
            optimizer.zero_grad()
            a.assign(a.detach() * 1)
        (a + b).sum().backward()
        nn.utils.clip_grad_value_(b, 1.5)
        return a.grad.max()

    for _ in range(2):
        assert [part(first).item() for first in (True, False)] == [1, 2]
        optimizer.step()
    assert (a.item(), b.item()) == (-4, -3)


def test_a_result_that_gets_no_gradient_propagates_none(engine):
    a, b = (pt.asarray([0.0, 1.0], requires_grad=True) for _ in range(2))
    loss, norm = pt.jit(lambda: ((a * 2).sum(), (pt.sqrt(a * a) + b).sum()))()
    loss.backward()
    assert a.grad.tolist() == [2, 2] and b.grad is None
    norm.backward()
    assert b.grad.tolist() == [1, 1]


def test_a_written_tensor_takes_the_history_of_its_new_value(reference):
    w, total = pt.asarray([1.0, 2.0], requires_grad=True), pt.zeros(())
    add = pt.jit(lambda total, x: total.assign(total * 2 + (w * x).sum()).detach())
    for x in (1.0, 10.0, 100.0):
        add(total, x)
    total.backward()
    assert w.grad.tolist() == [124, 124]
    pt.jit(lambda: total.assign(0))()
    assert not total.requires_grad


def test_the_learning_rate_can_change_inside_a_step(reference):
    group = pt.optim.SGD([pt.asarray([1.0], requires_grad=True)], lr=1.0).param_groups[0]

    @pt.jit
    def decay():
        group["lr"] *= 0.5

    decay(), decay(), decay()
    assert group["lr"] == 0.125


def test_any_array_is_an_input(reference):
    class Foreign:
        data = np.ones(2)

        def __array__(self, dtype=None, copy=None):
            return self.data

    function, x = pt.jit(lambda x: x.sum()), Foreign()
    function(x)
    x.data = np.full(2, 5.0)
    assert function(x).item() == 10


def test_a_rebound_name_is_detected(reference):
    h = pt.asarray(1.0)
    double = pt.jit(lambda: h * 2)
    double()
    h = pt.asarray(5.0)
    assert double().item() == 10
    with pytest.raises(pt.RecordingError, match="list or dict"):
        pt.jit(lambda d: d.update(h=d["h"] + 1))({"h": h})
    assert h.item() == 5


def test_a_copied_model_has_its_own_recordings_and_can_be_loaded_in_a_step(reference):
    model = nn.Linear(2, 1)
    model.fast = pt.jit(model.forward)
    before = model.fast(normal(2)).item()
    target = copy.deepcopy(model)
    model.bias.assign(9)
    assert target.fast(normal(2)).item() == before
    pt.jit(lambda: target.load_state_dict(model.state_dict()))()
    assert target.fast(normal(2)).item() == model.fast(normal(2)).item() != before


def test_an_inference_tape_has_the_modules_names(reference):
    model = nn.Sequential(nn.Linear(4, 3))
    assert list(pt.jit(model).program(normal(4)).state) == ["0.weight", "0.bias"]
