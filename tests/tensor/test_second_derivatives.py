"""Second derivatives are correct, or raise an error."""

import functools

import numpy as np
import pytest

import polytape as pt
from polytape import nn
from polytape.nn import functional as F
from tests.support import close, normal


@pytest.mark.parametrize("wrap", [lambda f: f, pt.jit])
def test_a_gradient_penalty(engine, wrap):
    w = nn.Parameter([1.0])

    def step():
        slope = pt.grad((w**3).sum(), w, create_graph=True)
        (w.sum() + (slope**2).sum()).backward()

    wrap(step)()
    assert w.grad.item() == 37


def test_grad_of_grad(reference):
    assert pt.grad(pt.grad(lambda x: x**4))(2.0).item() == 48
    assert pt.grad(pt.grad(pt.grad(lambda x: x**4)))(2.0).item() == 48
    assert pt.grad(pt.grad(lambda x: x * 3))(2.0).item() == 0
    assert pt.grad(lambda a: a * pt.grad(lambda b: a * b * b)(a))(3.0).item() == 54


def test_a_jacobian_vector_product_by_two_vjps(reference):
    x, v = pt.asarray([1.0, 2.0], requires_grad=True), pt.asarray([0.0, 0.0], requires_grad=True)
    vjp = pt.grad(x * x, x, gradient=v, create_graph=True)
    assert pt.grad(vjp, v, gradient=[1.0, 1.0]).tolist() == [2, 4]


def slopes():
    def first(w):
        return pt.grad((w**3).sum(), w)

    def accumulated(w):
        total = pt.zeros(1)
        total += first(w)
        return total

    def written_by_a_replay(w):
        total = pt.zeros(1)
        pt.jit(lambda: total.assign(first(w)) is None)()
        return total

    return [
        first,
        accumulated,
        written_by_a_replay,
        pt.grad(lambda x: (x**3).sum()),
        lambda w: pt.grad(lambda x: (x * w).sum())(pt.ones(1)),
        lambda w: first(w).to(pt.Engine("reference")).to(w.device),
        pt.jit(first),
        lambda w: pt.jit(lambda g: g * 2)(first(w)),
        lambda w: pt.jit(lambda g: g * w)(first(w)),
    ]


@pytest.mark.parametrize("slope", slopes())
def test_a_second_derivative_without_create_graph_raises(reference, slope):
    w = nn.Parameter([1.0])
    with pytest.raises(pt.GradientError, match="create_graph=True"):
        (w.sum() + (slope(w) ** 2).sum()).backward()
    assert w.grad is None


def test_create_graph_does_not_pass_through_a_jit_call(reference):
    w = nn.Parameter([1.0])
    with pytest.raises(pt.GradientError, match="inside the jit function"):
        pt.grad(pt.jit(lambda: (w**3).sum())(), w, create_graph=True)


def test_first_order_gradients_are_usable_as_values_and_keep_no_graph(engine):
    w, momentum, sizes = nn.Parameter(normal(4096)), pt.zeros(4096), []
    for _ in range(6):
        slope = pt.grad((w**2).sum(), w)
        momentum = 0.9 * momentum + slope
        w -= 0.1 * momentum
        sizes.append(engine.memory().live_bytes)
    assert len(set(sizes)) == 1 and not momentum.requires_grad and np.isfinite(np.mean(momentum))
    (w * pt.sign(slope) + w * slope.detach()).sum().backward()
    close(w.grad, np.sign(slope.numpy()) + slope.numpy())


def test_descent_on_a_computed_tensor(reference):
    x = pt.asarray(1.0, requires_grad=True)
    for _ in range(3):
        x = x - 0.25 * pt.grad(x * x, x)
    assert x.item() == 0.125


