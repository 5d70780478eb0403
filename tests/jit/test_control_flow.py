import numpy as np
import pytest

import polytape as pt
from polytape import nn
from tests.jit.support import Box, counted
from tests.support import close, normal


def unrolled(f, carry, xs, reverse=False):
    ys = []
    for x in pt.unstack(xs)[:: -1 if reverse else 1]:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, pt.stack(ys[:: -1 if reverse else 1])


def recurrence(scan, reverse, h, xs, weight):
    def step(h, x):
        h = pt.tanh(h @ weight + x)
        return h, h * x.detach()

    h, ys = scan(step, h, xs, reverse=reverse)
    return (h * h).sum() + pt.sin(ys).sum()


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_has_the_gradients_of_its_unrolled_loop(engine, reverse):
    def gradients(scan, *given):
        return pt.grad(lambda *x: recurrence(scan, reverse, *x), (0, 1, 2))(*given)

    function, recordings = counted(lambda *given: gradients(pt.scan, *given))
    for steps in (4, 7, 1, 2, 30):
        given = normal(3, 5), normal(steps, 3, 5), normal(5, 5) / 3
        found = [x.numpy() for x in function(*given)]
        with pt.Engine("reference"):
            for pair in zip(found, gradients(unrolled, *map(pt.asarray, given)), strict=True):
                close(*pair, 1e-4)
    assert len(recordings) == 2


def test_a_scan_has_second_derivatives(reference):
    def curvature(scan, weight):
        first = pt.grad(
            lambda w: recurrence(scan, False, pt.ones((2, 3)), pt.asarray(normal(4, 2, 3)), w)
        )
        return pt.grad(lambda w: (first(w) ** 2).sum())(weight)

    weight = pt.asarray(normal(3, 3) / 2)
    close(pt.jit(lambda w: curvature(pt.scan, w))(weight), curvature(unrolled, weight), 1e-4)


@pytest.mark.parametrize("wrap", [pt.jit, lambda function: function])
def test_a_scan_takes_nested_values_a_length_or_no_steps(engine, wrap):
    def fibonacci(steps):
        step = lambda pair, _: ({"a": pair["b"], "b": pair["a"] + pair["b"]}, (pair["a"], None))  # noqa: E731
        return pt.scan(step, {"a": 0, "b": 1}, length=steps)

    for steps in (6, 0):
        final, (numbers, nothing) = wrap(fibonacci)(steps)
        assert (numbers.tolist(), nothing) == ([0, 1, 1, 2, 3, 5][:steps], None)
        assert final["a"].item() == (8 if steps else 0)


def test_a_scan_compiles_the_same_kernels_for_any_number_of_steps(gpu):
    layer, counts = nn.GRU(4, 8), []
    for steps in (10, 1000):
        tape = pt.jit(lambda x: pt.grad(lambda x: layer(x)[0].sum())(x)).tape(normal(steps, 2, 4))
        counts.append((len(tape.graph.commands), len(gpu.compile(tape).kernels)))
    assert counts[0][0] == counts[1][0] and abs(counts[0][1] - counts[1][1]) <= 2


def test_a_body_writes_state_and_draws_random_numbers_in_each_step(engine):
    def run(wrap):
        pt.manual_seed(1)
        total = pt.zeros(3)

        def step(_, x):
            total.assign(total + x)
            return None, pt.random.uniform((3,))

        function = wrap(lambda xs: pt.scan(step, None, xs)[1])
        return [*(function(normal(5, 3)).numpy() for _ in range(2)), total.numpy()]

    for pair in zip(run(pt.jit), run(lambda function: function), strict=True):
        close(*pair)


def test_a_bad_index_in_a_body_raises(engine):
    table = pt.arange(4)
    function = pt.jit(lambda rows: pt.scan(lambda total, i: (total + table[i], None), 0, rows)[0])
    assert function(np.int32([1, 3, 2])).item() == 6
    with pytest.raises(IndexError):
        function(np.int32([1, 9, 2])).item()


