import copy

import numpy as np
import pytest

import polytape as pt

pytestmark = pytest.mark.usefixtures("reference")


def test_python_numbers_default_to_32_bits_and_arrays_keep_their_dtype():
    given = [1.5, [1, 2], [True], np.zeros(2), np.arange(2), np.zeros(2, ">f4"), np.float64(1)]
    expected = [pt.float32, pt.int32, pt.bool, pt.float64, pt.int64, pt.float32, pt.float64]
    assert [pt.asarray(x).dtype for x in given] == expected


def test_inputs_are_not_narrowed():
    assert pt.zeros(1, dtype=pt.float64).assign([0.1]).item() == 0.1
    assert pt.asarray([np.zeros(2), np.ones(2)]).dtype == pt.float64


def test_bfloat16_is_stored_and_promoted():
    x = pt.asarray([1.5], dtype="bfloat16")
    assert x.dtype == pt.bfloat16 and (x * 2).dtype == pt.bfloat16 and (x * 2).item() == 3
    assert (x + np.float16(1)).dtype == pt.float32


def test_numpy_functions_take_tensors():
    assert np.mean(pt.asarray([1.0, 3.0])) == 2 and np.stack([pt.ones(2)] * 3).shape == (3, 2)


def test_promotion():
    ints, floats = pt.asarray([1, 2]), pt.asarray([1.0, 2.0])
    results = [
        ints + 1,
        ints * 0.5,
        ints / ints,
        floats * np.ones(2),
        ints + np.arange(2),
        floats + ints,
    ]
    expected = [pt.int32, pt.float32, pt.float32, pt.float64, pt.int64, pt.float32]
    assert [x.dtype for x in results] == expected
    assert (pt.asarray(np.ones(1)) * 0.1).item() == 0.1
    assert isinstance(np.ones(2, np.float32) + floats, pt.Tensor)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: pt.ones((32, 64)) @ pt.ones((128, 10)),
            ValueError,
            "inner sizes 64 and 128 differ",
        ),
        (lambda: pt.ones(3) + pt.ones(4), pt.ShapeError, r"add: .*\(3,\) and \(4,\)"),
        (lambda: pt.ones(6).reshape(4, -1), pt.ShapeError, "reshape"),
        (lambda: pt.ones(3).sum(1), pt.ShapeError, "axis 1 is out of range"),
        (lambda: pt.ones((2, 2)).sum((0, 0)), pt.ShapeError, "distinct"),
        (lambda: pt.ones(0).max(), pt.ShapeError, "no elements"),
        (lambda: pt.ones(-1), pt.ShapeError, "negative"),
        (lambda: pt.ones(3)[3], IndexError, "out of range"),
        (lambda: pt.ones(3).item(), pt.ShapeError, "one element"),
        (lambda: pt.asarray("abc"), TypeError, "str"),
        (lambda: pt.asarray([[1], [2, 3]]), pt.DTypeError, "list"),
        (lambda: pt.asarray([2**40]), pt.DTypeError, "int32"),
        (lambda: pt.asarray([1]) + 2**40, pt.DTypeError, "int32"),
        (lambda: pt.asarray([1]).assign(0.5), pt.DTypeError, "astype"),
        (lambda: pt.ones(3).assign(np.ones((2, 3))), pt.ShapeError, "assign"),
        (lambda: pt.ones(3).to("opencl"), pt.DTypeError, "takes an Engine"),
        (lambda: pt.asarray([pt.asarray(1.0, requires_grad=True)]), pt.GradientError, "detach"),
        (lambda: ~pt.ones(3), pt.DTypeError, "not float32"),
    ],
)
def test_bad_input_raises_a_clear_error(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    assert isinstance(caught.value, pt.PolytapeError)


def test_tensors_are_values(engine):
    source = np.arange(4, dtype=np.float32)
    x = pt.asarray(source)
    source[:] = 9
    x.numpy()[:] = 9
    earlier = [x.detach(), x[:], x.reshape(2, 2), pt.asarray(x), copy.deepcopy(x)]
    pt.jit(lambda: x.assign(x * 2))()
    x += 1
    assert x.tolist() == [1, 3, 5, 7]
    assert all(y.numpy().ravel().tolist() == [0, 1, 2, 3] for y in earlier)