def check_second_derivative(function, arrays):
    """Compare with finite differences of the first derivative, in one random direction."""
    rng = np.random.default_rng(0)

    def slope(arrays, create_graph):
        xs = [pt.asarray(x, requires_grad=x.dtype.kind in "fc") for x in arrays]
        results, weights = function(*xs), np.random.default_rng(1)
        results = results if isinstance(results, tuple | list) else [results]
        weighed = (y * weights.standard_normal(y.shape) for y in results if y.dtype.kind in "fc")
        loss = sum(pt.sin(y.real).sum() for y in weighed)
        xs = [x for x in xs if x.requires_grad]
        found = pt.grad(loss, xs, create_graph=create_graph)
        return sum((g * weights.standard_normal(g.shape)).real.sum() for g in found), xs

    steps = [
        pt.op.random_array(rng, x.shape, x.dtype) if x.dtype.kind in "fc" else None for x in arrays
    ]
    second = pt.grad(*slope(arrays, True))
    taken = [step for step in steps if step is not None]
    claimed = sum((g.numpy().conj() * d).real.sum() for g, d in zip(second, taken, strict=True))

    def at(h):
        moved = [
            x if d is None else np.asarray(x + h * d) for x, d in zip(arrays, steps, strict=True)
        ]
        return slope(moved, False)[0].item()

    assert claimed == pytest.approx((at(1e-6) - at(-1e-6)) / 2e-6, rel=1e-4, abs=1e-4)


def smooth_samples(op):
    for dtype in (pt.float64, pt.complex128):
        if op.differentiable and op.samples is not None and dtype.kind in op.kinds:
            samples = [x for x in op.samples(np.random.default_rng(0), dtype) if x.smooth]
            for sample in sorted(samples, key=lambda x: sum(a.size for a in x.operands))[:4]:
                arrays = [
                    x.astype(dtype) if x.dtype.kind == dtype.kind else x for x in sample.operands
                ]
                results = op.infer([pt.op.Spec(x.shape, x.dtype) for x in arrays], sample.attrs)
                given = [x for x in arrays if x.dtype == dtype]
                if (
                    given
                    and results[0].dtype.kind in "fc"
                    and not any(np.isnan(x).any() for x in given)
                ):
                    yield arrays, sample.attrs


@pytest.mark.parametrize(
    "op", [op for op in pt.op.registered() if any(smooth_samples(op))], ids=lambda op: op.name
)
def test_every_op_has_the_right_second_derivative(reference, op):
    for arrays, attrs in smooth_samples(op):
        check_second_derivative(functools.partial(op.apply, **attrs), arrays)


@pytest.mark.parametrize(
    ("function", "points"),
    [
        (pt.logaddexp, ([0, 2, -800, 800], [0, 2, 0, 0])),
        (F.softplus, ([0, -800, 800],)),
        (F.elu, ([-800, 800],)),
        (F.silu, ([0, -800, 800],)),
        (F.gelu, ([0, -800, 800],)),
        (F.sigmoid, ([0, -800, 800],)),
        (pt.tanh, ([0, -800, 800],)),
        (F.softmax, ([1, 1, 0, -800],)),
        (F.log_softmax, ([1, 1, 0, -800],)),
        (lambda x: F.binary_cross_entropy_with_logits(x, x.detach() * 0 + 0.3), ([0, 5],)),
        (pt.pow, ([2, 1], [0, 1])),
        (lambda x: x[:, None] ** np.arange(4.0), ([0, 1],)),
        (pt.hypot, ([0, 1], [1, 0])),
        (pt.prod, ([0, 2, 0],)),
        (pt.cumulative_prod, ([2, 0, 3, 0, 5],)),
        (
            lambda x: F.scaled_dot_product_attention(x, x, x, np.array([[1, 1], [0, 0]], bool)),
            ([[1, 2], [0.5, -1]],),
        ),
    ],
)
def test_zeros_ties_and_tails(reference, function, points):
    check_second_derivative(function, list(map(np.float64, points)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: F.group_norm(x, 2),
        lambda x: F.max_pool1d(x, 2),
        lambda x: F.cross_entropy(x[..., 0], [0, 1], label_smoothing=0.1),
        lambda x: x.var(1) + pt.sort(x)[:, 0],
    ],
)
def test_functions_of_several_ops(reference, function):
    check_second_derivative(function, [normal(2, 4, 6).astype(np.float64)])


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_saturates_and_keeps_a_nan(reference, approximate):
    first = pt.grad(lambda x: F.gelu(x, approximate).sum())
    x = pt.asarray([np.nan, -np.inf, -1e30, 1e30], dtype=pt.float64)
    np.testing.assert_array_equal(first(x), [np.nan, 0, 0, 1])
    np.testing.assert_array_equal(pt.grad(lambda x: first(x).sum())(x), [np.nan, 0, 0, 0])
