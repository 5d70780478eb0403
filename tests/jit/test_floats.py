"""A Python float behaves the same under jit as outside, however the function reaches it."""

import collections
import json
import math

import numpy as np
import pytest

import polytape as pt
from polytape import nn
from polytape.nn import functional as F
from tests.jit.support import counted

VALUES = (0.1, 1700000001.5, 0.25, -0.0, 70000.0, -3.3)


def tensor(dtype):
    return pt.asarray(np.array([1, 2, 3]), dtype=dtype)


def written(dtype, s):
    x = tensor(dtype)
    x[1] = s
    return x


def caught(function, error):
    try:
        return function()
    except error:
        return 7


# These functions never need the float's value in Python.
INPUTS = {
    "float64": lambda s: tensor(pt.float64) * s,
    "float32": lambda s: s - tensor(pt.float32),
    "float16": lambda s: tensor(pt.float16) / s,
    "bfloat16": lambda s: tensor(pt.bfloat16) + s,
    "complex128": lambda s: tensor(pt.complex128) * s,
    "int32": lambda s: tensor(pt.int32) * s,
    "compared": lambda s: tensor(pt.float64) / 10 == s,
    "compared with halves": lambda s: (tensor(pt.float16) / 10) < s,
    "in double precision": lambda s: tensor(pt.float32) * (s - 1700000000) * -(abs(s / 3) ** 2),
    "where": lambda s: pt.where(tensor(pt.int32) > 1, tensor(pt.float64), s),
    "clip": lambda s: pt.clip(tensor(pt.float64), max=s),
    "maximum": lambda s: pt.maximum(s, tensor(pt.float16)),
    "full": lambda s: pt.full(2, s, dtype=pt.float64),
    "asarray": lambda s: pt.asarray(s) * tensor(pt.float16),
    "function": lambda s: pt.tanh(s),
    "power": lambda s: pt.pow(tensor(pt.float64) / 4, s),
    "assigned": lambda s: written(pt.float64, s),
    "random": lambda s: pt.random.normal(3, mean=s, seed=0),
    "isinstance": lambda s: tensor(pt.float32) * isinstance(s, int | float) * s,
}
VALUE_NEEDED = {
    "branch": lambda s: tensor(pt.float32) * (s if s > 0.2 else max(s, 0.0)),
    "math": lambda s: tensor(pt.float64) * math.atan(s),
    "numpy": lambda s: pt.asarray(np.arctan(s) * np.ones(2) * s),
    "list": lambda s: pt.asarray([s, 1.0]),
    "integer": lambda s: tensor(pt.int32)[: int(s) % 3 + round(s) % 2],
    "option": lambda s: F.leaky_relu(-tensor(pt.float32), s),
    "text": lambda s: tensor(pt.int32) * len(f"{s:.1f} {s} {s!r}"),
    "key": lambda s: tensor(pt.int32) * {0.25: 2}.get(s, 1),
    "json": lambda s: tensor(pt.int32) * len(json.dumps(s)),
    "type": lambda s: tensor(pt.int32) * (type(s) is float),
    "is a tensor": lambda s: s if isinstance(s, pt.Tensor) else pt.full(3, s),
    "is a sequence": lambda s: tensor(pt.int32) * hasattr(s, "__len__"),
    "is true": lambda s: tensor(pt.int32) * ((s > 0) is True),
    "caught division": lambda s: tensor(pt.float32) * caught(lambda: 1 / s, ZeroDivisionError),
    "caught type error": lambda s: tensor(pt.int32) * caught(lambda: len(json.dumps(s)), TypeError),
    "method": lambda s: tensor(pt.int32) * s.is_integer(),
}


@pytest.mark.parametrize("name", INPUTS | VALUE_NEEDED)
@pytest.mark.parametrize("passed", [True, False])
def test_a_float_behaves_as_in_the_plain_function(reference, name, passed):
    plain, box = (INPUTS | VALUE_NEEDED)[name], {}
    function, recordings = counted(plain if passed else lambda: plain(box["s"]))
    for box["s"] in VALUES * 2:
        found, expected = function(box["s"]) if passed else function(), plain(box["s"])
        assert found.dtype == expected.dtype and type(box["s"]) is float
        np.testing.assert_array_equal(*(x.astype(pt.complex128) for x in (found, expected)))
    assert name in VALUE_NEEDED or len(recordings) == (1 if passed else 2)


