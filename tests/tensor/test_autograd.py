import numpy as np
import pytest

import polytape as pt
from polytape.plugin import gradient_hook, stands_for
from tests.support import close, normal

pytestmark = pytest.mark.usefixtures("reference")


def leaf(values):
    return pt.asarray(values, requires_grad=True)


def test_gradients_accumulate_over_uses_and_calls():
    x = leaf([1.0, 2.0])
    (x * x + x).sum().backward()
    first = x.grad
    (x * 10).sum().backward()
    assert first.tolist() == [3, 5] and x.grad.tolist() == [13, 15]


def test_a_gradient_has_its_tensors_shape_and_dtype():
    x = leaf([[1.0], [2.0]])
    (x * np.ones((4, 2, 3))).sum().backward()
    assert x.grad.spec == x.spec and x.grad.tolist() == [[12], [12]]


def test_backward_uses_operand_values_from_the_forward_pass():
    x, scale = leaf([2.0]), pt.asarray([3.0])
    y = (x * scale).sum()
    scale.assign(100)
    y.backward()
    assert x.grad.item() == 3


def test_in_place_operators_carry_history():
    x = leaf([3.0])
    y = x * 1
    y *= x
    y.backward()
    assert x.grad.item() == 6


def test_no_grad_and_detach_cut_history():
    x = leaf([1.0])
    with pt.no_grad():
        assert not (x * 2).requires_grad
    (x * x.detach()).backward()
    assert x.grad.item() == 1


def test_backward_through_a_freed_graph_raises():
    y = (leaf([1.0]) * 2).sum()
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(pt.GradientError, match="retain_graph"):
        y.backward()


def test_backward_needs_a_scalar_with_history():
    with pytest.raises(pt.GradientError, match="scalar"):
        (leaf([1.0, 2.0]) * 2).backward()
    with pytest.raises(pt.GradientError, match="no gradient history"):
        pt.ones(()).backward()


def test_grad_of_a_tensor_and_of_a_function():
    x, unused = leaf(normal(3)), leaf(normal(2))
    found = pt.grad((x**2).sum(), [x, unused])
    close(found[0], 2 * normal(3))
    assert found[1].tolist() == [0, 0] and x.grad is None
    close(pt.grad(lambda a, b: (a * b).sum(), 1)(normal(3), normal(3, seed=1)), normal(3))


def test_a_long_chain_needs_no_recursion():
    y = x = leaf(1.0)
    for _ in range(3000):
        y = y + 1
    y.backward()
    assert x.grad.item() == 1


def test_a_gradient_hook_sees_backward_and_grad_and_selects_the_recording():
    w, unused, seen = leaf([1.0, 2.0]), leaf(0.0), []

    def tenfold(tensors, gradients, added):
        seen.append(([stands_for(x) is w for x in tensors], added))
        return [gradient * 10 for gradient in gradients]

    def function(given):
        w.grad = None
        (w * w).sum().backward()
        by_value = pt.grad((given * given).sum(), [given, unused])[0]
        return pt.stack([w.grad, by_value, pt.grad(lambda x: (x * x).sum())(w)])

    for call in (function, pt.jit(function)):
        seen.clear()
        for _ in range(2):
            close(call(w), [[2, 4]] * 3)
            with gradient_hook(tenfold):
                close(call(w), [[20, 40]] * 3)
        once = [([True], True), ([True], False), ([True], False)]
        assert seen == once * (2 if call is function else 1)


def test_the_innermost_gradient_hook_runs_first_and_a_bad_result_raises():
    with gradient_hook(lambda _, g, __: [g[0] * 2]), gradient_hook(lambda _, g, __: [g[0] + 1]):
        assert pt.grad(lambda x: x * 3)(1.0).item() == 8
    with gradient_hook(lambda *_: None), pytest.raises(pt.PluginError, match="gradient hook"):
        leaf(1.0).backward()


def test_a_gradient_passes_through_another_engine(engine):
    w = pt.asarray([1.0, 2.0], requires_grad=True)
    with pt.Engine("reference") as other:
        scale = pt.asarray([3.0], requires_grad=True)
        loss = (pt.asarray(w * w, device=other) * scale).sum().to(engine) + w.sum()
        loss.backward()
        assert scale.grad.item() == 5 and scale.grad.device is other
    assert w.grad.tolist() == [7, 13] and w.grad.device is engine


@pytest.mark.parametrize(
    "take",
    [
        np.asarray,
        np.sum,
        np.float32,
        lambda x: np.stack([x, x]),
        lambda x: np.array([x]),
        np.from_dlpack,
    ],
)
def test_exporting_a_tensor_that_requires_grad_to_numpy_raises(reference, take):
    w = pt.asarray([2.0], requires_grad=True)
    with pytest.raises(pt.GradientError, match="detach"):
        take(w * w)
    assert np.mean(take((w * w).detach())) == 4 and np.shape(w) == (1,)
    with pt.no_grad():
        assert np.mean(take(w)) == 2


def test_a_program_does_not_drop_a_gradient_silently(reference):
    w = pt.asarray([2.0], requires_grad=True)
    program = pt.jit(pt.negative).program(pt.ones(1))
    for run in (program, pt.jit(lambda x: program(x))):
        with pytest.raises(pt.GradientError, match="Program"):
            (w + run(w)).sum().backward()
