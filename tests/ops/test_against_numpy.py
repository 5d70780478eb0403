"""The array functions agree with NumPy. Each call takes a namespace and an `x` of (3, 4, 5)."""

import numpy as np
import pytest

import polytape as pt
from tests.support import close, normal


def ints(xp, x):
    return xp.astype(x * 3, xp.int32)


def complex_of(xp, x):
    return x + 1j * x[::-1]


CALLS = [
    # Creation
    lambda xp, x: (
        xp.eye(3, 5, k=1),
        xp.eye(2, dtype=xp.int8),
        xp.linspace(0, 1j, 4, endpoint=False),
    ),
    lambda xp, x: (xp.arange(5, -7, -3), xp.arange(1, 2, 0.25), xp.arange(0), xp.arange(3, 4)),
    lambda xp, x: (xp.arange(-100, 100, 7, dtype=xp.int8), xp.arange(9, 2, -2, dtype=xp.uint32)),
    lambda xp, x: (xp.tril(x, k=1), xp.triu(x > 0, k=-1), xp.full_like(x, 2), xp.ones_like(x > 0)),
    lambda xp, x: (*xp.meshgrid(x[0, 0], x[0, :, 0], x[:, 0, 0]), *xp.meshgrid(x[0, 0])),
    lambda xp, x: xp.meshgrid(x[0, 0], x[0, :, 0], indexing="ij"),
    lambda xp, x: (xp.linspace(-5, 5, 4, dtype=xp.int32), *divmod(x, 0.7), *divmod(2, x)),
    # Elementwise functions, beyond what conformance checks for each op
    lambda xp, x: (xp.clip(x, -0.5, x[0]), xp.clip(x, max=0), xp.clip(ints(xp, x), min=1)),
    lambda xp, x: (+x, xp.square(x), xp.reciprocal(x), x // 0.3, 2 % x, xp.round(x * 4)),
    lambda xp, x: (ints(xp, x) // -2, ints(xp, x) % 3, ints(xp, x) ** 5, xp.floor(ints(xp, x))),
    lambda xp, x: (ints(xp, x) << 3, ints(xp, x) >> 1, 5 ^ ints(xp, x), 2 ** abs(ints(xp, x))),
    lambda xp, x: (xp.logical_and(x > 0, x < 1), xp.logical_or(x, 0), xp.logical_not(x > 0)),
    lambda xp, x: (xp.logical_xor(x > 0, True), xp.nextafter(x, 0) - x, xp.isfinite(1 / (x - x))),
    lambda xp, x: (
        complex_of(xp, x).real,
        complex_of(xp, x).imag,
        complex_of(xp, x).conj(),
        abs(complex_of(xp, x)),
        xp.real(x),
    ),
    lambda xp, x: (
        complex_of(xp, x) ** complex_of(xp, x)[0],
        xp.log1p(complex_of(xp, x)),
        complex_of(xp, x) @ complex_of(xp, x).mT,
    ),
    # Statistics and searching
    lambda xp, x: (x.sum(axis=(2, 0), keepdims=True), xp.prod(x, axis=1), x.mean(), x.min(-1)),
    lambda xp, x: (
        xp.var(x, axis=1, correction=1),
        xp.std(x, axis=(0, 1)),
        complex_of(xp, x).mean(0),
    ),
    lambda xp, x: (x.argmax(keepdims=True), xp.argmin(x, axis=1), xp.argmax(x > 0, axis=-1)),
    lambda xp, x: (xp.any(x > 1, axis=1), xp.all(x), xp.all(x[:0], axis=0), (x > 0).sum(axis=0)),
    lambda xp, x: (xp.count_nonzero(ints(xp, x), axis=(0, 2)), *xp.nonzero(x > 1)),
    lambda xp, x: (
        xp.cumulative_sum(x, axis=1, include_initial=True),
        xp.cumulative_sum(x[0, 0] > 0),
    ),
    lambda xp, x: (xp.cumulative_prod(x, axis=0, include_initial=True), xp.diff(x > 0)),
    lambda xp, x: (xp.diff(x, n=2, axis=1, prepend=x[:, :2], append=1.0), xp.diff(x, n=7)),
    lambda xp, x: (xp.sort(x, axis=1), xp.argsort(ints(xp, x), axis=-1, stable=True)),
    lambda xp, x: xp.searchsorted(
        ints(xp, x)[0, 0], ints(xp, x), side="right", sorter=xp.argsort(x[0, 0])
    ),
    lambda xp, x: (xp.isin(ints(xp, x), ints(xp, x)[0, 0]), xp.isin(x, x[0, :0], invert=True)),
    lambda xp, x: (xp.isin(complex_of(xp, x), complex_of(xp, x)[1]), xp.isin(2, ints(xp, x))),
    lambda xp, x: (*xp.unique_all(ints(xp, x)), *xp.unique_counts(x > 0), *xp.unique_all(x[:0])),
    lambda xp, x: (
        *xp.unique_inverse(xp.round(complex_of(xp, x))),
        *xp.unique_counts(xp.sqrt(x[0, 0])),
    ),
    # Shapes
    lambda xp, x: (
        xp.permute_dims(x, (2, 0, -2)).reshape(5, -1).T,
        xp.moveaxis(x, (0, 1), (-1, 0)),
    ),
    lambda xp, x: (
        xp.expand_dims(x, axis=(0, -2)),
        xp.squeeze(x[:1, :, :1], axis=-1),
        x[:1].squeeze(),
    ),
    lambda xp, x: (*xp.broadcast_arrays(x[:, :1], x[0]), *xp.unstack(x, axis=1)),
    lambda xp, x: (xp.concat([x, x[:, :0], x[:, 1:]], axis=1), xp.concat([x, x[0]], axis=None)),
    lambda xp, x: (xp.stack([x] * 6, axis=-1), xp.stack([x[0, 0, 0], x[1, 1, 1]]), xp.concat([x])),
    lambda xp, x: (
        xp.flip(x),
        xp.flip(x, axis=(0, 2)),
        xp.roll(x, 7),
        xp.roll(x, (1, -9), axis=(0, 2)),
    ),
    lambda xp, x: (xp.tile(x, (2, 1)), xp.tile(x[0, 0], (2, 1, 2)), xp.tile(x, (0,))),
    lambda xp, x: (
        xp.repeat(x, 2),
        xp.repeat(x, [2, 0, 1], axis=0),
        xp.repeat(x, abs(ints(xp, x)[0, 0]), axis=2),
    ),
    lambda xp, x: (xp.pad(x, 1), xp.pad(x, [(0, 1), (2, 0), (0, 0)], constant_values=3.0)),
    lambda xp, x: [xp.pad(x[0], (6, 2), mode) for mode in ("edge", "reflect", "symmetric", "wrap")],
    lambda xp, x: (xp.take(x, [[-1, 0]], axis=1), xp.take(x[0, 0], xp.argsort(x[0, 1]))),
    lambda xp, x: [xp.take_along_axis(x, xp.argsort(x, axis=1)[i:], axis=1) for i in (0, 2)],
    # Matmul and contractions
    lambda xp, x: (
        x @ x[0, 0],
        x[0, :, 0] @ x,
        x @ x[0].mT,
        xp.vecdot(complex_of(xp, x), x[0], axis=-2),
    ),
    lambda xp, x: (
        xp.tensordot(x, x[0]),
        xp.tensordot(x, x, axes=([0, -1], [0, 2])),
        xp.tensordot(x[0], x[0, 0], axes=0),
    ),
    lambda xp, x: [xp.einsum(s, x) for s in ("ijk->ki", "kji", "i...->...", "ijk->")],
    lambda xp, x: (xp.einsum("iji", x[..., :3]), xp.einsum("iii->i", x[:, :3, :3])),
    lambda xp, x: (xp.einsum("bij,bkj->bik", x, x), xp.einsum("...j,...j", x, x[:1, :, :1])),
    lambda xp, x: (
        xp.einsum("ab, cb, dce, a -> ed", x[0], x[1], x, x[0, :, 0]),
        xp.einsum("i,j,", x[0, 0], x[1, 1], 2.0),
    ),
    # Fourier transforms
    lambda xp, x: [xp.fft.fft(x, n=n, axis=1) for n in (1, 3, 19, 34, 64)],
    lambda xp, x: [
        xp.fft.ifft(complex_of(xp, x), norm=norm) for norm in ("backward", "ortho", "forward")
    ],
    lambda xp, x: (xp.fft.fftn(x), xp.fft.ifftn(x, s=(2, 7), axes=(2, 0), norm="ortho")),
    lambda xp, x: (xp.fft.rfft(x), xp.fft.rfft(x, n=6, axis=0), xp.fft.rfftn(x, axes=(2, 1))),
    lambda xp, x: [xp.fft.irfft(complex_of(xp, x), n=n) for n in (None, 1, 2, 7, 13)],
    lambda xp, x: (
        xp.fft.irfftn(complex_of(xp, x)),
        xp.fft.irfftn(complex_of(xp, x), s=(5, 3), axes=(2, 0), norm="forward"),
    ),
    lambda xp, x: (
        xp.fft.hfft(complex_of(xp, x), n=9),
        xp.fft.ihfft(x, axis=1),
        xp.fft.hfft(x, norm="forward"),
    ),
    lambda xp, x: (
        xp.fft.fftfreq(5, d=0.5),
        xp.fft.rfftfreq(6),
        xp.fft.fftshift(x),
        xp.fft.ifftshift(x, axes=-1),
    ),
]
IDS = [f"line{call.__code__.co_firstlineno}" for call in CALLS]


def as_list(actual):
    return list(actual) if isinstance(actual, tuple | list) else [actual]


def check(actual, call):
    with np.errstate(all="ignore"):
        expected = as_list(call(np, normal(3, 4, 5)))
    for tensor, array in zip(as_list(actual), expected, strict=True):
        assert tensor.shape == np.shape(array)
        assert tensor.dtype.kind == array.dtype.kind
        close(tensor, array)


@pytest.mark.parametrize("call", CALLS, ids=IDS)
def test_the_reference_gives_numpys_results(reference, call):
    check(call(pt, pt.asarray(normal(3, 4, 5))), call)


@pytest.mark.parametrize("call", CALLS, ids=IDS)
def test_results_stay_on_their_operands_engine(reference, call):
    with pt.Engine("reference") as other, reference.activate():
        x = pt.asarray(normal(3, 4, 5), device=other, requires_grad=True)
        actual = [y for y in as_list(call(pt, x)) if y.requires_grad]
        assert all(y.device is other for y in actual)
        if actual:
            sum(abs(y).sum() for y in actual).backward()
            assert x.grad.device is other


@pytest.mark.parametrize("call", CALLS, ids=IDS)
def test_compiled_calls_give_numpys_results(engines, call):
    with engines("webgpu").activate():
        function = pt.jit(lambda x: as_list(call(pt, x)))
        check(function(pt.asarray(normal(3, 4, 5))), call)


@pytest.mark.parametrize("call", CALLS, ids=IDS)
def test_gradients_agree_with_finite_differences(reference, call):
    def loss(x):
        actual = [y for y in as_list(call(pt, x)) if y.dtype.kind in "fc" and y.size]
        weighted = [(y * (1 - 2j) * normal(*y.shape)).real for y in actual if pt.isfinite(y).all()]
        return sum((y.sum() for y in weighted), x.sum())

    x, step = normal(3, 4, 5).astype(float), normal(3, 4, 5, seed=1) * 1e-7
    slope = (loss(pt.asarray(x + step)) - loss(pt.asarray(x - step))).item() / 2e-7
    close((pt.grad(loss)(x).numpy() * step).sum() / 1e-7, slope, 1e-4)


def test_topk_and_scatter_add(reference):
    x = normal(4, 6)
    values, indices = pt.topk(x, 2, axis=0, largest=False)
    close(values, np.sort(x, 0)[:2])
    close(indices, np.argsort(x, 0)[:2])
    rows, expected = np.array([5, 0, -1]), x.copy()
    np.add.at(expected, (slice(None), rows), x[:, :3])
    close(pt.scatter_add(x, rows, x[:, :3], axis=1), expected)
    element_indices, expected = np.array([[0, 0], [1, 2], [5, 5], [3, 0]]), x.copy()
    np.add.at(expected, (np.arange(4)[:, None], element_indices), 2)
    close(pt.scatter_add(x, pt.asarray(element_indices), 2, axis=1), expected)


def test_einsum_avoids_large_intermediate_results(reference):
    shapes = [(50, 2), (2, 50), (50, 2), (2, 50), (50,)]
    arrays = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    function = pt.jit(lambda *operands: pt.einsum("ab,bc,cd,de,e->a", *operands))
    close(function(*arrays), np.linalg.multi_dot(arrays), 1e-4)
    assert max(spec.size for spec in function.tape(*arrays).graph.values) == 100


@pytest.mark.parametrize("seed", range(40))
def test_einsum_of_many_operands_agrees_with_numpy(reference, seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("abcdef", rng.integers(0 if seed % 8 == 0 else 1, 4, 6), strict=True))
    terms = ["".join(rng.choice([*sizes], rng.integers(4))) for _ in range(3 + seed % 16)]
    output = "".join(label for label in sorted({*"".join(terms)}) if rng.random() < 0.4)
    arrays = [rng.uniform(0.5, 1.5, [sizes[label] for label in term]) for term in terms]
    subscripts = f"{','.join(terms)}->{output}"
    close(pt.einsum(subscripts, *arrays), np.einsum(subscripts, *arrays))


def test_a_python_number_is_not_rounded_to_fp16_before_it_is_used(engine):
    x = pt.full(1, 1000, dtype=pt.float16)
    actual = [x / 1e5, x * 1e-8, x / 1e6 * 65536, x**0.3, pt.einsum("i,i,i->i", x, x, 1 / x)]
    assert {y.dtype for y in actual} == {pt.float16}
    np.testing.assert_allclose(pt.concat(actual), [1e-2, 1e-5, 65.536, 1000**0.3, 1000], 2e-3)


def test_the_gradient_of_std_is_zero_for_equal_elements(reference):
    actual = pt.grad(lambda x: x.std(axis=1).sum())(np.array([[1.0, 1], [1, 2]]))
    assert actual.tolist() == [[0, 0], [-0.5, 0.5]]