def test_a_cond_runs_and_differentiates_only_one_branch(engine):
    scale = pt.asarray(3.0)

    def f(x):
        return pt.cond(x.min() > 0, lambda x: pt.log(x) * scale, lambda x: x * x, x).sum()

    function, recordings = counted(lambda x: (f(x), pt.grad(f)(x)))
    for x, value, slope in (([1, 2], 3 * np.log(2), [3, 1.5]), ([0, -2], 4, [0, -4])):
        for pair in zip(function(np.float32(x)), (value, slope), strict=True):
            close(*pair)
    assert len(recordings) == 1


def test_a_while_loop_runs_from_a_tape(engine):
    def collatz(n):
        def step(state):
            n, count = state
            return pt.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

        return pt.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]

    program = engine.compile(pt.jit(collatz).tape(np.int32(6)).to_bytes())
    assert [program(np.int32(n)).item() for n in (6, 1, 27, 2)] == [8, 0, 111, 1]


def test_a_while_loop_has_no_gradient_under_jit(reference):
    loss = lambda x: pt.while_loop(lambda x: x < 9, lambda x: x * 2, x)  # noqa: E731
    with pytest.raises(pt.GradientError, match="while_loop"):
        pt.jit(pt.grad(loss))(pt.asarray(1.0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: pt.scan(lambda c, r: (r, r), x[0, 0], x), pt.ShapeError, "the carry must stay"),
        (lambda x: pt.scan(lambda c, r: c, x[0], x), pt.ArgumentError, r"return \(carry, y\)"),
        (lambda x: pt.scan(lambda c, r: (c, r), 0, (x, x.T)), pt.ShapeError, "2 steps need"),
        (lambda x: pt.scan(lambda c, r: (c, r), 0), pt.ArgumentError, "give xs or a length"),
        (lambda x: pt.cond(x > 0, abs, abs, x), pt.ShapeError, "pred must be a scalar"),
        (lambda x: pt.cond(True, x, x), pt.ArgumentError, "true_fun must be a function"),
        (lambda x: pt.while_loop(pt.sum, abs, x), pt.DTypeError, "must return a bool scalar"),
    ],
)
def test_bad_control_flow_is_reported_with_and_without_jit(reference, call, error, message):
    for function in (call, pt.jit(call)):
        with pytest.raises(error, match=message):
            function(pt.ones((2, 3)))


def test_branches_must_agree_under_jit(reference):
    with pytest.raises(pt.ShapeError, match="false_fun must return what true_fun does"):
        pt.jit(lambda x: pt.cond(x[0] > 0, abs, pt.sum, x))(pt.ones(3))


def test_a_value_cannot_leave_a_body_by_the_side(reference):
    def leaky(xs):
        seen = []
        pt.scan(lambda _, x: (seen.append(x + 1), None), None, xs)
        return seen[0] * 2

    with pytest.raises(pt.RecordingError, match="scan"):
        pt.jit(leaky)(pt.ones((2, 3)))


