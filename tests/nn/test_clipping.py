import math

import numpy as np
import pytest

import polytape as pt
from polytape.nn.utils import clip_grad_norm_, clip_grad_value_
from tests.support import close


def with_gradients(*grads):
    params = [pt.asarray(np.zeros_like(grad, np.float32), requires_grad=True) for grad in grads]
    for parameter, grad in zip(params, grads, strict=True):
        parameter.grad = pt.asarray(grad)
    return [*params, pt.asarray(0.0, requires_grad=True)]


@pytest.mark.parametrize(
    ("order", "norm"), [(2, 13), (1, 19), (math.inf, 12), (3, 1819 ** (1 / 3))]
)
def test_the_total_norm_is_clipped_and_returned(reference, order, norm):
    a, b, unused = params = with_gradients([3.0, -4.0], [[12.0]])
    close(clip_grad_norm_(params, 2, order), norm)
    close(pt.concat([a.grad, b.grad], axis=None), np.array([3, -4, 12]) * 2 / norm)
    before = a.grad.tolist()
    close(clip_grad_norm_(params, 5, order), 2)
    assert a.grad.tolist() == before and unused.grad is None


def test_clipping_is_replayed_with_a_limit_that_changes(engine):
    a, _ = params = with_gradients([3.0, -4.0])
    by_norm = pt.jit(lambda limit: clip_grad_norm_(params, limit))
    close([by_norm(limit).item() for limit in (10.0, 2.5, 10.0)], [5, 5, 2.5])
    pt.jit(lambda: clip_grad_value_(params, 1.75))()
    close(a.grad, [1.5, -1.75])


def test_bad_clipping_arguments_raise(reference):
    params = with_gradients([math.inf])
    for make, message in [
        (lambda: clip_grad_norm_(params, 1, error_if_nonfinite=True), "norm is inf"),
        (lambda: clip_grad_norm_(iter(()), 1), "no parameters"),
        (lambda: clip_grad_value_(params, -1), "negative"),
    ]:
        with pytest.raises(pt.PolytapeError, match=message):
            make()
    assert params[0].grad.item() == math.inf


@pytest.mark.parametrize(("order", "size"), [(2, 1e30), (8, 1e6), (8, 1e-9)])
def test_the_powers_of_the_gradients_may_be_out_of_range(engine, order, size):
    a, b, _ = params = with_gradients([3 * size, -4 * size], [12 * size])
    norm = np.linalg.norm([3, 4, 12], order)
    close(clip_grad_norm_(params, 1, order) / size, norm)
    close(pt.concat([a.grad, b.grad]) / min(size, 1 / norm), [3, -4, 12])
