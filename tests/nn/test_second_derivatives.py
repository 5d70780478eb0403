"""Second derivatives pass through the ops that compute the first ones."""

import numpy as np

import polytape as pt
from polytape.nn import functional as F
from tests.support import close, normal


def test_max_pooling_has_a_second_derivative(reference):
    x = normal(1, 2, 4, 6)
    blocks = x.reshape(1, 2, 2, 2, 3, 2)
    is_maximum = (blocks == blocks.max((3, 5), keepdims=True)).reshape(x.shape)
    first = pt.grad(lambda x: (F.max_pool2d(x, 2) ** 3).sum())
    second = pt.grad(lambda x: first(x).sum())
    close(second(pt.asarray(x)), np.where(is_maximum, 6 * x, 0))
