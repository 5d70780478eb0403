import math

import numpy as np
import pytest

import polytape as pt
from polytape import nn
from polytape.nn import init
from tests.support import close

pytestmark = pytest.mark.usefixtures("reference")


@pytest.fixture
def weight():
    """Its fan-in is 400, and its fan-out 1600."""
    pt.manual_seed(0)
    return nn.Parameter(pt.zeros((400, 100, 2, 2)))


@pytest.mark.parametrize(
    ("fill", "options", "mean", "deviation", "even"),
    [
        (init.uniform_, {"a": 1, "b": 3}, 2, 3**-0.5, True),
        (init.normal_, {"mean": -1, "std": 0.5}, -1, 0.5, False),
        (init.xavier_uniform_, {"gain": 2}, 0, 2 * 1000**-0.5, True),
        (init.xavier_normal_, {}, 0, 1000**-0.5, False),
        (init.kaiming_uniform_, {"a": 5**0.5}, 0, 1200**-0.5, True),
        (init.kaiming_normal_, {"mode": "fan_out", "nonlinearity": "relu"}, 0, 800**-0.5, False),
    ],
)
def test_each_initializer_has_the_right_distribution(weight, fill, options, mean, deviation, even):
    assert fill(weight, **options) is weight and weight.requires_grad
    found = (weight.numpy() - mean) / deviation
    assert abs(found.mean()) < 0.01 and abs(found.std() - 1) < 0.01
    assert (abs(found).max() < 1.7321) == even


@pytest.mark.parametrize(("a", "b"), [(-2, 2), (0, 100), (7, 8), (-9, -6)])
def test_a_truncated_normal_has_the_right_mean_far_in_a_tail_too(weight, a, b):
    found = (init.trunc_normal_(weight, 1, 0.5, 1 + a / 2, 1 + b / 2).numpy() - 1) * 2
    mass = (math.erfc(a / 2**0.5) - math.erfc(b / 2**0.5)) / 2
    mean = (math.exp(-a * a / 2) - math.exp(-b * b / 2)) / math.sqrt(2 * math.pi) / mass
    assert a <= found.min() and found.max() <= b and abs(found.mean() - mean) < 0.005


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (4, 2, 2)])
def test_orthogonal_rows_or_columns(shape):
    found = init.orthogonal_(pt.zeros(shape), 2).numpy().reshape(shape[0], -1)
    found = found.T if len(found) > found.shape[1] else found
    close(found @ found.T, 4 * np.eye(len(found)))


def test_constants_and_gains():
    x = pt.zeros((2, 3), dtype=pt.float16)
    assert init.eye_(x).tolist() == [[1, 0, 0], [0, 1, 0]] and init.zeros_(x).sum() == 0
    assert init.ones_(x).sum() == 6 and init.constant_(x, 0.5).sum() == 3
    gains = [init.calculate_gain(*given) for given in (["conv2d"], ["tanh"], ["leaky_relu", 1])]
    assert gains == [1, 5 / 3, 1]


def test_bad_initializer_arguments_raise(weight):
    for make, message in [
        (lambda: init.zeros_(weight[0]), "would not change"),
        (lambda: init.xavier_normal_(pt.zeros(3)), "two axes"),
        (lambda: init.normal_(pt.arange(3)), "floats"),
        (lambda: init.zeros_(np.ones(3)), "fills a tensor"),
        (lambda: init.calculate_gain("swish"), "one of"),
    ]:
        with pytest.raises(pt.PolytapeError, match=message):
            make()