def test_a_float_that_keeps_changing_is_an_input_wherever_it_is(engine):
    class Loss(nn.Module):
        beta = 1.0

        def forward(self, x):
            return x * self.beta + weights[1] + config.pair.low + gamma

    Pair = collections.namedtuple("Pair", "low name")
    loss, weights, config = Loss(), [0.0, 0.0], nn.Identity()
    function, recordings = counted(loss)
    for gamma in map(float, range(6)):
        Loss.beta, weights[1], config.pair = gamma, 10 * gamma, Pair(100 * gamma, "a")
        assert function(pt.ones(1)).item() == 112 * gamma
        assert "beta" not in vars(loss) and type(config.pair.low) is type(weights[1]) is float
    assert len(recordings) == 2


def test_a_branch_on_a_float_is_recorded_once_for_each_side(reference):
    function, recordings = counted(lambda x, s: x * s if s > 0 else x)
    assert [function(pt.ones(1), s).item() for s in (1.0, -1.0, 2.0, -2.0)] == [1, 1, 2, 1]
    assert len(recordings) == 2


def test_float_arithmetic_fails_as_in_python(reference):
    function = pt.jit(lambda x, s: x * (1 / s) * s**0.5)
    assert function(pt.ones(1), 4.0).item() == 0.5
    with pytest.raises(ZeroDivisionError):
        function(pt.ones(1), 0.0)
    assert function(pt.ones(1), -4.0).dtype == pt.complex64


def test_a_returned_float_keeps_its_digits(reference):
    found = pt.jit(lambda s: s + 1)(1700000000.5)
    assert found.item() == 1700000001.5 and (found - 1700000000).item() == 1.5
    assert (found * tensor(pt.float16)).dtype == pt.float16

    function = pt.jit(lambda: beta * 2)
    for beta in (1.0, 2.0, 3.0):
        assert type(function()) is float and function() == beta * 2


def test_a_gradient_uses_the_float_of_its_own_call(engine):
    w = nn.Parameter([1.0])
    function = pt.jit(lambda s: (w * (s + 1)).sum())
    first, _ = function(2.0), function(5.0)
    first.backward()
    assert w.grad.item() == 3


@pytest.mark.parametrize(("dtype", "s"), [(pt.float32, 3.0), (pt.float64, 1700000001.5)])
def test_a_float_argument_is_an_input_of_the_tape(reference, dtype, s):
    function = pt.jit(lambda s, x, unused: (pt.where(s > 0, x * (s - 1), x), s * 2))
    x = tensor(dtype)
    tape = pt.Tape.from_bytes(function.tape(1.0, x, 0.0).to_bytes())
    product, twice = reference.run(tape, s, x, 0.0)
    assert tape.arguments == ("s", "x", "unused")
    assert (product.tolist(), twice.item()) == ([(s - 1) * n for n in (1, 2, 3)], 2 * s)
    assert function.program(1.0, x, 0.0)(-s, x, 0.0)[0].tolist() == [1, 2, 3]


def test_a_tape_stores_the_current_value_of_a_captured_float(reference):
    function = pt.jit(lambda x: x * beta)
    for beta in (1.0, 2.0, 3.0):  # noqa: B007
        function(pt.ones(1))
    assert reference.run(function.tape(pt.ones(1)), pt.ones(1)).item() == 3


def test_no_tape_is_made_of_a_branch_on_a_float_argument(reference):
    with pytest.raises(pt.RecordingError, match="value of a float argument"):
        pt.jit(lambda x, s: x if s > 0 else -x).tape(pt.ones(1), 1.0)


@pytest.mark.parametrize("kind", [np.float64, np.float32])
def test_a_numpy_float_that_keeps_changing_is_an_input_of_its_dtype(reference, kind):
    box = {}

    def plain():
        return tensor(pt.float16) * (1 - box["s"]) if box["s"] < 1 else None

    function, recordings = counted(plain)
    for box["s"] in np.cos(np.arange(1, 6)).astype(kind):
        assert function().dtype == kind and function().tolist() == plain().tolist()
    assert len(recordings) == 2 and type(box["s"]) is kind


@pytest.mark.parametrize("make", [float, np.float64])
def test_a_learning_rate_that_is_set_inside_is_an_input(reference, make):
    w = nn.Parameter([0.0])
    optimizer = pt.optim.SGD([w])

    def step():
        optimizer.param_groups[0]["lr"] = rate * 2
        optimizer.zero_grad()
        w.sum().backward()
        optimizer.step()

    step, recordings = counted(step)
    for rate in map(make, range(5)):  # noqa: B007
        step()
    assert (w.item(), optimizer.param_groups[0]["lr"], len(recordings)) == (-20, 8, 2)


def test_a_float_that_is_logged_is_a_float(reference):
    log = []
    pt.jit(lambda s: log.append({"s": s * 2}))(1.0)
    assert json.dumps(log) == '[{"s": 2.0}]'