@pytest.mark.parametrize("layer", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_recurrent_layer_ignores_the_padding_after_each_length(engine, layer):
    model, x, lengths = layer(3, 4, 2, bidirectional=True), normal(5, 3, 3).copy(), [5, 2, 1]
    x[2:, 1] = np.nan
    first = lambda state: state[0] if layer is nn.LSTM else state  # noqa: E731
    outputs, state = pt.jit(lambda x, n: model(x, lengths=n))(x, np.int32(lengths))
    for i, length in enumerate(lengths):
        alone, final = model(x[:length, i])
        close(outputs[:length, i], alone, 1e-4)
        close(first(state)[:, i], first(final), 1e-4)
        assert not outputs[length:, i].numpy().any()
    with pytest.raises(pt.ArgumentError, match="a length must be from 0"):
        model(x, lengths=[6, 1, 1])[0].numpy()


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_is_right_where_the_device_has_it_unrolled(gpu, reverse):
    function = pt.jit(
        pt.grad(lambda *x: recurrence(pt.scan, reverse, *x), (0, 1, 2)), dynamic=False
    )
    with pt.Engine(gpu.device.id, limits={"chain": 1}):
        for steps in (3, 8, 14):
            given = normal(3, 5), normal(steps, 3, 5), normal(5, 5) / 3
            found = [x.numpy() for x in function(*given)]
            with pt.Engine("reference"):
                for pair in zip(found, function(*given), strict=True):
                    close(*pair, 1e-4)


@pytest.mark.parametrize("where", ["step", "loss", "scan"])
def test_an_optimizer_never_steps_a_parameter_whose_branch_did_not_run(reference, where):
    a, b, shared = (nn.Parameter([1.0]) for _ in range(3))

    def branches(x):
        return pt.cond(x.sum() > 0, lambda: a * shared * x, lambda: b * shared * x).sum()

    def loss(x):
        return (
            pt.scan(lambda _, row: (None, branches(row)), None, x[None])[1].sum()
            if where == "scan"
            else branches(x)
        )

    step = (
        (lambda x: pt.jit(loss)(x).backward())
        if where == "loss"
        else pt.jit(lambda x: loss(x).backward())
    )
    with pytest.raises(pt.GradientError, match="only one branch of a cond uses"):
        step(pt.asarray([2.0]))
    assert shared.grad is None
    a.grad, b.grad = pt.zeros(1), pt.zeros(1)
    step(pt.asarray([2.0]))
    assert [x.grad.item() for x in (a, b, shared)] == [2, 0, 2]


def test_a_body_cannot_change_python_state(reference):
    settings, box = {"scale": 1.0}, Box(count=0)

    def counting(x):
        count = 0

        def step(total, row):
            nonlocal count
            count += 1
            return total + row * count, None

        return pt.scan(step, 0.0, x)[0]

    def storing():
        box.count = 5

    for function in (
        counting,
        lambda x: pt.cond(x[0] > 9, lambda: settings.update(scale=2.0), lambda: None),
        lambda x: pt.cond(x[0] > 9, lambda: None, storing),
    ):
        with pytest.raises(pt.RecordingError, match="its Python code runs once"):
            pt.jit(function)(pt.ones(4))
    assert box.count == 0


@pytest.mark.parametrize(
    ("make", "advance"),
    [
        (lambda: {"count": 0}, lambda x: x.update(count=x["count"] + 1)),
        (lambda: [[]], lambda x: x[0].append(1)),
        (lambda: Box(), lambda x: setattr(x, "seen", True)),
        (lambda: np.zeros(2), lambda x: x.fill(1)),
        (lambda: iter([1, 2, 3]), next),
        (lambda: (i for i in range(9)), next),
        (lambda: np.random.default_rng(0), lambda x: x.random()),
    ],
)
def test_a_body_cannot_change_what_the_same_call_has_made(reference, make, advance):
    def function(xs):
        state = make()

        def step(total, x):
            advance(state)
            return total + x, None

        return pt.scan(step, 0.0, xs)[0]

    with pytest.raises(pt.RecordingError, match="changes state, but under jit"):
        pt.jit(function)(pt.ones(3))


def test_a_branch_cannot_fill_an_empty_attribute(reference):
    box = Box(found=None)

    def storing():
        box.found = 1

    with pytest.raises(pt.RecordingError, match="its Python code runs once"):
        pt.jit(lambda x: pt.cond(x[0] > 9, storing, lambda: None))(pt.ones(3))
    assert box.found is None


def test_a_body_can_call_layers_that_have_state(reference):
    def results(wrap):
        pt.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.GRUCell(3, 2))

        def step(_, x):
            with pt.no_grad():
                return None, model(x)

        return wrap(lambda xs: pt.scan(step, None, xs)[1])(pt.asarray(normal(4, 5, 3)))

    close(results(pt.jit), results(lambda function: function), 1e-4)


def test_a_body_can_read_a_float_that_changes_between_calls(reference):
    rate, box = 1.0, Box(gain=1.0)
    function, recordings = counted(
        lambda x: pt.scan(lambda a, b: (a + b * rate * box.gain, None), 0.0, x)[0]
    )
    for rate in (1.0, 2.0, 3.0, 4.0):
        box.gain = rate + 1
        assert function(pt.ones(3)).item() == 3 * rate * box.gain
    assert len(recordings) == 2
